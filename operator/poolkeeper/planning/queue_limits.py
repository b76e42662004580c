"""Limits the tasks that a job may have in a queue which the cloud works through by itself.

Azure gives slots that come free to any queued task that fits. So a long queue must not stand ready to take the slots
that an earlier job is about to need, nor a dedicated node that its own job can't pay for or has no need of.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from poolkeeper.api.pool_status import PoolNodes
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning.fallback import last_position_for_bought_nodes
from poolkeeper.planning.observation import Observation, round_down
from poolkeeper.planning.packing import Packing


def slots_by_job(
    snapshots: Sequence[JobSnapshot],
    fair_slots: Mapping[str, int],
    seen: Observation,
    nodes: float,
    buys_for_deadlines: bool,
) -> dict[str, int]:
    """Return the slots by job uid, for the jobs that need a limit.

    `snapshots` are in rank order. `fair_slots` has the limits that the shares of their owners set.
    """
    limits = dict(fair_slots)
    earlier_jobs = _EarlierJobs(seen.packing, nodes, seen.nodes)
    has_bought_nodes = buys_for_deadlines and seen.nodes.dedicated.billed > 0
    last_position = last_position_for_bought_nodes(snapshots, fair_slots.values())
    for position, snapshot in enumerate(snapshots):
        slots = min(snapshot.slots, fair_slots.get(snapshot.job.uid, snapshot.slots))
        allowed = earlier_jobs.slots_without_overtaking(snapshot)
        if has_bought_nodes:
            on_dedicated: float = snapshot.planned.dedicated if snapshot.planned else 0
            if position <= last_position:
                on_dedicated = snapshot.affordable_dedicated
            allowed = min(allowed, earlier_jobs.spot_slots_left(snapshot) + on_dedicated)
        if allowed < slots:
            slots = max(0, round_down(allowed))
            limits[snapshot.job.uid] = slots
        earlier_jobs.add(snapshot, slots)
    return limits


class _EarlierJobs:
    """What the jobs that have been visited so far take of the pool, and what they leave."""

    def __init__(self, packing: Packing, nodes: float, counts: PoolNodes) -> None:
        assert packing.slots, "a cloud with a queue of its own books its nodes in task slots"
        self._packing = packing
        self._task_slots_per_node = packing.slots
        self._nodes_left = nodes
        self._spot_nodes_left = float(counts.spot.usable)
        # Draining nodes run tasks, and take no others.
        self._draining_left = float(counts.dedicated.draining)
        # Their nodes, by how many of the cloud's task slots they leave free on each.
        self._nodes_by_gap: defaultdict[int, float] = defaultdict(float)
        # One of them has no task in the cloud's queue to take the slot that its last task frees.
        self._one_has_no_queue = False
        # How many tasks fit on a node, for the one with the largest tasks that wait and have a deadline.
        self._fewest_per_node = math.inf

    def slots_without_overtaking(self, snapshot: JobSnapshot) -> float:
        """Return how many tasks the job may queue without taking slots from the earlier jobs."""
        request = snapshot.task.base_request
        per_node = self._packing.per_node(request)
        would_overtake = self._one_has_no_queue or per_node > self._fewest_per_node
        # The planner has already left room for earlier jobs in the slots of a job with several pools.
        if not would_overtake or snapshot.planned is not None:
            return math.inf
        task_slots = self._packing.slots_for(request)
        in_gaps = sum(gap // task_slots * nodes for gap, nodes in self._nodes_by_gap.items())
        return self._nodes_left * per_node + in_gaps

    def spot_slots_left(self, snapshot: JobSnapshot) -> float:
        return self._spot_nodes_left * self._packing.per_node(snapshot.task.base_request)

    def add(self, snapshot: JobSnapshot, slots: int) -> None:
        request = snapshot.task.base_request
        per_node = self._packing.per_node(request)
        nodes = slots / per_node
        if snapshot.unfinished > len(snapshot.running):
            if _submits_one_by_one(snapshot) and nodes <= self._nodes_left:
                self._one_has_no_queue = True
            if snapshot.spec.finish_within:
                self._fewest_per_node = min(self._fewest_per_node, per_node)
        nodes_taken = min(nodes, self._nodes_left)
        gap = self._task_slots_per_node - per_node * self._packing.slots_for(request)
        self._nodes_by_gap[gap] += nodes_taken
        self._nodes_left -= nodes_taken
        running = len(snapshot.running) / per_node
        if snapshot.planned:
            on_dedicated = min(running, snapshot.planned.dedicated / per_node)
        else:
            on_dedicated = min(running, self._draining_left)
            self._draining_left -= on_dedicated
        self._spot_nodes_left = max(0.0, self._spot_nodes_left - max(0.0, nodes - on_dedicated))


def _submits_one_by_one(snapshot: JobSnapshot) -> bool:
    """Such a job can submit a task only after another has ended, when that task's node is already free."""
    spec = snapshot.spec
    return spec.in_order or spec.has_several_pools or (spec.parallelism or math.inf) < snapshot.task.count
