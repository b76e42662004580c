"""Reads the last output of tries that have ended, for the job's status and records."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial

from poolkeeper.api.conditions import Problem
from poolkeeper.backends.kind import Ports
from poolkeeper.backends.protocol import Backend
from poolkeeper.controller.errands import Errands, Step
from poolkeeper.jobs.facts import EndedTry
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.pool import Pool

# A cloud's logs lag. A job that has ended waits for them this many polls at most.
_PATIENCE = 3


class Endings:
    def __init__(self, pool: Pool, errands: Errands, ports: Ports) -> None:
        self._pool, self._errands, self._ports = pool, errands, ports
        # When each try was first asked for, by its job's uid.
        self._asked: dict[str, dict[EndedTry, float]] = {}

    @property
    def are_awaited(self) -> bool:
        return bool(self._asked)

    async def read(self, backend: Backend, jobs: Sequence[Job]) -> None:
        now, name = self._ports.clock.steady(), self._pool.name
        due = {job.ref.uid: job for job in jobs if job.unread_in(name) and not job.dismissed}
        self._asked = {
            uid: {tried: self._asked.get(uid, {}).get(tried, now) for tried in job.unread_in(name)}
            for uid, job in due.items()
        }
        if due:
            await self._errands.run(Step.READ_ENDINGS, due, partial(self._read, backend, due, dict(self._asked)))

    async def _read(
        self, backend: Backend, jobs: Mapping[str, Job], asked: Mapping[str, Mapping[EndedTry, float]], uid: str
    ) -> None:
        job, ports = jobs[uid], self._ports
        found: Mapping[EndedTry, Sequence[bytes] | None] = {}
        try:
            # Output is an extra, so trouble with it is no condition. Without the inputs, nothing could be masked.
            with contextlib.suppress(Problem):
                if job.task.inputs:
                    found = await backend.read_endings(job.offer(self._pool), list(asked[uid]))
        finally:
            too_old = ports.clock.steady() - _PATIENCE * ports.pace.poll
            for tried, since in asked[uid].items():
                if (tried in found or since < too_old) and not job.finished:
                    job.note_ending(self._pool, tried, found.get(tried))
            if not job.unread_in(self._pool.name):
                self._asked.pop(uid, None)
