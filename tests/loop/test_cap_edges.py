"""Caps that are small beside a node or a boot, and the money that they leave for dedicated nodes."""

import asyncio

import pytest

from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.loop.test_cost import billing_rig
from tests.support.bills import HOUR, PRICES
from tests.support.priced_rig import MINUTE, NO_SPOT, PricedRig
from tests.support.rig import clouds, on_virtual_time


@clouds
@pytest.mark.parametrize("count", [1, 100])
@on_virtual_time
async def test_a_task_waits_if_the_cap_cannot_pay_for_the_rest_of_its_node(backend, count):
    async with billing_rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(2 * HOUR)
        rig.pool(prices=PRICES)
        job = rig.job(count=count, maxCost=3, expectedTaskDuration="2h")
        await rig.shows(job, "Admitted", "MaxCostReached")
        await asyncio.sleep(600)
        assert rig.cloud.bill == 0
        rig.edit(job, maxCost=9.5)
        await rig.running(job, min(count, 4))


@pytest.mark.parametrize(
    ("cap", "fate"), [(1, TryOutcome(10)), (3, TryOutcome(600, 1))], ids=["short tasks", "failing tasks"]
)
@on_virtual_time
async def test_the_one_task_that_goes_without_a_guess_is_not_cancelled_and_sent_again(cap, fate):
    async with billing_rig("google") as rig:
        rig.tasks.fate = lambda _: fate
        rig.pool(prices=PRICES)
        job = rig.job(count=400, maxCost=cap, retries=5)
        await rig.shows(job, "Admitted", "MaxCostReached", patience=2 * HOUR)
        assert rig.tasks.runs
        assert rig.calls["cancel_job"] <= 1


@clouds
@pytest.mark.parametrize("boot", [240, 480])
@on_virtual_time
async def test_a_small_cap_goes_on_tasks_and_not_on_boots(backend, boot):
    async with billing_rig(backend, boot=boot) as rig:
        rig.tasks.fate = lambda _: TryOutcome(60)
        rig.pool(prices=PRICES, maxNodes=20)
        job = rig.job(count=1000, maxCost=8, expectedTaskDuration="60s")
        await rig.shows(job, "Admitted", "MaxCostReached", patience=4 * HOUR)
        await rig.until(lambda: not rig.cloud.vms)
        # The cap would pay for 480 tasks if nodes needed no boot.
        assert rig.status(job)["succeeded"] > (280 if boot == 240 else 150)
        assert rig.cloud.bill < 8.5


@on_virtual_time
async def test_dedicated_waves_leave_the_money_that_the_other_tasks_need_on_spot():
    async with billing_rig("google", trace=Trace(HOUR, (0, 0, 9, 9, 9, 9, 9, 9))) as rig:
        rig.tasks.fate = lambda _: TryOutcome(900)
        rig.pool(prices=PRICES, spot={"fallback": "ForDeadlines", "maxDedicatedNodes": 2})
        await rig.succeeded(rig.job(count=32, maxCost=15, expectedTaskDuration="15m", finishWithin="2h30m"))
        assert rig.report.dedicated_seconds
        assert rig.cloud.bill <= 15


@on_virtual_time
async def test_a_node_that_boots_after_its_job_has_reached_the_cap_is_charged_to_the_job():
    async with billing_rig("azure", trace=Trace(300, (0,))) as rig:
        rig.tasks.fate = lambda _: TryOutcome(600)
        fallback = {"fallback": "ForDeadlines", "maxDedicatedNodes": 2}
        pools = [rig.pool(name, prices=PRICES, spot=fallback) for name in ("p", "q")]
        rig.job(count=96, pools=["p", "q"], expectedTaskDuration="10m", finishWithin="3h", maxCost=30)
        await asyncio.sleep(3 * HOUR)
        assert rig.cloud.bill > 10
        assert [rig.status(pool)["cost"]["own"] for pool in pools] == pytest.approx([0, 0], abs=0.01)


@on_virtual_time
async def test_a_deadline_leaves_the_money_for_spot_vms_that_parallelism_keeps_partly_empty():
    async with PricedRig("google", Trace(HOUR, (0,) * 8 + (9,) * 20)) as rig:
        rig.add_pools("a", 4)
        job = rig.submit("job", "a", 40, 30, cpu=1, parallelism=5, finishWithin="7h", maxCost=60)
        await rig.succeeded(job, 13 * HOUR)
        assert rig.cloud.bill <= 60


@clouds
@on_virtual_time
async def test_a_job_of_one_slot_buys_a_node_as_long_as_its_cap_pays_for_one(backend):
    async with PricedRig(backend, NO_SPOT) as rig:
        rig.add_pools("a", 4)
        job = rig.submit("job", "a", 8, 30, cpu=1, parallelism=1, finishWithin="5h", maxCost=55)
        await rig.succeeded(job, 5 * HOUR)


@clouds
@on_virtual_time
async def test_a_job_that_can_pay_only_for_spot_shows_its_cap_throughout_a_shortage(backend):
    async with PricedRig(backend, Trace(HOUR, (0, 9, 9))) as rig:
        rig.add_pools("a", 2, fallback="WhenShort")
        job = rig.submit("job", "a", 2, 30, maxCost=5.5)
        await asyncio.sleep(15 * MINUTE)
        for _ in range(40):
            assert rig.condition(job, "Admitted")["reason"] == "MaxCostReached"
            await asyncio.sleep(MINUTE)
        await rig.succeeded(job, 2 * HOUR)
        assert rig.cloud.bill <= 5.5
