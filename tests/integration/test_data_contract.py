"""Files in, results out, and failures explained, on every backend."""

import asyncio
import base64
import re
import sys

import pytest

from tests.support.cluster import JOB, POOL, SANDBOX_BACKENDS, condition, eventually, without_containers
from tests.support.storage import claim_for, storage_for

IMAGE = "ubuntu:24.04"
SCRIPTS = {
    "run.sh": '#!/bin/sh\r\n. lib/count.sh\r\ncount "$TASK_STORAGE/in/$TASK_ITEM" >"$TASK_OUTPUT/$TASK_ITEM"\r\n',
    "lib..count.sh": 'count() { echo $(wc -l <"$1") $(wc -c <blob.bin); [ "$TASK_ITEM" != "bad one" ]; }\n',
}


@pytest.fixture(params=SANDBOX_BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
async def storage(backend, kube):
    storage = await claim_for(kube) if backend == "kubernetes" else storage_for(backend, kube)
    prices = {"spot": 36, "dedicated": 360}
    await kube.pool(backend, storage=storage.spec, prices=prices, **without_containers(backend))
    return storage


async def tries(kube, name="job"):
    async with kube.client() as client:
        found = await client.tries(name)
    assert not found.gap
    return [each for each in found.tries if each.outcome not in ("Interrupted", "Stopped")]


def in_written_order(script, backend):
    """A container runtime reads a pod's two streams separately, so only lines of one stream keep their order."""
    return f"exec >&2; {script}" if backend == "kubernetes" else script


async def test_a_script_reads_inputs_and_only_successes_are_published(kube, storage, backend):
    for name, lines in {"a $b": 1, "bad one": 2, "c": 3}.items():
        storage.write(f"in/{name}", "line\n" * lines)
    blob = base64.b64encode(bytes(range(256)) * 2000).decode()
    body = {"metadata": {"name": "scripts"}, "data": SCRIPTS, "binaryData": {"blob.bin": blob}}
    await kube.request("POST", "configmaps", body=body)
    fields = {"files": {"configMap": "scripts"}, "outputs": "results/first step", "resources": {"memory": "1Gi"}}
    await kube.job(command=["./run.sh"], items=["a $b", "bad one", "c"], image=IMAGE, **fields)
    status = await kube.ended()
    assert storage.read("results") == {"first step/a $b": "1 512000\n", "first step/c": "3 512000\n"}
    rows = await tries(kube)
    expected = [("a $b", "Succeeded", 0), ("bad one", "Error", 1), ("c", "Succeeded", 0)]
    assert [(row.item, row.outcome, row.exit_code) for row in rows] == expected
    capacity, price = ("Dedicated", 360) if backend in ("local", "kubernetes") else ("Spot", 36)
    for row in rows:
        assert (row.pool, row.capacity, row.booked_memory) == ("pool", capacity, 2**30)
        assert row.node and row.started
        assert row.cost == pytest.approx(row.seconds * price / 4 / 3600, rel=0.01)
    assert status["usage"]["cost"] >= sum(row.cost for row in rows) * 0.9


async def test_a_failure_to_stage_is_its_own_outcome(kube, storage):
    storage.write("out/result/in-the-way", "")
    await kube.job(script='echo done >"$TASK_OUTPUT/result"', outputs="out")
    (failure,) = (await kube.ended())["recentFailures"]
    assert (failure["reason"], failure["message"]) == (
        "StagingFailed",
        "can't write out/result: a folder has that name",
    )
    assert [row.outcome for row in await tries(kube)] == ["StagingFailed"]


async def test_memory_is_measured(kube, storage):
    hold = "import time; held = b'x' * (200 << 20); time.sleep(2.5)"
    await kube.job(command=[kube.python, "-ISc", hold], checkpointEvery="1m", resources={"memory": "4Gi"})
    usage = (await kube.succeeded())["usage"]
    assert 200 << 20 < usage["peakMemory"] == (await tries(kube))[0].peak_memory < 260 << 20
    assert "would fit more on a node" in usage["advice"]


async def test_a_failure_shows_its_last_lines_unless_the_pool_says_no(kube, backend):
    await kube.pool(backend)
    await kube.secret("login", {"token": "hunter2-token\n"})
    env = [{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "login", "key": "token"}}}]
    script = 'seq 5000; echo \'{"level": "fatal"}\'; sleep 0.1; echo refused $TOKEN >&2; exit 137'
    await kube.job(script=in_written_order(script, backend), env=env, resources={"memory": "1Gi"})
    (failure,) = (await kube.ended())["recentFailures"]
    assert failure["output"].replace('": "', '":"').endswith('\n5000\n{"level":"fatal"}\nrefused [hidden]')
    assert "memory is the likely cause, and it had booked 1Gi" in failure["message"]
    await kube.edit(POOL, "pool", showFailedOutput=False)
    await kube.ready()
    await kube.job("quiet", script=script, env=env)
    assert "output" not in (await kube.ended("quiet"))["recentFailures"][0]


