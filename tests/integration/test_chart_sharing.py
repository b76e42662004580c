"""The chart's roles and policies for owners, quotas and usage, on a real API server with ServiceAccounts' tokens."""

import json
import shutil

import pytest
import yaml

from poolkeeper.api import names
from poolkeeper.sandbox.sandbox import open_sandbox
from tests.support.chart import CHART, POLICY, Release
from tests.support.cluster import JOB, POOL, Namespace, eventually, pool_spec

# The API server can take 30 s to start on the policy for prices.
pytestmark = pytest.mark.long

QUOTA = names.PLURALS[names.QUOTA_KIND]
USAGE = names.PLURALS[names.USAGE_KIND]
KINDS = {plural: kind for kind, plural in names.PLURALS.items()}
OWNER = names.OWNER_ANNOTATION
ROLE = "poolkeeper:poolkeeper-"
BUDGET = {"budget": {"amount": 100}}
PRICES = {"spot": 0.04, "dedicated": 0.2}
SERVED = ["roles", "owners", "applied", "restored", "budgeted", "unbudgeted", "upgraded"]


def manifest(plural, name, spec):
    return {"apiVersion": names.API_VERSION, "kind": KINDS[plural], "metadata": {"name": name}, "spec": spec}


def job(name="job", owner=None, **fields):
    body = manifest(JOB, name, {"pool": "pool", "count": 1, "command": ["true"]} | fields)
    if owner is not None:
        body["metadata"]["annotations"] = {OWNER: owner}
    return body


def pool(name="pool", backend="google", **fields):
    return manifest(POOL, name, pool_spec(backend, **fields))


def owned_by(owner):
    return {"metadata": {"annotations": {OWNER: owner}}}


class User:
    """Sends requests to one namespace. Each method returns the refusal, or "" if there is none."""

    def __init__(self, kube, name="admin", token=None):
        self.kube = kube
        self.name = name
        self._token = token

    async def send(self, method, path, body=None, dry_run=False):
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        url = f"/apis/{names.API_VERSION}/namespaces/{self.kube.name}/{path}"
        options = {"headers": headers, "params": {"dryRun": "All"} if dry_run else {}}
        data = None if body is None else json.dumps(body)
        async with self.kube.sandbox.control_plane.session.request(method, url, data=data, **options) as response:
            return "" if response.ok else (await response.json())["message"]

    async def create(self, body, dry_run=False):
        return await self.send("POST", names.PLURALS[body["kind"]], body, dry_run)

    async def kubectl(self, *arguments, body):
        login = ("--token", self._token, "--namespace", self.kube.name)
        code, output = await self.kube.run("kubectl", *login, *arguments, "--filename=-", stdin=json.dumps(body))
        return output if code else ""

    async def until_refused(self, body):
        """The server takes a moment to load a policy, and to see a new quota."""

        async def refused():
            return POLICY in await self.create(body, dry_run=True)

        await eventually(refused, lambda: f"{self.name} may still create {body}", patience=60)

    async def until_allowed(self, body):
        async def allowed():
            return not await self.create(body, dry_run=True)

        await eventually(allowed, lambda: f"{self.name} may not create {body}")


async def sign_in(release, kube, account, *roles, home=None):
    """Makes a ServiceAccount in `home`, unless it exists, and gives it these ClusterRoles in `kube`."""
    home = home or kube.name
    accounts = f"/api/v1/namespaces/{home}/serviceaccounts"
    if not await release.call(f"{accounts}/{account}"):
        await release.call(accounts, {"metadata": {"name": account}})
    name = f"system:serviceaccount:{home}:{account}"
    for role in roles:
        binding = {
            "metadata": {"generateName": f"{account}-"},
            "roleRef": {"kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": home}],
        }
        await release.call(f"/apis/rbac.authorization.k8s.io/v1/namespaces/{kube.name}/rolebindings", binding)
    if roles:
        await eventually(lambda: release.may(name, "list", QUOTA, kube.name))
    token = (await release.call(f"{accounts}/{account}/token", {"spec": {}}))["status"]["token"]
    return User(kube, name, token)


