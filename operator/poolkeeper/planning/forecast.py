"""When a job should end, beyond what the model of its deadline says."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning.run_times import begun_tasks, estimate, typical_seconds
from poolkeeper.planning.snapshot import QueueSnapshot
from poolkeeper.planning.work import LIKELY, Work


class FullPool(NamedTuple):
    """A pool whose nodes are all taken by running tasks, so that a waiting job can't start at once."""

    # The place in the queue of the first job that runs there.
    first_position: int
    # Seconds until the first running task should end.
    seconds: float


def seconds_left(snapshot: JobSnapshot, slots: int, now: float) -> float | None:
    """Return how long the job needs with this many slots. None until a task has finished, unless it gives a guess."""
    if not (slots and snapshot.unfinished and snapshot.has_run_time):
        return None
    begun = begun_tasks(snapshot, now)
    duration = estimate(snapshot, now, begun)
    assert duration
    seconds = Work.of(snapshot._replace(slots=slots), duration, begun, 1, LIKELY).time_on(slots)
    return seconds if math.isfinite(seconds) else None


def full_pools(queue: QueueSnapshot, now: float) -> dict[str, FullPool]:
    """By name, the pools that running tasks fill. Nothing running is evicted, whatever its place in the queue."""
    occupants: dict[str, list[tuple[int, JobSnapshot, Mapping[int, float]]]] = {}
    for position, job in enumerate(queue.jobs):
        if not job.snapshot.running:
            continue
        for name, state in job.pools.items():
            if state.running and name in queue.pools:
                occupants.setdefault(name, []).append((position, job.snapshot, state.running))
    full = {}
    for name, jobs in occupants.items():
        capacity = queue.pools[name]
        per_node = capacity.seen.packing.per_node
        nodes = sum(len(running) / per_node(snapshot.task.base_request) for _, snapshot, running in jobs)
        if nodes >= capacity.pool.spec.node_limit - 1e-9:
            first_end = min(min(running.values()) + (typical_seconds(snapshot) or 0.0) for _, snapshot, running in jobs)
            full[name] = FullPool(jobs[0][0], max(0.0, first_end - now))
    return full


def finish_after_upstream(
    snapshot: JobSnapshot, slots: int, all_wait_until: float, last_waits_until: float, now: float
) -> float | None:
    """Return when a job that waits for upstream jobs should end.

    `snapshot` counts the waiting tasks as ready. No task starts before `all_wait_until`, and the last task starts at
    `last_waits_until`.
    """
    seconds = seconds_left(snapshot, slots, now)
    duration = estimate(snapshot, now)
    if seconds is None or duration is None:
        return None
    return max(max(now, all_wait_until) + seconds, last_waits_until + duration.mean)