@pytest.mark.long
async def test_logs_keep_runs_apart_and_outlive_the_node(kube, storage, backend, azure):
    script = 'echo "first $TASK_ITEM"; echo why >&2; [ "$TASK_ITEM" = good ]'
    script += ' && touch "$TASK_OUTPUT/good"'
    await kube.job(script=in_written_order(script, backend), items=["good", "bad"], outputs="out")
    await kube.ended()
    assert await kube.poolkeeper("rerun", "job", "--", "sh", "-c", 'echo "second $TASK_ITEM"') == (
        0,
        "Rerun 1 of job job has begun: 1 to run\n",
    )
    await kube.succeeded()
    await eventually(lambda: not any(pool.nodes for pool in azure.pools.values()))
    everything, earlier = await asyncio.gather(
        kube.poolkeeper("logs", "job"), kube.poolkeeper("logs", "job", "bad", "--failed")
    )
    headers = ("==> task 0 (good), try 1 <==", "==> task 1 (bad), try 1 of rerun 1 <==")
    assert everything == (0, f"{headers[0]}\nfirst good\nwhy\n{headers[1]}\nsecond bad\n")
    assert earlier == (0, "first bad\nwhy\n")
    assert [(row.task, row.rerun) for row in await tries(kube)] == [(0, 0), (1, 0), (1, 1)]


async def test_logs_follow_a_task_through_its_retry(kube, backend, tasks):
    await kube.pool(backend, minNodes=1)
    await kube.job(script=f"echo start $TASK_ATTEMPT; {tasks.gate()}; echo end; [ $TASK_ATTEMPT = 2 ]", retries=1)
    command = [sys.executable, "-m", "poolkeeper", "logs", "-n", kube.name, "job", "-f"]
    process = await asyncio.create_subprocess_exec(*command, env=kube.env, stdout=asyncio.subprocess.PIPE)
    assert await process.stdout.readline() == b"start 1\n"
    tasks.open()
    assert (await process.communicate(), process.returncode) == ((b"end\nstart 2\nend\n", None), 0)


async def test_edits_in_mid_run_hold_for_later_tries(kube, backend, tasks):
    await kube.pool(backend, maxNodes=1)
    script = f"{tasks.note('$TASK_INDEX $TASK_ATTEMPT $((TASK_MEMORY >> 30))')}; {tasks.gate()}; sleep 0.6"
    script += "; [ $TASK_INDEX$TASK_ATTEMPT != 01 ]"
    await kube.job(script=script, count=2, resources={"cpu": 4, "memory": "1Gi"})
    await eventually(lambda: tasks.lines)
    await kube.edit(JOB, "job", resources={"memory": "2Gi"}, retries=1, taskTimeout="1h")
    await kube.until(JOB, "job", lambda status: True)
    await asyncio.sleep(1.5)
    tasks.open()
    await kube.succeeded()
    assert sorted(tasks.lines) == ["0 1 1", "0 2 2", "1 1 2"]
    assert [row.booked_memory >> 30 for row in await tries(kube)] == [1, 2, 2]


@pytest.mark.parametrize("backend", ["azure", "google"])
async def test_outputs_need_storage(kube, backend):
    await kube.pool(backend)
    await kube.job(outputs="out")
    assert "has no spec.storage" in condition(await kube.ended(), "Failed")["message"]


async def test_a_retry_finds_its_own_checkpoint_and_a_success_removes_it(kube, storage):
    script = 'cd "$TASK_CHECKPOINT"; echo $TASK_INDEX >>tries; [ "$(cat tries | tr -d "\\n")" = 11 ]'
    await kube.job(script=script, count=2, retries=1, checkpointEvery="1m")
    assert (await kube.ended())["succeededIndexes"] == "1"
    assert list(storage.read(".poolkeeper/checkpoints").values()) == ["0\n0\n"]


async def test_tasks_that_write_one_path_fail_the_job_and_every_version_is_kept(kube, storage):
    await kube.job(script='cd "$TASK_OUTPUT"; echo $TASK_INDEX >model.json; echo 1 >version', count=4, outputs="out")
    status = await kube.ended()
    failed = condition(status, "Failed")
    assert failed["reason"] == "OutputConflict"
    assert re.match(r"tasks \d and \d both write out/model.json", failed["message"])
    files = {**storage.read("out"), **storage.read(status["failedOutputs"])}
    assert sorted(text for path, text in files.items() if path.endswith("model.json")) == ["0\n", "1\n", "2\n", "3\n"]
    code, output = await kube.poolkeeper("rerun", "job", "--outputs", "apart/{index}", "--wait")
    assert code == 0, output
    assert [storage.read("apart")[f"{index}/model.json"] for index in range(4)] == ["0\n", "1\n", "2\n", "3\n"]


