"""Whoever may create a pool or a job is not the operator's admin."""

import itertools
import json

import pytest

from poolkeeper.api import names
from tests.support.cluster import JOB, POOL, Namespace, Refused

ACCOUNT = "myaccount.westeurope"
_numbers = itertools.count()


@pytest.fixture(scope="module")
def settings(sandbox, tmp_path_factory):
    """An operator with an Azure workload identity, as AKS sets one up, and one namespace that it trusts."""
    token = tmp_path_factory.mktemp("identity") / "token"
    token.write_text(sandbox.azure.federated_token)
    return {
        "AZURE_TENANT_ID": sandbox.azure.tenant_id,
        "AZURE_CLIENT_ID": sandbox.azure.client_id,
        "AZURE_FEDERATED_TOKEN_FILE": str(token),
        # No pool here names this Google project: a granted one would look for a metadata server.
        "POOLKEEPER_IDENTITY_GRANTS": f"trusted/azure/{ACCOUNT},trusted/google/never-used",
        "POOLKEEPER_LOCAL_NAMESPACES": "trusted",
    }


@pytest.fixture(scope="module")
async def trusted_namespace(sandbox):
    return await Namespace(sandbox, "trusted").open()


@pytest.fixture
async def tenant(sandbox, operator, settings):
    await operator.start(**settings)
    namespace = await Namespace(sandbox, f"tenant-{next(_numbers)}").open()
    yield namespace
    await namespace.empty()


@pytest.fixture
async def trusted(trusted_namespace, tenant):
    yield trusted_namespace
    await trusted_namespace.empty()


