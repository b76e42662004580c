"""Takes a snapshot of the jobs that compete for some pools, has it planned, and hands the plan to the jobs."""

import math
import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.backends.kind import Ports
from poolkeeper.controller.forecasts import Forecasts
from poolkeeper.controller.job_table import JobTable
from poolkeeper.controller.roster import Roster
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.jobs.allotment import UNCHECKED
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.offer import Offer, PlannedSlots, Rank
from poolkeeper.jobs.seat import Seat
from poolkeeper.planning import planner
from poolkeeper.planning.deadlines import Deadline
from poolkeeper.planning.snapshot import JobBudget, JobInPool, JobPlan, NodeNeed, PoolCapacity, QueuedJob, QueueSnapshot

# Planning takes at most one part in so many of the operator's time.
_REST_FACTOR = 8


@dataclass
class _PoolEntry:
    """What a pool has published, and what the latest plan asks of it."""

    roster: Roster
    capacity: PoolCapacity
    need: NodeNeed = field(default_factory=NodeNeed)
    planned_at: float = -math.inf
    rests_until: float = -math.inf
    # What the pool and its jobs looked like when they were last planned for.
    planned_state: object = None
    planned_offers: Sequence[Offer] = ()


def needs_plan(job: Job) -> bool:
    """Any other job just takes what its pool has, in its turn."""
    return job.spec.is_rationed or job.spec.finish_within is not None


class Plans:
    def __init__(self, table: JobTable, ports: Ports) -> None:
        self._table = table
        self._pace, self._clock = ports.pace, ports.clock
        # By namespace and name.
        self._pools: dict[tuple[str, str], _PoolEntry] = {}

    def publish(self, roster: Roster, capacity: PoolCapacity) -> NodeNeed:
        """Plans again if that is due, and returns what deadlines ask of the pool."""
        pool = capacity.pool
        entry = self._pools.setdefault((pool.namespace, pool.name), _PoolEntry(roster, capacity))
        entry.capacity = capacity
        if not any(map(needs_plan, roster.live)):
            entry.need = NodeNeed()
        elif self._is_due(entry):
            self._plan(entry)
        return entry.need

    def withdraw(self, namespace: str, pool_name: str) -> None:
        self._pools.pop((namespace, pool_name), None)

    def _is_due(self, entry: _PoolEntry) -> bool:
        now = self._clock.steady()
        if now < entry.rests_until:
            return False
        if now - entry.planned_at >= 0.9 * self._pace.poll or _state_of(entry) != entry.planned_state:
            return True
        offers = _offers_of(entry)
        return len(offers) != len(entry.planned_offers) or not all(map(operator.is_, offers, entry.planned_offers))

    def _plan(self, asking: _PoolEntry) -> None:
        began, now = self._clock.steady(), self._clock.now()
        entries, jobs = self._competitors(asking)
        ordered = sorted(jobs, key=_queue_rank)
        capacities = {name: entry.capacity for name, entry in entries.items()}
        plan = planner.plan(
            QueueSnapshot([_queued(job, jobs[job], entries) for job in ordered], capacities, self._pace), now
        )
        forecasts = Forecasts(self._table.dependencies, self._pace, now)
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
            entry.rests_until = ended + _REST_FACTOR * (ended - began)
            if name in changed_pools and entry is not asking:
                self._table.wake_pool(entry.capacity.pool.namespace, name)
        asking.planned_state = _state_of(asking)
        asking.planned_offers = _offers_of(asking)

    def _competitors(self, first: _PoolEntry) -> tuple[dict[str, _PoolEntry], dict[Job, TrackedJob]]:
        """The pools that are linked to this one by jobs that have several, and the jobs of them all."""
        namespace = first.capacity.pool.namespace
        entries = {first.roster.name: first}
        jobs: dict[Job, TrackedJob] = {}
        unvisited = [first]
        while unvisited:
            roster = unvisited.pop().roster
            for job in roster.live:
                if job not in jobs:
                    jobs[job] = roster.all[job.ref.uid]
                    for name in job.seats:
                        if name not in entries and (entry := self._pools.get((namespace, name))):
                            entries[name] = entry
                            unvisited.append(entry)
        return entries, jobs


