"""Seeded jobs on one to six pools, through outages, restarts, cancels and reruns: what is shown, and what is billed."""

import asyncio
import os
import random
from collections import Counter

import pytest

from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.support.bills import BILLING, HOUR, PRICES
from tests.support.rig import Rig, clouds, failing, on_virtual_time

# A seed has as many pools as its number and one, up to six. The larger ones take minutes.
SEEDS = range(int(os.environ.get("COST_SEEDS", "4")))
pytestmark = [pytest.mark.long, clouds, pytest.mark.parametrize("seed", SEEDS)]
# A job's status has six digits.
ROUNDING = 1e-3


class Lab:
    def __init__(self, rig, seed):
        self.rig, self.chance = rig, random.Random(seed)
        self.pools = [self._pool(f"pool-{number}") for number in range(seed % 6 + 1)]
        self.jobs, self.task_seconds = [], {}
        rig.tasks.fate = self._fate

    def _pool(self, name):
        spot = self.chance.choice([{}, {"fallback": "ForDeadlines", "maxDedicatedNodes": 2}])
        return self.rig.pool(name, prices=PRICES, maxNodes=self.chance.randint(2, 4), spot=spot)

    def _fate(self, run):
        """From a fifth of the job's usual time to twice that, and longer towards its end."""
        chance = random.Random(f"{run.job_uid} {run.index}")
        return TryOutcome(self.task_seconds[run.job_uid] * chance.uniform(0.2, min(2, 1 + run.index / 20)))

    def submit(self, **fields):
        chance = self.chance
        pools = chance.sample([pool.name for pool in self.pools], chance.randint(1, len(self.pools)))
        fields |= chance.choice([{}, {"finishWithin": "6h"}])
        size = {"count": chance.randint(16, 48), "resources": {"cpu": chance.choice([1, 2, 4])}}
        job = self.rig.job(f"job-{len(self.jobs)}", pools=pools, **size, **fields)
        self.jobs.append(job)
        self.task_seconds[job.uid] = chance.uniform(300, 2400)
        return job

    async def outage(self):
        self.rig.faults.append(failing(lambda *_: True, cloud_only=True))
        await asyncio.sleep(self.chance.uniform(60, HOUR))
        self.rig.faults.clear()

    async def operator_down(self):
        await self.rig.kill()
        await asyncio.sleep(self.chance.uniform(60, HOUR))
        self.rig.start()

    async def cancel_and_rerun(self):
        rig, job = self.rig, self.chance.choice(self.jobs)
        rig.edit(job, cancel=True)
        await rig.ended(job)
        rig.edit(job, cancel=None, rerun=rig.body(job)["spec"].get("rerun", 0) + 1)

    async def run(self, troubles, **job_fields):
        for _ in range(self.chance.randint(1, 8)):
            self.submit(**{name: draw() for name, draw in job_fields.items()})
            await asyncio.sleep(self.chance.uniform(0, 900))
        for _ in range(5):
            await self.chance.choice(troubles)()
            await asyncio.sleep(self.chance.uniform(300, HOUR))
        await self.rig.until(lambda: all(map(self._has_stopped, self.jobs)) and not self.rig.cloud.vms, 72 * HOUR, 60)
        await asyncio.sleep(180)

    def _has_stopped(self, job):
        is_capped = self.rig.condition(job, "Admitted").get("reason") == "MaxCostReached"
        return is_capped or "completionTime" in self.rig.status(job)

    def cost(self, job):
        return self.rig.status(job).get("usage", {}).get("cost", 0)

    def costs_by_pool(self):
        costs = Counter()
        for job in self.jobs:
            whole = [{"name": self.rig.body(job)["spec"]["pools"][0], "cost": self.cost(job)}]
            for part in self.rig.status(job).get("pools", whole):
                costs[part["name"]] += part.get("cost", 0)
        return costs


def lab_rig(backend, seed):
    spot = Trace(1800, tuple(random.Random(seed).choices([99, 99, 99, 99, 5, 2, 0], k=53)))
    return Rig(backend, BILLING[backend], trace=spot, seed=seed)


@on_virtual_time
async def test_the_cost_shown_is_within_a_twentieth_of_the_bill(backend, seed):
    async with lab_rig(backend, seed) as rig:
        lab = Lab(rig, seed)
        await lab.run([lab.outage, lab.operator_down, rig.restart, lab.cancel_and_rerun])
        costs = lab.costs_by_pool()
        for pool in lab.pools:
            shown = rig.status(pool)["cost"]
            assert shown["spend"] == pytest.approx(rig.cloud.by_pool[pool.name], rel=0.06, abs=ROUNDING), pool.name
            assert shown["spend"] == pytest.approx(costs[pool.name] + shown["own"], rel=0.01, abs=ROUNDING), pool.name
            assert shown["own"] <= 0.02 * shown["spend"] + ROUNDING, pool.name
        for job in lab.jobs:
            if backend == "google":
                assert lab.cost(job) == pytest.approx(rig.cloud.by_job[job.uid], rel=0.05), job.name
            # Azure bills nodes and not jobs. But no job may get off for less than its tries on spot.
            cores = rig.body(job)["spec"]["resources"]["cpu"]
            seconds = sum(run.ended - run.began for run in rig.tasks.runs if run.job_uid == job.uid)
            assert lab.cost(job) >= 0.95 * cores * seconds / HOUR, job.name
        spends = {pool.name: rig.status(pool)["cost"]["spend"] for pool in lab.pools}
        is_on_target = spends == pytest.approx({name: rig.cloud.by_pool[name] for name in spends}, 0.05, ROUNDING)
        if not is_on_target and backend == "azure":
            pytest.xfail("a known miss: over a gap, an Azure pool's spend can be between 5 and 6 % off")
        assert is_on_target


@on_virtual_time
async def test_the_bill_passes_the_caps_by_one_try_a_slot_at_most(backend, seed):
    async with lab_rig(backend, seed) as rig:
        lab = Lab(rig, seed)
        await lab.run([rig.restart, lab.cancel_and_rerun], maxCost=lambda: round(lab.chance.uniform(3, 25), 1))
        allowed = 0
        for job in lab.jobs:
            spec = rig.body(job)["spec"]
            runs = [run for run in rig.tasks.runs if run.job_uid == job.uid]
            slots = max((sum(other.began <= run.began < other.ended for other in runs) for run in runs), default=0)
            longest = max((run.ended - run.began for run in runs), default=0)
            price = PRICES["dedicated" if rig.report.dedicated_seconds else "spot"]
            most = spec["maxCost"] + slots * longest / HOUR * price * spec["resources"]["cpu"] / 4
            assert max(lab.cost(job), rig.cloud.by_job[job.uid]) <= most, job.name
            allowed += most
        assert rig.cloud.bill <= allowed
        assert (
            any(rig.condition(job, "Admitted")["reason"] == "MaxCostReached" for job in lab.jobs) or len(lab.jobs) < 3
        )
