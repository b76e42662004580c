"""What every ArrayJob field promises, on every backend."""

import asyncio
import json

import pytest

from tests.support.cluster import JOB, POOL, SANDBOX_BACKENDS, condition, eventually, without_containers

AWKWARD = ["two words", "", "it's", '"$(HOME)" `id` $PATH', "a\\b\nc", "*;|&", "é✓", "-x"]


@pytest.fixture(params=SANDBOX_BACKENDS, autouse=True)
async def backend(request, kube):
    await kube.pool(request.param, **without_containers(request.param))


@pytest.mark.parametrize("image", [None, "ubuntu:24.04"])
async def test_arguments_items_and_variables_arrive_unchanged(kube, tmp_path, image):
    dump = "import json, os, sys; path = sys.argv[1] + os.environ['TASK_INDEX']"
    dump += "; json.dump([sys.argv[2:], dict(os.environ)], open(path, 'w'))"
    command = [kube.python, "-IS", "-c", dump, f"{tmp_path}/", *AWKWARD]
    env = [{"name": "TEXT", "value": AWKWARD[3]}]
    await kube.job(command=command, items=AWKWARD, env=env, **({"image": image} if image else {}))
    status = await kube.succeeded()
    assert (status["succeeded"], status["succeededIndexes"], status["queued"]) == (8, "0-7", 0)
    for index, item in enumerate(AWKWARD):
        arguments, variables = json.loads((tmp_path / str(index)).read_text())
        assert arguments == AWKWARD
        assert [variables[name] for name in ("TASK_ITEM", "TASK_COUNT", "TASK_ATTEMPT")] == [item, "8", "1"]
        assert variables["TEXT"] == AWKWARD[3]
        assert "KUBECONFIG" not in variables


async def test_memory_grows_only_after_a_kill_and_failures_are_explained(kube, tasks, google):
    script = tasks.note("$TASK_ITEM $TASK_ATTEMPT $((TASK_MEMORY >> 30))")
    script += "; case $TASK_ITEM$TASK_ATTEMPT in flaky1|broken2) exit 137;; broken*) exit 3;; fatal*) exit 42;; esac"
    fields = {"retries": 2, "noRetryExitCodes": [42], "retryMemoryFactor": 3, "resources": {"memory": "1Gi"}}
    await kube.job(script=script, items=["fine", "flaky", "broken", "fatal"], **fields)
    status = await kube.ended()
    assert (status["succeededIndexes"], status["failedIndexes"]) == ("0-1", "2-3")
    assert condition(status, "Failed")["reason"] == "TasksFailed"
    expected = ["broken 1 1", "broken 2 1", "broken 3 3", "fatal 1 1", "fine 1 1", "flaky 1 1", "flaky 2 3"]
    # A try that the cloud kills for its sibling's failure runs again.
    assert sorted(set(tasks.lines) if google.behaviour.failure_stops_siblings else tasks.lines) == expected
    of_broken = [failure for failure in status["recentFailures"] if failure["item"] == "broken"]
    last = max(status["recentFailures"], key=lambda failure: failure["attempt"])
    assert (last["item"], last["attempt"], last["exitCode"], last["reason"]) == ("broken", 3, 3, "Error")
    assert google.behaviour.failure_stops_siblings or last == of_broken[-1]


async def test_in_order_retries_a_task_before_the_next_starts(kube, tasks):
    script = tasks.spans('[ "$TASK_INDEX$TASK_ATTEMPT" != 11 ]')
    await kube.job(script=script, count=3, retries=1, schedulingPolicy="in-order")
    await kube.succeeded()
    assert tasks.lines == [f"{edge} {index}" for index in (0, 1, 1, 2) for edge in ("start", "end")]


async def test_parallelism_counts_retries_and_can_be_raised(kube, tasks):
    await kube.job(
        script=tasks.spans(f"{tasks.gate()}; sleep 0.1; [ $TASK_ATTEMPT = 2 ]"), count=5, retries=1, parallelism=1
    )
    await kube.running(1)
    await kube.edit(JOB, "job", parallelism=3)
    await eventually(lambda: len(tasks.lines) == 3)
    tasks.open()
    await kube.succeeded()
    assert tasks.most_at_once == 3


