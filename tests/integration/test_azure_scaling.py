"""Azure pools that would stall, or pay for nodes that do no work."""

import asyncio

import pytest

from tests.emulators.azure_support import shell, task_body
from tests.integration.azure_support import ADOPT, batch_pool, states
from tests.support.cluster import JOB, POOL, condition, eventually

FOLLOW_THE_QUEUE = "\n$TargetLowPriorityNodes = min(2, max(0, $PendingTasks.GetSample(1)));\n"
EITHER_FORMULA = pytest.mark.parametrize("scaling", [{}, {"formula": FOLLOW_THE_QUEUE}], ids=["generated", "own"])
WHOLE_NODE = {"cpu": 4}


async def polls(azure, count):
    before = azure.calls["list_pools"]
    await eventually(lambda: azure.calls["list_pools"] >= before + count)


async def emptied(pool):
    await eventually(lambda: not pool.nodes and not pool.target_low_priority, lambda: (states(pool), pool.last_run))


async def test_a_formula_that_azure_trims_is_sent_once_and_a_long_resize_goes_on(kube, azure):
    azure.behaviour.spot_capacity = 0
    await kube.pool("azure", scaling={"formula": "\r\n$TargetLowPriorityNodes = 1;\r\n"})
    await kube.shows(POOL, "pool", "CapacityShort", "AllocationFailed")
    assert (azure.calls["enable_pool_auto_scale"], azure.calls["stop_pool_resize"]) == (0, 0)


@pytest.mark.long
@EITHER_FORMULA
async def test_autoscale_that_stalls_after_a_quota_error_is_restarted(kube, azure, scaling):
    azure.behaviour.stalls_after_quota_error, azure.behaviour.spot_core_quota = True, 0
    await kube.pool("azure", scaling=scaling)
    await kube.job()
    await kube.shows(POOL, "pool", "QuotaBlocked", "QuotaExceeded")
    azure.behaviour.spot_core_quota = 100
    await kube.succeeded()
    await kube.event("EvaluationsStopped")
    await kube.shows(POOL, "pool", "QuotaBlocked", "Resolved")
    await kube.shows(POOL, "pool", "AutoscaleStalled", "Resolved")


@pytest.mark.long
@EITHER_FORMULA
async def test_an_old_sample_keeps_no_idle_nodes(kube, azure, tasks, scaling):
    await kube.pool("azure", scaling=scaling)
    await kube.job(script=tasks.gate(), count=2, resources=WHOLE_NODE)
    await kube.running(2)
    pool = await batch_pool(kube, azure)
    azure.behaviour.missing_sample_rate = 1
    await kube.shows(POOL, "pool", "AutoscaleStalled", "SamplesStopped")
    tasks.open()
    await kube.succeeded()
    await emptied(pool)


async def test_a_stopped_jobs_queue_keeps_no_nodes_even_with_an_own_formula(kube, azure):
    azure.behaviour.samples_stopped_jobs = True
    await kube.pool("azure", scaling={"formula": FOLLOW_THE_QUEUE})
    await kube.job(script="sleep 0.5; false", count=50, maxFailedTasks=0, resources=WHOLE_NODE)
    assert (await kube.ended())["queued"] > 0
    await emptied(await batch_pool(kube, azure))


async def test_the_queue_of_a_job_that_another_client_ended_keeps_no_nodes(kube, azure, other_client):
    azure.behaviour.samples_stopped_jobs = True
    await other_client.add_pool()
    await other_client.add_job()
    await other_client.add_tasks(*map(task_body, range(5)))
    await other_client.client.begin_terminate_job("job")
    await kube.pool("azure", azure=ADOPT)
    assert "5 tasks" in await kube.shows(POOL, "pool", "UnrunnableTasks", "QueueMiscounted")
    await emptied(azure.pools["pool"])
    await other_client.client.begin_delete_job("job")
    await kube.shows(POOL, "pool", "UnrunnableTasks", "Resolved")


async def test_another_clients_task_that_can_never_fit_gets_no_node(kube, azure, other_client, tasks):
    await other_client.add_pool(taskSlotsPerNode=4)
    await other_client.add_job()
    await other_client.add_tasks(task_body("huge", requiredSlots=64), task_body("small", shell(tasks.gate())))
    await kube.pool("azure", azure=ADOPT, maxNodes=9)
    assert "job" in await kube.shows(POOL, "pool", "UnrunnableTasks", "TaskExceedsSlots")
    await other_client.task_becomes("small", "running")
    pool = azure.pools["pool"]
    assert len(pool.nodes) == 1
    tasks.open()
    await other_client.task_becomes("small")
    await emptied(pool)


