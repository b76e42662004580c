"""The series for pools and jobs that don't get on. They cover jobs whose pool doesn't exist, too."""

from collections.abc import Iterable

from poolkeeper import metrics
from poolkeeper.api.conditions import ConditionType
from poolkeeper.controller.tracked import Tracked
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.controller.tracked_pool import TrackedPool


def export(objects: Iterable[TrackedPool | TrackedJob]) -> None:
    for gauge in (metrics.JOBS_WAITING, metrics.NOT_READY, metrics.CLEANUP_BLOCKED):
        gauge.clear()
    for tracked in objects:
        namespace = tracked.ref.namespace
        if isinstance(tracked, TrackedJob):
            pool_name = tracked.pool_names[0]
            is_over = tracked.leaving or tracked.holds(ConditionType.FAILED)
            if not is_over and (reason := _why_not(tracked, ConditionType.ADMITTED)):
                metrics.JOBS_WAITING.labels(namespace, pool_name, reason).inc()
        else:
            pool_name = tracked.ref.name
            if reason := _why_not(tracked, ConditionType.READY):
                metrics.NOT_READY.labels(namespace, pool_name, reason).set(1)
        if tracked.holds(ConditionType.CLEANUP_BLOCKED):
            metrics.CLEANUP_BLOCKED.labels(namespace, pool_name, tracked.ref.kind).inc()


def _why_not(tracked: Tracked, kind: ConditionType) -> str | None:
    condition = tracked.conditions.get(kind)
    return condition.reason if condition and condition.status == "False" else None
