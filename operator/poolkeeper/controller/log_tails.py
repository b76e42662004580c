"""Reads the last output of tries that have ended, for the job's status and records."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial

from poolkeeper.api.conditions import Problem
from poolkeeper.backends.protocol import Backend
from poolkeeper.backends.provider import Context
from poolkeeper.controller.work_queue import Step, WorkQueue
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.task_events import EndedTry

# A cloud's logs lag. A job that has ended waits for them this many polls at most.
_PATIENCE = 3


class LogTails:
    def __init__(self, pool: Pool, work_queue: WorkQueue, context: Context) -> None:
        self._pool, self._work_queue, self._context = pool, work_queue, context
        # When each try was first asked for, by its job's uid.
        self._asked: dict[str, dict[EndedTry, float]] = {}

    @property
    def are_awaited(self) -> bool:
        return bool(self._asked)

    async def read(self, backend: Backend, jobs: Sequence[Job]) -> None:
        now, name = self._context.clock.steady(), self._pool.name
        due = {job.ref.uid: job for job in jobs if job.unread_in(name) and not job.dismissed}
        self._asked = {
            uid: {tried: self._asked.get(uid, {}).get(tried, now) for tried in job.unread_in(name)}
            for uid, job in due.items()
        }
        if due:
            await self._work_queue.run(Step.READ_LOG_TAILS, due, partial(self._read, backend, due, dict(self._asked)))

    async def _read(
        self, backend: Backend, jobs: Mapping[str, Job], asked: Mapping[str, Mapping[EndedTry, float]], uid: str
    ) -> None:
        job, context = jobs[uid], self._context
        found: Mapping[EndedTry, Sequence[bytes] | None] = {}
        try:
            # Output is an extra, so trouble with it is no condition. Without the inputs, nothing could be masked.
            with contextlib.suppress(Problem):
                if job.task.inputs:
                    found = await backend.read_log_tails(job.snapshot(self._pool), list(asked[uid]))
        finally:
            too_old = context.clock.steady() - _PATIENCE * context.pace.poll
            for tried, since in asked[uid].items():
                if (tried in found or since < too_old) and not job.finished:
                    job.record_log_tail(self._pool, tried, found.get(tried))
            if not job.unread_in(self._pool.name):
                self._asked.pop(uid, None)
