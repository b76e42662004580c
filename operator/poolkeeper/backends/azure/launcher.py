"""What a task runs: the job's command, after a few shell lines where it needs them.

A node may replace $NAME in the value of a variable, and no way to prevent that is documented. So such a value is sent
escaped under another name, and the shell lines restore it.
"""

import re
import shlex
from collections.abc import Mapping

from poolkeeper.api.units import Resources
from poolkeeper.backends import gpus
from poolkeeper.backends.azure.storage import NodeStorage
from poolkeeper.backends.azure.stored_script import StoredScript, has_large_files
from poolkeeper.jobs import launcher
from poolkeeper.jobs.task import TaskSpec

_ESCAPED = "POOLKEEPER_ESCAPED_"
# /tmp is on the small system disk, in a container too.
_CHOOSE_SCRATCH = f'[ ! -w "$AZ_BATCH_TASK_WORKING_DIR" ] || {launcher.SCRATCH}=$AZ_BATCH_TASK_WORKING_DIR\n'
# A Batch job that was created while the pool had storage doesn't hold the job's large files.
_REQUIRE_FILES = (
    '[ -n "$POOLKEEPER_PATH_0" ] || { echo "poolkeeper: staging failed: its files are on a storage that the pool '
    f'no longer has; rerun the job" >&2; exit {launcher.STAGING_EXIT_CODE}; }}\n'
)


def may_be_expanded(text: str) -> bool:
    return "$" in text and re.search(r"\$\S", text) is not None


def escaped_names(variables: Mapping[str, str]) -> tuple[str, ...]:
    return tuple([name for name, value in variables.items() if may_be_expanded(value)])


def escape(value: str) -> str:
    """Escape backslashes and dollar signs in the form that `printf %b` reads."""
    return value.replace("\\", "\\\\").replace("$", "\\0044")


def settings(variables: Mapping[str, str]) -> list[dict[str, str]]:
    """Return the variables as Azure's environment settings, escaping those that a node might expand."""
    return [
        {"name": _ESCAPED + name, "value": escape(value)} if may_be_expanded(value) else {"name": name, "value": value}
        for name, value in variables.items()
    ]


def _job_variables(task: TaskSpec, job_uid: str, with_files: bool = True) -> dict[str, str]:
    assert task.inputs
    return {**task.inputs.env, **launcher.job_variables(task, job_uid, with_files)}


def job_settings(task: TaskSpec, job_uid: str, has_storage: bool = False) -> list[dict[str, str]]:
    """Return the variables that are sent once, with the Batch job. Large files go through the storage instead."""
    return settings(_job_variables(task, job_uid, with_files=not (has_storage and has_large_files(task))))


def hidden_values(task: TaskSpec) -> tuple[str, ...]:
    """Return the values to mask if Azure quotes a request, in each form in which they are sent."""
    if task.inputs is None:
        return ()
    contents = [value for name, value in launcher.job_variables(task, "").items() if "_DATA_" in name]
    return (*task.inputs.hidden, *map(escape, task.inputs.hidden), *contents)


def _restore(name: str) -> str:
    # The dot keeps a value's trailing line breaks. A Batch job from an earlier release has no escaped values.
    escaped = _ESCAPED + name
    return (
        f'[ -z "${escaped}" ] || {{ _pk=$(printf %b. "${escaped}"); export {name}="${{_pk%.}}"; unset {escaped}; }}\n'
    )


def _storage_on_host(task: TaskSpec, storage: NodeStorage, proof: str) -> str:
    """Return shell lines that set the storage's variables. Outside a container, only the node knows those paths."""
    mount = f'"$AZ_BATCH_NODE_MOUNTS_DIR"/{shlex.quote(storage.mount_name)}'
    folder = f'"$AZ_BATCH_NODE_MOUNTS_DIR"/{shlex.quote(storage.path)}'
    lines = f"[ -d {folder} ] || [ ! -d {mount} ] || mkdir -p {folder}\n"
    variables = launcher.storage_variables(task, folder, proof, on_host=True)
    return lines + "".join(f"export {name}={value}\n" for name, value in variables.items())


def arguments(
    task: TaskSpec,
    node: Resources,
    own_variables: Mapping[str, str],
    in_container: bool,
    storage: NodeStorage | None = None,
    proof: str = "",
    stored: StoredScript | None = None,
) -> list[str]:
    lines = "".join(map(_restore, escaped_names({**_job_variables(task, job_uid=""), **own_variables})))
    lines += gpus.claim(task, node, "$AZ_BATCH_NODE_SHARED_DIR")
    if task.needs_launcher:
        lines += _CHOOSE_SCRATCH
    if storage and not in_container:
        lines += _storage_on_host(task, storage, proof)
    if not stored and has_large_files(task):
        lines += _REQUIRE_FILES
    program, *_ = task.command
    # A container's program is named in its run options, which the node expands too.
    if lines or task.needs_launcher or (in_container and may_be_expanded(program)):
        script = stored.loader if stored else launcher.shell_text(task, bool(storage) and not in_container)
        return [gpus.shell(task, node), "-c", lines + script, "poolkeeper", *task.command]
    return list(task.command)
