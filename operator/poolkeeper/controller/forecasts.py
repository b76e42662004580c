"""Estimates when a job will finish, allowing for the jobs that it waits for."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from poolkeeper.controller.dependencies import Dependencies
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.jobs import gates
from poolkeeper.jobs.indexes import frozen
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.pool import Pool
from poolkeeper.planning import forecast
from poolkeeper.planning.deadlines import Forecast
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.snapshot import PoolCapacity

# A longer chain of jobs gets no forecast.
_MAX_STAGES = 100


class QueueOfPool(NamedTuple):
    """What a pool has published, and its unfinished jobs in rank order."""

    capacity: PoolCapacity
    jobs: Sequence[Job]


class Forecasts:
    """Works out jobs' finish times along their chains of dependencies. Its cache holds for one value of `now`."""

    def __init__(
        self, dependencies: Dependencies, queue_of: Callable[[Pool], QueueOfPool | None], pace: Pace, now: float
    ) -> None:
        self._dependencies = dependencies
        self._queue_of = queue_of
        self._pace = pace
        self._now = now
        self._finishes: dict[TrackedJob, float | None] = {}
        # The jobs that will stop at their cap, or wait for a job that will.
        self._capped: set[TrackedJob] = set()
        # By the pool's name, and then by the job's uid.
        self._seconds_behind: dict[str, dict[str, float]] = {}

    def update(self, tracked: TrackedJob, job: Job, planned: Forecast | None) -> None:
        """Set the forecast of a job with a deadline. `planned` covers only tasks that wait for no other job."""
        assert job.deadline is not None
        if not job.waiting:
            tracked.forecast = planned
        elif self._now - tracked.forecast_at >= self._pace.replanning:
            finish = self._finish_of(tracked, 0)
            is_late = (finish or self._now) > job.deadline
            tracked.forecast = Forecast(self.finish_of(tracked), is_late, tracked in self._capped)
            if tracked.forecast.finish:
                tracked.forecast_at = self._now

    def finish_of(self, tracked: TrackedJob) -> float | None:
        finish = self._finish_of(tracked, 0)
        return None if finish == math.inf else finish

    def _finish_of(self, tracked: TrackedJob | None, stage: int) -> float | None:
        if tracked is None or tracked.job is None or stage > _MAX_STAGES:
            return None
        if tracked not in self._finishes:
            # This placeholder ends the recursion if jobs wait for each other in a cycle.
            self._finishes[tracked] = None
            self._finishes[tracked] = self._estimate_finish(tracked, tracked.job, stage)
        return self._finishes[tracked]

    def _estimate_finish(self, tracked: TrackedJob, job: Job, stage: int) -> float | None:
        """Infinity if the job, or one that it waits for, can't finish as things stand. None if there is no telling."""
        if job.finished:
            return job.ledger.finished_at
        if tracked.cap_wait or job.funds.falls_short:
            self._capped.add(tracked)
            return math.inf
        if job.spec.suspend or not self._queues(job):
            return None
        if not job.waiting and tracked.forecast:
            return tracked.forecast.finish or (math.inf if tracked.forecast.late else None)
        all_wait_until = self._now + self._seconds_behind_others(job)
        last_waits_until = self._now
        for upstream, holds_back_all in self._awaited(tracked, job):
            if (finish := self._finish_of(upstream, stage + 1)) is None:
                return None
            if upstream in self._capped:
                self._capped.add(tracked)
            last_waits_until = max(last_waits_until, finish)
            if holds_back_all:
                all_wait_until = max(all_wait_until, finish)
        return self._finish_after(job, all_wait_until, last_waits_until)

    def _awaited(self, tracked: TrackedJob, job: Job) -> Iterator[tuple[TrackedJob | None, bool]]:
        """Yield each job that this one still waits for, and whether no task gets to start before that job has ended."""
        if not job.waiting:
            return
        upstreams = self._dependencies.upstreams(tracked)
        for gate, dependency, upstream in zip(job.gates, job.spec.after, upstreams, strict=True):
            if gates.held_back([gate], job.waiting):
                upstream_job = upstream.job if upstream else None
                is_in_the_way = upstream_job is not None and self._fills_pools_of(upstream_job, job)
                will_not_release = upstream_job and upstream_job.ledger.failed and dependency.when == "Succeeded"
                yield None if will_not_release else upstream, dependency.when != "EachTask" or is_in_the_way

    def _queues(self, job: Job) -> list[QueueOfPool]:
        return list(filter(None, map(self._queue_of, _pools_of(job))))

    def _seconds_behind_others(self, job: Job) -> float:
        """How long the job waits for its owner's earlier jobs, in the pool where that wait is shortest."""
        if job.running:
            return 0.0
        waits = []
        for capacity, jobs in self._queues(job):
            name = capacity.pool.name
            if name not in self._seconds_behind:
                snapshots = (queued.whole_snapshot() for queued in jobs)
                self._seconds_behind[name] = forecast.seconds_behind_earlier_jobs(
                    capacity, snapshots, self._pace, self._now
                )
            waits.append(self._seconds_behind[name].get(job.ref.uid, 0.0))
        return min(waits)

    def _fills_pools_of(self, upstream: Job, job: Job) -> bool:
        has_same_pools = job.pool_states.keys() <= upstream.pool_states.keys()
        return has_same_pools and upstream.whole_snapshot().slots >= self._pools_slots(upstream, may_buy=False)

    def _finish_after(self, job: Job, all_wait_until: float, last_waits_until: float) -> float | None:
        snapshot = job.whole_snapshot()._replace(ready=frozen(job.ready | job.waiting))
        boot = 0.0 if job.running else self._boot_seconds(job)

        def finish_on(slots: int) -> float | None:
            finish = forecast.finish_after_upstream(snapshot, slots, all_wait_until, last_waits_until, self._now)
            return finish and finish + boot

        if job.running and not job.waiting:
            return finish_on(len(job.running))
        without_buying = finish_on(self._slots(job, may_buy=False))
        if job.deadline is None or without_buying is None:
            return without_buying
        # Dedicated nodes are bought only as late as the deadline allows.
        soonest = finish_on(self._slots(job, may_buy=True)) or math.inf
        return max(soonest, min(without_buying, forecast.latest_planned_end(snapshot, job.deadline, boot)))

    def _slots(self, job: Job, may_buy: bool) -> int:
        # A quota gives a job no slots while all of its tasks wait for other jobs.
        max_running = job.whole_snapshot().max_running or job.spec.parallelism or math.inf
        return int(min(max_running, self._pools_slots(job, may_buy)))

    def _pools_slots(self, job: Job, may_buy: bool) -> int:
        request = job.task.base_request
        return sum(
            forecast.nodes_to_be_had(capacity, self._pace, may_buy) * capacity.seen.packing.per_node(request)
            for capacity, _ in self._queues(job)
        )

    def _boot_seconds(self, job: Job) -> float:
        boots = (self._pace.boot_in(pool.status) if pool.traits.boots else 0.0 for pool in _pools_of(job))
        return min(boots, default=0.0)


def _pools_of(job: Job) -> list[Pool]:
    return [pool_state.pool for pool_state in job.pool_states.values() if pool_state.pool]
