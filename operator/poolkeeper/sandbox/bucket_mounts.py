"""Mounts an emulated bucket through FUSE, with the caches and limits of blobfuse or gcsfuse.

An emulator uses these mounts when `real_mounts` is set, for tasks that run on the host. They need libfuse and
/dev/fuse. Each mount is in a mount namespace of its own, which ends with its process, and tasks reach it through /proc.
"""

import asyncio
import json
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

_START_SECONDS = 60


class MountRules(NamedTuple):
    """The cache lifetimes and limits that a mount's options give it."""

    # How long a node caches a file's attributes, and how long it caches that a name is missing. Both are real time.
    file_seconds: float
    missing_seconds: float
    # None means that a folder of any size can be renamed.
    most_files_in_renamed_folder: int | None = None
    # Whether fsync uploads a file. Closing a file always does.
    fsync_publishes: bool = False


class _Mount(NamedTuple):
    process: asyncio.subprocess.Process
    folder: tempfile.TemporaryDirectory[str]

    @property
    def path(self) -> Path:
        return Path(f"/proc/{self.process.pid}/root{self.folder.name}/mount")


class BucketMounts:
    """Holds the FUSE mounts of all the nodes of one emulator, and starts each mount when it is first needed."""

    def __init__(self) -> None:
        self._mounts: dict[tuple[str, Path, MountRules], _Mount] = {}
        self._lock = asyncio.Lock()

    async def redirect(
        self, node: str, buckets: Mapping[Path, MountRules], variables: Mapping[str, str]
    ) -> dict[str, str]:
        """Return the variables, with each path inside a bucket's folder changed to that path in this node's mount."""
        redirected = dict(variables)
        for name, value in variables.items():
            if bucket := max(filter(Path(value).is_relative_to, buckets), default=None):
                mount = await asyncio.shield(self._mount(node, bucket, buckets[bucket]))
                redirected[name] = str(mount.path / Path(value).relative_to(bucket))
        return redirected

    async def _mount(self, node: str, bucket: Path, rules: MountRules) -> _Mount:
        key = (node, bucket, rules)
        async with self._lock:
            if key not in self._mounts:
                self._mounts[key] = await _start(bucket, rules)
            return self._mounts[key]

    async def close(self) -> None:
        async with self._lock:
            while self._mounts:
                _, mount = self._mounts.popitem()
                await _stop(mount)


async def _start(bucket: Path, rules: MountRules) -> _Mount:
    folder = tempfile.TemporaryDirectory(prefix="poolkeeper-mount-")
    server = [sys.executable, "-m", "poolkeeper.sandbox.bucket_files", bucket, folder.name, json.dumps(rules)]
    process = await asyncio.create_subprocess_exec(
        "unshare",
        "--map-root-user",
        "--mount",
        *map(os.fspath, server),  # type: ignore[arg-type]
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    mount = _Mount(process, folder)
    assert process.stdout
    async with asyncio.timeout(_START_SECONDS):
        if not await process.stdout.readline():
            await _stop(mount)
            raise OSError(f"{bucket} could not be mounted")
    return mount


async def _stop(mount: _Mount) -> None:
    assert mount.process.stdin
    mount.process.stdin.close()
    await mount.process.wait()
    mount.folder.cleanup()
