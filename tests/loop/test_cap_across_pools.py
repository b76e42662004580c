"""A cap holds where a job's pools, or a pool's kinds of nodes, differ in price."""

import asyncio
import re

import pytest

from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.loop.test_cost import billing_rig, job_cost
from tests.support.bills import HOUR, PRICES
from tests.support.priced_rig import MINUTE, NO_SPOT, PLENTY, PricedRig
from tests.support.rig import clouds, on_virtual_time

CHEAP = {"spot": 2, "dedicated": 4}
DEAR = {"spot": 8, "dedicated": 24}
LONG_WAIT = {"scaleDownAfter": "2h"}


def suggested_cap(rig, job):
    return int(re.search(r"--max-cost (\d+)", rig.condition(job, "Admitted")["message"])[1])


def add_cheap_and_dear_pool(rig):
    return [rig.pool("a", maxNodes=1, prices=CHEAP), rig.pool("b", maxNodes=1, prices=DEAR)]


def add_spot_and_dedicated_pool(rig, dedicated_price, spot_nodes=1, dedicated_nodes=1):
    rig.pool("a", maxNodes=spot_nodes, prices=CHEAP)
    prices = {"spot": dedicated_price, "dedicated": dedicated_price}
    rig.pool("b", maxNodes=dedicated_nodes, prices=prices, capacity="Dedicated")


@pytest.mark.parametrize("is_operator_down", [False, True])
@on_virtual_time
async def test_a_long_scale_down_after_brings_back_no_node_that_has_gone(is_operator_down):
    async with billing_rig("azure") as rig:
        rig.tasks.fate = lambda _: TryOutcome(10 * MINUTE)
        for name in "ab":
            rig.pool(name, maxNodes=4, prices=PRICES, scaling=LONG_WAIT)
        job = rig.job(pools=["a", "b"], count=16, expectedTaskDuration="10m")
        await rig.succeeded(job)
        await rig.until(lambda: not rig.cloud.vms)
        bill = rig.cloud.bill
        if is_operator_down:
            await rig.kill()
        await asyncio.sleep(3 * HOUR)
        assert rig.cloud.bill == bill


@clouds
@pytest.mark.parametrize("parallelism", [5, 8])
@pytest.mark.parametrize(("count", "cap"), [(10, 4.5), (24, 9), (24, 13), (24, 17)])
@on_virtual_time
async def test_a_dearer_pool_gets_only_the_money_that_the_cheaper_one_leaves(backend, parallelism, count, cap):
    async with PricedRig(backend, PLENTY) as rig:
        add_cheap_and_dear_pool(rig)
        job = rig.submit("job", "ab", count, 30, cpu=1, parallelism=parallelism, maxCost=cap)
        await rig.succeeded(job, 5 * HOUR)
        await rig.until(lambda: not rig.cloud.vms)
        assert job_cost(rig, job) <= cap
        assert len(rig.tasks.runs) == count


@clouds
@on_virtual_time
async def test_a_cap_with_money_to_spare_uses_the_dearer_pool_too(backend):
    async with PricedRig(backend, PLENTY) as rig:
        add_cheap_and_dear_pool(rig)
        job = rig.submit("job", "ab", 24, 30, cpu=1, maxCost=22)
        await rig.succeeded(job, 2 * HOUR)


@clouds
@pytest.mark.parametrize("pools", ["a", "ab"])
@pytest.mark.parametrize(("count", "cap"), [(1, 2.2), (2, 2.9), (5, 5.5)])
@on_virtual_time
async def test_a_deadline_counts_the_slots_that_a_dedicated_node_leaves_empty(backend, pools, count, cap):
    async with PricedRig(backend, Trace(HOUR, (0, 9, 9, 9, 9))) as rig:
        rig.add_pools(pools, 2, prices={"spot": 2, "dedicated": 6})
        job = rig.submit("job", pools, count, 30, cpu=1, finishWithin="1h", maxCost=cap)
        await rig.succeeded(job, 4 * HOUR)
        await rig.until(lambda: not rig.cloud.vms)
        assert job_cost(rig, job) <= cap


@clouds
@on_virtual_time
async def test_the_cap_that_the_message_suggests_is_enough(backend):
    async with PricedRig(backend, PLENTY) as rig:
        add_cheap_and_dear_pool(rig)
        job = rig.submit("job", "ab", 24, 30, cpu=1, parallelism=5, maxCost=2)
        await rig.shows(job, "Admitted", "MaxCostReached")
        rig.edit(job, maxCost=suggested_cap(rig, job))
        await rig.succeeded(job, 5 * HOUR)


