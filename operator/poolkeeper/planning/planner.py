"""Makes one plan for all the jobs that compete for some pools.

The jobs are visited in queue order. Each is planned behind the work of the earlier jobs, on the nodes that they leave.
A deadline that needs more nodes gets them for the earlier jobs too, since their work is in its way.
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
from poolkeeper.planning.observation import round_down, whole_nodes
from poolkeeper.planning.rates import PriceList
from poolkeeper.planning.shared_pools import SharedPools, WorkAhead
from poolkeeper.planning.slot_divider import SlotDivider
from poolkeeper.planning.slot_sources import NodesOfOthers, pool_view
from poolkeeper.planning.snapshot import JobBudget, JobPlan, NodeNeed, Plan, PoolCapacity, QueuedJob, QueueSnapshot

# This limit keeps one plan from holding up the operator. The other jobs keep their projections until a later plan.
_PROJECTIONS_PER_PLAN = 64
_NO_SLOTS = PlannedSlots()


@dataclass(slots=True)
class _PoolTotals:
    """Running totals for one pool, over the jobs that the plan has visited so far: the "earlier jobs"."""

    capacity: PoolCapacity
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

    # These two are cached, because they are read for every job of a long queue.
    node_limit: int = field(init=False)
    _tasks_per_node: dict[Resources, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.node_limit = self.capacity.pool.spec.node_limit

    @property
    def is_full(self) -> bool:
        return self.reserved_nodes + self.capacity.seen.foreign_nodes >= self.node_limit - 1e-9

    def tasks_per_node(self, snapshot: JobSnapshot) -> int:
        request = snapshot.task.base_request
        tasks = self._tasks_per_node.get(request)
        if tasks is None:
            tasks = self.capacity.seen.packing.per_node(request)
            self._tasks_per_node[request] = tasks
        return tasks


@dataclass(slots=True)
class _JobDemandInPool:
    """What one job needs of one of the pools that it can use."""

    pool_name: str
    tasks_per_node: int
    # The work of this job and of the earlier jobs in the pool, and the nodes that its deadline needs for that work.
    cumulative_node_seconds: float = 0.0
    deadline_nodes: float = 0.0


def plan(queue: QueueSnapshot, now: float) -> Plan:
    """Plan every job in the queue. This changes nothing but each job's `memory`."""
    return _Planner(queue, now).plan()


