"""The shell script around a job's command. It writes `files`, provides the checkpoint and publishes `outputs`.

It is the same text on every backend. All that differs reaches it in variables, so no text of a
user's is ever read as shell.
"""

import base64
import hashlib
import math
import re
from importlib import resources
from pathlib import PurePosixPath

from poolkeeper.api.storage import OWN_FOLDER
from poolkeeper.jobs.task import TaskSpec

# The launcher has ended the command at its time limit.
TIMEOUT_EXIT_CODE = 210
STORAGE_MISSING_EXIT_CODE = 211
# The try succeeded, and had no file to publish. An exit code is all that every backend reports of each try.
NOTHING_PUBLISHED_EXIT_CODE = 212
STAGING_EXIT_CODE = 213
# Another task of the job has published other bytes under one of the try's paths.
CONFLICT_EXIT_CODE = 214
PEAK_WORDS = "poolkeeper: peak memory"
_STAGING_WORDS = "poolkeeper: staging failed:"
PEAK_LINE = re.compile(rf"{PEAK_WORDS} (?:(?P<kib>[0-9]{{1,12}}) KiB|unknown)\n?")
STAGING_LINE = re.compile(rf"^{_STAGING_WORDS} (?P<cause>.*)\n?", re.MULTILINE)

# Backends may set the next two variables. The first names a folder for the try's scratch files, in place of /tmp.
SCRATCH = "POOLKEEPER_SCRATCH"
# This variable is not empty if the try is a process group that the backend signals and measures by itself.
SUPERVISED = "POOLKEEPER_SUPERVISED"

# The value of `Pool.storage_proof` for a storage that has no marker file: any FUSE mount counts as the storage.
ANY_FUSE_MOUNT = "FUSE"
MARKER_PREFIX = f"{OWN_FOLDER}/marker-"
_MARKER_IN_CONTAINER = "/.poolkeeper-marker"
MARKER_TEXT = b"By this file, poolkeeper's tasks know that this storage is mounted.\n"
# The grace period after the time limit, for the command to end and the launcher to keep what the command wrote.
_SECONDS_TO_END = 30

# Docker reads no variable longer than 64 KiB from a file.
_BYTES_PER_VARIABLE = 24_000
# A folder's name holds 255 bytes.
_LONGEST_NAME = 200

# The files of `launcher_script/`, in order. Only a job with `outputs` needs the functions, and the last step.
_FUNCTIONS = ("claims", "undo", "keep_failed", "writers", "outdated")
_STEPS = ("signals", "lay_files", "prepare_storage", "time_limit", "run", "finish")


def _read_script(*parts: str) -> str:
    """Joins the script's files without comments and indentation, since the script is sent with every task."""
    folder = resources.files("poolkeeper.jobs") / "launcher_script"
    lines = (line.strip() for part in parts for line in (folder / f"{part}.sh").read_text().splitlines())
    return "".join(f"{line}\n" for line in lines if line and not line.startswith("#"))


SCRIPT = _read_script("prove_storage", "set_up", *_FUNCTIONS, *_STEPS, "publish")
_SCRIPT_WITHOUT_OUTPUTS = _read_script("prove_storage", "set_up", *_STEPS)
_PROOF_ALONE = _read_script("prove_storage")


def shell_text(task: TaskSpec, proves_storage: bool = False) -> str:
    """Shell text that runs "$@", to follow any lines of a backend's own.

    `proves_storage` is for a task on a VM's host, which has a shell even if the task needs no launcher.
    """
    if not task.needs_launcher:
        proof = _PROOF_ALONE if proves_storage else ""
        return proof + 'exec "$@"'
    if task.outputs is None:
        return _SCRIPT_WITHOUT_OUTPUTS
    return SCRIPT


def file_variables(task: TaskSpec) -> dict[str, str]:
    """The variables that carry the job's `files`, in pieces. They can come to 700 kB."""
    assert task.inputs
    pieces = [
        (path, content[start : start + _BYTES_PER_VARIABLE])
        for path, content in task.inputs.files.items()
        for start in range(0, max(1, len(content)), _BYTES_PER_VARIABLE)
    ]
    variables = {}
    for number, (path, piece) in enumerate(pieces):
        variables[f"POOLKEEPER_PATH_{number}"] = path
        variables[f"POOLKEEPER_DATA_{number}"] = base64.b64encode(piece).decode()
    return variables


