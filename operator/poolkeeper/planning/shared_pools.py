"""How the planner allows for several owners in the pools that it plans.

With one owner, a job is planned behind all the jobs ahead of it in the queue. With several, each owner goes on getting
its share wherever its jobs stand in the queue just now. That changes a job's slots, and the work done before it ends.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning import fair_share
from poolkeeper.planning.fair_share import SlotClaim
from poolkeeper.planning.run_times import typical_seconds
from poolkeeper.planning.snapshot import PoolCapacity, QueueSnapshot


class WorkAhead(NamedTuple):
    """The work of other jobs that is done before a job ends, and the nodes that those jobs can use."""

    node_seconds: float
    nodes: float


class _JobInPool(NamedTuple):
    """A job's part in one of its pools. A job with several is taken to use them equally."""

    claim: SlotClaim
    node_seconds: float
    has_deadline: bool


class SharedPools:
    """Works out, for one plan, each job's fair slots over all its pools and the work ahead of each deadline."""

    def __init__(self, queue: QueueSnapshot) -> None:
        # By job uid, for the jobs that can't have all that they want.
        self.fair_slots: dict[str, int] = {}
        # By job uid and pool name.
        self.work_ahead: dict[tuple[str, str], WorkAhead] = {}
        if not queue.use_by_owner:
            return
        slots_by_job: dict[str, float] = {}
        limited = set()
        for name, jobs in _jobs_by_pool(queue).items():
            capacity = queue.pools[name]
            claims = [job.claim for job in jobs]
            nodes = _nodes_of(capacity, queue)
            fair = fair_share.fair_slots(claims, nodes, capacity.pool.node.cores, queue.use_by_owner)
            for claim in claims:
                slots = fair.get(claim.uid, claim.slots)
                slots_by_job[claim.uid] = slots_by_job.get(claim.uid, 0) + slots
                if slots < claim.slots:
                    limited.add(claim.uid)
            self._add_work_ahead(name, jobs)
        self.fair_slots = {uid: int(slots_by_job[uid]) for uid in limited}

    def within_fair_slots(self, snapshot: JobSnapshot) -> JobSnapshot:
        slots = self.fair_slots.get(snapshot.job.uid, snapshot.slots)
        return snapshot._replace(slots=slots) if slots < snapshot.slots else snapshot

    def _add_work_ahead(self, pool_name: str, jobs: Sequence[_JobInPool]) -> None:
        higher = WorkAhead(0.0, 0.0)
        for _, group in groupby(jobs, key=lambda job: job.claim.priority):
            equals = list(group)
            self.work_ahead |= {(uid, pool_name): work for uid, work in _among_equals(equals, higher).items()}
            node_seconds = sum(job.node_seconds for job in equals)
            nodes = sum(job.claim.nodes for job in equals)
            higher = WorkAhead(higher.node_seconds + node_seconds, higher.nodes + nodes)


def _nodes_of(capacity: PoolCapacity, queue: QueueSnapshot) -> float:
    """While spot is short, only one more spot node is counted on."""
    spec = capacity.pool.spec
    if capacity.spot_short_for <= queue.pace.boot:
        return spec.node_limit
    return min(spec.node_limit, capacity.seen.nodes.spot.working + 1 + spec.dedicated_limit)


def _jobs_by_pool(queue: QueueSnapshot) -> dict[str, list[_JobInPool]]:
    by_pool: dict[str, list[_JobInPool]] = {name: [] for name in queue.pools}
    for job in queue.jobs:
        snapshot = job.snapshot
        names = [name for name, state in job.pools.items() if name in by_pool and not state.is_ruled_out]
        if not (snapshot.slots and names):
            continue
        projection = job.memory.projection
        seconds = snapshot.unfinished * (typical_seconds(snapshot) or (projection and projection.task_seconds) or 0.0)
        slots = -(-snapshot.slots // len(names))
        for name in names:
            claim = SlotClaim.of(snapshot, queue.pools[name].seen.packing, slots)
            by_pool[name].append(_JobInPool(claim, seconds / len(names) / claim.per_node, job.deadline is not None))
    return by_pool


def _among_equals(jobs: Sequence[_JobInPool], higher: WorkAhead) -> dict[str, WorkAhead]:
    """`jobs` have one priority, and `higher` is the work of all higher priorities."""
    work_by_owner: dict[int, float] = {}
    nodes_by_owner: dict[int, float] = {}
    # For each job with a deadline: its owner's work and nodes, up to and including that job.
    with_deadline = []
    for job in jobs:
        owner = job.claim.owner
        work_by_owner[owner] = work_by_owner.get(owner, 0.0) + job.node_seconds
        nodes_by_owner[owner] = nodes_by_owner.get(owner, 0.0) + job.claim.nodes
        if job.has_deadline:
            with_deadline.append((job, work_by_owner[owner], nodes_by_owner[owner]))
    totals = sorted(work_by_owner.values())
    sums = [0.0, *accumulate(totals)]
    all_nodes = sum(nodes_by_owner.values())
    ahead = {}
    for job, own_work, own_nodes in with_deadline:
        # Owners with less work than this finish all of it. The others, and the job's own, get this much done.
        smaller = bisect_right(totals, own_work)
        done = sums[smaller] + (len(totals) - smaller) * own_work
        nodes = all_nodes - nodes_by_owner[job.claim.owner] + own_nodes - job.claim.nodes
        node_seconds = max(0.0, done - job.node_seconds)
        ahead[job.claim.uid] = WorkAhead(higher.node_seconds + node_seconds, higher.nodes + nodes)
    return ahead
