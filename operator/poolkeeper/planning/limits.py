"""Keeps demand within bounds, and makes sure that a step smaller than a node still moves the pool."""

import math
from collections.abc import Callable
from typing import NamedTuple

from poolkeeper.api.pool import PoolSpec
from poolkeeper.planning.observation import whole_nodes


class Limits(NamedTuple):
    """The size of a node and the bounds on a pool's demand, all in cores."""

    node: float
    minimum: float
    maximum: float
    surplus: float = math.inf
    backlog: float = math.inf

    @classmethod
    def of(cls, spec: PoolSpec, node_cores: float) -> "Limits":
        return cls(
            node_cores,
            spec.min_nodes * node_cores,
            spec.node_limit * node_cores,
            spec.scaling.surplus or math.inf,
            spec.scaling.backlog or math.inf,
        )

    def clamp(self, demand: float, supply: float) -> float:
        near_supply = min(max(demand, supply - self.backlog), supply + self.surplus)
        return min(max(near_supply, self.minimum), self.maximum)

    def nodes(self, demand: float) -> int:
        return whole_nodes(demand / self.node)

    def settle(self, demand_at: Callable[[float], float], supply: float) -> float:
        """Return the demand to keep. `demand_at` gives what the policy would ask for at any supply.

        Demand is met in whole nodes, rounding up, which would undo a small step down. So that is rounded down
        instead, unless the policy would at once want the node back: `supply - 1` is a step, but `10` is a level.
        """
        demand = self.clamp(demand_at(supply), supply)
        below = -whole_nodes(-demand / self.node) * self.node
        if below < demand < supply and self.clamp(demand_at(below), below) <= below:
            return below
        return demand
