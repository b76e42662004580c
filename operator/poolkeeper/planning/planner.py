"""One plan for all the jobs that compete for some pools.

The jobs are visited in queue order. Each is planned behind the work of those before it, on the nodes that they leave.
A deadline that needs more nodes gets them for the jobs before it too, since their work is in its way.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from poolkeeper.api.units import Resources
from poolkeeper.jobs.snapshot import JobSnapshot, PlannedSlots
from poolkeeper.planning import cap, deadlines, forecast, spot_odds, tuning
from poolkeeper.planning.deadlines import (
    NO_DEMAND,
    Deadline,
    DeadlineModel,
    Demand,
    Forecast,
    NodeLimits,
    Projection,
    Purchase,
)
from poolkeeper.planning.observation import whole_nodes
from poolkeeper.planning.rates import PriceList
from poolkeeper.planning.slot_divider import SlotDivider
from poolkeeper.planning.slot_sources import NodesOfOthers, pool_view
from poolkeeper.planning.snapshot import JobBudget, JobPlan, NodeNeed, Plan, PoolCapacity, QueuedJob, QueueSnapshot

# So that one plan doesn't hold up the operator. The other jobs keep their outlooks until a later plan.
_PROJECTIONS_A_PLAN = 64
_NO_SLOTS = PlannedSlots()


@dataclass(slots=True)
class _Ahead:
    """What the jobs that have been planned so far amount to in one pool, in nodes."""

    capacity: PoolCapacity
    # The dedicated nodes that the previous plan ordered for the slots of all jobs.
    ordered_before: float = 0.0
    # Their work, and the nodes that they could use for it.
    node_seconds: float = 0.0
    usable: float = 0.0
    # The nodes that later jobs may not ask for, and how many of those are for jobs that have no other pool.
    taken: float = 0.0
    taken_by_own_jobs: float = 0.0
    # The nodes that work for them or are about to, and how many of those stand in for spot in planned slots.
    spot: float = 0.0
    dedicated: float = 0.0
    bought: float = 0.0
    # The highest priority among them.
    priority: float = -math.inf
    # One of them runs a sample here, or can't afford to let a later job do so.
    allows_sample: bool = True

    # These are asked for every job of a long queue.
    _node_limit: int = field(init=False)
    _tasks_a_node: dict[Resources, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._node_limit = self.capacity.pool.spec.node_limit

    @property
    def is_full(self) -> bool:
        return self.taken + self.capacity.seen.foreign_nodes >= self._node_limit - 1e-9

    def per_node(self, snapshot: JobSnapshot) -> int:
        request = snapshot.task.base_request
        tasks = self._tasks_a_node.get(request)
        if tasks is None:
            tasks = self._tasks_a_node[request] = self.capacity.seen.packing.per_node(request)
        return tasks


@dataclass(slots=True)
class _Place:
    """One job's part in one pool, in nodes."""

    name: str
    per_node: int
    # The work up to and with its own, and the nodes that its deadline needs for that.
    node_seconds: float = 0.0
    demand: float = 0.0


def plan(queue: QueueSnapshot, now: float) -> Plan:
    """It changes nothing but each job's `memory`."""
    return _Planner(queue, now).plan()


