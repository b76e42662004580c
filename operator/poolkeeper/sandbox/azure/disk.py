"""Where things are on a node, and the folders that stand for the storage that it mounts."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from poolkeeper.sandbox.azure.account import Account
from poolkeeper.sandbox.azure.model import NodeRecord, PoolRecord, TaskRecord
from poolkeeper.sandbox.azure.wire import Json, TaskError
from poolkeeper.sandbox.bucket_mounts import MountRules
from poolkeeper.sandbox.modes import show_modes

_BLOBFUSE_TIMEOUT = 120
_FOR_EVER = 10**8
_FEATURES_AND_VERSION = re.compile(r"standard_[a-z]+[\d-]+([a-z]*)_v(\d+)", re.IGNORECASE)


def root(pool: PoolRecord) -> PurePosixPath:
    """Return the pool's AZ_BATCH_NODE_ROOT_DIR, which depends on the VM size.

    From version 4, only sizes with a `d` have a temporary disk. From version 6, that disk is NVMe.
    """
    size = _FEATURES_AND_VERSION.fullmatch(pool.body["vmSize"])
    if size and int(size[2]) >= 4 and "d" not in size[1].lower():
        return PurePosixPath("/opt/batch/data/tasks")
    if size and int(size[2]) >= 6:
        return PurePosixPath("/mnt/resource/batch/tasks")
    return PurePosixPath("/mnt/batch/tasks")


def parts(task: TaskRecord, pool: PoolRecord) -> dict[str, PurePosixPath]:
    """Return the folders under the node's root, by their lower-case names in containerHostBatchBindMounts."""
    top = root(pool)
    return {
        "shared": top / "shared",
        "startup": top / "startup",
        "vfsmounts": top / "fsmounts",
        "applications": top / "applications",
        "jobprep": top / "workitems" / task.job.id / "jobpreparation",
        "task": top / "workitems" / task.job.id / task.id,
    }


def on_host(node: NodeRecord, path: PurePosixPath) -> Path:
    return node.folder / path.relative_to("/")


def mount_points(pool: PoolRecord) -> Iterator[tuple[PurePosixPath, Json]]:
    for mount in pool.body.get("mountConfiguration", []):
        for settings in mount.values():
            yield root(pool) / "fsmounts" / settings["relativeMountPath"], settings


def mount_all(account: Account, node: NodeRecord) -> None:
    for point, settings in mount_points(node.pool):
        link = on_host(node, point)
        storage = _storage(account, settings)
        if account.behaviour.mounts_are_empty:
            link.mkdir(parents=True, exist_ok=True)
            continue
        if link.is_dir() and not link.is_symlink():
            shutil.rmtree(link)
        # With an engine, modes are reset for every task, so that one container's user can use another's files.
        if account.engine or not link.is_symlink():
            storage.mkdir(parents=True, exist_ok=True)
            # Root mounts blobfuse, and other users get in only with allow_other.
            private = "containerName" in settings and "allow_other" not in settings.get("blobfuseOptions", "")
            show_modes(storage, 0o777, 0o777, admits_others=not private)
        if not link.is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(storage)


def buckets(account: Account, node: NodeRecord) -> dict[Path, MountRules]:
    """Return the host folders behind the node's blobfuse mounts, each with the rules of its mount."""
    blobs = (settings for _, settings in mount_points(node.pool) if "containerName" in settings)
    return {_storage(account, blob): _blobfuse_rules(blob.get("blobfuseOptions", "")) for blob in blobs}


def _blobfuse_rules(options: str) -> MountRules:
    def seconds(flag: str) -> float:
        stated = re.search(rf"{flag}=(\d+)", options)
        return int(stated[1]) if stated else _BLOBFUSE_TIMEOUT

    timeout = max(seconds("--attr-cache-timeout"), seconds("--file-cache-timeout"))
    # The kernel keeps a file's size and pages past every timeout.
    uses_page_cache = not re.search(r"\bdirect_io\b|--disable-kernel-cache(?!=false)", options)
    return MountRules(
        file_seconds=_FOR_EVER if uses_page_cache else timeout,
        missing_seconds=max(seconds("--attr-cache-timeout"), seconds("negative_timeout")),
    )


def _storage(account: Account, settings: Json) -> Path:
    if "containerName" in settings:
        kind = "blobs"
        name = settings["containerName"]
    elif "azureFileUrl" in settings:
        kind = "shares"
        name = settings["azureFileUrl"].split("/")[-1]
    else:
        kind = "nfs"
        name = settings["source"].replace(":", "/").strip("/")
    folder: Path = (account.folder / kind / name).resolve()
    if not folder.is_relative_to(account.folder / kind):
        raise TaskError("MountConfigurationError", f"{name} can't be mounted.")
    return folder
