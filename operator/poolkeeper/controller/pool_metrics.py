"""One pool's series."""

from collections import Counter
from collections.abc import Iterable
from typing import get_args

from poolkeeper import metrics
from poolkeeper.api.conditions import ConditionType
from poolkeeper.api.job_status import Phase
from poolkeeper.api.pool_status import PoolNodes
from poolkeeper.controller import job_status
from poolkeeper.controller.cluster import Ref
from poolkeeper.controller.tracked_job import Progress, TrackedJob
from poolkeeper.controller.tracked_pool import TrackedPool
from poolkeeper.jobs.cost import NodeTime
from poolkeeper.jobs.job import Job


def count_progress(pool: Ref, tracked: TrackedJob, job: Job) -> None:
    """Add to the counters what has happened to a job since the last call."""
    before, now, labels = tracked.counted[pool.name], Progress.of(job, pool.name), (pool.namespace, pool.name)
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
    """Keeps its series at hand, since every pass adds to them."""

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
    for gauge, value in (
        (metrics.SUPPLY, status.supply),
        (metrics.DEMAND, status.demand),
        (metrics.APPLIED_DEMAND, status.applied_demand),
        (metrics.QUEUED, status.queued_cores),
        (metrics.ALLOCATION, status.allocation),
        (metrics.UTILISATION, status.utilisation),
        *(((metrics.SPEND, status.cost.spend), (metrics.SAVING, status.cost.saving)) if status.cost else ()),
    ):
        gauge.labels(*labels).set(value)
    for capacity, states in (status.nodes or PoolNodes()).wire().items():
        for state, count in states.items():
            metrics.NODES.labels(*labels, capacity, state).set(count)
    for state, count in status.pods.wire().items() if status.pods else ():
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
    done, running = Progress.of(job, pool_name), len(job.running_in(pool_name))
    queued = len(job.held_in(pool_name)) - running + (len(job.ready) + len(job.waiting) if is_home else 0)
    return {"queued": queued, "running": running, "succeeded": done.succeeded, "failed": done.failed}


def _export_jobs(labels: tuple[str, str], jobs: Iterable[TrackedJob]) -> None:
    tasks = dict.fromkeys(("queued", "running", "succeeded", "failed"), 0)
    phases: Counter[str] = Counter()
    at_risk = 0
    for tracked in jobs:
        if job := tracked.job:
            is_home = not job.spec.is_spread or job_status.home_pool(job) == labels[1]
            phases[job_status.phase(job)] += is_home
            at_risk += is_home and not job.finished and tracked.holds(ConditionType.DEADLINE_AT_RISK)
            counts = _counts_in(job, labels[1], is_home) if job.spec.is_spread else job_status.counts(job)
            for state, count in counts.items():
                tasks[state] += 0 if job.finished and state == "queued" else count
    for state, count in tasks.items():
        metrics.TASKS.labels(*labels, state).set(count)
    for phase in get_args(Phase):
        metrics.JOBS.labels(*labels, phase).set(phases[phase])
    metrics.JOBS_AT_RISK.labels(*labels).set(at_risk)
