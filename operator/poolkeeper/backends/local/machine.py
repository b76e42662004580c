"""Finds out which CPUs, memory and GPUs of the host the operator may use.

Limits are read from this process's control groups, version 1 or 2, which are never written.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from poolkeeper.api.units import Resources

# The only variables of the operator's environment that tasks inherit.
_INHERITED = ("PATH", "LANG", "LC_ALL", "TZ")
# The controller name for cgroup version 2, which has one tree for all controllers, and so names none.
_UNIFIED = ""
_MOUNT = re.compile(r"(\S+ ){3}(?P<top>\S+) (?P<point>\S+) .*- (?P<type>cgroup2?) \S+ (?P<options>\S+)")


def gpu_ids() -> list[str] | None:
    """Returns the devices in CUDA_VISIBLE_DEVICES, or None if the operator was not told which are its own."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return None
    return [gpu.strip() for gpu in visible.split(",") if gpu.strip() not in ("", "-1")]


def resources(root: Path = Path("/")) -> Resources:
    """Returns the host's resources, as far as this process may use them. `root` is where the file system starts."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else (os.cpu_count() or 1)
    # A CPU limit only slows tasks down, so it never leaves too little for the default request of one core.
    cpu = max(1000, min([cores * 1000, *_cgroup_cpu_limits(root)]))
    memory = min([psutil.virtual_memory().total, *_cgroup_memory_limits(root)])
    return Resources(cpu, memory, len(gpu_ids() or []))


def inherited_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in _INHERITED if name in os.environ}


def _cgroup_cpu_limits(root: Path) -> Iterator[int]:
    """Yields each CPU limit that holds for this process, in millicores."""
    for folder in _cgroup_folders(root, "cpu"):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        if not quota:
            quota = _read(folder / "cpu.cfs_quota_us")
            period = _read(folder / "cpu.cfs_period_us")
        # No limit is written "max" or -1.
        if quota.isdecimal() and period.isdecimal() and int(period):
            yield 1000 * int(quota) // int(period)


def _cgroup_memory_limits(root: Path) -> Iterator[int]:
    """Yields each memory limit that holds for this process, in bytes. Version 1 writes no limit as a huge number."""
    for folder in _cgroup_folders(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdecimal():
            yield int(limit)


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and of the cgroups above it, whose limits hold too."""
    groups = _own_groups(root)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount = _MOUNT.fullmatch(line)
        if mount is None or (mount["type"] == "cgroup" and controller not in mount["options"].split(",")):
            continue
        group = groups.get(controller if mount["type"] == "cgroup" else _UNIFIED)
        # A container is shown only the part of the tree from its own group down.
        top = _unescaped(mount["top"])
        if not group or not group.is_relative_to(top):
            continue
        below = group.relative_to(top)
        if ".." not in below.parts:
            point = root / _unescaped(mount["point"]).lstrip("/")
            yield from (point / folder for folder in (below, *below.parents))


def _own_groups(root: Path) -> dict[str, PurePosixPath]:
    """Returns the paths of this process's cgroups, by controller."""
    lines = re.finditer(r"^\d+:(?P<controllers>[^:\n]*):(?P<path>.+)$", _read(root / "proc/self/cgroup"), re.MULTILINE)
    return {name: PurePosixPath(line["path"]) for line in lines for name in line["controllers"].split(",")}


def _unescaped(path: str) -> str:
    return re.sub(r"\\(?P<octal>[0-7]{3})", lambda escape: chr(int(escape["octal"], 8)), path)


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
