"""Lowers what a pool asks for after Google has reported a shortage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from poolkeeper.api.conditions import Cause, ConditionType, Reason
from poolkeeper.scaling.pace import Pace
from poolkeeper.scaling.wave_state import WaveState

# A shortage that nothing shows to be over is tried again after this many boot times.
_RETRY_BOOTS = 4


@dataclass
class Ceiling:
    nodes: int
    until: float
    condition: ConditionType
    cause: Cause


class Shortages:
    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        # By whether the VMs are dedicated.
        self.ceilings: dict[bool, Ceiling] = {}
        self._handled: dict[WaveState, float] = {}

    def is_starved(self, state: WaveState, now: float) -> bool:
        reported = state.shortage is not None and state.shortage.time >= state.full_at - self._pace.poll
        return state.nodes_missing > 0 and (reported or now - state.full_at > 2 * self._pace.boot)

    def update(self, states: Sequence[WaveState], now: float) -> None:
        """Also gives up the waves that have no VM, and ask for more than can be had."""
        for state in states:
            shortage, dedicated = state.shortage, state.wave.dedicated
            if shortage is None or not self.is_starved(state, now):
                continue
            up = sum(other.nodes_up for other in states if other.wave.dedicated == dedicated)
            until = now + _RETRY_BOOTS * self._pace.boot
            if shortage.metric is None:
                # One VM goes on asking, and shows when there are machines again.
                cause = Cause(Reason.ALLOCATION_FAILED, f"{shortage.text}; try other zones, or a spot fallback")
                self.ceilings[dedicated] = Ceiling(up + 1, until, ConditionType.CAPACITY_SHORT, cause)
            elif self._handled.get(state) != shortage.time:
                self._handled[state] = shortage.time
                cause = Cause(Reason.QUOTA_EXCEEDED, f"Google held VMs back ({shortage.text}), so fewer are asked for")
                nodes = up + math.floor(shortage.fits * state.wave.nodes + 1e-9)
                self.ceilings[dedicated] = Ceiling(nodes, until, ConditionType.QUOTA_BLOCKED, cause)
            if not state.busy_tasks and (shortage.metric or state.wave.nodes > 1):
                state.give_up()
        self._handled = {each: self._handled[each] for each in states if each in self._handled}
        self._lift(states, now)

    def _lift(self, states: Sequence[WaveState], now: float) -> None:
        for dedicated, ceiling in list(self.ceilings.items()):
            up = sum(state.nodes_up for state in states if state.wave.dedicated == dedicated)
            delivered = ceiling.condition is ConditionType.CAPACITY_SHORT and up >= ceiling.nodes
            if delivered or now >= ceiling.until:
                del self.ceilings[dedicated]