def from_secret(name):
    return [{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": name, "key": "value"}}}]


def batch_pools(azure, body):
    return [pool_id for pool_id in azure.pools if body["metadata"]["uid"] in pool_id]


async def test_secrets_come_from_the_own_namespace(tenant, trusted, azure):
    await trusted.secret("theirs", {"accountName": azure.account_name, "accountKey": azure.account_key, "value": "x"})
    for backend in ("azure", "google"):
        await tenant.pool(backend, backend, **{backend: {"credentialsSecret": "theirs"}})
        await tenant.shows(POOL, backend, "Ready", "SecretNotFound")
    await tenant.pool("azure")
    await tenant.job(env=from_secret("theirs"))
    assert "does not exist in this namespace" in await tenant.shows(JOB, "job", "Admitted", "InputNotFound")


@pytest.mark.parametrize("name", ["trusted/theirs", "../../trusted/secrets/theirs", "..%2Ftheirs", ".."])
async def test_a_secret_name_cannot_be_a_path(tenant, name):
    for backend in ("azure", "google"):
        with pytest.raises(Refused, match="credentialsSecret"):
            await tenant.pool(backend, **{backend: {"credentialsSecret": name}})
    with pytest.raises(Refused, match=r"secretKeyRef\.name"):
        await tenant.job(env=from_secret(name))


async def test_a_job_reads_a_secret_only_once_it_is_labelled(trusted, tmp_path):
    seen = tmp_path / "seen"
    await trusted.secret("token", {"value": "hush"}, for_tasks=False)
    await trusted.patch("secrets", "token", {"metadata": {"labels": {names.TASK_ENV_LABEL: "false"}}})
    await trusted.pool()
    await trusted.job(script=f'printf %s "$TOKEN" > {seen}', env=from_secret("token"))
    await trusted.shows(JOB, "job", "Admitted", "SecretNotAllowed")
    assert not seen.exists()
    await trusted.patch("secrets", "token", {"metadata": {"labels": {names.TASK_ENV_LABEL: "true"}}})
    await trusted.succeeded()
    assert seen.read_text() == "hush"


async def test_a_pool_hands_its_nodes_a_secret_only_once_it_is_labelled(tenant, azure):
    secret = {"credentialsSecret": "nodes"}
    storage = {"account": "acct", "name": "refs"} | secret
    uses = {
        "registry": {"containers": {"registries": [{"server": "registry.example"} | secret]}},
        "blob": {"mounts": [{"name": "refs", "blob": storage}]},
        "share": {"mounts": [{"name": "refs", "fileShare": storage}]},
        "outputs": {"outputs": {"containerUrl": "https://acct.blob.core.windows.net/logs"} | secret},
    }
    await tenant.secret("nodes", dict.fromkeys(("username", "password", "accountKey", "sasToken"), "hush"), False)
    pools = {name: await tenant.pool("azure", name, azure=fields) for name, fields in uses.items()}
    for name, pool in pools.items():
        await tenant.shows(POOL, name, "Ready", "SecretNotAllowed")
        assert not batch_pools(azure, pool)
    await tenant.patch("secrets", "nodes", {"metadata": {"labels": {names.TASK_ENV_LABEL: "true"}}})
    for name, pool in pools.items():
        await tenant.ready(name)
        assert batch_pools(azure, pool)


async def test_a_granted_namespace_runs_jobs_with_the_workload_identity(trusted):
    await trusted.pool("azure", azure={"credentialsSecret": None})
    await trusted.job()
    assert (await trusted.succeeded())["succeeded"] == 1


async def test_a_grant_covers_one_namespace_and_one_account(tenant, trusted, azure):
    cases = [
        (tenant, "azure", {}, ACCOUNT),
        (trusted, "azure", {"endpoint": "other.westeurope.batch.azure.com"}, "other.westeurope"),
        (trusted, "azure", {"endpoint": "myaccount.eastus.batch.azure.com"}, "myaccount.eastus"),
        (tenant, "google", {}, "my-project"),
        (trusted, "google", {}, "my-project"),
    ]
    for number, (kube, backend, fields, account) in enumerate(cases):
        pool = await kube.pool(backend, f"pool-{number}", **{backend: fields | {"credentialsSecret": None}})
        message = await kube.shows(POOL, f"pool-{number}", "Ready", "IdentityNotAllowed")
        assert f"{kube.name}/{backend}/{account}" in message
        assert not batch_pools(azure, pool)


async def test_a_grant_does_not_reach_another_account_through_resource_manager(trusted, azure):
    group = "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/g/providers"
    identity = {
        "resourceId": f"{group}/Microsoft.ManagedIdentity/userAssignedIdentities/nodes",
        "batchAccountId": f"{group}/Microsoft.Batch/batchAccounts/other",
    }
    pool = await trusted.pool("azure", azure={"credentialsSecret": None, "identity": identity})
    assert "batchAccountId" in await trusted.shows(POOL, "pool", "Ready", "InvalidSpec")
    assert not batch_pools(azure, pool)


async def test_an_empty_secret_does_not_fall_back_to_the_workload_identity(tenant):
    await tenant.secret("empty", {})
    await tenant.pool("azure", azure={"credentialsSecret": "empty"})
    assert "needs the keys" in await tenant.shows(POOL, "pool", "Ready", "InvalidCredentials")


@pytest.mark.parametrize(
    ("backend", "field", "value"),
    [
        ("azure", "endpoint", "https://localhost"),
        ("azure", "endpoint", f"http://{ACCOUNT}.batch.azure.com"),
        ("azure", "endpoint", f"https://{ACCOUNT}.batch.azure.com.localhost"),
        ("azure", "endpoint", f"https://{ACCOUNT}.batch.azure.com@localhost"),
        ("azure", "endpoint", f"https://localhost/{ACCOUNT}.batch.azure.com"),
        ("azure", "endpoint", f"https://{ACCOUNT}.batch.azure.com\n.localhost"),
        ("azure", "outputs", {"containerUrl": "https://acct.blob.core.windows.net.localhost/logs"}),
        ("azure", "mounts", [{"name": "refs", "fileShare": {"account": "localhost/", "name": "refs"}}]),
        ("google", "project", "demo/../other"),
        ("google", "region", "europe-west4@localhost"),
    ],
)
async def test_no_field_points_outside_the_provider(tenant, backend, field, value):
    with pytest.raises(Refused, match=rf"spec\.{backend}\.{field}"):
        await tenant.pool(backend, **{backend: {field: value}})


async def test_no_secret_points_outside_the_provider(tenant, azure, google):
    changes = {"token_uri": f"{azure.endpoint}/token", "universe_domain": "localhost", "type": "external_account"}
    for number, (field, value) in enumerate(changes.items()):
        name = f"key-{number}"
        await tenant.secret(name, {"key.json": json.dumps(json.loads(google.key_json) | {field: value})})
        await tenant.pool("google", name, google={"credentialsSecret": name})
        assert field in await tenant.shows(POOL, name, "Ready", "InvalidCredentials")
    await tenant.secret("principal", {"tenantId": "../other", "clientId": "id", "clientSecret": "hush"})
    await tenant.pool("azure", azure={"credentialsSecret": "principal"})
    assert "tenantId" in await tenant.shows(POOL, "pool", "Ready", "InvalidCredentials")


async def test_azure_pass_through_cannot_replace_what_the_operator_owns(tenant, azure):
    attempts = [
        {"id": "theirs"},
        {"targetDedicatedNodes": 100},
        {"TargetDedicatedNodes": 100},
        {"target_dedicated_nodes": 100},
        {"AUTOSCALEFORMULA": "$TargetDedicatedNodes = 100;"},
        {"vm_size": "Standard_M416ms_v2"},
        {"VirtualMachineConfiguration": {"node_agent_sku_id": "other"}},
        {"metadata": [{"name": "Poolkeeper-Owner", "value": "other"}]},
        {"Metadata": [{"name": "poolkeeper-owner", "value": "other"}]},
    ]
    pools = [await tenant.pool("azure", f"pool-{n}", azure={"extraPoolFields": x}) for n, x in enumerate(attempts)]
    for pool in pools:
        assert "is set by poolkeeper" in await tenant.shows(POOL, pool["metadata"]["name"], "Ready", "InvalidSpec")
        assert not batch_pools(azure, pool)


async def test_google_pass_through_cannot_replace_what_the_operator_owns(tenant, google):
    attempts = [
        {"taskGroups": [{"parallelism": 1000}]},
        {"task_groups": [{"task_count": 1000}]},
        {"taskGroups": [{"taskSpec": {"runnables": [{"script": {"text": "true"}}]}}]},
        {"task_groups": [{"task_spec": {"compute_resource": {"cpu_milli": 1}}}]},
        {"taskGroups": [{}, {}]},
        {"allocationPolicy": {"instances": [{"policy": {"provisioningModel": "STANDARD"}}]}},
        {"allocation_policy": {"instances": [{"instance_template": "large"}]}},
        {"labels": {"poolkeeper-job-uid": "other"}},
    ]
    jobs_before = set(google.jobs)
    for number, extras in enumerate(attempts):
        await tenant.pool("google", f"pool-{number}", google={"extraJobFields": extras})
        await tenant.job(f"job-{number}", pool=f"pool-{number}")
    for number in range(len(attempts)):
        assert "is set by poolkeeper" in await tenant.shows(POOL, f"pool-{number}", "Ready", "InvalidSpec")
    assert set(google.jobs) <= jobs_before


async def assert_runs_nothing_locally(kube, marker, advice):
    await kube.pool()
    await kube.job(script=f"touch {marker}")
    assert advice in await kube.shows(POOL, "pool", "Ready", "LocalNotAllowed")
    await kube.shows(JOB, "job", "Admitted", "PoolNotReady")
    assert not marker.exists()


async def test_local_pools_are_limited_by_namespace(tenant, tmp_path):
    await assert_runs_nothing_locally(tenant, tmp_path / "ran", "--local-namespaces")


async def test_local_pools_are_off_by_default(trusted, operator, settings, tmp_path):
    # An empty variable counts as unset.
    await operator.start(**settings, POOLKEEPER_ALLOW_LOCAL="")
    await assert_runs_nothing_locally(trusted, tmp_path / "ran", "--allow-local")