async def test_each_item_has_a_folder_and_a_redo_replaces_it_whole(kube, storage):
    script = '[ $TASK_ITEM != empty ] || exit 0; cd "$TASK_OUTPUT"; echo >part2; (echo 1; sleep 1; echo 2) >part1 &'
    await kube.job(script=script, items=["liver", "empty"], outputs="out/{item}")
    assert (await kube.succeeded())["publishedNothing"] == 1
    assert storage.read("out") == {"liver/part1": "1\n2\n", "liver/part2": "\n"}
    await kube.poolkeeper("rerun", "job", "--indexes", "0", "--", "sh", "-c", 'echo new >"$TASK_OUTPUT/part1"')
    await kube.succeeded()
    assert storage.read("out") == {"liver/part1": "new\n"}


async def test_a_later_job_redoes_what_its_upstream_job_redoes_whether_it_runs_or_has_ended(kube, storage, tasks):
    storage.write("in/liver", "first")
    storage.write("in/lung", "wrong")
    stage = {"items": ["liver", "lung"]}
    await kube.job("trim", 'cp "$TASK_STORAGE/in/$TASK_ITEM" "$TASK_OUTPUT"', outputs="trim", **stage)
    align = f'cp "$TASK_STORAGE/trim/$TASK_ITEM" "$TASK_OUTPUT"; {tasks.note("$TASK_ITEM")}'
    align += f"; [ $TASK_ITEM = liver ] || {tasks.gate()}"
    await kube.job("align", align, outputs="align", after=[{"job": "trim", "when": "EachTask"}], **stage)
    await kube.job(
        "report", 'cat "$TASK_STORAGE"/align/* >"$TASK_OUTPUT/all"', outputs="report", after=[{"job": "align"}]
    )
    await kube.until(JOB, "align", lambda status: status["succeeded"] == 1 and "lung" in tasks.lines)
    storage.write("in/lung", "right")
    await kube.succeeded("trim")
    await kube.edit(JOB, "trim", rerun=1, rerunOptions={"rerun": 1, "indexes": "1"})
    await kube.succeeded("trim")
    tasks.open()
    await kube.succeeded("report")
    assert storage.read("report") == {"all": "firstright"}
    storage.write("in/liver", "second")
    await kube.edit(JOB, "trim", rerun=2, rerunOptions={"rerun": 2, "indexes": "0"})
    await kube.succeeded("trim")
    await kube.succeeded("report")
    assert storage.read("report") == {"all": "secondright"}
    assert sorted(tasks.lines) == ["liver", "liver", "lung", "lung"]


@pytest.mark.parametrize("backend", ["local"])
async def test_a_job_with_results_waits_while_its_pool_has_other_storage(kube, storage, tasks):
    await change_storage_in_mid_run(kube, storage, tasks, {"url": f"{storage.spec['url']} too"})


async def change_storage_in_mid_run(kube, storage, tasks, other_storage):
    script = f'[ $TASK_INDEX = 0 ] || {tasks.gate()}; echo >"$TASK_OUTPUT/$TASK_INDEX"'
    await kube.job(script=script, count=3, parallelism=1, outputs="out")
    await kube.until(JOB, "job", lambda status: status["succeeded"] == status["running"] == 1)
    await kube.edit(POOL, "pool", storage=other_storage)
    await kube.ready()
    tasks.open()
    await kube.until(JOB, "job", lambda status: status["succeeded"] == 2)
    await kube.shows(JOB, "job", "Admitted", "StorageChanged")
    await kube.edit(POOL, "pool", storage=storage.spec)
    await kube.succeeded()
    assert sorted(storage.read("out")) == ["0", "1", "2"]


@pytest.mark.long
async def test_a_task_can_save_its_checkpoint_when_its_time_is_up(kube, storage):
    script = """
        [ ! -e "$TASK_CHECKPOINT/saved" ] || exec cp "$TASK_CHECKPOINT/saved" "$TASK_OUTPUT"
        (trap 'sleep 0.5; echo at-limit >"$TASK_CHECKPOINT/saved"; exit 0' TERM; sleep 600)
        echo "the shell around it ends at once"
    """
    await kube.job(script=script, image=IMAGE, outputs="out", checkpointEvery="1m", taskTimeout="4s", retries=1)
    await kube.succeeded()
    assert [row.outcome for row in await tries(kube)] == ["Timeout", "Succeeded"]
    assert storage.read("out") == {"saved": "at-limit\n"}


async def test_a_pool_of_the_users_own_machines_spends_only_what_its_tries_book(kube, storage, backend):
    if backend in ("azure", "google"):
        pytest.skip("a cloud bills whole nodes")
    await kube.job(script="sleep 2", count=2)
    cost = (await kube.succeeded())["usage"]["cost"]
    assert cost == pytest.approx(sum(each.cost for each in await tries(kube)), rel=0.02)
    assert cost > 0
    await kube.until(POOL, "pool", lambda status: status["cost"]["spend"] == pytest.approx(cost, rel=0.01))
