import base64
import json
from pathlib import Path

import psutil
import pytest

from poolkeeper.backends.local import machine
from poolkeeper.sandbox.service import free_ports
from tests.support.cluster import JOB, POOL, condition, eventually

SHEET = {"configMapKeyRef": {"name": "sheet", "key": "samples.csv"}, "format": "CSV"}


def rules(*steps, **scaling):
    return {"interval": "100ms", "stepwise": [{"fromSupply": 0, "rules": list(steps)}]} | scaling


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_an_empty_spec_is_one_node_the_size_of_the_host(kube):
    await kube.create(POOL, "pool", {"local": {}, "minNodes": 1})
    await kube.until(POOL, "pool", lambda status: status["supply"] == machine.resources().cores)


async def test_a_job_says_why_it_waits(kube, tasks):
    await kube.job(script=tasks.gate(), resources={"memory": "8Gi"})
    assert "create it" in await kube.shows(JOB, "job", "Admitted", "PoolNotFound")
    await kube.pool(maxNodes=1, scaling={"mode": "Paused"})
    await kube.shows(JOB, "job", "Admitted", "PoolPaused")
    await kube.edit(POOL, "pool", scaling={"mode": "Active"})
    await kube.job("second", resources={"memory": "1Mi"})
    await kube.shows(JOB, "second", "Admitted", "PoolFull")
    status = await kube.until(POOL, "pool", lambda status: status["queuedCores"] == 1 and status["supply"])
    assert (status["supply"], status["allocation"], status["utilisation"]) == (4, 1, 0.25)
    assert (await kube.status(JOB, "second"))["phase"] == "Queued"
    tasks.open()
    await kube.succeeded("second")


async def test_gpu_tasks_get_their_own_devices(kube, tasks):
    await kube.pool(node={"cpu": 4, "gpu": 4})
    await kube.job(script=f"{tasks.note('$CUDA_VISIBLE_DEVICES')}; {tasks.gate()}", count=4, resources={"gpu": 2})
    await eventually(lambda: len(tasks.lines) == 4)
    assert sorted(tasks.lines) == ["0,1", "2,3", "4,5", "6,7"]


async def test_each_try_has_its_own_output_until_the_job_is_deleted(kube):
    await kube.pool(local={"containers": False})
    await kube.job(script="echo out $TASK_ATTEMPT; echo err >&2; [ $TASK_ATTEMPT = 2 ]", retries=1, image="alpine")
    folder = Path((await kube.succeeded())["logs"])
    assert [file.read_text() for file in sorted(folder.glob("output/0/*"))] == ["out 1\nerr\n", "out 2\nerr\n"]
    assert "ignores image" in (await kube.event("FieldIgnored"))["message"]
    await kube.delete(POOL, "pool")
    assert folder.exists()
    await kube.delete(JOB, "job")
    assert not folder.exists()


async def test_deleting_a_job_ends_children_that_left_their_group_and_ignore_sigterm(kube, tasks):
    await kube.pool()
    await kube.job(script=f"trap '' TERM; setsid sh -c '{tasks.note('$$')}; {tasks.gate()}' & wait")
    (child,) = await eventually(lambda: tasks.indexes)
    await kube.delete(JOB, "job")
    assert has_ended(child)


async def test_a_second_operator_leaves_the_tasks_alone_until_the_first_has_gone(kube, operator, tasks):
    await kube.pool()
    await kube.job(script=f"{tasks.note('$$')}; {tasks.gate()}")
    (first_try,) = await eventually(lambda: tasks.indexes)
    await kube.running(1)
    (port,) = free_ports(1)
    second = kube.sandbox.operator({"POOLKEEPER_METRICS_PORT": str(port)}, "second.log")
    try:
        await kube.sandbox.start_operator(second, port)
        assert "another operator" in (await kube.event("StateDirInUse"))["message"]
        await kube.job("later")
        await eventually(lambda: "later AllTasksSucceeded" in operator.log.read_text())
        assert tasks.indexes == [first_try] and not has_ended(first_try)
        # The task lives on, and must not have kept the lock.
        await operator.kill()
        await eventually(lambda: len(tasks.lines) == 2)
        assert has_ended(first_try)
        tasks.open()
        await kube.succeeded()
        await kube.succeeded("later")
    finally:
        await second.stop()
    assert "Traceback" not in second.log.read_text()


@pytest.mark.long
async def test_after_a_restart_a_job_without_its_inputs_keeps_its_results_and_runs_nothing(kube, operator, tasks):
    await kube.pool()
    await kube.secret("token", {"value": "hush"})
    env = [{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "token", "key": "value"}}}]
    script = f"[ $TASK_INDEX = 0 ] && {{ {tasks.gate('first')}; exit; }}; {tasks.note('$$')}; {tasks.gate()}"
    await kube.job(script=script, count=2, env=env)
    before = await kube.running(2)
    (leftover,) = await eventually(lambda: tasks.indexes)
    tasks.open("first")
    await kube.running(1)
    await operator.kill()
    # Now only the journal knows of the success.
    await kube.patch(JOB, "job/status", {"status": before | {"succeededIndexes": None}})
    await kube.delete("secrets", "token")
    await operator.start()
    await kube.shows(JOB, "job", "Admitted", "InputNotFound")
    await kube.until(JOB, "job", lambda status: (status["succeeded"], status["running"]) == (1, 0))
    assert has_ended(leftover)
    await kube.secret("token", {"value": "hush"})
    tasks.open()
    await kube.succeeded()


