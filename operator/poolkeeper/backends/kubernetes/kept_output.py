"""Keeps tries' log tails in ConfigMaps after their pods have gone.

Each ConfigMap is a page. A job has two ring buffers of pages, one for failures and one for other tries, so that
successes never push failures out, and neither grows with the job.
"""

import asyncio
import base64
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from poolkeeper.backends import kube_api
from poolkeeper.backends.history import RunId
from poolkeeper.backends.kube_api import Json, KubeApi
from poolkeeper.backends.output import TryAddress
from poolkeeper.jobs.task import redact

MOST_LINES = 2000
MOST_BYTES = 64 * 1024
# This line comes first in a log tail whose start was cut off.
CUT = b"...\n"
_PAGES = 8
_PAGE_BYTES = 128 * 1024

# Packed log tails, by run and then by task and try. `unpacked` decodes one.
KeptByRun = dict[RunId, dict[tuple[int, int], str]]


def stamped_lines(log: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields each line's timestamp and text.

    The kubelet puts a timestamp and a space before each line. Only a line feed ends a line.
    """
    *whole, unfinished = log.split(b"\n")
    lines = [line + b"\n" for line in whole]
    if unfinished:
        lines.append(unfinished)
    for line in lines:
        stamp, _, text = line.partition(b" ")
        yield stamp, text


def log_tail_of(log: bytes, secrets: tuple[str, ...]) -> bytes:
    """Returns the log tail, with its timestamps and with secrets masked. `log` has up to one line more than is kept."""
    lines = list(stamped_lines(log))
    room = MOST_BYTES
    kept = []
    for stamp, text in reversed(lines[-MOST_LINES:]):
        masked = redact(text.decode(errors="surrogateescape"), secrets).encode(errors="surrogateescape")
        kept.append(stamp + b" " + masked[-room:])
        room -= len(masked)
        if room <= 0:
            break
    log_tail = b"".join(reversed(kept))
    if room < 0 or len(kept) < len(lines):
        return CUT + log_tail
    return log_tail


def _key(address: TryAddress) -> str:
    job = address.job
    key = f"{job.rerun}.{address.task}.{address.attempt}"
    return f"{key}.{job.began}" if job.began else key


@dataclass
class _Page:
    # The page's number, which keeps rising as the ring wraps around.
    serial: int
    # Log tails, compressed and in base64, by run, task and try.
    entries: dict[str, str] = field(default_factory=dict)

    def has_room_for(self, key: str, packed: str) -> bool:
        used = sum(map(len, self.entries)) + sum(map(len, self.entries.values()))
        return not self.entries or used + len(key) + len(packed) <= _PAGE_BYTES


class KeptOutput:
    """Reads and writes the ConfigMaps that hold one job's log tails."""

    def __init__(self, api: KubeApi, namespace: str, job_uid: str) -> None:
        self._api = api
        self._namespace = namespace
        self._job_uid = job_uid
        # The page that is being filled, by whether it holds failures.
        self._latest: dict[bool, _Page] = {}
        self._writing = asyncio.Lock()

    def _name(self, failed: bool, serial: int) -> str:
        return f"poolkeeper-{self._job_uid}-{'failures' if failed else 'output'}-{serial % _PAGES}"

    async def _read_ring(self, failed: bool) -> list[_Page]:
        """Returns the ring's pages, the oldest first."""
        pages = []
        for number in range(_PAGES):
            path = kube_api.config_map_path(self._namespace, self._name(failed, number))
            if (body := await kube_api.read_if_there(self._api, path)) is None:
                break
            serial = body.get("data", {}).get("serial", "")
            pages.append(_Page(int(serial) if serial.isdecimal() else number, body.get("binaryData", {})))
        return sorted(pages, key=lambda page: page.serial)

    async def add(self, owner: Json, log_tails: Mapping[TryAddress, bytes], failed: bool) -> None:
        async with self._writing:
            await self._add(owner, log_tails, failed)

    async def _add(self, owner: Json, log_tails: Mapping[TryAddress, bytes], failed: bool) -> None:
        if failed not in self._latest:
            pages = await self._read_ring(failed)
            self._latest[failed] = pages[-1] if pages else _Page(0)
        for address, log_tail in log_tails.items():
            key = _key(address)
            packed = base64.b64encode(zlib.compress(log_tail)).decode()
            page = self._latest[failed]
            if not page.has_room_for(key, packed):
                await self._write(owner, failed)
                page = _Page(page.serial + 1)
                self._latest[failed] = page
            page.entries[key] = packed
        await self._write(owner, failed)

    async def _write(self, owner: Json, failed: bool) -> None:
        page = self._latest[failed]
        content = {"data": {"serial": str(page.serial)}, "binaryData": page.entries}
        await kube_api.write_config_map(self._api, self._namespace, self._name(failed, page.serial), owner, content)

    async def read_all(self) -> KeptByRun:
        pages = [*await self._read_ring(failed=False), *await self._read_ring(failed=True)]
        kept: KeptByRun = {}
        for page in pages:
            for key, packed in page.entries.items():
                number, task, attempt, *began = map(int, key.split("."))
                kept.setdefault(RunId(number, *began), {})[task, attempt] = packed
        return kept

    async def erase(self) -> None:
        for failed in (False, True):
            for number in range(_PAGES):
                if not await kube_api.delete_config_map(self._api, self._namespace, self._name(failed, number)):
                    break


def unpacked(packed: str) -> bytes:
    return zlib.decompress(base64.b64decode(packed))
