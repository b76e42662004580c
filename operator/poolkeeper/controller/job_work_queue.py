"""Runs the job table's calls to the cluster in the background, one at a time for each job, and its timers."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from poolkeeper.api.conditions import Problem
from poolkeeper.clock import Clock
from poolkeeper.controller.tracked_job import TrackedJob

log = logging.getLogger(__name__)

_CALLS_AT_ONCE = 16
_RETRY_AFTER = 2.0


class JobWorkQueue:
    """Runs named calls for jobs in the background, and requeues each job when its call ends or its timer fires."""

    def __init__(self, clock: Clock, requeue: Callable[[TrackedJob], None]) -> None:
        self._clock = clock
        self._requeue = requeue
        self._semaphore = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._running: dict[TrackedJob, asyncio.Task[None]] = {}
        self._timers: dict[TrackedJob, asyncio.TimerHandle] = {}
        # For each job, the earliest time at which each of its calls may start again, by the call's name.
        self._not_before: dict[TrackedJob, dict[str, float]] = {}

    def start(
        self, tracked: TrackedJob, name: str, call: Callable[[], Awaitable[None]], spacing: float | None = None
    ) -> None:
        """Start the call, unless the job has one running. The job is requeued when the call ends.

        A call that fails, or has a `spacing` in seconds, is not started again until a delay has passed.
        """
        wait = self._not_before.get(tracked, {}).get(name, 0.0) - self._clock.steady()
        if wait > 0:
            self.requeue_after(tracked, wait)
        elif tracked not in self._running:
            self._running[tracked] = asyncio.create_task(self._run(tracked, name, call, spacing), name=name)

    async def finished(self, name: str) -> None:
        """Returns once the calls of this name that are running now have ended."""
        if running := [task for task in self._running.values() if task.get_name() == name]:
            await asyncio.wait(running)

    async def _run(
        self, tracked: TrackedJob, name: str, call: Callable[[], Awaitable[None]], spacing: float | None
    ) -> None:
        try:
            async with self._semaphore:
                await call()
        except Exception as error:
            spacing = spacing or _RETRY_AFTER
            if not isinstance(error, Problem):
                log.exception("can't %s", name, extra={"object": str(tracked.ref)})
            elif error.cause != tracked.problem and not tracked.gone:
                log.warning("can't %s: %s", name, error, extra={"object": str(tracked.ref)})
        finally:
            del self._running[tracked]
        if spacing:
            self._not_before.setdefault(tracked, {})[name] = self._clock.steady() + spacing
        self._requeue(tracked)

    def requeue_after(self, tracked: TrackedJob, seconds: float) -> None:
        """Requeue the job after `seconds` at the latest."""
        due = self._clock.steady() + seconds
        timer = self._timers.get(tracked)
        if timer is None or due < timer.when():
            if timer:
                timer.cancel()
            self._timers[tracked] = asyncio.get_running_loop().call_at(due, self._on_timer, tracked)

    def _on_timer(self, tracked: TrackedJob) -> None:
        del self._timers[tracked]
        self._requeue(tracked)

    def forget(self, tracked: TrackedJob) -> None:
        self._not_before.pop(tracked, None)
        if timer := self._timers.pop(tracked, None):
            timer.cancel()

    async def stop(self) -> None:
        for timer in self._timers.values():
            timer.cancel()
        running = list(self._running.values())
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