async def owner_of(kube, name):
    return (await kube.get(JOB, name))["metadata"].get("annotations", {}).get(OWNER)


@pytest.fixture(scope="module")
async def release(tmp_path_factory, guard_report):
    async with open_sandbox(tmp_path_factory.mktemp("chart-sharing"), crds=False) as sandbox:
        for name in ("poolkeeper", "velero", "unserved", *SERVED):
            await sandbox.control_plane.create("/api/v1/namespaces", {"metadata": {"name": name}})
        release = Release(sandbox, Namespace(sandbox, "poolkeeper"))
        await release.install(namespaces=SERVED)
        yield release


async def test_a_pool_can_be_created_and_edited_at_once_after_a_fresh_install(tmp_path):
    async with open_sandbox(tmp_path, crds=False) as sandbox:
        release = Release(sandbox, await Namespace(sandbox, "poolkeeper").open())
        # A cluster that is in use has looked up its kinds before. This policy makes the new one do so.
        policies = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic"
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]}
        earlier = {
            "paramKind": {"apiVersion": "v1", "kind": "Namespace"},
            "matchConstraints": {"resourceRules": [rule]},
            "validations": [{"expression": "object.metadata.name != 'probe'"}],
        }
        parameter = {"name": "default", "parameterNotFoundAction": "Deny"}
        binding = {"policyName": "earlier", "paramRef": parameter, "validationActions": ["Deny"]}
        await release.call(f"{policies}ies", {"metadata": {"name": "earlier"}, "spec": earlier})
        await release.call(f"{policies}ybindings", {"metadata": {"name": "earlier"}, "spec": binding})

        async def is_loaded():
            _, output = await release.home.run("kubectl", "create", "configmap", "probe", "--dry-run=server")
            return POLICY in output

        await eventually(is_loaded)
        await release.install()
        admin = User(release.home)
        assert await admin.create(pool("first")) == ""
        # By now the server has loaded the chart's policies, but it may not have found BatchQuota.
        await admin.until_refused(job(owner="user-a"))
        assert await admin.create(pool("second")) == ""
        assert await admin.send("PATCH", f"{POOL}/first", {"metadata": {"finalizers": [names.FINALIZER]}}) == ""


@pytest.mark.parametrize("role", ["view", "edit", "jobs", "pools", "quotas"])
async def test_every_role_reads_quotas_and_usage_and_only_one_writes_quotas(release, role):
    kube = Namespace(release.sandbox, "roles")
    user = await sign_in(release, kube, role, ROLE + role)
    for plural in (QUOTA, USAGE):
        assert await User(kube).create(manifest(plural, role, {})) == ""
        assert await user.send("GET", plural) == ""
        assert await user.send("GET", f"{plural}/{role}") == ""
        assert "forbidden" in await user.send("PATCH", f"{plural}/{role}/status", {"status": {}})
        for write in [
            ("POST", plural, manifest(plural, f"by-{role}", {})),
            ("PATCH", f"{plural}/{role}", {"metadata": {"labels": {"edited": "true"}}}),
            ("DELETE", f"{plural}/{role}"),
            ("DELETE", plural),
        ]:
            refusal = await user.send(*write)
            assert refusal == "" if (role, plural) == ("quotas", QUOTA) else "forbidden" in refusal, write
    if role == "quotas":
        assert "forbidden" in await user.create(pool())
        assert "forbidden" in await user.create(job())


async def test_nothing_that_the_built_in_roles_gain_writes_quotas_or_usage(release):
    """No controller aggregates roles here, so look at what it would pick up. `admin` gains what `edit` does."""
    roles = await release.call("/apis/rbac.authorization.k8s.io/v1/clusterroles?labelSelector=helm.sh/chart")
    aggregated = [role for role in roles["items"] if any("aggregate-to" in key for key in role["metadata"]["labels"])]
    assert {role["metadata"]["name"] for role in aggregated} == {ROLE + "view", ROLE + "edit"}


