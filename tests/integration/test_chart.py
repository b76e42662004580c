"""The chart on a real API server. Pods never start there, so the operator runs as a process with a pod's settings."""

import json
import re
import shutil

import aiohttp
import pytest
import yaml

from poolkeeper.api import crd, names
from poolkeeper.cli.run import run
from poolkeeper.client import connect
from poolkeeper.controller.pins import sheet_name
from poolkeeper.sandbox.sandbox import open_sandbox
from poolkeeper.settings import Settings
from tests.support.chart import CHART, DEPLOYMENT, OPERATOR, POLICY, ROOT, Release
from tests.support.cluster import JOB, POOL, Namespace, Refused, eventually
from tests.support.kubelet import PlayedKubelet

EXAMPLES = sorted((ROOT / "examples").glob("*.yaml"))
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
LEASE = "/apis/coordination.k8s.io/v1/namespaces/poolkeeper/leases/poolkeeper"
CLIENT_ID = "00000000-0000-0000-0000-000000000001"
LOCAL = {"enabled": True}
EVICTABLE_VOLUMES = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"


@pytest.fixture(scope="module")
async def cluster(tmp_path_factory, guard_report):
    async with open_sandbox(tmp_path_factory.mktemp("chart"), crds=False) as sandbox:
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        await sandbox.control_plane.create("/api/v1/namespaces", {"metadata": {"name": "poolkeeper", "labels": labels}})
        yield sandbox


@pytest.fixture
async def release(cluster):
    release = Release(cluster, Namespace(cluster, "poolkeeper"))
    yield release
    print(await release.stop_replicas())


def assert_untroubled(log):
    lines = [json.loads(line) for line in log.splitlines()]
    assert lines
    assert not [line for line in lines if "exc_info" in line or re.search(r"\b403\b|(?i:forbidden)", line["message"])]


async def admit_pod(release):
    template = (await release.call(DEPLOYMENT))["spec"]["template"]
    template["metadata"]["name"] = "operator"
    return await release.call("/api/v1/namespaces/poolkeeper/pods?dryRun=All", template)


