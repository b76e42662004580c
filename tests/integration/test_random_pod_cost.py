"""The cost of seeded jobs on kubernetes pools, through evictions, restarts, cancels and reruns.

This uses a real API server. tests/loop/test_random_cost.py runs more seeds, on virtual time.
"""

import contextlib
import random
from collections import Counter
from datetime import datetime, timedelta

import pytest

from poolkeeper.api import names
from tests.support.cluster import JOB, POOL, Refused, condition, eventually
from tests.support.kubelet import PlayedKubelet

# A node has four cores, so a core costs 1 an hour.
PRICES = {"spot": 4, "dedicated": 4}


class Lab:
    """Plays the kubelet, and keeps a bill from the times that it reports."""

    def __init__(self, kube, kubelet, chance):
        self.kube, self.kubelet, self.chance = kube, kubelet, chance
        self.cores = {}
        self.cancelled = None
        self.by_job, self.by_pool = Counter(), Counter()

    async def submit(self, name, pools, count=3, **fields):
        self.cores[name] = self.chance.choice([1, 2, 4])
        own_pools = self.chance.sample(pools, self.chance.randint(1, len(pools)))
        resources = {"cpu": self.cores[name]}
        await self.kube.job(name, pools=own_pools, image="busybox:1.37", count=count, resources=resources, **fields)

    async def step(self):
        """Moves every pod on by one stage."""
        for pod in await self.kube.list("pods"):
            is_deleted = "deletionTimestamp" in pod["metadata"]
            if pod["status"]["phase"] == "Running":
                await self._end(pod, 143 if is_deleted else self.chance.choice([0, 0, 0, 1]))
            elif "nodeName" not in pod["spec"] and not is_deleted:
                # The operator may have taken it back since it was listed.
                with contextlib.suppress(Refused):
                    await self.kubelet.start(pod)

    async def _end(self, pod, code):
        started = pod["status"]["containerStatuses"][0]["state"]["running"]["startedAt"]
        labels = pod["metadata"]["labels"]
        # The times lie ahead, so that a short test has long tries. But the operator may time a cancelled try itself.
        seconds = 0 if labels[names.JOB_LABEL] == self.cancelled else self.chance.randint(1200, 7200)
        finished = (datetime.fromisoformat(started) + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")
        ended = {
            "exitCode": code,
            "reason": "Error" if code else "Completed",
            "startedAt": started,
            "finishedAt": finished,
        }
        await self.kubelet.set_status(pod, {"terminated": ended}, phase="Failed" if code else "Succeeded")
        amount = self.cores[labels[names.JOB_LABEL]] * seconds / 3600
        self.by_job[labels[names.JOB_LABEL]] += amount
        self.by_pool[labels[names.POOL_LABEL]] += amount

    async def running_pods(self):
        return [pod for pod in await self.kube.list("pods") if pod["status"]["phase"] == "Running"]

    async def step_until(self, holds):
        async def probe():
            await self.step()
            return await holds()

        return await eventually(probe, patience=120)

    async def pools_show_the_bill(self):
        async def spend_of(pool):
            return (await self.kube.status(POOL, pool)).get("cost", {}).get("spend", 0)

        shown = {}

        async def probe():
            shown.update({pool: await spend_of(pool) for pool in self.by_pool})
            return shown == pytest.approx(dict(self.by_pool), rel=0.05, abs=0.05)

        await eventually(probe, lambda: f"the pools show {shown}, and their pods used {self.by_pool}")

    async def has_ended(self, *jobs):
        return all(["completionTime" in await self.kube.status(JOB, job) for job in jobs])


@pytest.mark.long
@pytest.mark.parametrize("seed", [1])
async def test_the_cost_shown_is_within_a_twentieth_of_what_the_pods_used(kube, operator, seed):
    lab = Lab(kube, await PlayedKubelet(kube).open(), random.Random(seed))
    pools = [f"pool-{number}" for number in range(1 + 2 * seed)]
    for pool in pools:
        await kube.pool("kubernetes", pool, prices=PRICES, maxNodes=1)
    for number in range(lab.chance.randint(4, 8)):
        await lab.submit(f"job-{number}", pools)

    pod, *_ = await lab.step_until(lab.running_pods)
    await kube.evict(pod["metadata"]["name"])
    await lab.step()
    await lab.step_until(lab.running_pods)
    # A kill can drop the last second from a pool's spend, and here a whole try is charged in one second.
    await lab.pools_show_the_bill()
    await operator.kill()
    await lab.step()
    await operator.start()
    pod, *_ = await lab.step_until(lab.running_pods)
    cancelled = lab.cancelled = pod["metadata"]["labels"][names.JOB_LABEL]
    await kube.edit(JOB, cancelled, cancel=True)
    await lab.step_until(lambda: lab.has_ended(cancelled))
    lab.cancelled = None
    await kube.edit(JOB, cancelled, cancel=None, rerun=1)
    await kube.until(JOB, cancelled, lambda status: status.get("rerun"))
    await lab.step_until(lambda: lab.has_ended(*lab.cores))

    shown = {job: (await kube.status(JOB, job))["usage"]["cost"] for job in lab.cores}
    assert shown == pytest.approx(dict(lab.by_job), rel=0.05)
    await lab.pools_show_the_bill()


@pytest.mark.long
@pytest.mark.parametrize("seed", [1])
async def test_the_bill_passes_the_caps_by_one_try_a_slot_at_most(kube, operator, seed):
    lab = Lab(kube, await PlayedKubelet(kube).open(), random.Random(seed))
    pools = [f"pool-{number}" for number in range(1 + 2 * seed)]
    for pool in pools:
        await kube.pool("kubernetes", pool, prices=PRICES, maxNodes=1)
    caps = {f"job-{number}": lab.chance.randint(10, 25) for number in range(lab.chance.randint(1, 4))}
    for job, cap in caps.items():
        await lab.submit(job, pools, count=100, maxCost=cap, parallelism=2, retries=9)

    async def all_are_at_their_caps():
        statuses = [await kube.status(JOB, job) for job in caps]
        return all(condition(status, "Admitted").get("reason") == "MaxCostReached" for status in statuses)

    await lab.step_until(lab.running_pods)
    await operator.kill()
    await lab.step()
    await operator.start()
    await lab.step_until(all_are_at_their_caps)
    for job, cap in caps.items():
        # Two slots, and a try takes two hours at most.
        assert cap / 2 < lab.by_job[job] <= cap + 2 * 2 * lab.cores[job]