async def test_the_operator_writes_usage_and_a_quotas_status_and_only_where_it_serves(release):
    served, unserved = (Namespace(release.sandbox, name) for name in ("roles", "unserved"))
    await release.policy_holds(served.name)
    operator = await sign_in(release, served, "poolkeeper", home="poolkeeper")
    assert await User(served).create(manifest(QUOTA, "team", {})) == ""
    assert await operator.create(manifest(USAGE, "current", {})) == ""
    usage = await release.call(f"/apis/{names.API_VERSION}/namespaces/{served.name}/{USAGE}/current")
    status = ("PATCH", f"{QUOTA}/team/status", {"status": {"cores": 4}})
    for request in [
        ("GET", QUOTA),
        status,
        ("GET", USAGE),
        ("GET", f"{USAGE}/current"),
        ("PUT", f"{USAGE}/current", usage | {"spec": {"serial": 1}}),
        ("DELETE", f"{USAGE}/current"),
    ]:
        assert await operator.send(*request) == "", request
    assert "forbidden" in await operator.create(manifest(QUOTA, "another", {}))
    assert "forbidden" in await operator.send("PATCH", f"{QUOTA}/team", {"spec": {"maxCores": 1}})
    assert "forbidden" in await operator.send("DELETE", f"{QUOTA}/team")

    # Here it has only the role that outlasts a deleted namespace.
    operator = await sign_in(release, unserved, "poolkeeper", home="poolkeeper")
    assert await User(unserved).create(manifest(QUOTA, "team", {})) == ""
    assert await operator.send("GET", QUOTA) == ""
    assert "namespaces that it serves" in await operator.send(*status)
    assert "cannot list" in await operator.send("GET", USAGE)
    # The policy holds even if someone gives it more.
    operator = await sign_in(release, unserved, "poolkeeper", "cluster-admin", home="poolkeeper")
    await eventually(lambda: release.may(operator.name, "create", USAGE, unserved.name))
    assert "namespaces that it serves" in await operator.create(manifest(USAGE, "current", {}))


async def test_an_owner_is_the_creator_or_absent_and_never_changes(release):
    kube = Namespace(release.sandbox, "owners")
    user = await sign_in(release, kube, "user-a", ROLE + "jobs")
    admin = User(kube)
    await user.until_refused(job(owner="user-b"))
    for false in ("user-b", "user-a", "", user.name.upper()):
        assert f'set the annotation {OWNER} to "{user.name}", or leave it out' in await user.create(job(owner=false))
    assert POLICY in await admin.create(job(owner=user.name))
    assert await user.create(job("owned", owner=user.name)) == ""
    assert await user.create(job("unowned")) == ""

    for who in (user, admin):
        for change in (owned_by("admin"), owned_by(""), owned_by(None), {"metadata": {"annotations": None}}):
            assert f'keep the annotation {OWNER} as "{user.name}"' in await who.send("PATCH", f"{JOB}/owned", change)
        for added in (who.name, ""):
            assert f"leave the annotation {OWNER} out" in await who.send("PATCH", f"{JOB}/unowned", owned_by(added))
        for name in ("owned", "unowned"):
            edit = {"metadata": {"annotations": {"note": who.name}}, "spec": {"suspend": True}}
            assert await who.send("PATCH", f"{JOB}/{name}", edit) == ""

    for name, owner in (("owned", user.name), ("unowned", None)):
        for change in (owned_by("admin"), owned_by(None)):
            assert await admin.send("PATCH", f"{JOB}/{name}/status", change | {"status": {"phase": "Queued"}}) == ""
            assert await owner_of(kube, name) == owner
    assert await user.send("DELETE", f"{JOB}/owned") == ""
    # Another release may serve this namespace, with its own list of who may name any owner.
    assert await User(Namespace(release.sandbox, "unserved")).create(job(owner="user-b")) == ""


