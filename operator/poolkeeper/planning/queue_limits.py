"""Limits the tasks that a job may have in a queue which the cloud works through by itself.

Azure gives slots that come free to any queued task that fits. So a long queue must not stand ready to take the slots
that an earlier job is about to need, nor a dedicated node that its own job can't pay for.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning.observation import Observation, round_down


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
    slots_a_node = seen.packing.slots or 1
    nodes_left = nodes
    # The nodes of the earlier jobs, by how many of the cloud's task slots those jobs leave free on each.
    nodes_by_gap: defaultdict[int, float] = defaultdict(float)
    spot_nodes_left = float(seen.nodes.spot.usable)
    has_bought_nodes = buys_for_deadlines and seen.nodes.dedicated.billed > 0
    is_behind_job_without_queue = False
    # How many tasks fit on a node, for the earlier job with the largest tasks that wait and have a deadline.
    fewest_per_node = math.inf
    for snapshot in snapshots:
        per_node = seen.packing.per_node(snapshot.task.base_request)
        slots_a_task = seen.packing.slots_for(snapshot.task.base_request)
        slots = min(snapshot.slots, fair_slots.get(snapshot.job.uid, snapshot.slots))
        allowed = math.inf
        would_overtake = is_behind_job_without_queue or per_node > fewest_per_node
        # The planner has already left room for earlier jobs in the slots of a job with several pools.
        if would_overtake and snapshot.planned is None:
            in_gaps = sum(gap // slots_a_task * count for gap, count in nodes_by_gap.items())
            allowed = nodes_left * per_node + in_gaps
        if has_bought_nodes:
            allowed = min(allowed, max(0.0, spot_nodes_left) * per_node + snapshot.affordable_dedicated)
        if allowed < slots:
            slots = max(0, round_down(allowed))
            limits[snapshot.job.uid] = slots
        has_waiting_tasks = snapshot.unfinished > len(snapshot.running)
        if has_waiting_tasks and _submits_one_by_one(snapshot) and slots / per_node <= nodes_left:
            is_behind_job_without_queue = True
        if has_waiting_tasks and snapshot.spec.finish_within:
            fewest_per_node = min(fewest_per_node, per_node)
        nodes_taken = min(slots / per_node, nodes_left)
        nodes_by_gap[slots_a_node - per_node * slots_a_task] += nodes_taken
        nodes_left -= nodes_taken
        spot_nodes_left -= slots / per_node
    return limits


def _submits_one_by_one(snapshot: JobSnapshot) -> bool:
    """Such a job can submit a task only after another has ended, when that task's node is already free."""
    spec = snapshot.spec
    return spec.in_order or spec.has_several_pools or (spec.parallelism or math.inf) < snapshot.task.count