async def test_suspend_lets_running_tasks_finish_and_starts_no_more(kube, tasks):
    await kube.job(script=f"{tasks.note()}; {tasks.gate()}", count=6, resources={"cpu": 4})
    await kube.running(2)
    await kube.edit(JOB, "job", suspend=True)
    await kube.until(POOL, "pool", lambda status: status["queuedCores"] == 0)
    await kube.shows(JOB, "job", "Admitted", "Suspended")
    tasks.open()
    status = await kube.until(JOB, "job", lambda status: status["succeeded"] == 2)
    await kube.until(POOL, "pool", lambda status: status["supply"] == 0)
    assert (status["phase"], tasks.indexes) == ("Suspended", [0, 1])
    await kube.edit(JOB, "job", suspend=False)
    await kube.succeeded()
    assert tasks.indexes == list(range(6))


async def test_a_later_job_of_higher_priority_goes_first(kube, tasks):
    await kube.edit(POOL, "pool", maxNodes=1)
    await kube.ready()
    await kube.job("early", f"{tasks.note('early')}; {tasks.gate()}", count=3, resources={"cpu": 4})
    await kube.running(1, "early")
    await kube.job("urgent", tasks.note("urgent"), priority=100_000, resources={"cpu": 4})
    await kube.shows(JOB, "urgent", "Admitted", "PoolFull")
    tasks.open()
    await kube.succeeded("early")
    assert tasks.lines == ["early", "urgent", "early", "early"]


async def test_max_failed_tasks_stops_the_job_and_rerun_finishes_it(kube, tasks):
    script = f'{tasks.note()}; [ $TASK_INDEX = 0 ] || [ -n "$FIXED" ]'
    await kube.job(script=script, count=5, maxFailedTasks=1, schedulingPolicy="InOrder")
    status = await kube.ended()
    assert (condition(status, "Failed")["reason"], status["queued"]) == ("MaxFailedTasksExceeded", 2)
    await kube.edit(JOB, "job", rerun=1, env=[{"name": "FIXED", "value": "yes"}], resources={"cpu": 2})
    assert not condition(await kube.succeeded(), "Failed")
    assert tasks.lines == ["0", "1", "2", "1", "2", "3", "4"]


async def test_a_task_is_ended_at_its_timeout(kube):
    await kube.job(script="sleep 600", taskTimeout="500ms")
    (failure,) = (await kube.ended())["recentFailures"]
    assert (failure["reason"], failure["message"]) == ("Timeout", "ran past taskTimeout of 0.5s")


async def test_an_absurd_timeout_is_no_trouble_for_the_pool(kube):
    await kube.job(taskTimeout="999999d" * 4)
    await kube.ended()
    assert condition(await kube.status(POOL, "pool"), "Ready")["status"] == "True"


async def test_a_command_that_cannot_start_fails_and_frees_its_place(kube):
    await kube.job("missing", command=["/no/such/program"], count=3, resources={"cpu": 4})
    await kube.job("next", resources={"cpu": 4})
    assert (await kube.ended("missing"))["failed"] == 3
    await kube.succeeded("next")


async def test_a_task_larger_than_a_node_fails_at_once(kube):
    await kube.job(resources={"cpu": 5, "memory": "9Gi"})
    message = await kube.shows(JOB, "job", "Failed", "ExceedsNodeSize")
    assert "cpu 5 requested, 4 on a node, memory 9Gi requested, 8Gi on a node" in message
    assert await kube.metric("poolkeeper_pool_demand_cores") == [0]


