"""How far ahead to fill a queue that Azure works through by itself. No I/O."""

import math
from collections.abc import Mapping, Sequence

from poolkeeper.api.pool import PoolSpec
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning.packing import Packing
from poolkeeper.planning.run_times import typical_seconds

# One call adds up to this many tasks, so a queue is topped up in multiples of it.
_CHUNK = 100
# Further tasks wait for the next pass, so that a huge job doesn't hold up its pool.
TASKS_A_PASS = 10_000
# Azure's range of priorities.
_LOWEST = -1000
_HIGHEST = 1000
# The top of that range is kept free, so that a job can still be raised above those behind it.
_ROOM_TO_REORDER = 100


def top_ups(
    snapshots: Sequence[JobSnapshot], just_ended: Mapping[str, int], packing: Packing, spec: PoolSpec, usable_nodes: int
) -> list[int]:
    """How many tasks each job should submit now. `just_ended` counts, by job uid, tasks ended since the last poll."""
    counts = []
    max_nodes = spec.node_limit
    budget = TASKS_A_PASS
    nodes_ahead = 0.0
    for snapshot in snapshots:
        if nodes_ahead >= 2 * max_nodes:
            counts.append(0)
            continue
        per_node = packing.per_node(snapshot.task.base_request)
        submitted = len(snapshot.submitted)
        capacity = per_node * max_nodes
        # Queue enough to fill the pool at its largest, and to keep it full until the next poll.
        room = capacity + max(capacity, 2 * _CHUNK, 3 * just_ended.get(snapshot.job.uid, 0)) - submitted
        count = snapshot.free_slots if snapshot.free_slots <= room else max(0, room - room % _CHUNK)
        # This is counted before the failure limit shortens the queue, so that later jobs don't take this job's nodes.
        nodes_ahead += (submitted + count) / per_node
        if snapshot.may_hit_failure_limit:
            # A user's formula sees only the queue, and would buy too few nodes for a short one.
            nodes = max_nodes if spec.scaling.formula else max(1, usable_nodes)
            most_submitted = _tasks_per_slot(snapshot) * per_node * nodes
            count = max(0, min(snapshot.free_slots, most_submitted - submitted, room))
        counts.append(min(count, budget))
        budget -= min(count, budget)
    return counts


def most_submitted_in_fairness(snapshot: JobSnapshot, just_ended: int, poll: float) -> float:
    """The job's fair slots, and enough queued tasks to keep them busy until the next poll but one."""
    if math.isinf(snapshot.fair_slots) or not snapshot.fair_slots:
        return snapshot.fair_slots
    if seconds := typical_seconds(snapshot):
        return snapshot.fair_slots + math.floor(snapshot.fair_slots * 2 * poll / max(seconds, 1.0))
    return snapshot.fair_slots + just_ended


def _tasks_per_slot(snapshot: JobSnapshot) -> int:
    """How many tasks to submit for each slot while the job may still hit its failure limit.

    Two keep the nodes busy, but after a failure a queue would delay the retries.
    """
    has_results = snapshot.tries.failures.by_count or snapshot.unfinished < snapshot.task.count
    return 1 if has_results else 2


def batch_priorities(snapshots: Sequence[JobSnapshot]) -> dict[str, int]:
    """Priorities within Azure's range that keep these jobs' order, by uid. Jobs of one priority start by age."""
    priorities: dict[str, int] = {}
    behind = None
    for snapshot in reversed(snapshots):
        priority = min(max(snapshot.spec.priority, _LOWEST), _HIGHEST - _ROOM_TO_REORDER)
        if behind:
            is_younger = snapshot.rank.age > behind.rank.age
            overtakes = snapshot.spec.priority > behind.spec.priority or is_younger or snapshot.owner != behind.owner
            priority = max(priority, priorities[behind.job.uid] + overtakes)
        priorities[snapshot.job.uid] = min(priority, _HIGHEST)
        behind = snapshot
    return priorities


def slots_per_task(
    snapshots: Sequence[JobSnapshot], packing: Packing, other_tasks: int, other_nodes: float
) -> float | None:
    """Return the mean slots per queued task, counting each node's leftover slots too. None without tasks."""
    tasks = other_tasks
    nodes = other_nodes
    for snapshot in snapshots:
        # What is about to be submitted counts too, so that the figure is right when those tasks arrive.
        count = len(snapshot.submitted) or min(snapshot.slots, _CHUNK)
        tasks += count
        nodes += packing.nodes_for(snapshot.task.base_request, count)
    return round(nodes * (packing.slots or 1) / tasks, 6) if tasks else None
