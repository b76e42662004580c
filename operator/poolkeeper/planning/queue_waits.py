"""Which job each waiting job of a full pool is behind, and for about how long."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning.observation import Observation, round_down
from poolkeeper.planning.run_times import typical_seconds

# An estimate changes as tasks end, and each change is a write to the job's status. So only the first few jobs get one.
_MOST_ESTIMATES = 16
# These bound the work of playing the queue forward.
_MOST_JOBS_PLAYED = 64
_MOST_STEPS = 256
_GROUPS_OF_RUNNING_TASKS = 4


class QueueWait(NamedTuple):
    """Why a job that runs no task has yet to start in a full pool."""

    # The name of the job whose tasks will make room, if that can be told, or else of the job before it in the queue.
    behind: str
    # Until its first task should start. None if there is no telling.
    seconds: float | None


@dataclass
class _PlayedJob:
    snapshot: JobSnapshot
    per_node: int
    task_seconds: float
    queued: int
    running: int


class _TasksEnd(NamedTuple):
    """Some tasks of the job at `position` end after `seconds`."""

    seconds: float
    position: int
    tasks: int


def queue_waits(snapshots: Sequence[JobSnapshot], seen: Observation, now: float) -> dict[str, QueueWait]:
    """Return the waits by job uid. `snapshots` are in rank order."""
    running = [snapshot for snapshot in snapshots if snapshot.running]
    if not running or len(running) == len(snapshots):
        return {}
    behind = running[0].job.name
    waits: dict[str, QueueWait] = {}
    for snapshot in snapshots:
        if snapshot.slots and not snapshot.running:
            waits[snapshot.job.uid] = QueueWait(behind, None)
        if snapshot.slots > len(snapshot.running):
            behind = snapshot.job.name
    # Only the owner who is served first can count on the present order.
    first_owner = next((snapshot.owner for snapshot in snapshots if snapshot.slots > len(snapshot.running)), None)
    waiting = [snapshot for snapshot in snapshots if snapshot.job.uid in waits][:_MOST_ESTIMATES]
    first_waiting = {snapshot.job.uid for snapshot in takewhile(lambda job: job.owner == first_owner, waiting)}
    played = [snapshot for snapshot in snapshots if snapshot.running or snapshot.job.uid in first_waiting]
    if first_waiting and len(played) <= _MOST_JOBS_PLAYED:
        waits |= _play(played, seen, now)
    return waits


def _play(snapshots: Sequence[JobSnapshot], seen: Observation, now: float) -> dict[str, QueueWait]:
    """Play the queue forward, with the nodes as one sum. Return the waits of the jobs that are seen to start."""
    jobs = [_played_job(snapshot, seen) for snapshot in snapshots]
    ends = [end for position, job in enumerate(jobs) for end in _ends_of_running_tasks(position, job, now)]
    heapq.heapify(ends)
    nodes = max(seen.nodes.usable, sum(job.running / job.per_node for job in jobs))
    waits: dict[str, QueueWait] = {}
    for _ in range(_MOST_STEPS):
        if not ends or math.isinf(ends[0].seconds):
            break
        ended = heapq.heappop(ends)
        jobs[ended.position].running -= ended.tasks
        free_nodes = nodes - sum(job.running / job.per_node for job in jobs)
        for position, job in enumerate(jobs):
            tasks = min(job.queued, job.snapshot.slots - job.running, round_down(free_nodes * job.per_node))
            if tasks < 1:
                continue
            if not job.snapshot.running:
                # Where waves take turns, a job gets the next one once it has waited for the length of a wave.
                seconds = min(ended.seconds, 2 * (seen.wave_seconds or math.inf))
                waits.setdefault(job.snapshot.job.uid, QueueWait(snapshots[ended.position].job.name, seconds))
            # A job keeps its slots while it has tasks for them, so its full rounds are played in one step.
            rounds = max(1, int(job.queued // min(job.snapshot.slots, nodes * job.per_node)))
            job.queued -= tasks * rounds
            job.running += tasks
            free_nodes -= tasks / job.per_node
            # A job with several pools may run its other tasks elsewhere.
            seconds = math.inf if job.snapshot.planned else rounds * job.task_seconds
            heapq.heappush(ends, _TasksEnd(ended.seconds + seconds, position, tasks))
    return waits


def _played_job(snapshot: JobSnapshot, seen: Observation) -> _PlayedJob:
    running = len(snapshot.running)
    per_node = max(1, seen.packing.per_node(snapshot.task.base_request))
    return _PlayedJob(snapshot, per_node, typical_seconds(snapshot) or math.inf, snapshot.unfinished - running, running)


def _ends_of_running_tasks(position: int, job: _PlayedJob, now: float) -> list[_TasksEnd]:
    starts = sorted(job.snapshot.running.values())
    size = max(1, math.ceil(len(starts) / _GROUPS_OF_RUNNING_TASKS))
    groups = (starts[first : first + size] for first in range(0, len(starts), size))
    return [_TasksEnd(max(0.0, group[0] + job.task_seconds - now), position, len(group)) for group in groups]