@pytest.mark.long
@pytest.mark.parametrize("scaling", [{}, {"formula": "$TargetLowPriorityNodes = 6;"}], ids=["generated", "own"])
async def test_nodes_that_always_fail_to_start_are_not_bought_over_and_over(kube, azure, scaling):
    azure.behaviour.start_task_fails = True
    await kube.pool("azure", maxNodes=6, scaling=scaling, azure={"startTask": {"command": ["prepare"]}})
    await kube.job(count=6, resources=WHOLE_NODE)
    assert "NodesUnhealthy" in await kube.shows(JOB, "job", "Admitted", "PoolUnhealthy")
    pool, bought = await batch_pool(kube, azure), set()
    await eventually(lambda: bought.update(pool.nodes) or azure.calls["remove_nodes"] == 2)
    await emptied(pool)
    assert len(bought) == (12 if scaling else 7)
    assert condition(await kube.status(JOB, "job"), "Admitted")["reason"] == "PoolUnhealthy"
    azure.behaviour.start_task_fails = False
    await kube.edit(POOL, "pool", azure={"startTask": {"command": ["mended"]}})
    await kube.succeeded()


@pytest.mark.long
@pytest.mark.parametrize("away", [False, True], ids=["operator", "formula-alone"])
async def test_replace_regains_full_size_at_the_spot_quota(kube, azure, operator, tasks, away):
    azure.behaviour.spot_core_quota = 16
    await kube.pool("azure", maxNodes=4)
    await kube.job(script=tasks.gate(), count=8, resources=WHOLE_NODE)
    await kube.running(4)
    pool = await batch_pool(kube, azure)
    if away:
        await operator.stop()
    azure.preempt(pool.id, 2)
    await eventually(lambda: states(pool) == ["running"] * 4, lambda: (states(pool), pool.last_run))


async def test_at_the_job_quota_nodes_are_bought_only_for_the_jobs_that_got_in(kube, azure, operator, tasks):
    azure.behaviour.active_job_quota = 2
    await operator.stop()
    await kube.pool("azure", maxNodes=10)
    await asyncio.gather(*(kube.job(f"job-{number}", tasks.gate(), resources={"cpu": 2}) for number in range(8)))
    await operator.start()
    await kube.until(POOL, "pool", lambda status: status["allocation"] > 0)
    pool, creates = await batch_pool(kube, azure), azure.calls["create_job"]
    await polls(azure, 5)
    assert len(pool.nodes) == 1
    assert azure.calls["create_job"] - creates < 10
    waits = [condition(job["status"], "Admitted")["reason"] for job in await kube.list(JOB)]
    assert waits.count("WaitingForQuota") == 6
    tasks.open()
    await eventually(lambda: len(azure.jobs) > 2)
    azure.behaviour.active_job_quota = 100
    for number in range(8):
        await kube.succeeded(f"job-{number}")


async def test_a_suspended_job_gives_its_place_in_the_job_quota_to_an_urgent_one(kube, azure, tasks):
    azure.behaviour.active_job_quota = 1
    await kube.pool("azure")
    await kube.job(script=f"{tasks.note()}; {tasks.gate()}", count=4, resources=WHOLE_NODE)
    await kube.running(2)
    await kube.edit(JOB, "job", suspend=True)
    await kube.until(POOL, "pool", lambda status: status["queuedCores"] == 0)
    tasks.open()
    await kube.job("urgent", priority=10)
    await kube.succeeded("urgent")
    await kube.edit(JOB, "job", suspend=False)
    await kube.succeeded()
    assert tasks.indexes == [0, 1, 2, 3]


