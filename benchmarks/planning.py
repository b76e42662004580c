"""How long one plan takes, for a long queue on many pools. See docs/benchmarks.md."""

import random
import statistics
import time
from dataclasses import replace

from benchmarks.report import print_table
from poolkeeper.cli.run import tune_garbage_collector
from poolkeeper.planning.deadlines import Deadline
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.planner import plan
from poolkeeper.planning.snapshot import JobInPool, JobMemory, PoolCapacity, QueuedJob, QueueSnapshot
from tests.support.builders import make_job, make_pool, observed

POOLS, PLANS = 30, 21
PRICES = {"spot": 0.3, "dedicated": 1}


def queue_of(count):
    """Each job has one to three pools. Half have a deadline, and a tenth a cap."""
    chance = random.Random(0)
    spot = {"fallback": "ForDeadlines", "maxDedicatedNodes": 10}
    pools = [replace(make_pool("azure", maxNodes=20, spot=spot, prices=PRICES), name=f"pool-{n}") for n in range(POOLS)]
    jobs = []
    for number in range(count):
        own_pools = {pool.name: JobInPool(pool, 0, {}) for pool in chance.sample(pools, chance.randint(1, 3))}
        cap = {"maxCost": 50} if number % 10 == 0 else {}
        snapshot = make_job(chance.randint(10, 200), expectedTaskDuration="20m", **cap).whole_snapshot()
        deadline = Deadline(0, 7200 + 60 * number) if number < count / 2 else None
        jobs.append(QueuedJob(snapshot, own_pools, JobMemory(), deadline, cap=snapshot.spec.max_cost))
    return QueueSnapshot(jobs, {pool.name: PoolCapacity(pool, observed(pool, spot=10)) for pool in pools}, Pace())


def milliseconds(queue):
    for number in range(PLANS):
        began = time.process_time()
        plan(queue, number * queue.pace.poll)
        yield 1000 * (time.process_time() - began)


if __name__ == "__main__":
    tune_garbage_collector()
    times = {count: list(milliseconds(queue_of(count))) for count in (3000, 30_000)}
    rows = [[f"{count:,}", f"{statistics.median(each):.0f} ms", f"{max(each):.0f} ms"] for count, each in times.items()]
    print_table([f"Jobs on {POOLS} pools", f"Median of {PLANS} plans", "Slowest"], rows)
