import base64
import json
import shlex

import pytest

from poolkeeper.backends.azure.marks import OWNER
from poolkeeper.backends.azure.wire import metadata
from tests.emulators.azure_support import shell, task_body
from tests.integration.azure_support import ADOPT, batch_pool, states, supply
from tests.support.cluster import JOB, POOL, condition, eventually

THEIR_FORMULA = "$TargetLowPriorityNodes = 1;"
IDENTITY = "/subscriptions/s/resourceGroups/g/providers/Microsoft.ManagedIdentity/userAssignedIdentities/nodes"
WRITES = ("create", "update", "replace", "enable", "disable", "delete", "resize", "remove", "stop")


@pytest.mark.parametrize("strategy", ["Replace", "Shed"])
@pytest.mark.parametrize("contrary", [False, True], ids=["usual", "contrary"])
@pytest.mark.long
async def test_a_pool_recovers_from_preemption_and_its_dead_nodes_go(kube, azure, tasks, strategy, contrary):
    if contrary:
        for switch in (
            "capitalises_enums",
            "evaluates_during_resize",
            "preempts_through_unusable",
            "filters_by_result",
        ):
            setattr(azure.behaviour, switch, not getattr(azure.behaviour, switch))
        azure.behaviour.resets_history, azure.behaviour.scale_in_takes_first = "on_every_enable", "dead"
        azure.behaviour.missing_sample_rate, azure.behaviour.counts_lag_seconds = 0.3, 90
    await kube.pool("azure", spot={"preempted": strategy})
    await kube.job(script=f"{tasks.note('$TASK_ATTEMPT')}; {tasks.gate()}", count=2, resources={"cpu": 4})
    await kube.running(2)
    pool = await batch_pool(kube, azure)
    azure.preempt(pool.id)
    await eventually(lambda: states(pool) == ["running", "running"] and pool.formula, lambda: states(pool))
    tasks.open()
    status = await kube.succeeded()
    assert (status["preemptions"], tasks.lines) == (2, ["1"] * 4)
    assert await kube.metric("poolkeeper_preemptions_total") == [2]
    assert [job.state for job in azure.jobs.values()] == ["completed"]
    await eventually(lambda: not pool.nodes)
    await kube.empty()
    assert not azure.pools and not azure.jobs


@pytest.mark.long
async def test_dedicated_nodes_cover_a_shortage_and_leave_when_spot_is_back(kube, azure):
    azure.behaviour.spot_capacity = 0
    fallback = {"fallback": "WhenShort", "fallbackAfter": "1s", "maxDedicatedNodes": 2}
    await kube.pool("azure", minNodes=3, maxNodes=6, spot=fallback)
    await kube.until(POOL, "pool", lambda status: status["nodes"]["dedicated"]["usable"] == 2)
    await kube.shows(POOL, "pool", "CapacityShort", "AllocationFailed")
    azure.behaviour.spot_capacity = None
    pool = await batch_pool(kube, azure)
    await eventually(lambda: [node.dedicated for node in pool.nodes.values()] == [False] * 3)
    await kube.shows(POOL, "pool", "CapacityShort", "Resolved")


async def test_stepwise_demand_goes_through_the_formula_and_lapses_without_the_operator(kube, azure, operator):
    await kube.pool("azure", scaling={"stepwise": [{"fromSupply": 0, "rules": [{"demand": 5}]}]})
    status = await supply(kube, 8)
    assert (status["demand"], status["appliedDemand"]) == (5, 8)
    assert azure.calls["enable_pool_auto_scale"] == 0
    pool = await batch_pool(kube, azure)
    await operator.stop()
    azure.behaviour.clock_offset_seconds = 1801
    await eventually(lambda: not pool.nodes)


async def test_an_own_formula_is_checked_first_and_its_evaluation_shown(kube, azure):
    await kube.pool("azure", scaling={"formula": "$TargetLowPriorityNodes = nodes;"})
    assert "Col 27: Undefined symbol: nodes" in await kube.shows(POOL, "pool", "Ready", "InvalidFormula")
    assert not azure.pools
    await kube.edit(POOL, "pool", scaling={"formula": "x = avg($PendingTasks.GetSample(TimeInterval_Day));"})
    assert "InsufficientSampleData" in await kube.shows(POOL, "pool", "FormulaFailing", "EvaluationFailed")
    await kube.edit(POOL, "pool", scaling={"formula": THEIR_FORMULA})
    assert "$TargetLowPriorityNodes=1" in (await supply(kube, 4))["azure"]["evaluation"]["results"]
    assert (await kube.status(POOL, "pool"))["demand"] == 4
    await kube.shows(POOL, "pool", "FormulaFailing", "Resolved")