@clouds
@on_virtual_time
async def test_a_cap_is_spent_in_the_dearer_pool_while_the_cheaper_one_is_short(backend):
    async with PricedRig(backend, NO_SPOT) as rig:
        add_spot_and_dedicated_pool(rig, dedicated_price=8)
        job = rig.submit("job", "ab", 48, 30, cpu=1, maxCost=11)
        await rig.shows(job, "Admitted", "MaxCostReached", patience=3 * HOUR)
        await rig.until(lambda: not rig.cloud.vms)
        assert rig.status(job)["succeeded"] == 8
        assert job_cost(rig, job) <= 11


@clouds
@pytest.mark.parametrize("prices", [CHEAP, PRICES], ids=["cheaper spot", "equal spot"])
@pytest.mark.parametrize("count", [1, 8])
@on_virtual_time
async def test_when_short_buys_no_node_that_the_cap_cannot_pay_for(backend, prices, count):
    async with PricedRig(backend, Trace(HOUR, (0, 0, 9, 9, 9, 9))) as rig:
        rig.pool("a", maxNodes=2, prices=prices)
        rig.add_pools("b", 2, fallback="WhenShort")
        job = rig.submit("job", "ab", count, 30, cpu=1, maxCost=6)
        await asyncio.sleep(30 * MINUTE)
        for _ in range(8):
            assert rig.condition(job, "Admitted")["reason"] == "MaxCostReached"
            await asyncio.sleep(10 * MINUTE)
        assert rig.cloud.bill == 0
        await rig.succeeded(job, 3 * HOUR)


@clouds
@on_virtual_time
async def test_when_short_finishes_a_job_at_the_cap_that_the_message_suggests(backend):
    async with PricedRig(backend, NO_SPOT) as rig:
        rig.pool("a", maxNodes=2, prices=CHEAP)
        rig.add_pools("b", 2, fallback="WhenShort")
        job = rig.submit("job", "ab", 3, 30, cpu=1, parallelism=1, maxCost=10)
        await rig.until(lambda: rig.status(job).get("succeeded"), patience=2 * HOUR)
        await asyncio.sleep(HOUR)
        assert job_cost(rig, job) <= 10
        assert len(rig.tasks.runs) == 1
        rig.edit(job, maxCost=suggested_cap(rig, job))
        await rig.succeeded(job, 3 * HOUR)


@pytest.mark.parametrize("scaling", [{}, LONG_WAIT], ids=["usual wait", "long wait"])
@pytest.mark.parametrize("cap", [4, 6, 8, 43])
@on_virtual_time
async def test_a_dearer_node_that_boots_is_kept_for_its_tasks(scaling, cap):
    async with PricedRig("azure", PLENTY) as rig:
        rig.pool("a", maxNodes=2, prices=CHEAP)
        rig.pool("b", maxNodes=4, prices=DEAR, scaling=scaling)
        job = rig.submit("job", "ab", 24, 10, cpu=1, maxCost=cap)
        await rig.succeeded(job, HOUR)
        assert rig.report.boots == len({run.vm for run in rig.tasks.runs})


@clouds
@pytest.mark.parametrize("is_other_job_ahead", [True, False])
@on_virtual_time
async def test_a_cheapest_pool_that_another_job_fills_is_waited_for(backend, is_other_job_ahead):
    async with PricedRig(backend, PLENTY) as rig:
        add_cheap_and_dear_pool(rig)
        rig.submit("other", "a", 4, 60, cpu=1, priority=1 if is_other_job_ahead else -1)
        await asyncio.sleep(5 * MINUTE)
        job = rig.submit("job", "ab", 24, 30, cpu=1, maxCost=7.5)
        await rig.succeeded(job, 6 * HOUR)


@clouds
@pytest.mark.parametrize("cap", [2.5, 11])
@on_virtual_time
async def test_a_job_whose_cheapest_pool_is_broken_says_what_the_other_one_costs(backend, cap):
    async with PricedRig(backend, PLENTY) as rig:
        rig.pool("a", maxNodes=1, prices=CHEAP, **{backend: {"credentialsSecret": "missing"}})
        rig.pool("b", maxNodes=2, prices=DEAR)
        job = rig.submit("job", "ab", 24, 30, cpu=1, maxCost=cap)
        await asyncio.sleep(2 * HOUR)
        assert rig.condition(job, "Admitted")["reason"] == "MaxCostReached"
        rig.edit(job, maxCost=suggested_cap(rig, job))
        await rig.succeeded(job, 3 * HOUR)


@clouds
@on_virtual_time
async def test_the_cap_that_is_suggested_in_a_shortage_pays_for_the_dearer_pool(backend):
    async with PricedRig(backend, NO_SPOT) as rig:
        add_spot_and_dedicated_pool(rig, dedicated_price=8)
        job = rig.submit("job", "ab", 24, 30, cpu=1, maxCost=5.4)
        await asyncio.sleep(2 * HOUR)
        rig.edit(job, maxCost=suggested_cap(rig, job))
        await rig.succeeded(job, 5 * HOUR)


