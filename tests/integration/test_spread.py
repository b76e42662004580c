"""One job in pools of different backends, and checkpoints, with the real commands."""

import json
from pathlib import Path

import pytest

from tests.support.cluster import JOB, POOL, eventually
from tests.support.storage import storage_for

EXAMPLE = Path(__file__).parents[2] / "examples/checkpoints/primes.yaml"
ONE_LANE = {"node": {"cpu": 1}, "maxNodes": 1}


async def test_a_job_runs_in_every_backend_at_once_and_shows_each_part(kube, tasks):
    names = ["local", "azure", "google"]
    for name in names:
        # Without storage, Azure's output goes with its node.
        await kube.pool(name, name, minNodes=int(name == "azure"), **ONE_LANE)
    script = f"echo task $TASK_INDEX; {tasks.gate()}"
    code, output = await kube.poolkeeper("submit", "job", "--pool", *names, "--count", 3, "--", "sh", "-c", script)
    assert code == 0, output
    await kube.running(3)
    assert await kube.metric("poolkeeper_tasks", state="running") == [1, 1, 1]
    tasks.open()
    status = await kube.succeeded()
    assert [(part["name"], part["succeeded"]) for part in status["pools"]] == [(name, 1) for name in names]
    assert await kube.metric("poolkeeper_tasks_ended_total", result="succeeded") == [1, 1, 1]
    assert sum(await kube.metric("poolkeeper_jobs", phase="Succeeded")) == 1
    assert "Pool google: 1 succeeded" in (await kube.poolkeeper("status", "job"))[1]
    assert sorted(row["pool"] for row in json.loads((await kube.poolkeeper("tasks", "job", "--json"))[1])) == sorted(
        names
    )
    printed = (await kube.poolkeeper("logs", "job"))[1]
    assert [line for line in printed.splitlines() if line.startswith("task")] == ["task 0", "task 1", "task 2"], printed


async def test_local_pools_share_a_job_without_ending_or_repeating_each_others_tasks(kube, tasks, operator):
    await kube.pool(name="first", **ONE_LANE)
    await kube.job(script=f"{tasks.note()}; {tasks.gate()}", count=2, pools=["first", "second"])
    await kube.running(1)
    await kube.pool(name="second", **ONE_LANE)
    await kube.running(2)
    await eventually(lambda: len(tasks.lines) == 2)
    await kube.delete(POOL, "first", wait=False)
    tasks.open()
    await kube.succeeded()
    assert sorted(tasks.indexes) == [0, 1]


@pytest.mark.long
async def test_the_example_resumes_from_its_checkpoint_which_goes_after_the_success(kube, google):
    storage = storage_for("google", kube)
    await kube.kubectl("apply", "-f-", stdin=EXAMPLE.read_text().replace("gs://my-bucket/work", storage.spec["url"]))
    checkpoints = storage.folder / ".poolkeeper/checkpoints"
    await eventually(lambda: len(list(checkpoints.glob("*/place"))) == 2)
    google.preempt()
    assert (await kube.succeeded("primes"))["preemptions"] == 2
    assert storage.read("primes") == {"0.txt": "1229\n", "1.txt": "1033\n"}
    assert "resuming at block" in (await kube.poolkeeper("logs", "primes", "0"))[1]
    assert not list(checkpoints.iterdir())
    await kube.delete(JOB, "primes")
