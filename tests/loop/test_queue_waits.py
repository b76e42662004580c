"""A job that waits says for what: for spot nodes, or behind which job and for about how long."""

import asyncio
from datetime import datetime

import pytest

from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.support.rig import Rig, clouds, on_virtual_time

HOUR = 3600


@clouds
@on_virtual_time
async def test_each_job_names_the_one_before_it_and_the_wait_that_then_comes_true(backend):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(HOUR / 2)
        rig.pool(maxNodes=1)
        rig.job("flood", count=12, expectedTaskDuration="30m")
        await asyncio.sleep(600)
        second = rig.job("second", count=4)
        third = rig.job("third", count=1)
        await asyncio.sleep(120)
        asked_at = rig.clock.now()
        assert rig.condition(second, "Admitted")["reason"] == "PoolFull"
        assert "behind job flood, for about 90 minutes;" in rig.condition(second, "Admitted")["message"]
        # Nobody knows yet how long the second job's tasks take.
        assert "behind job second;" in rig.condition(third, "Admitted")["message"]
        started = datetime.fromisoformat((await rig.succeeded(second))["startTime"]).timestamp()
        assert started - asked_at == pytest.approx(1.5 * HOUR, rel=0.2)


@pytest.mark.parametrize(
    "ahead",
    [{"count": 10, "parallelism": 1, "expectedTaskDuration": "10m"}, {"count": 1, "expectedTaskDuration": "9h"}],
    ids=["one task at a time", "one long task"],
)
@on_virtual_time
async def test_a_job_ahead_that_leaves_room_adds_nothing_to_the_wait(ahead):
    async with Rig("azure") as rig:
        rig.tasks.fate = lambda _: TryOutcome(HOUR / 2)
        rig.pool(maxNodes=1)
        await rig.running(rig.job("running", count=4, expectedTaskDuration="30m"), 4)
        rig.job("ahead", **ahead)
        job = rig.job()
        await asyncio.sleep(60)
        assert "behind job running, for about 30 minutes;" in rig.condition(job, "Admitted")["message"]


@pytest.mark.parametrize(
    ("spot", "advice"),
    [
        ({}, "set the pool's spot.fallback or name more pools"),
        ({"fallback": "ForDeadlines", "maxDedicatedNodes": 1}, "only when a job's deadline (finishWithin) needs them"),
        ({"fallback": "WhenShort", "maxDedicatedNodes": 1, "fallbackAfter": "2h"}, "after spot.fallbackAfter"),
    ],
    ids=["no fallback", "ForDeadlines", "WhenShort"],
)
@clouds
@on_virtual_time
async def test_a_job_that_waits_for_spot_says_what_its_pools_fallback_will_do(backend, spot, advice):
    async with Rig(backend, trace=Trace(300, (0,))) as rig:
        rig.pool(maxNodes=2, spot=spot)
        job = rig.job()
        await asyncio.sleep(HOUR / 2)
        admitted = rig.condition(job, "Admitted")
        assert admitted["reason"] == "PoolBooting"
        assert admitted["message"].endswith(advice)
