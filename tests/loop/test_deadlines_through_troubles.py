"""Seeded jobs on every backend meet their deadlines through outages, restarts, cancels and reruns."""

import asyncio
import os
import random
from datetime import datetime

import pytest

from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import synthetic_trace
from poolkeeper.simulation.virtual_time import run_on_virtual_time
from tests.support.random_lab import on_spot
from tests.support.rig import Rig, all_backends, failing

HOUR = 3600
# A seed has as many pools as its number and one, up to six.
SEEDS = range(1, 1 + int(os.environ.get("DEADLINE_SEEDS", "1")))
NODES = 6


def ended_at(status):
    return datetime.fromisoformat(status["completionTime"]).timestamp()


async def go_through_troubles(rig, chance, jobs):
    """Returns when each job's last run began."""
    began = dict.fromkeys(jobs, rig.clock.now())
    await asyncio.sleep(chance.uniform(300, 900))
    job = chance.choice(jobs)
    rig.edit(job, cancel=True)
    await rig.ended(job)
    rig.edit(job, cancel=None, rerun=1, rerunOptions={"rerun": 1, "all": True})
    began[job] = rig.clock.now()
    await asyncio.sleep(chance.uniform(600, HOUR))
    rig.faults.append(failing(lambda *_: True, cloud_only=rig.is_cloud))
    await asyncio.sleep(chance.uniform(60, 600))
    rig.faults.clear()
    await asyncio.sleep(chance.uniform(600, HOUR))
    await rig.kill()
    await asyncio.sleep(chance.uniform(0, 600))
    rig.start()
    return began


async def seconds_taken(backend, seed, sigma, allowed=None):
    """By job. Without the seconds `allowed` for each job, the pools are dedicated and no job has a deadline."""
    chance = random.Random(seed)
    pools = [f"pool-{number}" for number in range(seed % 6 + 1)]
    nodes = NODES // len(pools)
    # For pods, the trace counts pods and not nodes.
    spot = synthetic_trace(NODES * (2 if backend == "kubernetes" else 1), seed)
    async with Rig(backend, trace=spot.starting_at(chance.uniform(0, 48 * HOUR)), seed=seed) as rig:
        fallback = on_spot(backend, {"fallback": "ForDeadlines", "maxDedicatedNodes": nodes})
        for name in pools:
            rig.pool(name, maxNodes=nodes, **(fallback if allowed else {"capacity": "Dedicated"}))
        count = chance.randint(1, 8)
        means = {}
        for number in range(count):
            name, cpu, mean = f"job-{number}", chance.choice([1, 2, 4]), chance.uniform(600, 1800)
            tasks = max(4, round(4 * HOUR * nodes * len(pools) / count * (4 // cpu) / mean))
            fields = {"expectedTaskDuration": f"{round(mean)}s"} if chance.random() < 0.5 else {}
            fields |= {"finishWithin": f"{round(allowed[name])}s"} if allowed else {}
            means[rig.job(name, pools=pools, count=tasks, resources={"cpu": cpu}, **fields)] = mean
        by_uid = {job.uid: (job.name, mean) for job, mean in means.items()}

        def fate(run):
            name, mean = by_uid[run.job_uid]
            return TryOutcome(mean * random.Random(f"{seed} {name} {run.index}").lognormvariate(-(sigma**2) / 2, sigma))

        rig.tasks.fate = fate
        began = await go_through_troubles(rig, chance, list(means))
        return {job.name: ended_at(await rig.succeeded(job, 24 * HOUR)) - began[job] for job in means}


@pytest.mark.long
@pytest.mark.timeout(0 if "DEADLINE_SEEDS" in os.environ else 600)
@pytest.mark.parametrize(("sigma", "least_share"), [(0.25, 0.98), (1, 0.95)], ids=["usual", "sigma 1"])
@all_backends
def test_deadlines_that_dedicated_nodes_meet_with_a_third_to_spare_are_met(backend, sigma, least_share, caplog):
    late, jobs = [], 0
    for seed in SEEDS:
        # Each run has a clock of its own, or its stretch of the spot trace would depend on the runs before it.
        on_dedicated = run_on_virtual_time(seconds_taken(backend, seed, sigma))
        allowed = {name: 1.5 * seconds for name, seconds in on_dedicated.items()}
        taken = run_on_virtual_time(seconds_taken(backend, seed, sigma, allowed))
        late += [(seed, name, round(taken[name] / allowed[name], 2)) for name in taken if taken[name] > allowed[name]]
        jobs += len(taken)
    print(f"\n{backend}, sigma {sigma}: {jobs - len(late)} of {jobs} deadlines were met; late: {late}")
    assert not [record.getMessage() for record in caplog.records if record.exc_info], caplog.text
    assert jobs - len(late) >= least_share * jobs
