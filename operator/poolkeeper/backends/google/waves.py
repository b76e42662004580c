"""Cuts jobs into waves, since a Batch job can't be changed and brings its own VMs."""

import math
from dataclasses import dataclass

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.backends.google import launcher
from poolkeeper.backends.google.job_waves import JobWaves
from poolkeeper.backends.google.provider_state import VmClass, Wave, WaveSettings
from poolkeeper.jobs.indexes import first
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning.packing import Packing

MAX_PARALLEL_TASKS = 5000
MAX_VMS = 2000
MAX_TASKS_A_VM = 20
# The most tasks in a wave of an ordered job of unknown duration. Edits take effect only when a wave ends.
_UNTIMED_ORDERED_TASKS = 200
# A second round saves a short, healthy job a boot.
_ROUNDS_WHILE_UNPROVEN = 2
# A VM that stops reporting (a VM timeout) may have been starved by any of its tasks. After this many VM timeouts, a
# task gets a VM to itself, and the next VM timeout counts as the task's own failure.
FREE_VM_TIMEOUTS = 2


@dataclass(frozen=True)
class WaveLimits:
    """The upper bounds that the budget sets on a job's next wave."""

    nodes: int
    vm_class: VmClass
    # Tasks for each slot, or None while their duration is unknown.
    rounds: int | None
    max_tasks: int


def _tasks_to_isolate(job: JobWaves) -> BitMap:
    """The tasks that have had so many VM timeouts that each must get a VM to itself."""
    if job.snapshot.spec.in_order:
        # An ordered task is alone anyway.
        return BitMap()
    by_count = job.vm_timeouts.by_count
    return BitMap().union(*(indexes for count, indexes in by_count.items() if count >= FREE_VM_TIMEOUTS))


def _can_use_in_order_policy(snapshot: JobSnapshot, vm_class: VmClass) -> bool:
    """Whether several tasks can go as one IN_ORDER job.

    Google doesn't say if such a job goes on past a failed task. So IN_ORDER is used only when no task will be tried
    again, which rules out spot, and when no number of failures stops the job.
    """
    spec = snapshot.spec
    never_stops = spec.max_failed_tasks is None or spec.max_failed_tasks >= snapshot.task.count
    return vm_class is VmClass.DEDICATED and spec.retries == 0 and never_stops


def _rounds(snapshot: JobSnapshot, limits: WaveLimits) -> int:
    if not snapshot.spec.in_order:
        return limits.rounds or 1
    if _can_use_in_order_policy(snapshot, limits.vm_class):
        return limits.rounds or _UNTIMED_ORDERED_TASKS
    return 1


def _max_tasks_while_unproven(job: JobWaves, slots: int) -> float:
    """Keep waves short while the job may still hit maxFailedTasks, since a wave runs to its end before any retry.

    The wave may still have as many tasks as must fail before the job can stop: holding those back gains nothing.
    """
    snapshot = job.snapshot
    tolerated = job.snapshot.spec.max_failed_tasks
    if not snapshot.may_hit_failure_limit or tolerated is None:
        return math.inf
    failed_or_under_way = snapshot.task.count - snapshot.succeeded - len(job.ready)
    return max(slots * _ROUNDS_WHILE_UNPROVEN, tolerated + 1 - failed_or_under_way)


def _fill_last_vm(due: AbstractBitMap, ready: AbstractBitMap, tasks_per_vm: int) -> AbstractBitMap:
    """Add ready tasks to `due`, since the few tasks of a sample would leave a VM partly empty."""
    lacking = -len(due) % tasks_per_vm
    if lacking and len(due) < len(ready):
        return due | first(ready - due, lacking)
    return due


def next_wave(job: JobWaves, packing: Packing, limits: WaveLimits, now: float) -> Wave:
    """Choose the tasks and VMs of the job's next wave. Its tasks all have the same attempt and the same request."""
    snapshot = job.snapshot
    due = _fill_last_vm(snapshot.next_due(job.ready), job.ready, packing.per_node(snapshot.task.base_request))
    attempt = snapshot.attempt(due.min())
    candidates = snapshot.tries.failures.having(attempt - 1, due)
    memory_failures = snapshot.tries.memory_failures.get(due.min())
    candidates = snapshot.tries.memory_failures.having(memory_failures, candidates)
    to_isolate = _tasks_to_isolate(job)
    alone = candidates.min() in to_isolate
    candidates = (candidates & to_isolate) if alone else (candidates - to_isolate)
    terms = WaveSettings.of(snapshot.task, memory_failures, packing.node)
    per_node = 1 if alone else packing.per_node(terms.request)
    slots = min(job.slots_wanted, len(candidates), min(limits.nodes, MAX_VMS) * per_node, MAX_PARALLEL_TASKS)
    max_tasks = min(
        slots * _rounds(snapshot, limits), limits.max_tasks, _max_tasks_while_unproven(job, slots), job.affordable
    )
    indexes = first(candidates, int(max_tasks))
    indexes = first(indexes, launcher.fitting(snapshot.task, indexes))
    # The same number of rounds may need fewer VMs.
    rounds = math.ceil(len(indexes) / slots)
    nodes = math.ceil(len(indexes) / rounds / per_node)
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