async def test_a_sheet_is_pinned_through_edits_and_restarts(kube, tasks, operator):
    await kube.pool()
    await kube.config_map("sheet", {"samples.csv": "\ufeffSample;Read 1\r\na;a.fq\r\n;\r\nb;b.fq\r\n"})
    await kube.job(script=f"{tasks.gate()}; {tasks.note('$TASK_ITEM_READ_1')}", itemsFrom=SHEET, parallelism=1)
    await kube.running(1)
    await kube.patch("configmaps", "sheet", {"data": {"samples.csv": "sample,read_1\nz,z.fq\n"}})
    await operator.kill()
    await operator.start()
    tasks.open()
    await kube.succeeded()
    assert tasks.lines[-2:] == ["a.fq", "b.fq"]
    await kube.delete(JOB, "job")
    await eventually(lambda: only_the_original(kube))


async def only_the_original(kube):
    return [each["metadata"]["name"] for each in await kube.list("configmaps")] == ["sheet"]


async def test_a_bad_sheet_fails_the_job_and_a_mended_one_reruns_it(kube):
    await kube.pool()
    latin = {"samples.csv": base64.b64encode("name\ncafé\n".encode("cp1252")).decode()}
    await kube.request("POST", "configmaps", body={"metadata": {"name": "sheet"}, "binaryData": latin})
    await kube.job(itemsFrom=SHEET)
    assert "row 2" in await kube.shows(JOB, "job", "Failed", "InvalidItems")
    await kube.patch("configmaps", "sheet", {"binaryData": None, "data": {"samples.csv": "name\ncafé\n"}})
    await kube.edit(JOB, "job", rerun=1)
    assert (await kube.succeeded())["total"] == 1


async def test_too_much_env_or_items_is_refused_with_the_limit(kube):
    await kube.pool()
    await kube.job(env=[{"name": name, "value": "x" * 30_000} for name in "ABC"])
    assert "the limit is 65536" in await kube.shows(JOB, "job", "Failed", "InvalidEnv")
    await kube.job("wordy", items=["x" * 4000] * 300)
    assert "the limit is 1048576" in await kube.shows(JOB, "wordy", "Failed", "InvalidItems")


async def test_a_million_tasks_start_like_ten(kube):
    await kube.pool()
    await kube.job(count=1_000_000, parallelism=1, script="sleep 0.05")
    status = await kube.until(JOB, "job", lambda status: status["succeeded"] > 2)
    assert status["succeeded"] + status["running"] + status["queued"] == 1_000_000
    assert len(json.dumps(status)) < 2048


async def test_the_pool_grows_for_a_task_that_fits_in_no_gap(kube, tasks):
    await kube.pool(maxNodes=3, scaling={"scaleDownAfter": "1h"})
    await kube.job(script=f"[ $((TASK_INDEX % 4)) != 0 ] && {{ {tasks.gate('first')}; }} || {tasks.gate()}", count=8)
    await kube.running(8)
    tasks.open("first")
    await kube.running(2)
    await kube.job("whole", resources={"cpu": 4})
    await kube.succeeded("whole")


async def test_busy_nodes_drain(kube, tasks):
    await kube.pool(scaling=rules({"demand": 8}))
    await kube.job(script=f"{tasks.note()}; {tasks.gate()}", count=3, resources={"cpu": 4})
    await kube.running(2)
    await kube.edit(POOL, "pool", scaling=rules({"demand": 0}))
    await kube.until(POOL, "pool", lambda status: status["nodes"]["dedicated"]["draining"] == 2)
    tasks.open()
    await kube.shows(POOL, "pool", "Stalled", "NoRuleGrowsPool")
    await kube.shows(JOB, "job", "Admitted", "PoolStalled")
    assert ((await kube.status(JOB, "job"))["succeeded"], tasks.indexes) == (2, [0, 1])
    await kube.edit(POOL, "pool", scaling=rules({"demand": "supply + 1"}))
    await kube.succeeded()
    await kube.shows(POOL, "pool", "Stalled", "Resolved")


async def test_demand_survives_a_restart_and_a_bad_rule(kube, operator):
    await kube.pool(scaling=rules({"demand": 5.5}))
    await kube.until(POOL, "pool", lambda status: status["supply"] == 8)
    await operator.kill()
    await kube.edit(POOL, "pool", scaling=rules({"when": "supply >", "demand": 0}))
    await operator.start()
    assert "rules[0].when: Line 1, Col" in await kube.shows(POOL, "pool", "Ready", "InvalidRule")
    await kube.job()
    await kube.succeeded()
    status = await kube.status(POOL, "pool")
    assert (status["demand"], status["supply"]) == (5.5, 8)


async def test_observe_shows_demand_and_leaves_the_size(kube):
    await kube.pool(scaling={"mode": "Observe"})
    await kube.job(count=5)
    status = await kube.until(POOL, "pool", lambda status: status["demand"] == 8)
    assert (status["appliedDemand"], status["supply"], condition(status, "Ready")["reason"]) == (0, 0, "Observing")


async def test_the_operators_own_memory_is_not_taken_for_a_tasks(kube):
    await kube.pool()
    await kube.job(command=["true"], count=1000)
    assert (await kube.succeeded())["usage"].get("peakMemory", 0) < 20 << 20
