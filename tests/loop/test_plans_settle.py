"""A plan acts on the outcome of the plan before it. While nothing happens to the tasks, plans must come to rest."""

import asyncio
import itertools
import math
import random
from collections import Counter

import pytest

from poolkeeper.controller import plans
from poolkeeper.jobs.snapshot import PlannedSlots
from poolkeeper.planning import planner
from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.support.random_lab import on_spot
from tests.support.rig import Rig, on_virtual_time

MINUTE = 60
HOUR = 3600


def add_pools(rig, names):
    spot = on_spot("kubernetes", {"fallback": "ForDeadlines", "maxDedicatedNodes": 1})
    return [rig.pool(name, maxNodes=1, **spot) for name in names]


# In these seeds, a sample runs in a shortage, or a pool has both spot and dedicated pods.
@pytest.mark.long
@pytest.mark.parametrize("seed", [24, 25, 37, 60, 97])
@on_virtual_time
async def test_jobs_that_compete_for_scarce_spot_pods_need_only_a_few_plans(seed, monkeypatch):
    monkeypatch.setattr(plans, "_PLANS_WITHOUT_PROGRESS", math.inf)
    plans_by_minute = Counter()
    real_plan = planner.plan

    def counted_plan(queue, now):
        plans_by_minute[now // MINUTE] += 1
        return real_plan(queue, now)

    monkeypatch.setattr(planner, "plan", counted_plan)
    chance = random.Random(seed)
    trace = Trace(5 * MINUTE, tuple(chance.choice([0, 0, 1, 3, 12]) for _ in range(12)))
    async with Rig("kubernetes", trace=trace, seed=seed) as rig:
        rig.tasks.fate = lambda _: TryOutcome(20 * MINUTE * chance.lognormvariate(-0.5, 1))
        add_pools(rig, "abcd")
        for hours in (1, 2, 3, 4):
            size = {"count": chance.randint(8, 24), "resources": {"cpu": chance.choice([1, 2, 4])}}
            rig.job(f"due-in-{hours}", pools=list("abcd"), finishWithin=f"{hours}h", **size)
        for _ in range(60):
            await asyncio.sleep(MINUTE)
            assert max(plans_by_minute.values()) < 400


@on_virtual_time
async def test_slots_that_swing_between_pools_take_only_a_few_plans_in_each_poll(monkeypatch):
    turns = itertools.count()
    real_plan = planner.plan

    def swinging_plan(queue, now):
        plan = real_plan(queue, now)
        filled, empty = "ab" if next(turns) % 2 else "ba"
        for job_plan in plan.jobs:
            job_plan.slots = {filled: PlannedSlots(1, 1, 0), empty: PlannedSlots()}
        return plan

    async with Rig("kubernetes") as rig:
        rig.tasks.fate = lambda _: TryOutcome(HOUR)
        add_pools(rig, "ab")
        await rig.running(rig.job(pools=["a", "b"]), 1)
        monkeypatch.setattr(planner, "plan", swinging_plan)
        await asyncio.sleep(MINUTE)
        assert 6 <= next(turns) < 150


@on_virtual_time
async def test_dedicated_pods_count_as_draining_once_their_pool_has_gone_over_to_spot():
    async with Rig("kubernetes") as rig:
        rig.tasks.fate = lambda _: TryOutcome(HOUR)
        pool = rig.pool(maxNodes=1, capacity="Dedicated", **on_spot("kubernetes", {}))
        await rig.running(rig.job(count=4), 4)
        rig.edit(pool, capacity="Spot")
        await asyncio.sleep(2 * MINUTE)
        assert rig.status(pool)["nodes"]["dedicated"]["draining"] == 1
