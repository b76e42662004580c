"""Estimates when a job with a deadline will finish, allowing for the jobs that it waits for."""

import math

from poolkeeper.controller.dependencies import Dependencies
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.jobs import gates
from poolkeeper.jobs.indexes import frozen
from poolkeeper.jobs.job import Job
from poolkeeper.planning import forecast
from poolkeeper.planning.deadlines import Forecast
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.packing import Packing

# A longer chain of jobs gets no forecast.
_MAX_STAGES = 100


class Forecasts:
    """Works out jobs' finish times along their chains of dependencies. Its cache holds for one value of `now`."""

    def __init__(self, dependencies: Dependencies, pace: Pace, now: float) -> None:
        self._dependencies = dependencies
        self._pace = pace
        self._now = now
        self._finishes: dict[TrackedJob, float | None] = {}

    def update(self, tracked: TrackedJob, job: Job, planned: Forecast | None) -> None:
        """Set the job's forecast. `planned` is the planner's, which covers only tasks that wait for no other job."""
        assert job.deadline is not None
        if not job.waiting:
            tracked.forecast = planned
        elif self._now - tracked.forecast_at >= self._pace.replanning:
            finish = self._finish_of(tracked, 0)
            is_late = (finish or self._now) > job.deadline
            tracked.forecast = Forecast(None if finish == math.inf else finish, is_late)
            if tracked.forecast.finish:
                tracked.forecast_at = self._now

    def _finish_of(self, tracked: TrackedJob | None, stage: int) -> float | None:
        if tracked is None or tracked.job is None or stage > _MAX_STAGES:
            return None
        if tracked not in self._finishes:
            # This placeholder ends the recursion if jobs wait for each other in a cycle.
            self._finishes[tracked] = None
            self._finishes[tracked] = self._estimate_finish(tracked, tracked.job, stage)
        return self._finishes[tracked]

    def _estimate_finish(self, tracked: TrackedJob, job: Job, stage: int) -> float | None:
        """Infinity if the job, or one that it waits for, will stop at its cap. None if there is no telling."""
        if job.finished:
            return job.ledger.finished_at
        if tracked.cap_wait or job.funds.falls_short:
            return math.inf
        if not job.waiting and tracked.forecast:
            return tracked.forecast.finish
        all_wait_until = self._now
        last_waits_until = self._now
        upstreams = self._dependencies.upstreams(tracked)
        for gate, dependency, upstream in zip(job.gates, job.spec.after, upstreams, strict=True):
            if not gates.held_back([gate], job.waiting):
                continue
            if (finish := self._finish_of(upstream, stage + 1)) is None:
                return None
            last_waits_until = max(last_waits_until, finish)
            if dependency.when != "EachTask":
                all_wait_until = max(all_wait_until, finish)
        snapshot = job.whole_snapshot()._replace(ready=frozen(job.ready | job.waiting))
        if job.running and not job.waiting:
            slots = len(job.running)
        else:
            slots = int(min(snapshot.max_running, _slots_in_pools(job)))
        finish = forecast.finish_after_upstream(snapshot, slots, all_wait_until, last_waits_until, self._now)
        if finish and not job.running:
            return finish + self._boot_seconds(job)
        return finish

    def _boot_seconds(self, job: Job) -> float:
        pools = [pool_state.pool for pool_state in job.pool_states.values() if pool_state.pool]
        return min((self._pace.boot_in(pool.status) if pool.traits.boots else 0.0 for pool in pools), default=0.0)


def _slots_in_pools(job: Job) -> int:
    pools = (pool_state.pool for pool_state in job.pool_states.values() if pool_state.pool and pool_state.pool.node.cpu)
    return sum(pool.spec.node_limit * Packing(pool.node).per_node(job.task.base_request) for pool in pools)
