"""What a wave costs, and what its tries are recorded with."""

import asyncio

import pytest

from poolkeeper import metrics
from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.support.rig import NAMESPACE, Rig, on_virtual_time

# A node-second costs 1.
PRICES = {"spot": 3600, "dedicated": 3600}


def one_straggler(run):
    return TryOutcome(3600 if run.index == 0 else 60)


@pytest.mark.parametrize("restarts", [False, True])
@on_virtual_time
async def test_idle_vms_are_paid_for_until_their_wave_ends(restarts):
    node_seconds = metrics.NODE_SECONDS.labels(NAMESPACE, "pool", "spot")._value
    before = node_seconds.get()
    async with Rig("google") as rig:
        rig.tasks.fate = one_straggler
        pool, job = rig.pool(maxNodes=10, node={"cpu": 1}, prices=PRICES), rig.job(count=10)
        await asyncio.sleep(1000)
        spot = rig.status(pool)["nodes"]["spot"]
        assert (spot["usable"], spot["idle"], rig.status(pool)["supply"], len(rig.cloud.vms)) == (1, 9, 1, 10)
        if restarts:
            await rig.restart()
        cost = (await rig.succeeded(job))["usage"]["cost"]
        await asyncio.sleep(600)
        bill = rig.report.spot_seconds
        assert bill > 10 * 3600
        assert cost == pytest.approx(bill, rel=0.03 if restarts else 0.01)
        assert rig.status(pool)["cost"]["spend"] == pytest.approx(bill, rel=0.03 if restarts else 0.01)
        if not restarts:
            assert node_seconds.get() - before == pytest.approx(bill, rel=0.01)


@on_virtual_time
async def test_vms_that_a_wave_never_got_are_not_paid_for():
    async with Rig("google", trace=Trace(300, (4,))) as rig:
        rig.tasks.fate = one_straggler
        pool, job = rig.pool(maxNodes=10, node={"cpu": 1}, prices=PRICES), rig.job(count=10)
        await asyncio.sleep(1000)
        assert (rig.status(pool)["nodes"]["spot"]["idle"], len(rig.cloud.vms)) == (3, 4)
        assert (await rig.succeeded(job))["usage"]["cost"] == pytest.approx(rig.report.spot_seconds, rel=0.05)


@on_virtual_time
async def test_a_wave_keeps_what_it_was_sent_with_through_an_edit_and_a_restart():
    async with Rig("google") as rig:
        rig.tasks.fate = lambda _: TryOutcome(1000)
        pool = rig.pool(maxNodes=1, node={"cpu": 4, "memory": "8Gi"})
        job = rig.job(resources={"cpu": 1, "memory": "1Gi"}, taskTimeout="10m")
        await rig.running(job, 1)
        rig.edit(job, resources={"cpu": 4, "memory": "2Gi"}, taskTimeout="1h", retries=1)
        await rig.restart()
        await asyncio.sleep(100)
        assert rig.status(pool)["allocation"] == 0.25
        (failure,) = (await rig.succeeded(job))["recentFailures"]
        assert failure["message"] == "ran past taskTimeout of 10m"
        sent = [(each.timeout, each.wave.terms.request.cpu) for each in rig.cloud.jobs.values()]
        assert sent == [(600, 1000), (3600, 4000)]
