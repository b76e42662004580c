"""The settings of a task's container."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from poolkeeper.api.azure import Containers
from poolkeeper.api.units import Resources
from poolkeeper.backends import gpus, memory, scratch
from poolkeeper.backends.azure.storage import IN_CONTAINER, MOUNT_NAME, NodeStorage, mount_names
from poolkeeper.backends.azure.wire import Json
from poolkeeper.jobs import launcher
from poolkeeper.jobs.task import TaskSpec

# Where the mounts are depends on the VM's size. The node fills it in, so the variable stays outside any quotes.
# Azure drops $AZ_BATCH_NODE_MOUNTS_DIR unless all mounts are attached, while the shared folder always is.
_MOUNTS = "$AZ_BATCH_NODE_SHARED_DIR/../fsmounts"


class Mounts(NamedTuple):
    """Says which of a node's mounts a task's container gets, and how."""

    # Whether the whole folder of mounts is attached.
    all_attached: bool = False
    # The values of `--volume` options, quoted for the shell.
    volumes: Sequence[str] = ()
    # A file of the storage without which the container must not start, quoted. Empty for none.
    marker: str = ""

    @classmethod
    def of(cls, actual_pool: Json, task: TaskSpec, storage: NodeStorage | None, proof: str = "") -> "Mounts":
        volumes = []
        for volume in task.shared_volumes:
            mode = ":ro" if volume.read_only else ""
            volumes.append(_on_node(f"{volume.pool_mount}:{volume.mount_path}{mode}"))
        marker = ""
        if storage:
            volumes.append(_on_node(f"{storage.path}:{IN_CONTAINER}"))
            if path := launcher.marker_to_bind(task, proof):
                marker = _on_node(f"{storage.path}/{path}")
        # A mount stays writable below a read-only folder, so the folder of mounts would undo a read-only volume.
        names = [] if any(volume.read_only for volume in task.volumes) else mount_names(actual_pool)
        # The storage's mount shows its whole blob container, so if there is one, other mounts are attached singly.
        others = [name for name in names if name != MOUNT_NAME and not (storage and name == storage.mount_name)]
        if others == names:
            return cls(bool(names), volumes, marker)
        return cls(False, [*volumes, *(f"{_on_node(name)}:{_on_node(name)}" for name in others)], marker)


def _on_node(below_mounts: str) -> str:
    return f"{_MOUNTS}/{shlex.quote(below_mounts)}"


def settings(containers: Containers, actual_pool: Json, task: TaskSpec, run_options: str, mounts: Mounts) -> Json:
    return {
        "imageName": task.image or containers.default_image,
        "containerRunOptions": run_options,
        "workingDirectory": "containerImageDefault" if containers.run_as == "Image" else "taskWorkingDirectory",
        "containerHostBatchBindMounts": [{"source": source} for source in _attached(actual_pool, mounts)],
    }


def _attached(actual_pool: Json, mounts: Mounts) -> list[str]:
    """List the parts of the node's Batch folder that the task sees. Without a list, a task could write to all parts."""
    parts = {
        "Task": True,
        "Shared": True,
        "Startup": actual_pool.get("startTask"),
        "Applications": actual_pool.get("applicationPackageReferences"),
        "VfsMounts": mounts.all_attached,
    }
    return [source for source, wanted in parts.items() if wanted]


def run_options(
    containers: Containers, task: TaskSpec, node: Resources, program: str, memory_limit: int, mounts: Mounts
) -> str:
    """`memory_limit` is 0 for none."""
    options = [
        "--rm",
        *memory.limit_options(memory_limit),
        *scratch.docker_options(task),
        *_spaced(containers.run_options),
    ]
    for volume in gpus.volumes(task, node):
        options += ["--volume", volume]
    unquoted = [f"--volume {volume}" for volume in mounts.volumes]
    if mounts.marker:
        unquoted.append(launcher.marker_mount_option(mounts.marker))
    if mounts.volumes and not mounts.all_attached:
        unquoted.append(f"--env AZ_BATCH_NODE_MOUNTS_DIR={_MOUNTS}")
    return " ".join([shlex.join(options), *unquoted, shlex.join(["--entrypoint", program])])


def _spaced(options: Sequence[str]) -> Iterator[str]:
    """Split --name=value in two: the node parses options before Docker does, and may not know that form.

    --name=false is kept, since a switch can't be turned off in any other way.
    """
    for option in options:
        joined = re.fullmatch(r"(?P<name>--[a-z-]+)=(?P<value>.*)", option, re.DOTALL)
        if joined and joined["value"] == "true":
            yield joined["name"]
        elif joined and joined["value"] != "false":
            yield from joined.groups()
        else:
            yield option