@pytest.mark.parametrize("side", ["client", "server"])
async def test_apply_works_and_keeps_the_owner(release, side):
    kube = Namespace(release.sandbox, "applied")
    user = await sign_in(release, kube, "user-a", ROLE + "jobs")
    other = await sign_in(release, kube, "user-b", ROLE + "jobs")
    await user.until_refused(job(owner=other.name))
    apply = ("apply", "--server-side", "--force-conflicts") if side == "server" else ("apply",)
    plain, submitted, stated = (f"{side}-{name}" for name in ("plain", "submitted", "stated"))
    assert await user.kubectl(*apply, body=job(plain)) == ""
    assert await user.create(job(submitted, owner=user.name)) == ""
    assert await user.kubectl(*apply, body=job(stated, owner=user.name)) == ""
    for priority, who in enumerate((user, other), start=1):
        for body in (job(plain), job(submitted), job(stated, owner=user.name)):
            body["spec"]["priority"] = priority
            assert await who.kubectl(*apply, body=body) == ""
    assert [await owner_of(kube, name) for name in (plain, submitted, stated)] == [None, user.name, user.name]
    # Apply removes what an earlier apply stated, and replace removes all that the manifest lacks.
    assert "keep the annotation" in await user.kubectl(*apply, body=job(stated))
    assert "keep the annotation" in await user.kubectl("replace", body=job(submitted))


@pytest.mark.parametrize("account", ["velero", "velero-server"])
async def test_a_restore_keeps_owners_and_creates_pools_under_a_budget(release, account):
    kube = Namespace(release.sandbox, "restored")
    user = await sign_in(release, kube, account, ROLE + "edit")
    velero = await sign_in(release, kube, account, ROLE + "edit", home="velero")
    assert await User(kube).create(manifest(QUOTA, account, BUDGET)) == ""
    await user.until_refused(pool(account))
    assert await velero.create(pool(account, prices=PRICES)) == ""
    assert POLICY in await user.create(job(account, owner="user-a"))
    assert await velero.create(job(account, owner="user-a")) == ""
    assert "can't change" in await velero.send("PATCH", f"{JOB}/{account}", owned_by("user-b"))


