"""Keeps each job's projection up to date, and lets a job without a run time measure its tasks first."""

import math

from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning import tuning
from poolkeeper.planning.deadlines import Deadline, DeadlineModel, Demand, NodeLimits, Projection
from poolkeeper.planning.earlier_jobs import EarlierJobs, JobDemandInPool
from poolkeeper.planning.observation import whole_nodes
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.snapshot import JobBudget, QueuedJob

# This limit keeps one plan from holding up the operator. The other jobs keep their projections until a later plan.
_PROJECTIONS_PER_PLAN = 64


class Projections:
    """Makes the projections of a single plan."""

    def __init__(self, earlier: EarlierJobs, pace: Pace, now: float) -> None:
        self._earlier = earlier
        self._totals = earlier.totals
        self._pace = pace
        self._now = now
        self._projections_left = _PROJECTIONS_PER_PLAN

    def may_renew(self, position: int) -> bool:
        return position <= self._earlier.last_deadline_position and bool(self._projections_left)

    def is_expired(self, position: int, job: QueuedJob) -> bool:
        """Far back in a long queue, a projection stays valid for longer, so that every job gets its turn."""
        max_age = self._pace.replanning * (1 + position // _PROJECTIONS_PER_PLAN)
        return job.memory.projection is None or self._now - job.memory.projection_at >= max_age

    def current(
        self, position: int, job: QueuedJob, snapshot: JobSnapshot, limits: NodeLimits, budget: JobBudget | None
    ) -> Projection:
        """Return the job's cached projection, after renewing it if it is outdated and this plan may make another."""
        memory = job.memory
        affordable = budget.funds.dedicated_tasks if budget else math.inf
        sizes = (snapshot.slots, snapshot.unfinished, snapshot.run_times.finished.tasks, int(min(affordable, 1e9)))
        # Sizes go into the key on a log scale, so that small changes keep the cached projection.
        key = (
            id(snapshot.spec),
            *(size.bit_length() for size in sizes),
            round(8 * math.log1p(limits.node_seconds_ahead)),
            limits.nodes,
            limits.dedicated,
            limits.may_buy,
            limits.bought > 0,
            limits.available_without_buying < limits.nodes,
            limits.start_up > 0,
            memory.sample_slots,
        )
        is_outdated = key != memory.projection_key or self.is_expired(position, job)
        if is_outdated and self._projections_left:
            self._projections_left -= 1
            memory.projection = self._new_projection(job, snapshot, limits, affordable)
            memory.projection_key = key
            memory.projection_at = self._now
        return memory.projection or Projection()

    def sample_slots(self, job: QueuedJob, deadline: Deadline, pool_demands: list[JobDemandInPool]) -> int:
        """Return the slots with which the job jumps the queue, to measure its tasks.

        Behind other work, a job would learn its size only when it is too late. So one job at a time goes ahead.
        """
        snapshot = job.snapshot
        slots = job.memory.sample_slots
        if snapshot.has_run_time or not (snapshot.slots and pool_demands):
            return 0
        pools = [in_pool.totals for in_pool in pool_demands]
        if any(totals.highest_priority > snapshot.spec.priority for totals in pools):
            return 0
        if not slots and not snapshot.running and deadline.has_waited_for_sample(self._now):
            may_buy = any(totals.dedicated_limit for totals in pools)
            if may_buy and all(totals.allows_sample and totals.usable_nodes >= 1 for totals in pools):
                slots = min(pool_demands[0].tasks_per_node, math.ceil(snapshot.unfinished * tuning.SAMPLE_NODES))
        if slots:
            for totals in pools:
                totals.allows_sample = False
        return slots

    def _new_projection(
        self, job: QueuedJob, snapshot: JobSnapshot, limits: NodeLimits, affordable: float
    ) -> Projection:
        if slots := job.memory.sample_slots:
            nodes = whole_nodes(min(slots, affordable) / limits.per_node)
            return Projection(demand=Demand(nodes, 0 if nodes and self._has_no_spot_for_sample(job) else math.inf))
        is_unknown = not (snapshot.has_run_time or snapshot.running)
        if is_unknown and self._earlier.task_seconds and limits.nodes_ahead:
            # Until a job has run, the job before it is the best guide to its run times.
            spec = snapshot.spec.model_copy(update={"expected_task_duration": self._earlier.task_seconds})
            snapshot = snapshot._replace(spec=spec)
        return DeadlineModel(snapshot, job.usage_by_pool.values(), limits, self._now).projection(
            job.deadline, affordable
        )

    def _has_no_spot_for_sample(self, job: QueuedJob) -> bool:
        """A sample asks for one node, so it would try its pools one after another, and wait in each."""
        pools = [self._totals[name] for name in job.pools if name in self._totals]
        if any(pool.capacity.seen.nodes.spot.usable for pool in pools):
            return False
        # The sample may take the slots of the job that found a shortage, so it must remember the shortage itself.
        has_left_spot = job.memory.projection is not None and job.memory.projection.demand.spot == 0
        return has_left_spot or all(pool.was_found_short for pool in pools)
