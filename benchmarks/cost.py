"""Deadlines met and cost, in simulation. See docs/benchmarks.md."""

import argparse
import math
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.cost_cases import cases
from benchmarks.report import print_table
from poolkeeper.api.job import JobSpec
from poolkeeper.api.pool import PoolSpec
from poolkeeper.simulation.parallel import prepare_worker
from poolkeeper.simulation.run import lowest_cost, simulate
from poolkeeper.simulation.scenario import Assumptions, Scenario, Site, Workload
from poolkeeper.simulation.trace import Trace
from tests.support.cluster import pool_spec

PRICES = (0.3, 1.0)
POLICIES = {
    "Shed": {"preempted": "Shed"},
    "Replace": {},
    "WhenShort": {"fallback": "WhenShort"},
    "ForDeadlines": {"fallback": "ForDeadlines"},
}


class Result(NamedTuple):
    """Over the deadline, and over the cost of all-dedicated."""

    time: float
    cost: float


def all_nodes(case, traces):
    """A single job has as many nodes in several pools as in one."""
    return case.nodes * (len(traces) if case.jobs > 1 else 1)


def scenario(case, traces, times, pool, deadline=None, formula=None):
    """Several jobs arrive together. The last is due at `deadline`, and the others at even steps before."""
    spec = PoolSpec.model_validate(pool_spec(case.backend, node={"cpu": 1}, maxNodes=case.nodes, **pool))
    sites = {f"zone-{number}": Site(spec, trace) for number, trace in enumerate(traces)}
    in_all = {"parallelism": all_nodes(case, traces)} if len(sites) > 1 else {}
    jobs = []
    for number in range(case.jobs):
        own_times = times[number :: case.jobs]
        due = {"finishWithin": f"{round(deadline * due_share(case, number))}s"} if deadline else {}
        fields = {"pools": list(sites), "count": len(own_times), "command": ["true"]} | in_all | case.job | due
        jobs.append(Workload(f"job-{number}", JobSpec.model_validate(fields), own_times))
    return Scenario(sites, jobs, case.assumptions, formula)


def due_share(case, number):
    """From half of the time for the first of several jobs to all of it for the last."""
    return 1 - (case.jobs - 1 - number) / (2 * max(1, case.jobs - 1))


def pool_fields(case, policy):
    spot = POLICIES[policy]
    return {"spot": spot | {"maxDedicatedNodes": case.nodes} if "fallback" in spot else spot}


def latest_end(case, report, deadline):
    ends = enumerate(report.finishes.values())
    return max((end or math.inf) / (deadline * due_share(case, number)) for number, end in ends)


def deadline_and_price(window):
    """From all-dedicated. That is one Azure pool, also beside Google, whose waves would make it dearer."""
    case, traces, times, factor = window
    one_pool = case._replace(backend="azure", nodes=all_nodes(case, traces), job={})
    dedicated = simulate(scenario(one_pool, [Trace(300, (0,))], times, {"capacity": "Dedicated"}))
    return round(dedicated.finish * factor), dedicated.cost(*PRICES)


def windows_of(case, factor):
    """In a form that can be sent to a worker."""
    return [
        (case._replace(times=None, windows=None), traces, case.times(n), factor)
        for n, traces in enumerate(case.windows)
    ]


def measure(window):
    """By policy."""
    case, traces, times, _ = window
    nodes = all_nodes(case, traces)
    deadline, price = deadline_and_price(window)
    scenarios = {}
    for name, formula in case.formulas.items():
        # With a minute's lag the subtracting formula never has the samples that it demands.
        lagging = Assumptions(sample_lag=30, restore_delay=case.assumptions.restore_delay)
        scenarios[name] = scenario(case._replace(assumptions=lagging), traces, times, {}, formula=formula)
    for name in (*case.baselines, "ForDeadlines"):
        due = deadline if name == "ForDeadlines" else None
        scenarios[name] = scenario(case, traces, times, pool_fields(case, name), due)
    reports = {name: simulate(each) for name, each in scenarios.items()}
    results = {
        name: Result(latest_end(case, each, deadline), each.cost(*PRICES) / price) for name, each in reports.items()
    }
    return results | {"Bound": Result(1, lowest_cost(scenarios["ForDeadlines"], deadline, nodes, *PRICES) / price)}


def cells(runs):
    costs = [run.cost for run in runs]
    met = sum(run.time <= 1 for run in runs)
    return [
        f"{met} of {len(runs)}",
        f"{sum(costs) / len(costs):.3f}",
        f"{max(costs):.2f}",
        f"{max(runs).time:.2f}".replace("inf", "never"),
    ]


def rows(case, results):
    for name in ("ForDeadlines", *case.baselines, *case.formulas):
        bound = f"{sum(each['Bound'].cost for each in results) / len(results):.2f}"
        first = name == "ForDeadlines"
        yield [case.title if first else "", name, *cells([each[name] for each in results]), bound if first else ""]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with spot-traces/, gcp-zones/, formulas/ and workloads/")
    parser.add_argument(
        "--half", choices=["first", "second"], default="second", help="of each trace; tune on the first"
    )
    parser.add_argument(
        "--windows", type=int, default=12, help="of each set of zones; of one trace, a third or a quarter as many"
    )
    parser.add_argument("--factor", type=float, default=1.5, help="the deadline, over the all-dedicated time")
    parser.add_argument("--only", default="", help="a regular expression for the cases to run")
    parser.add_argument("--no-baselines", action="store_true")
    options, table, worse = parser.parse_args(), [], []
    with ProcessPoolExecutor(initializer=prepare_worker) as workers:
        for case in cases(options.data, options.half == "second", options.windows):
            if re.search(options.only, case.title):
                case = case._replace(baselines=(), formulas={}) if options.no_baselines else case
                results = list(workers.map(measure, windows_of(case, options.factor)))
                print(*next(rows(case, results)), file=sys.stderr)
                table += rows(case, results)
                if "WhenShort" in case.baselines:
                    pairs = [(each["ForDeadlines"], each["WhenShort"]) for each in results]
                    both = [ours for ours, theirs in pairs if ours.time > theirs.time and ours.cost > theirs.cost]
                    worse.append([case.title, len(both), sum(ours.time > 1 for ours in both)])
    print_table(["Case", "Policy", "On time", "Mean cost", "Worst cost", "Worst time / deadline", "Bound"], table)
    if worse:
        print()
        print_table(
            ["Case", "Runs that end later and cost more than with WhenShort", "Of those, past the deadline"], worse
        )


if __name__ == "__main__":
    main()
