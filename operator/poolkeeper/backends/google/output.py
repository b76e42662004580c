"""Finds a try's wave for `poolkeeper logs`, and reads its output from wherever that wave sent it."""

import contextlib
import shlex
from collections.abc import AsyncIterator

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.accounts import SharedRead
from poolkeeper.backends.google import mounts, names
from poolkeeper.backends.google.client import ConnectGoogle, GoogleClient
from poolkeeper.backends.google.log_files import FileLines
from poolkeeper.backends.google.log_lines import LoggedLines
from poolkeeper.backends.google.order import google_of
from poolkeeper.backends.google.states import SentWave, TaskHistory, TaskLog
from poolkeeper.backends.history import run_meant
from poolkeeper.backends.output import Chunk, TryAddress
from poolkeeper.backends.provider import Context, SecretReader
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobRef
from poolkeeper.planning.pace import Pace
from poolkeeper.storage import Store, open_store

# One list of the waves serves the tasks that are looked for within this many seconds.
_LIST_SECONDS = 1.0
# Lines have arrived this many polls after their try ended.
_LAG_POLLS = 3


class _Sources:
    """Opens Google and the storage when they are first needed, with the Secrets that the user may read."""

    def __init__(self, pool: Pool, secret: SecretReader, context: Context, connect: ConnectGoogle) -> None:
        self._pool, self._secret, self._context, self._connect = pool, secret, context, connect
        self.clock, self.pace = context.clock, Pace().faster(context.settings.cloud_speedup)
        self.opened = contextlib.AsyncExitStack()
        self._client: GoogleClient | None = None
        self._store: Store | None = None

    async def _key(self, name: str | None = None) -> dict[str, str]:
        if not (name := name or google_of(self._pool.spec).credentials_secret):
            raise Problem(Reason.INVALID_CREDENTIALS, "the pool uses the operator's identity, which is not yours")
        return await self._secret(name)

    async def client(self) -> GoogleClient:
        if self._client is None:
            self._client = await self._connect(self._pool, await self._key(), self._context)
            self.opened.push_async_callback(self._client.close)
        return self._client

    async def store(self) -> Store:
        if (storage := self._pool.spec.storage) is None:
            raise Problem(Reason.INPUT_NOT_FOUND, "the output went to a storage that the pool no longer names")
        if self._store is None:
            opening = open_store(storage.address, await self._key(storage.credentials_secret), self._context.settings)
            self._store = await self.opened.enter_async_context(opening)
        return self._store

    def with_advice(self, problem: Problem, job: JobRef, log: TaskLog | None = None) -> Problem:
        """Adds the command that reads the output with the user's own login."""
        google, storage = google_of(self._pool.spec), self._pool.spec.storage
        if not (log.wave.folder if log else not google.cloud_logging):
            query = names.logs_query(job.uid, job.name)
            query = f'log_id("batch_task_logs") AND {names.tasks_query([log])}' if log else query
            options = ["--project", google.project, "--freshness", "30d", "--format", "value(textPayload,jsonPayload)"]
            command = shlex.join(["gcloud", "logging", "read", query, *options]) + " | tac"
        elif storage:
            files = (
                f"{log.wave.folder}/output-*-{log.position}.log" if log else f"{mounts.logs_folder(job.uid)}/*/output-*"
            )
            command = shlex.join(["gcloud", "storage", "cat", storage.url_of(files)])
        else:
            return problem
        what = "it" if log else "the output of all the job's tasks"
        return Problem(problem.cause.reason, f"{problem}. Your own login may read {what}: {command}")


class _WaveOutput:
    """What a task wrote in one wave."""

    def __init__(self, sources: _Sources, job: JobRef, log: TaskLog | None) -> None:
        self._sources, self._job, self._log = sources, job, log
        self._lines: LoggedLines | FileLines | None = None
        self.ended: float | None = None
        self.is_complete = False

    async def read_new(self) -> AsyncIterator[Chunk]:
        if (log := self._log) is None:
            advice = "turn it on, or give the pool a storage"
            raise Problem(Reason.INPUT_NOT_FOUND, f"no output was kept, since the pool had cloudLogging off; {advice}")
        sources = self._sources
        is_settled = self.ended is not None and sources.clock.now() - self.ended > _LAG_POLLS * sources.pace.poll
        try:
            async for chunk in self._read(log, is_settled):
                yield chunk
        except Problem as problem:
            raise sources.with_advice(problem, self._job, log) from None
        self.is_complete = is_settled

    async def _read(self, log: TaskLog, is_settled: bool) -> AsyncIterator[Chunk]:
        sources = self._sources
        if self._lines is None and log.wave.folder:
            self._lines = FileLines(await sources.store(), log)
        lines = self._lines = self._lines or LoggedLines(await sources.client(), log, sources.pace)
        async for chunk in lines.read_new(self.ended is not None) if isinstance(lines, FileLines) else lines.read_new():
            yield chunk
        if is_settled and isinstance(lines, FileLines) and not lines.were_found:
            raise Problem(Reason.INPUT_NOT_FOUND, "the try left no log on the storage; its VM may have gone first")


class _TryOutput:
    """A try that loses its VM may go on in a later wave."""

    def __init__(self, address: TryAddress) -> None:
        self.address = address
        self.by_wave: dict[int, _WaveOutput] = {}

    @property
    def is_complete(self) -> bool:
        return all(output.is_complete for output in self.by_wave.values())

    async def read_new(self) -> AsyncIterator[Chunk]:
        *earlier, latest = sorted(self.by_wave)
        for number in earlier:
            with contextlib.suppress(Problem):
                async for chunk in self.by_wave.pop(number).read_new():
                    yield chunk
        async for chunk in self.by_wave[latest].read_new():
            yield chunk


class GoogleOutput:
    def __init__(self, pool: Pool, secret: SecretReader, context: Context, connect: ConnectGoogle) -> None:
        self._sources = _Sources(pool, secret, context, connect)
        self._waves: dict[str, SharedRead[list[SentWave]]] = {}
        self._latest: _TryOutput | None = None

    async def find(self, job: JobRef, task: int, attempt: int | None) -> _TryOutput | None:
        try:
            client = await self._sources.client()
            listing = self._waves.setdefault(job.uid, SharedRead())
            waves = await listing.get(lambda: client.list_waves(job.uid), _LIST_SECONDS)
            run = run_meant(job, (wave.run for wave in waves))
            for wave in sorted(waves, key=lambda wave: wave.number, reverse=True):
                if wave.run == run and task in wave.indexes and attempt in (None, wave.attempt):
                    position = wave.indexes.rank(task) - 1
                    history = await client.get_task(names.job_id(job.name, job.uid, wave.number), position)
                    if history and (history.started or history.first_lost.started):
                        return self._output(TryAddress(job, task, wave.attempt), wave, position, history)
        except Problem as problem:
            raise self._sources.with_advice(problem, job) from None
        return None

    def _output(self, address: TryAddress, wave: SentWave, position: int, history: TaskHistory) -> _TryOutput:
        """The same object for the same try, so that whoever follows it learns of its end and of its next wave."""
        if self._latest is None or self._latest.address != address:
            self._latest = _TryOutput(address)
        output = _WaveOutput(self._sources, address.job, wave.job.log and TaskLog(wave.job.log, position))
        self._latest.by_wave.setdefault(wave.number, output).ended = history.ended
        return self._latest

    async def close(self) -> None:
        await self._sources.opened.aclose()
