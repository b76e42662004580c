"""Limits the tasks that a job may have in a queue which the cloud works through by itself.

Azure gives a node that comes free to any queued task. So a long queue must not stand ready to take a node that an
earlier job is about to need, nor a dedicated node that its own job can't pay for.
"""

import math
from collections.abc import Sequence

from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning.observation import Observation


def slots_by_job(
    snapshots: Sequence[JobSnapshot], seen: Observation, nodes: float, buys_for_deadlines: bool
) -> dict[str, int]:
    """Return the slots by job uid, for the jobs that need a limit. `snapshots` are in rank order."""
    limits = {}
    nodes_left = nodes
    spot_nodes_left = float(seen.nodes.spot.usable)
    has_bought_nodes = buys_for_deadlines and seen.nodes.dedicated.billed > 0
    is_behind_job_without_queue = False
    for snapshot in snapshots:
        per_node = seen.packing.per_node(snapshot.task.base_request)
        allowed = math.inf
        # The planner has already left room for earlier jobs in the slots of a job with several pools.
        if is_behind_job_without_queue and snapshot.planned is None:
            allowed = nodes_left * per_node
        if has_bought_nodes:
            allowed = min(allowed, max(0.0, spot_nodes_left) * per_node + snapshot.affordable_dedicated)
        slots = snapshot.slots
        if allowed < slots:
            slots = max(0, math.floor(allowed + 1e-9))
            limits[snapshot.job.uid] = slots
        is_behind_job_without_queue |= _submits_one_by_one(snapshot) and slots / per_node <= nodes_left
        nodes_left -= slots / per_node
        spot_nodes_left -= slots / per_node
    return limits


def _submits_one_by_one(snapshot: JobSnapshot) -> bool:
    """Such a job can submit a task only after another has ended, when that task's node is already free."""
    spec = snapshot.spec
    is_limited = spec.in_order or spec.has_several_pools or (spec.parallelism or math.inf) < snapshot.task.count
    return is_limited and snapshot.unfinished > len(snapshot.running)
