"""How long `poolkeeper usage` takes, start-up included, for a year of 100,000 jobs of 200 owners."""

import argparse
import asyncio
import json
import math
import random
import statistics
import time
from collections import defaultdict
from datetime import date, timedelta

from benchmarks.harness import cluster
from benchmarks.report import print_row, print_table
from poolkeeper.api import names, usage
from poolkeeper.kube.cluster import collection_path

_DAYS = 365
# Each job has a row of its own, which is the worst case.
_ROWS_A_DAY = math.ceil(100_000 / _DAYS)
_OWNERS = [f"user-{number:03}@example.org" for number in range(200)]
_POOLS = ["azure-spot", "google-spot", "on-site"]
_CASES = ("", "--json", "--csv", "--since 2027-12", "-A", "--by owner,pool,month", "-A --by owner,pool,month --json")


def year_of_rows():
    chance = random.Random(1)
    pairs = [(owner, pool) for owner in _OWNERS for pool in _POOLS]
    for number in range(_DAYS):
        rows = []
        for owner, pool in chance.sample(pairs, _ROWS_A_DAY):
            core_hours = chance.lognormvariate(2, 2)
            amounts = (core_hours, core_hours * chance.uniform(0.01, 0.02), core_hours * chance.uniform(0.02, 0.04))
            rows.append(usage.UsageRow(owner, pool, *amounts))
        yield str(date(2027, 1, 1) + timedelta(number)), rows


async def store(kube, days):
    """The last day is in `current`, and the others are in their months."""
    objects = defaultdict(dict)
    last_day = max(days)
    for day, rows in days.items():
        objects[usage.CURRENT if day == last_day else day[:7]][day] = usage.pack(rows)
    for name, packed in objects.items():
        body = {"apiVersion": names.API_VERSION, "kind": names.USAGE_KIND, "metadata": {"name": name}}
        path = collection_path(names.USAGE_KIND, kube.name)
        await kube.sandbox.control_plane.create(path, body | {"spec": {"days": packed}})
    print(f"{_DAYS * _ROWS_A_DAY} rows in {len(objects)} objects, {len(json.dumps(objects)) / 2**20:.1f} MiB\n")


async def measure(kube, arguments, runs):
    seconds = []
    for _ in range(runs):
        started = time.monotonic()
        code, output = await kube.poolkeeper(*arguments)
        seconds.append(time.monotonic() - started)
        assert code == 0, output
    print_row([f"`poolkeeper {' '.join(arguments)}`", f"{statistics.median(seconds):.2f} s", f"{max(seconds):.2f} s"])


async def main(runs):
    days = dict(year_of_rows())
    async with cluster() as kube:
        await store(kube, days)
        _, output = await kube.poolkeeper("usage", "--json")
        cost = sum(row.cost for rows in days.values() for row in rows)
        assert math.isclose(sum(row["cost"] for row in json.loads(output)), cost)
        print_table(["Command", f"Median of {runs}", "Slowest"], [])
        # With no jobs to list, this shows how much of the time is start-up.
        await measure(kube, ["list"], runs)
        for flags in _CASES:
            await measure(kube, ["usage", *flags.split()], runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    asyncio.run(main(parser.parse_args().runs))
