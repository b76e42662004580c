"""What one task of a wave runs, with its mounts and limits."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from poolkeeper.api.job import Volume
from poolkeeper.api.storage import Storage, StorageAddress
from poolkeeper.api.units import Resources
from poolkeeper.backends import gpus, memory, mount_options, scratch
from poolkeeper.backends.google import mounts
from poolkeeper.backends.google.order import PULL_SECONDS
from poolkeeper.jobs import launcher
from poolkeeper.jobs.task import TaskSpec
from poolkeeper.planning.packing import Packing

Json = dict[str, Any]
Message = Any

# Batch takes one option an entry.
_BUCKET_OPTIONS = (
    # Show folders that exist only as prefixes, and admit users other than root.
    "--implicit-dirs",
    "-o allow_other",
    "--file-mode=777",
    "--dir-mode=777",
    # Show at once what others have changed.
    "--metadata-cache-ttl-secs=0",
    "--metadata-cache-negative-ttl-secs=0",
    # Checkpoint code syncs files that it keeps open, and renames folders.
    "--enable-streaming-writes=false",
    "--rename-dir-limit=200000",
)
_MEMORY_OPTION = re.compile(r"(^|\s)(-m|--memory(-swap)?[\s=])")


def command(spec: TaskSpec, packing: Packing, lookup: str, has_storage: bool) -> Json:
    """The runnable for the task's command. `lookup` is shell text that finds the task's variables, if Batch can't."""
    node = packing.node
    prelude = lookup
    if _competes_for_gpus(spec, packing):
        prelude += gpus.claim(spec, node, "${TMPDIR:-/tmp}")
    shell = gpus.shell(spec, node)
    if spec.image is None:
        launch = launcher.shell_text(spec, proves_storage=has_storage)
        return {"script": {"text": f"#!{shell}\n{prelude}set -- {shlex.join(spec.command)}\n{launch}\n"}}
    in_shell = []
    if prelude or spec.needs_launcher:
        in_shell = [shell, "-c", prelude + launcher.shell_text(spec), "poolkeeper"]
    program, *arguments = [*in_shell, *spec.command]
    container: Json = {"imageUri": spec.image, "entrypoint": program, "commands": arguments}
    if spec.shared_volumes:
        container["volumes"] = [
            f"{_host_path(number)}:{volume.mount_path}:{'ro' if volume.read_only else 'rw'}"
            for number, volume in enumerate(spec.shared_volumes)
        ]
    return {"container": container}


def _host_path(number: int) -> str:
    # On a VM for containers, the root file system is read-only outside /mnt/disks.
    return f"/mnt/disks/volume-{number}"


def mount(number: int, volume: Volume, in_container: bool) -> Json:
    body: Json = {"mountPath": _host_path(number) if in_container else volume.mount_path}
    if volume.nfs:
        body["nfs"] = {"server": volume.nfs.server, "remotePath": volume.nfs.path}
        body["mountOptions"] = ["ro"] if volume.read_only else []
    else:
        bucket, _, folder = (volume.gcs or "").removeprefix("gs://").strip("/").partition("/")
        body["gcs"] = {"remotePath": _remote_path(bucket, folder)}
        body["mountOptions"] = [*_BUCKET_OPTIONS, *(["-o ro"] if volume.read_only else [])]
    return body


def _remote_path(bucket: str, folder: str) -> str:
    return f"{bucket}/{folder}/" if folder else bucket


def mount_storage(task: Message, spec: TaskSpec, storage: Storage, proof: str) -> None:
    address = storage.address
    if spec.image:
        _bind(task, [f"{mounts.STORAGE_ON_VM}:{mounts.STORAGE_IN_CONTAINER}:rw"])
        if marker := launcher.marker_to_bind(spec, proof):
            bind = launcher.marker_mount_option(f"{mounts.STORAGE_ON_VM}/{marker}")
            container = task.runnables[0].container
            container.options = f"{container.options} {bind}".strip()
    _mount_folder(task, address.bucket, address.folder, mounts.STORAGE_ON_VM, storage.mount_options)
    variables = launcher.storage_variables(spec, mounts.storage_path(spec), proof, on_host=not spec.image)
    task.environment.variables.update(variables)


def mount_logs(task: Message, address: StorageAddress, folder: str) -> None:
    """Mount the wave's folder of logs, so that the folder exists whether or not Batch would make it."""
    _mount_folder(task, address.bucket, address.key(folder), mounts.LOGS_ON_VM)


def _mount_folder(task: Message, bucket: str, folder: str, path: str, own_options: Sequence[str] = ()) -> None:
    options = mount_options.merged(_BUCKET_OPTIONS, own_options)
    task.volumes.add(gcs={"remote_path": _remote_path(bucket, folder)}, mount_path=path, mount_options=options)


def _bind(task: Message, binds: list[str]) -> None:
    container = task.runnables[0].container
    # Batch mounts the task's volumes by itself only in a container that names none.
    defaults = [] if container.volumes else [_default_bind(volume) for volume in task.volumes]
    container.volumes.extend([*defaults, *binds])


def _competes_for_gpus(spec: TaskSpec, packing: Packing) -> bool:
    return gpus.must_claim(spec, packing.node) and packing.per_node(spec.base_request) > 1


def share_gpus(task: Message, spec: TaskSpec, packing: Packing) -> None:
    node = packing.node
    variables = gpus.variables(spec, node)
    if _competes_for_gpus(spec, packing):
        if spec.image:
            _bind(task, gpus.volumes(spec, node))
    elif gpus.must_claim(spec, node):
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(spec.base_request.gpu)))}
    for name, value in variables.items():
        if name not in task.environment.variables:
            task.environment.variables[name] = value


def _default_bind(volume: Message) -> str:
    # An existing disk is mounted read-only on the VM, and stays so whatever the bind says.
    return f"{volume.mount_path}:{volume.mount_path}:rw"


def limit_memory(task: Message, request: Resources) -> None:
    """Limit the container to the task's memory, unless the pool's own container options set a limit."""
    runnable = task.runnables[0]
    if request.memory and runnable.HasField("container") and not _MEMORY_OPTION.search(runnable.container.options):
        options = [*memory.limit_options(request.memory), runnable.container.options]
        runnable.container.options = " ".join(options).strip()


def mount_scratch(task: Message, spec: TaskSpec) -> None:
    """The pool's own container options come last, so that they prevail."""
    if options := scratch.docker_options(spec):
        container = task.runnables[0].container
        container.options = f"{shlex.join(options)} {container.options}".strip()


def limit_time(task: Message, seconds: float) -> None:
    """Batch's timeouts include the image's pull. So an untimed runnable pulls it, and only the command is timed."""
    runnable = task.runnables[0]
    milliseconds = max(1, round(seconds * 1000))
    if not runnable.HasField("container"):
        task.max_run_duration.FromMilliseconds(milliseconds)
        return
    task.max_run_duration.FromMilliseconds(milliseconds + PULL_SECONDS * 1000)
    runnable.timeout.FromMilliseconds(min(milliseconds, runnable.timeout.ToMilliseconds() or milliseconds))
    # If the image has no `true`, this runnable fails after the pull. Copying the container keeps the registry's login.
    pull = type(runnable)(display_name="pull", container=runnable.container, ignore_exit_status=True)
    pull.container.entrypoint = "true"
    pull.container.options = ""
    del pull.container.commands[:]
    task.runnables.insert(0, pull)
