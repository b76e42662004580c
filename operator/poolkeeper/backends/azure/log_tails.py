"""Reads the log tails of tries: from the node while it has them, and otherwise from the uploaded output."""

import contextlib
from collections.abc import Sequence

from poolkeeper.api.conditions import Problem
from poolkeeper.backends.accounts import run_concurrently
from poolkeeper.backends.azure import ids
from poolkeeper.backends.azure.account import Api
from poolkeeper.backends.azure.archive_reader import ArchiveReader
from poolkeeper.backends.azure.client import AzureClient
from poolkeeper.backends.azure.uploads import STDERR, STREAMS
from poolkeeper.backends.output import TryAddress
from poolkeeper.backends.provider import SecretReader
from poolkeeper.jobs.log_tails import LOG_TAIL_BYTES
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobRef
from poolkeeper.jobs.task_events import EndedTry
from poolkeeper.settings import Settings


async def read(
    api: Api, pool: Pool, job: JobRef, tries: Sequence[EndedTry], secret: SecretReader, settings: Settings
) -> dict[EndedTry, list[bytes] | None]:
    """A try is left out if a call failed that might have had its output."""
    found: dict[EndedTry, list[bytes] | None] = {}
    archive_reader = ArchiveReader(pool, secret, api.login.secret, settings)

    async def read_one(tried: EndedTry) -> None:
        generation = int(tried.trace) if tried.trace.isdecimal() else 0
        job_id = ids.job_id(job.uid, pool.uid, job.rerun, generation)
        # Only the launcher's line is needed of a try that succeeded, and that is the last line of standard error.
        streams = STREAMS if tried.failed else (STDERR,)
        tails = None
        node_answered = False
        with contextlib.suppress(Problem):
            tails = await _from_node(api.client, job_id, ids.task_id(tried.task, tried.attempt), streams)
            node_answered = True
        if not tails:
            tails = await _from_archives(archive_reader, TryAddress(job, tried.task, tried.attempt), streams)
        if tails:
            found[tried] = [api.login.redact(tail.decode(errors="replace")).encode() for tail in tails]
        elif node_answered:
            found[tried] = None

    async with contextlib.aclosing(archive_reader):
        with contextlib.suppress(Problem):
            await run_concurrently(map(read_one, tries))
    return found


async def _from_node(client: AzureClient, job_id: str, task_id: str, streams: Sequence[str]) -> list[bytes]:
    sizes = await client.measure_task_files(job_id, task_id)
    tails = []
    for stream in streams:
        if stream not in sizes:
            continue
        content = b""
        if span := range(max(0, sizes[stream] - LOG_TAIL_BYTES), sizes[stream]):
            content = await client.read_task_file(job_id, task_id, stream, span)
        tails.append(content[-LOG_TAIL_BYTES:])
    return tails


async def _from_archives(archive_reader: ArchiveReader, tried: TryAddress, streams: Sequence[str]) -> list[bytes]:
    tails = []
    for stream in streams:
        if file := await archive_reader.find(tried, stream):
            # Tasks can write to the storage, so the file may have grown since it was measured.
            tail = b""
            async for chunk in file.read(max(0, file.size - LOG_TAIL_BYTES)):
                tail = (tail + chunk)[-LOG_TAIL_BYTES:]
            tails.append(tail)
    return tails