def job_variables(task: TaskSpec, job_uid: str, with_files: bool = True) -> dict[str, str]:
    """The launcher's variables that are the same for every task of one run of a job."""
    variables = file_variables(task) if with_files else {}
    if task.outputs is not None:
        variables |= _output_variables(task, task.outputs, job_uid)
    if task.checkpoints and "TASK_CHECKPOINT" not in task.variable_names:
        variables["POOLKEEPER_CHECKPOINTS"] = job_uid
        if task.run.fresh_checkpoints:
            variables["POOLKEEPER_FRESH"] = task.run.fresh_checkpoints
    return variables


def _output_variables(task: TaskSpec, outputs: str, job_uid: str) -> dict[str, str]:
    folder = str(PurePosixPath(outputs))
    run = task.run
    variables = {
        "POOLKEEPER_OUTPUTS": folder,
        "POOLKEEPER_STAGE": f"{job_uid}-{_digest(folder, 8)}",
        "POOLKEEPER_NAME": _digest(f"{run.namespace}/{run.job_name}/{folder}", 16),
        "POOLKEEPER_FAILED": failed_folder(run.job_name, job_uid),
        "POOLKEEPER_RUN": str(run.began),
        "POOLKEEPER_REDONE": run.tasks,
        "POOLKEEPER_LAST_REMOVED": str(run.clears_up_to or ""),
        "POOLKEEPER_TIMED": "1" if task.timeout else "",
        "POOLKEEPER_OWN_OUTPUT": "1" if "TASK_OUTPUT" in task.variable_names else "",
    }
    return {name: value for name, value in variables.items() if value}


def _digest(text: str, digits: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:digits]


def failed_folder(job_name: str, job_uid: str) -> str:
    """Where on the storage each task's last failed try leaves its files, in a folder named by the task's index."""
    return f"{OWN_FOLDER}/failed/{job_name[:_LONGEST_NAME]}-{job_uid[:8]}"


def marker_path(url: str) -> str:
    """The marker file's path. It differs by storage, so that another storage mounted in its place fails the check."""
    return MARKER_PREFIX + _digest(url.rstrip("/"), 8)


def storage_variables(task: TaskSpec, mount_path: str, proof: str = "", on_host: bool = False) -> dict[str, str]:
    """The variables for every try in a pool with storage, with or without a launcher. See `Pool.storage_proof`."""
    variables = {}
    if "TASK_STORAGE" not in task.variable_names:
        variables["TASK_STORAGE"] = mount_path
    if task.needs_launcher or on_host:
        variables["POOLKEEPER_STORAGE"] = mount_path
        if proof:
            variables["POOLKEEPER_PROOF"] = proof
    if task.outputs is not None and task.inputs:
        variables["POOLKEEPER_READ_AT"] = str(task.inputs.read_at)
    return variables


def marker_to_bind(task: TaskSpec, proof: str) -> str:
    """The marker to bind into a container that has no launcher, and perhaps no shell. Empty if there is none."""
    if task.needs_launcher or proof == ANY_FUSE_MOUNT:
        return ""
    return proof


def marker_mount_option(path_on_node: str) -> str:
    """Docker starts no container if the source of a `--mount` is missing, whereas `--volume` would make it."""
    return f"--mount type=bind,source={path_on_node},target={_MARKER_IN_CONTAINER}"


def time_variables(task: TaskSpec) -> dict[str, str]:
    """The variables with which the launcher, on a cloud, enforces the time limit of a task with something to save."""
    if task.timeout and task.needs_storage:
        return {"POOLKEEPER_LIMIT": str(math.ceil(task.timeout))}
    return {}


def cloud_time_limit(task: TaskSpec) -> float | None:
    """When the cloud is to end a try that has `time_variables`."""
    if task.timeout and task.needs_storage:
        return task.timeout + _SECONDS_TO_END
    return task.timeout
