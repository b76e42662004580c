"""Keeps a pool's spend in step with its jobs' costs, in each pass. `jobs/cost.py` has the rules."""

import heapq
import math
from dataclasses import dataclass
from datetime import datetime

from poolkeeper.api.conditions import timestamp
from poolkeeper.api.pool_status import Cost, RecentJob
from poolkeeper.backends.provider import Context
from poolkeeper.controller import pool_metrics
from poolkeeper.controller.pool_queue import PoolQueue
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.controller.tracked_pool import TrackedPool
from poolkeeper.controller.usage_meter import UsageMeter
from poolkeeper.jobs import cost
from poolkeeper.jobs.cost import NodesOfJob, NodeTime, NodeUse, Used
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.pool import Billing, Pool
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.jobs.usage import without_float_error
from poolkeeper.planning import node_time
from poolkeeper.planning.node_time import Gap, NodeCount
from poolkeeper.planning.observation import Observation, nodes_wanted_by

# A pool that has not been observed for this many polls may have changed its size more than once.
_POLLS_IN_A_GAP = 6
# A job's cost changes all the time. A change of cost alone is saved once it exceeds this fraction, and at most once in
# this many polls.
_GROWTH_WORTH_SAVING = 0.01
_POLLS_BETWEEN_SAVES = 3
# The pool's status has room for this many jobs. After a kill, the last minute of any other job can be missing from the
# pool's spend.
_MAX_RECENT_JOBS = 64
# After `scaleDownAfter` plus this many evaluations of the formula, a job is no longer charged for idle nodes.
_EVALUATIONS_TO_LEAVE = 6


@dataclass(slots=True)
class _OpenJob:
    """A job that may still be charged in this pool."""

    tracked: TrackedJob
    job: Job
    # How much of the job's cost here is included in the pool's spend. None until any has been.
    counted: float | None
    # The nodes that the job is charged for, and when it last wanted any.
    held: float
    wanted_at: float
    # How many nodes it wanted then. They may boot after it has stopped wanting them.
    wanted: float = 0.0
    # The job's cost when it was last marked for saving, and when that was.
    saved: float = 0.0
    saved_at: float = 0.0


