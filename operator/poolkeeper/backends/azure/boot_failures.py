"""Keeps a pool from buying nodes again and again while every new one breaks. No I/O."""

import math

from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.pool_status import PoolNodes
from poolkeeper.planning.pace import Pace

_LONGEST_PAUSE_BOOTS = 15
# If the trial node doesn't come in this many boot times, the cloud has none to give, and a fallback mustn't wait.
_TRIAL_BOOTS = 4


class BootFailures:
    """Limits a pool's size after broken nodes are removed.

    One trial node is allowed at a time. Each time the trial node breaks too, a longer pause comes before the next.
    """

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._spec: PoolSpec | None = None
        self._usable = self._rounds = 0
        self._paused_until = self._trial_seen_at = -math.inf

    def record(self, spec: PoolSpec, nodes: PoolNodes, now: float) -> None:
        # An edit may have mended the cause.
        if nodes.usable > self._usable or spec != self._spec:
            self._rounds = 0
            self._paused_until = -math.inf
        self._spec = spec
        self._usable = nodes.usable
        if nodes.booting or nodes.unusable:
            self._trial_seen_at = now

    def removed(self, now: float) -> None:
        self._rounds += 1
        boots = 0
        if self._rounds > 1:
            boots = min(2 ** (self._rounds - 2), _LONGEST_PAUSE_BOOTS)
        self._paused_until = now + boots * self._pace.boot

    def most_nodes(self, now: float) -> int | None:
        """Return the most nodes that the pool may have now, or None for no limit."""
        # One broken node beside working ones is no pattern yet.
        if self._rounds == 0 or (self._rounds == 1 and self._usable):
            return None
        if now < self._paused_until:
            return self._usable
        waited = now - max(self._paused_until, self._trial_seen_at)
        return self._usable + 1 if waited < _TRIAL_BOOTS * self._pace.boot else None