@pytest.mark.long
async def test_install_upgrade_and_uninstall(release, tmp_path):
    home, earlier = release.home, shutil.copytree(CHART, tmp_path / "chart")
    for path in earlier.glob("files/crds/*.yaml"):
        definition = yaml.safe_load(path.read_text())
        del definition["spec"]["versions"][0]["additionalPrinterColumns"]
        path.write_text(yaml.safe_dump(definition))
    await release.install(earlier, replicas=2)
    deployment = await release.call(DEPLOYMENT)
    assert deployment["metadata"]["labels"]["app.kubernetes.io/name"] == "poolkeeper"
    assert deployment["spec"]["strategy"]["type"] == "RollingUpdate"
    pod = (await admit_pod(release))["spec"]
    (container,) = pod["containers"]
    env = {variable["name"]: variable["value"] for variable in container["env"]}
    assert env["POOLKEEPER_METRICS_HOST"] == "0.0.0.0"
    assert int(env["POOLKEEPER_METRICS_PORT"]) == container["ports"][0]["containerPort"]
    assert pod["enableServiceLinks"] is False
    evictable = deployment["spec"]["template"]["metadata"]["annotations"][EVICTABLE_VOLUMES]
    assert evictable.split(",") == [volume["name"] for volume in pod["volumes"] if "emptyDir" in volume]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    writable = {mount["mountPath"] for mount in container["volumeMounts"] if not mount.get("readOnly")}
    assert writable == {"/tmp", env["POOLKEEPER_STATE_DIR"]}
    unconfined = {"serviceAccountName": "poolkeeper", "containers": [{"name": "root", "image": "poolkeeper"}]}
    with pytest.raises(Refused, match="violates PodSecurity"):
        await home.request("POST", "pods", body={"metadata": {"name": "root"}, "spec": unconfined})

    identity = {"azure": {"clientId": CLIENT_ID}, "google": {"serviceAccount": "pk@demo.iam.gserviceaccount.com"}}
    notes = await release.install(localPools=LOCAL, persistence={"enabled": True}, identity=identity)
    assert "Local pools are ON" in notes
    assert "identity.grants" in notes
    for definition in crd.definitions():
        installed = await release.call(f"{CRDS}/{definition['metadata']['name']}")
        # The server drops empty fields, so compare with what it makes of the definition.
        arguments = ("replace", "--dry-run=server", "--output=json", "--filename=-")
        assert installed["spec"] == json.loads(await home.kubectl(*arguments, stdin=json.dumps(definition)))["spec"]
    assert (await release.call(DEPLOYMENT))["spec"]["strategy"] == {"type": "Recreate"}
    pod = await admit_pod(release)
    assert EVICTABLE_VOLUMES not in pod["metadata"].get("annotations", {})
    assert pod["metadata"]["labels"]["azure.workload.identity/use"] == "true"
    annotations = (await home.get("serviceaccounts", "poolkeeper"))["metadata"]["annotations"]
    assert annotations["azure.workload.identity/client-id"] == CLIENT_ID
    assert annotations["iam.gke.io/gcp-service-account"] == identity["google"]["serviceAccount"]
    (claim,) = [each["persistentVolumeClaim"] for each in pod["spec"]["volumes"] if each["name"] == "state"]

    # The outgoing pod holds no lease.
    await release.install()
    assert (await release.call(DEPLOYMENT))["spec"]["strategy"] == {"type": "Recreate"}

    await home.job()
    code, output = await release.helm("uninstall", "poolkeeper")
    assert code == 0, output
    assert await release.call(DEPLOYMENT) is None
    cluster_wide = "clusterroles,clusterrolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings"
    assert "poolkeeper" not in await home.kubectl("get", cluster_wide, "--output=name")
    assert "deletionTimestamp" not in (await home.get("persistentvolumeclaims", claim["claimName"]))["metadata"]
    assert await home.get(JOB, "job")
    await home.delete(JOB, "job")


@pytest.mark.long
@pytest.mark.parametrize("listed", [False, True], ids=["cluster-wide", "listed"])
async def test_the_operator_has_the_rights_it_needs_and_no_more(release, listed):
    kube = await Namespace(release.sandbox, "listed" if listed else "anywhere").open()
    await release.install(localPools=LOCAL, namespaces=["default", kube.name] if listed else [])
    await release.policy_holds(kube.name)
    denied_before = await release.denials()
    await kube.kubectl("apply", *(f"--filename={example}" for example in EXAMPLES))
    await release.start_replica()
    await kube.pool()
    await kube.secret("token", {"value": "hush"})
    await kube.config_map("sheet", {"rows": "liver\nlung\n"})
    sheet_job = await kube.job(
        script='[ "$TOKEN" = hush ] && [ -n "$TASK_ITEM" ]',
        itemsFrom={"configMapKeyRef": {"name": "sheet", "key": "rows"}},
        env=[{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "token", "key": "value"}}}],
    )
    assert (await kube.succeeded())["succeeded"] == 2
    copy = sheet_name(sheet_job["metadata"]["uid"], 0)
    assert await kube.get("configmaps", copy)
    await kube.edit(JOB, "job", ttlSecondsAfterFinished=0)
    await kube.gone(JOB, "job")
    await kube.gone("configmaps", copy)
    await kube.event("AllTasksSucceeded")
    assert {"azure", "google", "local"} <= {field for pool in await kube.list(POOL) for field in pool["spec"]}
    for job in await kube.list(JOB):
        await kube.succeeded(job["metadata"]["name"])
    await kube.empty()
    assert_untroubled(await release.stop_replicas())
    assert await release.denials() == denied_before

    for verb, resource in [("list", "secrets"), ("watch", "secrets"), ("create", "pods"), ("list", "namespaces")]:
        assert not await release.may(OPERATOR, verb, resource, kube.name), (verb, resource)
    assert await release.may(OPERATOR, "get", "secrets", "kube-system") is not listed


