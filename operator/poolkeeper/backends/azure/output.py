"""A task's output for `poolkeeper logs`: from its node while that has it, and else from where it was uploaded."""

import contextlib
import shlex
from collections.abc import AsyncIterator
from typing import NamedTuple

from poolkeeper.api.azure import AzureSpec
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.azure import ids
from poolkeeper.backends.azure.archive_reader import ArchiveReader
from poolkeeper.backends.azure.client import AzureClient, Connect, Login
from poolkeeper.backends.azure.task_state import TaskState
from poolkeeper.backends.azure.uploads import STDERR, STDOUT, STREAMS, Archive
from poolkeeper.backends.output import Chunk, TryAddress
from poolkeeper.backends.provider import Context, SecretReader
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobRef

_BYTES_A_CALL = 4 * 2**20
_NODE_GONE = "the task's node is gone, or keepTaskFiles has passed"


class _BatchTask(NamedTuple):
    """A try that a Batch job still has, with the client to read its files."""

    client: AzureClient
    job_id: str
    state: TaskState

    @property
    def id(self) -> str:
        return ids.task_id(self.state.task, self.state.attempt)


async def open_reader(pool: Pool, secret: SecretReader, connect: Connect, context: Context) -> "AzureOutputReader":
    assert pool.spec.azure
    name = pool.spec.azure.credentials_secret
    exits = contextlib.AsyncExitStack()
    credentials = None
    batch: AzureClient | Problem
    try:
        if name is None:
            raise Problem(Reason.INVALID_CREDENTIALS, "the pool has no credentials that you can read")
        credentials = await secret(name)
        batch = await exits.enter_async_context(connect(Login(pool, credentials), context))
    except Problem as problem:
        batch = problem
    # Uploads are read with the user's own login, unless the pool has a service principal.
    principal = credentials if credentials and "clientSecret" in credentials else None
    archive_reader = await exits.enter_async_context(
        contextlib.aclosing(ArchiveReader(pool, secret, principal, context.settings))
    )
    return AzureOutputReader(pool, batch, archive_reader, exits)


class AzureOutputReader:
    """Finds a try for `poolkeeper logs`, in its Batch job or else in the uploaded output."""

    def __init__(
        self, pool: Pool, batch: AzureClient | Problem, archive_reader: ArchiveReader, exits: contextlib.AsyncExitStack
    ) -> None:
        """`batch` is the client for the Batch account, or the error that kept it from connecting."""
        self._pool = pool
        self._batch = batch
        self._archive_reader = archive_reader
        self._exits = exits

    async def close(self) -> None:
        await self._exits.aclose()

    async def find(self, job: JobRef, task: int, attempt: int | None) -> "AzureTryOutput | None":
        first_id = ids.job_id(job.uid, self._pool.uid, job.rerun)
        batch_error = None
        try:
            if found := await self._find_in_batch(first_id, task, attempt):
                return AzureTryOutput(TryAddress(job, task, found.state.attempt), found, self._archive_reader)
        except Problem as problem:
            batch_error = problem
        # The try's Batch job may have been deleted.
        has_looked = False
        with contextlib.suppress(Problem):
            uploaded = await self._archive_reader.attempts(job, task)
            if attempts := [number for number in uploaded if attempt in (None, number)]:
                return AzureTryOutput(TryAddress(job, task, max(attempts)), None, self._archive_reader)
            has_looked = bool(self._archive_reader.archives)
        # An earlier run may have uploaded the task's output, so let the caller look there.
        if batch_error is None or (has_looked and job.rerun):
            return None
        assert self._pool.spec.azure
        tried = TryAddress(job, task, attempt or 1)
        commands = [_node_command(self._pool.spec.azure, first_id, tried)]
        commands += [_blob_command(archive, tried) for archive in self._archive_reader.archives[:1]]
        raise _with_commands(batch_error, *commands)

    async def _find_in_batch(self, first_id: str, task: int, attempt: int | None) -> _BatchTask | None:
        if isinstance(client := self._batch, Problem):
            raise client
        generations = {job.id: ids.generation(job.id, first_id) for job in await client.find_jobs(first_id)}
        of_this_run = {generation: job_id for job_id, generation in generations.items() if generation is not None}
        # Later tries are in later Batch jobs.
        for _, job_id in sorted(of_this_run.items(), reverse=True):
            tries = await _list_tries(client, job_id, task)
            if begun := [tried for tried in tries if tried.state != "active" and attempt in (None, tried.attempt)]:
                return _BatchTask(client, job_id, max(begun, key=lambda tried: tried.attempt))
        return None


