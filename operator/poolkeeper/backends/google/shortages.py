"""Lowers what a pool asks for after Google has reported a shortage. No I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from poolkeeper.api.conditions import Cause, ConditionType, Reason
from poolkeeper.backends.google.follower import Follower
from poolkeeper.backends.google.quota import Quota
from poolkeeper.scaling.pace import Pace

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
        self._handled: dict[str, float] = {}

    def is_starved(self, follower: Follower, now: float) -> bool:
        reported = follower.shortage is not None and follower.shortage.time >= follower.full_at - self._pace.poll
        return follower.nodes_missing > 0 and (reported or now - follower.full_at > 2 * self._pace.boot)

    def update(self, followers: Sequence[Follower], quota: Quota, now: float) -> list[Follower]:
        """Returns the waves to give up: those that have no VM, and ask for more than can be had."""
        give_up = []
        for follower in followers:
            shortage, dedicated = follower.shortage, follower.wave.dedicated
            if shortage is None or not self.is_starved(follower, now):
                continue
            up = sum(other.nodes_up for other in followers if other.wave.dedicated == dedicated)
            until = now + _RETRY_BOOTS * self._pace.boot
            if shortage.metric is None:
                # One VM goes on asking, and shows when there are machines again.
                cause = Cause(Reason.ALLOCATION_FAILED, f"{shortage.text}; try other zones, or a spot fallback")
                self.ceilings[dedicated] = Ceiling(up + 1, until, ConditionType.CAPACITY_SHORT, cause)
            elif self._handled.get(follower.id) != shortage.time:
                self._handled[follower.id] = shortage.time
                cause = Cause(Reason.QUOTA_EXCEEDED, f"Google held VMs back ({shortage.text}), so fewer are asked for")
                nodes = up + math.floor(shortage.fits * follower.wave.nodes + 1e-9)
                self.ceilings[dedicated] = Ceiling(nodes, until, ConditionType.QUOTA_BLOCKED, cause)
                if shortage.limit is not None:
                    quota.learn(shortage.metric, shortage.limit, now + self._pace.wave)
            if not follower.busy_tasks and (shortage.metric or follower.wave.nodes > 1):
                give_up.append(follower)
        self._handled = {each.id: self._handled[each.id] for each in followers if each.id in self._handled}
        self._lift(followers, now)
        return give_up

    def _lift(self, followers: Sequence[Follower], now: float) -> None:
        for dedicated, ceiling in list(self.ceilings.items()):
            up = sum(follower.nodes_up for follower in followers if follower.wave.dedicated == dedicated)
            delivered = ceiling.condition is ConditionType.CAPACITY_SHORT and up >= ceiling.nodes
            if delivered or now >= ceiling.until:
                del self.ceilings[dedicated]
