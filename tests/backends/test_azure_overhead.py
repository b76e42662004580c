"""Bounds on what the Azure backend spends: calls, memory and wasted tries."""

import tracemalloc

import pytest

from poolkeeper.backends.azure.submission import TASKS_A_PASS
from poolkeeper.simulation.cloud import TryOutcome
from tests.support.rig import Rig, on_virtual_time


@on_virtual_time
async def test_a_job_of_one_task_takes_at_most_five_calls_and_jobs_end_together():
    async with Rig("azure", latency=0.2) as rig:
        pool = rig.pool(minNodes=50, maxNodes=50)
        await rig.until(lambda: rig.status(pool).get("supply") == 200)
        rig.tasks.fate, moments = lambda _: TryOutcome(1), []

        async def record_termination(_, name, args):
            if name == "terminate_job":
                moments.append(rig.clock.steady())

        rig.late_faults.append(record_termination)
        rig.calls.clear()
        for job in [rig.job(f"job-{number}") for number in range(200)]:
            await rig.succeeded(job)
        calls = {name: count for name, count in rig.calls.items() if hasattr(rig._client, name)}
        assert sum(calls.values()) <= 5 * 200, calls
        # One at a time, a call and its answer would take 0.2 s a job.
        assert len(moments) == 200 and moments[-1] - moments[0] < 0.1 * 200


@on_virtual_time
async def test_a_long_script_is_held_once_and_sent_in_small_calls():
    count, script, sizes = 12_000, "#" * 12 * 1024, []

    async def measure(_, name, args):
        if name == "add_tasks":
            _, bodies = args
            sizes.append(sum(len(body["commandLine"]) for body in bodies))

    async with Rig("azure") as rig:
        rig.faults.append(measure)
        pool = rig.pool(node={"cpu": 64}, azure={"vmSize": "Standard_D64ds_v5"}, maxNodes=1000)
        await rig.shows(pool, "Ready", "Ready")
        tracemalloc.start()
        try:
            rig.job(count=count, command=["sh", "-c", script])
            await rig.until(lambda: sum(len(job.tasks) for job in rig.cloud.jobs.values()) == count)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    # That includes the cloud's own record of each task. At 1.5 KiB, 200,000 tasks stay under 300 MiB.
    assert peak / count < 1536
    assert count > TASKS_A_PASS and max(sizes) < 1_000_000


@pytest.mark.parametrize("seconds", [0.1, 600])
@pytest.mark.parametrize("nodes", [0, 2], ids=["cold", "warm"])
@on_virtual_time
async def test_a_broken_script_stops_its_job_within_eighty_tries(seconds, nodes):
    async with Rig("azure") as rig:
        rig.tasks.fate = lambda _: TryOutcome(seconds, 1)
        pool = rig.pool(minNodes=nodes, maxNodes=2)
        await rig.until(lambda: rig.status(pool).get("supply") == 4 * nodes)
        job = rig.job(count=300, retries=2, maxFailedTasks=0)
        await rig.ended(job)
        assert rig.condition(job, "Failed")["reason"] == "MaxFailedTasksExceeded"
        assert len(rig.tasks.runs) <= 80


@pytest.mark.parametrize(("nodes", "seconds"), [(2, 1), (2, 20), (20, 1), (20, 600)])
@on_virtual_time
async def test_the_trial_costs_a_healthy_job_two_polls_at_most(seconds, nodes):
    async def time_taken(**rules):
        async with Rig("azure") as rig:
            rig.tasks.fate, began = lambda _: TryOutcome(seconds), rig.clock.now()
            rig.pool(maxNodes=nodes)
            await rig.succeeded(rig.job(count=300, **rules))
            return max(run.ended for run in rig.tasks.runs) - began

    assert await time_taken(maxFailedTasks=0) <= await time_taken() + 20
