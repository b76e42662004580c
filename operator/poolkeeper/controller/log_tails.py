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

# A cloud's logs lag. A job that has ended waits for its log tails this many polls at most.
_TIMEOUT_POLLS = 3


class LogTails:
    """Fetches the log tails of one pool's ended tries, and asks again in each pass until they come or time out."""

    def __init__(self, pool: Pool, work_queue: WorkQueue, context: Context) -> None:
        self._pool = pool
        self._work_queue = work_queue
        self._context = context
        # When each try's log tail was first asked for, by its job's uid.
        self._asked: dict[str, dict[EndedTry, float]] = {}

    @property
    def are_awaited(self) -> bool:
        return bool(self._asked)

    async def read(self, backend: Backend, jobs: Sequence[Job]) -> None:
        now = self._context.clock.steady()
        name = self._pool.name
        due = {job.ref.uid: job for job in jobs if job.unread_in(name) and not job.is_deleting}
        self._asked = {
            uid: {ended_try: self._asked.get(uid, {}).get(ended_try, now) for ended_try in job.unread_in(name)}
            for uid, job in due.items()
        }
        if due:
            await self._work_queue.run(Step.READ_LOG_TAILS, due, partial(self._read, backend, due, dict(self._asked)))

    async def _read(
        self, backend: Backend, jobs: Mapping[str, Job], asked: Mapping[str, Mapping[EndedTry, float]], uid: str
    ) -> None:
        job = jobs[uid]
        context = self._context
        found: Mapping[EndedTry, Sequence[bytes] | None] = {}
        try:
            # Log tails are optional, so an error here sets no condition. Without the job's inputs, secrets in the
            # output could not be masked.
            with contextlib.suppress(Problem):
                if job.task.inputs:
                    found = await backend.read_log_tails(job.snapshot(self._pool), list(asked[uid]))
        finally:
            too_old = context.clock.steady() - _TIMEOUT_POLLS * context.pace.poll
            for ended_try, since in asked[uid].items():
                if (ended_try in found or since < too_old) and not job.finished:
                    job.record_log_tail(self._pool, ended_try, found.get(ended_try))
            if not job.unread_in(self._pool.name):
                self._asked.pop(uid, None)
