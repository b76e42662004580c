"""Takes a snapshot of the jobs that compete for some pools, has it planned, and hands the plan to the jobs."""

import math
import operator
from collections import deque
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.backends.provider import Context
from poolkeeper.controller.forecasts import Forecasts, QueueOfPool
from poolkeeper.controller.job_table import JobTable
from poolkeeper.controller.pool_queue import PoolQueue
from poolkeeper.controller.sharing import Sharing
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.jobs.admission import UNCHECKED
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.pool_state import JobPoolState
from poolkeeper.jobs.snapshot import JobSnapshot, PlannedSlots, Rank
from poolkeeper.planning import planner
from poolkeeper.planning.deadlines import Deadline
from poolkeeper.planning.snapshot import JobBudget, JobInPool, JobPlan, NodeNeed, PoolCapacity, QueuedJob, QueueSnapshot

# After a plan, planning pauses for this many times as long as the plan took, to limit its share of the CPU.
_PAUSE_FACTOR = 8
# A plan acts on the outcome of the plan before it, so slots could swing to and fro without end. A pool whose jobs make
# no progress gets this many plans in one poll, which is enough to move slots between pools.
_PLANS_WITHOUT_PROGRESS = 8
_CAP_MARGIN = 1.25


@dataclass
class _PoolEntry:
    """What a pool has published, and what the latest plan asks of it."""

    pool_queue: PoolQueue
    capacity: PoolCapacity
    need: NodeNeed = field(default_factory=NodeNeed)
    planned_at: float = -math.inf
    not_before: float = -math.inf
    # What the pool and its jobs looked like when they were last planned for.
    planned_state: object = None
    planned_snapshots: Sequence[JobSnapshot] = ()
    # When the pool last asked for plans although its jobs had made no progress.
    idle_plans_at: deque[float] = field(default_factory=deque)


def needs_plan(job: Job) -> bool:
    """Whether the job needs the planner. Any other job just takes its pool's free slots, in queue order."""
    return job.spec.has_several_pools or job.cap is not None or job.spec.finish_within is not None


class Plans:
    """Keeps the capacity that each pool has published, and runs the planner when a pool's jobs need a new plan."""

    def __init__(self, table: JobTable, sharing: Sharing, context: Context) -> None:
        self._sharing = sharing
        self._table = table
        self._pace = context.pace
        self._clock = context.clock
        # The pools that have published their capacity, by namespace and name.
        self._pools: dict[tuple[str, str], _PoolEntry] = {}

    def publish(self, pool_queue: PoolQueue, capacity: PoolCapacity) -> NodeNeed:
        """Record the pool's capacity, plan again if that is due, and return the nodes that deadlines need there."""
        pool = capacity.pool
        entry = self._pools.setdefault((pool.namespace, pool.name), _PoolEntry(pool_queue, capacity))
        entry.capacity = capacity
        if not any(map(needs_plan, pool_queue.live)):
            entry.need = NodeNeed()
        elif self._is_due(entry):
            self._plan(entry)
        return entry.need

    def withdraw(self, namespace: str, pool_name: str) -> None:
        self._pools.pop((namespace, pool_name), None)

    def estimate_finish(self, tracked: TrackedJob) -> float | None:
        return self._forecasts(self._clock.now()).finish_of(tracked)

    def _forecasts(self, now: float) -> Forecasts:
        return Forecasts(self._table.dependencies, self._queue_of, self._pace, now)

    def _queue_of(self, pool: Pool) -> QueueOfPool | None:
        entry = self._pools.get((pool.namespace, pool.name))
        return QueueOfPool(entry.capacity, entry.pool_queue.live) if entry else None

    def _is_due(self, entry: _PoolEntry) -> bool:
        now = self._clock.steady()
        if now < entry.not_before:
            return False
        while entry.idle_plans_at and entry.idle_plans_at[0] < now - self._pace.poll:
            entry.idle_plans_at.popleft()
        if now - entry.planned_at >= 0.9 * self._pace.poll:
            return True
        snapshots = _snapshots_of(entry)
        if len(entry.idle_plans_at) >= _PLANS_WITHOUT_PROGRESS:
            return _has_progressed(entry.planned_snapshots, snapshots)
        if _state_of(entry) != entry.planned_state or len(snapshots) != len(entry.planned_snapshots):
            return True
        return not all(map(operator.is_, snapshots, entry.planned_snapshots))

    def _plan(self, asking: _PoolEntry) -> None:
        began = self._clock.steady()
        now = self._clock.now()
        entries, jobs = self._competitors(asking)
        ordered = sorted(jobs, key=_queue_rank)
        capacities = {name: entry.capacity for name, entry in entries.items()}
        queued = [_queued(job, jobs[job], entries) for job in ordered]
        use_by_owner = self._sharing.of(asking.capacity.pool.namespace).use_by_owner()
        plan = planner.plan(QueueSnapshot(queued, capacities, self._pace, use_by_owner), now)
        forecasts = self._forecasts(now)
        changed_pools: set[str] = set()
        for job, job_plan in zip(ordered, plan.jobs, strict=True):
            changed_pools.update(_apply(jobs[job], job, job_plan, entries))
            if job.deadline is not None:
                forecasts.update(jobs[job], job, job_plan.forecast)
        ended = self._clock.steady()
        for name, entry in entries.items():
            if entry.need != plan.pools[name]:
                changed_pools.add(name)
            entry.need = plan.pools[name]
            entry.planned_at = began
            entry.not_before = ended + _PAUSE_FACTOR * (ended - began)
            if name in changed_pools and entry is not asking:
                self._table.wake_pool(entry.capacity.pool.namespace, name)
        snapshots = _snapshots_of(asking)
        if _has_progressed(asking.planned_snapshots, snapshots):
            asking.idle_plans_at.clear()
        else:
            asking.idle_plans_at.append(began)
        asking.planned_state = _state_of(asking)
        asking.planned_snapshots = snapshots

    def _competitors(self, first: _PoolEntry) -> tuple[dict[str, _PoolEntry], dict[Job, TrackedJob]]:
        """The pools that are linked to `first` by jobs with several pools, and the jobs of all those pools."""
        namespace = first.capacity.pool.namespace
        entries = {first.pool_queue.name: first}
        jobs: dict[Job, TrackedJob] = {}
        unvisited = [first]
        while unvisited:
            pool_queue = unvisited.pop().pool_queue
            for job in pool_queue.live:
                if job not in jobs:
                    jobs[job] = pool_queue.all[job.ref.uid]
                    for name in job.pool_states:
                        if name not in entries and (entry := self._pools.get((namespace, name))):
                            entries[name] = entry
                            unvisited.append(entry)
        return entries, jobs


