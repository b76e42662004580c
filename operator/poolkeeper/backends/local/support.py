"""Says which of a job's fields a local pool supports."""

import posixpath

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.job import Volume
from poolkeeper.api.pool import PoolSpec
from poolkeeper.jobs.task import TaskSpec


def runs_in_container(spec: PoolSpec, task: TaskSpec) -> bool:
    assert spec.local
    return task.image is not None and spec.local.containers


def check(spec: PoolSpec, task: TaskSpec) -> list[Cause]:
    in_container = runs_in_container(spec, task)
    if unsupported := _why_unsupported(task, in_container):
        return [Cause(Reason.UNSUPPORTED_BY_BACKEND, unsupported)]
    fields = {
        "image": task.image and not in_container,
        "volumes": any(volume.host_path is None for volume in task.shared_volumes),
        "resources.disk": task.disk,
    }
    if ignored := [name for name, value in fields.items() if value]:
        how = "books no disk" if in_container else "runs the command on the host"
        return [Cause(Reason.FIELD_IGNORED, f"this local pool {how}, and ignores {' and '.join(ignored)}")]
    return []


def _why_unsupported(task: TaskSpec, in_container: bool) -> str | None:
    if task.secret_paths:
        return "env from secretManager needs a Google pool; use secretKeyRef"
    if task.scratch_paths and not in_container:
        return "only a container can have a scratch volume; name an image, in a pool that runs containers"
    if in_container and any(volume.host_path is None for volume in task.shared_volumes):
        return "a local pool's containers mount only this machine's folders; mount the volume here, and use hostPath"
    if not in_container and not all(map(_is_there_anyway, task.volumes)):
        return "only a container can have a hostPath at another path, or read-only; name an image, or use its own path"
    return None


def _is_there_anyway(volume: Volume) -> bool:
    if volume.host_path is None:
        return True
    return posixpath.normpath(volume.host_path) == posixpath.normpath(volume.mount_path) and not volume.read_only