class _Planner:
    """Holds the working state of a single plan. A job's `position` is its index in the queue."""

    def __init__(self, queue: QueueSnapshot, now: float) -> None:
        self._queue = queue
        self._pace = queue.pace
        self._now = now
        self._totals = {name: _PoolTotals(capacity) for name, capacity in queue.pools.items()}
        self._needs = {name: NodeNeed() for name in queue.pools}
        self._price_source = PriceList(queue.pace)
        self._projections_left = _PROJECTIONS_PER_PLAN
        # The task run time of the most recently visited job that has an estimate.
        self._task_seconds: float | None = None
        # The work of the jobs behind the last deadline is in nobody's way.
        with_deadline = (position for position, job in enumerate(queue.jobs) if job.deadline)
        self._last_deadline_position = max(with_deadline, default=-1)
        self._full_pools = forecast.full_pools(queue, now) if self._last_deadline_position >= 0 else {}
        self._shared = SharedPools(queue)

    def _work_ahead(self, snapshot: JobSnapshot, pool_name: str) -> WorkAhead:
        totals = self._totals[pool_name]
        in_queue_order = WorkAhead(totals.queued_node_seconds, totals.usable_nodes)
        return self._shared.work_ahead.get((snapshot.job.uid, pool_name), in_queue_order)

    def plan(self) -> Plan:
        jobs = self._queue.jobs
        for job in jobs:
            for name, slots in job.memory.slots.items():
                if slots.dedicated and (totals := self._totals.get(name)):
                    totals.previous_dedicated_nodes += slots.dedicated / totals.tasks_per_node(job.snapshot)
        for job in jobs[: self._last_deadline_position + 1]:
            if job.memory.divider and job.memory.divider.has_slots:
                for name in job.pools.keys() & self._totals.keys():
                    self._totals[name].was_found_short |= job.memory.divider.is_short(name)
        plans = []
        demands_by_job = []
        for position, job in enumerate(jobs):
            job_plan, pool_demands = self._plan_job(position, job)
            plans.append(job_plan)
            demands_by_job.append(pool_demands)
        self._propagate_backwards(plans, demands_by_job)
        return Plan(plans, self._needs)

    def _plan_job(self, position: int, job: QueuedJob) -> tuple[JobPlan, list[_JobDemandInPool]]:
        job_plan = JobPlan()
        snapshot = job.snapshot
        if job.cap is not None:
            job_plan.budget = cap.review(job, job.cap, self._queue, self._price_source, self._now)
            snapshot = cap.within_budget(job, job_plan.budget)
        pool_demands = [
            _JobDemandInPool(name, totals.tasks_per_node(snapshot))
            for name, state in job.pools.items()
            if not state.is_ruled_out and (totals := self._totals.get(name))
        ]
        if job.deadline:
            job_plan.sample_slots = self._sample_slots(job, job.deadline, pool_demands)
            job.memory.sample_slots = job_plan.sample_slots
        if len(job.pools) > 1:
            job_plan.slots = self._divide(position, job, snapshot, pool_demands, job_plan.budget)
            # A deadline buys nodes for the work ahead of it, but only where that helps.
            if job.deadline and job.memory.projection and job.memory.projection.demand.nodes:
                pool_demands = self._pools_within_reach(snapshot, job.deadline, pool_demands)
        elif pool_demands and snapshot.job.uid not in self._totals[pool_demands[0].pool_name].capacity.seen.blocked:
            self._plan_in_one_pool(position, job, snapshot, pool_demands[0], job_plan.budget)
        else:
            job.memory.projection = None
            pool_demands = []
        if position <= self._last_deadline_position:
            self._add_queued_work(job, snapshot, pool_demands, job_plan.budget)
        return job_plan, pool_demands

    def _pools_within_reach(
        self, snapshot: JobSnapshot, deadline: Deadline, pool_demands: list[_JobDemandInPool]
    ) -> list[_JobDemandInPool]:
        """Leave out the pools that earlier jobs fill until after the deadline, unless they fill them all."""
        seconds_left = max(0.0, deadline.due - self._now)
        within_reach = []
        for in_pool in pool_demands:
            node_limit = self._totals[in_pool.pool_name].node_limit
            ahead = self._work_ahead(snapshot, in_pool.pool_name)
            if ahead.nodes < node_limit or ahead.node_seconds <= seconds_left * node_limit:
                within_reach.append(in_pool)
        return within_reach or pool_demands

    def _sample_slots(self, job: QueuedJob, deadline: Deadline, pool_demands: list[_JobDemandInPool]) -> int:
        """Return the slots with which the job jumps the queue, to measure its tasks.

        Behind other work, a job would learn its size only when it is too late. So one job at a time goes ahead.
        """
        snapshot = job.snapshot
        slots = job.memory.sample_slots
        if snapshot.has_run_time or not (snapshot.slots and pool_demands):
            return 0
        pools = [self._totals[in_pool.pool_name] for in_pool in pool_demands]
        if any(totals.highest_priority > snapshot.spec.priority for totals in pools):
            return 0
        if not slots and not snapshot.running and deadline.has_waited_for_sample(self._now):
            may_buy = any(totals.capacity.pool.spec.dedicated_limit for totals in pools)
            if may_buy and all(totals.allows_sample and totals.usable_nodes >= 1 for totals in pools):
                slots = min(pool_demands[0].tasks_per_node, math.ceil(snapshot.unfinished * tuning.SAMPLE_NODES))
        if slots:
            for totals in pools:
                totals.allows_sample = False
        return slots

    def _projection(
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
        is_outdated = key != memory.projection_key or self._is_projection_expired(position, job)
        if is_outdated and self._projections_left:
            self._projections_left -= 1
            memory.projection = self._new_projection(job, snapshot, limits, affordable)
            memory.projection_key = key
            memory.projection_at = self._now
        return memory.projection or Projection()

    def _new_projection(
        self, job: QueuedJob, snapshot: JobSnapshot, limits: NodeLimits, affordable: float
    ) -> Projection:
        if slots := job.memory.sample_slots:
            nodes = whole_nodes(min(slots, affordable) / limits.per_node)
            return Projection(demand=Demand(nodes, 0 if nodes and self._has_no_spot_for_sample(job) else math.inf))
        is_unknown = not (snapshot.has_run_time or snapshot.running)
        if is_unknown and self._task_seconds and limits.nodes_ahead:
            # Until a job has run, the job before it is the best guide to its run times.
            spec = snapshot.spec.model_copy(update={"expected_task_duration": self._task_seconds})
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

    def _is_projection_expired(self, position: int, job: QueuedJob) -> bool:
        """Far back in a long queue, a projection stays valid for longer, so that every job gets its turn."""
        max_age = self._pace.replanning * (1 + position // _PROJECTIONS_PER_PLAN)
        return job.memory.projection is None or self._now - job.memory.projection_at >= max_age

    def _may_project(self, position: int) -> bool:
        return position <= self._last_deadline_position and bool(self._projections_left)

    def _plan_in_one_pool(
        self, position: int, job: QueuedJob, snapshot: JobSnapshot, in_pool: _JobDemandInPool, budget: JobBudget | None
    ) -> None:
        """Plan a job with one pool. Nothing needs dividing, so the pool's own fallback buys what the deadline lacks."""
        totals = self._totals[in_pool.pool_name]
        if self._may_project(position) and (
            not totals.is_full or self._is_projection_expired(position, job) or snapshot.running
        ):
            limits = self._node_limits(totals, in_pool.tasks_per_node, self._work_ahead(snapshot, in_pool.pool_name))
            self._projection(position, job, snapshot, limits, budget)
        if job.deadline and job.memory.projection:
            demand = job.memory.projection.demand
            in_pool.deadline_nodes = demand.nodes
            nodes_ahead = self._work_ahead(snapshot, in_pool.pool_name).nodes
            usable = whole_nodes(nodes_ahead + snapshot.slots / in_pool.tasks_per_node)
            spot_nodes = totals.capacity.seen.nodes.spot
            if (unusable := round_down(totals.spot_only_nodes - spot_nodes.usable - spot_nodes.booting)) > 0:
                usable = max(0, usable - unusable)
                demand = demand._replace(nodes=min(demand.nodes, usable))
            if demand.nodes and (for_sample := round_down(totals.sample_nodes)):
                demand = _beside_sample(demand, for_sample, totals.capacity.pool.spec.node_limit)
                usable += for_sample
            self._add_need(totals, snapshot, demand, usable)
        if totals.is_full or not (snapshot.slots or snapshot.running):
            return
        seen = totals.capacity.seen
        slots = max(snapshot.slots, len(snapshot.running))
        slots = min(slots, self._shared.fair_slots.get(snapshot.job.uid, slots))
        nodes = seen.packing.nodes_for(snapshot.task.base_request, slots)
        on_spot = min(nodes, max(0.0, seen.nodes.spot.usable + seen.nodes.spot.booting - totals.spot_nodes))
        on_dedicated = min(nodes - on_spot, max(0.0, seen.nodes.dedicated.working - totals.dedicated_nodes))
        totals.reserved_nodes += nodes
        totals.reserved_by_one_pool_jobs += nodes
        totals.spot_nodes += on_spot
        totals.dedicated_nodes += on_dedicated
        if job.memory.sample_slots:
            totals.sample_nodes += nodes

    def _node_limits(self, totals: _PoolTotals, tasks_per_node: int, ahead: WorkAhead) -> NodeLimits:
        capacity = totals.capacity
        pool = capacity.pool
        seen = capacity.seen
        spec = pool.spec
        boot = self._pace.boot_in(pool.status)
        spot = seen.nodes.spot.usable + seen.nodes.spot.booting if seen.spot_missing else spec.node_limit
        available = min(spec.node_limit, spot + spec.dedicated_limit)
        for_deadlines = spec.spot.fallback == "ForDeadlines"
        return NodeLimits(
            per_node=tasks_per_node,
            nodes=spec.node_limit,
            dedicated=spec.dedicated_limit,
            bought=capacity.fallback_nodes + whole_nodes(totals.fallback_nodes),
            available=available,
            available_without_buying=spot if for_deadlines else available,
            may_buy=for_deadlines and spec.dedicated_limit > 0,
            spot_price=spot_odds.spot_price(spec),
            reaction=2 * self._pace.reaction,
            boot=boot,
            start_up=boot if pool.traits.boots and not seen.nodes.usable else 0,
            wave_seconds=seen.wave_seconds,
            short_for=capacity.spot_short_for,
            node_seconds_ahead=ahead.node_seconds,
            nodes_ahead=ahead.nodes,
        )

    def _add_need(self, totals: _PoolTotals, snapshot: JobSnapshot, demand: Demand, usable: int) -> None:
        """Raise the pool's need to a job's demand. `usable` is how many nodes the job and the earlier jobs can use."""
        pool = totals.capacity.pool
        spot_nodes = totals.capacity.seen.nodes.spot
        need = self._needs[pool.name]
        bought = whole_nodes(totals.fallback_nodes)
        need.nodes = max(need.nodes, demand.nodes - bought)
        need.needs_every_node |= demand.needs_every_node
        max_nodes = min(usable, pool.spec.node_limit)
        if demand.spot < max_nodes:
            # Tasks that already run on spot stay there, so nodes bought for them would stand idle.
            on_spot = spot_nodes.usable + spot_nodes.draining if snapshot.running else 0
            dedicated = min(demand.nodes - int(demand.spot), usable - on_spot, pool.spec.dedicated_limit)
            need.dedicated = max(need.dedicated, dedicated - bought)
            barred = min(max_nodes - int(demand.spot), pool.spec.dedicated_limit)
            need.barred_from_spot = max(need.barred_from_spot, barred - bought)

    def _divide(
        self,
        position: int,
        job: QueuedJob,
        snapshot: JobSnapshot,
        pool_demands: list[_JobDemandInPool],
        budget: JobBudget | None,
    ) -> Mapping[str, PlannedSlots] | None:
        """Plan a job with several pools, and return its slots in each."""
        memory = job.memory
        if snapshot.task.inputs is None and not snapshot.over:
            # After a restart, the job keeps the slots that it has until its inputs have been read.
            return None
        if self._cannot_get_slots(job, snapshot, pool_demands) and not (
            self._may_project(position) and self._is_projection_expired(position, job)
        ):
            if not memory.slots:
                memory.slots = dict.fromkeys(job.pools, _NO_SLOTS)
            return memory.slots
        if memory.divider is None:
            memory.divider = SlotDivider(list(job.pools), self._pace)
        divider = memory.divider
        for name in job.pools:
            self._update_pool_view(divider, name, job, snapshot, budget)
        if divider.is_due(self._now):
            held = {name: state.held for name, state in job.pools.items()}
            demand = partial(self._demand_across_pools, position, job, snapshot, pool_demands, budget)
            within_share = self._shared.within_fair_slots(snapshot)
            memory.slots = divider.divide(
                within_share, job.usage_by_pool, job.deadline is not None, held, demand, self._now
            )
        for in_pool in pool_demands:
            totals = self._totals[in_pool.pool_name]
            working = divider.working_in(in_pool.pool_name)
            nodes_for = partial(totals.capacity.seen.packing.nodes_for, snapshot.task.base_request)
            totals.reserved_nodes += nodes_for(memory.slots[in_pool.pool_name].total)
            totals.spot_nodes += nodes_for(working.spot)
            totals.dedicated_nodes += nodes_for(working.dedicated)
            if totals.capacity.pool.spec.on_spot:
                totals.fallback_nodes += nodes_for(working.dedicated)
            if memory.sample_slots:
                totals.sample_nodes += nodes_for(working.spot + working.dedicated)
        return memory.slots

    def _cannot_get_slots(self, job: QueuedJob, snapshot: JobSnapshot, pool_demands: list[_JobDemandInPool]) -> bool:
        """Whether the job has no slots, and either may have none or finds its pools full, as most queued jobs do."""
        if job.snapshot.submitted or not pool_demands or (job.memory.divider and job.memory.divider.has_slots):
            return False
        if not self._shared.fair_slots.get(snapshot.job.uid, snapshot.slots):
            return True
        return all(self._totals[in_pool.pool_name].is_full for in_pool in pool_demands)

    def _update_pool_view(
        self, divider: SlotDivider, name: str, job: QueuedJob, snapshot: JobSnapshot, budget: JobBudget | None
    ) -> None:
        state = job.pools[name]
        totals = self._totals.get(name)
        cannot_pay = (
            budget is not None and budget.funds.tasks_at(budget.task_costs.get(name, math.inf)) + state.held < 1
        )
        if state.is_ruled_out or (totals and cannot_pay):
            divider.rule_out(name)
        elif totals:
            capacity = totals.capacity
            own_order = job.memory.slots.get(name, _NO_SLOTS).dedicated / totals.tasks_per_node(snapshot)
            ordered = max(0.0, totals.previous_dedicated_nodes - own_order)
            needed_later = job.memory.needed_later.get(name, 0.0)
            others = NodesOfOthers(
                totals.reserved_nodes, totals.spot_nodes, totals.dedicated_nodes, ordered, needed_later
            )
            is_held_up = state.is_held_up or capacity.has_unhealthy_nodes
            view = pool_view(capacity.pool, capacity.seen, snapshot, len(state.running), others, is_held_up)
            divider.observe(name, view, state.held)

    def _demand_across_pools(
        self,
        position: int,
        job: QueuedJob,
        snapshot: JobSnapshot,
        pool_demands: list[_JobDemandInPool],
        budget: JobBudget | None,
        limits: NodeLimits,
    ) -> Demand:
        """Return what deadlines need of this job alone, in slots.

        `limits` say what the job's pools could give to it and the earlier jobs together.
        """
        # These sums are over the earlier jobs, counted in this job's slots.
        slot_seconds = usable = working = bought = 0.0
        within_reach = self._pools_within_reach(snapshot, job.deadline, pool_demands) if job.deadline else pool_demands
        for in_pool in pool_demands:
            totals = self._totals[in_pool.pool_name]
            if in_pool not in within_reach:
                limits = _without_pool(limits, totals, in_pool.tasks_per_node)
                continue
            ahead = self._work_ahead(snapshot, in_pool.pool_name)
            slot_seconds += ahead.node_seconds * in_pool.tasks_per_node
            usable += ahead.nodes * in_pool.tasks_per_node
            working += (totals.spot_nodes + totals.dedicated_nodes - totals.sample_nodes) * in_pool.tasks_per_node
            bought += totals.fallback_nodes * in_pool.tasks_per_node
        limits = limits._replace(
            nodes=min(limits.nodes, snapshot.slots + whole_nodes(usable)),
            bought=limits.bought + whole_nodes(bought),
            node_seconds_ahead=slot_seconds,
            nodes_ahead=usable,
        )
        demand = Demand()
        if position <= self._last_deadline_position:
            demand = self._projection(position, job, snapshot, limits, budget).demand
        later = job.memory.later_demand
        slots = max(demand.nodes, later.nodes)
        affordable = math.inf
        if budget:
            dedicated_tasks = budget.funds.dedicated_tasks
            slots = min(slots, whole_nodes(working + min(dedicated_tasks, limits.nodes)))
            if dedicated_tasks < snapshot.unfinished:
                affordable = dedicated_tasks
        # A slot for which no dedicated node can be bought is still better on spot than nowhere.
        spot = max(demand.spot, limits.nodes - limits.dedicated)
        needs_every_node = demand.needs_every_node or later.needs_every_node
        return Demand(max(0, whole_nodes(slots - working)), spot, needs_every_node, affordable)

    def _add_queued_work(
        self, job: QueuedJob, snapshot: JobSnapshot, pool_demands: list[_JobDemandInPool], budget: JobBudget | None
    ) -> None:
        """Add the job's remaining work to the totals of its pools, so that later jobs are planned behind it."""
        projection = job.memory.projection
        if projection is None or not pool_demands:
            return
        if projection.task_seconds:
            self._task_seconds = projection.task_seconds
        for in_pool, share in zip(pool_demands, self._work_shares(pool_demands), strict=True):
            totals = self._totals[in_pool.pool_name]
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
                need = self._needs[in_pool.pool_name]
                need.nodes = max(need.nodes, whole_nodes(min(not_bought, totals.reserved_by_one_pool_jobs)))
                need.needs_every_node |= projection.demand.needs_every_node

    def _work_shares(self, pool_demands: list[_JobDemandInPool]) -> list[float]:
        """A job's work is expected in each of its pools in proportion to the slots that it could count on there."""
        if len(pool_demands) == 1:
            return [1.0]
        pools = [
            (self._totals[in_pool.pool_name].capacity.pool.spec, in_pool.tasks_per_node) for in_pool in pool_demands
        ]
        slots_by_pool = [spec.dedicated_limit * tasks_per_node for spec, tasks_per_node in pools]
        if not any(slots_by_pool):
            slots_by_pool = [spec.node_limit * tasks_per_node for spec, tasks_per_node in pools]
        total = sum(slots_by_pool) or 1
        return [slots / total for slots in slots_by_pool]

    def _propagate_backwards(self, plans: list[JobPlan], demands_by_job: list[list[_JobDemandInPool]]) -> None:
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
        pool_demands: list[_JobDemandInPool],
        later_nodes: Mapping[str, float],
        needed_in_full: set[str],
    ) -> None:
        """Keep what later jobs need, for the next plan to act on. `later_nodes` has their nodes by pool."""
        slots = whole_nodes(sum(later_nodes[in_pool.pool_name] * in_pool.tasks_per_node for in_pool in pool_demands))
        names = [in_pool.pool_name for in_pool in pool_demands]
        job.memory.later_demand = Demand(slots, needs_every_node=not needed_in_full.isdisjoint(names))
        job.memory.needed_later = {
            name: later_nodes[name] / max(1, self._totals[name].capacity.pool.spec.node_limit) for name in names
        }


def _beside_sample(demand: Demand, sample_nodes: int, node_limit: int) -> Demand:
    """Add the nodes that another job's sample holds. If only the node that probes for spot is left, it is bought."""
    needs_every_node = demand.needs_every_node or node_limit - sample_nodes <= 1
    return Demand(min(demand.nodes + sample_nodes, node_limit), demand.spot, needs_every_node)


def _without_pool(limits: NodeLimits, totals: _PoolTotals, tasks_per_node: int) -> NodeLimits:
    """Take the slots of a pool that the earlier jobs fill out of what a job could get."""
    spec = totals.capacity.pool.spec
    nodes = max(1, limits.nodes - spec.node_limit * tasks_per_node)
    without_buying = round_down((totals.spot_nodes + totals.dedicated_nodes - totals.fallback_nodes) * tasks_per_node)
    return limits._replace(
        nodes=nodes,
        dedicated=max(0, limits.dedicated - spec.dedicated_limit * tasks_per_node),
        available=min(limits.available, nodes),
        available_without_buying=min(max(0, limits.available_without_buying - without_buying), nodes),
    )


def _has_yet_to_begin_sample(job: QueuedJob, snapshot: JobSnapshot) -> bool:
    return job.deadline is not None and snapshot.slots > 0 and not (snapshot.has_run_time or snapshot.running)


def _finish_within(purchase: Purchase, all_work: float, work: float) -> float:
    """Return when the purchased nodes will have done `work` out of `all_work`, at a steady pace."""
    if not all_work:
        return math.inf
    return purchase.begins + (purchase.ends - purchase.begins) * work / all_work
