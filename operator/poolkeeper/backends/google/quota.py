"""The quota of one project, across all the pools that draw on it. No I/O."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.backends.google.costs import PER_JOB, PROJECT_WIDE, spot_twin
from poolkeeper.backends.google.states import QuotaReading
from poolkeeper.jobs.snapshot import Rank

Amounts = Mapping[str, float]


class Headroom(NamedTuple):
    nodes: float
    # The metric that decides.
    metric: str


class _Learned(NamedTuple):
    limit: float
    until: float


@dataclass(eq=False)
class QuotaShare:
    """One pool's part."""

    region: str
    # Of all its waves, and of the VMs that are known to exist.
    reserved: Counter[str] = field(default_factory=Counter)
    in_use: Counter[str] = field(default_factory=Counter)
    waves: int = 0
    oldest_wave: float = math.inf
    # The rank of its first job that waits for a quota, by metric, and when it last said so.
    first_in_line: dict[str, Rank] = field(default_factory=dict)
    planned_at: float = 0.0


class ProjectQuota:
    def __init__(self) -> None:
        self.shares: list[QuotaShare] = []
        self._regions: dict[str, RegionQuota] = {}

    def region(self, name: str) -> "RegionQuota":
        return self._regions.setdefault(name, RegionQuota(name, self.shares))

    async def close(self) -> None:
        pass


class RegionQuota:
    """As one region sees it. A few metrics are shared with the project's other regions."""

    def __init__(self, region: str, shares: list[QuotaShare]) -> None:
        self._region, self.shares = region, shares
        self.limits: dict[str, float] = {}
        self._others: dict[str, float] = {}
        # Limits that Compute doesn't report but an event gave away, and until when to believe them.
        self._learned: dict[str, _Learned] = {}

    @property
    def regional_shares(self) -> list[QuotaShare]:
        return [share for share in self.shares if share.region == self._region]

    def _competes(self, share: QuotaShare, metric: str) -> bool:
        return share.region == self._region or metric in PROJECT_WIDE

    def _total(self, metric: str, in_use: bool = False) -> float:
        shares = (share for share in self.shares if self._competes(share, metric))
        return sum((share.in_use if in_use else share.reserved)[metric] for share in shares)

    def record_reading(self, reading: Mapping[str, QuotaReading]) -> None:
        """Usage includes those of our VMs that exist by now, which for booting ones isn't known.

        So what others use lies in a range, and the last estimate stands as long as it is inside.
        """
        self.limits = {metric: limit for metric, (limit, _) in reading.items()}
        for metric, (_, usage) in reading.items():
            least, most = usage - self._total(metric), usage - self._total(metric, in_use=True)
            self._others[metric] = max(0.0, least, min(most, self._others.get(metric, most)))

    def learn(self, metric: str, limit: float, until: float) -> None:
        self._learned[metric] = _Learned(limit, until)

    def _limit(self, metric: str, given: Amounts, now: float) -> float:
        learned, until = self._learned.get(metric, (math.inf, 0.0))
        return min(self.limits.get(metric, learned if now < until else math.inf), given.get(metric, math.inf))

    def charged(self, cost: Amounts, spot: bool, given: Amounts) -> dict[str, float]:
        def metric_for(metric: str) -> str:
            twin = spot_twin(metric) if spot else None
            return twin if twin and (self.limits.get(twin) or given.get(twin)) else metric

        return {metric_for(metric): amount for metric, amount in cost.items()}

    def allowance(self, cost: Amounts, given: Amounts, now: float) -> Headroom:
        """How many VMs of this cost one more job may have."""

        def free(metric: str) -> float:
            others = self._others.get(metric, 0.0) if metric in self.limits else 0.0
            return max(0.0, self._limit(metric, given, now) - others - self._total(metric))

        if free(PER_JOB) < 1:
            return Headroom(0, PER_JOB)
        return min(Headroom(free(metric) / amount, metric) for metric, amount in cost.items())

    def why_waiting(self, metric: str, cost: Amounts, given: Amounts, now: float) -> Cause:
        needs = {**cost, PER_JOB: 1}
        for name, amount in needs.items():
            if amount > (limit := self._limit(name, given, now)):
                short = f"one VM needs {amount:g} of quota {name}, whose limit is {limit:g}: {amount - limit:g} too few"
                return Cause(Reason.EXCEEDS_QUOTA, f"{short}; raise the quota or use a smaller machineType")
        limit = self._limit(metric, given, now)
        return Cause(Reason.WAITING_FOR_QUOTA, f"waiting for {needs[metric]:g} of quota {metric} (limit {limit:g})")

    def is_promised(self, own: QuotaShare, rank: Rank, cost: Amounts, since: float) -> str | None:
        """A metric for which another pool has a job ahead of this one."""
        for share in self.shares:
            if share is not own and share.planned_at >= since:
                for metric, other in share.first_in_line.items():
                    if (metric in cost or metric == PER_JOB) and self._competes(share, metric) and other < rank:
                        return metric
        return None