class _Planner:
    def __init__(self, queue: QueueSnapshot, now: float) -> None:
        self._queue = queue
        self._pace = queue.pace
        self._now = now
        self._ahead = {name: _Ahead(capacity) for name, capacity in queue.pools.items()}
        self._needs = {name: NodeNeed() for name in queue.pools}
        self._price_list = PriceList(queue.pace)
        self._projections_left = _PROJECTIONS_A_PLAN
        # The run time of a task of the latest job so far that has one.
        self._task_seconds: float | None = None
        # The work of the jobs behind the last deadline is in nobody's way.
        self._last_deadline = max((at for at, job in enumerate(queue.jobs) if job.deadline), default=-1)
        self._full_pools = forecast.waits_for_room(queue, now) if self._last_deadline >= 0 else {}

    def plan(self) -> Plan:
        jobs = self._queue.jobs
        for job in jobs:
            for name, slots in job.memory.slots.items():
                if slots.dedicated and (ahead := self._ahead.get(name)):
                    ahead.ordered_before += slots.dedicated / ahead.per_node(job.snapshot)
        plans, places = [], []
        for position, job in enumerate(jobs):
            job_plan, job_places = self._plan_job(position, job)
            plans.append(job_plan)
            places.append(job_places)
        self._look_back(plans, places)
        return Plan(plans, self._needs)

    def _plan_job(self, position: int, job: QueuedJob) -> tuple[JobPlan, list[_Place]]:
        job_plan, snapshot = JobPlan(), job.snapshot
        if snapshot.spec.max_cost is not None:
            job_plan.budget = cap.review(job, snapshot.spec.max_cost, self._queue, self._price_list, self._now)
            snapshot = cap.within_budget(job, job_plan.budget)
        places = [
            _Place(name, ahead.per_node(snapshot))
            for name, state in job.pools.items()
            if not state.is_ruled_out and (ahead := self._ahead.get(name))
        ]
        if job.deadline:
            job_plan.sample_slots = job.memory.sample_slots = self._sample_slots(job, job.deadline, places)
        if len(job.pools) > 1:
            job_plan.slots = self._divide(position, job, snapshot, places, job_plan.budget)
        elif places and snapshot.job.uid not in self._ahead[places[0].name].capacity.seen.blocked:
            self._plan_in_its_pool(position, job, snapshot, places[0], job_plan.budget)
        else:
            job.memory.projection = None
            places = []
        if position <= self._last_deadline:
            self._add_work(job, snapshot, places)
        return job_plan, places

    def _sample_slots(self, job: QueuedJob, deadline: Deadline, places: list[_Place]) -> int:
        """Behind other work, a job would learn its size only when it is too late. So one job at a time goes ahead."""
        snapshot, slots = job.snapshot, job.memory.sample_slots
        if snapshot.has_run_time or not (snapshot.slots and places):
            return 0
        pools = [self._ahead[place.name] for place in places]
        if any(ahead.priority > snapshot.spec.priority for ahead in pools):
            return 0
        if not slots and not snapshot.running and deadline.has_waited_for_sample(self._now):
            may_buy = any(ahead.capacity.pool.spec.dedicated_limit for ahead in pools)
            if may_buy and all(ahead.allows_sample and ahead.usable >= 1 for ahead in pools):
                slots = min(places[0].per_node, math.ceil(snapshot.unfinished * tuning.SAMPLE_NODES))
        if slots:
            for ahead in pools:
                ahead.allows_sample = False
        return slots

    def _projection(
        self, position: int, job: QueuedJob, snapshot: JobSnapshot, limits: NodeLimits, budget: JobBudget | None
    ) -> Projection:
        memory, now = job.memory, self._now
        affordable = budget.funds.dedicated_tasks if budget else math.inf
        sizes = (snapshot.slots, snapshot.unfinished, snapshot.run_times.finished.tasks, int(min(affordable, 1e9)))
        terms = (
            id(snapshot.spec),
            *(size.bit_length() for size in sizes),
            round(8 * math.log1p(limits.node_seconds_ahead)),
            limits.nodes,
            limits.dedicated,
            limits.may_buy,
            limits.bought > 0,
            limits.available_unaided < limits.nodes,
            limits.start_up > 0,
            memory.sample_slots,
        )
        is_outdated = terms != memory.projection_terms or self._is_old(position, job)
        if is_outdated and self._projections_left:
            self._projections_left -= 1
            memory.projection = self._new_projection(job, snapshot, limits, affordable)
            memory.projection_terms = terms
            memory.projection_at = now
        return memory.projection or Projection()

    def _new_projection(
        self, job: QueuedJob, snapshot: JobSnapshot, limits: NodeLimits, affordable: float
    ) -> Projection:
        if slots := job.memory.sample_slots:
            return Projection(demand=Demand(whole_nodes(min(slots, affordable) / limits.per_node)))
        is_unknown = not (snapshot.has_run_time or snapshot.running)
        if is_unknown and self._task_seconds and limits.nodes_ahead:
            # Until it has run, the job before it is the best guide that there is.
            snapshot = snapshot._replace(
                spec=snapshot.spec.model_copy(update={"expected_task_duration": self._task_seconds})
            )
        return DeadlineModel(snapshot, job.parts.values(), limits, self._now).projection(job.deadline, affordable)

    def _is_old(self, position: int, job: QueuedJob) -> bool:
        """Far back in a long queue, an outlook may stand for longer, so that every job gets its turn."""
        most_age = self._pace.replanning * (1 + position // _PROJECTIONS_A_PLAN)
        return job.memory.projection is None or self._now - job.memory.projection_at >= most_age

    def _needs_projection(self, position: int, job: QueuedJob) -> bool:
        return position <= self._last_deadline and bool(self._projections_left)

    def _plan_in_its_pool(
        self, position: int, job: QueuedJob, snapshot: JobSnapshot, place: _Place, budget: JobBudget | None
    ) -> None:
        """Nothing needs dividing, so the pool's own fallback buys what the deadline lacks."""
        ahead = self._ahead[place.name]
        capacity = ahead.capacity
        if self._needs_projection(position, job) and (
            not ahead.is_full or self._is_old(position, job) or snapshot.running
        ):
            self._projection(position, job, snapshot, self._limits_in(ahead, place.per_node), budget)
        if job.deadline and job.memory.projection:
            demand = job.memory.projection.demand
            place.demand = demand.nodes
            self._add_need(ahead, snapshot, demand, whole_nodes(ahead.usable + snapshot.slots / place.per_node))
        if ahead.is_full:
            return
        nodes = capacity.seen.packing.nodes_for(snapshot.task.base_request, max(snapshot.slots, len(snapshot.running)))
        counts = capacity.seen.nodes
        on_spot = min(nodes, max(0.0, counts.spot.usable + counts.spot.booting - ahead.spot))
        ahead.taken += nodes
        ahead.taken_by_own_jobs += nodes
        ahead.spot += on_spot
        ahead.dedicated += min(nodes - on_spot, max(0.0, counts.dedicated.working - ahead.dedicated))

    def _limits_in(self, ahead: _Ahead, per_node: int) -> NodeLimits:
        capacity = ahead.capacity
        pool, seen = capacity.pool, capacity.seen
        spec, boot = pool.spec, self._pace.boot_in(pool.status)
        spot = seen.nodes.spot.usable + seen.nodes.spot.booting if seen.spot_missing else spec.node_limit
        available = min(spec.node_limit, spot + spec.dedicated_limit)
        for_deadlines = spec.spot.fallback == "ForDeadlines"
        return NodeLimits(
            per_node=per_node,
            nodes=spec.node_limit,
            dedicated=spec.dedicated_limit,
            bought=capacity.fallback_nodes + whole_nodes(ahead.bought),
            available=available,
            available_unaided=spot if for_deadlines else available,
            may_buy=for_deadlines and spec.dedicated_limit > 0,
            spot_price=spot_odds.spot_price(spec),
            reaction=2 * self._pace.reaction,
            boot=boot,
            start_up=boot if pool.traits.boots and not seen.nodes.usable else 0,
            wave_seconds=seen.wave_seconds,
            short_for=capacity.spot_short_for,
            node_seconds_ahead=ahead.node_seconds,
            nodes_ahead=ahead.usable,
        )

    def _add_need(self, ahead: _Ahead, snapshot: JobSnapshot, demand: Demand, usable: int) -> None:
        """`usable` is how many nodes the job and those before it can use."""
        pool, spot_nodes = ahead.capacity.pool, ahead.capacity.seen.nodes.spot
        need, bought = self._needs[pool.name], whole_nodes(ahead.bought)
        need.nodes = max(need.nodes, demand.nodes - bought)
        need.needs_every_node |= demand.needs_every_node
        most = min(usable, pool.spec.node_limit)
        if demand.spot < most:
            # Tasks that already run on spot stay there, so nodes bought for them would stand idle.
            on_spot = spot_nodes.usable + spot_nodes.draining if snapshot.running else 0
            dedicated = min(demand.nodes - int(demand.spot), usable - on_spot, pool.spec.dedicated_limit)
            need.dedicated = max(need.dedicated, dedicated - bought)
            barred = min(most - int(demand.spot), pool.spec.dedicated_limit)
            need.barred_from_spot = max(need.barred_from_spot, barred - bought)

    def _divide(
        self, position: int, job: QueuedJob, snapshot: JobSnapshot, places: list[_Place], budget: JobBudget | None
    ) -> Mapping[str, PlannedSlots] | None:
        memory = job.memory
        if snapshot.task.inputs is None and not snapshot.over:
            # After a restart it keeps what it has until its inputs have been read.
            return None
        if self._has_no_chance(job, places) and not (
            self._needs_projection(position, job) and self._is_old(position, job)
        ):
            memory.slots = memory.slots or dict.fromkeys(job.pools, _NO_SLOTS)
            return memory.slots
        divider = memory.divider = memory.divider or SlotDivider(list(job.pools), self._pace)
        for name in job.pools:
            self._show_pool(divider, name, job, snapshot, budget)
        if divider.is_due(self._now):
            held = {name: state.held for name, state in job.pools.items()}
            demand = partial(self._demand_across, position, job, snapshot, places, budget)
            memory.slots = divider.divide(snapshot, job.parts, job.deadline is not None, held, demand, self._now)
        for place in places:
            ahead, working = self._ahead[place.name], divider.working_in(place.name)
            nodes_for = partial(ahead.capacity.seen.packing.nodes_for, snapshot.task.base_request)
            ahead.taken += nodes_for(memory.slots[place.name].total)
            ahead.spot += nodes_for(working.spot)
            ahead.dedicated += nodes_for(working.dedicated)
            if ahead.capacity.pool.spec.on_spot:
                ahead.bought += nodes_for(working.dedicated)
        return memory.slots

    def _has_no_chance(self, job: QueuedJob, places: list[_Place]) -> bool:
        """Most of a long queue has nothing, and finds its pools taken."""
        if job.snapshot.submitted or not places or (job.memory.divider and job.memory.divider.has_slots):
            return False
        return all(self._ahead[place.name].is_full for place in places)

    def _show_pool(
        self, divider: SlotDivider, name: str, job: QueuedJob, snapshot: JobSnapshot, budget: JobBudget | None
    ) -> None:
        state, ahead = job.pools[name], self._ahead.get(name)
        cannot_pay = (
            budget is not None and budget.funds.tasks_at(budget.task_costs.get(name, math.inf)) + state.held < 1
        )
        if state.is_ruled_out or (ahead and cannot_pay):
            divider.rule_out(name)
        elif ahead:
            capacity = ahead.capacity
            own_order = job.memory.slots.get(name, _NO_SLOTS).dedicated / ahead.per_node(snapshot)
            ordered = max(0.0, ahead.ordered_before - own_order)
            needed_later = job.memory.needed_later.get(name, 0.0)
            others = NodesOfOthers(ahead.taken, ahead.spot, ahead.dedicated, ordered, needed_later)
            is_held_up = state.is_held_up or capacity.has_unhealthy_nodes
            view = pool_view(capacity.pool, capacity.seen, snapshot, len(state.running), others, is_held_up)
            divider.see(name, view, state.held)

    def _demand_across(
        self,
        position: int,
        job: QueuedJob,
        snapshot: JobSnapshot,
        places: list[_Place],
        budget: JobBudget | None,
        limits: NodeLimits,
    ) -> Demand:
        """In slots, for the job alone. `limits` say what its pools could give it and the jobs before it."""
        seconds = usable = working = bought = 0.0
        for place in places:
            ahead = self._ahead[place.name]
            seconds += ahead.node_seconds * place.per_node
            usable += ahead.usable * place.per_node
            working += (ahead.spot + ahead.dedicated) * place.per_node
            bought += ahead.bought * place.per_node
        limits = limits._replace(
            nodes=min(limits.nodes, snapshot.slots + whole_nodes(usable)),
            bought=limits.bought + whole_nodes(bought),
            node_seconds_ahead=seconds,
            nodes_ahead=usable,
        )
        demand = Demand()
        if position <= self._last_deadline:
            demand = self._projection(position, job, snapshot, limits, budget).demand
        later = job.memory.later_demand
        slots = max(demand.nodes, later.nodes)
        if budget:
            slots = min(slots, whole_nodes(working + min(budget.funds.dedicated_tasks, limits.nodes)))
        # What can't be bought is still better on spot than nowhere.
        spot = max(demand.spot, limits.nodes - limits.dedicated)
        return Demand(max(0, whole_nodes(slots - working)), spot, demand.needs_every_node or later.needs_every_node)

    def _add_work(self, job: QueuedJob, snapshot: JobSnapshot, places: list[_Place]) -> None:
        """A job's work is expected in each of its pools by the share of the nodes that it could count on there."""
        projection = job.memory.projection
        if projection is None or not places:
            return
        self._task_seconds = projection.task_seconds or self._task_seconds
        shares = [1.0] if len(places) == 1 else self._shares(places)
        for place, share in zip(places, shares, strict=True):
            ahead, nodes_a_slot = self._ahead[place.name], share / place.per_node
            if projection.seconds_left is not None:
                ahead.node_seconds += projection.seconds_left * nodes_a_slot
                ahead.usable += snapshot.slots * nodes_a_slot
            place.node_seconds = ahead.node_seconds
            ahead.priority = max(ahead.priority, snapshot.spec.priority if snapshot.slots else -math.inf)
            ahead.allows_sample &= projection.demand.spot > 0
            if len(job.pools) > 1 and projection.demand.nodes:
                place.demand = projection.demand.nodes * nodes_a_slot
                need = self._needs[place.name]
                need.nodes = max(need.nodes, whole_nodes(min(place.demand - ahead.bought, ahead.taken_by_own_jobs)))
                need.needs_every_node |= projection.demand.needs_every_node

    def _shares(self, places: list[_Place]) -> list[float]:
        specs = [self._ahead[place.name].capacity.pool.spec for place in places]
        slots = [spec.dedicated_limit * place.per_node for spec, place in zip(specs, places, strict=True)]
        if not any(slots):
            slots = [spec.node_limit * place.per_node for spec, place in zip(specs, places, strict=True)]
        total = sum(slots) or 1
        return [each / total for each in slots]

    def _look_back(self, plans: list[JobPlan], places: list[list[_Place]]) -> None:
        """From the last deadline to the first job: what later jobs buy also finishes the earlier ones sooner."""
        jobs = self._queue.jobs
        demands = dict.fromkeys(self._ahead, 0.0)
        needed_in_full: set[str] = set()
        purchases: dict[str, tuple[Purchase, float]] = {}
        for job in jobs[self._last_deadline + 1 :]:
            job.memory.later_demand = NO_DEMAND
        for position in range(self._last_deadline, -1, -1):
            job, projection = jobs[position], jobs[position].memory.projection
            own = projection and projection.purchase
            finish = own.ends if own else math.inf
            if job.memory.divider:
                self._record_later_demand(job, places[position], demands, needed_in_full)
            for place in places[position]:
                name = place.name
                demands[name] = max(demands[name], place.demand)
                if projection and projection.demand.needs_every_node:
                    needed_in_full.add(name)
                by_later = _finish_within(*purchases[name], place.node_seconds) if name in purchases else math.inf
                if own and own.ends < by_later:
                    purchases[name] = (own, place.node_seconds)
                finish = min(finish, by_later)
            if job.deadline:
                plans[position].forecast = self._forecast(position, job.deadline, finish, plans[position].budget)

    def _forecast(self, position: int, deadline: Deadline, aided_finish: float, budget: JobBudget | None) -> Forecast:
        job = self._queue.jobs[position]
        projection = job.memory.projection or Projection()
        if budget and budget.funds.falls_short:
            return Forecast(None, late=True)
        if projection.soonest and self._full_pools and not job.snapshot.running:
            pools = [self._full_pools.get(name) for name in job.pools]
            # The work of the jobs before it has been allowed for, and that of the jobs behind it has not.
            wait = min(pool.seconds if pool and pool.first_position > position else 0.0 for pool in pools)
            projection = projection._replace(soonest=projection.soonest + wait)
        return deadlines.forecast(projection, deadline, aided_finish, self._now)

    def _record_later_demand(
        self, job: QueuedJob, places: list[_Place], demands: Mapping[str, float], needed_in_full: set[str]
    ) -> None:
        """`demands` are the nodes that later jobs need, by pool. The next plan acts on them."""
        slots = whole_nodes(sum(demands[place.name] * place.per_node for place in places))
        job.memory.later_demand = Demand(slots, needs_every_node=any(place.name in needed_in_full for place in places))
        job.memory.needed_later = {
            place.name: demands[place.name] / max(1, self._ahead[place.name].capacity.pool.spec.node_limit)
            for place in places
        }


def _finish_within(purchase: Purchase, all_work: float, work: float) -> float:
    """The nodes work at a steady pace."""
    return purchase.begins + (purchase.ends - purchase.begins) * work / all_work if all_work else math.inf
