"""The cost of seeded jobs on local pools, through kills, cancels and reruns, against the tasks' own clocks."""

import random
import time
from collections import defaultdict

import pytest

from tests.support.cluster import JOB, POOL, condition, eventually

# A node has four cores, so a core costs 1 a second.
PRICES = {"spot": 4 * 3600, "dedicated": 4 * 3600}
LONGEST_TRY = 5
SECONDS_TO_STOP = 1

# tests/loop/test_random_cost.py runs more seeds, on virtual time.
pytestmark = [pytest.mark.long, pytest.mark.parametrize("seed", [1])]


class Lab:
    """Each task notes the time ten times a second, so that a try that is killed is on the bill too."""

    def __init__(self, kube, tasks, seed):
        self.kube, self.tasks, self.chance = kube, tasks, random.Random(seed)
        self.pools = [f"pool-{number}" for number in range(1 + 2 * seed)]
        self.cores = {}

    async def start(self, count, **draws):
        for pool in self.pools:
            await self.kube.pool(name=pool, prices=PRICES, maxNodes=1)
        for name in (f"job-{number}" for number in range(self.chance.randint(2, 3))):
            self.cores[name] = self.chance.choice([1, 2])
            note = self.tasks.note(f"{name} $$ $(date +%s.%N)")
            wait = f"sleep {self.chance.uniform(4, LONGEST_TRY):.1f} &"
            script = f"{note}; {wait} while kill -0 $! 2>/dev/null; do sleep 0.1; {note}; done"
            pools = self.chance.sample(self.pools, self.chance.randint(1, len(self.pools)))
            fields = {field: draw() for field, draw in draws.items()}
            await self.kube.job(name, script, pools=pools, count=count, resources={"cpu": self.cores[name]}, **fields)

    async def cancel_and_rerun(self, job):
        await eventually(lambda: self.bill(job) > 1)
        await self.kube.edit(JOB, job, cancel=True)
        await self.kube.ended(job)
        await self.kube.edit(JOB, job, cancel=None, rerun=1)

    def tries_of(self, job):
        """The first and the last time that each try has noted."""
        times = defaultdict(list)
        for name, process, at in map(str.split, self.tasks.lines):
            if name == job:
                times[process].append(float(at))
        return [(min(noted), max(noted)) for noted in times.values()]

    def bill(self, job):
        return self.cores[job] * sum(ended - began for began, ended in self.tries_of(job))

    def cost_of_tries_at(self, job, moment):
        running = [ended - began for began, ended in self.tries_of(job) if began - 1 <= moment <= ended + 1]
        return self.cores[job] * sum(running)


async def test_the_cost_shown_is_within_a_twentieth_of_what_the_tasks_used(kube, operator, tasks, seed):
    lab = Lab(kube, tasks, seed)
    await lab.start(count=6)
    await lab.cancel_and_rerun("job-0")
    await kube.until(JOB, "job-0", lambda status: status["succeeded"])
    await operator.kill()
    killed_at = time.time()
    await operator.start()
    shown = {job: (await kube.succeeded(job, patience=240))["usage"]["cost"] for job in lab.cores}
    for job, cost in shown.items():
        # Nothing sees the end of a try that outlives the operator. A cancelled one counts until it is known to be gone.
        unseen = lab.cost_of_tries_at(job, killed_at)
        assert 0.95 * (lab.bill(job) - unseen) <= cost <= 1.05 * lab.bill(job) + SECONDS_TO_STOP * 4 * len(lab.pools)

    async def pools_add_up():
        spends = [(await kube.status(POOL, pool)).get("cost", {}).get("spend", 0) for pool in lab.pools]
        return sum(spends) == pytest.approx(sum(shown.values()), rel=0.01)

    await eventually(pools_add_up)


async def test_the_bill_passes_the_caps_by_one_try_a_slot_at_most(kube, operator, tasks, seed):
    lab = Lab(kube, tasks, seed)
    await lab.start(count=100, maxCost=lambda: lab.chance.randint(20, 40), parallelism=lambda: 2)
    await lab.cancel_and_rerun("job-0")
    await operator.kill()
    await operator.start()
    for job, cores in lab.cores.items():
        await kube.until(JOB, job, lambda status: condition(status, "Admitted").get("reason") == "MaxCostReached", 240)
        cap = (await kube.get(JOB, job))["spec"]["maxCost"]
        assert cap / 2 < lab.bill(job) <= cap + 2 * cores * LONGEST_TRY
