"""Follows one task's lines in Cloud Logging."""

import asyncio
from collections.abc import AsyncIterator

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.google.client import GoogleClient
from poolkeeper.backends.google.states import LogPage, LogQuery, TaskLog
from poolkeeper.backends.output import Chunk
from poolkeeper.planning.pace import Pace

# For how many polls a failed read is retried, by reason. The quota is per minute, for the whole project.
_RETRY_POLLS = {Reason.QUOTA_EXCEEDED: 30, Reason.CLOUD_UNAVAILABLE: 1}


class LoggedLines:
    """Reads one task's entries in Cloud Logging, and yields each line once across repeated reads."""

    def __init__(self, client: GoogleClient, log: TaskLog, pace: Pace) -> None:
        self._client = client
        self._log = log
        self._pace = pace
        # The next read starts from when Google last received a line, since a late line keeps its earlier timestamp.
        self._received_ns = 0
        self._ids_received_last: set[str] = set()

    async def read_new(self) -> AsyncIterator[Chunk]:
        query = LogQuery([self._log], received_from_ns=self._received_ns)
        token = ""
        known = frozenset(self._ids_received_last)
        while True:
            page = await self._page(query, token)
            for entry in page.entries:
                if entry.received_ns > self._received_ns:
                    self._received_ns = entry.received_ns
                    self._ids_received_last = set()
                if entry.received_ns == self._received_ns:
                    self._ids_received_last.add(entry.id)
                if entry.id not in known:
                    yield Chunk(entry.text.encode(errors="replace") + b"\n", entry.is_stderr)
            token = page.next_token
            if not token:
                return

    async def _page(self, query: LogQuery, token: str) -> LogPage:
        waits = 0
        while True:
            try:
                return await self._client.list_log_entries(query, token)
            except Problem as problem:
                waits += 1
                if waits > _RETRY_POLLS.get(problem.cause.reason, 0):
                    raise
            await asyncio.sleep(self._pace.poll)
