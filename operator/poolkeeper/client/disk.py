"""Reads a sheet and files from the user's disk, and never more than a job can take."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.jobs.files import MAX_FILES, MAX_FILES_BYTES

SHEET_KEY = "sheet"
_MAX_SHEET_BYTES = 2**20 - len(SHEET_KEY)
# Nobody would miss these files, so they are left out without a warning.
_CLUTTER = {".git", "__pycache__", ".DS_Store", ".ipynb_checkpoints"}
_GIT_TIMEOUT_SECONDS = 30


def checked_size(sheet: bytes) -> bytes:
    if len(sheet) > _MAX_SHEET_BYTES:
        advice = "drop columns, or put it on the storage and have each of --count tasks read its own row"
        raise Problem(Reason.INVALID_ITEMS, f"the sheet is larger than the limit of 1 MiB; {advice}")
    return sheet


def read_sheet_bytes(file: IO[bytes]) -> bytes:
    return checked_size(file.read(_MAX_SHEET_BYTES + 1))


class FoundFiles(NamedTuple):
    """The files that were read from disk for a job, and the names of those that were skipped."""

    # Contents, by each file's path in a task's working directory.
    files: dict[str, bytes]
    # Skipped files and folders, by the paths that they would have had in a task's working directory.
    left_out: list[str]


def read_files(layout: Mapping[str, str]) -> FoundFiles:
    """Reads files and folders. `layout` maps a path in a task's working directory to an absolute path here."""
    found = FoundFiles({}, [])
    bytes_left = MAX_FILES_BYTES
    for name, source in layout.items():
        for path, is_wanted in _walk(Path(source)):
            in_task = Path(name, path.relative_to(source)).as_posix()
            if not is_wanted and in_task not in layout:
                found.left_out.append(in_task)
            elif is_wanted and in_task not in found.files:
                found.files[in_task] = _read_file(path, bytes_left)
                bytes_left -= len(found.files[in_task])
            if bytes_left < 0 or len(found.files) > MAX_FILES:
                limit = f"{MAX_FILES} files and {MAX_FILES_BYTES // 1024} KiB"
                message = f"with {path}, the files pass the limit of {limit}; use poolkeeper cp for data"
                raise Problem(Reason.INVALID_FILES, message)
    return found


def _read_file(path: Path, bytes_left: int) -> bytes:
    if path.exists() and not path.is_file():
        raise Problem(Reason.INVALID_FILES, f"{path} is a pipe, a socket or a device; save its contents in a file")
    with path.open("rb") as file:
        return file.read(bytes_left + 1)


def _walk(path: Path, ancestors: Sequence[Path] = ()) -> Iterator[tuple[Path, bool]]:
    """Yields a file, or the files in a folder, each with whether it is wanted. A skipped folder is yielded whole."""
    if path.is_symlink() and (not path.exists() or path.resolve() in ancestors):
        raise Problem(Reason.INVALID_FILES, f"the link {path} leads nowhere, or in a circle; correct or remove it")
    if not path.is_dir():
        yield path, True
        return
    children = sorted(child for child in path.iterdir() if child.name not in _CLUTTER)
    ignored = _ignored_by_git(path, [child.name for child in children])
    for child in children:
        is_special = child.exists() and not (child.is_file() or child.is_dir())
        if child.name.startswith(".") or child.name in ignored or is_special:
            yield child, False
        else:
            yield from _walk(child, [*ancestors, path.resolve()])


def _ignored_by_git(folder: Path, names: Sequence[str]) -> set[str]:
    """Which of the folder's entries git ignores.

    Empty if git ignores the folder itself: such a folder is walked only when the user has named it.
    """
    ancestors = [folder.resolve(), *folder.resolve().parents]
    repository = next((ancestor for ancestor in ancestors if (ancestor / ".git").exists()), None)
    outermost_rules = next((ancestor for ancestor in reversed(ancestors) if (ancestor / ".gitignore").is_file()), None)
    if repository:
        ignored = _ask_git(folder, names, [])
    elif outermost_rules:
        # A project that came as an archive has its rules, but no repository.
        with tempfile.TemporaryDirectory() as empty:
            _run_git(folder, ["init", "--bare", "--quiet", empty])
            ignored = _ask_git(folder, names, [f"--git-dir={empty}", f"--work-tree={outermost_rules}"])
    else:
        return set()
    is_top = folder.resolve() == (repository or outermost_rules)
    if "" in ignored and not is_top:
        return set()
    return ignored


def _ask_git(folder: Path, names: Sequence[str], options: Sequence[str]) -> set[str]:
    """The names that `git check-ignore` reports. The empty name stands for the folder itself."""
    folder_path = os.fspath(folder.resolve())
    paths = [folder_path, *(f"{folder_path}/{name}" for name in names)]
    answer = _run_git(folder, [*options, "check-ignore", "-z", "--stdin"], os.fsencode("\0".join(paths)))
    return {path.removeprefix(folder_path).lstrip("/") for path in os.fsdecode(answer).split("\0") if path}


def _run_git(folder: Path, arguments: Sequence[str], stdin: bytes = b"") -> bytes:
    # A repository's own settings could otherwise start a program.
    command = ["git", "-c", "core.fsmonitor=false", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, input=stdin, capture_output=True, timeout=_GIT_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    else:
        # Exit code 1 means that nothing is ignored.
        if done.returncode in (0, 1):
            return done.stdout
        cause = done.stderr.decode(errors="replace").strip()
    message = f"git can't say which files in {folder} it ignores ({cause}); name the files one by one"
    raise Problem(Reason.INVALID_FILES, message)
