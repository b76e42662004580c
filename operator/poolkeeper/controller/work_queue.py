"""A pool's calls about single jobs. One that fails or hangs holds up neither the pass nor another job."""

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
    CHECK_HISTORY = auto()
    FOLLOW = auto()
    CARRY_OUT = auto()
    READ_LOG_TAILS = auto()
    WITHDRAW = auto()


@dataclass
class Trouble:
    cause: Cause
    # How many tries in a row have failed.
    times: int = 1


@dataclass
class _Round:
    """One step, for several jobs."""

    step: Step
    run: Callable[[str], Awaitable[object]]
    queue: deque[str]
    progress_at: float
    # The pass has gone on without it.
    late: bool = False


class WorkQueue:
    """Jobs are named by their uids."""

    def __init__(self, clock: Clock, patience: float, wake: Callable[[], None], about: str) -> None:
        """A pass waits for its calls until none has ended for `patience` seconds."""
        self._clock, self._patience, self._wake, self._about = clock, patience, wake, about
        self.troubles: dict[Step, dict[str, Trouble]] = {step: {} for step in Step}
        self._busy: set[str] = set()
        self._asked: dict[Step, set[str]] = {step: set() for step in Step}
        # A slow read that has just ended isn't repeated at once, or its job would never get to the other steps.
        self._just_read: set[str] = set()
        self._workers: set[asyncio.Task[None]] = set()

    @property
    def stale(self) -> set[str]:
        return self._busy | self.troubles[Step.FOLLOW].keys()

    async def run(self, step: Step, uids: Iterable[str], run: Callable[[str], Awaitable[object]]) -> dict[str, Cause]:
        wanted, troubles = list(uids), self.troubles[step]
        self._asked[step].update(wanted)
        skipped = self._busy
        if step is Step.FOLLOW and self._just_read:
            skipped, self._just_read = self._busy | self._just_read, self._just_read.difference(wanted)
        queue = deque(sorted((uid for uid in wanted if uid not in skipped), key=troubles.__contains__))
        if queue:
            self._busy.update(queue)
            await self._wait_for(_Round(step, run, queue, self._clock.steady()))
        return {uid: troubles[uid].cause for uid in wanted if uid in troubles} if troubles else {}

    async def _wait_for(self, work_queue: _Round) -> None:
        hired = self._spawn_workers(work_queue)
        # Steps that have nothing to ask of the cloud are over after one turn, and need no timer.
        await asyncio.sleep(0)
        pending = {worker for worker in hired if not worker.done()}
        while pending and (wait := work_queue.progress_at + self._patience - self._clock.steady()) > 0:
            _, pending = await asyncio.wait(pending, timeout=wait)
        if pending:
            work_queue.late = True
            # The first workers are stuck, so others take the rest of the queue.
            self._spawn_workers(work_queue)

    def _spawn_workers(self, work_queue: _Round) -> set[asyncio.Task[None]]:
        workers = {
            asyncio.create_task(self._work(work_queue)) for _ in range(min(CALLS_AT_ONCE, len(work_queue.queue)))
        }
        self._workers = {worker for worker in self._workers if not worker.done()} | workers
        return workers

    async def _work(self, work_queue: _Round) -> None:
        troubles = self.troubles[work_queue.step]
        while work_queue.queue:
            uid = work_queue.queue.popleft()
            if cause := await self._attempt(work_queue, uid):
                troubles[uid] = Trouble(cause, troubles[uid].times + 1 if uid in troubles else 1)
            else:
                troubles.pop(uid, None)
            self._busy.discard(uid)
            work_queue.progress_at = self._clock.steady()
            if work_queue.late:
                if work_queue.step is Step.FOLLOW:
                    self._just_read.add(uid)
                self._wake()

    async def _attempt(self, work_queue: _Round, uid: str) -> Cause | None:
        try:
            await work_queue.run(uid)
        except Problem as problem:
            # An object that went meanwhile is no trouble.
            return None if problem.cause.reason is Reason.DELETING else problem.cause
        except Exception as error:
            log.exception("a step for job %s failed", uid, extra={"object": self._about})
            return internal_error(error)
        return None

    def end_pass(self) -> None:
        """Forget the troubles of steps that their jobs no longer need."""
        for step, troubles in self.troubles.items():
            asked = self._asked[step]
            for uid in troubles.keys() - asked - self._busy if troubles else ():
                del troubles[uid]
            asked.clear()

    async def close(self) -> None:
        workers = list(self._workers)
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)


def internal_error(error: Exception) -> Cause:
    return Cause(Reason.INTERNAL_ERROR, f"{type(error).__name__} in the operator; its log has the details")
