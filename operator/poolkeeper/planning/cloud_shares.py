"""Divides one quota of a cloud account among the namespaces that contend for it, by their weights."""

from collections.abc import Mapping
from typing import NamedTuple

from poolkeeper.planning.fair_share import Claim, divide

# VMs are whole, so nobody can hold exactly its share. What a namespace has lacked is made up over this many seconds.
_MADE_UP_WITHIN = 2 * 3600.0
# That moves a share by at most this many VMs.
_MOST_VMS_MADE_UP = 1.5
# A longer time between two divisions means that nobody was contending.
_LONGEST_STEP = 120.0


class NamespaceDemand(NamedTuple):
    """How much of a quota one namespace holds and wants, in the quota's own unit."""

    held: float
    wanted: float
    weight: float


class CloudShares:
    """Remembers how far each namespace has been from its share of one quota. Nothing is stored."""

    def __init__(self) -> None:
        self._owed: dict[str, float] = {}
        self._divided_at = 0.0

    def divide(
        self, capacity: float, demands: Mapping[str, NamespaceDemand], vm_size: float, now: float
    ) -> dict[str, float]:
        """Return each namespace's share of `capacity`. `vm_size` is how much of the quota one VM takes."""
        claims = {namespace: Claim(demand.wanted, demand.weight) for namespace, demand in demands.items()}
        shares = divide(capacity, claims)
        step = min(max(0.0, now - self._divided_at), _LONGEST_STEP) / _MADE_UP_WITHIN
        self._divided_at = now
        # Quota that nobody holds, as during a handover, is owed to nobody.
        in_use = sum(demand.held for demand in demands.values()) / (sum(shares.values()) or 1)
        most = _MOST_VMS_MADE_UP * vm_size
        owed = {}
        for namespace, demand in demands.items():
            lacked = (shares[namespace] * in_use - demand.held) * step
            owed[namespace] = max(-most, min(most, self._owed.get(namespace, 0.0) + lacked))
        self._owed = owed
        return {
            namespace: share if share >= demands[namespace].wanted else max(0.0, share + owed[namespace])
            for namespace, share in shares.items()
        }
