"""Shares one namespace's pools among its owners, and holds its jobs to its quotas."""

import asyncio
import math
from collections.abc import Callable
from typing import NamedTuple

from poolkeeper.api.conditions import ConditionType
from poolkeeper.backends.provider import Context
from poolkeeper.controller.owner_metrics import OwnerMetrics
from poolkeeper.controller.pool_queue import PoolQueue
from poolkeeper.controller.quota_division import QuotaDivider
from poolkeeper.controller.tracked import Tracked
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.controller.tracked_quota import TrackedQuota
from poolkeeper.controller.usage_meter import UsageMeter
from poolkeeper.controller.usage_store import UsageStore
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.job_limits import NO_LIMITS
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import Standing
from poolkeeper.planning import fair_share, queue_limits, quotas
from poolkeeper.planning.fair_share import RecentUse, SlotClaim
from poolkeeper.planning.node_supply import NodeSupply
from poolkeeper.planning.observation import Observation

# After a division, the next one waits for this many times as long as it took, to limit their share of the CPU.
_PAUSE_FACTOR = 8


class _PublishedPool(NamedTuple):
    queue: PoolQueue
    supply: NodeSupply
    # The nodes that the pool can get, as far as is known.
    nodes: float


class NamespaceSharing:
    """Keeps a namespace's quotas, usage and owners, and gives each job its standing, its limits and its fair slots."""

    def __init__(
        self, namespace: str, store: UsageStore, context: Context, find: Callable[[str], Tracked | None]
    ) -> None:
        self._clock = context.clock
        self._pace = context.pace
        self.quotas: dict[str, TrackedQuota] = {}
        self.metrics = OwnerMetrics(namespace)
        self.meter = UsageMeter(store, context, self.quotas, find, self.metrics)
        self._pools: dict[str, _PublishedPool] = {}
        # The unfinished jobs, including those of pools that have had no pass yet.
        self._jobs: dict[Job, TrackedJob] = {}
        # Every owner that has been seen since the operator started.
        self._standings: dict[str, Standing] = {}
        self._divider = QuotaDivider(self.quotas, self.meter, context.pace)
        self._not_before = -math.inf
        self._timer: asyncio.TimerHandle | None = None

    @property
    def has_several_owners(self) -> bool:
        return len(self._standings) > 1

    def match(self, tracked: TrackedJob, job: Job) -> None:
        """Find the quotas that apply to a job."""
        first_labels = job.ledger.first_labels or {}
        matching = {
            name: quota.spec
            for name, quota in self.quotas.items()
            if quota.matches(tracked.owner, tracked.labels) or quota.matches(tracked.owner, first_labels)
        }
        specs = {name: spec for name, spec in matching.items() if spec}
        tracked.quota_names = tuple(matching)
        priorities = ((spec.max_priority, name) for name, spec in specs.items() if spec.max_priority is not None)
        tracked.max_priority = min(priorities, default=None)
        job.set_has_budget(any(spec.budget for spec in specs.values()))

    def admit(self, tracked: TrackedJob, job: Job) -> None:
        """Give an unfinished job its standing. If it or its quotas have changed, hold it until the next division."""
        if job.finished:
            self._jobs.pop(job, None)
            return
        self._jobs[job] = tracked
        standing = self._standings.setdefault(tracked.owner, Standing(owner=len(self._standings)))
        if standing != job.standing:
            job.set_standing(standing)
        matching = [self.quotas[name] for name in tracked.quota_names]
        if not matching:
            job.set_limits(NO_LIMITS)
            tracked.divided_for = None
            return
        versions = (
            job.ref,
            tracked.generation,
            job.ledger.total,
            *((quota.ref.uid, quota.generation) for quota in matching),
        )
        if versions != tracked.divided_for:
            tracked.divided_for = versions
            job.set_limits(job.limits._replace(slots=0))
        # A job that was there before its quota was made or lowered only waits.
        if ConditionType.ADMITTED not in tracked.conditions and not job.submitted:
            self._fail_if_too_large(job, matching)

    def remove(self, job: Job) -> None:
        self._jobs.pop(job, None)

    def _fail_if_too_large(self, job: Job, matching: list[TrackedQuota]) -> None:
        cores = job.task.base_request.cores
        for quota in matching:
            max_cores = quota.spec.max_cores if quota.spec else None
            if max_cores is not None and (cause := quotas.why_never_fits(quota.ref.name, max_cores, cores)):
                job.stop(cause)

    def publish(self, queue: PoolQueue, pool: Pool, seen: Observation) -> None:
        """Call this in each pass, before the pool is planned."""
        known = self._pools.get(pool.name)
        if known is None:
            queue.rank_again()
        supply = known.supply if known else NodeSupply(self._pace)
        has_deadlines = bool(self.quotas) and any(job.spec.finish_within for job in queue.live)
        self._pools[pool.name] = _PublishedPool(
            queue, supply, supply.nodes(pool, seen, has_deadlines, self._clock.now())
        )
        weights = [quota.spec.weight for quota in self.quotas.values() if quota.spec and quota.spec.weight]
        pool.weight = min(weights, default=1.0)
        owners = self._recent_use().keys() | {queue.all[job.ref.uid].owner for job in queue.live[:1]}
        pool.recent_owners = len(owners) if any(owners) else 0
        if self.quotas:
            for job in queue.live:
                pool_state = job.pool_states[pool.name]
                pool_state.slots_taken = seen.slots_by_job.get(job.ref.uid)
                pool_state.cores_taken = seen.cores_by_job.get(job.ref.uid, 0.0)
        if self.quotas or self.has_several_owners:
            self._divide_when_due(asking=queue)

    def withdraw(self, pool_name: str) -> None:
        self._pools.pop(pool_name, None)

    def _recent_use(self) -> dict[str, RecentUse]:
        record = self.meter.record
        return record.accounts.recent_use if record else {}

    def _divide_when_due(self, asking: PoolQueue | None = None) -> None:
        began = self._clock.steady()
        if began < self._not_before:
            if self._timer is None:
                self._timer = asyncio.get_running_loop().call_at(self._not_before, self._divide_after_pause)
            return
        jobs = {job: tracked for job, tracked in self._jobs.items() if not job.finished}
        changed = self._update_standings(jobs)
        if self.quotas:
            nodes_by_pool = {name: entry.nodes for name, entry in self._pools.items()}
            pools = [entry.queue.pool for entry in self._pools.values() if entry.queue.pool]
            changed |= self._divider.divide(jobs, pools, nodes_by_pool, self._clock.now())
        for name in sorted(changed):
            if (entry := self._pools.get(name)) and entry.queue is not asking and entry.queue.wake:
                entry.queue.wake()
        ended = self._clock.steady()
        self._not_before = ended + _PAUSE_FACTOR * (ended - began)

    def _divide_after_pause(self) -> None:
        self._timer = None
        self._not_before = -math.inf
        self._divide_when_due()

    def _update_standings(self, jobs: dict[Job, TrackedJob]) -> set[str]:
        """Returns the names of the pools whose queues have a new order."""
        if not self.has_several_owners:
            return set()
        now = self._clock.now()
        recent_use = self._recent_use()
        for owner, standing in self._standings.items():
            self._standings[owner] = standing._replace(level=recent_use.get(owner, RecentUse()).level(now))
        changed: set[str] = set()
        for job, tracked in jobs.items():
            if (standing := self._standings.get(tracked.owner, job.standing)) != job.standing:
                job.set_standing(standing)
                changed.update(job.pool_states)
        for name in changed & self._pools.keys():
            self._pools[name].queue.rank_again()
        return changed

    def use_by_owner(self) -> dict[int, float]:
        """See `QueueSnapshot.use_by_owner`."""
        if not self.has_several_owners:
            return {}
        now = self._clock.now()
        recent_use = self._recent_use()
        return {
            standing.owner: recent_use.get(owner, RecentUse()).value(now) for owner, standing in self._standings.items()
        }

    def set_fair_slots(self, queue: PoolQueue, pool: Pool, seen: Observation, nodes: float) -> None:
        """Divide `nodes` among the owners of the pool's jobs, and keep a cloud's own queue from undoing the order."""
        unblocked = (job.snapshot(pool) for job in queue.live if job.ref.uid not in seen.blocked)
        snapshots = [snapshot for snapshot in unblocked if snapshot.slots]
        slots_by_job = {}
        if self.has_several_owners:
            claims = [SlotClaim.of(snapshot, seen.packing, snapshot.slots) for snapshot in snapshots]
            slots_by_job = fair_share.fair_slots(claims, nodes, pool.node.cores, self.use_by_owner())
        if pool.traits.has_shared_queue:
            buys_for_deadlines = pool.spec.spot.fallback == "ForDeadlines"
            slots_by_job = queue_limits.slots_by_job(snapshots, slots_by_job, seen, nodes, buys_for_deadlines)
        for job in queue.live:
            pool_state = job.pool_states[pool.name]
            if (slots := slots_by_job.get(job.ref.uid, math.inf)) != pool_state.fair_slots:
                pool_state.fair_slots = slots
                pool_state.snapshot = None

    def report_quotas(self) -> None:
        """Divide the quotas again, since time alone can lift a limit, and show the outcome in their statuses."""
        if not self.quotas:
            return
        self._divide_when_due()
        record = self.meter.record
        for name, quota in self.quotas.items():
            spend = record.accounts.quotas.get(name) if record else None
            quota.report(self._divider.jobs_matched[name], self._divider.running_cores[name], spend, self._clock.now())

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
