"""Reads the files that Batch writes when a wave's logs go to the storage.

Google documents neither their names nor what it puts before each line, so both are matched loosely.
"""

import contextlib
import re
from collections.abc import AsyncIterator, Iterator

from poolkeeper.backends.google.states import TaskLog
from poolkeeper.backends.output import Chunk
from poolkeeper.storage import Store

_PREFIX = re.compile(
    rb"\[batch_(?P<source>task|agent)_logs\]"
    rb"(?:.{0,80}?\b(?P<severity>INFO|ERROR|WARNING|DEBUG): ?)?"
    rb"(?:\[task_id:[^\]\n]*\] ?)?"
    rb"(?:Task \S+ (?P<stream>STDOUT|STDERR): ?)?"
)
# An unfinished line is held back until it has this many bytes, which is enough for any prefix.
_PREFIX_BYTES = 1024
# More is read than is shown, since the Batch agent's last lines and the prefixes take room too.
_TAIL_BYTES = 64 * 1024
# A large wave has three files for each of 100,000 tasks.
_MOST_LISTED = 30_000


class LineParser:
    """Takes a log file in pieces, and yields the task's own output, without Batch's prefixes and the agent's lines."""

    def __init__(self, is_stderr: bool) -> None:
        self._held = b""
        self._in_line = False
        # A line with no prefix has the stream and the source of the line before it.
        self._is_stderr = is_stderr
        self._is_from_agent = False

    def feed(self, content: bytes) -> Iterator[Chunk]:
        *lines, self._held = (self._held + content).split(b"\n")
        for line in lines:
            yield from self._take(line + b"\n")
        if len(self._held) >= _PREFIX_BYTES:
            yield from self.flush()

    def flush(self) -> Iterator[Chunk]:
        held = self._held
        self._held = b""
        return self._take(held) if held else iter(())

    def _take(self, piece: bytes) -> Iterator[Chunk]:
        prefix = None if self._in_line else _PREFIX.match(piece)
        self._in_line = not piece.endswith(b"\n")
        if prefix:
            self._is_from_agent = prefix["source"] == b"agent"
            piece = piece[prefix.end() :]
            if stream := prefix["stream"] or prefix["severity"]:
                self._is_stderr = stream in (b"STDERR", b"ERROR")
        # The agent's lines quote the container's command line, with its variables.
        if not self._is_from_agent:
            yield Chunk(piece, self._is_stderr)


async def find_files(store: Store, log: TaskLog) -> list[str]:
    """The task's file with both streams, or else one file for each stream. Empty if there is no file yet."""
    usual = f"{log.wave.folder}/output-{log.wave.batch_uid}-group0-{log.position}.log"
    if await store.size(usual) is not None:
        return [usual]
    of_task = re.compile(rf"group0-{log.position}(?:[-_./]\d+){{0,3}}(?:\.[a-z]+)?$")
    found = []
    listed = 0
    async with contextlib.aclosing(store.list(log.wave.folder)) as entries:
        async for entry in entries:
            if of_task.search(entry.path):
                found.append(entry.path)
            listed += 1
            if listed >= _MOST_LISTED:
                break
    combined = [path for path in found if not (_is_stream_file(path, "stdout") or _is_stream_file(path, "stderr"))]
    return sorted(combined or found, key=lambda path: (_is_stream_file(path, "stderr"), path))


def _is_stream_file(path: str, stream: str) -> bool:
    return path.rpartition("/")[2].startswith(stream)


async def read_tail(store: Store, path: str) -> bytes:
    size = await store.size(path) or 0
    start = max(0, size - _TAIL_BYTES)
    content = b""
    async for piece in store.read(path, start):
        content = (content + piece)[-_TAIL_BYTES:]
    if start:
        # What comes before the first prefix may be the agent's.
        first = re.search(rb"\n(?=\[batch_)", content) or re.search(rb"\n", content)
        content = content[first.end() :] if first else b""
    parser = LineParser(is_stderr=False)
    return b"".join(chunk.content for chunk in (*parser.feed(content), *parser.flush()))


class FileLines:
    """Follows one task's log files on the storage, and remembers how far each has been read."""

    def __init__(self, store: Store, log: TaskLog) -> None:
        self._store = store
        self._log = log
        self._parsers: dict[str, LineParser] = {}
        self._offsets: dict[str, int] = {}

    @property
    def were_found(self) -> bool:
        return bool(self._parsers)

    async def read_new(self, has_ended: bool) -> AsyncIterator[Chunk]:
        if not self._parsers:
            paths = await find_files(self._store, self._log)
            self._parsers = {path: LineParser(_is_stream_file(path, "stderr")) for path in paths}
        for path, parser in self._parsers.items():
            async for content in self._store.read(path, self._offsets.setdefault(path, 0)):
                self._offsets[path] += len(content)
                for chunk in parser.feed(content):
                    yield chunk
            if has_ended:
                for chunk in parser.flush():
                    yield chunk
