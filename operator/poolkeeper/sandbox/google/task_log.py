"""One task's output as lines with times, and the files that Batch writes when its logs go to a path.

The lines stay in the files that the task wrote, which are collected in chunks. A line's time is the file's modification
time when its chunk was collected, plus a nanosecond for each earlier byte of the chunk. So a time gives the offset of
its line, with no search.
"""

import contextlib
import mmap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

STREAMS = ("stdout", "stderr")
_LONGEST_ENTRY = 256 * 1024


class Line(NamedTuple):
    """One line of a task's output, with its time and the stream and runnable that it came from."""

    time_ns: int
    content: bytes
    stream: str
    runnable: int


class _Stream:
    """What one runnable wrote to one stream."""

    def __init__(self, latest: Path, name: str, runnable: int) -> None:
        self.name = name
        self.runnable = runnable
        self.collected = 0
        self._latest = latest
        self._kept = kept_name(latest)

    @property
    def file(self) -> Path:
        return self._kept if self._kept.exists() else self._latest


class _Chunk(NamedTuple):
    """A range of bytes in a stream that was collected at one time."""

    stream: _Stream
    start: int
    end: int
    time_ns: int

    @property
    def end_ns(self) -> int:
        return self.time_ns + self.end - self.start


def kept_name(latest: Path) -> Path:
    """Return the name that a stream's latest file is given when the next runnable starts."""
    earlier = list(latest.parent.glob(f"{latest.stem}.*.txt"))
    return latest.with_suffix(f".{len(earlier)}.txt")


class WrittenLog:
    """All that one task has written to stdout and stderr, over all its runnables and tries."""

    def __init__(self) -> None:
        self._open: list[_Stream] = []
        self._chunks: list[_Chunk] = []

    @contextlib.contextmanager
    def capturing(self, folder: Path, runnable: int) -> Iterator[None]:
        """Collect the output of a process that writes stdout.txt and stderr.txt in `folder` during this block."""
        folder.mkdir(parents=True, exist_ok=True)
        for name in STREAMS:
            if (latest := folder / f"{name}.txt").exists():
                latest.rename(kept_name(latest))
        streams = [_Stream(folder / f"{name}.txt", name, runnable) for name in STREAMS]
        self._open += streams
        try:
            yield
        finally:
            for stream in streams:
                self._collect(stream, has_ended=True)
                self._open.remove(stream)

    @property
    def end_ns(self) -> int:
        return self._chunks[-1].end_ns if self._chunks else 0

    def _collect(self, stream: _Stream, has_ended: bool) -> None:
        with _mapped(stream.file) as content:
            end = len(content) if has_ended else content.rfind(b"\n") + 1
        if end > stream.collected:
            time_ns = max(stream.file.stat().st_mtime_ns, self.end_ns)
            self._chunks.append(_Chunk(stream, stream.collected, end, time_ns))
            stream.collected = end

    def lines(self, first_ns: int, last_ns: int, newest_first: bool = False) -> Iterator[Line]:
        for stream in self._open:
            self._collect(stream, has_ended=False)
        for chunk in reversed(self._chunks) if newest_first else self._chunks:
            if chunk.time_ns <= last_ns and first_ns < chunk.end_ns:
                yield from _lines_of(chunk, first_ns, last_ns, newest_first)

    def write_files(self, folder: Path, task_id: str, since_ns: int) -> None:
        """Append the lines from `since_ns` on to the log files. The combined file also gets the agent's lines."""
        folder.mkdir(parents=True, exist_ok=True)
        stamp = time.strftime("%Y/%m/%d %H:%M:%S", time.gmtime())
        with contextlib.ExitStack() as stack:
            names = ("output", *STREAMS)
            files = {name: stack.enter_context((folder / f"{name}-{task_id}.log").open("ab")) for name in names}
            for line in self.lines(since_ns, self.end_ns):
                origin = f"[task_id:task/{task_id}/0/0,runnable_index:{line.runnable}]"
                prefix = f"[batch_task_logs]{stamp} {severity(line)}: {origin} ".encode()
                for name in ("output", line.stream):
                    files[name].write(prefix + line.content + b"\n")
            files["output"].write(f"[batch_agent_logs]{stamp} INFO: Task task/{task_id}/0/0 has exited\n".encode())


def severity(line: Line) -> str:
    return "ERROR" if line.stream == "stderr" else "INFO"


def _lines_of(chunk: _Chunk, first_ns: int, last_ns: int, newest_first: bool) -> Iterator[Line]:
    stream = chunk.stream
    origin = chunk.time_ns - chunk.start
    with _mapped(stream.file) as content:
        first = max(chunk.start, first_ns - origin)
        last = min(chunk.end - 1, last_ns - origin, len(content) - 1)

        def start_of(offset: int) -> int:
            return max(chunk.start, content.rfind(b"\n", chunk.start, offset) + 1)

        start = start_of(last if newest_first else first)
        while start <= last and not (newest_first and start < first):
            newline = content.find(b"\n", start, chunk.end)
            end = newline if newline >= 0 else chunk.end
            if start >= first:
                text = content[start : min(end, start + _LONGEST_ENTRY)]
                yield Line(origin + start, text, stream.name, stream.runnable)
            if newest_first and start == chunk.start:
                return
            start = start_of(start - 1) if newest_first else end + 1


@contextlib.contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap | bytes]:
    if not (path.exists() and path.stat().st_size):
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content