async def test_pod_rights_reach_only_the_listed_namespaces_and_are_enough(release):
    kube = await Namespace(release.sandbox, "with-pods").open()
    kubelet = await PlayedKubelet(kube).open()
    await release.install(kubernetesPools={"enabled": True, "namespaces": [kube.name]})
    await release.policy_holds(kube.name)
    denied_before = await release.denials()
    await release.start_replica()
    await kube.pool("kubernetes")
    await kube.job(image="busybox", retries=1)
    await kubelet.run(1, "Error")
    await kubelet.run()
    await kube.succeeded()
    await kube.empty()
    assert_untroubled(await release.stop_replicas())
    assert await release.denials() == denied_before
    assert not await release.may(OPERATOR, "create", "pods", "default")
    assert not await release.may(OPERATOR, "create", "pods/exec", kube.name)
    assert not await release.may(OPERATOR, "create", "serviceaccounts", kube.name)


async def test_the_policy_holds_the_operators_writes_to_its_own_objects(release):
    kube = await Namespace(release.sandbox, "guarded").open()
    await PlayedKubelet(kube).open()
    await release.install(kubernetesPools={"enabled": True})
    await release.policy_holds(kube.name)
    uid = (await kube.job())["metadata"]["uid"]
    await kube.pool("google")
    await kube.job("expires", ttlSecondsAfterFinished=0)
    ours = {names.JOB_UID_LABEL: uid}
    ledger = f"poolkeeper-{uid}-ledger"
    pod = {"containers": [{"name": "task", "image": "busybox"}]}
    # The ledger has lost its label, and so have two pods.
    for name in ("theirs", "poolkeeper-dashboard", ledger):
        await kube.config_map(name, {})
    released = {"name": "released", "annotations": {names.TRY_ANNOTATION: "{}"}}
    for metadata in ({"name": "theirs"}, {"name": "ours", "labels": ours}, released):
        await kube.request("POST", "pods", body={"metadata": metadata, "spec": pod})
    await kube.request(
        "POST", "pods", body={"metadata": {"name": "bare", "finalizers": [names.FINALIZER]}, "spec": pod}
    )
    core = f"/api/v1/namespaces/{kube.name}"
    jobs = f"/apis/{names.API_VERSION}/namespaces/{kube.name}/{JOB}"
    leases = LEASE.rpartition("/")[0]

    def labelled(name, **fields):
        return {"metadata": {"name": name, "labels": ours}, **fields}

    def event(api_version, kind):
        about = {"apiVersion": api_version, "kind": kind, "namespace": kube.name, "name": "job"}
        return {"metadata": {"name": "event"}, "involvedObject": about}

    kept = ("items", "items-2", "items-0123456789ab", "files-0", "records-3", "launch-1", "output-7", "failures-0")
    for write in [
        *(("POST", f"{core}/configmaps", labelled(f"poolkeeper-{uid}-{ending}")) for ending in kept),
        ("PUT", f"{core}/configmaps/{ledger}", labelled(ledger)),
        ("DELETE", f"{core}/configmaps/{ledger}"),
        ("POST", f"{core}/pods", labelled("new", spec=pod)),
        ("PATCH", f"{core}/pods/ours", {"metadata": {"annotations": {names.TIMED_OUT_ANNOTATION: "true"}}}),
        ("PATCH", f"{core}/pods/bare", {"metadata": {"finalizers": None}}),
        ("DELETE", f"{core}/pods/ours"),
        ("DELETE", f"{core}/pods/released"),
        ("PATCH", f"{jobs}/job", {"metadata": {"finalizers": [names.FINALIZER]}}),
        ("PATCH", f"{jobs}/job/status", {"status": {"phase": "Queued"}}),
        ("DELETE", f"{jobs}/expires"),
        ("POST", f"{core}/events", event(names.API_VERSION, names.JOB_KIND)),
    ]:
        assert await release.as_operator(*write) == "", write
    for write in [
        ("POST", "/api/v1/namespaces/kube-system/configmaps", labelled("coredns-custom")),
        ("POST", f"{core}/configmaps", {"metadata": {"generateName": "poolkeeper-", "labels": ours}}),
        ("PUT", f"{core}/configmaps/theirs", labelled("theirs")),
        ("DELETE", f"{core}/configmaps/theirs"),
        ("DELETE", f"{core}/configmaps/poolkeeper-dashboard"),
        ("POST", f"{core}/pods", {"metadata": {"name": "new"}, "spec": pod}),
        ("PATCH", f"{core}/pods/theirs", labelled("theirs")),
        ("DELETE", f"{core}/pods/theirs"),
        ("PATCH", f"{jobs}/job", {"spec": {"ttlSecondsAfterFinished": 0}}),
        ("DELETE", f"{jobs}/job"),
        ("DELETE", f"/apis/{names.API_VERSION}/namespaces/{kube.name}/{POOL}/pool"),
        ("POST", f"{core}/events", event("v1", "Pod")),
        ("POST", leases, {"metadata": {"name": "another-controller"}}),
    ]:
        assert POLICY in await release.as_operator(*write), write
    await kube.empty()


