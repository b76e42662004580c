"""The ends of tries' output, kept in ConfigMaps after their pods have gone.

A job has two rings of pages, so that successes never push failures out, and neither grows with the job.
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

MOST_LINES, MOST_BYTES = 2000, 64 * 1024
# Stands before an output of which the start is missing.
CUT = b"...\n"
_PAGES, _PAGE_BYTES = 8, 128 * 1024

# By run, and then by task and try. See `unpacked`.
KeptByRun = dict[RunId, dict[tuple[int, int], str]]


def stamped_lines(log: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The kubelet puts a time and a space before each line. Only a line feed ends one."""
    *whole, rest = log.split(b"\n")
    for line in (*(each + b"\n" for each in whole), *([rest] if rest else [])):
        stamp, _, text = line.partition(b" ")
        yield stamp, text


def ending_of(log: bytes, secrets: tuple[str, ...]) -> bytes:
    """Its last lines with their times, masked. `log` has up to one line more than is kept."""
    lines, room, kept = list(stamped_lines(log)), MOST_BYTES, []
    for stamp, text in reversed(lines[-MOST_LINES:]):
        masked = redact(text.decode(errors="surrogateescape"), secrets).encode(errors="surrogateescape")
        kept.append(stamp + b" " + masked[-room:])
        if (room := room - len(masked)) <= 0:
            break
    return (CUT if room < 0 or len(kept) < len(lines) else b"") + b"".join(reversed(kept))


def _key(address: TryAddress) -> str:
    job = address.job
    key = f"{job.rerun}.{address.task}.{address.attempt}"
    return f"{key}.{job.began}" if job.began else key


@dataclass
class _Page:
    # Counts on as the ring goes round.
    serial: int
    # Compressed and in base64, by run, task and try.
    entries: dict[str, str] = field(default_factory=dict)

    def has_room_for(self, key: str, packed: str) -> bool:
        used = sum(map(len, self.entries)) + sum(map(len, self.entries.values()))
        return not self.entries or used + len(key) + len(packed) <= _PAGE_BYTES


class KeptOutput:
    def __init__(self, api: KubeApi, namespace: str, job_uid: str) -> None:
        self._api, self._namespace, self._job_uid = api, namespace, job_uid
        # The page that is being filled, by whether it holds failures.
        self._latest: dict[bool, _Page] = {}
        self._writing = asyncio.Lock()

    def _name(self, failed: bool, serial: int) -> str:
        return f"poolkeeper-{self._job_uid}-{'failures' if failed else 'output'}-{serial % _PAGES}"

    async def _read_ring(self, failed: bool) -> list[_Page]:
        """The oldest first."""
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
            self._latest[failed] = [_Page(0), *await self._read_ring(failed)][-1]
        for address, ending in log_tails.items():
            key = _key(address)
            packed = base64.b64encode(zlib.compress(ending)).decode()
            if not (page := self._latest[failed]).has_room_for(key, packed):
                await self._write(owner, failed)
                page = self._latest[failed] = _Page(page.serial + 1)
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
