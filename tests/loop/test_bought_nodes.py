"""Dedicated nodes that a pool buys for a deadline go to the jobs that need them, and can pay for them."""

import asyncio

import pytest

from poolkeeper.simulation.trace import Trace
from tests.support.priced_rig import MINUTE, NO_SPOT, PLENTY, PricedRig
from tests.support.rig import clouds, on_virtual_time

pytestmark = pytest.mark.long
HOUR = 3600
with_spot = pytest.mark.parametrize("backend", ["azure", "google", "kubernetes"])


def spot_after(hours):
    return Trace(HOUR, (0,) * hours + (99,) * 99)


@with_spot
@pytest.mark.parametrize(("pools", "nodes"), [("a", 6), ("ab", 3)])
@on_virtual_time
async def test_a_job_without_a_deadline_gets_no_node_that_was_bought_for_an_urgent_one(backend, pools, nodes):
    async with PricedRig(backend, NO_SPOT) as rig:
        rig.add_pools(pools, nodes)
        patient = rig.submit("patient", pools, 50, 180)
        await asyncio.sleep(30 * MINUTE)
        await rig.succeeded(rig.submit("urgent", pools, 4, 60, finishWithin="100m"), 100 * MINUTE)
        await asyncio.sleep(30 * MINUTE)
        assert not [run for run in rig.tasks.runs if run.job_uid == patient.uid]


@with_spot
@pytest.mark.parametrize(("pools", "nodes"), [("a", 6), ("ab", 3)])
@on_virtual_time
async def test_a_job_without_a_deadline_gets_the_spot_that_returns_beside_bought_nodes(backend, pools, nodes):
    async with PricedRig(backend, spot_after(1)) as rig:
        rig.add_pools(pools, nodes)
        patient = rig.submit("patient", pools, 50, 180)
        rig.submit("urgent", pools, 2, 180, finishWithin="220m")
        await asyncio.sleep(110 * MINUTE)
        assert rig.status(patient)["running"] == 4


@with_spot
@on_virtual_time
async def test_a_task_that_waits_for_spot_gets_a_bought_node_before_those_of_a_later_job(backend):
    async with PricedRig(backend, NO_SPOT) as rig:
        rig.add_pools("ac", 2)
        first = rig.submit("first", "a", 6, 10, finishWithin="81m")
        await asyncio.sleep(3 * MINUTE)
        rig.submit("second", "ca", 14, 10, finishWithin="2h")
        await rig.succeeded(first, 78 * MINUTE)


@with_spot
@pytest.mark.parametrize(("pools", "nodes"), [("a", 6), ("abc", 2)])
@pytest.mark.parametrize("has_rival", [False, True], ids=["alone", "beside another deadline"])
@on_virtual_time
async def test_a_capped_job_keeps_enough_to_finish_on_spot(backend, pools, nodes, has_rival):
    async with PricedRig(backend, spot_after(5)) as rig:
        rig.add_pools(pools, nodes)
        capped = rig.submit("capped", pools, 20, 30, cpu=2, finishWithin="154m", maxCost=38)
        if has_rival:
            rig.submit("rival", pools[-1], 8, 30, finishWithin="249m")
        await asyncio.sleep(5 * HOUR)
        assert rig.status(capped).get("succeeded")
        await rig.succeeded(capped, 5 * HOUR)


@with_spot
@on_virtual_time
async def test_a_capped_job_that_bought_what_it_could_still_finishes_after_a_preemption(backend):
    spot_comes_and_goes = Trace(15 * MINUTE, (0,) * 8 + (99, 0) + (99,) * 99)
    async with PricedRig(backend, spot_comes_and_goes) as rig:
        rig.add_pools("a", 2)
        # The tasks cost 80 on spot, and each costs 4 more on a dedicated node.
        status = await rig.succeeded(rig.submit("capped", "a", 40, 30, finishWithin="630m", maxCost=97), 20 * HOUR)
        assert status["preemptions"]
        assert 84 < status["usage"]["cost"] <= 97


@on_virtual_time
async def test_a_cap_that_pays_for_spot_pods_is_not_reached_because_another_job_has_dedicated_ones():
    async with PricedRig("kubernetes", spot_after(2)) as rig:
        rig.add_pools("a", 2)
        small = rig.submit("small", "a", 2, 30, cpu=3, finishWithin="400m", maxCost=3.6)
        rig.submit("other", "a", 24, 30, cpu=1, gives_guess=False, finishWithin="4h")
        for _ in range(12):
            await asyncio.sleep(10 * MINUTE)
            assert rig.condition(small, "Admitted")["reason"] != "MaxCostReached"
        assert (await rig.succeeded(small))["usage"]["cost"] == pytest.approx(3, rel=0.02)


@on_virtual_time
async def test_a_cap_that_just_pays_for_dedicated_nodes_does_not_put_the_deadline_at_risk():
    async with PricedRig("kubernetes", NO_SPOT) as rig:
        rig.add_pools("ab", 2)
        job = rig.submit("job", "ab", 8, 20, finishWithin="90m", maxCost=34)
        for _ in range(25):
            await asyncio.sleep(2 * MINUTE)
            assert not rig.is_at_risk(job)
        await rig.succeeded(job, 40 * MINUTE)


