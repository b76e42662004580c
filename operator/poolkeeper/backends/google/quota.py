"""The quota of one project, across all the pools that draw on it. No I/O."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.backends.google.costs import PER_JOB, PROJECT_WIDE, spot_metric_of
from poolkeeper.backends.google.states import QuotaReading
from poolkeeper.jobs.snapshot import Rank
from poolkeeper.planning.cloud_shares import CloudShares, NamespaceDemand

Amounts = Mapping[str, float]


class Headroom(NamedTuple):
    """How many more VMs fit within the quotas."""

    nodes: float
    # The metric that allows the fewest VMs.
    metric: str


class _LearnedLimit(NamedTuple):
    limit: float
    until: float


@dataclass(eq=False)
class PoolQuotaUsage:
    """What one pool takes of its project's quotas, and which quotas its jobs wait for."""

    region: str
    namespace: str
    weight: float = 1.0
    # By metric: the quota that all the pool's waves need, and the quota of the VMs that are known to exist.
    reserved: Counter[str] = field(default_factory=Counter)
    in_use: Counter[str] = field(default_factory=Counter)
    waves: int = 0
    oldest_wave: float = math.inf
    # By metric, the rank of the pool's first job that waits for the quota, as of the plan at `planned_at`.
    first_in_line: dict[str, Rank] = field(default_factory=dict)
    planned_at: float = 0.0


class ProjectQuota:
    """The quota usage of every pool in one project. The pools share this object."""

    def __init__(self) -> None:
        self.usages: list[PoolQuotaUsage] = []
        self._regions: dict[str, RegionQuota] = {}

    def region(self, name: str) -> "RegionQuota":
        return self._regions.setdefault(name, RegionQuota(name, self.usages))

    async def close(self) -> None:
        pass


