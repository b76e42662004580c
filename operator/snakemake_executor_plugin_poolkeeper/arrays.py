"""Packs tasks of one kind into ArrayJobs, within the limits on items, commands and files. No I/O.

With a shared working directory, scripts are files there, so they may be of any length and stay out of the spec.
Without one, each item is a task's script, and what they have in common travels as one of the job's `files`.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from snakemake_executor_plugin_poolkeeper.tasks import Task

_MAX_ITEMS = 100_000
_MAX_ITEM_LENGTH = 4096
# These are a little under the real limits, to leave room for the rest of the object.
_MAX_ITEMS_BYTES = 1_000_000
_MAX_FILES_BYTES = 400_000
_MAX_FILES = 250
# Few enough that a task reads little of others' scripts, and enough that a mounted bucket gets few writes.
_SCRIPTS_PER_FILE = 50
_PREAMBLE_FILE = ".poolkeeper-start"


@dataclass(frozen=True)
class Array:
    """The items, command and files of one ArrayJob."""

    tasks: Sequence[Task]
    items: list[str]
    # A script for /bin/sh.
    command: str
    # The files that travel with the ArrayJob, by name.
    files: dict[str, bytes] = field(default_factory=dict)
    # The files that go in the ArrayJob's folder on the shared file system, by name.
    shared_files: dict[str, bytes] = field(default_factory=dict)


def array_name(rule: str, run: str, number: int) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", rule.lower())[:40].strip("-")
    return f"{stem or 'rule'}-{run}-{number}"


def split(tasks: Sequence[Task], is_shared: bool) -> Iterator[Sequence[Task]]:
    """Splits the tasks among as few ArrayJobs as the limits allow."""
    part: list[Task] = []
    items_bytes = 0
    files_bytes = 0
    files = 0
    for task in tasks:
        needs_file = not is_shared and _is_too_long(task)
        item_bytes = len(json.dumps(task.label if is_shared or needs_file else task.script)) + len(", ")
        file_bytes = len(task.script.encode()) if needs_file else 0
        items_bytes += item_bytes
        files_bytes += file_bytes
        files += int(needs_file)
        is_full = items_bytes > _MAX_ITEMS_BYTES or files_bytes > _MAX_FILES_BYTES or files > _MAX_FILES
        if part and (is_full or len(part) == _MAX_ITEMS):
            yield part
            part = []
            items_bytes = item_bytes
            files_bytes = file_bytes
            files = int(needs_file)
        part.append(task)
    yield part


def _is_too_long(task: Task) -> bool:
    return len(task.script) > _MAX_ITEM_LENGTH


def with_shared_scripts(tasks: Sequence[Task], folder_word: str, await_function: str) -> Array:
    """Puts the scripts on the shared file system. `folder_word` is shell text for the folder of `shared_files`."""
    files = {}
    for number, start in enumerate(range(0, len(tasks), _SCRIPTS_PER_FILE)):
        cases = (
            f"{index})\n{task.script};;\n" for index, task in enumerate(tasks[start : start + _SCRIPTS_PER_FILE], start)
        )
        text = f"{tasks[0].kind.preamble}case $TASK_INDEX in\n{''.join(cases)}esac\n"
        files[f"{number}.sh"] = text.encode(errors="surrogateescape")
    script = f"{folder_word}/$((TASK_INDEX / {_SCRIPTS_PER_FILE})).sh"
    command = f'{await_function}_pk_script={script}\n_pk_await "$_pk_script"\n. "$_pk_script"'
    return Array(tasks, [task.label for task in tasks], command, shared_files=files)


def with_own_scripts(tasks: Sequence[Task]) -> Array:
    """Puts each script in its task's item, or in one of the job's `files` if it is too long for an item."""
    files = {
        f"{_PREAMBLE_FILE}-{index}": task.script.encode() for index, task in enumerate(tasks) if _is_too_long(task)
    }
    items = [task.label if _is_too_long(task) else task.script for task in tasks]
    own = f"./{_PREAMBLE_FILE}-$TASK_INDEX"
    command = f'. ./{_PREAMBLE_FILE}\nif [ -f "{own}" ]; then . "{own}"; else eval "$TASK_ITEM"; fi'
    return Array(tasks, items, command, files=files | {_PREAMBLE_FILE: tasks[0].kind.preamble.encode()})
