"""How a pool's storage reaches its nodes and tasks."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from poolkeeper.api.azure import Mount, StorageMount
from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.storage import Storage, StorageAddress
from poolkeeper.backends import mount_options
from poolkeeper.backends.azure.wire import Json

IN_CONTAINER = "/mnt/storage"
# A user can neither give a mount this name nor ask for it in a volume.
MOUNT_NAME = "_storage"
_SHOWS_LESS = re.compile(r"--subdirectory|--read-only(?!=false)|-o\s*(\S+,)?ro\b")
_NO_TIMEOUTS = (
    "--attr-cache-timeout=0",
    "--file-cache-timeout=0",
    "-o attr_timeout=0",
    "-o entry_timeout=0",
    "-o negative_timeout=0",
)
_NO_CACHE = (
    r"\bdirect_io\b|--disable-kernel-cache(?!=false)",
    r"--attr-cache-timeout=0\b",
    r"--file-cache-timeout(-in-seconds)?=0\b",
)


class NodeStorage(NamedTuple):
    """The pool's storage, and the mount through which the nodes of its Batch pool reach it."""

    address: StorageAddress
    # The blobfuse settings of the mount that shows the storage's blob container.
    mount: Json

    @property
    def mount_name(self) -> str:
        return str(self.mount["relativeMountPath"])

    @property
    def path(self) -> str:
        """The storage's path, relative to the node's folder of mounts."""
        return f"{self.mount_name}/{self.address.folder}".rstrip("/")


def as_mount(storage: Storage) -> Mount:
    """Mount the whole blob container, so that a change of folder needs no new nodes."""
    address = storage.address
    blob = StorageMount.model_construct(
        account=address.account, name=address.bucket, credentials_secret=storage.credentials_secret
    )
    options = " ".join(storage.mount_options)
    if _SHOWS_LESS.search(options):
        raise Problem(Reason.INVALID_SPEC, "storage.mountOptions must leave the whole container there, and writable")
    return Mount.model_construct(name=MOUNT_NAME, blob=blob, options=options)


def blobfuse_options(own: str | None) -> str:
    """Merge a user's own options over the defaults, which turn caches off and let in whichever user an image has."""
    listed = re.findall(r"-o\s*\S+|\S+(?:\s+[^-\s]\S*)*", own or "")
    # With direct_io, blobfuse turns all of its caches off, whatever their own options say.
    kernel_cache = "--disable-kernel-cache" if re.search("cache|timeout", own or "") else "-o direct_io"
    any_user = [] if admits_any_user(own) else ["-o allow_other"]
    defaults = [kernel_cache, *_NO_TIMEOUTS, *any_user]
    return " ".join(mount_options.merged(defaults, listed))


def _shows_every_change(mount: Json) -> bool:
    options = mount.get("blobfuseOptions") or ""
    return all(re.search(pattern, options) for pattern in _NO_CACHE)


def mount_names(actual_pool: Json) -> list[str]:
    mounts = actual_pool.get("mountConfiguration") or []
    return [settings["relativeMountPath"] for mount in mounts for settings in mount.values() if settings]


def on_nodes(spec: PoolSpec, actual_pool: Json) -> NodeStorage | None:
    """None if the pool has no storage, or its nodes don't mount it, or only with caches that nobody asked for."""
    if spec.storage is None:
        return None
    assert spec.azure
    address = spec.storage.address
    mounts = list(_mounts_showing(address, actual_pool))
    if not spec.azure.pool_id:
        mounts = [mount for mount in mounts if mount["relativeMountPath"] == MOUNT_NAME]
    if not spec.storage.mount_options:
        mounts = list(filter(_shows_every_change, mounts))
    open_to_all = [mount for mount in mounts if admits_any_user(mount.get("blobfuseOptions"))]
    if not mounts:
        return None
    return NodeStorage(address, (open_to_all or mounts)[0])


def admits_any_user(blobfuse_options: str | None) -> bool:
    return re.search("allow[_-]other", blobfuse_options or "") is not None


def _mounts_showing(address: StorageAddress, actual_pool: Json) -> Iterator[Json]:
    for mount in actual_pool.get("mountConfiguration") or []:
        blob = mount.get("azureBlobFileSystemConfiguration") or {}
        is_the_same = (blob.get("accountName"), blob.get("containerName")) == (address.account, address.bucket)
        if is_the_same and not _SHOWS_LESS.search(blob.get("blobfuseOptions") or ""):
            yield blob


def why_not_in_adopted_pool(spec: PoolSpec, actual_pool: Json | None) -> Cause | None:
    if not (spec.storage and spec.azure and spec.azure.pool_id and actual_pool):
        return None
    address = spec.storage.address
    if any(_mounts_showing(address, actual_pool)):
        return None
    message = (
        f"Batch pool {spec.azure.pool_id} has no writable blobfuse mount of the whole container {address.bucket} in "
        f"{address.account}, and an adopted pool is never given one; add it there, or remove spec.storage"
    )
    return Cause(Reason.UNSUPPORTED_BY_BACKEND, message)


def why_stale_in_adopted_pool(spec: PoolSpec, actual_pool: Json) -> Cause | None:
    """Say if an adopted pool's mount of the storage caches files. Ask `why_not_in_adopted_pool` first."""
    if not (spec.storage and spec.azure and spec.azure.pool_id and actual_pool) or on_nodes(spec, actual_pool):
        return None
    message = (
        f"the mount of the storage in Batch pool {spec.azure.pool_id} caches, so a task could read a file's old bytes; "
        f"give it the options {blobfuse_options(None)}, or list its own in storage.mountOptions to accept that"
    )
    return Cause(Reason.STORAGE_UNUSABLE, message)
