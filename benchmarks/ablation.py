"""Switches each of the planner's mechanisms off in turn, on the cases of `make bench-cost`. See docs/benchmarks.md."""

import argparse
import math
import re
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from benchmarks.cost import PRICES, Result, deadline_and_price, latest_end, pool_fields, scenario, windows_of
from benchmarks.cost_cases import cases
from poolkeeper.planning import tuning
from poolkeeper.simulation.parallel import prepare_worker
from poolkeeper.simulation.run import simulate

# The value at which each constant has no effect.
OFF = {
    "START_BUYING_AT": 1,
    "STOP_BUYING_AT": 0,
    "BRIEF_SHORTAGE": 0,
    "SAMPLE_AFTER": 0,
    "SAMPLE_NODES": 0,
    "SAMPLE_TASKS": 3,
    "SAMPLE_PRECISION": math.inf,
    "CAUTIOUS_VARIATION": 0,
    "TREND_EVIDENCE": math.inf,
    "COVER_STANDARD_ERRORS": 1e-9,
    "COVER_RISK": 0.25,
    "LEAVE_SPOT_TAIL_MARGIN": math.inf,
    "LEAVE_SPOT_DISCOUNT": 0,
    "OVERDUE_FACTOR": 1,
    "PREEMPTION_LOSS_SHARE": 0,
    "MOST_AT_STAKE": 1e9,
    "SPOT_GROWTH": 1,
    "WORTH_A_MOVE": 1,
    "RETRY_BOOTS": 1e9,
    "WASTE_STEP": 1e9,
}
_CASES = "Four jobs|zones, 4 h tasks$|^One pool(?!.*long first)"


def run(window, deadline, price, changes):
    case, traces, times, _ = window
    with mock.patch.dict(vars(tuning), changes):
        report = simulate(scenario(case, traces, times, pool_fields(case, "ForDeadlines"), deadline))
    return Result(latest_end(case, report, deadline), report.cost(*PRICES) / price)


def summary(titles, results, baseline):
    """`titles` has the case of each run."""
    changes = {title: [] for title in titles}
    for title, result, before in zip(titles, results, baseline, strict=True):
        changes[title].append(result.cost - before.cost)
    means = {title: statistics.mean(each) for title, each in changes.items()}
    most_changed = max(means, key=lambda title: abs(means[title]))
    return (
        f"{sum(result.time > 1 for result in results)} of {len(results)} late, "
        f"latest end {max(results).time:.2f}, "
        f"cost {statistics.mean(means.values()):+.3f}, "
        f"most in {most_changed!r}: {means[most_changed]:+.3f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="as for make bench-cost")
    parser.add_argument("--windows", type=int, default=3, help="of the first half of the traces")
    parser.add_argument("--only", default=_CASES, help="a regular expression for the cases to run")
    parser.add_argument("constants", nargs="*", default=list(OFF), help="join names with + to switch them off together")
    options = parser.parse_args()
    chosen = [case for case in cases(options.data, False, options.windows) if re.search(options.only, case.title)]
    windows = [window for case in chosen for window in windows_of(case, factor=1.5)]
    titles = [case.title for case, *_ in windows]
    with ProcessPoolExecutor(initializer=prepare_worker) as workers:
        deadlines, prices = zip(*workers.map(deadline_and_price, windows), strict=True)

        def run_all(changes):
            return list(workers.map(run, windows, deadlines, prices, [changes] * len(windows)))

        baseline = run_all({})
        print("As it is:", summary(titles, baseline, baseline), flush=True)
        for names in options.constants:
            results = run_all({name: OFF[name] for name in names.split("+")})
            print(f"{names}:", summary(titles, results, baseline), flush=True)


if __name__ == "__main__":
    main()
