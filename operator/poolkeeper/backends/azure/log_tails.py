"""Reads the end of tries' output: from the node while it has it, and else from where it was uploaded."""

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
    kept = ArchiveReader(pool, secret, api.login.secret, settings)

    async def read_one(tried: EndedTry) -> None:
        job_id = ids.job_id(job.uid, pool.uid, job.rerun, int(tried.trace) if tried.trace.isdecimal() else 0)
        # The launcher's line is the last of standard error.
        streams = STREAMS if tried.failed else (STDERR,)
        ends, node_answered = None, False
        with contextlib.suppress(Problem):
            ends = await _from_node(api.client, job_id, ids.task_id(tried.task, tried.attempt), streams)
            node_answered = True
        ends = ends or await _from_archives(kept, TryAddress(job, tried.task, tried.attempt), streams)
        if ends or node_answered:
            found[tried] = [api.login.redact(end.decode(errors="replace")).encode() for end in ends] if ends else None

    async with contextlib.aclosing(kept):
        with contextlib.suppress(Problem):
            await run_concurrently(map(read_one, tries))
    return found


async def _from_node(client: AzureClient, job_id: str, task_id: str, streams: Sequence[str]) -> list[bytes]:
    sizes, ends = await client.measure_task_files(job_id, task_id), []
    for stream in streams:
        if stream in sizes:
            span = range(max(0, sizes[stream] - LOG_TAIL_BYTES), sizes[stream])
            ends.append((await client.read_task_file(job_id, task_id, stream, span))[-LOG_TAIL_BYTES:] if span else b"")
    return ends


async def _from_archives(kept: ArchiveReader, tried: TryAddress, streams: Sequence[str]) -> list[bytes]:
    ends = []
    for stream in streams:
        if file := await kept.find(tried, stream):
            # Tasks can write to the storage, so the file may have grown since it was measured.
            end = b""
            async for chunk in file.read(max(0, file.size - LOG_TAIL_BYTES)):
                end = (end + chunk)[-LOG_TAIL_BYTES:]
            ends.append(end)
    return ends