async def test_an_adopted_pool_is_previewed_scaled_for_other_clients_and_given_back(kube, azure, other_client, tasks):
    await other_client.add_scaling_pool(
        THEIR_FORMULA, "PT10M", taskSlotsPerNode=4, metadata=[{"name": "a", "value": "b"}]
    )
    await other_client.add_job()
    await other_client.add_tasks(*(task_body(n, shell(tasks.gate()), requiredSlots=2) for n in range(5)))
    pool = azure.pools["pool"]
    azure.calls.clear()
    await kube.pool("azure", azure=ADOPT, maxNodes=9, scaling={"mode": "Observe"})
    await kube.until(POOL, "pool", lambda s: "PriorityNodes=3" in s["azure"].get("evaluation", {}).get("results", ""))
    assert not [call for call in azure.calls if call.startswith(WRITES)]

    await kube.edit(POOL, "pool", scaling={"mode": "Active"})
    await kube.until(POOL, "pool", lambda status: (status["supply"], status["allocation"]) == (12, 0.833))
    await kube.pool("azure", name="rival", azure=ADOPT)
    assert f"{kube.name}/pool" in await kube.shows(POOL, "rival", "Ready", "OwnedByAnother")
    await kube.delete(POOL, "rival")
    assert OWNER in metadata(pool.body)

    await kube.delete(POOL, "pool")
    assert (pool.formula, pool.interval, metadata(pool.body)) == (THEIR_FORMULA, 600, {"a": "b"})
    assert (azure.jobs["job"].state, len(azure.jobs["job"].tasks)) == ("active", 5)


async def test_another_clients_chain_of_tasks_gets_one_node(kube, azure, other_client, tasks):
    await other_client.add_pool()
    await other_client.add_job(usesTaskDependencies=True)
    chain = (task_body(n, dependsOn={"taskIds": [str(n - 1)]}) for n in range(1, 9))
    await other_client.add_tasks(task_body(0, shell(tasks.gate())), *chain)
    await kube.pool("azure", azure=ADOPT, maxNodes=9)
    status = await kube.until(POOL, "pool", lambda status: status["allocation"] == 1)
    assert (status["demand"], azure.pools["pool"].target_low_priority) == (4, 1)


async def test_a_fixed_size_pool_gets_its_size_back(kube, azure, other_client):
    await other_client.add_pool(targetDedicatedNodes=1)
    await kube.pool("azure", azure=ADOPT)
    await kube.job()
    await kube.job("boxed", image="alpine")
    await kube.succeeded()
    await kube.shows(JOB, "boxed", "Failed", "UnsupportedByBackend")
    await kube.delete(POOL, "pool")
    pool = azure.pools["pool"]
    assert (pool.formula, pool.target_dedicated, pool.target_low_priority) == (None, 1, 0)


async def test_an_adopted_pool_is_never_created(kube, azure):
    await kube.pool("azure", azure={"poolId": "absent"})
    await kube.shows(POOL, "pool", "Ready", "CloudPoolNotFound")
    assert not azure.pools


async def test_a_retained_pool_keeps_a_formula_that_needs_no_operator(kube, azure, other_client):
    await kube.pool("azure", deletionPolicy="Retain")
    await kube.job()
    await kube.succeeded()
    pool = await batch_pool(kube, azure)
    await kube.delete(POOL, "pool")
    assert "$PendingTasks" in pool.formula and "fresh" not in pool.formula
    assert OWNER not in metadata(pool.body)


async def test_drift_and_deletion_behind_our_back_are_repaired(kube, azure, other_client, tasks):
    await kube.pool("azure")
    await kube.job(script=tasks.gate(), count=2)
    await kube.running(2)
    pool = await batch_pool(kube, azure)
    await kube.until(POOL, "pool", lambda status: "evaluation" in status["azure"])
    await other_client.client.disable_pool_auto_scale(pool.id)
    await eventually(lambda: pool.formula)
    await kube.event("DriftRepaired")
    await other_client.client.begin_delete_pool(pool.id)
    await eventually(lambda: azure.pools.get(pool.id, pool) is not pool)
    tasks.open()
    await kube.succeeded()