async def test_old_nodes_keep_their_own_size_until_the_pool_is_empty(kube, azure, operator, tasks):
    await kube.pool("azure", maxNodes=1)
    await kube.job("first", tasks.gate("first"))
    await kube.running(1, "first")
    await operator.stop()
    await kube.edit(POOL, "pool", azure={"vmSize": "Standard_D16ds_v5"}, node={"cpu": 16, "memory": "60Gi"})
    await kube.job("large", resources={"cpu": 16})
    await kube.job(script=tasks.spans("sleep 0.3"), count=4, resources=WHOLE_NODE)
    await operator.start()
    await kube.shows(JOB, "large", "Admitted", "PoolUpdatePending")
    assert (await kube.ready())["supply"] == 4
    tasks.open("first")
    await kube.succeeded()
    assert tasks.most_at_once == 1
    await kube.succeeded("large")
    assert (await kube.status(POOL, "pool"))["node"]["cpu"] == 16


async def test_an_empty_pool_is_left_without_the_errors_for_which_nextflow_refuses_it(kube, azure):
    azure.behaviour.spot_capacity = 0
    await kube.pool("azure", minNodes=1)
    pool = await batch_pool(kube, azure)
    await kube.edit(POOL, "pool", minNodes=0)
    await eventually(lambda: azure.calls["stop_pool_resize"] and not pool.target_low_priority)
    await eventually(lambda: pool.formula and pool.allocation_state == "steady" and not pool.resize_errors)


async def test_errors_that_cannot_be_cleared_are_tried_once(kube, azure):
    azure.behaviour.spot_core_quota, azure.behaviour.empty_resize_clears_errors = 0, False
    await kube.pool("azure", minNodes=1)
    await kube.shows(POOL, "pool", "QuotaBlocked", "QuotaExceeded")
    await kube.edit(POOL, "pool", minNodes=0)
    assert "Nextflow" in (await kube.event("ResizeErrorsRemain"))["message"]
    await kube.shows(POOL, "pool", "QuotaBlocked", "Resolved")
    await polls(azure, 5)
    assert azure.calls["resize_pool"] == 1
    assert (await batch_pool(kube, azure)).formula


async def test_an_adoption_that_always_loses_to_another_writer_is_reported(kube, azure, other_client):
    await other_client.add_pool()
    azure.fail_next("update_pool", "conflict", times=10_000)
    await kube.pool("azure", azure=ADOPT)
    assert "412" in await kube.shows(POOL, "pool", "Ready", "CloudRejected")
    azure.reset()
    await kube.ready()


async def test_node_may_be_left_out_and_one_larger_than_the_vm_is_named(kube, azure, other_client):
    await kube.pool("azure", node=None)
    assert (await kube.ready())["node"] == {"cpu": 4, "memory": 15 * 2**30, "gpu": 0}
    assert (await batch_pool(kube, azure)).slots == 4
    await other_client.add_pool(vmSize="Standard_NC64as_T4_v3")
    await kube.pool("azure", name="adopted", azure=ADOPT, node=None)
    assert (await kube.ready("adopted"))["node"]["gpu"] == 4
    await kube.pool("azure", name="large", node={"cpu": 8, "memory": "30Gi"})
    message = await kube.shows(POOL, "large", "Overbooked", "NodeExceedsMachine")
    assert "cpu 8 in spec.node, 4 on Standard_D4ds_v5, memory 30Gi in spec.node, 16Gi on" in message
    assert "Nextflow" in (await kube.event("SlotsDifferFromCores"))["message"]


async def test_a_new_vm_size_gets_past_a_queue_that_waits_for_the_old_one(kube, azure):
    azure.behaviour.spot_capacity = 0
    await kube.pool("azure", azure={"vmSize": "Standard_D16ds_v5"}, node=None)
    await kube.job(count=3, resources={"cpu": 4, "memory": "15Gi"})
    await kube.shows(POOL, "pool", "CapacityShort", "AllocationFailed")
    await kube.edit(POOL, "pool", azure={"vmSize": "Standard_E4ds_v5", "taskSlotsPerNode": 2})
    pool = await batch_pool(kube, azure)
    await eventually(lambda: pool.slots == 2)
    azure.behaviour.spot_capacity = None
    await kube.succeeded()


async def test_a_batch_job_that_cannot_be_created_does_not_keep_the_pool_from_scaling(kube, azure):
    await kube.pool("azure")
    pool = await batch_pool(kube, azure)
    azure.fail_next("create_job", "error", times=10_000)
    await kube.job()
    await kube.shows(POOL, "pool", "Ready", "CloudUnavailable")
    await kube.edit(POOL, "pool", minNodes=2)
    await eventually(lambda: pool.target_low_priority == 2)