@pytest.mark.long
async def test_a_deleted_namespace_is_cleaned_up_and_the_others_go_on(release):
    doomed, other, unlisted = [
        await Namespace(release.sandbox, name).open() for name in ("doomed", "other", "unlisted")
    ]
    await release.install(namespaces=[doomed.name, other.name])
    await release.start_replica()
    await doomed.pool("azure")
    await doomed.job(script="sleep 600")
    await doomed.running(1)
    # No namespace controller runs here. It deletes the kinds in no fixed order, and this is the worst.
    await doomed.kubectl("delete", "namespace", doomed.name, "--wait=false")
    await doomed.kubectl("delete", "rolebindings,roles,secrets", "--all")
    await doomed.empty()
    assert not release.sandbox.azure.pools

    await unlisted.job()
    path = f"/apis/{names.API_VERSION}/namespaces/{unlisted.name}/{JOB}/job"
    assert POLICY in await release.as_operator("PATCH", path, {"metadata": {"finalizers": [names.FINALIZER]}})
    assert POLICY in await release.as_operator("PATCH", f"{path}/status", {"status": {"phase": "Failed"}})
    await unlisted.empty()
    await other.pool("google")
    await other.job()
    await other.succeeded()
    await other.empty()


@pytest.mark.long
async def test_a_deleted_namespace_that_kubernetes_does_not_empty_loses_its_pools_and_jobs(release):
    stuck = await Namespace(release.sandbox, "stuck").open()
    await release.install(namespaces=[stuck.name])
    await release.policy_holds(stuck.name)
    await release.start_replica()
    await stuck.pool("azure")
    await stuck.job(script="sleep 600")
    await stuck.running(1)
    # No namespace controller runs here, which looks the same as one that waits for a pod.
    await stuck.kubectl("delete", "namespace", stuck.name, "--wait=false")
    await stuck.gone(JOB, "job")
    await stuck.gone(POOL, "pool")
    assert not release.sandbox.azure.pools


@pytest.mark.long
async def test_a_namespace_that_may_not_be_read_holds_up_no_other_and_is_served_once_it_may(release):
    closed, other = [await Namespace(release.sandbox, name).open() for name in ("closed", "open")]
    values = {"namespaces": [closed.name, other.name], "rbac": {"namespaceCleanup": False}}
    await release.install(**values)
    await closed.kubectl("delete", "rolebindings", "--all")
    await release.start_replica()
    for kube in (closed, other):
        await kube.pool("google")
        await kube.job()
    await other.succeeded()
    assert not await closed.status(JOB, "job")
    await release.install(**values)
    await closed.succeeded()
    for kube in (closed, other):
        await kube.empty()
    log = await release.stop_replicas()
    assert log.count("namespace closed is not served") == 1 and '"ERROR"' not in log


