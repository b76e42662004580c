"""From an observation to the nodes that a pool should have."""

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
    """Holds the timers of one pool. What must outlive a restart is read back from its status."""

    def __init__(self, stored: PoolStatus, pace: Pace) -> None:
        self._pace = pace
        self._demand = stored.demand
        self._nodes = stored.target_nodes
        self.fallback = DedicatedFallback(stored.target_dedicated_nodes)
        # An operator that keeps restarting would otherwise never let idle nodes go.
        self._low = Timer(datetime.fromisoformat(stored.surplus_since).timestamp() if stored.surplus_since else None)
        # Of the nodes, those that are for jobs with several pools.
        self._for_slots, self._exact_until = 0, -math.inf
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
        """`snapshots` are the unfinished ones, in rank order. `need` is the planner's, for their deadlines."""
        snapshots = (
            [snapshot for snapshot in snapshots if snapshot.job.uid not in seen.blocked] if seen.blocked else snapshots
        )
        spec, load = pool.spec, measure(seen, snapshots)
        limits = Limits.of(spec, pool.node.cores)
        paused = spec.scaling.mode == "Paused"
        if paused or not spec.scaling.stepwise:
            self._rule_error, self._stalled = None, False
        if not paused:
            self._update_demand(pool, load, limits, now)
        self._demand = min(max(self._demand, limits.minimum), limits.maximum)

        need = need or NodeNeed()
        for_slots, ordered, has_planned_slots = _nodes_for_planned_slots(seen, snapshots)
        # A formula goes by samples, which still show the job's tasks for a while.
        self._exact_until = now + 2 * self._pace.sample_lag if has_planned_slots else self._exact_until
        is_exact = now < self._exact_until
        if not paused:
            wanted = max(limits.nodes(self._demand), need.nodes)
            # A job that has moved to another pool must not keep its nodes here too.
            for_slots = min(for_slots, wanted)
            self._nodes, self._for_slots = max(0, self._nodes - max(0, self._for_slots - for_slots)), for_slots
            if pool.traits.billing is Billing.SHARED_NODES:
                # scaleDownAfter keeps idle nodes. It doesn't bring back those that have gone.
                self._nodes = min(self._nodes, max(wanted, seen.nodes.spot.billed + seen.nodes.dedicated.billed))
            low_for_long = self._low.held(wanted < self._nodes, self._scale_down_after(pool), now)
            if wanted > self._nodes or low_for_long:
                self._nodes, self._low.since = wanted, None
            self._update_dedicated(pool, seen, need, wanted - for_slots, now)
        nodes = self._nodes = min(max(self._nodes, spec.min_nodes), spec.node_limit)
        self.fallback.dedicated = min(self.fallback.dedicated, spec.dedicated_limit, nodes) if spec.on_spot else 0
        dedicated = min(self.fallback.dedicated + ordered, spec.dedicated_limit, nodes) if spec.on_spot else nodes
        not_spot = ordered + need.barred_from_spot
        spot = max(0, min(nodes - not_spot, spec.node_limit - dedicated)) if spec.on_spot else 0
        if spec.on_spot and pool.traits.boots:
            # Nodes that drain keep their places under maxNodes until they have gone.
            had_spot, had_dedicated = seen.nodes.spot.working, seen.nodes.dedicated.working
            spot = min(spot, max(spec.node_limit - had_dedicated, had_spot, 0))
            dedicated = min(dedicated, max(spec.node_limit - had_spot, had_dedicated, 0))
        stalled = self._stalled and nodes == 0 and load.queued_cores > 0
        return Target(load, self._demand, nodes, dedicated, spot, stalled, self._rule_error, is_exact, self._low.since)

    def record_applied(self, nodes: int) -> None:
        """scaleDownAfter keeps nodes that were asked for. A wish that never reached the backend isn't kept."""
        self._nodes = min(self._nodes, nodes)

    def due(self, pool: Pool) -> list[float]:
        """When a decision may change with nothing but time."""
        scaling = pool.spec.scaling
        if scaling.mode == "Paused":
            return []
        times = [self._low.since + self._scale_down_after(pool)] if self._low.since is not None else []
        wait = _BETWEEN_SLICES if self._parsing else scaling.interval
        return [*times, self._last_tick + wait] if scaling.stepwise else times

    def _scale_down_after(self, pool: Pool) -> float:
        stated = pool.spec.scaling.scale_down_after
        return stated if stated is not None else self._pace.scale_down_after if pool.traits.boots else 0.0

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
            self._bands, self._table = scaling.stepwise, stepwise.RuleTable(scaling.stepwise)
        self._last_tick, self._parsing = now, False
        try:
            if not self._table.parse_slice(load.supply):
                self._parsing = True
                return
            values = stepwise.variables(load, self._demand, scaling.interval)
            self._demand = step(self._table, values, limits)
        except Problem as problem:
            self._rule_error, self._stalled = problem.cause, False
        else:
            self._rule_error, self._stalled = None, has_work and load.supply == 0

    def _update_dedicated(self, pool: Pool, seen: Observation, need: NodeNeed, wanted: int, now: float) -> None:
        spec, pace, fallback = pool.spec, self._pace, self.fallback
        if spec.spot.fallback == "WhenShort":
            wait = spec.spot.fallback_after
            fallback.decide(wanted, spec.node_limit, seen, wait, wait, now)
        elif need.barred_from_spot >= min(need.nodes, spec.dedicated_limit) > 0 and not seen.spot_missing:
            fallback.dedicated = need.dedicated
        else:
            fallback.decide(need.nodes, spec.node_limit, seen, pace.reaction, pace.reaction, now)
            if need.needs_every_node:
                fallback.fill_up(need.nodes, seen)
            fallback.dedicated = max(fallback.dedicated, need.dedicated)


def _nodes_for_planned_slots(seen: Observation, snapshots: Sequence[JobSnapshot]) -> tuple[int, int, bool]:
    """For the jobs that have several pools: their nodes, how many of those are dedicated, and whether there are any."""
    nodes, dedicated, found = 0.0, 0.0, False
    for snapshot in snapshots:
        if planned := snapshot.planned:
            nodes += seen.packing.nodes_for(snapshot.task.base_request, planned.spot + planned.dedicated)
            dedicated, found = dedicated + seen.packing.nodes_for(snapshot.task.base_request, planned.dedicated), True
    return whole_nodes(nodes), whole_nodes(dedicated), found


def step(table: stepwise.RuleTable, values: dict[str, float], limits: Limits) -> float:
    """One tick of the rules."""
    term = table.match(values)
    if term is None:
        return limits.settle(lambda _: values["demand"], values["supply"])

    def wish(supply: float) -> float:
        try:
            return term.value(values | {"supply": supply})
        except Problem:
            # A supply that the pool doesn't have may divide by zero. Only the real one can be an error.
            return term.value(values)

    return limits.settle(wish, values["supply"])
