import asyncio
import base64
from datetime import UTC, datetime, timedelta

import pytest
from azure.batch import models
from azure.core.credentials import AzureNamedKeyCredential
from azure.core.exceptions import ClientAuthenticationError, HttpResponseError, ServiceRequestError
from azure.identity.aio import ClientSecretCredential, WorkloadIdentityCredential
from azure.mgmt.batch.aio import BatchManagementClient
from pydantic import ValidationError

from tests.emulators.azure_support import MACHINE, batch_fixture, listed, refused, shell, task_body, until  # noqa: F401


def secret_credential(batch, secret=None):
    emulator = batch.emulator
    secret = secret or emulator.client_secret
    return ClientSecretCredential(
        emulator.tenant_id, emulator.client_id, secret, authority=emulator.endpoint, **batch.trust()
    )


async def task_ids(batch, **options):
    return [task.id for task in await listed(batch.client.list_tasks("job", **options))]


async def test_a_rotated_key_locks_out_the_old_one(batch):
    await batch.add_pool()
    batch.emulator.account_key = base64.b64encode(b"rotated").decode()
    with refused(403, "AuthenticationFailed"):
        await batch.client.get_pool("pool")
    async with batch.connect() as client:
        assert (await client.get_pool("pool")).id == "pool"


async def test_a_signature_covers_the_account_and_the_date(batch):
    async with batch.connect(AzureNamedKeyCredential("other", batch.emulator.account_key)) as client:
        with refused(403, "AuthenticationFailed"):
            await client.get_pool("pool")
    with refused(403, "AuthenticationFailed"):
        await batch.client.get_pool("pool", ocp_date=datetime.now(UTC) - timedelta(hours=1))


async def test_a_client_secret_buys_a_token(batch):
    async with secret_credential(batch) as credential, batch.connect(credential) as client:
        assert await listed(client.list_pools()) == []
    async with secret_credential(batch, "wrong") as credential, batch.connect(credential) as client:
        with pytest.raises(ClientAuthenticationError, match="AADSTS7000215"):
            await listed(client.list_pools())


async def test_a_federated_token_buys_a_token_for_one_audience(batch):
    emulator, token_file = batch.emulator, batch.folder / "token"
    token_file.write_text(emulator.federated_token)
    async with WorkloadIdentityCredential(
        tenant_id=emulator.tenant_id,
        client_id=emulator.client_id,
        token_file_path=str(token_file),
        authority=emulator.endpoint,
        **batch.trust(),
    ) as credential:
        async with batch.connect(credential) as client:
            assert await listed(client.list_pools()) == []
        async with batch.connect(credential, credential_scopes=["https://management.azure.com/.default"]) as client:
            with refused(401, "InvalidAuthenticationInfo"):
                await listed(client.list_pools())


async def test_the_management_plane_gives_a_pool_an_identity(batch):
    identity = "/subscriptions/s/resourceGroups/g/providers/Microsoft.ManagedIdentity/userAssignedIdentities/tasks"
    machine = {"imageReference": MACHINE["imageReference"], "nodeAgentSkuId": MACHINE["nodeAgentSKUId"]}
    body = {
        "identity": {"type": "UserAssigned", "userAssignedIdentities": {identity: {}}},
        "properties": {
            "vmSize": "Standard_D2s_v5",
            "deploymentConfiguration": {"virtualMachineConfiguration": machine},
            "scaleSettings": {"fixedScale": {"targetDedicatedNodes": 0}},
        },
    }
    async with (
        secret_credential(batch) as credential,
        BatchManagementClient(credential, "s", base_url=batch.emulator.endpoint, **batch.trust()) as management,
    ):
        for _ in range(2):
            assert (await management.pool.create("g", batch.emulator.account_name, "pool", body)).name == "pool"
        with refused(404, "ResourceNotFound"):
            await management.pool.create("g", "other", "pool", body)
    await batch.client.update_pool("pool", models.BatchPoolUpdateOptions(task_slots_per_node=2))
    pool = await batch.client.get_pool("pool")
    assert (pool.identity.user_assigned_identities[0].resource_id, pool.task_slots_per_node) == (identity, 2)
    assert pool.allocation_state == "steady"
    assert batch.emulator.calls["arm_create_pool"] == 3