class PoolAccount:
    """Meters one pool's node time, adds it to the pool's spend, and divides boots and idle time among the jobs."""

    def __init__(
        self, tracked: TrackedPool, pool: Pool, pool_queue: PoolQueue, meter: UsageMeter, context: Context
    ) -> None:
        self._meter = meter
        self._pool = pool
        self._pool_queue = pool_queue
        self._pace = context.pace
        self._clock = context.clock
        self._metric = pool_metrics.NodeSeconds(tracked.ref)
        self._open: dict[str, _OpenJob] = {}
        self._last_count: NodeCount | None = None
        # When the pool was first seen again, while its jobs are still being read after a gap.
        self._gap_ended: float | None = None
        self._kept_until = 0.0
        self._resume()

    def _resume(self) -> None:
        stored = self._pool.status.cost
        if not (stored and stored.metered_at):
            return
        at = datetime.fromisoformat(stored.metered_at).timestamp()
        self._last_count = NodeCount(at, stored.spot_nodes or 0, stored.dedicated_nodes or 0, stored.min_nodes or 0)
        for uid, recent in (stored.recent_jobs or {}).items():
            if (tracked := self._pool_queue.all.get(uid)) and tracked.job:
                self._open[uid] = _OpenJob(tracked, tracked.job, recent.cost, recent.nodes, at)

    @property
    def nodes_by_job(self) -> dict[str, float]:
        """The number of nodes that each job is charged for, by the job's uid."""
        return {uid: open_job.held for uid, open_job in self._open.items() if open_job.held}

    def update(self, seen: Observation) -> None:
        """Call this in each pass, once the backend has reported its task events."""
        pool = self._pool
        now = self._clock.now()
        count = NodeCount(now, seen.nodes.spot.billed, seen.nodes.dedicated.billed, pool.spec.min_nodes)
        jobs = self._jobs_in_order(now)
        if pool.traits.billing is Billing.SHARED_NODES and self._awaits_tries(jobs, seen, now):
            return
        charges = [open_job.job.collect_charges(pool, now) for open_job in jobs]
        grown = sum(self._growth(open_job, charged.amount) for open_job, charged in zip(jobs, charges, strict=True))
        pools_own_cost = 0.0
        if pool.traits.billing is Billing.SHARED_NODES:
            time = self._node_time(count, seen, charges)
            spend = cost.cost_of(pool.spec, time)
            saving = cost.saving_of(pool.spec, time)
            pools_own_cost = self._divide(spend - grown, time, jobs, charges, seen, now)
        else:
            spend = grown
            spot_seconds = sum(charged.spot_seconds for charged in charges)
            dedicated_seconds = sum(charged.dedicated_seconds for charged in charges)
            correction = cost.time_for(pool.spec, grown - sum(charged.amount for charged in charges))
            time = NodeTime(spot_seconds, dedicated_seconds).plus(correction)
            saving = sum(charged.saving for charged in charges) + cost.saving_of(pool.spec, correction)
        self._last_count = count
        self._metric.add(time)
        for open_job in jobs:
            self._meter.count_job(open_job.tracked, open_job.job, pool.name)
            self._save_cost_if_due(open_job, now)
        own_before = self._own_use()
        self._record(spend, saving, pools_own_cost, time, count)
        self._meter.count_pool(pool, own_before, self._own_use())

    def _own_use(self) -> Used:
        total = self._pool.status.cost
        return Used(0.0, total.own or 0.0, total.own_saving or 0.0) if total else Used()

    def _saving_on(self, amount: float, time: NodeTime) -> float:
        """The saving that goes with a part of the cost of `time`."""
        spend = cost.cost_of(self._pool.spec, time)
        return amount * cost.saving_of(self._pool.spec, time) / spend if spend else 0.0

    def _jobs_in_order(self, now: float) -> list[_OpenJob]:
        """Refresh and return the open jobs in queue order. Jobs that have ended or gone come last."""
        pool_uid = self._pool.uid
        earlier = self._open
        self._open = {}
        for job in self._pool_queue.live:
            uid = job.ref.uid
            known = earlier.pop(uid, None)
            if known and known.job is job:
                self._open[uid] = known
            elif pool_uid in job.ledger.shares or job.snapshot(self._pool).slots:
                self._open[uid] = _OpenJob(self._pool_queue.all[uid], job, None, 0.0, now)
        self._open |= earlier
        return list(self._open.values())

    def _is_gap(self, now: float) -> bool:
        return self._last_count is not None and now - self._last_count.at > _POLLS_IN_A_GAP * self._pace.poll

    def _awaits_tries(self, jobs: list[_OpenJob], seen: Observation, now: float) -> bool:
        """Whether to put off metering until the jobs' tries are read.

        After a gap in observation, only the tries show how many nodes there were.
        """
        if not self._is_gap(now):
            self._gap_ended = None
            return False
        if self._gap_ended is None:
            self._gap_ended = now
            self._kept_until = seen.kept_until
        name = self._pool.name
        with_tasks = [open_job.job for open_job in jobs if open_job.job.held_in(name) and not open_job.job.finished]
        waited = now - self._gap_ended
        # A try that is reported a pass late would have been charged to the other jobs as idle time.
        is_unread = any(
            waited < self._pace.poll or job.pool_states[name].stale or self._pool_queue.is_being_checked(job.ref.uid)
            for job in with_tasks
        )
        return is_unread and waited < self._pace.boot

    def _growth(self, open_job: _OpenJob, collected: float) -> float:
        """The job's cost that is not yet in the pool's spend.

        After a kill, the job's ledger may be ahead of the pool's status, or behind it.
        """
        if open_job.counted is None:
            return collected
        return open_job.job.cost_in(self._pool.name) - open_job.counted

    def _node_time(self, count: NodeCount, seen: Observation, charges: list[cost.Charges]) -> NodeTime:
        before = self._last_count
        pace = self._pace
        spec = self._pool.spec
        if before is None:
            return NodeTime()
        if not self._is_gap(count.at):
            return node_time.while_watched(before, count)
        uses: dict[str, NodeUse] = {}
        for charged in charges:
            for node, use in charged.node_uses.items():
                cost.add_use(uses, node, use)
        linger = spec.scale_down_after + pace.sample_lag / 2 + pace.evaluation / 2
        preemptions = sorted(at for charged in charges for at in charged.preemptions if at > before.at)
        boot = pace.boot_in(self._pool.status)
        gap = Gap(uses.values(), preemptions, seen.steady_since, self._kept_until, boot, linger)
        return node_time.across_gap(spec, before, count, gap)

    def _divide(
        self,
        overhead: float,
        time: NodeTime,
        jobs: list[_OpenJob],
        charges: list[cost.Charges],
        seen: Observation,
        now: float,
    ) -> float:
        """Charge each job its fraction of the overhead, and return the amount that is left to the pool."""
        pool = self._pool
        if self._last_count is None or now <= self._last_count.at:
            return 0.0
        began = self._last_count.at
        idle_limit = pool.spec.scale_down_after + _EVALUATIONS_TO_LEAVE * self._pace.evaluation
        nodes_of_jobs = []
        for open_job, charged in zip(jobs, charges, strict=True):
            wanted = 0.0
            if not (open_job.job.finished or open_job.tracked.gone):
                wanted = _nodes_open_to(open_job.job.snapshot(pool), seen)
            busy = max(0.0, charged.node_time.total) / (now - began)
            idle_for = began - open_job.wanted_at
            held = open_job.held if idle_for < idle_limit else 0.0
            if not (wanted or busy) and idle_for < self._pace.evaluation + self._pace.boot:
                held = max(held, open_job.wanted)
            nodes_of_jobs.append(NodesOfJob(busy, wanted, held))
            if wanted or busy:
                open_job.wanted_at = now
                open_job.wanted = wanted
        mean_nodes = time.total / (now - began)
        split = cost.split_nodes(mean_nodes, self._last_count.min_nodes, seen.foreign_nodes, nodes_of_jobs)
        for open_job, held, fraction in zip(jobs, split.held, split.jobs_shares, strict=True):
            open_job.held = held
            if fraction and pool.spec.prices:
                amount = overhead * fraction
                open_job.job.account.charge_overhead(pool, amount, self._saving_on(amount, time))
        return overhead * split.pools_share

    def _save_cost_if_due(self, open_job: _OpenJob, now: float) -> None:
        job = open_job.job
        is_closed = (job.finished or open_job.tracked.gone) and not open_job.held
        open_job.counted = job.cost_in(self._pool.name)
        unsaved = abs(open_job.counted - open_job.saved)
        may_save_again = now - open_job.saved_at >= _POLLS_BETWEEN_SAVES * self._pace.poll
        is_due = may_save_again and unsaved > _GROWTH_WORTH_SAVING * open_job.counted
        if unsaved and (is_due or not open_job.held) and not open_job.tracked.gone and (may_save_again or is_closed):
            open_job.saved = open_job.counted
            open_job.saved_at = now
            job.mark_cost_changed()
            open_job.tracked.report()
        if is_closed:
            self._meter.save_soon()
            del self._open[job.ref.uid]

    def _record(self, spend: float, saving: float, pools_own_cost: float, time: NodeTime, count: NodeCount) -> None:
        spec = self._pool.spec
        status = self._pool.status
        if spec.prices is None and not spend:
            if status.cost:
                # Prices that come back don't apply to the time without them.
                status.cost.metered_at = None
            return
        if status.cost is None:
            status.cost = Cost()
        total = status.cost
        charged = [(uid, open_job) for uid, open_job in self._open.items() if open_job.counted or open_job.held]
        recent = heapq.nlargest(_MAX_RECENT_JOBS, charged, key=lambda pair: (pair[1].held, pair[1].counted))
        recent_jobs = {
            uid: RecentJob(cost=open_job.counted or 0.0, nodes=open_job.held) for uid, open_job in recent
        } or None
        has_nodes = self._pool.traits.billing is Billing.SHARED_NODES and bool(count.spot or count.dedicated)
        if total.metered_at and not (spend or has_nodes or recent_jobs != total.recent_jobs):
            # An idle pool's status is left as it is.
            return
        total.spend = max(0.0, without_float_error(total.spend + spend))
        total.own = without_float_error((total.own or 0.0) + pools_own_cost)
        own_saving = (total.own_saving or 0.0) + self._saving_on(pools_own_cost, time)
        total.own_saving = without_float_error(own_saving) or None
        total.saving = without_float_error(total.saving + saving)
        total.metered_at = timestamp(count.at)
        total.spot_nodes = count.spot or None
        total.dedicated_nodes = count.dedicated or None
        total.min_nodes = count.min_nodes or None
        total.recent_jobs = recent_jobs


def _nodes_open_to(snapshot: JobSnapshot, seen: Observation) -> float:
    """A job doesn't pay for the boot or the idle time of nodes that it is kept off."""
    wanted = nodes_wanted_by(snapshot, seen)
    if math.isinf(snapshot.fair_slots):
        return wanted
    within_limit = seen.packing.nodes_for(snapshot.task.base_request, int(snapshot.fair_slots))
    return min(wanted, within_limit + seen.nodes.spot.booting)