class RegionQuota:
    """A project's quotas as they apply in one region. A few metrics are shared with the project's other regions."""

    def __init__(self, region: str, usages: list[PoolQuotaUsage]) -> None:
        self._region = region
        self.usages = usages
        self.limits: dict[str, float] = {}
        # By metric, an estimate of the usage that is not ours.
        self._used_by_others: dict[str, float] = {}
        # By the time of a recent reading, and by metric: the most that others could have used then.
        self._most_by_others: dict[float, Amounts] = {}
        # Limits that Compute doesn't report but a Batch job's event revealed, and until when to believe them.
        self._learned: dict[str, _LearnedLimit] = {}
        self._shares: defaultdict[str, CloudShares] = defaultdict(CloudShares)

    @property
    def regional_usages(self) -> list[PoolQuotaUsage]:
        return [pool_usage for pool_usage in self.usages if pool_usage.region == self._region]

    def _competes(self, pool_usage: PoolQuotaUsage, metric: str) -> bool:
        return pool_usage.region == self._region or metric in PROJECT_WIDE

    def _total(self, metric: str, in_use: bool = False) -> float:
        usages = (pool_usage for pool_usage in self.usages if self._competes(pool_usage, metric))
        return sum((pool_usage.in_use if in_use else pool_usage.reserved)[metric] for pool_usage in usages)

    def record_reading(self, reading: Mapping[str, QuotaReading], now: float, poll_seconds: float) -> None:
        """Take the limits from a reading, and estimate how much of each quota others use.

        The reading's usage includes our VMs that exist by now, and we can't tell whether a booting VM does. So the
        usage by others lies in a range, and the last estimate stands as long as it is inside that range.

        A VM of ours that has just gone is counted until its pool's next poll, which makes the range too low. So the
        estimate falls only once all recent readings agree.
        """
        self._most_by_others = {at: most for at, most in self._most_by_others.items() if now - at <= 2 * poll_seconds}
        self._most_by_others[now] = {
            metric: usage - self._total(metric, in_use=True) for metric, (_, usage) in reading.items()
        }
        self.limits = {metric: limit for metric, (limit, _) in reading.items()}
        for metric, (_, usage) in reading.items():
            least = usage - self._total(metric)
            most = max(recent.get(metric, 0.0) for recent in self._most_by_others.values())
            self._used_by_others[metric] = max(0.0, least, min(most, self._used_by_others.get(metric, most)))

    def learn(self, metric: str, limit: float, until: float) -> None:
        self._learned[metric] = _LearnedLimit(limit, until)

    def _limit(self, metric: str, configured: Amounts, now: float) -> float:
        """The limit that Google reports or an event revealed, or the pool's `quotaLimits` if that is lower."""
        limit = math.inf
        if metric in self.limits:
            limit = self.limits[metric]
        elif metric in self._learned and now < self._learned[metric].until:
            limit = self._learned[metric].limit
        return min(limit, configured.get(metric, math.inf))

    def charged(self, cost: Amounts, spot: bool, configured: Amounts) -> dict[str, float]:
        """A VM's cost by the metrics that Google charges. A spot VM takes spot quota where the project has any."""

        def metric_for(metric: str) -> str:
            spot_metric = spot_metric_of(metric) if spot else None
            if spot_metric and (self.limits.get(spot_metric) or configured.get(spot_metric)):
                return spot_metric
            return metric

        return {metric_for(metric): amount for metric, amount in cost.items()}

    def headroom(self, cost: Amounts, configured: Amounts, now: float) -> Headroom:
        """How many VMs of this cost one more Batch job may have."""
        if self._free(PER_JOB, configured, now) < 1:
            return Headroom(0, PER_JOB)
        return min(Headroom(self._free(metric, configured, now) / amount, metric) for metric, amount in cost.items())

    def _free(self, metric: str, configured: Amounts, now: float) -> float:
        others = self._used_by_others.get(metric, 0.0) if metric in self.limits else 0.0
        return max(0.0, self._limit(metric, configured, now) - others - self._total(metric))

    def headroom_within_share(
        self, own: PoolQuotaUsage, cost: Amounts, configured: Amounts, since: float, now: float
    ) -> Headroom:
        """How many VMs of this cost leave other namespaces that have waited since `since` their shares."""
        headroom = Headroom(math.inf, PER_JOB)
        for metric, amount in {**cost, PER_JOB: 1}.items():
            demands = self._demands(own, metric, since)
            waiting = [namespace for namespace, demand in demands.items() if demand.wanted > demand.held]
            free = self._free(metric, configured, now) if len(waiting) > 1 else math.inf
            if math.isinf(free):
                continue
            shares = self._shares[metric].divide(free + self._total(metric), demands, amount, now)
            lacking = {namespace: shares[namespace] - demands[namespace].held for namespace in waiting}
            own_lack = lacking.pop(own.namespace)
            nodes: float = round((free - sum(max(0.0, lack) for lack in lacking.values())) / amount)
            # Some namespace must be allowed the next VM, or that VM's quota would stay unused.
            if own_lack >= max(lacking.values()):
                nodes = max(1, nodes)
            if metric == PER_JOB and nodes >= 1:
                continue
            headroom = min(headroom, Headroom(max(0, nodes), metric))
        return headroom

    def _demands(self, own: PoolQuotaUsage, metric: str, since: float) -> dict[str, NamespaceDemand]:
        """A namespace that waits for a quota is taken to want all of it."""
        demands: dict[str, NamespaceDemand] = {}
        for pool_usage in self.usages:
            if self._competes(pool_usage, metric):
                held, wanted, _ = demands.get(pool_usage.namespace, (0.0, 0.0, 0.0))
                is_waiting = pool_usage is own or (
                    pool_usage.planned_at >= since and metric in pool_usage.first_in_line
                )
                reserved = pool_usage.reserved[metric]
                wanted = math.inf if is_waiting else wanted + reserved
                demands[pool_usage.namespace] = NamespaceDemand(held + reserved, wanted, pool_usage.weight)
        return demands

    def why_waiting(self, metric: str, cost: Amounts, configured: Amounts, now: float) -> Cause:
        needs = {**cost, PER_JOB: 1}
        for name, amount in needs.items():
            if amount > (limit := self._limit(name, configured, now)):
                short = f"one VM needs {amount:g} of quota {name}, whose limit is {limit:g}: {amount - limit:g} too few"
                return Cause(Reason.EXCEEDS_QUOTA, f"{short}; raise the quota or use a smaller machineType")
        limit = self._limit(metric, configured, now)
        return Cause(
            Reason.WAITING_FOR_QUOTA,
            f"waiting for {needs[metric]:g} of quota {metric} (limit {limit:g}); "
            "it comes free as other work ends, or you can have the quota raised",
        )

    def metric_awaited_by_other_pool(self, own: PoolQuotaUsage, rank: Rank, cost: Amounts, since: float) -> str | None:
        """A metric that this job needs, and for which a higher-ranked job of its namespace waits in another pool."""
        for pool_usage in self.usages:
            if pool_usage is own or pool_usage.namespace != own.namespace or pool_usage.planned_at < since:
                continue
            for metric, other_rank in pool_usage.first_in_line.items():
                is_needed = metric in cost or metric == PER_JOB
                if is_needed and self._competes(pool_usage, metric) and other_rank < rank:
                    return metric
        return None
