"""Decides which autoscale formula a Batch pool should have, and when its dead nodes should be removed. No I/O."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.pool_status import PoolNodes
from poolkeeper.formula import FormulaError, check
from poolkeeper.formula.generate import HOLD_SIZE, Advice, generate, operator_sets_size
from poolkeeper.planning.autoscaling import Target
from poolkeeper.planning.fallback import Timer
from poolkeeper.planning.pace import Pace

ADVICE_LIFETIME = 1800.0
# The operator's node count makes up for too low a `slots_per_task`, so a rise within this factor needs no new formula.
_SIZE_TOLERANCE = 1.25


@functools.lru_cache(maxsize=1024)
def formula_fault(formula: str) -> str | None:
    try:
        check(formula)
    except FormulaError as error:
        return f"spec.scaling.formula: {error}"
    return None


@dataclass(frozen=True)
class DesiredFormula:
    """The formula that a pool should have, and the operator's `Advice` if that is written into the formula."""

    formula: str
    advice: Advice | None = None


class _Generated(NamedTuple):
    """The last generated formula with its inputs, kept so that it isn't generated again in every pass."""

    spec: PoolSpec
    slots: int
    desired: DesiredFormula


class FormulaBuilder:
    """Writes the operator's target of nodes into a pool's formula, and changes the formula as seldom as it can."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        # The advice in the formula that the pool has now.
        self.applied: Advice | None = None
        # These two go into the next advice. `Advice` describes them.
        self.unrunnable_tasks = 0
        self.most_nodes: int | None = None
        self._ignore_samples_until = 0.0
        self._last: _Generated | None = None

    def nodes_removed(self, now: float) -> None:
        self._ignore_samples_until = now + self._pace.sample_lag

    def spot_missing(self, spec: PoolSpec, nodes: PoolNodes) -> int:
        if not spec.on_spot:
            return 0
        if advice := self.applied:
            asked = min(advice.asked_nodes, advice.spot_limit, spec.node_limit - advice.dedicated)
        else:
            asked = spec.min_nodes
        return max(0, asked - nodes.spot.usable - nodes.spot.booting)

    def propose(
        self, spec: PoolSpec, slots: int, target: Target, slots_per_task: float | None, now: float
    ) -> DesiredFormula:
        """`slots_per_task` is the mean over the tasks that Azure has, or None if it has none."""
        if spec.scaling.mode == "Paused":
            return DesiredFormula(HOLD_SIZE)
        if spec.scaling.formula:
            return DesiredFormula(spec.scaling.formula.removeprefix("\ufeff"))
        advice = self._advise(spec, target, slots_per_task, now)
        last = self._last
        if last is None or last.spec is not spec or last.slots != slots or last.desired.advice != advice:
            last = self._last = _Generated(spec, slots, DesiredFormula(generate(spec, slots, advice), advice))
        return last.desired

    def _advise(self, spec: PoolSpec, target: Target, slots_per_task: float | None, now: float) -> Advice | None:
        old = self.applied
        dedicated = target.dedicated if spec.on_spot else 0
        # An idle pool needs no advice, so the advice that it has may expire.
        needed = (
            operator_sets_size(spec)
            or target.nodes > spec.min_nodes
            or dedicated
            or slots_per_task is not None
            or self.unrunnable_tasks
            or self.most_nodes is not None
        )
        if old is None and not needed:
            return None
        size, ignore_until = self._task_size(slots_per_task, now)
        held_back = spec.on_spot and target.spot < min(target.nodes, spec.node_limit - dedicated)
        spot_limit = target.spot if held_back or target.is_exact else spec.node_limit
        advice = Advice(
            target.nodes,
            dedicated,
            spot_limit,
            size,
            now + ADVICE_LIFETIME,
            ignore_until,
            self.unrunnable_tasks,
            self.most_nodes,
        )
        if old is None or replace(advice, expires=old.expires) != old:
            return advice
        # Advice that hasn't changed is renewed only while it is needed, once half of its lifetime has passed.
        if not needed or old.expires - now > ADVICE_LIFETIME / 2:
            return old
        return advice

    def _task_size(self, slots_per_task: float | None, now: float) -> tuple[float, float]:
        """Return the slots per task to advise, and the time until which the formula should ignore Azure's samples."""
        old = self.applied
        if old is None:
            return slots_per_task or 1.0, self._ignore_samples_until
        size = slots_per_task or old.slots_per_task
        ignore_until = max(self._ignore_samples_until, old.ignore_samples_until)
        if old.slots_per_task <= size <= old.slots_per_task * _SIZE_TOLERANCE:
            size = old.slots_per_task
        elif size > old.slots_per_task:
            ignore_until = now + self._pace.sample_lag
        return size, ignore_until


class DeadNodes:
    """Decides when preempted and broken nodes are due for removal.

    The formula works around preempted nodes, so they get time to come back. Broken nodes are billed, and go soon.
    """

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._preempted = Timer()
        self._broken = Timer()

    def are_due(self, nodes: PoolNodes, now: float, formula_waits: bool = False, at_quota: bool = False) -> bool:
        """While a new formula waits to be sent, removal waits longer, but not for ever: demand may never settle."""
        pace = self._pace
        patience = 3 if formula_waits else 1
        # Preempted nodes may hold the quota that their replacements need.
        grace = pace.reaction if at_quota else pace.dead_node_grace
        preempted_due = self._preempted.held(nodes.spot.preempted > 0, patience * grace, now)
        broken_due = self._broken.held(nodes.unusable > 0, patience * 2 * pace.reaction, now)
        return preempted_due or broken_due

    def removed(self) -> None:
        self._preempted.since = self._broken.since = None
