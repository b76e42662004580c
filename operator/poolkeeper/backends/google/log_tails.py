"""Reads the last lines of tries that have ended, from Cloud Logging or the storage."""

import re
from collections.abc import Iterable, Mapping, Sequence

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.accounts import run_concurrently
from poolkeeper.backends.google import log_files, traces
from poolkeeper.backends.google.connection import GoogleConnection
from poolkeeper.backends.google.states import LogEntry, LogQuery, TaskLog
from poolkeeper.backends.provider import Context
from poolkeeper.jobs.log_tails import LOG_TAIL_BYTES
from poolkeeper.jobs.task_events import EndedTry

LogTails = dict[EndedTry, Sequence[bytes] | None]

# More lines are read than are shown, since some are blank or the launcher's.
_LINES = 20
# Pages are small, since one entry may hold 256 KiB.
_PAGE_SIZE = 100
# Docker's progress lands among the task's lines, and only its wording tells it apart. Docker's errors are kept, except
# the error that the image has no `true`, which comes from the runnable that only pulls the image.
_PULL_LINE = re.compile(
    rb"^(?:Unable to find image '\S+' locally|\S+: Pulling from \S+|Digest: sha256:[0-9a-f]{64}"
    rb"|[0-9a-f]{12}: (?:Pulling fs layer|Waiting|Verifying Checksum|Download complete|Pull complete|Already exists)"
    rb"|Status: (?:Downloaded newer image|Image is up to date) for \S+"
    rb'|.*exec: \\?"true\\?": executable file not found.*)$\n?',
    re.MULTILINE,
)


class _Tail:
    """One try's lines, newest first."""

    def __init__(self, tried: EndedTry, log: TaskLog) -> None:
        self.tried = tried
        self.log = log
        self.lines: list[bytes] = []

    @property
    def is_full(self) -> bool:
        wanted_lines = _LINES if self.tried.failed else 1
        return len(self.lines) >= wanted_lines or sum(map(len, self.lines)) >= LOG_TAIL_BYTES

    def add(self, entry: LogEntry) -> None:
        line = entry.text.encode(errors="replace")[-LOG_TAIL_BYTES:] + b"\n"
        if not (self.is_full or _PULL_LINE.match(line)):
            self.lines.append(line)

    @property
    def streams(self) -> list[bytes]:
        return [b"".join(reversed(self.lines))[-LOG_TAIL_BYTES:]]


class LogTailReader:
    """Implements `Backend.read_log_tails` for a Google pool, within the operator's quota of Cloud Logging."""

    def __init__(self, connection: GoogleConnection, context: Context) -> None:
        self._connection = connection
        self._clock = context.clock
        self._pace = context.pace
        # After Cloud Logging has refused the credentials, it isn't asked again until this time.
        self._refused_until = 0.0

    async def read(self, tries: Sequence[EndedTry]) -> LogTails:
        """Read the tries' log tails. A try that shows no line yet is left out, since its lines may be on their way."""
        found: LogTails = {}
        on_storage: dict[EndedTry, TaskLog] = {}
        in_logging: list[_Tail] = []
        now = self._clock.now()
        for tried in tries:
            trace = traces.decode(tried.trace)
            if trace is None or (now < self._refused_until and not trace.log.wave.folder):
                found[tried] = None
            elif now - trace.ended < self._pace.poll:
                # Too soon: lines arrive late, and an earlier line would pass for the last.
                continue
            elif trace.log.wave.folder:
                on_storage[tried] = trace.log
            else:
                in_logging.append(_Tail(tried, trace.log))
        if on_storage:
            await self._read_files(on_storage, found)
        if in_logging:
            await self._read_logging(in_logging, found)
        return found

    async def _read_files(self, logs: Mapping[EndedTry, TaskLog], found: LogTails) -> None:
        try:
            async with self._connection.store() as store:

                async def read(tried: EndedTry) -> None:
                    if paths := await log_files.find_files(store, logs[tried]):
                        tails = [await log_files.read_tail(store, path) for path in paths[-2:]]
                        found[tried] = [_PULL_LINE.sub(b"", tail)[-LOG_TAIL_BYTES:] for tail in tails]

                await run_concurrently(map(read, logs))
        except Problem as problem:
            if problem.cause.reason is not Reason.CLOUD_UNAVAILABLE:
                found |= dict.fromkeys(logs.keys() - found.keys())

    async def _read_logging(self, tails: list[_Tail], found: LogTails) -> None:
        try:
            await self._search(tails, found)
        except Problem as problem:
            if problem.cause.reason is Reason.INVALID_CREDENTIALS:
                self._refused_until = self._clock.now() + self._pace.boot
                found |= dict.fromkeys(tail.tried for tail in tails if tail.tried not in found)

    async def _search(self, tails: list[_Tail], found: LogTails) -> None:
        """Read the tails of all the tries with one query.

        A try with many lines would fill every page. So once a tail is full, the query starts again without that try.
        """
        client = await self._connection.client()
        token = ""
        while tails and await self._connection.log_quota.take(is_urgent=any(tail.tried.failed for tail in tails)):
            page = await client.list_log_entries(_query(tails), token)
            _add_to_tails(page.entries, tails)
            is_last = not page.next_token
            token = page.next_token
            found |= {tail.tried: tail.streams for tail in tails if tail.is_full or (is_last and tail.lines)}
            if is_last:
                return
            if any(tail.is_full for tail in tails):
                tails = [_Tail(tail.tried, tail.log) for tail in tails if not tail.is_full]
                token = ""


def _query(tails: Sequence[_Tail]) -> LogQuery:
    failed = [tail.log for tail in tails if tail.tried.failed]
    succeeded = [tail.log for tail in tails if not tail.tried.failed]
    return LogQuery(whole=failed, peak_only=succeeded, newest_first=True, page_size=_PAGE_SIZE)


def _add_to_tails(entries: Iterable[LogEntry], tails: Sequence[_Tail]) -> None:
    by_task = {(tail.log.wave.batch_uid, tail.log.position): tail for tail in tails}
    for entry in entries:
        if tail := by_task.get((entry.batch_uid, entry.position)):
            tail.add(entry)
