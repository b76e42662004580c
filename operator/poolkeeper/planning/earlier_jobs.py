"""What the jobs ahead in the queue take of each pool, as a plan goes from one job to the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from poolkeeper.api.units import Resources
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning.deadlines import Deadline
from poolkeeper.planning.observation import whole_nodes
from poolkeeper.planning.shared_pools import SharedPools, WorkAhead
from poolkeeper.planning.snapshot import JobBudget, NodeNeed, PoolCapacity, QueuedJob, QueueSnapshot


@dataclass(slots=True)
class PoolTotals:
    """Running totals for one pool, over the jobs that the plan has visited so far: the "earlier jobs"."""

    capacity: PoolCapacity
    # What their deadlines ask of the pool.
    need: NodeNeed = field(default_factory=NodeNeed)
    # The dedicated nodes that the previous plan ordered for the slots of all jobs, earlier or not.
    previous_dedicated_nodes: float = 0.0
    # Some job, earlier or not, has found that the pool gives fewer nodes than it is asked for.
    was_found_short: bool = False
    # The work that the earlier jobs have left, and the nodes that they could use for it.
    queued_node_seconds: float = 0.0
    usable_nodes: float = 0.0
    # The nodes that later jobs may not ask for, and how many of those nodes are for jobs that have no other pool.
    reserved_nodes: float = 0.0
    reserved_by_one_pool_jobs: float = 0.0
    # The nodes that work for the earlier jobs, or are about to.
    spot_nodes: float = 0.0
    dedicated_nodes: float = 0.0
    # The part of `dedicated_nodes` that stands in for spot, in the slots of jobs with several pools.
    fallback_nodes: float = 0.0
    # The nodes of an earlier job's sample. It is not known when they come free, and they do no other job's work.
    sample_nodes: float = 0.0
    # The part of `usable_nodes` that can only be spot, because the earlier jobs' caps can't pay for more.
    spot_only_nodes: float = 0.0
    highest_priority: float = -math.inf
    # False if an earlier job runs a sample here, has yet to begin its own, or can't afford to let a later job run one.
    allows_sample: bool = True

    # These are cached, because they are read for every job of a long queue.
    node_limit: int = field(init=False)
    dedicated_limit: int = field(init=False)
    _full_at: float = field(init=False)
    _tasks_per_node: dict[Resources, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.node_limit = self.capacity.pool.spec.node_limit
        self.dedicated_limit = self.capacity.pool.spec.dedicated_limit
        self._full_at = self.node_limit - self.capacity.seen.foreign_nodes - 1e-9

    @property
    def is_full(self) -> bool:
        return self.reserved_nodes >= self._full_at

    def tasks_per_node(self, snapshot: JobSnapshot) -> int:
        request = snapshot.task.base_request
        tasks = self._tasks_per_node.get(request)
        if tasks is None:
            tasks = self.capacity.seen.packing.per_node(request)
            self._tasks_per_node[request] = tasks
        return tasks


@dataclass(slots=True, eq=False)
class JobDemandInPool:
    """What one job needs of one of the pools that it can use."""

    pool_name: str
    totals: PoolTotals
    tasks_per_node: int
    # The work of this job and of the earlier jobs in the pool, and the nodes that its deadline needs for that work.
    cumulative_node_seconds: float = 0.0
    deadline_nodes: float = 0.0


class EarlierJobs:
    """Keeps the running totals of a single plan. A job's `position` is its index in the queue."""

    def __init__(self, queue: QueueSnapshot) -> None:
        # By pool name.
        self.totals = {name: PoolTotals(capacity) for name, capacity in queue.pools.items()}
        self.shared = SharedPools(queue)
        # The task run time of the most recently visited job that has an estimate.
        self.task_seconds: float | None = None
        # The work of the jobs behind the last deadline is in nobody's way.
        with_deadline = (position for position, job in enumerate(queue.jobs) if job.deadline)
        self.last_deadline_position = max(with_deadline, default=-1)
        self._recall_previous_plan(queue.jobs)

    def _recall_previous_plan(self, jobs: Sequence[QueuedJob]) -> None:
        for job in jobs:
            for name, slots in job.memory.slots.items():
                if slots.dedicated and (totals := self.totals.get(name)):
                    totals.previous_dedicated_nodes += slots.dedicated / totals.tasks_per_node(job.snapshot)
        for job in jobs[: self.last_deadline_position + 1]:
            if job.memory.divider and job.memory.divider.has_slots:
                for name in job.pools.keys() & self.totals.keys():
                    self.totals[name].was_found_short |= job.memory.divider.is_short(name)

    def work_ahead(self, snapshot: JobSnapshot, pool_name: str) -> WorkAhead:
        totals = self.totals[pool_name]
        in_queue_order = WorkAhead(totals.queued_node_seconds, totals.usable_nodes)
        return self.shared.work_ahead.get((snapshot.job.uid, pool_name), in_queue_order)

    def pools_within_reach(
        self, snapshot: JobSnapshot, deadline: Deadline, pool_demands: list[JobDemandInPool], now: float
    ) -> list[JobDemandInPool]:
        """Leave out the pools that earlier jobs fill until after the deadline, unless they fill them all."""
        seconds_left = max(0.0, deadline.due - now)
        within_reach = []
        for in_pool in pool_demands:
            node_limit = in_pool.totals.node_limit
            ahead = self.work_ahead(snapshot, in_pool.pool_name)
            if ahead.nodes < node_limit or ahead.node_seconds <= seconds_left * node_limit:
                within_reach.append(in_pool)
        return within_reach or pool_demands

    def add_queued_work(
        self, job: QueuedJob, snapshot: JobSnapshot, pool_demands: list[JobDemandInPool], budget: JobBudget | None
    ) -> None:
        """Add the job's remaining work to the totals of its pools, so that later jobs are planned behind it."""
        projection = job.memory.projection
        if projection is None or not pool_demands:
            return
        if projection.task_seconds:
            self.task_seconds = projection.task_seconds
        for in_pool, share in zip(pool_demands, self._work_shares(pool_demands), strict=True):
            totals = in_pool.totals
            nodes_per_slot = share / in_pool.tasks_per_node
            if projection.seconds_left is not None:
                totals.queued_node_seconds += projection.seconds_left * nodes_per_slot
                totals.usable_nodes += snapshot.slots * nodes_per_slot
                if budget:
                    totals.spot_only_nodes += max(0, snapshot.slots - budget.funds.dedicated_tasks) * nodes_per_slot
            in_pool.cumulative_node_seconds = totals.queued_node_seconds
            if snapshot.slots:
                totals.highest_priority = max(totals.highest_priority, snapshot.spec.priority)
            totals.allows_sample &= projection.demand.spot > 0 and not _has_yet_to_begin_sample(job, snapshot)
            if len(job.pools) > 1 and projection.demand.nodes:
                in_pool.deadline_nodes = projection.demand.nodes * nodes_per_slot
                not_bought = in_pool.deadline_nodes - totals.fallback_nodes
                need = totals.need
                need.nodes = max(need.nodes, whole_nodes(min(not_bought, totals.reserved_by_one_pool_jobs)))
                need.needs_every_node |= projection.demand.needs_every_node

    def _work_shares(self, pool_demands: list[JobDemandInPool]) -> list[float]:
        """A job's work is expected in each of its pools in proportion to the slots that it could count on there."""
        if len(pool_demands) == 1:
            return [1.0]
        slots_by_pool = [in_pool.totals.dedicated_limit * in_pool.tasks_per_node for in_pool in pool_demands]
        if not any(slots_by_pool):
            slots_by_pool = [in_pool.totals.node_limit * in_pool.tasks_per_node for in_pool in pool_demands]
        total = sum(slots_by_pool) or 1
        return [slots / total for slots in slots_by_pool]


def _has_yet_to_begin_sample(job: QueuedJob, snapshot: JobSnapshot) -> bool:
    return job.deadline is not None and snapshot.slots > 0 and not (snapshot.has_run_time or snapshot.running)
