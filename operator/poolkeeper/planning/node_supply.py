"""How many nodes a pool can be counted on for, when a quota's cores are divided among the jobs of several pools."""

import math

from poolkeeper.jobs.pool import Pool
from poolkeeper.planning.fallback import Timer
from poolkeeper.planning.observation import Observation
from poolkeeper.planning.pace import Pace

# A pool that loses its cores asks for no more nodes, and so can't see its shortage end. It gets another chance after
# this many boot times.
_RETRY_BOOTS = 8


class NodeSupply:
    """Notices that one pool doesn't get the nodes that it asks for."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._lacking = Timer()
        self._short_until = -math.inf

    def nodes(self, pool: Pool, seen: Observation, has_deadlines: bool, now: float) -> int:
        spec = pool.spec
        working = seen.nodes.usable + seen.nodes.booting
        if spec.scaling.mode != "Active":
            return working
        is_lacking = working * pool.node.cores < pool.status.demand - 1e-3
        if self._lacking.held(is_lacking, self._pace.boot, now):
            self._short_until = now + _RETRY_BOOTS * self._pace.boot
        if now >= self._short_until:
            return spec.node_limit
        may_buy = spec.spot.fallback == "WhenShort" or (spec.spot.fallback == "ForDeadlines" and has_deadlines)
        return min(spec.node_limit, working + (spec.dedicated_limit if may_buy else 0))
