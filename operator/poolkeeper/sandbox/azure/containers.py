"""Works out the container that the node agent would create for a task."""

import argparse
import functools
import os
import shlex
import string
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from poolkeeper.sandbox.azure import disk
from poolkeeper.sandbox.azure.behaviour import AzureBehaviour
from poolkeeper.sandbox.azure.model import NodeRecord, PoolRecord, TaskRecord
from poolkeeper.sandbox.azure.wire import TaskError
from poolkeeper.sandbox.containers import Container

_BATCH_USER = "1001:1000"
_VARIABLES_OF_PARTS = {"shared": "AZ_BATCH_NODE_SHARED_DIR", "vfsmounts": "AZ_BATCH_NODE_MOUNTS_DIR"}

_RUN_OPTIONS = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
_RUN_OPTIONS.add_argument("--entrypoint")
_RUN_OPTIONS.add_argument("--env", "-e", action="append", default=[])
_RUN_OPTIONS.add_argument("--volume", "-v", action="append", default=[])


@functools.lru_cache(maxsize=64)
def _words(command_line: str) -> tuple[str, ...]:
    """Split a command line. This is cached, since splitting a long script is slow and a job's tasks share one."""
    return tuple(shlex.split(command_line))


def create(behaviour: AzureBehaviour, task: TaskRecord, pool: PoolRecord, variables: Mapping[str, str]) -> Container:
    settings = task.body["containerSettings"]
    if not behaviour.options_see_unattached_folders:
        variables = {**variables, **dict.fromkeys(unattached_variables(task), "")}
    run_options = shlex.split(string.Template(settings.get("containerRunOptions", "")).safe_substitute(variables))
    if not behaviour.reads_joined_options and any(word.startswith("--") and "=" in word for word in run_options):
        raise TaskError("ContainerInvalidSettings", "Write each run option and its value as two words.")
    options = [word for volume in _volumes(task, pool) for word in ("--volume", volume)]
    elevation = task.body.get("userIdentity", {}).get("autoUser", {}).get("elevationLevel", "")
    if elevation.lower() != "admin":
        options += ["--user", _BATCH_USER]
    elif behaviour.admin_containers_run_as == "root":
        options += ["--user", "0:0"]
    if _works_in_task_folder(task):
        options += ["--workdir", str(disk.parts(task, pool)["task"] / "wd")]
    return Container(settings["imageName"], [*options, *run_options], list(_words(task.body["commandLine"])))


def unattached_variables(task: TaskRecord) -> set[str]:
    """Return the variables that name a folder of the node which is not mounted in the task's container."""
    entries = task.body["containerSettings"].get("containerHostBatchBindMounts")
    if entries is None:
        return set()
    attached = {entry["source"].lower() for entry in entries}
    return {name for part, name in _VARIABLES_OF_PARTS.items() if part not in attached}


def own_variables(container: Container) -> dict[str, str]:
    """Return the variables that the container's run options set with --env."""
    settings = (setting.partition("=") for setting in _known_options(container).env)
    return {name: value for name, _, value in settings}


def _known_options(container: Container) -> argparse.Namespace:
    try:
        known, _ = _RUN_OPTIONS.parse_known_args(container.options)
    except argparse.ArgumentError as error:
        raise TaskError("ContainerInvalidSettings", str(error)) from None
    return known


def command(container: Container) -> list[str]:
    """Return the command that the container would run if its image had no entrypoint."""
    entrypoint = _known_options(container).entrypoint
    if entrypoint:
        return [entrypoint, *container.arguments]
    return list(container.arguments)


def with_host_paths(container: Container, node: NodeRecord, variables: Mapping[str, str]) -> dict[str, str]:
    """Change each variable that points into a volume to the path on the host, for running with no engine."""
    sources = {}
    for volume in _known_options(container).volume:
        source, _, rest = volume.partition(":")
        target, _, _ = rest.partition(":")
        if source.startswith("/") and target.startswith("/"):
            sources[PurePosixPath(target)] = PurePosixPath(os.path.normpath("/" + source.lstrip("/")))

    def on_host(value: str) -> str:
        if not value.startswith("/"):
            return value
        path = PurePosixPath(value)
        targets = [target for target in sources if path.is_relative_to(target)]
        if not targets:
            return value
        innermost = max(targets)
        folder = disk.on_host(node, sources[innermost]).resolve()
        # Docker makes a volume's source if it is missing.
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder / path.relative_to(innermost))

    return {name: on_host(value) for name, value in variables.items()}


def leaves_data(task: TaskRecord) -> bool:
    """Whether the task leaves a container or working files on the node's disk, besides its output."""
    return task.container is None or "--rm" not in task.container.options or _works_in_task_folder(task)


def _works_in_task_folder(task: TaskRecord) -> bool:
    return str(task.body["containerSettings"].get("workingDirectory")).lower() != "containerimagedefault"


def _volumes(task: TaskRecord, pool: PoolRecord) -> Iterator[str]:
    """Yield the container's volumes: the node's whole Batch folder, writable, unless the task lists parts of it."""
    entries = task.body["containerSettings"].get("containerHostBatchBindMounts")
    parts = disk.parts(task, pool)
    if entries is None:
        attached = {disk.root(pool): False}
    else:
        attached = {parts[entry["source"].lower()]: entry.get("isReadOnly", False) for entry in entries}
    for path, read_only in attached.items():
        yield f"{path}:{path}:{'ro' if read_only else 'rw'}"
        # A mount is a file system of its own, which stays writable under a read-only folder.
        yield from (f"{point}:{point}:rw" for point, _ in disk.mount_points(pool) if point.is_relative_to(path))
