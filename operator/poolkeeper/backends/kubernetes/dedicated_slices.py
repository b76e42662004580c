"""Decides which jobs may put pods on the dedicated slices of a spot pool.

Such a slice was opened for some job's deadline, and costs several times as much. So it is not for whoever comes first.
"""

import math
from collections.abc import Container, Mapping, Sequence

from poolkeeper.api.pool import PoolSpec
from poolkeeper.jobs.snapshot import JobRef, JobSnapshot
from poolkeeper.planning.fallback import last_position_for_bought_nodes


def allowed_pods(
    spec: PoolSpec, snapshots: Sequence[JobSnapshot], held: Mapping[JobRef, int], leaving_spot: Container[JobRef]
) -> dict[JobRef, float]:
    """Returns how many more dedicated pods each job may have. `snapshots` are in rank order.

    `held` counts each job's dedicated pods. The jobs in `leaving_spot` have a pod that has given up waiting for spot.
    """
    allowed = {}
    is_kept_for_earlier_job = False
    last_position = last_position_for_bought_nodes(snapshots, (snapshot.fair_slots for snapshot in snapshots))
    for position, snapshot in enumerate(snapshots):
        more = max(0, _most_pods(spec, snapshot, position <= last_position) - held.get(snapshot.job, 0))
        allowed[snapshot.job] = 0 if is_kept_for_earlier_job else more
        # A pod moves by being deleted and made again. Until then, later jobs would take every place that comes free.
        if more and snapshot.job in leaving_spot:
            is_kept_for_earlier_job = True
    return allowed


def _most_pods(spec: PoolSpec, snapshot: JobSnapshot, matters_to_a_deadline: bool) -> float:
    is_for_deadlines = spec.spot.fallback == "ForDeadlines"
    affordable = snapshot.affordable_dedicated if is_for_deadlines else math.inf
    if snapshot.planned:
        return min(snapshot.planned.dedicated, affordable)
    return affordable if matters_to_a_deadline or not is_for_deadlines else 0
