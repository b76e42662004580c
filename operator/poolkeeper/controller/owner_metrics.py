"""Exports the Prometheus metrics of one namespace's owners and quotas."""

from collections.abc import Iterable

from poolkeeper import metrics
from poolkeeper.api import usage
from poolkeeper.api.conditions import ConditionType
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.controller.tracked_quota import TrackedQuota

_MOST_OWNERS = 50
GAUGES = (
    metrics.OWNER_CORES,
    metrics.OWNER_WAITING,
    metrics.QUOTA_CORES,
    metrics.QUOTA_MAX_CORES,
    metrics.QUOTA_SPENT,
    metrics.QUOTA_BUDGET,
)


class OwnerMetrics:
    """Gives a namespace's first owners series of their own, so that the number of series is bounded."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._labelled: set[str] = set()
        # A counter can't fall, so a correction is taken off what comes next.
        self._overcounted: dict[str, float] = {}

    def _label(self, owner: str) -> str:
        if len(self._labelled) < _MOST_OWNERS:
            self._labelled.add(owner)
        if owner not in self._labelled:
            return usage.OTHERS
        return owner or "(none)"

    def add_spend(self, owner: str, amount: float) -> None:
        label = self._label(owner)
        amount -= self._overcounted.pop(label, 0.0)
        if amount < 0:
            self._overcounted[label] = -amount
        metrics.OWNER_SPEND.labels(self._namespace, label).inc(max(0.0, amount))

    def export_job(self, tracked: TrackedJob) -> None:
        """Add a job to the gauges, which the caller has cleared."""
        job = tracked.job
        if job is None or job.finished:
            return
        labels = (self._namespace, self._label(tracked.owner))
        metrics.OWNER_CORES.labels(*labels).inc(job.account.running_cores(job.running) if job.running else 0)
        admitted = tracked.conditions.get(ConditionType.ADMITTED)
        if admitted and admitted.status == "False" and not tracked.leaving:
            metrics.OWNER_WAITING.labels(*labels, admitted.reason).inc()

    def export_quotas(self, quotas: Iterable[TrackedQuota]) -> None:
        for quota in quotas:
            labels = (self._namespace, quota.ref.name)
            metrics.QUOTA_CORES.labels(*labels).set(quota.status.cores)
            metrics.QUOTA_SPENT.labels(*labels).set(quota.status.spent)
            if quota.spec and quota.spec.max_cores is not None:
                metrics.QUOTA_MAX_CORES.labels(*labels).set(quota.spec.max_cores)
            if quota.spec and quota.spec.budget:
                metrics.QUOTA_BUDGET.labels(*labels).set(quota.spec.budget.amount)
