"""Finds and follows the output of a job's tasks, on whichever backend has it."""

import asyncio
import contextlib
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NamedTuple

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.output import Chunk, OutputReader, TryOutput
from poolkeeper.backends.provider import Context
from poolkeeper.backends.registry import PROVIDERS
from poolkeeper.client.history import TaskTry, all_tries, ledger_of, recent_tries
from poolkeeper.client.job_view import JobView
from poolkeeper.client.pools import read_pool, secret_reader
from poolkeeper.client.session import Session
from poolkeeper.jobs import launcher
from poolkeeper.jobs.ledger import Ledger
from poolkeeper.jobs.snapshot import JobRef
from poolkeeper.jobs.task_events import Outcome

# Cloud Logging allows a whole project one call a second.
_POLL_SECONDS = 2.0
# After a try has ended, up to this many polls pick up lines that arrive late.
_POLLS_AFTER_END = 3


_PEAK_LINE = re.compile(launcher.PEAK_LINE.pattern.encode())


async def chunks_without_peak_line(output: TryOutput) -> AsyncIterator[Chunk]:
    """Yields a try's new output, without the launcher's line about peak memory, which is meant for the operator."""
    async for chunk in output.read_new():
        yield chunk._replace(content=_PEAK_LINE.sub(b"", chunk.content))


class _TaskPlacement(NamedTuple):
    """Which pools the tasks of a job with several pools run in, or have run in."""

    # None for a user who may not read the ledger.
    ledger: Ledger | None
    # Each task's tries, in the order in which they ended.
    tries: Mapping[int, Sequence[TaskTry]]

    def pools_of(self, task: int, attempt: int | None, rerun: int) -> list[str]:
        """The pool that has the task now, and then the pools of its recorded tries, the latest first."""
        ledger = self.ledger
        pools = []
        if ledger and ledger.rerun == rerun and attempt in (None, ledger.failures.get(task) + 1):
            pools = [share.pool for share in ledger.shares.values() if task in share.submitted]
        for task_try in reversed(self.tries.get(task, ())):
            if task_try.rerun == rerun and task_try.pool and attempt in (None, task_try.attempt):
                pools.append(task_try.pool)
        return list(dict.fromkeys(pools))


async def _read_placement(session: Session, job: JobView) -> _TaskPlacement:
    ledger = None
    with contextlib.suppress(Problem):
        ledger = await ledger_of(session, job)
    tries = defaultdict(list)
    for task_try in (await all_tries(session, job)).tries:
        tries[task_try.task].append(task_try)
    return _TaskPlacement(ledger, tries)


class JobOutput:
    """Reads the output of one job's tasks. It opens each pool's reader when that is first needed."""

    def __init__(self, session: Session, job: JobView) -> None:
        self._session = session
        self._job = job
        # By the pool's name.
        self._readers: dict[str, OutputReader] = {}
        # The pool in which `find` last found a try.
        self._found_in = ""
        # A cache, with the view of the job that it was read for.
        self._placement: tuple[JobView, _TaskPlacement] | None = None

    async def close(self) -> None:
        for reader in self._readers.values():
            await reader.close()

    async def _open(self, pool_name: str) -> OutputReader:
        session = self._session
        status = self._job.status
        logs = next((usage.logs for usage in status.pools or () if usage.name == pool_name), status.logs) or ""
        for provider in PROVIDERS.values():
            if reader := provider.open_kept_output(logs, session):
                return reader
        try:
            pool = await read_pool(session, pool_name)
        except Problem as problem:
            message = str(problem)
            if logs:
                message += f". The output was at: {logs}"
            raise Problem(problem.cause.reason, message) from None
        return await PROVIDERS[pool.spec.backend].open_output(
            pool, secret_reader(session), Context(session.cloud_settings())
        )

    async def _pools_of(self, task: int, attempt: int | None, rerun: int) -> list[str]:
        """The pools in which the try may have run, the likeliest first. An interrupted try can have been in several."""
        job = self._job
        if not job.status.pools:
            return job.pool_names
        if self._placement is None or self._placement[0] is not job:
            self._placement = job, await _read_placement(self._session, job)
        if known := self._placement[1].pools_of(task, attempt, rerun):
            return known
        return [usage.name for usage in job.status.pools if usage.logs or usage.running or usage.succeeded]

    async def find(self, task: int, attempt: int | None = None, rerun: int | None = None) -> TryOutput | None:
        """Finds a try's output. Without `rerun`, it looks in the latest run in which the task has begun."""
        job = self._job
        status = self._job.status
        if not (status.start_time or status.succeeded or status.records):
            return None
        runs = reversed(range(job.rerun + 1)) if rerun is None else [rerun]
        for run in runs:
            ref = JobRef(self._session.namespace, job.name, job.original_uid, run)
            for name in await self._pools_of(task, attempt, run):
                if name not in self._readers:
                    self._readers[name] = await self._open(name)
                if found := await self._readers[name].find(ref, task, attempt):
                    self._found_in = name
                    return found
        return None

    async def follow(self, task: int, attempt: int | None) -> AsyncIterator[Chunk]:
        """Yields a task's output as it is written, through its retries, until the task or the job has ended."""
        current: TryOutput | None = None
        polls_left = _POLLS_AFTER_END
        while True:
            job = self._job = await self._session.job_again(self._job)
            is_over = _is_over(job, task, attempt)
            previous_pool = self._found_in
            latest = await self.find(task, attempt, None if is_over else job.rerun)
            if latest and current and (latest.address, self._found_in) != (current.address, previous_pool):
                # The earlier try's node may have gone meanwhile.
                with contextlib.suppress(Problem):
                    async for chunk in chunks_without_peak_line(current):
                        yield chunk
                current = None
            current = current or latest
            if current:
                async for chunk in chunks_without_peak_line(current):
                    yield chunk
            if is_over:
                if current is None:
                    raise Problem(Reason.INPUT_NOT_FOUND, f"that try of task {task} never started")
                polls_left -= 1
                if current.is_complete or not polls_left:
                    return
            await asyncio.sleep(_POLL_SECONDS)


def _is_over(job: JobView, task: int, attempt: int | None) -> bool:
    if job.has_ended or (job.is_current and (task in job.succeeded or task in job.failed)):
        return True
    if not attempt:
        return False
    tries = (task_try for task_try in recent_tries(job) if task_try.outcome != Outcome.INTERRUPTED)
    return any((task_try.rerun, task_try.task, task_try.attempt) == (job.rerun, task, attempt) for task_try in tries)
