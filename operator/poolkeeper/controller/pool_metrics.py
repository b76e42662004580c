"""Exports the Prometheus metrics of pools and their jobs."""

from collections import Counter
from collections.abc import Iterable
from typing import get_args

from poolkeeper import metrics
from poolkeeper.api.conditions import ConditionType
from poolkeeper.api.job_status import Phase
from poolkeeper.api.pool_status import PoolNodes
from poolkeeper.controller import job_status
from poolkeeper.controller.cluster import Ref
from poolkeeper.controller.tracked import Tracked
from poolkeeper.controller.tracked_job import Progress, TrackedJob
from poolkeeper.controller.tracked_pool import TrackedPool
from poolkeeper.jobs.cost import NodeTime
from poolkeeper.jobs.job import Job


def count_progress(pool: Ref, tracked: TrackedJob, job: Job) -> None:
    """Add to the counters what has happened to a job since the last call."""
    before = tracked.counted[pool.name]
    now = Progress.of(job, pool.name)
    labels = (pool.namespace, pool.name)
    if now == before:
        return
    tracked.counted[pool.name] = now
    if now.preemptions > before.preemptions:
        metrics.PREEMPTIONS.labels(*labels).inc(now.preemptions - before.preemptions)
    if now.succeeded > before.succeeded:
        metrics.TASKS_ENDED.labels(*labels, "succeeded").inc(now.succeeded - before.succeeded)
    if now.failed > before.failed:
        metrics.TASKS_ENDED.labels(*labels, "failed").inc(now.failed - before.failed)
    if (started := job.ledger.started_at) and not before.started and not job.ledger.run:
        metrics.QUEUE_WAIT.labels(*labels).observe(max(0.0, started - job.ledger.created))


class NodeSeconds:
    """Counts one pool's node seconds. It keeps its series at hand, since every pass adds to them."""

    def __init__(self, pool: Ref) -> None:
        self._spot = metrics.NODE_SECONDS.labels(pool.namespace, pool.name, "spot")
        self._dedicated = metrics.NODE_SECONDS.labels(pool.namespace, pool.name, "dedicated")
        self._overcounted = NodeTime()

    def add(self, time: NodeTime) -> None:
        """A counter can't fall, so a correction is taken off what comes next."""
        spot, dedicated = self._overcounted.plus(time)
        if spot > 0:
            self._spot.inc(spot)
        if dedicated > 0:
            self._dedicated.inc(dedicated)
        self._overcounted = NodeTime(min(spot, 0.0), min(dedicated, 0.0))


def count_error(pool: Ref) -> None:
    metrics.RECONCILE_ERRORS.labels(pool.namespace, pool.name).inc()


def export(pool: TrackedPool, jobs: Iterable[TrackedJob]) -> None:
    labels = (pool.ref.namespace, pool.ref.name)
    status = pool.status
    metrics.SUPPLY.labels(*labels).set(status.supply)
    metrics.DEMAND.labels(*labels).set(status.demand)
    metrics.APPLIED_DEMAND.labels(*labels).set(status.applied_demand)
    metrics.QUEUED.labels(*labels).set(status.queued_cores)
    metrics.ALLOCATION.labels(*labels).set(status.allocation)
    metrics.UTILISATION.labels(*labels).set(status.utilisation)
    if status.cost:
        metrics.SPEND.labels(*labels).set(status.cost.spend)
        metrics.SAVING.labels(*labels).set(status.cost.saving)
    for capacity, states in (status.nodes or PoolNodes()).wire().items():
        for state, count in states.items():
            metrics.NODES.labels(*labels, capacity, state).set(count)
    if status.pods:
        for state, count in status.pods.wire().items():
            metrics.PODS.labels(*labels, state).set(count)
    for kind, condition in pool.conditions.items():
        metrics.CONDITION.labels(*labels, kind).set(condition.status == "True")
    # A counter must be seen at 0 for its first rise to count.
    for counter in (metrics.PREEMPTIONS, metrics.RECONCILE_ERRORS, metrics.QUEUE_WAIT):
        counter.labels(*labels)
    for result in ("succeeded", "failed"):
        metrics.TASKS_ENDED.labels(*labels, result)
    _export_jobs(labels, jobs)


def _counts_in(job: Job, pool_name: str, is_home: bool) -> dict[str, int]:
    done = Progress.of(job, pool_name)
    running = len(job.running_in(pool_name))
    queued = len(job.held_in(pool_name)) - running
    if is_home:
        queued += len(job.ready) + len(job.waiting)
    return {"queued": queued, "running": running, "succeeded": done.succeeded, "failed": done.failed}


def _export_jobs(labels: tuple[str, str], jobs: Iterable[TrackedJob]) -> None:
    tasks = dict.fromkeys(("queued", "running", "succeeded", "failed"), 0)
    phases: Counter[str] = Counter()
    at_risk = 0
    for tracked in jobs:
        if job := tracked.job:
            is_home = not job.spec.has_several_pools or job_status.home_pool(job) == labels[1]
            phases[job_status.phase(job)] += is_home
            at_risk += is_home and not job.finished and tracked.holds(ConditionType.DEADLINE_AT_RISK)
            counts = _counts_in(job, labels[1], is_home) if job.spec.has_several_pools else job_status.counts(job)
            for state, count in counts.items():
                if not (job.finished and state == "queued"):
                    tasks[state] += count
    for state, count in tasks.items():
        metrics.TASKS.labels(*labels, state).set(count)
    for phase in get_args(Phase):
        metrics.JOBS.labels(*labels, phase).set(phases[phase])
    metrics.JOBS_AT_RISK.labels(*labels).set(at_risk)


def export_waiting(objects: Iterable[TrackedPool | TrackedJob]) -> None:
    """Export the series for pools and jobs that make no progress, including jobs whose pool doesn't exist."""
    for gauge in (metrics.JOBS_WAITING, metrics.NOT_READY, metrics.CLEANUP_BLOCKED):
        gauge.clear()
    for tracked in objects:
        namespace = tracked.ref.namespace
        if isinstance(tracked, TrackedJob):
            pool_name = tracked.pool_names[0]
            is_over = tracked.leaving or tracked.holds(ConditionType.FAILED)
            if not is_over and (reason := _reason_if_false(tracked, ConditionType.ADMITTED)):
                metrics.JOBS_WAITING.labels(namespace, pool_name, reason).inc()
        else:
            pool_name = tracked.ref.name
            if reason := _reason_if_false(tracked, ConditionType.READY):
                metrics.NOT_READY.labels(namespace, pool_name, reason).set(1)
        if tracked.holds(ConditionType.CLEANUP_BLOCKED):
            metrics.CLEANUP_BLOCKED.labels(namespace, pool_name, tracked.ref.kind).inc()


def _reason_if_false(tracked: Tracked, kind: ConditionType) -> str | None:
    condition = tracked.conditions.get(kind)
    return condition.reason if condition and condition.status == "False" else None
