"""Finds and follows the output of a job's tasks, on whichever backend has it."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.output import Chunk, OutputReader, TryOutput
from poolkeeper.backends.provider import Context
from poolkeeper.backends.registry import PROVIDERS
from poolkeeper.client.access import Access
from poolkeeper.client.history import recent_tries
from poolkeeper.client.job_view import JobView
from poolkeeper.client.pools import read_pool, secret_reader
from poolkeeper.client.whereabouts import Whereabouts, whereabouts
from poolkeeper.jobs import launcher
from poolkeeper.jobs.snapshot import JobRef
from poolkeeper.jobs.task_events import Outcome
from poolkeeper.settings import Settings

# Cloud Logging allows a whole project one call a second.
_FOLLOW_SPACING = 2.0
# After a try has ended, lines that lag get so many more looks.
_LAST_LOOKS = 3


_PEAK_LINE = re.compile(launcher.PEAK_LINE.pattern.encode())


async def own_chunks(output: TryOutput) -> AsyncIterator[Chunk]:
    """What is new, without the launcher's line on memory, which is meant for the operator."""
    async for chunk in output.read_new():
        yield chunk._replace(content=_PEAK_LINE.sub(b"", chunk.content))


class JobOutput:
    """Opens the backend's reader when it is first needed."""

    def __init__(self, access: Access, job: JobView) -> None:
        self._access, self._job = access, job
        # By the pool's name.
        self._readers: dict[str, OutputReader] = {}
        self._found_in = ""
        self._placed: tuple[JobView, Whereabouts] | None = None

    async def close(self) -> None:
        for reader in self._readers.values():
            await reader.close()

    async def _open(self, pool_name: str) -> OutputReader:
        access, status = self._access, self._job.status
        logs = next((part.logs for part in status.pools or () if part.name == pool_name), status.logs) or ""
        for kind in PROVIDERS.values():
            if reader := kind.open_kept_output(logs, access):
                return reader
        try:
            pool = await read_pool(access, pool_name)
        except Problem as problem:
            raise Problem(
                problem.cause.reason, f"{problem}" + (f". The output was at: {logs}" if logs else "")
            ) from None
        return await PROVIDERS[pool.spec.backend].open_output(pool, secret_reader(access), Context(Settings()))

    async def _pools_of(self, task: int, attempt: int | None, rerun: int) -> list[str]:
        """Where the try may have run, the likeliest first. An interrupted one can have been in several."""
        job = self._job
        if not job.status.pools:
            return job.pool_names
        if self._placed is None or self._placed[0] is not job:
            self._placed = job, await whereabouts(self._access, job)
        known = self._placed[1].pools_of(task, attempt, rerun)
        return known or [part.name for part in job.status.pools if part.logs or part.running or part.succeeded]

    async def find(self, task: int, attempt: int | None = None, rerun: int | None = None) -> TryOutput | None:
        """Without `rerun`, in the latest run in which the task has begun."""
        job, status = self._job, self._job.status
        if not (status.start_time or status.succeeded or status.records):
            return None
        for run in reversed(range(job.rerun + 1)) if rerun is None else [rerun]:
            ref = JobRef(self._access.namespace, job.name, job.original_uid, run)
            for name in await self._pools_of(task, attempt, run):
                self._readers[name] = self._readers.get(name) or await self._open(name)
                if found := await self._readers[name].find(ref, task, attempt):
                    self._found_in = name
                    return found
        return None

    async def follow(self, task: int, attempt: int | None) -> AsyncIterator[Chunk]:
        """Through its retries, until the task or the job has ended."""
        current: TryOutput | None = None
        looks_left = _LAST_LOOKS
        while True:
            job = self._job = await self._access.job_again(self._job)
            is_over = _is_over(job, task, attempt)
            was_in, latest = self._found_in, await self.find(task, attempt, None if is_over else job.rerun)
            if latest and current and (latest.address, self._found_in) != (current.address, was_in):
                # The earlier try's node may have gone meanwhile.
                with contextlib.suppress(Problem):
                    async for chunk in own_chunks(current):
                        yield chunk
                current = None
            if current := current or latest:
                async for chunk in own_chunks(current):
                    yield chunk
            if is_over and current is None:
                raise Problem(Reason.INPUT_NOT_FOUND, f"that try of task {task} never started")
            looks_left -= is_over
            if is_over and current and (current.is_complete or not looks_left):
                return
            await asyncio.sleep(_FOLLOW_SPACING)


def _is_over(job: JobView, task: int, attempt: int | None) -> bool:
    if job.has_ended or (job.is_current and (task in job.succeeded or task in job.failed)):
        return True
    tries = (each for each in recent_tries(job) if each.outcome != Outcome.INTERRUPTED) if attempt else ()
    return any((each.rerun, each.task, each.attempt) == (job.rerun, task, attempt) for each in tries)
