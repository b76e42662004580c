"""Where a pool's storage shows on a VM and in a container."""

from pathlib import PurePosixPath

from poolkeeper.api.storage import OWN_FOLDER
from poolkeeper.jobs.task import TaskSpec, paths_overlap

STORAGE_IN_CONTAINER = "/mnt/storage"
# A VM for containers has a read-only root file system, apart from /mnt/disks.
STORAGE_ON_VM = "/mnt/disks/poolkeeper-storage"
LOGS_ON_VM = "/mnt/disks/poolkeeper-logs"


def storage_path(task: TaskSpec) -> str:
    return STORAGE_IN_CONTAINER if task.image else STORAGE_ON_VM


def logs_folder(job_uid: str) -> str:
    """The job's folder of logs on the storage. Each wave has a folder in it."""
    return f"{OWN_FOLDER}/logs/{job_uid}"


def clash(task: TaskSpec) -> str | None:
    """A message if one of the job's own volumes overlaps a mount of the pool's storage, or else None."""
    taken = [STORAGE_IN_CONTAINER] if task.image else [STORAGE_ON_VM, LOGS_ON_VM]
    for volume in task.volumes:
        own = PurePosixPath(volume.mount_path)
        for ours in taken:
            if paths_overlap(volume.mount_path, ours):
                return f"the volume at {own} clashes with the pool's storage at {ours}; give it another mountPath"
    return None
