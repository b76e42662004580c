"""Seeded pools and jobs on a rig, and the troubles that they go through."""

import asyncio
import random
from collections import Counter

from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.support.bills import BILLING, HOUR, PRICES
from tests.support.rig import Rig, failing

NODE_GROUPS = {"spot": {"nodeSelector": {"capacity": "spot"}}, "dedicated": {"nodeSelector": {"capacity": "dedicated"}}}


def on_spot(backend, spot):
    """The fields of a pool with these spot settings. A local pool has no spot."""
    return {"local": {}, "kubernetes": {"spot": spot, "kubernetes": NODE_GROUPS}}.get(backend, {"spot": spot})


class Lab:
    def __init__(self, rig, seed):
        self.rig, self.chance = rig, random.Random(seed)
        self.pools = [self._pool(f"pool-{number}") for number in range(seed % 6 + 1)]
        self.jobs, self.task_seconds = [], {}
        # From when to when the operator was down, or could not reach the cloud.
        self.gaps = []
        rig.tasks.fate = self._fate

    def _pool(self, name):
        spot = self.chance.choice([{}, {"fallback": "ForDeadlines", "maxDedicatedNodes": 2}])
        return self.rig.pool(name, prices=PRICES, maxNodes=self.chance.randint(2, 4), **on_spot(self.rig.backend, spot))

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
        self.rig.faults.append(failing(lambda *_: True, cloud_only=self.rig.is_cloud))
        await self._wait_out_gap()
        self.rig.faults.clear()

    async def operator_down(self):
        await self.rig.kill()
        await self._wait_out_gap()
        self.rig.start()

    async def _wait_out_gap(self):
        began = self.rig.clock.now()
        await asyncio.sleep(self.chance.uniform(60, HOUR))
        self.gaps.append((began, self.rig.clock.now()))

    def began_in_a_gap(self, run):
        return any(began <= run.began <= ended for began, ended in self.gaps)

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
    return Rig(backend, BILLING.get(backend), trace=spot, seed=seed)
