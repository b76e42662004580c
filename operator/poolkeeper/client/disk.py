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
# Nobody would miss these, so they are left out without a word.
_CLUTTER = {".git", "__pycache__", ".DS_Store", ".ipynb_checkpoints"}
_GIT_PATIENCE = 30


def checked_size(sheet: bytes) -> bytes:
    if len(sheet) > _MAX_SHEET_BYTES:
        advice = "drop columns, or put it on the storage and have each of --count tasks read its own row"
        raise Problem(Reason.INVALID_ITEMS, f"the sheet is larger than the limit of 1 MiB; {advice}")
    return sheet


def read_sheet_bytes(file: IO[bytes]) -> bytes:
    return checked_size(file.read(_MAX_SHEET_BYTES + 1))


class FoundFiles(NamedTuple):
    # By their paths in a task's working directory.
    files: dict[str, bytes]
    # Files and whole folders, by the same kind of path.
    left_out: list[str]


def read_files(layout: Mapping[str, str]) -> FoundFiles:
    """`layout` has absolute paths of files and folders, by where each goes in a task's working directory."""
    found, room = FoundFiles({}, []), MAX_FILES_BYTES
    for name, source in layout.items():
        for path, is_wanted in _walk(Path(source)):
            in_task = Path(name, path.relative_to(source)).as_posix()
            if not is_wanted and in_task not in layout:
                found.left_out.append(in_task)
            elif is_wanted and in_task not in found.files:
                found.files[in_task] = _read_file(path, room)
                room -= len(found.files[in_task])
            if room < 0 or len(found.files) > MAX_FILES:
                limit = f"{MAX_FILES} files and {MAX_FILES_BYTES // 1024} KiB"
                message = f"with {path}, the files pass the limit of {limit}; use poolkeeper cp for data"
                raise Problem(Reason.INVALID_FILES, message)
    return found


def _read_file(path: Path, room: int) -> bytes:
    if path.exists() and not path.is_file():
        raise Problem(Reason.INVALID_FILES, f"{path} is a pipe, a socket or a device; save its contents in a file")
    with path.open("rb") as file:
        return file.read(room + 1)


def _walk(path: Path, above: Sequence[Path] = ()) -> Iterator[tuple[Path, bool]]:
    """A file, or those in a folder. Each comes with whether it is wanted, as does a folder that is left out whole."""
    if path.is_symlink() and (not path.exists() or path.resolve() in above):
        raise Problem(Reason.INVALID_FILES, f"the link {path} leads nowhere, or in a circle; mend or remove it")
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
            yield from _walk(child, [*above, path.resolve()])


def _ignored_by_git(folder: Path, names: Sequence[str]) -> set[str]:
    """Empty if git ignores the folder itself, since only a folder that the user has named is looked into then."""
    places = [folder.resolve(), *folder.resolve().parents]
    repository = next((place for place in places if (place / ".git").exists()), None)
    outermost_rules = next((place for place in reversed(places) if (place / ".gitignore").is_file()), None)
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
    return set() if "" in ignored and not is_top else ignored


def _ask_git(folder: Path, names: Sequence[str], options: Sequence[str]) -> set[str]:
    """The empty name stands for the folder itself."""
    own = os.fspath(folder.resolve())
    paths = [own, *(f"{own}/{name}" for name in names)]
    answer = _run_git(folder, [*options, "check-ignore", "-z", "--stdin"], os.fsencode("\0".join(paths)))
    return {path.removeprefix(own).lstrip("/") for path in os.fsdecode(answer).split("\0") if path}


def _run_git(folder: Path, arguments: Sequence[str], question: bytes = b"") -> bytes:
    # A repository's own settings could otherwise start a program.
    command = ["git", "-c", "core.fsmonitor=false", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, input=question, capture_output=True, timeout=_GIT_PATIENCE)
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    else:
        # 1 means that nothing is ignored.
        if done.returncode in (0, 1):
            return done.stdout
        cause = done.stderr.decode(errors="replace").strip()
    message = f"git can't say which files in {folder} it ignores ({cause}); name the files one by one"
    raise Problem(Reason.INVALID_FILES, message)
