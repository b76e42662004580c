"""Makes one plan for all the jobs that compete for some pools.

The jobs are visited in queue order. Each is planned behind the work of the earlier jobs, on the nodes that they leave.
A deadline that needs more nodes gets them for the earlier jobs too, since their work is in its way.
"""

from poolkeeper.planning import cap
from poolkeeper.planning.earlier_jobs import EarlierJobs, JobDemandInPool
from poolkeeper.planning.later_jobs import LaterJobs
from poolkeeper.planning.one_pool import OnePoolPlanner
from poolkeeper.planning.projections import Projections
from poolkeeper.planning.rates import PriceList
from poolkeeper.planning.several_pools import SeveralPoolsPlanner
from poolkeeper.planning.snapshot import JobPlan, Plan, QueuedJob, QueueSnapshot


def plan(queue: QueueSnapshot, now: float) -> Plan:
    """Plan every job in the queue. This changes nothing but each job's `memory`."""
    return _Planner(queue, now).plan()


class _Planner:
    """Holds the working state of a single plan."""

    def __init__(self, queue: QueueSnapshot, now: float) -> None:
        self._queue = queue
        self._now = now
        self._price_source = PriceList(queue.pace, queue.pools)
        self._earlier = EarlierJobs(queue)
        self._totals = self._earlier.totals
        self._projections = Projections(self._earlier, queue.pace, now)
        self._one_pool = OnePoolPlanner(self._earlier, self._projections, queue.pace)
        self._several_pools = SeveralPoolsPlanner(self._earlier, self._projections, queue.pace, now)

    def plan(self) -> Plan:
        plans = []
        demands_by_job = []
        for position, job in enumerate(self._queue.jobs):
            job_plan, pool_demands = self._plan_job(position, job)
            plans.append(job_plan)
            if position <= self._earlier.last_deadline_position:
                demands_by_job.append(pool_demands)
        LaterJobs(self._queue, self._earlier, self._now).propagate_backwards(plans, demands_by_job)
        return Plan(plans, {name: totals.need for name, totals in self._totals.items()})

    def _plan_job(self, position: int, job: QueuedJob) -> tuple[JobPlan, list[JobDemandInPool]]:
        job_plan = JobPlan()
        snapshot = job.snapshot
        if job.cap is not None:
            job_plan.budget = cap.review(job, job.cap, self._queue, self._price_source, self._now)
            snapshot = cap.within_budget(job, job_plan.budget)
        pool_demands = [
            JobDemandInPool(name, totals, totals.tasks_per_node(snapshot))
            for name, state in job.pools.items()
            if not state.is_ruled_out and (totals := self._totals.get(name))
        ]
        if job.deadline:
            job_plan.sample_slots = self._projections.sample_slots(job, job.deadline, pool_demands)
            job.memory.sample_slots = job_plan.sample_slots
        if len(job.pools) > 1:
            slots_before = job.memory.slots
            job_plan.slots = self._several_pools.plan(position, job, snapshot, pool_demands, job_plan.budget)
            if job.cap is not None and job.memory.slots != slots_before:
                # A task's cost depends on the kind of node that it gets, and on how many tasks share the node.
                job_plan.budget = cap.review(job, job.cap, self._queue, self._price_source, self._now)
            # A deadline buys nodes for the work ahead of it, but only where that helps.
            if job.deadline and job.memory.projection and job.memory.projection.demand.nodes:
                pool_demands = self._earlier.pools_within_reach(snapshot, job.deadline, pool_demands, self._now)
        elif pool_demands and snapshot.job.uid not in pool_demands[0].totals.capacity.seen.blocked:
            self._one_pool.plan(position, job, snapshot, pool_demands[0], job_plan.budget)
        else:
            job.memory.projection = None
            pool_demands = []
        if position <= self._earlier.last_deadline_position:
            self._earlier.add_queued_work(job, snapshot, pool_demands, job_plan.budget)
        return job_plan, pool_demands
