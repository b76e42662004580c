"""The stored usage agrees with the jobs' and pools' own account, whatever happens to them and to the operator."""

import asyncio
import random
from collections import Counter
from datetime import UTC, datetime

import pytest

from poolkeeper.api import usage
from poolkeeper.api.usage import UsageSpec
from poolkeeper.jobs.cost import Used
from poolkeeper.planning.usage_record import Reading, UsageRecord
from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.loop.test_cost import billing_rig
from tests.support.bills import HOUR, PRICES
from tests.support.rig import clouds, failing, on_virtual_time


def by_owner(rig, field):
    sums = Counter()
    for _, row in rig.usage():
        sums[row.owner] += getattr(row, field)
    return sums


@pytest.mark.long
@clouds
@pytest.mark.parametrize("seed", range(2))
@on_virtual_time
async def test_usage_counts_everything_once_through_kills_lost_answers_deletions_and_a_month_s_end(backend, seed):
    chance = random.Random(seed)
    async with billing_rig(backend, trace=Trace(1800, (9, 9, 1, 9)), seed=seed) as rig:
        await rig.skip_to(datetime(2027, 1, 31, 23, tzinfo=UTC))
        rig.tasks.fate = lambda run: TryOutcome(200 + 97 * (run.index % 7))
        rig.late_faults.append(failing(lambda name, _: name == "replace_usage" and chance.random() < 0.2))
        pool = rig.pool(prices=PRICES, minNodes=1 if backend == "azure" else 0, maxNodes=3)
        owners = {}
        for number in range(6):
            owner = chance.choice(["user-a", "user-b", ""])
            owners[rig.job(f"job-{number}", owner=owner, count=10, resources={"cpu": 2})] = owner
            for _ in range(4):
                await asyncio.sleep(chance.uniform(5, 400))
                await rig.restart()
        for job in owners:
            await rig.succeeded(job)
        await asyncio.sleep(HOUR)
        costs, core_hours = Counter(), Counter()
        for job, owner in owners.items():
            costs[owner] += rig.status(job)["usage"]["cost"]
            core_hours[owner] += sum(
                2 * (run.ended - run.began) / HOUR for run in rig.tasks.runs if run.job_uid == job.uid
            )
        rig.edit(pool, minNodes=0)
        await asyncio.sleep(HOUR)
        total = rig.status(pool)["cost"]
        if total["own"]:
            costs[usage.POOL_ITSELF] = total["own"]
        await rig.leaves_nothing()
        await rig.restart()
        await asyncio.sleep(120)

        assert dict(by_owner(rig, "cost")) == pytest.approx(dict(costs), rel=0.002, abs=0.05)
        assert dict(+by_owner(rig, "core_hours")) == pytest.approx(dict(core_hours), rel=0.03)
        assert by_owner(rig, "saving").total() == pytest.approx(total["saving"], rel=0.02)
        assert {day for day, _ in rig.usage()} == {"2027-01-31", "2027-02-01"}
        assert {name for _, name in rig.cluster.usages} == {"2027-01", "current"}


@on_virtual_time
async def test_a_damaged_record_is_left_alone_and_stops_only_jobs_with_a_budget():
    async with billing_rig("google") as rig:
        damaged = {"metadata": {"name": "current", "resourceVersion": "1"}, "spec": {"accounts": "damaged"}}
        rig.cluster.usages["default", "current"] = damaged
        rig.quota(budget={"amount": 100}, selector={"matchLabels": {"team": "a"}})
        rig.pool(prices=PRICES)
        held = rig.job("held", labels={"team": "a"})
        cost = (await rig.succeeded(rig.job()))["usage"]["cost"]
        assert "is damaged" in await rig.shows(held, "Admitted", "UsageUnreadable")
        assert rig.cluster.usages.pop(("default", "current")) is damaged
        cost += (await rig.succeeded(held))["usage"]["cost"]
        await asyncio.sleep(60)
        assert by_owner(rig, "cost").total() == pytest.approx(cost, rel=0.001)


def test_a_day_with_too_many_rows_loses_pools_before_owners_and_keeps_its_sums():
    record = UsageRecord(UsageSpec(), {})
    chance = random.Random(0)
    costs = Counter()
    for owner in (f"user-{number}@lab.example" for number in range(200)):
        for pool in range(30):
            used = Used(chance.uniform(1, 1e6), chance.uniform(0, 100), chance.uniform(0, 100))
            record.count(Reading(f"{owner} {pool}", f"pool-{pool}", owner, used, Used(), ()), 0)
            costs[owner] += used.cost
    (packed,) = record.to_store(0).days.values()
    assert len(packed) <= 32 * 1024
    stored = Counter()
    for row in usage.unpack_rows(packed):
        stored[row.owner] += row.cost
    assert dict(stored) == pytest.approx(dict(costs))
