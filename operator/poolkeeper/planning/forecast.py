"""When a job should end, beyond what the model of its deadline says."""

from collections.abc import Mapping
from typing import NamedTuple

from poolkeeper.api.units import Resources
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning.run_times import begun_tasks, estimate, typical_seconds
from poolkeeper.planning.snapshot import PoolCapacity, QueueSnapshot
from poolkeeper.planning.work import LIKELY, Work


class FullPool(NamedTuple):
    """A pool whose nodes are all taken by running tasks, so that a waiting job can't start at once."""

    # The place in the queue of the first job that runs there.
    first_position: int
    # Seconds until the first running task should end.
    seconds: float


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
    """Return when a job should end on this many slots. None until a task has finished, unless the job gives a guess.

    `snapshot` counts the waiting tasks as ready. No task starts before `all_wait_until`, and the last task starts at
    `last_waits_until`.
    """
    if not (snapshot.unfinished and snapshot.has_run_time):
        return None
    begun = begun_tasks(snapshot, now)
    duration = estimate(snapshot, now, begun)
    assert duration
    seconds = Work.of(snapshot._replace(slots=slots), duration, begun, 1, LIKELY).time_on(slots)
    last_task = duration.mean if last_waits_until > now else 0.0
    return max(all_wait_until + seconds, last_waits_until + last_task)


def latest_planned_end(snapshot: JobSnapshot, deadline: float, boot: float) -> float:
    """A job that buys nodes for its deadline keeps the time to run one task again, on a new node."""
    return deadline - (typical_seconds(snapshot) or 0.0) - 2 * boot


def slots_to_be_had(capacity: PoolCapacity, request: Resources, may_buy: bool) -> int:
    """Return the slots that a pool can give just now. `may_buy` counts the nodes that a deadline may buy."""
    spec = capacity.pool.spec
    seen = capacity.seen
    nodes = spec.node_limit
    if seen.spot_missing:
        is_bought_anyway = spec.spot.fallback != "ForDeadlines"
        dedicated = spec.dedicated_limit if may_buy or is_bought_anyway else 0
        nodes = min(nodes, seen.nodes.spot.usable + seen.nodes.spot.booting + dedicated)
    return nodes * seen.packing.per_node(request)