def _state_of(entry: _PoolEntry) -> object:
    capacity = entry.capacity
    seen = entry.capacity.seen
    settings = (id(capacity.pool.spec), capacity.fallback_nodes, capacity.has_unhealthy_nodes)
    return settings, seen.nodes, seen.spot_missing, seen.booked, seen.blocked


def _snapshots_of(entry: _PoolEntry) -> list[JobSnapshot]:
    return [job.snapshot(entry.capacity.pool) for job in entry.pool_queue.live]


def _has_progressed(before: Sequence[JobSnapshot], after: Sequence[JobSnapshot]) -> bool:
    """Whether a job has come, gone or been edited, or one of its tasks has started or ended."""
    return len(before) != len(after) or any(
        old.spec is not new.spec or old.unfinished != new.unfinished or len(old.running) != len(new.running)
        for old, new in zip(before, after, strict=True)
    )


def _queue_rank(job: Job) -> Rank:
    """A job is ranked by its deadline if the deadline can get it dedicated nodes in any of its pools."""
    pool_states = job.pool_states.values()
    if len(pool_states) > 1 and job.deadline is not None and _has_dedicated_pool_behind_spot(pool_states):
        return job.rank(deadlines_first=True)
    return min(pool_state.rank for pool_state in pool_states)


def _has_dedicated_pool_behind_spot(pool_states: Iterable[JobPoolState]) -> bool:
    on_spot = [
        pool_state.pool.spec.on_spot for pool_state in pool_states if pool_state.pool and pool_state.pool.traits.boots
    ]
    return any(on_spot) and not all(on_spot)


def _is_ruled_out(pool_state: JobPoolState, tracked: TrackedJob, has_published: bool) -> bool:
    # A pool that is about to look at the job for the first time is waited for.
    if pool_state.blocking_cause and (has_published or pool_state.blocking_cause is not UNCHECKED):
        return True
    if len(tracked.pool_names) == 1:
        return False
    return pool_state.name in tracked.unusable_pools or (pool_state.pool is not None and pool_state.pool.only_watches)


