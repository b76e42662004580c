"""How much longer a plan takes with owners and quotas, in the real controller. See docs/benchmarks.md."""

import asyncio
import logging
import random
import statistics
import time

from benchmarks.planning import PLANS, POOLS, PRICES
from benchmarks.report import print_table
from poolkeeper.simulation.virtual_time import run_on_virtual_time
from tests.support.rig import NAMESPACE, Rig

JOBS, OWNERS, QUOTAS = 3000, 200, 50


def submit(rig, is_shared, budget):
    """The jobs of `benchmarks.planning`. Each quota limits the cores and the spend of four owners."""
    chance = random.Random(0)
    spot = {"fallback": "ForDeadlines", "maxDedicatedNodes": 10}
    pools = [rig.pool(f"pool-{number}", maxNodes=20, spot=spot, prices=PRICES).name for number in range(POOLS)]
    for team in range(QUOTAS if is_shared else 0):
        selector = {"matchLabels": {"team": str(team)}}
        rig.quota(f"team-{team}", selector=selector, maxCores=64, maxPriority=0, budget={"amount": budget})
    for number in range(JOBS):
        fields = {"pools": chance.sample(pools, chance.randint(1, 3)), "count": chance.randint(10, 200)}
        fields |= {"maxCost": 50} if number % 10 == 0 else {}
        fields |= {"finishWithin": f"{7200 + 60 * number}s"} if number < JOBS / 2 else {}
        owner = f"user-{number % OWNERS}" if is_shared else None
        rig.job(
            f"job-{number}", owner=owner, labels={"team": str(number % QUOTAS)}, expectedTaskDuration="20m", **fields
        )


async def milliseconds(is_shared, budget=None):
    """Returns the median times of dividing the quotas, and of taking a snapshot and planning it."""
    async with Rig("azure", latency=0) as rig:
        submit(rig, is_shared, budget)
        await asyncio.sleep(3)
        shared = rig.manager._shared
        entry = next(iter(shared.plans._pools.values()))
        dividing, planning = [], []
        for _ in range(PLANS):
            began = time.process_time()
            if is_shared:
                shared.sharing.of(NAMESPACE)._divide_when_due()
            divided = time.process_time()
            shared.plans._plan(entry)
            dividing.append(1000 * (divided - began))
            planning.append(1000 * (time.process_time() - divided))
        return statistics.median(dividing), statistics.median(planning)


if __name__ == "__main__":
    # The rig ends by cutting the operator off, which logs a warning for each unsaved job.
    logging.disable(logging.WARNING)
    cases = {"One owner, no quota": (False,), "Ample budgets": (True, 10**6), "Scarce budgets": (True, 200)}
    times = {name: run_on_virtual_time(milliseconds(*arguments)) for name, arguments in cases.items()}
    alone = sum(next(iter(times.values())))
    rows = [[name, *(f"{part:.0f} ms" for part in parts), f"{sum(parts) / alone:.2f}"] for name, parts in times.items()]
    print_table(["Case", "Dividing quotas", "Planning", "Ratio"], rows)