def _state_of(entry: _PoolEntry) -> object:
    capacity, seen = entry.capacity, entry.capacity.seen
    pool_state = (id(capacity.pool.spec), capacity.fallback_nodes, capacity.has_unhealthy_nodes)
    return pool_state, seen.nodes, seen.spot_missing, seen.booked, seen.blocked


def _offers_of(entry: _PoolEntry) -> list[Offer]:
    return [job.offer(entry.capacity.pool) for job in entry.roster.live]


def _queue_rank(job: Job) -> Rank:
    """A job goes by its deadline if that can buy it nodes in any of its pools."""
    seats = job.seats.values()
    if len(seats) > 1 and job.deadline is not None and _has_dedicated_pool_behind_spot(seats):
        return job.rank(deadlines_first=True)
    return min(seat.rank for seat in seats)


def _has_dedicated_pool_behind_spot(seats: Iterable[Seat]) -> bool:
    capacities = [seat.pool.spec.on_spot for seat in seats if seat.pool and seat.pool.traits.boots]
    return any(capacities) and not all(capacities)


def _is_ruled_out(seat: Seat, tracked: TrackedJob, has_published: bool) -> bool:
    if seat.obstacle:
        # A pool that is about to look at the job for the first time is waited for.
        return has_published or seat.obstacle is not UNCHECKED
    if len(tracked.pool_names) == 1:
        return False
    return seat.name in tracked.unusable_pools or (seat.pool is not None and seat.pool.only_watches)


def _queued(job: Job, tracked: TrackedJob, published: Container[str]) -> QueuedJob:
    pools = {}
    for name, seat in job.seats.items():
        pools[name] = JobInPool(
            pool=seat.pool,
            held=len(job.held_in(name)),
            running=job.running_in(name),
            is_ruled_out=_is_ruled_out(seat, tracked, name in published),
            is_held_up=bool(seat.backend_wait) or seat.stale,
        )
    deadline = None if job.deadline is None else Deadline(job.submitted_at, job.deadline)
    usage = job.ledger.usage
    spent, parts = (sum(usage.spend.values()), usage.parts) if usage else (0.0, {})
    return QueuedJob(job.whole_offer(), pools, tracked.planner_memory(), deadline, spent, parts)


def _apply(tracked: TrackedJob, job: Job, plan: JobPlan, published: Mapping[str, _PoolEntry]) -> list[str]:
    """Returns the pools in which its slots change."""
    if plan.budget:
        job.set_funds(plan.budget.funds, plan.budget.task_costs)
        tracked.cap_wait = _why_cap_holds(job, plan.budget)
    changed = _set_slots(job, plan.slots, published) if plan.slots else []
    if plan.sample_slots != job.sample_slots:
        job.set_sample_slots(plan.sample_slots)
        changed = [name for name in job.seats if name in published]
        for name in changed:
            published[name].roster.rank_again()
    return changed


def _set_slots(job: Job, slots: Mapping[str, PlannedSlots], published: Mapping[str, _PoolEntry]) -> list[str]:
    changed = []
    for name, seat in job.seats.items():
        # A pool that has yet to be seen keeps what it holds.
        if slots[name] != seat.planned and (name in published or seat.planned is not None):
            seat.planned = slots[name]
            seat.offer = None
            changed.append(name)
    return changed


def _why_cap_holds(job: Job, budget: JobBudget) -> Cause | None:
    usable = [seat for seat in job.seats.values() if seat.name in budget.task_costs and not seat.obstacle]
    if job.submitted or not (job.ready and usable) or any(job.funds.tasks_at(seat.task_cost) >= 1 for seat in usable):
        return None
    spent = sum(map(job.cost_in, job.seats))
    figures = f"{spent:.4g} of maxCost {job.spec.max_cost:g} is spent"
    more = f"finishing should take {budget.cost_to_finish:.4g} more"
    return Cause(Reason.MAX_COST_REACHED, f"{figures}, and {more}; raise maxCost to go on")
