"""Which formula an Azure pool should have, and when its dead nodes should go."""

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
# The operator's node count makes up for a figure that is too low, so a small rise isn't worth a new formula.
_SIZE_TOLERANCE = 1.25


@functools.lru_cache(maxsize=1024)
def formula_fault(formula: str) -> str | None:
    try:
        check(formula)
    except FormulaError as error:
        return f"spec.scaling.formula: {error}"
    return None


@dataclass(frozen=True)
class Proposal:
    formula: str
    advice: Advice | None = None


class _Generated(NamedTuple):
    spec: PoolSpec
    slots: int
    proposal: Proposal


class Adviser:
    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self.applied: Advice | None = None
        # For the next advice, as `Advice` describes them.
        self.unrunnable_tasks = 0
        self.most_nodes: int | None = None
        self._ignore_samples_until = 0.0
        self._last: _Generated | None = None

    def nodes_removed(self, now: float) -> None:
        self._ignore_samples_until = now + self._pace.sample_lag

    def spot_missing(self, spec: PoolSpec, nodes: PoolNodes) -> int:
        advice = self.applied
        asked = (
            min(advice.asked_nodes, advice.spot_limit, spec.node_limit - advice.dedicated) if advice else spec.min_nodes
        )
        return max(0, asked - nodes.spot.usable - nodes.spot.booting) if spec.on_spot else 0

    def propose(self, spec: PoolSpec, slots: int, target: Target, slots_per_task: float | None, now: float) -> Proposal:
        """`slots_per_task` is the mean over the tasks that Azure has, or None if it has none."""
        if spec.scaling.mode == "Paused":
            return Proposal(HOLD_SIZE)
        if spec.scaling.formula:
            return Proposal(spec.scaling.formula.removeprefix("\ufeff"))
        advice = self._advise(spec, target, slots_per_task, now)
        last = self._last
        if last is None or last.spec is not spec or last.slots != slots or last.proposal.advice != advice:
            last = self._last = _Generated(spec, slots, Proposal(generate(spec, slots, advice), advice))
        return last.proposal

    def _advise(self, spec: PoolSpec, target: Target, slots_per_task: float | None, now: float) -> Advice | None:
        old = self.applied
        # An idle pool needs no advice, so what it has may lapse.
        dedicated = target.dedicated if spec.on_spot else 0
        needed = operator_sets_size(spec) or target.nodes > spec.min_nodes or dedicated or slots_per_task is not None
        needed = needed or self.unrunnable_tasks or self.most_nodes is not None
        if old is None and not needed:
            return None
        size = slots_per_task or (old.slots_per_task if old else 1.0)
        ignore_until = max(self._ignore_samples_until, old.ignore_samples_until if old else 0.0)
        if old and old.slots_per_task <= size <= old.slots_per_task * _SIZE_TOLERANCE:
            size = old.slots_per_task
        elif old and size > old.slots_per_task:
            ignore_until = now + self._pace.sample_lag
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
        unchanged = old is not None and replace(advice, expires=old.expires) == old
        return old if old and unchanged and (not needed or old.expires - now > ADVICE_LIFETIME / 2) else advice


class DeadNodes:
    """The formula works around preempted nodes, so they get time to come back. Broken ones are billed, and go soon."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._preempted, self._broken = Timer(), Timer()

    def are_due(self, nodes: PoolNodes, now: float, formula_waits: bool = False, at_quota: bool = False) -> bool:
        """While a new formula waits to be sent, removal waits longer, but not for ever: demand may never settle."""
        pace, patience = self._pace, 3 if formula_waits else 1
        # Preempted nodes may hold the quota that their replacements need.
        grace = pace.reaction if at_quota else pace.dead_node_grace
        preempted_due = self._preempted.held(nodes.spot.preempted > 0, patience * grace, now)
        broken_due = self._broken.held(nodes.unusable > 0, patience * 2 * pace.reaction, now)
        return preempted_due or broken_due

    def removed(self) -> None:
        self._preempted.since = self._broken.since = None
