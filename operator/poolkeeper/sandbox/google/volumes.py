"""Stores buckets and NFS exports as folders, which a VM mounts by linking to them."""

import os
from collections.abc import Sequence
from pathlib import Path

from poolkeeper.sandbox.bucket_mounts import MountRules
from poolkeeper.sandbox.containers import path_below
from poolkeeper.sandbox.google.wire import Message
from poolkeeper.sandbox.modes import show_modes

# These are gcsfuse's default modes.
_FILE_MODE = "644"
_DIR_MODE = "755"


def mount(volume: Message, storage: Path, vm_root: Path) -> None:
    link = path_below(vm_root, volume.mount_path)
    if link.is_symlink():
        return
    source = _source(volume, storage, vm_root)
    if volume.HasField("gcs"):
        _apply_options(source, volume.mount_options)
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(source)


def _source(volume: Message, storage: Path, vm_root: Path) -> Path:
    if volume.HasField("gcs"):
        source = path_below(storage / "buckets", volume.gcs.remote_path)
    elif volume.HasField("nfs"):
        source = path_below(storage / "nfs", f"{volume.nfs.server}/{volume.nfs.remote_path}")
    else:
        source = path_below(vm_root / "disks", volume.device_name)
    source.mkdir(parents=True, exist_ok=True)
    return source


def on_host(vm_path: str, volumes: Sequence[Message], storage: Path, vm_root: Path) -> Path | None:
    """Return the host's path for a path on the VM, or None if that path is in no volume."""
    for volume in volumes:
        if (rest := _relative_to(vm_path, volume.mount_path)) is not None:
            return path_below(_source(volume, storage, vm_root), rest)
    return None


def buckets(volumes: Sequence[Message], storage: Path, vm_root: Path) -> dict[Path, MountRules]:
    """Return the host folders behind the gcsfuse mounts, each with the rules of its mount."""
    mounted = (volume for volume in volumes if volume.HasField("gcs"))
    return {_source(volume, storage, vm_root): _gcsfuse_rules(volume.mount_options) for volume in mounted}


def _gcsfuse_rules(options: Sequence[str]) -> MountRules:
    values = _option_values(options)
    return MountRules(
        file_seconds=int(values.get("metadata-cache-ttl-secs", 60)),
        missing_seconds=int(values.get("metadata-cache-negative-ttl-secs", 5)),
        most_files_in_renamed_folder=int(values.get("rename-dir-limit", 0)),
        fsync_publishes=values.get("enable-streaming-writes") == "false",
    )


def _option_values(options: Sequence[str]) -> dict[str, str]:
    split_options = [option.replace("=", " ").split() for option in options]
    return {words[0].lstrip("-"): words[1] for words in split_options if len(words) == 2}


def on_vm(path: str, runnable: Message, volumes: Sequence[Message]) -> str | None:
    """Return the VM's path for a path that the runnable sees, or None if it exists only in the container."""
    if not runnable.HasField("container"):
        return path
    for bind in binds(runnable.container, volumes):
        source, _, target = bind.partition(":")
        if (rest := _relative_to(path, target.split(":")[0] or source)) is not None:
            return source + rest
    return None


def _relative_to(path: str, folder: str) -> str | None:
    folder = folder.rstrip("/")
    if path == folder or path.startswith(f"{folder}/"):
        return path.removeprefix(folder)
    return None


def binds(container: Message, volumes: Sequence[Message]) -> list[str]:
    """Return the values for `docker run --volume`. A container that names no volume gets all its task's volumes."""
    read_only = {os.path.normpath(volume.mount_path) for volume in volumes if _is_read_only(volume)}
    named = container.volumes or [f"{volume.mount_path}:{volume.mount_path}" for volume in volumes]
    found = []
    for bind in named:
        source, _, rest = bind.partition(":")
        if os.path.normpath(source) in read_only:
            # The folder on the host is writable, so the bind has to be what makes it read-only.
            found.append(f"{source}:{rest.split(':')[0]}:ro")
        else:
            found.append(bind)
    return found


def _is_read_only(volume: Message) -> bool:
    return any("ro" in option.removeprefix("-o").strip().split(",") for option in volume.mount_options)


def _apply_options(folder: Path, options: Sequence[str]) -> None:
    """gcsfuse gives every object the same mode, and admits only root without allow_other."""
    values = _option_values(options)
    file_mode = int(values.get("file-mode", _FILE_MODE), 8)
    dir_mode = int(values.get("dir-mode", _DIR_MODE), 8)
    show_modes(folder, file_mode, dir_mode, admits_others=["-o", "allow_other"] in map(str.split, options))
