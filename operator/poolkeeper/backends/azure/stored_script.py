"""Sends a launcher and its job's `files` through the storage, where they are too large for a request.

A command line holds 32,768 characters. A job's variables may have the same limit, as a start task's do.
"""

import hashlib
import shlex
from typing import NamedTuple

from poolkeeper.api.storage import OWN_FOLDER
from poolkeeper.jobs import launcher
from poolkeeper.jobs.task import TaskSpec

LONGEST_COMMAND_LINE = 32_768
# These leave room under that limit for `env`, and for the backend's own shell lines.
_MOST_FILE_CHARACTERS = 24_000
_MOST_SCRIPT_CHARACTERS = 30_000
# An allowance for the names of the two variables that carry each file.
_NAME_CHARACTERS = 40


class StoredScript(NamedTuple):
    """A launcher script that is written to the storage, with the short shell text that loads it."""

    path: str
    content: bytes
    # Runs in the launcher's place. Any task can write to the storage, so the loader checks the script's digest.
    loader: str


def has_large_files(task: TaskSpec) -> bool:
    """This estimates from the files' sizes and encodes nothing, since it is called for every request."""
    files = task.inputs.files if task.inputs else {}
    in_base64 = (_NAME_CHARACTERS + len(path) + len(content) * 4 // 3 for path, content in files.items())
    return sum(in_base64) > _MOST_FILE_CHARACTERS


def script_for(task: TaskSpec) -> StoredScript | None:
    """Return the script to store, or None if the launcher and the files fit in the requests."""
    if not task.needs_launcher:
        return None
    text = launcher.shell_text(task)
    if has_large_files(task):
        files = launcher.file_variables(task)
        text = "".join(f"{name}={shlex.quote(value)}\n" for name, value in files.items()) + text
    elif len(shlex.join([text, *task.command])) <= _MOST_SCRIPT_CHARACTERS:
        return None
    content = text.encode()
    digest = hashlib.sha256(content).hexdigest()
    path = f"{OWN_FOLDER}/scripts/{digest}"
    loader = (
        f'_pk_script=$(cat "$POOLKEEPER_STORAGE/{path}")\n'
        f"case $(printf '%s\\n' \"$_pk_script\" | sha256sum) in {digest}*) ;; *)\n"
        f'echo "poolkeeper: the storage lacks {path}, or the image lacks sha256sum; check both" >&2\n'
        f"exit {launcher.STORAGE_MISSING_EXIT_CODE};; esac\n"
        'eval "$_pk_script"'
    )
    return StoredScript(path, content, loader)
