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


@pytest.mark.parametrize("is_deleted", [False, True], ids=["cancelled", "deleted"])
@on_virtual_time
async def test_each_local_pool_charges_its_own_tries_of_a_job_that_was_ended_while_no_operator_ran(is_deleted):
    async with Rig("local") as rig:
        rig.tasks.fate = lambda _: TryOutcome(30 * HOUR)
        pools = [rig.pool(name, prices=PRICES, maxNodes=1).name for name in ("first", "second")]
        job = rig.job(pools=pools, count=2, resources={"cpu": 4})
        await rig.running(job, 2)
        await rig.kill()
        if is_deleted:
            rig.delete(job)
        else:
            rig.edit(job, cancel=True)
        await asyncio.sleep(HOUR)
        rig.start()
        await asyncio.sleep(120)
        assert sum(row.cost for _, row in rig.usage()) == pytest.approx(2 * PRICES["dedicated"], rel=0.01)
        await rig.leaves_nothing()


@on_virtual_time
async def test_a_pod_that_stops_while_no_operator_runs_is_paid_for_until_its_own_end():
    async with Rig("kubernetes") as rig:
        rig.tasks.fate = lambda _: TryOutcome(30 * HOUR)
        rig.pool(prices=PRICES)
        job = rig.job(resources={"cpu": 4})
        await asyncio.sleep(900)
        rig.edit(job, cancel=True)
        await rig.until(
            lambda: any("deletionTimestamp" in pod["metadata"] for pod in rig.cloud.pods.values()), every=0.1
        )
        await rig.kill()
        await asyncio.sleep(HOUR)
        rig.start()
        assert (await rig.ended(job))["usage"]["cost"] == pytest.approx(PRICES["dedicated"] / 4, rel=0.01)
