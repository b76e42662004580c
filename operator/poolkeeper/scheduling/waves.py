"""Cuts jobs into waves, for a cloud whose jobs can't be changed and bring their own VMs, as Google's do."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from pyroaring import BitMap

from poolkeeper.scheduling.indexes import first
from poolkeeper.scheduling.job import Job
from poolkeeper.scheduling.ledger import Wave
from poolkeeper.scheduling.packing import Packing

MAX_PARALLEL_TASKS = 5000
MAX_VMS = 2000
MAX_TASKS_A_VM = 20
# An ordered job of unknown duration still has to end now and then, for edits to take hold.
_UNTIMED_ORDERED_TASKS = 200


@dataclass(frozen=True)
class Grant:
    """What a wave may have."""

    nodes: int
    dedicated: bool
    # Tasks for each lane, or None while their duration is unknown.
    rounds: int | None
    max_tasks: int


def lanes_in_use(job: Job) -> int:
    return sum(min(wave.parallelism, len(wave.unreported)) for wave in job.ledger.waves)


def lanes_wanted(job: Job) -> int:
    if job.spec.in_order and job.ledger.waves:
        return 0
    return max(0, min(job.limit - lanes_in_use(job), len(job.waiting)))


def keeps_order_unwatched(job: Job, dedicated: bool) -> bool:
    """Whether several tasks can go as one IN_ORDER job.

    Google doesn't say if such a job goes on past a failed task. So it serves only when no task will be tried
    again, which rules out spot, and when no number of failures stops the job.
    """
    spec = job.spec
    never_stops = spec.max_failed_tasks is None or spec.max_failed_tasks >= job.ledger.total
    return dedicated and spec.retries == 0 and never_stops


def next_wave(job: Job, packing: Packing, grant: Grant, fitting: Callable[[BitMap], int], now: float) -> Wave:
    """`fitting` says how many of some tasks one job definition can hold."""
    attempt = job.attempt(job.waiting.min())
    candidates = job.ledger.failures.having(attempt - 1, job.waiting)
    per_node = packing.per_node(job.request(attempt, packing.node))
    lanes = min(lanes_wanted(job), len(candidates), min(grant.nodes, MAX_VMS) * per_node, MAX_PARALLEL_TASKS)
    rounds = grant.rounds or 1
    if job.spec.in_order:
        rounds = (grant.rounds or _UNTIMED_ORDERED_TASKS) if keeps_order_unwatched(job, grant.dedicated) else 1
    indexes = first(candidates, min(lanes * rounds, grant.max_tasks))
    indexes = first(indexes, fitting(indexes))
    # The same number of rounds may need fewer VMs.
    nodes = math.ceil(len(indexes) / math.ceil(len(indexes) / lanes) / per_node)
    lanes = min(lanes, nodes * per_node, len(indexes))
    return Wave(job.ledger.next_wave, indexes, indexes.copy(), attempt, lanes, nodes, grant.dedicated, now)


def open_wave(job: Job, wave: Wave) -> None:
    job.ledger.waves.append(wave)
    job.ledger.next_wave = wave.number + 1
    job.take(wave.indexes)


def close_wave(job: Job, wave: Wave) -> None:
    """What it didn't report goes again for free."""
    job.ledger.waves.remove(wave)
    job.give_back(wave.unreported)
    job.touch()