async def test_the_roles_for_jobs_and_for_pools_each_write_only_their_kind(release, tmp_path):
    kube = await Namespace(release.sandbox, "split").open()
    await release.install()
    for role, own, other in (("jobs", JOB, POOL), ("pools", POOL, JOB)):
        await kube.kubectl("create", "rolebinding", role, "--user", role, f"--clusterrole=poolkeeper:poolkeeper-{role}")
        await eventually(lambda role=role, other=other: release.may(role, "list", other, kube.name), patience=5)
        for verb in ("create", "update", "patch", "delete"):
            assert await release.may(role, verb, own, kube.name)
            assert not await release.may(role, verb, other, kube.name)
            assert not await release.may(role, verb, f"{own}/status", kube.name)
        assert not await release.may(role, "get", "secrets", kube.name)

    await kube.pool()
    await kube.kubectl("create", "serviceaccount", "user")
    await kube.kubectl(
        "create", "rolebinding", "user", "--serviceaccount=split:user", "--clusterrole=poolkeeper:poolkeeper-jobs"
    )
    kubeconfig = tmp_path / "kubeconfig"
    release.sandbox.control_plane.write_kubeconfig(kubeconfig, (await kube.kubectl("create", "token", "user")).strip())
    async with connect(kube.name, kubeconfig=str(kubeconfig)) as client:
        # The second time, the ConfigMap of the first is still there.
        for _ in range(2):
            spec = {"pool": "pool", "count": 1, "command": ["true"]}
            job = await client.submit("job", spec, files={"run.sh": b"true"})
            (owner,) = (await kube.get("configmaps", "job-files"))["metadata"]["ownerReferences"]
            assert owner["uid"] == job.uid
            await client.delete("job")
    await kube.empty()


async def test_as_argo_cd_renders_it_nothing_that_holds_jobs_is_pruned_and_no_two_pods_overlap(release):
    """Argo CD runs `helm template`, in which `lookup` finds nothing."""

    async def render(**values):
        code, output = await release.helm("template", "poolkeeper", CHART, **values)
        assert code == 0, output
        return [body for body in yaml.load_all(output, yaml.CSafeLoader) if body]

    made = await render(localPools=LOCAL, persistence={"enabled": True})
    kept = [body for body in made if body["kind"] in ("CustomResourceDefinition", "PersistentVolumeClaim")]
    assert len(kept) == len(names.PLURALS) + 1
    for body in kept:
        assert body["metadata"]["annotations"] == {
            "helm.sh/resource-policy": "keep",
            "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
            "kustomize.toolkit.fluxcd.io/prune": "disabled",
        }
    made = {body["kind"]: body for body in await render(admissionPolicy={"enabled": False})}
    assert made["Deployment"]["spec"]["strategy"] == {"type": "Recreate"}
    assert POLICY not in made


@pytest.mark.long
async def test_a_standby_replica_is_healthy_and_takes_over(release):
    kube = await Namespace(release.sandbox, "replicated").open()
    await release.install(replicas=2, namespaces=[kube.name])
    denied_before = await release.denials()

    async def leads(port):
        async with aiohttp.ClientSession() as session, session.get(f"http://127.0.0.1:{port}/metrics") as response:
            return "\npoolkeeper_leader 1" in await response.text()

    first = await release.start_replica()
    await eventually(lambda: leads(first))
    second = await release.start_replica()
    assert not await leads(second)
    await release.replicas[0].stop()
    await eventually(lambda: leads(second))
    await kube.pool()
    await kube.shows(POOL, "pool", "Ready", "LocalNotAllowed")
    await kube.empty()
    assert (await release.call(LEASE))["spec"]["holderIdentity"]
    assert_untroubled(await release.stop_replicas())
    assert await release.denials() == denied_before


