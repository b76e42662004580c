"""Turns an observation of a pool into the number of nodes that the pool should have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from poolkeeper.api.conditions import Cause, Problem
from poolkeeper.api.pool import Band
from poolkeeper.api.pool_status import PoolStatus
from poolkeeper.jobs.pool import Billing, Pool
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning import stepwise
from poolkeeper.planning.fallback import DedicatedFallback, Timer
from poolkeeper.planning.limits import Limits
from poolkeeper.planning.observation import Load, Observation, measure, whole_nodes
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.snapshot import NodeNeed

# Seconds that other pools get between two slices of a large rule table.
_BETWEEN_SLICES = 0.25


@dataclass(frozen=True)
class Target:
    """The scaler's decision in one pass: the nodes to ask the backend for, and the load behind that number."""

    load: Load
    demand: float
    nodes: int
    dedicated: int
    # Spot nodes to ask for. While dedicated nodes stand in, this may take the sum past `nodes`, never `maxNodes`.
    spot: int
    stalled: bool = False
    rule_error: Cause | None = None
    # Other pools have the rest of a job's slots, so a backend that sizes itself may not add spot nodes to these.
    is_exact: bool = False
    # Since when the pool has had more nodes than it needs.
    surplus_since: float | None = None


class Scaler:
    """Decides one pool's target of nodes in each pass.

    It holds the pool's timers. What must outlive a restart is read back from the pool's status.
    """

    def __init__(self, stored: PoolStatus, pace: Pace) -> None:
        self._pace = pace
        self._demand = stored.demand
        self._nodes = stored.target_nodes
        self.fallback = DedicatedFallback(stored.target_dedicated_nodes)
        # The timer is restored, or an operator that keeps restarting would never let idle nodes go.
        self._surplus = Timer()
        if stored.surplus_since:
            self._surplus.since = datetime.fromisoformat(stored.surplus_since).timestamp()
        # How many of `_nodes` are for jobs with several pools.
        self._planned_nodes = 0
        self._exact_until = -math.inf
        self._bands: list[Band] = []
        self._table = stepwise.RuleTable([])
        self._last_tick = -math.inf
        self._parsing = False
        self._had_work = False
        self._stalled = False
        self._rule_error: Cause | None = None

    def decide(
        self, pool: Pool, seen: Observation, snapshots: Sequence[JobSnapshot], now: float, need: NodeNeed | None = None
    ) -> Target:
        """`snapshots` are of the unfinished jobs, in rank order. `need` is the planner's, for their deadlines."""
        if seen.blocked:
            snapshots = [snapshot for snapshot in snapshots if snapshot.job.uid not in seen.blocked]
        spec = pool.spec
        load = measure(seen, snapshots)
        limits = Limits.of(spec, pool.node.cores)
        paused = spec.scaling.mode == "Paused"
        if paused or not spec.scaling.stepwise:
            self._rule_error = None
            self._stalled = False
        if not paused:
            self._update_demand(pool, load, limits, now)
        self._demand = min(max(self._demand, limits.minimum), limits.maximum)

        need = need or NodeNeed()
        planned_nodes, planned_dedicated, has_planned_slots = _nodes_for_planned_slots(seen, snapshots)
        if has_planned_slots:
            # A formula goes by samples, which still show a job's tasks for a while after it has left.
            self._exact_until = now + 2 * self._pace.sample_lag
        is_exact = now < self._exact_until
        if not paused:
            wanted = max(limits.nodes(self._demand), need.nodes)
            planned_nodes = min(planned_nodes, wanted)
            self._update_nodes(pool, seen, wanted, planned_nodes, now)
            self._update_dedicated(pool, seen, need, wanted - planned_nodes, now)
        nodes = min(max(self._nodes, spec.min_nodes), spec.node_limit)
        self._nodes = nodes
        dedicated, spot = self._split_by_capacity(pool, seen, need, planned_dedicated)
        stalled = self._stalled and nodes == 0 and load.queued_cores > 0
        return Target(
            load, self._demand, nodes, dedicated, spot, stalled, self._rule_error, is_exact, self._surplus.since
        )

    def _update_nodes(self, pool: Pool, seen: Observation, wanted: int, planned_nodes: int, now: float) -> None:
        """Grow to `wanted` at once, or shrink to it once scaleDownAfter has passed."""
        # A job that has moved to another pool must not keep its nodes here too.
        moved_away = max(0, self._planned_nodes - planned_nodes)
        self._nodes = max(0, self._nodes - moved_away)
        self._planned_nodes = planned_nodes
        if pool.traits.billing is Billing.SHARED_NODES:
            # scaleDownAfter keeps idle nodes. It doesn't bring back those that have gone.
            self._nodes = min(self._nodes, max(wanted, seen.nodes.spot.billed + seen.nodes.dedicated.billed))
        may_shrink = self._surplus.held(wanted < self._nodes, self._scale_down_after(pool), now)
        if wanted > self._nodes or may_shrink:
            self._nodes = wanted
            self._surplus.since = None

    def _split_by_capacity(
        self, pool: Pool, seen: Observation, need: NodeNeed, planned_dedicated: int
    ) -> tuple[int, int]:
        """Return the dedicated and the spot nodes to ask for, and keep the fallback within the pool's limits."""
        spec = pool.spec
        nodes = self._nodes
        if not spec.on_spot:
            self.fallback.dedicated = 0
            return nodes, 0
        self.fallback.dedicated = min(self.fallback.dedicated, spec.dedicated_limit, nodes)
        dedicated = min(self.fallback.dedicated + planned_dedicated, spec.dedicated_limit, nodes)
        not_spot = planned_dedicated + need.barred_from_spot
        spot = max(0, min(nodes - not_spot, spec.node_limit - dedicated))
        if pool.traits.boots:
            # Draining nodes count against maxNodes until they have gone.
            had_spot = seen.nodes.spot.working
            had_dedicated = seen.nodes.dedicated.working
            spot = min(spot, max(spec.node_limit - had_dedicated, had_spot, 0))
            dedicated = min(dedicated, max(spec.node_limit - had_spot, had_dedicated, 0))
        return dedicated, spot

    def record_applied(self, nodes: int) -> None:
        """Record how many nodes the backend was asked for.

        scaleDownAfter keeps only those, and not a target that never reached the backend.
        """
        self._nodes = min(self._nodes, nodes)

    def due(self, pool: Pool) -> list[float]:
        """Return the times at which the decision may change even if nothing else does."""
        scaling = pool.spec.scaling
        if scaling.mode == "Paused":
            return []
        times = []
        if self._surplus.since is not None:
            times.append(self._surplus.since + self._scale_down_after(pool))
        if scaling.stepwise:
            wait = _BETWEEN_SLICES if self._parsing else scaling.interval
            times.append(self._last_tick + wait)
        return times

    def _scale_down_after(self, pool: Pool) -> float:
        stated = pool.spec.scaling.scale_down_after
        if stated is not None:
            return stated
        return self._pace.scale_down_after if pool.traits.boots else 0.0

    def _update_demand(self, pool: Pool, load: Load, limits: Limits, now: float) -> None:
        scaling = pool.spec.scaling
        if not scaling.stepwise:
            self._demand = limits.settle(lambda _: load.needed_nodes * limits.node, load.supply)
            return
        has_work = load.queued_cores > 0
        woken = has_work and not self._had_work and self._nodes == 0
        self._had_work = has_work
        edited = self._bands != scaling.stepwise
        if not (woken or edited or self._parsing or now >= self._last_tick + scaling.interval):
            return
        if edited:
            self._bands = scaling.stepwise
            self._table = stepwise.RuleTable(scaling.stepwise)
        self._last_tick = now
        self._parsing = False
        try:
            if not self._table.parse_slice(load.supply):
                self._parsing = True
                return
            values = stepwise.variables(load, self._demand, scaling.interval)
            self._demand = step(self._table, values, limits)
        except Problem as problem:
            self._rule_error = problem.cause
            self._stalled = False
        else:
            self._rule_error = None
            self._stalled = has_work and load.supply == 0

    def _update_dedicated(self, pool: Pool, seen: Observation, need: NodeNeed, wanted: int, now: float) -> None:
        spec = pool.spec
        pace = self._pace
        fallback = self.fallback
        if spec.spot.fallback == "WhenShort":
            wait = spec.spot.fallback_after
            fallback.decide(wanted, spec.node_limit, seen, wait, wait, now)
        elif need.barred_from_spot >= min(need.nodes, spec.dedicated_limit) > 0 and not seen.spot_missing:
            fallback.dedicated = need.dedicated
        else:
            # A pool that dedicated nodes fill asks for no more spot, and so misses none.
            lacks_spot = seen.spot_missing > 0 or fallback.dedicated > 0
            fallback.decide(need.nodes, spec.node_limit, seen, pace.reaction, pace.reaction, now)
            if need.needs_every_node and lacks_spot:
                fallback.fill_up(need.nodes, seen)
            fallback.dedicated = max(fallback.dedicated, need.dedicated)


def _nodes_for_planned_slots(seen: Observation, snapshots: Sequence[JobSnapshot]) -> tuple[int, int, bool]:
    """Return the nodes of the jobs with several pools, how many are dedicated, and whether any such job is here."""
    nodes = 0.0
    dedicated = 0.0
    found = False
    for snapshot in snapshots:
        if planned := snapshot.planned:
            nodes += seen.packing.nodes_for(snapshot.task.base_request, planned.spot + planned.dedicated)
            dedicated += seen.packing.nodes_for(snapshot.task.base_request, planned.dedicated)
            found = True
    return whole_nodes(nodes), whole_nodes(dedicated), found


def step(table: stepwise.RuleTable, values: dict[str, float], limits: Limits) -> float:
    """Apply the rule table once, and return the new demand in cores."""
    term = table.match(values)
    if term is None:
        return limits.settle(lambda _: values["demand"], values["supply"])

    def demand_at(supply: float) -> float:
        try:
            return term.value(values | {"supply": supply})
        except Problem:
            # A supply that the pool doesn't have may divide by zero. Only the real one can be an error.
            return term.value(values)

    return limits.settle(demand_at, values["supply"])
