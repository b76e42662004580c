"""What one job's deadline, cap and forecast may not suffer from the other jobs in its pools."""

import asyncio
from datetime import datetime

import pytest

from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.support.priced_rig import MINUTE, NO_SPOT, PLENTY, PricedRig
from tests.support.rig import clouds, on_virtual_time

pytestmark = pytest.mark.long


@clouds
@pytest.mark.parametrize(("pools", "nodes"), [("ab", 1), ("a", 2), ("a", 3), ("ab", 2)])
@on_virtual_time
async def test_the_long_sample_of_a_later_job_does_not_pass_for_a_node_that_a_deadline_needs(backend, pools, nodes):
    async with PricedRig(backend, NO_SPOT) as rig:
        rig.add_pools(pools, nodes)
        urgent = rig.submit("urgent", pools, 4 * (len(pools) * nodes - 1), 20, gives_guess=False, finishWithin="150m")
        rig.submit("long", pools, 1, 180, gives_guess=False, finishWithin="25h")
        await rig.succeeded(urgent, 150 * MINUTE)


@clouds
@on_virtual_time
async def test_a_job_with_a_parallelism_keeps_its_node_from_the_queue_behind_it(backend):
    async with PricedRig(backend, PLENTY) as rig:
        rig.add_pools("a", 2)
        urgent = rig.submit("urgent", "a", 10, 20, finishWithin="5h", parallelism=1)
        behind = rig.submit("behind", "a", 6, 180)
        await rig.succeeded(urgent, 215 * MINUTE)
        await rig.running(behind, 2)


@clouds
@on_virtual_time
async def test_a_capped_job_buys_one_node_to_learn_that_its_tasks_are_short(backend):
    async with PricedRig(backend, NO_SPOT) as rig:
        rig.add_pools("ab", 2)
        job = rig.submit("job", "ab", 10, 10, gives_guess=False, finishWithin="5h", maxCost=50)
        await rig.succeeded(job, 300 * MINUTE)


@clouds
@on_virtual_time
async def test_a_job_whose_cap_allows_no_dedicated_node_says_so(backend):
    async with PricedRig(backend, NO_SPOT) as rig:
        rig.add_pools("ab", 2)
        job = rig.submit("job", "ab", 20, 20, finishWithin="150m", maxCost=20)
        await rig.shows(job, "Admitted", "PoolShort")
        assert "maxCost" in rig.condition(job, "Admitted")["message"]


@clouds
@on_virtual_time
async def test_the_nodes_of_another_deadline_do_not_use_up_a_cap(backend):
    async with PricedRig(backend, Trace(240 * MINUTE, (0, 9, 9, 9))) as rig:
        rig.add_pools("ab", 2)
        capped = rig.submit("capped", "ab", 20, 20, finishWithin="150m", maxCost=33)
        other = rig.submit("other", "ab", 8, 20, finishWithin="200m")
        await rig.succeeded(other, 200 * MINUTE)
        await rig.succeeded(capped, 400 * MINUTE)


@clouds
@on_virtual_time
async def test_a_job_that_cannot_be_on_time_stays_on_spot(backend):
    async with PricedRig(backend, PLENTY) as rig:
        rig.add_pools("ab", 2)
        await rig.succeeded(rig.submit("job", "ab", 16, 120, finishWithin="5h"), 500 * MINUTE)
        assert not rig.report.dedicated_seconds


@clouds
@on_virtual_time
async def test_there_is_no_forecast_until_something_is_known_of_the_run_time(backend):
    async with PricedRig(backend, PLENTY) as rig:
        rig.add_pools("ab", 2)
        jobs = [rig.submit(name, "ab", 8, 120, gives_guess=False, finishWithin="20h") for name in ("first", "second")]
        await asyncio.sleep(30 * MINUTE)
        assert [rig.status(job).get("estimatedFinish") for job in jobs] == [None, None]


@clouds
@on_virtual_time
async def test_no_other_job_moves_the_forecast_of_tasks_that_already_run(backend):
    async with PricedRig(backend, NO_SPOT) as rig:
        rig.add_pools("ab", 1)
        began = rig.clock.now()
        running = rig.submit("running", "a", 1, 300, finishWithin="330m")
        await asyncio.sleep(60 * MINUTE)
        rig.submit("urgent", "ab", 4, 20, finishWithin="150m")
        for _ in range(11):
            await asyncio.sleep(20 * MINUTE)
            finish = datetime.fromisoformat(rig.status(running)["estimatedFinish"]).timestamp()
            assert finish - began == pytest.approx(305 * MINUTE, abs=12 * MINUTE)
            assert not rig.is_at_risk(running)


@clouds
@on_virtual_time
async def test_small_tasks_of_a_later_job_do_not_starve_large_tasks_that_are_due(backend):
    async with PricedRig(backend, PLENTY) as rig:
        rig.add_pools("a", 2)
        small = rig.submit("small", "a", 400, 20, cpu=1)
        # The tasks end at different times, so no node comes free whole by itself.
        rig.tasks.fate = lambda run: TryOutcome((20 + run.index % 8 if run.job_uid == small.uid else 20) * MINUTE)
        await asyncio.sleep(60 * MINUTE)
        await rig.succeeded(rig.submit("large", "a", 4, 20, finishWithin="3h"), 180 * MINUTE)
        await rig.running(small, 8)


@clouds
@on_virtual_time
async def test_preempted_tasks_that_fill_less_than_a_node_move_to_a_dedicated_one(backend):
    async with PricedRig(backend, Trace(20 * MINUTE, (9, *[0] * 99))) as rig:
        rig.add_pools("a", 2)
        rig.add_pools("b", 1)
        rig.submit("other", "b", 1, 600, finishWithin="620m", priority=1)
        await rig.succeeded(rig.submit("job", "ab", 2, 40, cpu=1, finishWithin="3h"), 180 * MINUTE)


@on_virtual_time
async def test_small_tasks_fill_the_gaps_that_large_ones_leave():
    async with PricedRig("azure", PLENTY) as rig:
        rig.add_pools("a", 2)
        large = rig.submit("large", "a", 20, 20, cpu=3, finishWithin="5h")
        small = rig.submit("small", "a", 400, 20, cpu=1)
        await rig.running(small, 2)
        await rig.succeeded(large, 220 * MINUTE)


@clouds
@on_virtual_time
async def test_deadlines_that_need_every_node_keep_the_dedicated_ones_beside_some_spot(backend):
    async with PricedRig(backend, Trace(300, (1,))) as rig:
        rig.add_pools("a", 3)
        jobs = [rig.submit(name, "a", 10, 20, gives_guess=False, finishWithin="330m", parallelism=1) for name in "xyz"]
        await asyncio.gather(*(rig.succeeded(job, 330 * MINUTE) for job in jobs))
