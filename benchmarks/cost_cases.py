"""The jobs and traces of `make bench-cost`."""

import json
import math
import random
import re
from collections.abc import Callable
from typing import NamedTuple

from poolkeeper.simulation.scenario import Assumptions, task_times
from poolkeeper.simulation.trace import parse_trace, synthetic_trace

NODES, TASKS, TASK_SECONDS, SPREAD = 16, 480, 26 * 60, 0.25
LONG_TASKS, LONG_SECONDS = 96, 4 * 3600
SIGMA_1 = math.sqrt(math.e - 1)
# Azure gives a preempted node up after two days.
NEVER_RESTORED = Assumptions(restore_delay=48 * 3600)


class Case(NamedTuple):
    title: str
    # For each run, a trace a pool.
    windows: list
    # From the number of a run to its tasks' times.
    times: Callable
    backend: str = "azure"
    job: dict = {}  # noqa: RUF012
    baselines: tuple = ("WhenShort",)
    formulas: dict = {}  # noqa: RUF012
    assumptions: Assumptions = Assumptions()
    # The tasks are divided among so many jobs, and each pool has so many nodes.
    jobs: int = 1
    nodes: int = NODES


def usual(n):
    return task_times(TASKS, TASK_SECONDS, SPREAD, n)


def skewed(n):
    return task_times(TASKS, TASK_SECONDS, SIGMA_1, n)


def long(n):
    return task_times(LONG_TASKS, LONG_SECONDS, SPREAD, n)


def recorded(path):
    """Drawn from a real run's times, which are scaled to the usual mean."""
    tasks = json.loads(path.read_text())["workflow"]["execution"]["tasks"]
    times = [task["runtimeInSeconds"] for task in tasks]
    scaled = [max(1.0, seconds * TASK_SECONDS * len(times) / sum(times)) for seconds in times]
    return lambda n: random.Random(n).choices(scaled, k=TASKS)


def read_formulas(data):
    """Nextflow's default and the subtracting workaround, each with this pool's cap."""
    texts = {"Nextflow's default formula": "03.txt", "Subtracting formula": "01.txt"}
    cap = re.compile(r"min\(\$targetVMs, (?:3|80)\)")
    return {
        name: cap.sub(f"min($targetVMs, {NODES})", (data / "formulas" / file).read_text())
        for name, file in texts.items()
    }


def together(traces, second_half, count):
    """Evenly spaced windows in one half of the period that the traces share. A run starts over within that half."""
    half = min(trace.seconds for trace in traces) / 2
    halves = [trace.part(half * second_half, half * (1 + second_half)) for trace in traces]
    return [[trace.starting_at(half * n / count) for trace in halves] for n in range(count)]


def cases(data, second_half, count):
    def apart(traces, fewer=3):
        return [window for trace in traces for window in together([trace], second_half, math.ceil(count / fewer))]

    def read(pattern, nodes=NODES):
        return [parse_trace(file.read_text()).scaled_to(nodes) for file in sorted(data.glob(pattern))]

    gradual = apart([synthetic_trace(NODES, seed, gradual=True) for seed in (1, 2, 3)])
    formulas = read_formulas(data) if data else {}
    on_spot = {"baselines": ("Replace", "Shed"), "formulas": formulas}
    if data:
        aws, gcp, each_aws = read("spot-traces/*16-node*.json"), read("gcp-zones/*.json"), read("spot-traces/*.json")
        zones, alone = together(aws, second_half, count), apart(each_aws)
        yield Case("Three AWS zones", zones, usual, baselines=())
        yield Case("Six GCP zones, Google model", together(gcp, second_half, count), usual, "google", baselines=())
        yield Case("Three AWS zones, 4 h tasks, checkpoints", zones, long, job={"checkpointEvery": "15m"}, baselines=())
        yield Case("Three AWS zones, 4 h tasks", zones, long, baselines=())
        small_zones = together(read("spot-traces/*16-node*.json", 6), second_half, count)
        shared = {"baselines": (), "jobs": 4, "nodes": 6}
        yield Case("Four jobs, three AWS zones of six nodes", small_zones, usual, **shared)
        yield Case("Four jobs, three AWS zones of six nodes, Google model", small_zones, usual, "google", **shared)
        yield Case("One pool", alone, usual, baselines=("WhenShort", "Replace"), formulas=formulas)
        yield Case("One pool, Google model", alone, usual, "google")
        each = apart([*each_aws, *gcp], fewer=4)
        yield Case("One pool, sigma 1", each, skewed)
        yield Case("One pool, rnaseq's times", each, recorded(data / "workloads/rnaseq-dirt02-001.json"))
        yield Case("One pool, sigma 1, short first", each, lambda n: sorted(skewed(n)))
        yield Case("One pool, sigma 1, long first", each, lambda n: sorted(skewed(n), reverse=True))
        yield Case("One pool, 4 h tasks", each, long)
    yield Case("Synthetic traces, preempted nodes stay dead", gradual, usual, assumptions=NEVER_RESTORED, **on_spot)