@clouds
@on_virtual_time
async def test_tasks_that_queue_in_a_short_pool_do_not_tie_up_the_cap(backend):
    async with PricedRig(backend, NO_SPOT) as rig:
        add_spot_and_dedicated_pool(rig, dedicated_price=3, dedicated_nodes=3)
        job = rig.submit("job", "ab", 24, 10, cpu=2, maxCost=3.7)
        await asyncio.sleep(2 * HOUR)
        assert rig.condition(job, "Admitted")["reason"] == "MaxCostReached"
        assert 2.7 < job_cost(rig, job) <= 3.7


@clouds
@on_virtual_time
async def test_a_probe_for_spot_does_not_hold_the_money_for_a_last_dear_task(backend):
    async with PricedRig(backend, NO_SPOT) as rig:
        add_spot_and_dedicated_pool(rig, dedicated_price=4, spot_nodes=3, dedicated_nodes=3)
        job = rig.submit("job", "ab", 24, 30, maxCost=9.2)
        await asyncio.sleep(3 * HOUR)
        assert rig.condition(job, "Admitted")["reason"] == "MaxCostReached"
        assert job_cost(rig, job) <= 9.2


@clouds
@on_virtual_time
async def test_a_deadline_keeps_the_dedicated_node_that_it_has_ordered_for_one_task(backend):
    async with PricedRig(backend, NO_SPOT) as rig:
        rig.add_pools("a", 1, prices={"spot": 2, "dedicated": 6})
        rig.pool("b", maxNodes=2, prices={"spot": 12, "dedicated": 36})
        job = rig.submit("job", "ab", 1, 30, cpu=1, finishWithin="2h", maxCost=9)
        await rig.succeeded(job, 2 * HOUR)


@clouds
@pytest.mark.parametrize("minutes", [24, 27, 30, 33])
@on_virtual_time
async def test_the_cap_that_is_suggested_for_when_short_pays_for_a_whole_dedicated_node(backend, minutes):
    async with PricedRig(backend, NO_SPOT) as rig:
        rig.add_pools("a", 2, fallback="WhenShort", prices={"spot": 2, "dedicated": 12})
        job = rig.submit("job", "a", 1, 30, cpu=1, maxCost=2)
        await asyncio.sleep(minutes * MINUTE)
        rig.edit(job, maxCost=suggested_cap(rig, job))
        await rig.succeeded(job, 2 * HOUR)


@clouds
@on_virtual_time
async def test_a_job_that_has_spent_its_cap_on_a_fallback_remembers_the_shortage(backend):
    async with PricedRig(backend, NO_SPOT) as rig:
        rig.add_pools("a", 1, fallback="WhenShort", prices={"spot": 2, "dedicated": 6})
        rig.pool("b", maxNodes=2, prices={"spot": 12, "dedicated": 36})
        job = rig.submit("job", "ab", 12, 10, cpu=1, parallelism=1, maxCost=2.5)
        await asyncio.sleep(2 * HOUR)
        assert "which are short" in rig.condition(job, "Admitted")["message"]


@clouds
@pytest.mark.parametrize("cap", [3.5, 4.5])
@on_virtual_time
async def test_when_short_keeps_no_money_from_a_pool_that_has_nodes(backend, cap):
    async with PricedRig(backend, NO_SPOT) as rig:
        rig.add_pools("a", 1, fallback="WhenShort", prices=CHEAP)
        rig.pool("b", maxNodes=1, prices={"spot": 4, "dedicated": 4}, capacity="Dedicated")
        job = rig.submit("job", "ab", 3, 30, cpu=1, maxCost=cap)
        await rig.succeeded(job, 3 * HOUR)


@on_virtual_time
async def test_a_deadline_keeps_no_money_for_a_long_wait_on_dedicated_nodes():
    async with PricedRig("azure", NO_SPOT) as rig:
        spot = {"fallback": "ForDeadlines", "maxDedicatedNodes": 2}
        rig.pool("a", maxNodes=2, prices={"spot": 2, "dedicated": 6}, spot=spot, scaling=LONG_WAIT)
        job = rig.submit("job", "a", 16, 10, cpu=1, finishWithin="1h", maxCost=16)
        await rig.succeeded(job, HOUR)


@clouds
@on_virtual_time
async def test_a_deadline_that_the_cap_buys_no_node_for_names_the_cap(backend):
    async with PricedRig(backend, NO_SPOT) as rig:
        rig.add_pools("a", 2, prices={"spot": 2, "dedicated": 24})
        job = rig.submit("job", "a", 16, 10, cpu=1, finishWithin="1h", maxCost=3)
        await rig.until(lambda: rig.is_at_risk(job), patience=50 * MINUTE)
        assert "no money for dedicated nodes" in rig.condition(job, "DeadlineAtRisk")["message"]