async def test_an_old_api_version_is_refused(batch):
    async with batch.connect(api_version="2020-03-01.11.0") as client:
        with refused(400, "UnsupportedRequestVersion"):
            await client.get_pool("pool")


async def test_paging_keeps_the_filter_and_the_selection(batch):
    await batch.add_job()
    await batch.add_tasks(*(task_body(f"{prefix}{index}") for prefix in "ab" for index in range(5)))
    tasks = await listed(batch.client.list_tasks("job", filter="startswith(id, 'B')", select=["id"], max_results=2))
    assert [dict(task) for task in tasks] == [{"id": f"b{index}"} for index in range(5)]
    assert batch.emulator.calls["list_tasks"] == 3


async def test_filters_combine(batch):
    await batch.start()
    await batch.add_tasks(*(task_body(code, shell(f"exit {code}")) for code in range(3)))
    await batch.add_tasks(task_body("big", requiredSlots=2))
    await batch.task_becomes(2)
    since = (await batch.client.get_task("job", "1"))["stateTransitionTime"]
    for text, expected in {
        "state eq 'Active' or state eq 'completed' and executionInfo/exitCode gt 1": ["2", "big"],
        "(state eq 'active' or state eq 'completed') and executionInfo/exitCode le 1": ["0", "1"],
        "executionInfo/result eq 'failure'": ["1", "2"],
        f"state eq 'completed' and stateTransitionTime ge DateTime'{since}'": ["1", "2"],
        f"state eq 'completed' and stateTransitionTime gt datetime'{since}'": ["2"],
    }.items():
        assert await task_ids(batch, filter=text, max_results=1) == expected


async def test_unsupported_queries_are_refused(batch):
    batch.behaviour.filters_by_transition_time = batch.behaviour.filters_by_result = False
    await batch.start()
    await batch.add_tasks(task_body("a"))
    filters = ["State eq 'active'", "state ne 'active'", "state eq active", "(state eq 'active'", "id eq 'a' x"]
    filters += ["stateTransitionTime ge DateTime'2026-01-01T00:00:00Z'", "executionInfo/result eq 'failure'"]
    for options in [{"select": ["exit_code"]}, {"max_results": 1001}, *({"filter": text} for text in filters)]:
        with refused(400, "InvalidQueryParameterValue"):
            await task_ids(batch, **options)
    with refused(400, "InvalidQueryParameterValue"):
        await listed(batch.client.list_nodes("pool", filter="isDedicated eq 'true'"))


async def test_the_sdk_retries_throttling_and_errors(batch):
    batch.emulator.fail_next("create_pool", "error")
    batch.emulator.fail_next("create_pool", "throttle", times=2)
    async with batch.connect(retry_backoff_factor=0) as batch.client:
        await batch.add_pool()
    assert (batch.emulator.calls["create_pool"], list(batch.emulator.pools)) == (4, ["pool"])


async def test_a_lost_reply_has_been_applied(batch):
    batch.emulator.fail_next("create_job", "lose_reply")
    # The SDK raises the same error when it can't connect, so a client can't go by its type.
    with pytest.raises(ServiceRequestError):
        await batch.add_job()
    with refused(409, "JobExists"):
        await batch.add_job()


async def test_a_hung_request_is_never_applied(batch):
    batch.emulator.fail_next("create_job", "hang")
    request = asyncio.create_task(batch.add_job())
    await until(lambda: batch.emulator.calls["create_job"])
    await batch.add_pool()
    assert not request.done()
    batch.emulator.reset()
    with pytest.raises(ServiceRequestError):
        await request
    assert not batch.emulator.jobs


async def test_fault_rates_repeat_after_a_reset(batch):
    async def statuses():
        batch.emulator.reset()
        batch.behaviour.throttle_rate = batch.behaviour.error_rate = 0.4
        seen = []
        for _ in range(20):
            with pytest.raises(HttpResponseError) as caught:
                await batch.client.get_pool("pool")
            seen.append(caught.value.status_code)
        return seen

    first = await statuses()
    assert set(first) == {404, 429, 500}
    assert await statuses() == first


async def test_mistyped_controls_are_refused(batch):
    with pytest.raises(ValueError, match="no such route"):
        batch.emulator.fail_next("create_pools", "error")
    with pytest.raises(ValidationError):
        batch.behaviour.error_rate = 2