async def test_viewers_read_editors_write_and_neither_writes_status(release):
    await release.install()
    for role in ("view", "edit"):
        # No controller aggregates roles here, so bind what it would pick up.
        selector = f"app.kubernetes.io/name=poolkeeper,rbac.authorization.k8s.io/aggregate-to-{role}=true"
        (found,) = (await release.call(f"/apis/rbac.authorization.k8s.io/v1/clusterroles?labelSelector={selector}"))[
            "items"
        ]
        await release.home.kubectl(
            "create", "rolebinding", role, "--user", role, "--clusterrole", found["metadata"]["name"]
        )
        await eventually(lambda role=role: release.may(role, "list", JOB, "poolkeeper"))
        for plural in (POOL, JOB):
            for verb in ("create", "update", "patch", "delete"):
                assert await release.may(role, verb, plural, "poolkeeper") is (role == "edit")
                assert not await release.may(role, verb, f"{plural}/status", "poolkeeper")
    denied_before = await release.denials()
    _, output = await release.home.run("kubectl", "--as=view", "--namespace=default", "get", JOB)
    assert "Forbidden" in output
    assert await release.denials() > denied_before


async def test_monitoring_objects_embed_the_files_and_select_the_operator(release):
    metrics = {
        part: {"enabled": True, "labels": {"release": "mon"}}
        for part in ("serviceMonitor", "prometheusRule", "dashboard")
    }
    code, output = await release.helm("template", "poolkeeper", CHART, metrics=metrics, crds={"install": False})
    assert code == 0, output
    made = {body["kind"]: body for body in yaml.safe_load_all(output) if body}
    assert "CustomResourceDefinition" not in made
    assert made["PrometheusRule"]["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert json.loads(made["ConfigMap"]["data"]["poolkeeper.json"]) == json.loads(
        (CHART / "files/dashboard.json").read_text()
    )
    for kind in ("ServiceMonitor", "PrometheusRule", "ConfigMap"):
        assert made[kind]["metadata"]["labels"]["release"] == "mon"
    monitor, service, pod = made["ServiceMonitor"]["spec"], made["Service"], made["Deployment"]["spec"]["template"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    (endpoint,), (port,) = monitor["endpoints"], service["spec"]["ports"]
    assert endpoint["honorLabels"]
    assert endpoint["port"] == port["name"]
    assert port["targetPort"] == pod["spec"]["containers"][0]["ports"][0]["name"]


async def test_grants_and_local_namespaces_reach_the_operator(release):
    grants = ["a/azure/myaccount.westeurope", "b/google/my-project"]
    values = {"identity": {"grants": grants}, "localPools": LOCAL | {"namespaces": ["a", "b"]}}
    code, output = await release.helm("template", CHART, "--show-only", "templates/deployment.yaml", **values)
    assert code == 0, output
    _, *arguments = yaml.safe_load(output)["spec"]["template"]["spec"]["containers"][0]["args"]
    settings = Settings(**{name: value for name, value in run.make_context("run", arguments).params.items() if value})
    assert (settings.identity_grants, settings.local_namespaces, settings.lease) == (grants, ["a", "b"], None)


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"replicas": 2, "localPools": LOCAL}, "set replicas to 1"),
        ({"persistence": {"enabled": True}}, "only local pools keep state"),
        ({"namespaces": ["a"], "localPools": {"namespaces": ["b"]}}, "names b, which is not in namespaces"),
        ({"namespaces": ["a"], "identity": {"grants": ["b/google/demo"]}}, "b/google/demo is for a namespace"),
        ({"namespaces": ["a"], "kubernetesPools": {"namespaces": ["b"]}}, "names b, which is not in namespaces"),
        ({"identity": {"grants": ["a/azure/no-region"]}}, "identity/grants/0"),
        ({"admissionPolicy": {"mayNameAnyOwner": "user-a"}}, "admissionPolicy/mayNameAnyOwner"),
        ({"replicaCount": 2}, "replicaCount"),
    ],
)
async def test_values_that_cannot_work_are_refused(release, values, complaint):
    code, output = await release.helm("template", CHART, **values)
    assert code != 0
    assert complaint in output
