"""Jobs with a deadline run a few tasks early, to learn how long their tasks take."""

import asyncio

import pytest

from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.support.random_lab import on_spot
from tests.support.rig import Rig, clouds, on_virtual_time

NO_SPOT = Trace(1800, (0,))


def add_pools(rig, count):
    """Six nodes in all. Returns the pools' names."""
    spot = on_spot(rig.backend, {"fallback": "ForDeadlines", "maxDedicatedNodes": 6 // count})
    return [rig.pool(f"pool-{number}", maxNodes=6 // count, **spot).name for number in range(count)]


@clouds
@pytest.mark.parametrize("pool_count", [1, pytest.param(6, marks=pytest.mark.long)])
@on_virtual_time
async def test_the_samples_of_later_jobs_do_not_hold_up_that_of_the_job_that_is_due_first(backend, pool_count):
    async with Rig(backend, trace=NO_SPOT) as rig:
        rig.tasks.fate = lambda _: TryOutcome(1700)
        common = {"pools": add_pools(rig, pool_count), "count": 8, "resources": {"cpu": 4}}
        first = rig.job("first", finishWithin="2h", **common)
        rig.job("known", finishWithin="3h", expectedTaskDuration="30m", **common)
        rig.job("later", finishWithin="200m", **common)
        rig.job("last", finishWithin="4h", **common)
        await asyncio.sleep(600)
        assert rig.tasks.runs[0].job_uid == first.uid
        await rig.succeeded(first, 6600)


@clouds
@on_virtual_time
async def test_a_sample_does_not_try_each_pool_that_another_job_has_found_short(backend):
    async with Rig(backend, trace=NO_SPOT) as rig:
        rig.tasks.fate = lambda _: TryOutcome(1700)
        common = {"pools": add_pools(rig, 6), "count": 8, "resources": {"cpu": 4}}
        rig.job("known", finishWithin="4h", expectedTaskDuration="30m", **common)
        later = rig.job("later", finishWithin="6h", **common)
        # The sample is due after 3 % of six hours, and then needs a boot.
        await rig.until(lambda: any(run.job_uid == later.uid for run in rig.tasks.runs), 648 + 420)


@clouds
@on_virtual_time
async def test_a_job_that_has_a_deadline_is_not_told_to_get_one(backend):
    async with Rig(backend, trace=NO_SPOT) as rig:
        pools = add_pools(rig, 2)
        job = rig.job(pools=pools, count=8, finishWithin="100h")
        await rig.shows(job, "Admitted", "PoolShort")
        assert "finishWithin" not in rig.condition(job, "Admitted")["message"]
