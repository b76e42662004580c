"""Tells each task of a wave its own index and item.

Google numbers a job's tasks from 0 and takes variables for at most 200 of them. A larger wave carries a shell
script instead, which looks up the task's index and item and then becomes the command.
"""

import re
import shlex
from itertools import islice

from pyroaring import BitMap

from poolkeeper.jobs.indexes import runs
from poolkeeper.jobs.launcher import job_variables
from poolkeeper.jobs.task import TaskSpec
from poolkeeper.jobs.task import redact as hide

MAX_TASK_ENVIRONMENTS = 200
# A job definition holds 1 MB, and Linux passes no argument over 128 KiB.
_DEFINITION_BYTES = 1_000_000
# For the launcher, labels, volumes and the pool's extra fields.
_RESERVED_BYTES = 50_000
_ENVIRONMENT_BYTES = 700_000
_SCRIPT_BYTES = 100_000
_BYTES_A_RANGE = 16
_BYTES_A_VARIABLE = 12
_ENCODED_FILE = re.compile(r"[A-Za-z0-9+/]{100,}=*")


def _case(task: TaskSpec, index: int) -> str:
    values = (
        f"{name}={shlex.quote(value)}" for name, value in task.own_variables(index).items() if name != "TASK_INDEX"
    )
    return f"{index}) export {' '.join(values)};;\n"


def room_for_tasks(task: TaskSpec) -> int:
    """The bytes of a job definition that are left after the variables and the command that all its tasks share."""
    variables = {**task.inputs.env, **job_variables(task, "")} if task.inputs else {}
    shared = sum(len(name) + len(value.encode()) + _BYTES_A_VARIABLE for name, value in variables.items())
    return _DEFINITION_BYTES - _RESERVED_BYTES - shared - len(shlex.join(task.command).encode())


def redact(task: TaskSpec, text: str) -> str:
    """Hide secrets and files in a message from Google, which may quote the encoded files, whole or in part."""
    if task.inputs and task.inputs.files:
        sent = (value for name, value in job_variables(task, "").items() if name.startswith("POOLKEEPER_DATA_"))
        text = _ENCODED_FILE.sub("[hidden]", hide(text, tuple(sent)))
    return task.redact(text)


def fitting(task: TaskSpec, indexes: BitMap) -> int:
    """How many of these tasks, from the first, one job definition can hold."""
    room = room_for_tasks(task)
    for_environments = min(room, _ENVIRONMENT_BYTES)
    for_script = min(room, _SCRIPT_BYTES)
    if not (task.inputs and task.inputs.items):
        max_ranges = max(1, for_script // _BYTES_A_RANGE)
        return sum(last - start + 1 for start, last in islice(runs(indexes), max_ranges))
    size = 0
    for count, index in enumerate(indexes):
        size += len(_case(task, index).encode()) + _BYTES_A_RANGE
        limit = for_environments if count < MAX_TASK_ENVIRONMENTS else for_script
        if size > limit:
            return max(1, count)
    return len(indexes)


def script(task: TaskSpec, indexes: BitMap) -> str:
    """Shell lines that export the variables of the task at BATCH_TASK_INDEX."""
    spans = " ".join(f"{start}:{last - start + 1}" for start, last in runs(indexes))
    lines = (
        "_pk_offset=$BATCH_TASK_INDEX\n"
        f"for _pk_span in {spans}; do\n"
        '  [ "$_pk_offset" -lt "${_pk_span#*:}" ] && break\n'
        "  _pk_offset=$((_pk_offset - ${_pk_span#*:}))\n"
        "done\n"
        "export TASK_INDEX=$((${_pk_span%:*} + _pk_offset))\n"
    )
    if task.inputs and task.inputs.items:
        lines += f"case $TASK_INDEX in\n{''.join(_case(task, index) for index in indexes)}esac\n"
    return lines


def indexes_in(text: str) -> BitMap:
    """The tasks of a wave, read back from its script."""
    indexes = BitMap()
    if spans := re.search(r"^for _pk_span in ([0-9: ]+); do$", text, re.MULTILINE):
        for span in spans[1].split():
            start, count = map(int, span.split(":"))
            indexes.add_range(start, start + count)
    return indexes
