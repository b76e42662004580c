"""Local and kubernetes pools, whose nodes exist only in the operator's accounting."""

import asyncio

import pytest

from poolkeeper.simulation.cloud import TryOutcome
from tests.support.bills import HOUR, PRICES
from tests.support.rig import Rig, on_virtual_time


@pytest.mark.parametrize("backend", ["local", "kubernetes"])
@on_virtual_time
async def test_a_pool_keeps_its_size_while_a_wide_task_waits_for_scattered_tasks(backend):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda run: TryOutcome(60 if run.index % 4 else HOUR)
        pool = rig.pool(maxNodes=3)
        narrow = rig.job("narrow", count=12)
        await rig.until(lambda: rig.status(narrow).get("succeeded") == 9)
        rig.job("wide", resources={"cpu": 4})
        await asyncio.sleep(5)
        writes = rig.calls["write_status"]
        for _ in range(20):
            await asyncio.sleep(1)
            assert rig.status(pool)["targetNodes"] == 3
        assert rig.calls["write_status"] - writes <= 2


@pytest.mark.parametrize("is_cancelled_meanwhile", [False, True])
@on_virtual_time
async def test_a_process_that_outlives_a_killed_operator_is_paid_for_until_the_next_one_ends_it(is_cancelled_meanwhile):
    async with Rig("local") as rig:
        rig.tasks.fate = lambda _: TryOutcome(2 * HOUR)
        rig.pool(prices=PRICES)
        job = rig.job(resources={"cpu": 4})
        await rig.running(job, 1)
        await rig.kill()
        rig.edit(job, cancel=is_cancelled_meanwhile)
        await asyncio.sleep(HOUR)
        rig.start()
        hours = 1 if is_cancelled_meanwhile else 3
        assert (await rig.ended(job))["usage"]["cost"] == pytest.approx(hours * PRICES["dedicated"], rel=0.01)
