"""What an Azure pool can't do for a job, or would ignore."""

import json
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.backends.azure import launcher, storage
from poolkeeper.backends.azure.stored_script import LONGEST_COMMAND_LINE, script_for
from poolkeeper.backends.azure.wire import Json
from poolkeeper.jobs.task import TaskSpec, paths_overlap

# A request must be under 1 MB, and the request for a Batch job holds a little more than its variables.
_MOST_VARIABLE_BYTES = 990_000


class PoolFeatures(NamedTuple):
    """The features of a pool that a job may depend on: containers, named mounts and storage."""

    containers: bool
    mounts: frozenset[str]
    has_storage: bool
    may_run_as_root: bool = True

    @classmethod
    def of(cls, spec: PoolSpec, actual: Json | None) -> "PoolFeatures":
        """Read the features from the Batch pool, or from the spec alone if `actual` is None."""
        assert spec.azure
        mounts = frozenset(mount.name for mount in spec.azure.mounts)
        has_storage = spec.storage is not None
        may_run_as_root = spec.azure.containers.run_as == "Image"
        if actual is None:
            return cls(spec.azure.containers.enabled, mounts, has_storage, may_run_as_root)
        containers = bool(actual.get("virtualMachineConfiguration", {}).get("containerConfiguration"))
        return cls(
            containers, mounts.union(storage.mount_names(actual)) - {storage.MOUNT_NAME}, has_storage, may_run_as_root
        )


def refusal(task: TaskSpec, features: PoolFeatures) -> Cause | None:
    message = next(_unsupported(task, features), None)
    return Cause(Reason.UNSUPPORTED_BY_BACKEND, message) if message else None


def _unsupported(task: TaskSpec, features: PoolFeatures) -> Iterator[str]:
    if task.secret_paths:
        yield "env from secretManager needs a Google pool; use secretKeyRef"
    if not features.containers and (task.image or task.volumes):
        yield "the pool doesn't run containers, so a job can have no image or volumes"
    yield from _unsupported_volumes(task, features)
    if task.inputs and (length := _command_length(task, features)) > LONGEST_COMMAND_LINE:
        limit = f"and Azure takes {LONGEST_COMMAND_LINE:,} at most"
        yield f"the command comes to {length:,} characters as sent, {limit}; move its script to files"
    if task.has_files and task.inputs:
        size = len(json.dumps(launcher.job_settings(task, "", features.has_storage)))
        if size > _MOST_VARIABLE_BYTES:
            limit = f"and Azure takes {_MOST_VARIABLE_BYTES // 1000} kB at most"
            yield f"files and env come to {size // 1000} kB as sent, {limit}; move some to the storage"


def _unsupported_volumes(task: TaskSpec, features: PoolFeatures) -> Iterator[str]:
    if task.scratch_paths and not features.may_run_as_root:
        yield "on Azure only root can write to a scratch volume; use a pool whose azure.containers.runAs is Image"
    for volume in task.shared_volumes:
        if volume.host_path:
            yield "hostPath is for local pools; copy the folder to the pool's storage with poolkeeper cp"
        if volume.pool_mount is None:
            yield (
                "Azure mounts volumes for a whole pool, not for a job; "
                "add the volume to the pool's mounts, and name it in poolMount"
            )
        if volume.pool_mount not in features.mounts:
            yield f"the pool has no mount {volume.pool_mount}; add it to the pool's azure.mounts, or correct poolMount"
    for volume in task.volumes:
        if launcher.may_be_expanded(volume.mount_path):
            yield f"Azure would take the $ in mountPath {volume.mount_path} for a variable; choose another path"
        if features.has_storage and paths_overlap("/" + volume.mount_path.lstrip("/"), storage.IN_CONTAINER):
            yield (
                f"mountPath {volume.mount_path} clashes with the pool's storage at {storage.IN_CONTAINER}; "
                "choose another path"
            )


def _command_length(task: TaskSpec, features: PoolFeatures) -> int:
    """Measure the command line, without the few shell lines that depend on the node or the item."""
    stored = script_for(task) if features.has_storage else None
    program, *rest = launcher.arguments(task, task.base_request, {}, features.containers, stored=stored)
    return len(shlex.join(rest if features.containers else [program, *rest]))


def warnings(task: TaskSpec, features: PoolFeatures, limit_memory: bool) -> list[Cause]:
    messages = []
    if task.disk:
        disk = "its tasks share the disk that the vmSize and image come with"
        messages.append(f"an Azure pool ignores resources.disk; {disk}")
    if limit_memory and not features.containers:
        messages.append("the pool doesn't run containers, so limitMemory has no effect")
    return [Cause(Reason.FIELD_IGNORED, message) for message in messages]
