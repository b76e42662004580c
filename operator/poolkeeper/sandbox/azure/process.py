"""Turns a task into a process on the host or a container, and its output files into blobs."""

import asyncio
import glob
import itertools
import shlex
import shutil
import string
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, urlsplit

from poolkeeper.backends.local.engine import ContainerError
from poolkeeper.sandbox.azure import containers, disk
from poolkeeper.sandbox.azure.account import Account
from poolkeeper.sandbox.azure.model import NodeRecord, TaskRecord
from poolkeeper.sandbox.azure.wire import Json, TaskError
from poolkeeper.sandbox.commands import run_command
from poolkeeper.sandbox.containers import require_bind_sources

_STREAMS = ("stdout.txt", "stderr.txt")
_NODE_PATH = "/usr/local/bin:/usr/bin:/bin"


async def run(account: Account, task: TaskRecord, node: NodeRecord) -> int:
    """Run one try of the task, and return its exit code. Raise TaskError if the task can't be started."""
    pool_has_containers = "containerConfiguration" in node.pool.body["virtualMachineConfiguration"]
    if pool_has_containers and "containerSettings" not in task.body:
        raise TaskError("TaskContainerSettingsMissing", "A task in a container pool needs container settings.")
    if "containerSettings" in task.body and not pool_has_containers:
        raise TaskError("ContainerPoolNotSupported", "The pool has no container configuration.")
    try:
        if pool_has_containers:
            variables = _environment(account, task, node, in_container=True)
            task.container = containers.create(account.behaviour, task, node.pool, variables)
        if not account.behaviour.run_commands:
            await asyncio.sleep(account.behaviour.task_seconds)
            return 0
        folder = _prepare(account, task, node)
        task.folder = folder
        if task.container:
            require_bind_sources(task.container.options, lambda path: disk.on_host(node, PurePosixPath(path)))
        if task.container and account.engine:
            return await account.engine.run(task.container, _without_unattached(task, variables), folder, node.folder)
        variables = _environment(account, task, node, in_container=False)
        if task.container:
            variables = _without_unattached(task, variables) | containers.own_variables(task.container)
        if account.behaviour.real_mounts:
            variables = await account.mounts.redirect(node.id, disk.buckets(account, node), variables)
        return await _run_on_host(task, variables, folder)
    except ContainerError as error:
        raise TaskError("ContainerInvalidSettings", str(error)) from error
    except FileNotFoundError as error:
        raise TaskError("CommandProgramNotFound", str(error)) from error
    except (OSError, ValueError) as error:
        raise TaskError("CommandLaunchFailed", str(error)) from error


def _without_unattached(task: TaskRecord, variables: dict[str, str]) -> dict[str, str]:
    missing = containers.unattached_variables(task)
    return {name: value for name, value in variables.items() if name not in missing}


def _prepare(account: Account, task: TaskRecord, node: NodeRecord) -> Path:
    parts = disk.parts(task, node.pool)
    folder = disk.on_host(node, parts["task"])
    shutil.rmtree(folder, ignore_errors=True)
    for writable in (folder / "wd", disk.on_host(node, parts["shared"])):
        writable.mkdir(parents=True, exist_ok=True)
        if account.engine:
            # The container runs as Batch's user, whose uid differs from the emulator's.
            writable.chmod(0o777)
    disk.mount_all(account, node)
    return folder


async def _run_on_host(task: TaskRecord, variables: dict[str, str], folder: Path) -> int:
    argv = containers.command(task.container) if task.container else shlex.split(task.body["commandLine"])
    if not argv:
        raise ValueError("The command line is empty.")
    # run_command writes the streams into the working directory; Batch keeps them one level up.
    for stream in _STREAMS:
        (folder / "wd" / stream).symlink_to(folder / stream)
    try:
        return await run_command(argv, variables, folder / "wd", task.send_sigterm)
    finally:
        for stream in _STREAMS:
            (folder / "wd" / stream).unlink(missing_ok=True)


