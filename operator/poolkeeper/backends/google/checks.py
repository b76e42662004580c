"""What Google would refuse or ignore of a pool or a job, found before anything is sent."""

import re
from collections.abc import Callable, Iterator

from pyroaring import BitMap

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.api.job import JobSpec
from poolkeeper.backends.google import disks, extra_fields, launcher, machines, mounts
from poolkeeper.backends.google.budget import packing_of
from poolkeeper.backends.google.order import PULL_SECONDS, WaveRequest, google_of
from poolkeeper.backends.google.provider_state import Wave
from poolkeeper.jobs.launcher import cloud_time_limit
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobRef
from poolkeeper.jobs.task import Inputs, TaskSpec

# The most that a protobuf duration holds.
_LONGEST_SECONDS = 315_576_000_000
# Options that make the mount read-only, or show only one of its folders.
_RESTRICTING_MOUNT_OPTION = re.compile(r"-o ro|(--|-o )only[-_]dir.*")


def check_pool(pool: Pool, check_order: Callable[[WaveRequest], None]) -> list[Cause]:
    """Raises `Problem` if the pool can't work, and returns warnings."""
    google = google_of(pool.spec)
    extra_fields.refuse_owned(google.extra_job_fields)
    if pool.spec.storage and any(map(_RESTRICTING_MOUNT_OPTION.fullmatch, pool.spec.storage.mount_options)):
        raise Problem(Reason.INVALID_SPEC, "storage.mountOptions must leave the whole folder there, and writable")
    cores = machines.cores(google.machine_type, pool.node)
    if pool.node.cores > cores:
        message = f"node.cpu is {pool.node.cores:g}, but {google.machine_type} has {cores} cores"
        raise Problem(Reason.INVALID_SPEC, message)
    for zone in google.zones:
        region, _, _ = zone.rpartition("-")
        if region != google.region:
            raise Problem(Reason.INVALID_SPEC, f"zone {zone} is not in region {google.region}")
    if not google.instance_template:
        disks.check(google)
    # Extra fields may suit only jobs with an image, or only those without. The pool is at fault if they suit neither.
    try:
        check_order(_sample_order(pool, "image"))
    except Problem as problem:
        try:
            check_order(_sample_order(pool, None))
        except Problem:
            raise problem from None
    if google.gpu_type and not pool.node.gpu:
        message = "gpuType attaches nothing, since a node has no GPUs; set node.gpu, or omit node"
        return [Cause(Reason.FIELD_IGNORED, message)]
    return []


def _sample_order(pool: Pool, image: str | None) -> WaveRequest:
    task = TaskSpec.of(JobSpec(pool="pool", count=1, command=["true"], image=image), 1, Inputs())
    wave = Wave(0, BitMap([0]), BitMap([0]), attempt=1, parallelism=1, nodes=1, dedicated=False, created=0)
    return WaveRequest(pool, packing_of(pool), JobRef(pool.namespace, "job", pool.uid, 0), task, wave)


def check_task(pool: Pool, task: TaskSpec) -> list[Cause]:
    unsupported = _unsupported(task)
    if task.scratch_paths and extra_fields.streams_images(google_of(pool.spec).extra_job_fields):
        unsupported = "a scratch volume needs container options, which image streaming ignores; use a pool without it"
    if not unsupported and pool.spec.storage:
        unsupported = mounts.clash(task)
    if unsupported:
        return [Cause(Reason.UNSUPPORTED_BY_BACKEND, unsupported)]
    return [Cause(Reason.FIELD_IGNORED, message) for message in _ignored(pool, task)]


def _unsupported(task: TaskSpec) -> str | None:
    if any(volume.pool_mount for volume in task.volumes):
        return "poolMount is for Azure pools; use a gcs or nfs volume"
    if any(volume.host_path for volume in task.volumes):
        return "hostPath is for local pools; copy the folder to the pool's storage with poolkeeper cp"
    if task.scratch_paths and task.image is None:
        return "only a container can have a scratch volume; name an image"
    if (cloud_time_limit(task) or 0) + PULL_SECONDS > _LONGEST_SECONDS:
        return "taskTimeout is longer than Google can express; omit it, since no Batch job runs for over 14 days"
    if disks.needed_gb(task.disk or 0) > disks.LARGEST_GB:
        return f"resources.disk is more than a boot disk of at most {disks.LARGEST_GB} GB has room for; lower it"
    if task.has_files and launcher.room_for_tasks(task) < 0:
        return "files, env and command together are more than the 1 MB that a Batch job holds; put data on the storage"
    return None


def _ignored(pool: Pool, task: TaskSpec) -> Iterator[str]:
    google = google_of(pool.spec)
    if pool.spec.limit_memory and task.image is None:
        yield "the pool's limitMemory applies only to containers, and this job has no image"
    elif pool.spec.limit_memory and extra_fields.streams_images(google.extra_job_fields):
        yield "the pool's limitMemory has no effect with image streaming, which takes no container options"
    scratch = (task.disk or 0) * packing_of(pool).per_node(task.base_request)
    needed = disks.needed_gb(scratch)
    size = disks.size_gb(google, scratch)
    if needed > size and not google.instance_template:
        yield (
            f"resources.disk needs a boot disk of {needed} GB on a full VM, "
            f"but the pool's bootDisk.sizeGb is {size}; raise or omit that"
        )
