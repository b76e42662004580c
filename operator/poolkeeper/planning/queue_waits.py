"""Which job each waiting job of a full pool is behind, and for about how long."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning.packing import Packing
from poolkeeper.planning.run_times import typical_seconds

# An estimate changes as tasks end, and each change is a write to the job's status. So only the first few jobs get one.
_MOST_ESTIMATES = 16


class QueueWait(NamedTuple):
    """Why a job that runs no task has yet to start in a full pool."""

    # The name of the job just before it in the queue, or else of a job whose tasks fill the pool.
    behind: str
    # Until its first task should start. None if there is no telling.
    seconds: float | None


def queue_waits(snapshots: Sequence[JobSnapshot], packing: Packing, nodes: int, now: float) -> dict[str, QueueWait]:
    """Return the waits by job uid. `snapshots` are in rank order, and `nodes` is how many nodes work."""
    running = [snapshot for snapshot in snapshots if snapshot.running]
    if not running or len(running) == len(snapshots):
        return {}
    behind = running[0].job.name
    seconds = min(_until_first_task_ends(snapshot, now) for snapshot in running)
    waits: dict[str, QueueWait] = {}
    for snapshot in snapshots:
        if not snapshot.slots:
            continue
        if not snapshot.running:
            has_estimate = math.isfinite(seconds) and len(waits) < _MOST_ESTIMATES
            waits[snapshot.job.uid] = QueueWait(behind, seconds if has_estimate else None)
        if snapshot.slots > len(snapshot.running):
            behind = snapshot.job.name
            if len(waits) < _MOST_ESTIMATES:
                seconds += _node_seconds_queued(snapshot, packing) / max(1, nodes)
    return waits


def _until_first_task_ends(snapshot: JobSnapshot, now: float) -> float:
    task_seconds = typical_seconds(snapshot)
    if task_seconds is None:
        return math.inf
    return max(0.0, min(snapshot.running.values()) + task_seconds - now)


def _node_seconds_queued(snapshot: JobSnapshot, packing: Packing) -> float:
    """Infinity if it is unknown, as for a job that may run some of its tasks in other pools."""
    task_seconds = typical_seconds(snapshot)
    if task_seconds is None or snapshot.planned:
        return math.inf
    queued_tasks = snapshot.unfinished - len(snapshot.running)
    return queued_tasks * task_seconds / packing.per_node(snapshot.task.base_request)
