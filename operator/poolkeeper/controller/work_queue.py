"""Runs a pool's backend calls about single jobs. A call that fails or hangs holds up no pass and no other job."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum, auto

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.backends.accounts import CALLS_AT_ONCE
from poolkeeper.clock import Clock

log = logging.getLogger(__name__)


class Step(IntEnum):
    """The kinds of call that a pass makes about a job, in the order that it makes them."""

    CHECK_HISTORY = auto()
    FOLLOW = auto()
    CARRY_OUT = auto()
    READ_LOG_TAILS = auto()
    WITHDRAW = auto()


@dataclass
class CallFailure:
    """The latest error of a step that is failing for one job."""

    cause: Cause
    # How many calls in a row have failed.
    count: int = 1


@dataclass
class _Batch:
    """One step, to be run for each job in `queue`."""

    step: Step
    run: Callable[[str], Awaitable[object]]
    queue: deque[str]
    progress_at: float
    # True once the pass has stopped waiting for this batch.
    late: bool = False


class WorkQueue:
    """Runs a step for several jobs at once, with one call at a time for each job. Jobs are named by their uids."""

    def __init__(self, clock: Clock, timeout: float, wake: Callable[[], None], pool_ref: str) -> None:
        """A pass waits for its calls until none has ended for `timeout` seconds."""
        self._clock = clock
        self._timeout = timeout
        self._wake = wake
        self._pool_ref = pool_ref
        self.failures: dict[Step, dict[str, CallFailure]] = {step: {} for step in Step}
        self._busy: set[str] = set()
        self._asked: dict[Step, set[str]] = {step: set() for step in Step}
        # Jobs whose slow read has just ended. It isn't repeated at once, or the job would never get to the other steps.
        self._just_read: set[str] = set()
        self._workers: set[asyncio.Task[None]] = set()

    @property
    def stale(self) -> set[str]:
        """The jobs whose tasks may have changed unseen: a call about them is running, or their last read failed."""
        return self._busy | self.failures[Step.FOLLOW].keys()

    @property
    def has_failures(self) -> bool:
        return any(self.failures.values())

    async def run(self, step: Step, uids: Iterable[str], run: Callable[[str], Awaitable[object]]) -> dict[str, Cause]:
        wanted = list(uids)
        failures = self.failures[step]
        self._asked[step].update(wanted)
        skipped = self._busy
        if step is Step.FOLLOW and self._just_read:
            skipped = self._busy | self._just_read
            self._just_read = self._just_read.difference(wanted)
        queue = deque(sorted((uid for uid in wanted if uid not in skipped), key=failures.__contains__))
        if queue:
            self._busy.update(queue)
            await self._wait_for(_Batch(step, run, queue, self._clock.steady()))
        if not failures:
            return {}
        return {uid: failures[uid].cause for uid in wanted if uid in failures}

    async def _wait_for(self, batch: _Batch) -> None:
        workers = self._spawn_workers(batch)
        # Steps that have nothing to ask of the cloud are over after one turn of the event loop, and need no timer.
        await asyncio.sleep(0)
        pending = {worker for worker in workers if not worker.done()}
        while pending and (wait := batch.progress_at + self._timeout - self._clock.steady()) > 0:
            _, pending = await asyncio.wait(pending, timeout=wait)
        if pending:
            batch.late = True
            # The first workers are stuck, so others take the rest of the queue.
            self._spawn_workers(batch)

    def _spawn_workers(self, batch: _Batch) -> set[asyncio.Task[None]]:
        workers = {asyncio.create_task(self._work(batch)) for _ in range(min(CALLS_AT_ONCE, len(batch.queue)))}
        self._workers = {worker for worker in self._workers if not worker.done()} | workers
        return workers

    async def _work(self, batch: _Batch) -> None:
        failures = self.failures[batch.step]
        while batch.queue:
            uid = batch.queue.popleft()
            if cause := await self._attempt(batch, uid):
                count = failures[uid].count + 1 if uid in failures else 1
                failures[uid] = CallFailure(cause, count)
            else:
                failures.pop(uid, None)
            self._busy.discard(uid)
            batch.progress_at = self._clock.steady()
            if batch.late:
                if batch.step is Step.FOLLOW:
                    self._just_read.add(uid)
                self._wake()

    async def _attempt(self, batch: _Batch, uid: str) -> Cause | None:
        try:
            await batch.run(uid)
        except Problem as problem:
            # An object that was deleted meanwhile is not an error.
            return None if problem.cause.reason is Reason.DELETING else problem.cause
        except Exception as error:
            log.exception("a step for job %s failed", uid, extra={"object": self._pool_ref})
            return internal_error(error)
        return None

    def end_pass(self) -> None:
        """Forget the failures of steps that their jobs no longer need."""
        for step, failures in self.failures.items():
            asked = self._asked[step]
            if failures:
                for uid in failures.keys() - asked - self._busy:
                    del failures[uid]
            asked.clear()

    async def close(self) -> None:
        workers = list(self._workers)
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)


def internal_error(error: Exception) -> Cause:
    return Cause(Reason.INTERNAL_ERROR, f"{type(error).__name__} in the operator; its log has the details")
