"""When a job should end, beyond what the model of its deadline says."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.run_times import begun_tasks, estimate, typical_seconds
from poolkeeper.planning.shared_pools import WorkAhead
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


def nodes_to_be_had(capacity: PoolCapacity, pace: Pace, may_buy: bool) -> int:
    """Return the nodes that a pool can give just now. `may_buy` counts those that a deadline may buy."""
    spec = capacity.pool.spec
    seen = capacity.seen
    if not seen.spot_missing or capacity.spot_short_for < pace.reaction:
        return spec.node_limit
    is_bought_anyway = spec.spot.fallback != "ForDeadlines"
    dedicated = spec.dedicated_limit if may_buy or is_bought_anyway else 0
    return min(spec.node_limit, seen.nodes.spot.usable + seen.nodes.spot.booting + dedicated)


def seconds_behind_earlier_jobs(
    capacity: PoolCapacity, snapshots: Iterable[JobSnapshot], pace: Pace, now: float
) -> dict[str, float]:
    """Return by uid how long each job waits for its owner's earlier jobs. `snapshots` are in rank order.

    A job waits only if those jobs can fill the pool. A job with several pools counts in each with an equal part.
    """
    nodes = max(1, nodes_to_be_had(capacity, pace, may_buy=False))
    ahead_by_owner: dict[int, WorkAhead] = {}
    waits = {}
    for snapshot in snapshots:
        node_seconds, usable_nodes = ahead_by_owner.get(snapshot.owner, WorkAhead(0.0, 0.0))
        if usable_nodes >= nodes:
            waits[snapshot.job.uid] = node_seconds / nodes
        task_seconds = typical_seconds(snapshot) or 0.0
        done = sum(min(task_seconds, now - started) for started in snapshot.running.values())
        slots_a_node = capacity.seen.packing.per_node(snapshot.task.base_request) * len(snapshot.spec.pool_names)
        if snapshot.slots:
            node_seconds += (snapshot.unfinished * task_seconds - done) / slots_a_node
            ahead_by_owner[snapshot.owner] = WorkAhead(node_seconds, usable_nodes + snapshot.slots / slots_a_node)
    return waits
