"""Follows one task's lines in Cloud Logging."""

import asyncio
from collections.abc import AsyncIterator

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.google.client import GoogleClient
from poolkeeper.backends.google.states import LogPage, LogQuery, TaskLog
from poolkeeper.backends.output import Chunk
from poolkeeper.planning.pace import Pace

# How many polls a read waits when it fails for these reasons. The quota is by the minute, and the whole project's.
_PATIENCE = {Reason.QUOTA_EXCEEDED: 30, Reason.CLOUD_UNAVAILABLE: 1}


class LoggedLines:
    def __init__(self, client: GoogleClient, log: TaskLog, pace: Pace) -> None:
        self._client, self._log, self._pace = client, log, pace
        # The next read starts from when Google last received a line, since one that lags keeps its earlier time.
        self._received_ns = 0
        self._received_then: set[str] = set()

    async def read_new(self) -> AsyncIterator[Chunk]:
        query, token = LogQuery([self._log], received_from_ns=self._received_ns), ""
        known = frozenset(self._received_then)
        while True:
            page = await self._page(query, token)
            for entry in page.entries:
                if entry.received_ns > self._received_ns:
                    self._received_ns, self._received_then = entry.received_ns, set()
                if entry.received_ns == self._received_ns:
                    self._received_then.add(entry.id)
                if entry.id not in known:
                    yield Chunk(entry.text.encode(errors="replace") + b"\n", entry.is_stderr)
            if not (token := page.next_token):
                return

    async def _page(self, query: LogQuery, token: str) -> LogPage:
        waits = 0
        while True:
            try:
                return await self._client.list_log_entries(query, token)
            except Problem as problem:
                if (waits := waits + 1) > _PATIENCE.get(problem.cause.reason, 0):
                    raise
            await asyncio.sleep(self._pace.poll)
