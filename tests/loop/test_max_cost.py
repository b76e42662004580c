"""A node costs 4 an hour here, so that a task of one core costs 1 an hour."""

import asyncio
import re

import pytest

from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.support.rig import Rig, clouds, on_virtual_time

PRICES = {"spot": 4, "dedicated": 12}
HOUR, DAY = 3600, 86400


def spend(rig, job):
    return rig.status(job)["usage"]["cost"]


@pytest.mark.long
@clouds
@pytest.mark.parametrize("pools", [["pool"], ["pool", "other"]])
@on_virtual_time
async def test_a_job_waits_at_its_cap_and_goes_on_when_that_is_raised(backend, pools):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(HOUR / 2)
        for name in pools:
            rig.pool(name, maxNodes=1, node={"cpu": 1}, prices={"spot": 1, "dedicated": 3})
        job = rig.job(pools=pools, count=12, maxCost=3.2)
        await rig.shows(job, "Admitted", "MaxCostReached", patience=DAY)
        await rig.restart()
        await asyncio.sleep(HOUR)
        message = await rig.shows(job, "Admitted", "MaxCostReached")
        spent, more = map(
            float, re.match(r"the job has spent (.+) of its maxCost of 3.2, .* about (.+) more", message).groups()
        )
        assert 2.6 <= spend(rig, job) <= 3.2 and spent == pytest.approx(spend(rig, job), abs=0.02)
        assert not rig.cloud.vms
        rig.edit(job, maxCost=100)
        await rig.succeeded(job)
        await asyncio.sleep(HOUR)
        assert spend(rig, job) == pytest.approx(spent + more, rel=0.1)
        assert len(rig.tasks.runs) == 12


@clouds
@on_virtual_time
async def test_a_job_at_its_cap_does_not_hold_up_the_deletion_of_its_pool(backend):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(HOUR / 2)
        pool = rig.pool(maxNodes=1, node={"cpu": 1}, prices={"spot": 1, "dedicated": 3})
        job = rig.job(count=12, maxCost=1.5)
        await rig.shows(job, "Admitted", "MaxCostReached", patience=DAY)
        rig.delete(pool)
        await rig.gone(pool)
        assert rig.status(job)["succeeded"] >= 1


@clouds
@on_virtual_time
async def test_it_overshoots_by_no_more_than_the_tries_in_hand(backend):
    """The worst case: tasks turn out to run until their timeout, after the first few were short."""
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda run: TryOutcome(600 if run.index < 8 else DAY)
        rig.pool(prices=PRICES, **{"google": {"waveDuration": "20m"}} if backend == "google" else {})
        job = rig.job(count=200, maxCost=12, taskTimeout="3h", expectedTaskDuration="10m")
        await rig.shows(job, "Admitted", "MaxCostReached", patience=DAY)
        slots = 8
        assert 12 < spend(rig, job) <= 12 + slots * 3.1


@pytest.mark.parametrize("pools", [["pool"], ["pool", "other"]])
@on_virtual_time
async def test_no_node_boots_for_a_task_that_the_cap_holds_back(pools):
    async with Rig("azure") as rig:
        rig.tasks.fate = lambda _: TryOutcome(HOUR)
        for name in pools:
            rig.pool(name, maxNodes=9, prices=PRICES)
        await rig.running(rig.job(pools=pools, count=100, maxCost=9.9, expectedTaskDuration="1h"), 8)
        assert len(rig.cloud.vms) == 2


@clouds
@on_virtual_time
async def test_the_cap_outranks_the_deadline(backend):
    async with Rig(backend, trace=Trace(3 * HOUR, (0, 2))) as rig:
        rig.tasks.fate = lambda _: TryOutcome(HOUR / 2)
        rig.pool(prices=PRICES, spot={"fallback": "ForDeadlines", "maxDedicatedNodes": 2})
        job = rig.job(count=16, maxCost=10, finishWithin="2h", expectedTaskDuration="30m")
        await rig.succeeded(job)
        assert rig.condition(job, "DeadlineAtRisk")["reason"] == "DeadlineMissed"
        assert (rig.report.dedicated_seconds, spend(rig, job) <= 10) == (0, True)


@on_virtual_time
async def test_a_cloud_without_prices_starts_nothing():
    async with Rig("google") as rig:
        pool, job = rig.pool(), rig.job(maxCost=5)
        await rig.shows(job, "Admitted", "PricesMissing")
        await asyncio.sleep(HOUR)
        assert not rig.cloud.jobs
        rig.edit(pool, prices=PRICES)
        await rig.succeeded(job)