async def test_secret_values_reach_tasks_and_nothing_else(kube, tasks, operator):
    await kube.secret("token", {"value": "s3cr3t-value"}, for_tasks=False)
    env = [
        {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "token", "key": "value"}}},
        {"name": "REF", "valueFrom": {"configMapKeyRef": {"name": "settings", "key": "ref"}}},
        {"name": "SPARE", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "x", "optional": True}}},
    ]
    await kube.job(script=f"{tasks.note('$TOKEN $REF ${SPARE-unset}')}; echo $TOKEN; false", env=env)
    assert "kubectl label secret token" in await kube.shows(JOB, "job", "Admitted", "SecretNotAllowed")
    await kube.kubectl("label", "secret", "token", "poolkeeper.dev/task-env=true")
    assert "ConfigMap settings" in await kube.shows(JOB, "job", "Admitted", "InputNotFound")
    await kube.config_map("settings", {"ref": "hg38"})
    status = await kube.ended()
    assert tasks.lines == ["s3cr3t-value hg38 unset"]
    assert "s3cr3t" not in json.dumps([status, await kube.list("events")]) + operator.log.read_text()


async def test_deleting_a_job_ends_its_tasks_with_their_children(kube, tasks):
    await kube.job(script=f"(while [ -d {tasks.folder} ]; do {tasks.note()}; sleep 0.05; done) & wait", count=20)
    await eventually(lambda: tasks.lines)
    await kube.delete(JOB, "job")
    written = len(tasks.lines)
    await asyncio.sleep(0.3)
    assert len(tasks.lines) == written


async def test_deleting_a_pool_waits_for_its_running_jobs_and_says_so(kube, tasks):
    await kube.job(script=tasks.gate(), count=3, resources={"cpu": 4})
    await kube.running(2)
    await kube.delete(POOL, "pool", wait=False)
    assert "job" in await kube.shows(POOL, "pool", "Ready", "WaitingForJobs")
    await kube.job("late")
    await kube.shows(JOB, "late", "Admitted", "PoolDeleting")
    tasks.open()
    await kube.succeeded()
    await kube.gone(POOL, "pool")
    await kube.shows(JOB, "late", "Admitted", "PoolNotFound")
    assert await kube.metric("poolkeeper_pool_supply_cores") == []


async def test_a_finished_job_goes_after_its_time_to_live(kube, tasks):
    await kube.job(script=tasks.note(), ttlSecondsAfterFinished=0)
    await kube.gone(JOB, "job")
    assert tasks.indexes == [0]


async def test_max_cores_limits_the_tasks_at_once_and_another_owner_gets_the_next_slot(kube, tasks):
    await kube.create("batchquotas", "quota", {"maxCores": 2})
    await kube.job("flood", tasks.spans("sleep 1"), "user-a", count=40)
    await kube.until(JOB, "flood", lambda status: status["succeeded"] >= 2)
    await kube.job("small", owner="user-b")
    await kube.succeeded("small")
    assert (await kube.status(JOB, "flood"))["succeeded"] < 30
    assert tasks.most_at_once <= 2


async def test_cancelling_by_index_ends_just_those_tasks(kube, tasks):
    script = f"{tasks.note('start $TASK_INDEX')}; {tasks.gate('gate-$TASK_INDEX')}; {tasks.note('end $TASK_INDEX')}"
    await kube.job(script=script, items=["1", "2", "3"], parallelism=2, retries=2)
    await eventually(lambda: len(tasks.lines) == 2)
    for mistake, message in (("2-0", "runs backwards"), ("3", "there is no task 3")):
        code, output = await kube.poolkeeper("cancel", "job", "--indexes", mistake)
        assert code == 1 and message in output
    assert "cancelled task 2" in (await kube.poolkeeper("cancel", "job", "--item", "3"))[1]
    assert "task 1 has the item 2" in (await kube.poolkeeper("cancel", "job", "--indexes", "1"))[1]
    await kube.until(JOB, "job", lambda status: status["failed"])
    tasks.open("gate-0")
    status = await kube.ended()
    assert (status["succeededIndexes"], status["failedIndexes"], status["preemptions"]) == ("0", "1-2", 0)
    assert sorted(tasks.lines) == ["end 0", "start 0", "start 1"]
