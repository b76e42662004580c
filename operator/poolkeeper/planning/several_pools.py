"""Plans a job with several pools, whose `SlotDivider` is shown what the earlier jobs leave in each."""

import math
from collections.abc import Mapping
from functools import partial

from poolkeeper.jobs.snapshot import JobSnapshot, PlannedSlots
from poolkeeper.planning.deadlines import Demand, NodeLimits
from poolkeeper.planning.dearer_nodes import can_pay_in
from poolkeeper.planning.earlier_jobs import EarlierJobs, JobDemandInPool, PoolTotals
from poolkeeper.planning.observation import round_down, whole_nodes
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.projections import Projections
from poolkeeper.planning.slot_divider import SlotDivider
from poolkeeper.planning.slot_sources import NodesOfOthers, PoolView, pool_view
from poolkeeper.planning.snapshot import JobBudget, QueuedJob

_NO_SLOTS = PlannedSlots()


class SeveralPoolsPlanner:
    """Gives a job its slots in each pool, and reserves the nodes for them."""

    def __init__(self, earlier: EarlierJobs, projections: Projections, pace: Pace, now: float) -> None:
        self._earlier = earlier
        self._totals = earlier.totals
        self._shared = earlier.shared
        self._projections = projections
        self._pace = pace
        self._now = now

    def plan(
        self,
        position: int,
        job: QueuedJob,
        snapshot: JobSnapshot,
        pool_demands: list[JobDemandInPool],
        budget: JobBudget | None,
    ) -> Mapping[str, PlannedSlots] | None:
        """Return the job's slots by pool name."""
        memory = job.memory
        if snapshot.task.inputs is None and not snapshot.over:
            # After a restart, the job keeps the slots that it has until its inputs have been read.
            return None
        if self._cannot_get_slots(job, snapshot, pool_demands) and not (
            self._projections.may_renew(position) and self._projections.is_expired(position, job)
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
            if budget:
                memory.slots = _with_affordable_rounds(job, divider, budget)
        for in_pool in pool_demands:
            totals = in_pool.totals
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

    def _cannot_get_slots(self, job: QueuedJob, snapshot: JobSnapshot, pool_demands: list[JobDemandInPool]) -> bool:
        """Whether the job has no slots, and either may have none or finds its pools full, as most queued jobs do."""
        if job.snapshot.submitted or not pool_demands or (job.memory.divider and job.memory.divider.has_slots):
            return False
        if not self._shared.fair_slots.get(snapshot.job.uid, snapshot.slots):
            return True
        return all(in_pool.totals.is_full for in_pool in pool_demands)

    def _update_pool_view(
        self, divider: SlotDivider, name: str, job: QueuedJob, snapshot: JobSnapshot, budget: JobBudget | None
    ) -> None:
        state = job.pools[name]
        totals = self._totals.get(name)
        if state.is_ruled_out or (totals and budget and not can_pay_in(name, job, budget)):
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
            divider.observe(name, _within_cap(view, budget) if budget else view, state.held)

    def _demand_across_pools(
        self,
        position: int,
        job: QueuedJob,
        snapshot: JobSnapshot,
        pool_demands: list[JobDemandInPool],
        budget: JobBudget | None,
        limits: NodeLimits,
    ) -> Demand:
        """Return what deadlines need of this job alone, in slots.

        `limits` say what the job's pools could give to it and the earlier jobs together.
        """
        # These sums are over the earlier jobs, counted in this job's slots.
        slot_seconds = usable = working = bought = 0.0
        within_reach = pool_demands
        if job.deadline:
            within_reach = self._earlier.pools_within_reach(snapshot, job.deadline, pool_demands, self._now)
        for in_pool in pool_demands:
            totals = in_pool.totals
            if in_pool not in within_reach:
                limits = _without_pool(limits, totals, in_pool.tasks_per_node)
                continue
            ahead = self._earlier.work_ahead(snapshot, in_pool.pool_name)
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
        if position <= self._earlier.last_deadline_position:
            demand = self._projections.current(position, job, snapshot, limits, budget).demand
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


def _within_cap(view: PoolView, budget: JobBudget) -> PoolView:
    name = view.pool.name
    if name in budget.too_dear:
        view = view._replace(is_too_dear=True)
    if on_spot := budget.dearer_nodes.limits.get((name, True)):
        view = view._replace(max_spot=on_spot.slots)
    if on_dedicated := budget.dearer_nodes.limits.get((name, False)):
        view = view._replace(max_dedicated=on_dedicated.slots)
    return view


def _with_affordable_rounds(job: QueuedJob, divider: SlotDivider, budget: JobBudget) -> dict[str, PlannedSlots]:
    """A wave queues several tasks for each slot, so a limit on the slots is not enough."""
    limited = dict(job.memory.slots)
    for name, planned in limited.items():
        if planned.spot and divider.lacks_nodes_in(name) and not job.pools[name].running:
            # Tasks that queue where no node comes would tie up the money that other pools need.
            limited[name] = planned._replace(rounds=1)
    for (name, is_spot), limit in budget.dearer_nodes.limits.items():
        planned = limited[name]
        if planned.spot if is_spot else planned.dedicated:
            limited[name] = planned._replace(rounds=min(planned.rounds, max(1, limit.rounds)))
    return limited


def _without_pool(limits: NodeLimits, totals: PoolTotals, tasks_per_node: int) -> NodeLimits:
    """Take the slots of a pool that the earlier jobs fill out of what a job could get."""
    nodes = max(1, limits.nodes - totals.node_limit * tasks_per_node)
    without_buying = round_down((totals.spot_nodes + totals.dedicated_nodes - totals.fallback_nodes) * tasks_per_node)
    return limits._replace(
        nodes=nodes,
        dedicated=max(0, limits.dedicated - totals.dedicated_limit * tasks_per_node),
        available=min(limits.available, nodes),
        available_without_buying=min(max(0, limits.available_without_buying - without_buying), nodes),
    )