@pytest.mark.parametrize("verb", ["delete", "terminate"])
async def test_a_batch_job_that_someone_else_ends_costs_no_retry(kube, azure, other_client, tasks, verb):
    await kube.pool("azure")
    await kube.job(script=f"{tasks.note()}; {tasks.gate()}", count=3, resources={"cpu": 4})
    await kube.running(2)
    await getattr(other_client.client, f"begin_{verb}_job")(*azure.jobs)
    await eventually(lambda: len(tasks.lines) == 4)
    tasks.open()
    await kube.succeeded()


async def test_broken_nodes_are_explained_and_replaced(kube, azure):
    azure.behaviour.start_task_fails = True
    await kube.pool("azure", minNodes=1, azure={"startTask": {"command": ["prepare", "it now"]}})
    assert "exit code" in await kube.shows(POOL, "pool", "NodesUnhealthy", "StartTaskFailed")
    azure.behaviour.start_task_fails = False
    await supply(kube, 4)
    await kube.shows(POOL, "pool", "NodesUnhealthy", "Resolved")
    pool = await batch_pool(kube, azure)
    azure.break_nodes(pool.id, 1)
    await eventually(lambda: states(pool) == ["idle"] and pool.formula)


async def test_autoscale_comes_back_after_a_crash_while_it_was_off(kube, azure, operator):
    await kube.pool("azure", minNodes=1)
    await supply(kube, 4)
    pool = await batch_pool(kube, azure)
    azure.fail_next("remove_nodes", "hang")
    azure.break_nodes(pool.id, 1)
    await eventually(lambda: pool.formula is None)
    await operator.kill()
    assert (await kube.status(POOL, "pool"))["azure"]["removingNodes"]
    await kube.edit(POOL, "pool", scaling={"mode": "Observe"})
    await operator.start()
    await eventually(lambda: pool.formula)


async def test_quotas_become_conditions(kube, azure, tasks):
    azure.behaviour.spot_core_quota, azure.behaviour.active_job_quota = 0, 1
    await kube.pool("azure")
    await kube.job(script=tasks.gate())
    assert "SpotCoreQuota" in await kube.shows(POOL, "pool", "QuotaBlocked", "QuotaExceeded")
    await kube.shows(JOB, "job", "Admitted", "WaitingForQuota")
    azure.behaviour.spot_core_quota = 100
    await kube.job("second")
    await kube.until(JOB, "second", lambda status: "active Batch jobs" in str(condition(status, "Admitted")))
    tasks.open()
    await kube.succeeded("second")
    azure.behaviour.pool_quota = 1
    await kube.pool("azure", name="another")
    await kube.shows(POOL, "another", "Ready", "QuotaExceeded")