async def _list_tries(client: AzureClient, job_id: str, task: int) -> list[TaskState]:
    block = task // ids.BLOCK
    blocks = await client.list_tasks(job_id, [block])
    return [tried for tried in blocks.get(block, {}).values() if tried.task == task]


class AzureTryOutput:
    """Streams one try's output, going on at each call from where the last call stopped."""

    # A task ends only after its output is written and uploaded.
    is_complete = True

    def __init__(self, address: TryAddress, task: _BatchTask | None, archive_reader: ArchiveReader) -> None:
        self.address = address
        self._task = task
        self._archive_reader = archive_reader
        self._bytes_read = dict.fromkeys(STREAMS, 0)
        self._is_fresh = True

    async def read_new(self) -> AsyncIterator[Chunk]:
        if not self._is_fresh:
            await self._look_again()
        self._is_fresh = False
        failure = None
        unread = list(STREAMS)
        try:
            if task := self._task:
                sizes = await task.client.measure_task_files(task.job_id, task.id)
                for stream in [stream for stream in STREAMS if stream in sizes]:
                    async for content in self._from_node(task, stream, sizes[stream]):
                        yield self._chunk(stream, content)
                    unread.remove(stream)
        except Problem as problem:
            failure = problem
        if self._task and self._task.state.state != "completed":
            # Nothing is uploaded yet, and a try that has just begun has no files.
            if failure and failure.cause.reason is not Reason.CLOUD_UNAVAILABLE:
                raise failure
            return
        async for chunk in self._from_archives(unread, failure):
            yield chunk

    async def _look_again(self) -> None:
        if task := self._task:
            tries = await _list_tries(task.client, task.job_id, self.address.task)
            state = next((tried for tried in tries if tried.attempt == self.address.attempt), None)
            if state is None or state.started != task.state.started:
                # The try was interrupted, and its output starts again.
                self._bytes_read = dict.fromkeys(STREAMS, 0)
            self._task = task._replace(state=state) if state else None

    def _chunk(self, stream: str, content: bytes) -> Chunk:
        self._bytes_read[stream] += len(content)
        return Chunk(content, is_stderr=stream == STDERR)

    async def _from_node(self, task: _BatchTask, stream: str, size: int) -> AsyncIterator[bytes]:
        for start in range(self._bytes_read[stream], size, _BYTES_A_CALL):
            span = range(start, min(size, start + _BYTES_A_CALL))
            yield await task.client.read_task_file(task.job_id, task.id, stream, span)

    async def _from_archives(self, streams: list[str], node_failure: Problem | None) -> AsyncIterator[Chunk]:
        archives = self._archive_reader.archives
        missing = []
        try:
            for stream in streams:
                if file := await self._archive_reader.find(self.address, stream):
                    async for content in file.read(self._bytes_read[stream]):
                        yield self._chunk(stream, content)
                else:
                    missing.append(stream)
        except Problem as problem:
            gone = Problem(problem.cause.reason, f"the task's node no longer has the output, and {problem}")
            raise _with_commands(gone, *(_blob_command(archive, self.address) for archive in archives[:1])) from None
        if missing and node_failure:
            raise node_failure
        if len(missing) == len(STREAMS):
            raise Problem(Reason.INPUT_NOT_FOUND, self._why_missing())

    def _why_missing(self) -> str:
        if self._task and self._task.state.exit_code is None:
            return "that try's command never started, so it has no output; poolkeeper status says why"
        if archives := self._archive_reader.archives:
            return f"{_NODE_GONE}, and nothing of that try was uploaded to {archives[0].field}"
        return f"{_NODE_GONE}; give the pool a spec.storage to keep output"


def _with_commands(problem: Problem, *commands: str) -> Problem:
    advice = "With your own Azure login, this fetches stdout.txt, and stderr.txt is beside it:"
    return Problem(problem.cause.reason, "\n".join([f"{problem}. {advice}", "\nor\n".join(commands)]))


def _node_command(azure: AzureSpec, job_id: str, tried: TryAddress) -> str:
    words = ["az", "batch", "task", "file", "download", "--account-endpoint", azure.host]
    words += ["--account-name", azure.account, "--job-id", job_id, "--task-id", ids.task_id(tried.task, tried.attempt)]
    return shlex.join([*words, "--file-path", STDOUT, "--destination", STDOUT])


def _blob_command(archive: Archive, tried: TryAddress) -> str:
    url = f"{archive.container_url}/{archive.address.key(archive.path(tried, STDOUT))}"
    return shlex.join(["az", "storage", "blob", "download", "--auth-mode", "login", "--blob-url", url])
