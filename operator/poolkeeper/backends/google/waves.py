"""Cuts jobs into waves, since a Batch job can't be changed and brings its own VMs."""

import math
from dataclasses import dataclass

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.backends.google import launcher
from poolkeeper.backends.google.job_waves import JobWaves
from poolkeeper.backends.google.provider_state import Terms, VmClass, Wave
from poolkeeper.jobs.indexes import first
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning.packing import Packing

MAX_PARALLEL_TASKS = 5000
MAX_VMS = 2000
MAX_TASKS_A_VM = 20
# An ordered job of unknown duration still has to end now and then, for edits to take hold.
_UNTIMED_ORDERED_TASKS = 200
# A second round saves a short, healthy job a boot.
_ROUNDS_WHILE_UNPROVEN = 2
# A VM that stops reporting may have been starved by any of its tasks. After this many times, a task gets a VM to
# itself, and the next time is its own failure.
FREE_SILENCES = 2


@dataclass(frozen=True)
class WaveLimits:
    """What a wave may have."""

    nodes: int
    vm_class: VmClass
    # Tasks for each slot, or None while their duration is unknown.
    rounds: int | None
    max_tasks: int


def _suspects(job: JobWaves) -> BitMap:
    # An ordered task is alone anyway.
    tally = {} if job.snapshot.spec.in_order else job.silences.by_count
    return BitMap().union(*(indexes for count, indexes in tally.items() if count >= FREE_SILENCES))


def _keeps_order_unwatched(snapshot: JobSnapshot, vm_class: VmClass) -> bool:
    """Whether several tasks can go as one IN_ORDER job.

    Google doesn't say if such a job goes on past a failed task. So it serves only when no task will be tried
    again, which rules out spot, and when no number of failures stops the job.
    """
    spec = snapshot.spec
    never_stops = spec.max_failed_tasks is None or spec.max_failed_tasks >= snapshot.task.count
    return vm_class is VmClass.DEDICATED and spec.retries == 0 and never_stops


def _rounds(snapshot: JobSnapshot, limits: WaveLimits) -> int:
    if snapshot.spec.in_order:
        return (limits.rounds or _UNTIMED_ORDERED_TASKS) if _keeps_order_unwatched(snapshot, limits.vm_class) else 1
    return limits.rounds or 1


def _most_while_unproven(job: JobWaves, slots: int) -> float:
    """A wave runs to its end before any retry, so a job that may be broken gets short ones.

    As many tasks as must fail before the job can stop are not worth holding back.
    """
    snapshot, tolerated = job.snapshot, job.snapshot.spec.max_failed_tasks
    if not snapshot.may_hit_failure_limit or tolerated is None:
        return math.inf
    failed_or_under_way = snapshot.task.count - snapshot.succeeded - len(job.ready)
    return max(slots * _ROUNDS_WHILE_UNPROVEN, tolerated + 1 - failed_or_under_way)


def _filled_up(due: AbstractBitMap, ready: AbstractBitMap, tasks_a_vm: int) -> AbstractBitMap:
    """The few tasks of a sample would leave a VM partly empty."""
    lacking = -len(due) % tasks_a_vm
    return due | first(ready - due, lacking) if lacking and len(due) < len(ready) else due


def next_wave(job: JobWaves, packing: Packing, limits: WaveLimits, now: float) -> Wave:
    snapshot = job.snapshot
    due = _filled_up(snapshot.next_due(job.ready), job.ready, packing.per_node(snapshot.task.base_request))
    attempt = snapshot.attempt(due.min())
    candidates = snapshot.tries.failures.having(attempt - 1, due)
    memory_failures = snapshot.tries.memory_failures.get(due.min())
    candidates = snapshot.tries.memory_failures.having(memory_failures, candidates)
    suspects = _suspects(job)
    alone = candidates.min() in suspects
    candidates = candidates & suspects if alone else candidates - suspects
    terms = Terms.of(snapshot.task, memory_failures, packing.node)
    per_node = 1 if alone else packing.per_node(terms.request)
    slots = min(job.slots_wanted, len(candidates), min(limits.nodes, MAX_VMS) * per_node, MAX_PARALLEL_TASKS)
    most = min(slots * _rounds(snapshot, limits), limits.max_tasks, _most_while_unproven(job, slots), job.affordable)
    indexes = first(candidates, int(most))
    indexes = first(indexes, launcher.fitting(snapshot.task, indexes))
    # The same number of rounds may need fewer VMs.
    nodes = math.ceil(len(indexes) / math.ceil(len(indexes) / slots) / per_node)
    return Wave(
        number=job.next_number,
        indexes=indexes,
        unreported=indexes.copy(),
        attempt=attempt,
        parallelism=min(slots, nodes * per_node, len(indexes)),
        nodes=nodes,
        dedicated=limits.vm_class is VmClass.DEDICATED,
        created=now,
        alone=alone,
        after_failed_starts=job.failed_starts,
        terms=terms,
    )
