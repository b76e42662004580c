"""Keeps a pool's spend in step with its jobs' costs, in each pass. `jobs/cost.py` has the rules."""

import heapq
from dataclasses import dataclass
from datetime import datetime

from poolkeeper.api.conditions import timestamp
from poolkeeper.api.pool_status import Cost, RecentJob
from poolkeeper.backends.provider import Context
from poolkeeper.controller import pool_metrics
from poolkeeper.controller.pool_queue import PoolQueue
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.controller.tracked_pool import TrackedPool
from poolkeeper.jobs import cost
from poolkeeper.jobs.cost import NodesOfJob, NodeTime, NodeUse
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.pool import Billing, Pool
from poolkeeper.planning import node_time
from poolkeeper.planning.node_time import Gap, NodeCount
from poolkeeper.planning.observation import Observation, nodes_wanted_by

# A pool that has not been seen for so many polls may have changed its size more than once.
_POLLS_IN_A_GAP = 6
# A job's cost moves all the time. By itself it earns a write once it has grown by this share, after so many polls.
_GROWTH_WORTH_SAVING = 0.01
_POLLS_BETWEEN_SAVES = 3
# The status has room for so many jobs. In a kill, another job's last minute can be left out of the pool's spend.
_MOST_RECENT_JOBS = 64
# After `scaleDownAfter` and so many runs of the formula, idle nodes are no longer a job's doing.
_EVALUATIONS_TO_LEAVE = 6


@dataclass(slots=True)
class _OpenJob:
    """A job that may still be charged in this pool."""

    tracked: TrackedJob
    job: Job
    # Its cost here, as far as that is in the pool's spend. None until it first is.
    counted: float | None
    # The nodes that it is charged for, and when it last wanted any.
    held: float
    wanted_at: float
    saved: float = 0.0
    saved_at: float = 0.0


class PoolAccount:
    def __init__(self, tracked: TrackedPool, pool: Pool, pool_queue: PoolQueue, context: Context) -> None:
        self._pool, self._pool_queue = pool, pool_queue
        self._pace, self._clock = context.pace, context.clock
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
        """Those that each job is charged for, by uid."""
        return {uid: each.held for uid, each in self._open.items() if each.held}

    def update(self, seen: Observation) -> None:
        """Call it once the backend has reported what happened to the tasks."""
        pool, now = self._pool, self._clock.now()
        count = NodeCount(now, seen.nodes.spot.billed, seen.nodes.dedicated.billed, pool.spec.min_nodes)
        jobs = self._jobs_in_order(now)
        if pool.traits.billing is Billing.SHARED_NODES and self._awaits_tries(jobs, seen, now):
            return
        charges = [each.job.collect_charges(pool, now) for each in jobs]
        grown = sum(self._growth(each, charged.amount) for each, charged in zip(jobs, charges, strict=True))
        own = 0.0
        if pool.traits.billing is Billing.SHARED_NODES:
            time = self._node_time(count, seen, charges)
            spend = cost.cost_of(pool.spec, time)
            own = self._divide(spend - grown, time, jobs, charges, seen, now)
        else:
            time = NodeTime(sum(each.spot_seconds for each in charges), sum(each.dedicated_seconds for each in charges))
            spend = grown
            time = time.plus(cost.time_for(pool.spec, grown - sum(each.amount for each in charges)))
        self._last_count = count
        self._metric.add(time)
        for each in jobs:
            self._settle(each, now)
        self._record(spend, own, time, count)

    def _jobs_in_order(self, now: float) -> list[_OpenJob]:
        """Those that have ended or gone come last."""
        pool_uid, earlier = self._pool.uid, self._open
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
        """After a gap, only the tries show how many nodes there were."""
        if not self._is_gap(now):
            self._gap_ended = None
            return False
        if self._gap_ended is None:
            self._gap_ended = now
            self._kept_until = seen.kept_until
        name = self._pool.name
        unread = (each for each in jobs if each.job.held_in(name) and not each.job.finished)
        is_unread = any(
            each.job.pool_states[name].stale or self._pool_queue.is_being_checked(each.job.ref.uid) for each in unread
        )
        return is_unread and now - self._gap_ended < self._pace.boot

    def _growth(self, each: _OpenJob, collected: float) -> float:
        """After a kill, the job's ledger may be ahead of the pool's status, or behind it."""
        return collected if each.counted is None else each.job.cost_in(self._pool.name) - each.counted

    def _node_time(self, count: NodeCount, seen: Observation, charges: list[cost.Charges]) -> NodeTime:
        before, pace, spec = self._last_count, self._pace, self._pool.spec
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
        """Charges the jobs their shares, and returns the pool's own."""
        pool = self._pool
        if self._last_count is None or now <= self._last_count.at:
            return 0.0
        began = self._last_count.at
        patience = pool.spec.scale_down_after + _EVALUATIONS_TO_LEAVE * self._pace.evaluation
        parts = []
        for each, charged in zip(jobs, charges, strict=True):
            wanted = 0.0
            if not (each.job.finished or each.tracked.gone):
                wanted = nodes_wanted_by(each.job.snapshot(pool), seen)
            busy = max(0.0, charged.node_time.total) / (now - began)
            parts.append(NodesOfJob(busy, wanted, each.held if began - each.wanted_at < patience else 0.0))
            if wanted or busy:
                each.wanted_at = now
        split = cost.split_nodes(time.total / (now - began), self._last_count.min_nodes, seen.foreign_nodes, parts)
        for each, held, share in zip(jobs, split.held, split.jobs_shares, strict=True):
            each.held = held
            if share and pool.spec.prices:
                each.job.charge_overhead(pool, overhead * share)
        return overhead * split.pools_share

    def _settle(self, each: _OpenJob, now: float) -> None:
        job = each.job
        is_closed = (job.finished or each.tracked.gone) and not each.held
        each.counted = job.cost_in(self._pool.name)
        unsaved = abs(each.counted - each.saved)
        has_rested = now - each.saved_at >= _POLLS_BETWEEN_SAVES * self._pace.poll
        is_due = has_rested and unsaved > _GROWTH_WORTH_SAVING * each.counted
        if unsaved and (is_due or not each.held) and not each.tracked.gone and (has_rested or is_closed):
            each.saved, each.saved_at = each.counted, now
            job.mark_cost_changed()
            each.tracked.report()
        if is_closed:
            del self._open[job.ref.uid]

    def _record(self, spend: float, own: float, time: NodeTime, count: NodeCount) -> None:
        spec, status = self._pool.spec, self._pool.status
        if spec.prices is None:
            if status.cost:
                # Prices that come back don't apply to the time without them.
                status.cost.metered_at = None
            return
        total = status.cost = status.cost or Cost()
        charged = [(uid, each) for uid, each in self._open.items() if each.counted or each.held]
        recent = heapq.nlargest(_MOST_RECENT_JOBS, charged, key=lambda pair: (pair[1].held, pair[1].counted))
        recent_jobs = {uid: RecentJob(cost=each.counted or 0.0, nodes=each.held) for uid, each in recent} or None
        has_nodes = self._pool.traits.billing is Billing.SHARED_NODES and bool(count.spot or count.dedicated)
        if total.metered_at and not (spend or has_nodes or recent_jobs != total.recent_jobs):
            # An idle pool's status is left as it is.
            return
        total.spend += spend
        total.own = (total.own or 0.0) + own
        total.saving += cost.saving_of(spec, time)
        total.metered_at = timestamp(count.at)
        total.spot_nodes, total.dedicated_nodes = count.spot or None, count.dedicated or None
        total.min_nodes = count.min_nodes or None
        total.recent_jobs = recent_jobs
