"""Turns a task into a process on the host, and its output files into blobs."""

import argparse
import asyncio
import glob
import itertools
import shlex
import shutil
import string
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from poolkeeper.sandbox.azure.account import Account
from poolkeeper.sandbox.azure.model import Node, Task
from poolkeeper.sandbox.azure.wire import Json
from poolkeeper.sandbox.commands import run_command

_STREAMS = ("stdout.txt", "stderr.txt")

_RUN_OPTIONS = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
_RUN_OPTIONS.add_argument("--entrypoint")


class TaskFailure(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.info: Json = {"category": "UserError", "code": code, "message": message}


async def run(account: Account, task: Task, node: Node) -> int:
    pool_has_containers = "containerConfiguration" in node.pool.body["virtualMachineConfiguration"]
    if pool_has_containers and "containerSettings" not in task.body:
        raise TaskFailure("TaskContainerSettingsMissing", "A task in a container pool needs container settings.")
    if "containerSettings" in task.body and not pool_has_containers:
        raise TaskFailure("ContainerPoolNotSupported", "The pool has no container configuration.")
    if not account.behaviour.run_commands:
        await asyncio.sleep(account.behaviour.task_seconds)
        return 0

    folder = task.folder = node.folder / "workitems" / task.job.id / task.id
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "wd").mkdir(parents=True)
    (node.folder / "shared").mkdir(exist_ok=True)
    # run_command writes the streams into the working directory; Batch keeps them one level up.
    for stream in _STREAMS:
        (folder / "wd" / stream).symlink_to(folder / stream)
    try:
        return await run_command(_argv(task.body), _environment(account, task, node, folder), folder / "wd")
    except FileNotFoundError as error:
        raise TaskFailure("CommandProgramNotFound", str(error)) from error
    except (OSError, ValueError, argparse.ArgumentError) as error:
        raise TaskFailure("CommandLaunchFailed", str(error)) from error
    finally:
        for stream in _STREAMS:
            (folder / "wd" / stream).unlink(missing_ok=True)


def upload_outputs(account: Account, task: Task, node: Node, succeeded: bool) -> None:
    conditions = ("taskcompletion", "tasksuccess" if succeeded else "taskfailure")
    for output in task.body.get("outputFiles", []):
        if output["uploadOptions"]["uploadCondition"].lower() not in conditions:
            continue
        destination = output["destination"]["container"]
        url = urlsplit(destination["containerUrl"])
        identity = destination.get("identityReference", {}).get("resourceId", "").lower()
        if not (identity in map(str.lower, node.pool.identities) if identity else "sig" in parse_qs(url.query)):
            raise TaskFailure("FileUploadAccessDenied", "An upload needs a signed URL or an identity of the pool.")
        if task.folder:
            variables = _environment(account, task, node, task.folder)
            pattern = string.Template(output["filePattern"]).safe_substitute(variables)
            for source, name in _blob_names(task.folder / "wd", pattern, destination.get("path", "")):
                _copy(source, account.folder / "blobs", f"{url.path.strip('/')}/{name}")


def _blob_names(working_directory: Path, pattern: str, path: str) -> list[tuple[Path, str]]:
    found = [working_directory / name for name in glob.glob(pattern, root_dir=working_directory, recursive=True)]
    files = [file for file in found if file.is_file()]
    if not glob.has_magic(pattern):
        return [(file, path or file.name) for file in files]
    base = working_directory.joinpath(*itertools.takewhile(lambda part: not glob.has_magic(part), Path(pattern).parts))
    return [(file, f"{path}/{file.relative_to(base)}") for file in files]


def _copy(source: Path, blobs: Path, name: str) -> None:
    target = (blobs / name).resolve()
    if not target.is_relative_to(blobs):
        raise TaskFailure("FileUploadMiscError", f"{name} is not a valid blob name.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    except OSError as error:
        raise TaskFailure("FileUploadMiscError", str(error)) from error


def _argv(body: Json) -> list[str]:
    run_options = shlex.split(body.get("containerSettings", {}).get("containerRunOptions", ""))
    entrypoint = _RUN_OPTIONS.parse_known_args(run_options)[0].entrypoint
    argv = ([entrypoint] if entrypoint else []) + shlex.split(body["commandLine"])
    if not argv:
        raise ValueError("The command line is empty.")
    return argv


def _environment(account: Account, task: Task, node: Node, folder: Path) -> dict[str, str]:
    settings = [*task.job.body.get("commonEnvironmentSettings", []), *task.body.get("environmentSettings", [])]
    return {setting["name"]: setting.get("value", "") for setting in settings} | {
        "AZ_BATCH_ACCOUNT_NAME": account.name,
        "AZ_BATCH_ACCOUNT_URL": account.endpoint,
        "AZ_BATCH_POOL_ID": node.pool.id,
        "AZ_BATCH_NODE_ID": node.id,
        "AZ_BATCH_NODE_IS_DEDICATED": str(node.dedicated).lower(),
        "AZ_BATCH_NODE_ROOT_DIR": str(node.folder),
        "AZ_BATCH_NODE_SHARED_DIR": str(node.folder / "shared"),
        "AZ_BATCH_NODE_MOUNTS_DIR": str(node.folder / "fsmounts"),
        "AZ_BATCH_JOB_ID": task.job.id,
        "AZ_BATCH_TASK_ID": task.id,
        "AZ_BATCH_TASK_DIR": str(folder),
        "AZ_BATCH_TASK_WORKING_DIR": str(folder / "wd"),
    }
