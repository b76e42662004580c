"""The second half of a plan, which goes back through the queue to allow for the nodes that later jobs buy."""

import math
from collections.abc import Mapping

from poolkeeper.planning import deadlines, forecast
from poolkeeper.planning.deadlines import NO_DEMAND, Deadline, Demand, Forecast, Projection, Purchase
from poolkeeper.planning.earlier_jobs import EarlierJobs, JobDemandInPool
from poolkeeper.planning.observation import whole_nodes
from poolkeeper.planning.snapshot import JobBudget, JobPlan, QueuedJob, QueueSnapshot


class LaterJobs:
    """Finishes a plan, once `earlier` has the totals of all its jobs."""

    def __init__(self, queue: QueueSnapshot, earlier: EarlierJobs, now: float) -> None:
        self._queue = queue
        self._totals = earlier.totals
        self._last_deadline_position = earlier.last_deadline_position
        self._full_pools = forecast.full_pools(queue, now) if earlier.last_deadline_position >= 0 else {}
        self._now = now

    def propagate_backwards(self, plans: list[JobPlan], demands_by_job: list[list[JobDemandInPool]]) -> None:
        """Go from the last deadline to the first job, and set the forecasts and each job's `later_demand`.

        The nodes that later jobs buy also finish the earlier jobs sooner.
        """
        jobs = self._queue.jobs
        later_nodes = dict.fromkeys(self._totals, 0.0)
        needed_in_full: set[str] = set()
        # By pool: a later job's purchase, and the node-seconds of work that it covers.
        purchases: dict[str, tuple[Purchase, float]] = {}
        for job in jobs[self._last_deadline_position + 1 :]:
            job.memory.later_demand = NO_DEMAND
        for position in range(self._last_deadline_position, -1, -1):
            job = jobs[position]
            projection = job.memory.projection
            own_purchase = projection.purchase if projection else None
            finish = own_purchase.ends if own_purchase else math.inf
            if job.memory.divider:
                self._record_later_demand(job, demands_by_job[position], later_nodes, needed_in_full)
            for in_pool in demands_by_job[position]:
                name = in_pool.pool_name
                later_nodes[name] = max(later_nodes[name], in_pool.deadline_nodes)
                if projection and projection.demand.needs_every_node:
                    needed_in_full.add(name)
                finish_on_later_nodes = math.inf
                if name in purchases:
                    finish_on_later_nodes = _finish_within(*purchases[name], in_pool.cumulative_node_seconds)
                if own_purchase and own_purchase.ends < finish_on_later_nodes:
                    purchases[name] = (own_purchase, in_pool.cumulative_node_seconds)
                finish = min(finish, finish_on_later_nodes)
            if job.deadline:
                plans[position].forecast = self._forecast(position, job.deadline, finish, plans[position].budget)

    def _forecast(
        self, position: int, deadline: Deadline, finish_with_buying: float, budget: JobBudget | None
    ) -> Forecast:
        job = self._queue.jobs[position]
        projection = job.memory.projection or Projection()
        if budget and budget.funds.falls_short:
            return Forecast(None, late=True)
        if projection.soonest and self._full_pools and not job.snapshot.running:
            pools = [self._full_pools.get(name) for name in job.pools]
            # The projection allows for the work of earlier jobs, but not for the running tasks of later ones.
            wait = min(pool.seconds if pool and pool.first_position > position else 0.0 for pool in pools)
            projection = projection._replace(soonest=projection.soonest + wait)
        if projection.soonest and job.snapshot.running:
            uid = job.snapshot.job.uid
            seen_pools = (self._totals[name].capacity.seen for name in job.pools if name in self._totals)
            queued = max((seen.seconds_queued.get(uid, 0.0) for seen in seen_pools), default=0.0)
            # More nodes don't speed up the tasks that a wave already holds.
            projection = projection._replace(soonest=max(projection.soonest, self._now + queued))
        expected = deadlines.forecast(projection, deadline, finish_with_buying, self._now)
        # Without a run time, only tasks that have already run too long say anything of the job's end.
        if not job.snapshot.has_run_time and not (job.snapshot.running and expected.late):
            return Forecast(None, self._now > deadline.due)
        return expected

    def _record_later_demand(
        self,
        job: QueuedJob,
        pool_demands: list[JobDemandInPool],
        later_nodes: Mapping[str, float],
        needed_in_full: set[str],
    ) -> None:
        """Keep what later jobs need, for the next plan to act on. `later_nodes` has their nodes by pool."""
        slots = 0.0
        shares = {}
        for in_pool in pool_demands:
            nodes = later_nodes[in_pool.pool_name]
            slots += nodes * in_pool.tasks_per_node
            shares[in_pool.pool_name] = nodes / max(1, in_pool.totals.node_limit)
        job.memory.later_demand = Demand(whole_nodes(slots), needs_every_node=not needed_in_full.isdisjoint(shares))
        job.memory.needed_later = shares


def _finish_within(purchase: Purchase, all_work: float, work: float) -> float:
    """Return when the purchased nodes will have done `work` out of `all_work`, at a steady pace."""
    if not all_work:
        return math.inf
    return purchase.begins + (purchase.ends - purchase.begins) * work / all_work
