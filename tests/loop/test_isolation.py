"""One job's or one object's trouble stops nothing else, and shows."""

import asyncio

import pytest

from poolkeeper.simulation.cloud import TryOutcome
from tests.support.rig import Rig, about, busy_rig, clouds, failing, on_virtual_time

pytestmark = clouds
hangs = pytest.mark.parametrize("hang", [0, 30], ids=["failing", "hanging"])


@on_virtual_time
@hangs
async def test_a_job_whose_calls_fail_holds_up_no_other(backend, hang):
    async with busy_rig(backend, maxNodes=4) as (rig, pool, job):
        rig.faults.append(failing(about(job), hang, cloud_only=True))
        rig.tasks.fate = lambda _: TryOutcome(60)
        await rig.succeeded(rig.job("healthy", count=20), patience=3000)
        assert "no answer" in await rig.shows(job, "Degraded", "CloudUnavailable")
        assert "job" in await rig.shows(pool, "Degraded", "CloudUnavailable")
        rig.faults.clear()
        await rig.succeeded(job)
        assert [rig.condition(ref, "Degraded")["status"] for ref in (job, pool)] == ["False", "False"]


@on_virtual_time
@hangs
async def test_jobs_that_cannot_be_ended_say_so_and_stop_no_status(backend, hang):
    async with Rig(backend) as rig:
        rig.pool(maxNodes=30)
        rig.tasks.fate = lambda _: TryOutcome(20_000)
        stuck = [rig.job(f"stuck-{number}") for number in range(20)]
        await rig.until(lambda: len(rig.tasks.running) == 20)
        rig.faults += [failing(about(job), hang, cloud_only=True) for job in stuck]
        for job in stuck:
            rig.delete(job)
        rig.tasks.fate = lambda _: TryOutcome(60)
        await rig.succeeded(rig.job("healthy"), patience=900)
        for job in stuck:
            await rig.shows(job, "CleanupBlocked", "CloudUnavailable")
        rig.faults.clear()
        await rig.leaves_nothing()


@on_virtual_time
async def test_a_job_whose_reads_are_slow_still_finishes(backend):
    async def slow(_, name, args):
        await asyncio.sleep(20 * (name == "list_tasks"))

    async with Rig(backend) as rig:
        rig.faults.append(slow)
        rig.pool()
        await rig.succeeded(rig.job(count=20, parallelism=4))
        assert len(rig.tasks.runs) == 20


@on_virtual_time
async def test_no_task_starts_before_its_assignment_is_saved(backend):
    async with Rig(backend) as rig:
        rig.faults.append(failing(lambda name, args: name == "write_status" and args[0].kind == "ArrayJob"))
        rig.pool(minNodes=1)
        job = rig.job(count=3)
        await asyncio.sleep(1800)
        assert not rig.tasks.runs
        rig.faults.clear()
        await rig.succeeded(job)
        assert len(rig.tasks.runs) == 3


@on_virtual_time
async def test_a_status_that_cannot_be_read_is_kept_and_stops_no_other_pool(backend):
    async with Rig(backend) as rig:
        await rig.kill()
        broken = rig.pool("broken")
        rig.set_status(broken, {"backend": "from-the-future", "cost": {"spend": 5}, "conditions": [{"type": "Odd"}]})
        rig.pool()
        job = rig.job()
        rig.set_status(job, {"conditions": [{"type": "Odd"}]})
        rig.start()
        await rig.succeeded(job)
        assert "status.backend" in await rig.shows(broken, "Ready", "StatusUnreadable")
        rig.set_status(broken, {name: value for name, value in rig.status(broken).items() if name != "backend"})
        await rig.shows(broken, "Ready", "Ready")
        assert rig.status(broken)["cost"]["spend"] == 5


@on_virtual_time
async def test_shrinking_the_node_holds_a_running_job_and_fails_only_one_that_never_began(backend):
    async with Rig(backend) as rig:
        pool = rig.pool()
        rig.tasks.fate = lambda _: TryOutcome(3000)
        job, suspended = (
            rig.job(count=4, parallelism=2, resources={"cpu": 4}),
            rig.job("new", resources={"cpu": 4}, suspend=True),
        )
        await rig.running(job, 2)
        rig.edit(pool, node={"cpu": 2})
        assert "cpu 4 requested, 2 on a node" in await rig.shows(job, "Admitted", "ExceedsNodeSize")
        await rig.shows(suspended, "Failed", "ExceedsNodeSize")
        await asyncio.sleep(8000)
        assert (rig.tasks.successes, rig.status(job)["phase"], rig.status(pool)["demand"]) == ([0, 1], "Running", 0)
        rig.edit(pool, node={"cpu": 4})
        await rig.succeeded(job)
        assert len(rig.tasks.runs) == 4
