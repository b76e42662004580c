"""What `poolkeeper simulate` gains and changes by choosing its polls. See docs/benchmarks.md."""

import statistics
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.report import print_table
from poolkeeper.simulation.parallel import prepare_worker
from poolkeeper.simulation.run import simulate
from tests.simulation.test_random_deadlines import USUAL, scenario_with_deadlines

SEEDS = range(18)
FIGURES = ("CPU time", "Finish", "Cost", "Deadlines met")


def figures(scenario):
    began = time.process_time()
    report = simulate(scenario)
    return time.process_time() - began, report.finish, report.cost(0.3, 1), report.deadlines_met


def ratios(seed):
    scenario = scenario_with_deadlines(seed, USUAL)
    every_poll = figures(scenario)
    skipping = figures(scenario.with_fitting_polls())
    return [new / old for old, new in zip(every_poll, skipping, strict=True)]


if __name__ == "__main__":
    with ProcessPoolExecutor(initializer=prepare_worker) as workers:
        by_figure = zip(FIGURES, zip(*workers.map(ratios, SEEDS), strict=True), strict=True)
    rows = [[name, *(f"{each(values):.2f}" for each in (statistics.mean, min, max))] for name, values in by_figure]
    print_table(["The command's polls, over one in 30 s", "Mean", "Least", "Most"], rows)