def upload_outputs(account: Account, task: TaskRecord, node: NodeRecord, succeeded: bool) -> None:
    conditions = ("taskcompletion", "tasksuccess" if succeeded else "taskfailure")
    for output in task.body.get("outputFiles", []):
        if output["uploadOptions"]["uploadCondition"].lower() not in conditions:
            continue
        destination = output["destination"]["container"]
        url = urlsplit(destination["containerUrl"])
        if not _may_upload(destination, node):
            raise TaskError("FileUploadAccessDenied", "An upload needs a signed URL or an identity of the pool.")
        if task.folder:
            variables = _environment(account, task, node, in_container=False)
            pattern = string.Template(output["filePattern"]).safe_substitute(variables)
            for source, name in _blob_names(task.folder / "wd", pattern, destination.get("path", "")):
                _copy(source, account.folder / "blobs", f"{url.path.strip('/')}/{name}")


def _may_upload(destination: Json, node: NodeRecord) -> bool:
    identity = destination.get("identityReference", {}).get("resourceId", "").lower()
    if identity:
        return identity in map(str.lower, node.pool.identities)
    return "sig" in parse_qs(urlsplit(destination["containerUrl"]).query)


def _blob_names(working_directory: Path, pattern: str, path: str) -> list[tuple[Path, str]]:
    found = [working_directory / name for name in glob.glob(pattern, root_dir=working_directory, recursive=True)]
    files = [file for file in found if file.is_file()]
    if not glob.has_magic(pattern):
        return [(file, path or file.name) for file in files]
    before_wildcard = itertools.takewhile(lambda part: not glob.has_magic(part), Path(pattern).parts)
    base = working_directory.joinpath(*before_wildcard)
    return [(file, f"{path}/{file.relative_to(base)}") for file in files]


def _copy(source: Path, blobs: Path, name: str) -> None:
    target = (blobs / name).resolve()
    if not target.is_relative_to(blobs):
        raise TaskError("FileUploadMiscError", f"{name} is not a valid blob name.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    except OSError as error:
        raise TaskError("FileUploadMiscError", str(error)) from error


def _environment(account: Account, task: TaskRecord, node: NodeRecord, in_container: bool) -> dict[str, str]:
    def task_path(path: PurePosixPath) -> str:
        return str(path if in_container else disk.on_host(node, path))

    parts = disk.parts(task, node.pool)
    batch = {
        "AZ_BATCH_ACCOUNT_NAME": account.name,
        "AZ_BATCH_ACCOUNT_URL": account.endpoint,
        "AZ_BATCH_POOL_ID": node.pool.id,
        "AZ_BATCH_NODE_ID": node.id,
        "AZ_BATCH_NODE_IS_DEDICATED": str(node.dedicated).lower(),
        "AZ_BATCH_NODE_ROOT_DIR": task_path(disk.root(node.pool)),
        "AZ_BATCH_NODE_SHARED_DIR": task_path(parts["shared"]),
        "AZ_BATCH_NODE_MOUNTS_DIR": task_path(parts["vfsmounts"]),
        "AZ_BATCH_JOB_ID": task.job.id,
        "AZ_BATCH_TASK_ID": task.id,
        "AZ_BATCH_TASK_DIR": task_path(parts["task"]),
        "AZ_BATCH_TASK_WORKING_DIR": task_path(parts["task"] / "wd"),
    }
    settings = [*task.job.body.get("commonEnvironmentSettings", []), *task.body.get("environmentSettings", [])]
    given = {setting["name"]: setting.get("value", "") for setting in settings}
    if task.container and not in_container and not account.engine:
        given = containers.with_host_paths(task.container, node, given)
    if account.behaviour.expands_variables:
        known = {"PATH": _NODE_PATH, "HOME": batch["AZ_BATCH_TASK_WORKING_DIR"]} | given | batch
        given = {name: string.Template(value).safe_substitute(known) for name, value in given.items()}
    return given | batch