@on_virtual_time
async def test_a_kubernetes_pool_that_goes_back_to_spot_shows_no_more_than_its_max_nodes():
    async with PricedRig("kubernetes", Trace(40 * MINUTE, (0, 99, 99, 99))) as rig:
        (pool,) = rig.add_pools("a", 3)
        rig.submit("long", "a", 3, 120, gives_guess=False, finishWithin="400m")
        rig.submit("short", "a", 40, 30, cpu=1, finishWithin="330m")
        for _ in range(120):
            await asyncio.sleep(MINUTE)
            assert sum(sum(counts.values()) for counts in rig.status(pool)["nodes"].values()) <= 3


@clouds
@on_virtual_time
async def test_a_capped_job_says_that_it_waits_for_the_dedicated_nodes_of_another_to_go(backend):
    async with PricedRig(backend, spot_after(2)) as rig:
        rig.add_pools("a", 2)
        rig.submit("urgent", "a", 2, 60, finishWithin="90m")
        await asyncio.sleep(20 * MINUTE)
        small = rig.submit("small", "a", 1, 30, maxCost=4)
        assert "could land on dedicated ones" in await rig.shows(small, "Admitted", "MaxCostReached")
        assert (await rig.succeeded(small))["usage"]["cost"] <= 4


@with_spot
@on_virtual_time
async def test_a_long_queue_in_one_pool_does_not_put_at_risk_a_job_that_has_another_pool(backend):
    async with PricedRig(backend, NO_SPOT) as rig:
        rig.add_pools("ab", 2)
        ahead = rig.submit("ahead", "a", 30, 20, priority=5)
        await asyncio.sleep(30 * MINUTE)
        job = rig.submit("job", "ab", 4, 20, finishWithin="100m")
        for _ in range(50):
            await asyncio.sleep(2 * MINUTE)
            assert not rig.is_at_risk(job)
        assert rig.status(job)["phase"] == "Succeeded"
        assert not [run for run in rig.tasks.runs if run.job_uid == ahead.uid]


@with_spot
@on_virtual_time
async def test_a_job_without_a_deadline_does_not_fill_the_rest_of_a_bought_node(backend):
    async with PricedRig(backend, NO_SPOT) as rig:
        rig.add_pools("a", 2)
        patient = rig.submit("patient", "a", 20, 180, cpu=1)
        await rig.succeeded(rig.submit("urgent", "a", 1, 30, cpu=2, finishWithin="50m"), 50 * MINUTE)
        await asyncio.sleep(30 * MINUTE)
        assert not [run for run in rig.tasks.runs if run.job_uid == patient.uid]


@with_spot
@on_virtual_time
async def test_owners_who_compete_for_a_pool_share_its_bought_nodes(backend):
    async with PricedRig(backend, NO_SPOT) as rig:
        rig.add_pools("a", 4)
        urgent = rig.submit("urgent", "a", 8, 30, owner="first", finishWithin="150m")
        patient = rig.submit("patient", "a", 40, 30, owner="second")
        for minutes in (20, 30):
            await asyncio.sleep(minutes * MINUTE)
            assert (rig.status(urgent)["running"], rig.status(patient)["running"]) == (2, 2)
        await rig.succeeded(urgent, 100 * MINUTE)


@pytest.mark.parametrize("backend", ["azure", "kubernetes"])
@on_virtual_time
async def test_a_dear_pool_does_not_stop_a_capped_job_that_its_cheap_pool_can_finish(backend):
    async with PricedRig(backend, NO_SPOT) as rig:
        rig.add_pools(["dear"], 4, prices={"spot": 12, "dedicated": 36})
        rig.add_pools(["cheap"], 4)
        # The tasks cost 40 on the cheap pool's dedicated nodes, without boots and idle time.
        job = rig.submit("job", ["dear", "cheap"], 5, 40, parallelism=3, finishWithin="170m", maxCost=55)
        status = await rig.succeeded(job, 170 * MINUTE)
        assert [pool["succeeded"] for pool in status["pools"]] == [0, 5]


@with_spot
@on_virtual_time
async def test_a_cap_counts_spot_prices_in_a_pool_that_is_not_short(backend):
    async with PricedRig(backend, PLENTY) as rig:
        rig.add_pools("a", 2, fallback="WhenShort")
        # The task costs 2 on a spot node, and 6 on a dedicated one.
        await rig.succeeded(rig.submit("job", "a", 1, 30, maxCost=4), HOUR)


@with_spot
@on_virtual_time
async def test_a_short_pool_buys_nothing_for_a_job_whose_cap_only_pays_for_spot(backend):
    async with PricedRig(backend, Trace(50 * MINUTE, (0, 9, 9, 9))) as rig:
        rig.add_pools("a", 2, fallback="WhenShort")
        status = await rig.succeeded(rig.submit("job", "a", 1, 30, maxCost=4), 2 * HOUR)
        assert status["usage"]["cost"] < 3