async def test_settings_reach_azure_and_node_settings_wait_for_an_empty_pool(kube, azure):
    await kube.secret("registry", {"username": "me", "password": "pw"})
    await kube.secret("storage", {"sasToken": "?sv=1&sig=abc"})
    settings = {
        "credentialsSecret": "azure-principal",
        "subnetId": "/subnets/batch",
        "containers": {
            "registries": [{"server": "quay.io", "credentialsSecret": "registry"}],
            "runOptions": ["--ipc=host"],
        },
        "mounts": [{"name": "refs", "blob": {"account": "acct", "name": "refs", "credentialsSecret": "storage"}}],
        "outputs": {"containerUrl": "https://acct.blob.core.windows.net/logs", "credentialsSecret": "storage"},
        "extraPoolFields": {"virtualMachineConfiguration": {"osDisk": {"diskSizeGB": 256}}},
    }
    await kube.pool("azure", minNodes=1, azure=settings)
    volumes = [{"poolMount": "refs", "mountPath": "/my refs", "readOnly": True}]
    job = await kube.job(script="echo kept", volumes=volumes, resources={"cpu": 1, "memory": "5Gi"})
    await kube.succeeded()
    pool = await batch_pool(kube, azure)
    machine = pool.body["virtualMachineConfiguration"]
    assert (machine["osDisk"], pool.body["networkConfiguration"]) == (
        {"diskSizeGB": 256},
        {"subnetId": "/subnets/batch"},
    )
    assert machine["containerConfiguration"]["containerRegistries"][0]["password"] == "pw"
    ((task,),) = (each.tasks.values() for each in azure.jobs.values())
    assert "--ipc host --volume '/mnt/batch/tasks/shared/../fsmounts/refs:/my refs:ro'" in shlex.join(
        task.container.options
    )
    assert task.body["requiredSlots"] == 3
    blobs = kube.sandbox.folder / "azure/blobs/logs" / kube.name / f"job-{job['metadata']['uid'][:8]}"
    assert (blobs / "0/1/stdout.txt").read_text() == "kept\n"

    await kube.edit(
        POOL, "pool", azure={"vmSize": "Standard_D8ds_v5", "startTask": {"command": ["true"]}, "mounts": None}
    )
    await kube.shows(POOL, "pool", "UpdatePending", "PoolNotEmpty")
    await eventually(lambda: "startTask" in pool.body)
    await kube.edit(POOL, "pool", minNodes=0)
    await kube.shows(POOL, "pool", "UpdatePending", "Resolved")
    await eventually(lambda: (pool.body["vmSize"], pool.body["mountConfiguration"]) == ("Standard_D8ds_v5", []))


async def test_a_service_principal_gives_a_pool_a_managed_identity(kube, azure):
    await kube.secret(
        "sp", {"tenantId": azure.tenant_id, "clientId": azure.client_id, "clientSecret": azure.client_secret}
    )
    account = f"/subscriptions/{'0' * 36}/resourceGroups/g/providers/Microsoft.Batch/batchAccounts/{azure.account_name}"
    settings = {
        "endpoint": f"{azure.account_name}.westeurope.batch.azure.com",
        "credentialsSecret": "sp",
        "identity": {"resourceId": IDENTITY, "batchAccountId": account},
        "outputs": {"containerUrl": "https://acct.blob.core.windows.net/logs"},
    }
    await kube.pool("azure", azure=settings)
    await kube.job(image="alpine")
    await kube.succeeded()
    assert (await batch_pool(kube, azure)).identities == [IDENTITY]
    namesake = settings | {"endpoint": f"{azure.account_name}.eastus.batch.azure.com"}
    await kube.pool("azure", name="elsewhere", azure=namesake)
    assert "batchAccountId" in await kube.shows(POOL, "elsewhere", "Ready", "InvalidSpec")


async def test_a_rotated_key_is_picked_up_and_never_shown(kube, azure, operator):
    await kube.pool("azure")
    await kube.ready()
    azure.account_key = base64.b64encode(b"a rotated key").decode()
    await kube.shows(POOL, "pool", "Ready", "InvalidCredentials")
    await kube.patch("secrets", "azure-batch", {"stringData": {"accountKey": azure.account_key + "\n"}})
    shown = json.dumps([await kube.ready(), await kube.list("events")]) + operator.log.read_text()
    assert azure.account_key not in shown


async def test_lost_replies_and_failed_items_lose_and_repeat_nothing(kube, azure, tasks):
    azure.behaviour.task_add_error_rate = 0.2
    for route in ("create_pool", "create_job", "create_task_collection"):
        azure.fail_next(route, "lose_reply")
    await kube.pool("azure")
    await kube.job(script=tasks.note(), count=120)
    await kube.succeeded()
    assert (tasks.indexes, len(azure.pools), len(azure.jobs)) == (list(range(120)), 1, 1)


async def test_tasks_are_added_in_bulk_and_only_so_far_ahead(kube, azure):
    azure.behaviour.run_commands, azure.behaviour.spot_capacity = False, 0
    await kube.pool("azure")
    await kube.job(count=1500)
    (job,) = await eventually(lambda: [job for job in azure.jobs.values() if len(job.tasks) >= 200])
    await kube.shows(JOB, "job", "Admitted", "PoolBooting")
    assert len(job.tasks) == 200
    azure.behaviour.spot_capacity = None
    await kube.succeeded()
    assert (azure.calls["create_task_collection"], azure.calls["get_task"]) == (15, 0)
