"""Tracks how much Compute Engine quota is in use, and how many Spot VMs exist."""

from collections import Counter, defaultdict
from typing import NamedTuple

from poolkeeper.sandbox.google.behaviour import EmulatorState
from poolkeeper.sandbox.google.names import Location
from poolkeeper.sandbox.google.plan import VmPlan


class QuotaExcess(NamedTuple):
    """A request for more of a metric than its quota has left."""

    metric: str
    limit: float
    usage: float
    wanted: int


class Quotas:
    """Counts the quota that the emulator's VMs use in each location, and checks requests against the limits."""

    def __init__(self, emulator_state: EmulatorState) -> None:
        self._emulator_state = emulator_state
        self._usage: defaultdict[Location, Counter[str]] = defaultdict(Counter)
        self.peak_usage: dict[str, int] = {}
        self.shortage_events = 0
        self.spot_vms = 0

    def vm_cost(self, plan: VmPlan) -> Counter[str]:
        """A Spot VM draws on a preemptible quota once the project has any, and until then on the standard one."""
        cost: Counter[str] = Counter()
        for metric, amount in plan.cost.items():
            preemptible = _preemptible_metric(metric)
            if plan.is_spot and self._emulator_state.behaviour.quotas.get(preemptible):
                cost[preemptible] += amount
            else:
                cost[metric] += amount
        return cost

    def usage(self, location: Location, metric: str) -> float:
        return self._usage_in_scope(location, metric)[metric] + self._emulator_state.behaviour.other_usage.get(
            metric, 0
        )

    def shortage(self, location: Location, cost: Counter[str]) -> QuotaExcess | None:
        for metric, wanted in cost.items():
            limit = self._emulator_state.behaviour.quotas.get(metric)
            usage = self.usage(location, metric)
            if limit is not None and usage + wanted > limit:
                return QuotaExcess(metric, limit, usage, wanted)
        return None

    def take(self, location: Location, cost: Counter[str]) -> None:
        for metric, amount in cost.items():
            usage = self._usage_in_scope(location, metric)
            usage[metric] += amount
            self.peak_usage[metric] = max(self.peak_usage.get(metric, 0), usage[metric])

    def release(self, location: Location, cost: Counter[str]) -> None:
        for metric, amount in cost.items():
            self._usage_in_scope(location, metric)[metric] -= amount

    def _usage_in_scope(self, location: Location, metric: str) -> Counter[str]:
        """Return the counter that holds the metric: the whole project's or the region's."""
        if metric.endswith("_ALL_REGIONS"):
            return self._usage[location._replace(region="")]
        return self._usage[location]


def _preemptible_metric(metric: str) -> str:
    if metric.endswith("CPUS") or metric == "CPUS_PER_VM_FAMILY":
        return "PREEMPTIBLE_CPUS"
    return "PREEMPTIBLE_LOCAL_SSD_GB" if metric == "LOCAL_SSD_TOTAL_GB" else f"PREEMPTIBLE_{metric}"