def _queued(job: Job, tracked: TrackedJob, published: Container[str]) -> QueuedJob:
    pools = {}
    for name, pool_state in job.pool_states.items():
        pools[name] = JobInPool(
            pool=pool_state.pool,
            held=len(job.held_in(name)),
            running=job.running_in(name),
            is_ruled_out=_is_ruled_out(pool_state, tracked, name in published),
            is_held_up=bool(pool_state.backend_wait) or pool_state.stale,
        )
    deadline = None if job.deadline is None else Deadline(job.submitted_at, job.deadline)
    usage = job.ledger.usage
    usage_by_pool = usage.parts if usage else {}
    return QueuedJob(job.whole_snapshot(), pools, tracked.planner_memory(), deadline, job.spent, usage_by_pool, job.cap)


def _apply(tracked: TrackedJob, job: Job, plan: JobPlan, published: Mapping[str, _PoolEntry]) -> list[str]:
    """Give the job its plan. Returns the names of the pools in which the job's slots change."""
    if plan.budget:
        job.set_funds(plan.budget.funds, plan.budget.task_costs)
        cap_and_progress = (job.cap, len(job.ledger.succeeded))
        is_blocked = _is_blocked_by_cap(job, plan.budget, was_blocked=tracked.blocked_at == cap_and_progress)
        tracked.blocked_at = cap_and_progress if is_blocked else None
        tracked.planned_cap_wait = _why_cap_blocks(job, plan.budget) if is_blocked else None
    changed = []
    if plan.slots:
        changed = _set_slots(job, plan.slots, published)
    if plan.sample_slots != job.sample_slots:
        job.set_sample_slots(plan.sample_slots)
        changed = [name for name in job.pool_states if name in published]
        for name in changed:
            published[name].pool_queue.rank_again()
    return changed


def _set_slots(job: Job, slots: Mapping[str, PlannedSlots], published: Mapping[str, _PoolEntry]) -> list[str]:
    changed = []
    for name, pool_state in job.pool_states.items():
        # A pool that has yet to be seen keeps what it holds.
        if slots[name] != pool_state.planned and (name in published or pool_state.planned is not None):
            pool_state.planned = slots[name]
            pool_state.snapshot = None
            changed.append(name)
    return changed


def _usable_pools(job: Job, budget: JobBudget) -> list[JobPoolState]:
    return [state for state in job.pool_states.values() if state.name in budget.usable and not state.blocking_cause]


def _is_blocked_by_cap(job: Job, budget: JobBudget, was_blocked: bool) -> bool:
    """`was_blocked` says that the same cap blocked the job in the last plan, and that no task has succeeded since."""
    usable = _usable_pools(job, budget)
    if job.running or not (job.ready or job.submitted) or not usable:
        return False
    if not job.submitted and all(job.funds.tasks_at(pool_state.task_cost) < 1 for pool_state in usable):
        return True
    if budget.dearer_nodes.cost_to_finish is not None:
        # A deadline may yet buy nodes that the cap does pay for.
        return job.deadline is None or job.funds.dedicated_tasks < 1 or not _has_fallback(usable, "ForDeadlines")
    # With WhenShort, a job that can't pay for dedicated nodes asks for spot again and again. It is still waiting.
    return was_blocked and _has_fallback(usable, "WhenShort")


def _has_fallback(pool_states: Iterable[JobPoolState], fallback: str) -> bool:
    return any(state.pool and state.pool.spec.spot.fallback == fallback for state in pool_states)


def _why_cap_blocks(job: Job, budget: JobBudget) -> Cause | None:
    if job.is_capped_by_budget:
        return job.limits.cap_cause
    spent = job.spent
    spending = f"the job has spent {spent:.4g} of its maxCost of {job.spec.max_cost:g}"
    need = f"needs about {budget.cost_to_finish:.4g} more"
    cost_to_finish = budget.cost_to_finish
    if (on_dearer_nodes := budget.dearer_nodes.cost_to_finish) is not None:
        need += f" on its cheapest nodes, which are short, or {on_dearer_nodes:.4g} on dearer ones"
        cost_to_finish = on_dearer_nodes
    elif spent + cost_to_finish <= (job.spec.max_cost or 0):
        need += " on spot nodes, but it waits while its tasks could land on dedicated ones"
        cost_to_finish = max(cost_to_finish, budget.cost_on_dedicated)
    # An estimate can fall short, and a cap that is only just enough would stop the job again.
    enough = math.ceil(spent + _CAP_MARGIN * cost_to_finish)
    enough = max(enough, math.floor(job.spec.max_cost or 0) + 1)
    command = f"poolkeeper set {job.ref.name} -n {job.ref.namespace} --max-cost {enough}"
    return Cause(Reason.MAX_COST_REACHED, f"{spending}, and {need}; to go on, raise maxCost: {command}")
