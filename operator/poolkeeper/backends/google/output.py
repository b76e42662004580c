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
# All of a try's lines are taken to have arrived this many polls after the try ended.
_LAG_POLLS = 3


class _Sources:
    """Opens Google and the storage when they are first needed, with the Secrets that the user may read."""

    def __init__(self, pool: Pool, secret: SecretReader, context: Context, connect: ConnectGoogle) -> None:
        self._pool = pool
        self._secret = secret
        self._context = context
        self._connect = connect
        self.clock = context.clock
        self.pace = Pace().faster(context.settings.cloud_speedup)
        self.opened = contextlib.AsyncExitStack()
        self._client: GoogleClient | None = None
        self._store: Store | None = None

    async def _key(self, name: str | None = None) -> dict[str, str] | None:
        """None for the user's own login."""
        name = name or google_of(self._pool.spec).credentials_secret
        if not name and self._context.settings.own_login:
            return None
        if not name:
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
        """Add to the problem a command that reads the output with the user's own login."""
        google = google_of(self._pool.spec)
        storage = self._pool.spec.storage
        is_in_cloud_logging = (not log.wave.folder) if log else google.cloud_logging
        if is_in_cloud_logging:
            if log:
                query = f'log_id("batch_task_logs") AND {names.tasks_query([log])}'
            else:
                query = names.logs_query(job.uid, job.name)
            options = ["--project", google.project, "--freshness", "30d", "--format", "value(textPayload,jsonPayload)"]
            command = shlex.join(["gcloud", "logging", "read", query, *options]) + " | tac"
        elif storage:
            if log:
                files = f"{log.wave.folder}/output-*-{log.position}.log"
            else:
                files = f"{mounts.logs_folder(job.uid)}/*/output-*"
            command = shlex.join(["gcloud", "storage", "cat", storage.url_of(files)])
        else:
            return problem
        what = "it" if log else "the output of all the job's tasks"
        return Problem(problem.cause.reason, f"{problem}. Your own login may read {what}: {command}")


class _WaveOutput:
    """What a task wrote in one wave."""

    def __init__(self, sources: _Sources, job: JobRef, log: TaskLog | None) -> None:
        self._sources = sources
        self._job = job
        self._log = log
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
        if self._lines is None:
            if log.wave.folder:
                self._lines = FileLines(await sources.store(), log)
            else:
                self._lines = LoggedLines(await sources.client(), log, sources.pace)
        lines = self._lines
        if isinstance(lines, LoggedLines):
            async for chunk in lines.read_new():
                yield chunk
            return
        async for chunk in lines.read_new(has_ended=self.ended is not None):
            yield chunk
        if is_settled and not lines.were_found:
            raise Problem(Reason.INPUT_NOT_FOUND, "the try left no log on the storage; its VM may have gone first")


class _TryOutput:
    """The output of one try across waves, since a try that loses its VM may go on in a later wave."""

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
    """The `OutputReader` of a Google pool. It finds a try by listing the job's Batch jobs."""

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
        """Return one object for one try, so that a caller who follows the try learns of its end and its next wave."""
        if self._latest is None or self._latest.address != address:
            self._latest = _TryOutput(address)
        log = TaskLog(wave.job.log, position) if wave.job.log else None
        output = self._latest.by_wave.setdefault(wave.number, _WaveOutput(self._sources, address.job, log))
        output.ended = history.ended
        return self._latest

    async def close(self) -> None:
        await self._sources.opened.aclose()
