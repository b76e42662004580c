"""Notices when Azure's autoscale has gone wrong by itself, reports that, and restarts autoscale."""

import math

from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.backends.azure import pool_state
from poolkeeper.backends.azure.account import Api
from poolkeeper.backends.azure.health import Health
from poolkeeper.backends.azure.queue import Queue
from poolkeeper.backends.azure.sampling import PROBE, Sampling
from poolkeeper.backends.azure.scaler import PoolScaler
from poolkeeper.backends.azure.wire import Json
from poolkeeper.backends.protocol import Host
from poolkeeper.planning.pace import Pace

_MISSED_EVALUATIONS = 3
_EVALUATIONS_STOPPED = Cause(
    Reason.EVALUATIONS_STOPPED, "Azure has stopped acting on the formula; autoscale is being switched off and on"
)
_SAMPLES_STOPPED = Cause(
    Reason.SAMPLES_STOPPED,
    "Azure has stopped sampling the pool's tasks; autoscale is switched off and on whenever no task is running",
)
_ERRORS_REMAIN = Cause(
    Reason.RESIZE_ERRORS_REMAIN,
    "the empty pool still shows an old resize error, for which Nextflow may refuse it; run one task to clear it",
)


class Watchdog:
    """Checks that Azure still evaluates one pool's formula, samples its tasks and clears its resize errors."""

    def __init__(self, scaler: PoolScaler, health: Health, host: Host, pace: Pace) -> None:
        self._scaler = scaler
        self._health = health
        self._host = host
        self._patience = _MISSED_EVALUATIONS * pace.evaluation
        self._sampling = Sampling(pace)
        self._stalled = False
        self._restarted_at = self._formula_sent_at = -math.inf
        self._looks_at_old_errors = 0

    @property
    def miscounted_tasks(self) -> int:
        return self._sampling.excess

    async def watch(self, api: Api, actual: Json, queue: Queue, now: float) -> None:
        """`now` is when the pool was read, so that a slow pass is not taken for a stall."""
        sampling = self._sampling
        sampling.record_tasks(queue.runnable, now)
        if self._formula_sent_at != self._scaler.sent_at:
            self._formula_sent_at = self._scaler.sent_at
            sampling.formula_sent()
        if formula := pool_state.formula(actual):
            self._stalled = pool_state.has_stalled(actual, now - self._patience)
            idle = pool_state.is_empty(actual) and not (queue.runnable or sampling.excess)
            if idle or "GetSample" not in formula:
                sampling.nothing_to_sample()
            elif sampling.is_due(now):
                sampling.record_reading(await self._probe(api, actual["id"]), now)
        stall = None
        if self._stalled:
            stall = _EVALUATIONS_STOPPED
        elif sampling.stopped:
            stall = _SAMPLES_STOPPED
        self._health.set(ConditionType.AUTOSCALE_STALLED, stall)
        self._health.set(ConditionType.UNRUNNABLE_TASKS, self._why_unrunnable(queue))
        if self._stalled:
            # Azure isn't asking for nodes, so the last resize error is not why the pool lacks them.
            self._health.forget_resize()

    async def _probe(self, api: Api, pool_id: str) -> str:
        """A probe that fails mustn't keep the pool from scaling."""
        try:
            run = await api.client.evaluate_autoscale(pool_id, PROBE) or {}
            return str(run.get("results", ""))
        except Problem:
            return ""

    def _why_unrunnable(self, queue: Queue) -> Cause | None:
        effect = "the generated formula buys no nodes for them while the operator runs"
        if queue.too_large:
            jobs = ", ".join(sorted(queue.too_large_by_job)[:5])
            message = f"{queue.too_large} tasks need more slots than a node has, in the Batch jobs {jobs}"
            return Cause(Reason.TASK_EXCEEDS_SLOTS, f"{message}; {effect}")
        if self._sampling.excess:
            message = (
                f"Azure counts {self._sampling.excess} tasks that no active job has; "
                "terminated Batch jobs can leave such tasks, so delete those jobs"
            )
            return Cause(Reason.QUEUE_MISCOUNTED, f"{message}; {effect}")
        return None

    async def repair(self, api: Api, actual: Json, queue: Queue, now: float) -> bool:
        """True if autoscale was switched off. The next formula switches it on."""
        if not pool_state.is_steady(actual):
            return False
        # A restart empties the history of samples, and a user's formula might then take away nodes that are working.
        restart_sampling = self._sampling.needs_restart and not queue.running
        if (self._stalled or restart_sampling) and now - self._restarted_at > self._patience:
            self._restarted_at = now
            await self._scaler.switch_off(api)
            return True
        return await self._clear_old_errors(api, actual, queue)

    async def _clear_old_errors(self, api: Api, actual: Json, queue: Queue) -> bool:
        """Only a resize clears resize errors, and while Nextflow sees them it submits nothing that would cause one."""
        if not (pool_state.is_empty(actual) and actual.get("resizeErrors")) or queue.runnable:
            self._looks_at_old_errors = 0
            return False
        self._looks_at_old_errors += 1
        if self._looks_at_old_errors == 1:
            await self._scaler.resize_to_nothing(api)
        elif self._looks_at_old_errors == 2:
            self._host.event(_ERRORS_REMAIN)
        return self._looks_at_old_errors == 1
