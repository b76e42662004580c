"""Divides a Batch account's quota of spot or dedicated cores among the namespaces whose pools contend for it. No I/O.

Batch doesn't tell its clients the quota, and other clients may use part of it. So while Azure refuses a pool more
nodes, the quota is taken to be what our pools have lately held together.
"""

import math
from collections import deque
from typing import NamedTuple

from poolkeeper.planning.cloud_shares import CloudShares, NamespaceDemand
from poolkeeper.planning.fair_share import Claim, divide
from poolkeeper.planning.pace import Pace

# A refusal, or a pool's last report, is believed for this many evaluations of a formula.
_BELIEVED_FOR = 6
# The quota is the most that was held in this many evaluations, since pools hold less during a handover.
_MEASURED_OVER = 12
# A pool gives a node up once its share is this little above the next lower whole node.
_ROUNDING = 0.05


class PoolDemand(NamedTuple):
    """What one pool holds and wants of the quota, in nodes."""

    namespace: str
    weight: float
    cores_a_node: float
    held: int
    wanted: int
    is_refused: bool
    at: float


class CoreQuota:
    """Is shared by the pools that use one account and one type of node, whatever their credentials."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._pools: dict[str, PoolDemand] = {}
        self._shares = CloudShares()
        self._refused_at = -math.inf
        # Times, and the cores that were held then. The cores fall from first to last.
        self._peaks: deque[tuple[float, float]] = deque()

    def most_nodes(self, pool_uid: str, demand: PoolDemand) -> int | None:
        """Record the pool's demand, and return its share in nodes. None if no other namespace contends."""
        now = demand.at
        since = now - _BELIEVED_FOR * self._pace.evaluation
        self._pools = {uid: other for uid, other in self._pools.items() if other.at > since} | {pool_uid: demand}
        if demand.is_refused and demand.held < demand.wanted:
            self._refused_at = now
        demands = self._by_namespace()
        capacity = self._capacity(sum(namespace.held for namespace in demands.values()), now)
        if len(demands) < 2 or self._refused_at < since or not capacity or demand.namespace not in demands:
            return None
        share = self._shares.divide(capacity, demands, demand.cores_a_node, now)[demand.namespace]
        own_pools = {uid: pool for uid, pool in self._pools.items() if pool.namespace == demand.namespace}
        cores = divide(share, {uid: Claim(pool.wanted * pool.cores_a_node) for uid, pool in own_pools.items()})
        # Rounding up keeps some pool asking for more, which shows whether the quota has grown.
        return math.ceil(cores[pool_uid] / demand.cores_a_node - _ROUNDING)

    def _by_namespace(self) -> dict[str, NamespaceDemand]:
        demands: dict[str, NamespaceDemand] = {}
        for pool in self._pools.values():
            if pool.held or pool.wanted:
                held, wanted, _ = demands.get(pool.namespace, (0.0, 0.0, 0.0))
                cores = pool.cores_a_node
                demands[pool.namespace] = NamespaceDemand(
                    held + pool.held * cores, wanted + pool.wanted * cores, pool.weight
                )
        return demands

    def _capacity(self, held: float, now: float) -> float:
        peaks = self._peaks
        while peaks and peaks[-1][1] <= held:
            peaks.pop()
        peaks.append((now, held))
        while peaks[0][0] < now - _MEASURED_OVER * self._pace.evaluation:
            peaks.popleft()
        return peaks[0][1]

    def leave(self, pool_uid: str) -> None:
        self._pools.pop(pool_uid, None)

    async def close(self) -> None:
        """There is nothing to close."""