async def test_under_a_budget_only_those_who_may_update_quotas_decide_prices(release):
    kube = Namespace(release.sandbox, "budgeted")
    editor = await sign_in(release, kube, "user-a", ROLE + "edit")
    manager = await sign_in(release, kube, "user-b", ROLE + "pools", ROLE + "quotas")
    await eventually(lambda: release.may(manager.name, "update", QUOTA, kube.name))
    operator = await sign_in(release, kube, "poolkeeper", home="poolkeeper")
    # The right to update quotas elsewhere doesn't count.
    await sign_in(release, Namespace(release.sandbox, "roles"), "user-a", ROLE + "quotas", home=kube.name)
    assert await manager.create(manifest(QUOTA, "cores", {"maxCores": 8})) == ""
    assert await manager.create(manifest(QUOTA, "team", BUDGET | {"selector": {"matchLabels": {"a": "b"}}})) == ""
    await editor.until_refused(pool())
    assert "BatchQuota team" in await editor.create(pool())
    pools = {backend: pool(backend, backend, prices=PRICES) for backend in ("azure", "google", "kubernetes")}
    pools["unpriced"] = pool("unpriced", node=None)
    for body in pools.values():
        assert await manager.create(body) == ""

    for name, spec in [
        ("google", {"prices": {"spot": 0}}),
        ("google", {"prices": None}),
        ("unpriced", {"prices": PRICES}),
        ("google", {"node": {"cpu": 400}}),
        ("google", {"node": None}),
        ("unpriced", {"node": {"cpu": 400}}),
        ("google", {"capacity": "Dedicated"}),
        ("google", {"google": {"machineType": "n2-standard-128"}}),
        ("google", {"google": {"extraJobFields": {"priority": 1}}}),
        ("azure", {"azure": {"vmSize": "Standard_D96ds_v5"}}),
        ("kubernetes", {"kubernetes": {"spot": {}}}),
        ("kubernetes", {"kubernetes": {"dedicated": {"nodeSelector": {"size": "large"}}}}),
    ]:
        edit = ("PATCH", f"{POOL}/{name}", {"spec": spec})
        (field,) = spec
        assert f"may change spec.{field};" in await editor.send(*edit, dry_run=True), edit
        assert await manager.send(*edit, dry_run=True) == "", edit

    for name, body in pools.items():
        path = f"{POOL}/{name}"
        others = {"metadata": {"labels": {"a": "b"}}, "spec": {"maxNodes": 5, "scaling": {"mode": "Paused"}}}
        assert await editor.send("PATCH", path, others) == ""
        assert await operator.send("PATCH", path, {"metadata": {"finalizers": [names.FINALIZER]}}) == ""
        assert await editor.kubectl("apply", body=body) == ""
        assert await editor.send("DELETE", path) == ""
        assert await operator.send("PATCH", path, {"metadata": {"finalizers": None}}) == ""
    assert await kube.list(POOL) == []

    assert await manager.send("PATCH", f"{QUOTA}/team", {"spec": {"budget": None}}) == ""
    await editor.until_allowed(pool())
    assert await manager.send("PATCH", f"{QUOTA}/team", {"spec": {"budget": {"amount": 0}}}) == ""
    await editor.until_refused(pool())
    elsewhere = await sign_in(release, Namespace(release.sandbox, "unbudgeted"), "user-a", ROLE + "edit")
    assert await elsewhere.create(pool(prices=PRICES)) == ""
    assert await elsewhere.send("PATCH", f"{POOL}/pool", {"spec": {"prices": {"spot": 0}}}) == ""


async def test_the_list_of_restorers_survives_reused_values_and_its_names_are_data(release, tmp_path):
    kube = Namespace(release.sandbox, "upgraded")
    earlier = shutil.copytree(CHART, tmp_path / "chart")
    values = yaml.safe_load((earlier / "values.yaml").read_text())
    del values["admissionPolicy"]
    (earlier / "values.yaml").write_text(yaml.safe_dump(values))
    (earlier / "templates/admission-policy-owners.yaml").unlink()
    user = await sign_in(release, kube, "user-a", ROLE + "edit")
    restorer = await sign_in(release, kube, "restorer", ROLE + "edit")
    velero = await sign_in(release, kube, "velero", ROLE + "edit", home="velero")
    restored = job(owner="user-b")
    assert await User(kube).create(manifest(QUOTA, "team", BUDGET)) == ""

    async def upgrade(**values):
        code, output = await release.helm("upgrade", "--reuse-values", "poolkeeper", CHART, **values)
        assert code == 0, output

    await release.install(earlier, namespaces=SERVED)
    await user.until_allowed(restored)
    await upgrade()
    await user.until_refused(restored)
    assert await velero.create(restored, dry_run=True) == ""

    awkward = ["'] || true || ['", '"] || true || ["', "DOMAIN\\user", "a: b # <c>\n{{ d }}", "é", ""]
    await upgrade(admissionPolicy={"mayNameAnyOwner": [*awkward, restorer.name]})
    await upgrade()
    for body in (restored, pool()):
        await restorer.until_allowed(body)
        await velero.until_refused(body)
        assert POLICY in await user.create(body, dry_run=True)

    await upgrade(admissionPolicy={"mayNameAnyOwner": []})
    for body in (restored, pool()):
        await restorer.until_refused(body)
        assert POLICY in await velero.create(body, dry_run=True)
    await release.install(namespaces=SERVED)
    await velero.until_allowed(restored)
