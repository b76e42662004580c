"""Reads the sheet and the files that a user names, and remembers where they were for `rerun --reload`."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import click

from poolkeeper.api.conditions import Problem
from poolkeeper.cli.text import printable
from poolkeeper.client import disk
from poolkeeper.jobs.files import digest_of
from poolkeeper.sbatch.job import SCRIPT_PATH
from poolkeeper.sbatch.script import SbatchScript

_MAX_LISTED = 10


def lay_out(paths: Sequence[Path], command: Sequence[str]) -> dict[str, str]:
    """Maps each path in a task's working directory to the absolute path that it comes from.

    A path inside the current folder keeps its relative path if the command refers to it that way. Otherwise it goes by
    its base name, and a folder that is given alone stands for its contents. A path inside another given path keeps its
    place there.
    """
    absolute = [Path(os.path.abspath(path)) for path in paths]
    nested = [path for path in absolute if not set(path.parents).isdisjoint(absolute)]
    paths = [path for path, absolute_path in zip(paths, absolute, strict=True) if absolute_path not in nested]
    layout: dict[str, str] = {}
    for path in paths:
        name = Path(os.path.abspath(path)).name
        is_inside = not path.is_absolute() and ".." not in path.parts and bool(path.parts)
        if is_inside and _is_named(str(path), path.is_dir(), command):
            name = str(path)
        elif path.is_dir() and (not path.parts or (len(paths) == 1 and not _is_named(name, True, command))):
            name = ""
        if name in layout:
            raise click.ClickException(f"{path} and {layout[name]} would have the same name in a task's folder")
        layout[name] = os.path.abspath(path)
    for name, folder in list(layout.items()):
        inside = (path for path in nested if path.is_relative_to(folder))
        layout |= {Path(name, path.relative_to(folder)).as_posix(): str(path) for path in inside}
    return layout


def _is_named(path: str, is_folder: bool, command: Sequence[str]) -> bool:
    """Whether the command refers to this file, or to something in this folder."""
    words = (word.removeprefix("./") for argument in command for word in argument.replace("=", " ").split())
    if is_folder:
        return any(word.startswith(f"{path}/") for word in words)
    return any(word.rstrip(";") == path for word in words)


def read_files(layout: Mapping[str, str]) -> dict[str, bytes]:
    """Reads the files, and warns of any that are skipped."""
    files, left_out = disk.read_files(layout)
    if left_out:
        more = f" and {len(left_out) - _MAX_LISTED} more" if len(left_out) > _MAX_LISTED else ""
        what = f"Left out as hidden, ignored by git or no plain file: {', '.join(left_out[:_MAX_LISTED])}{more}"
        click.echo(printable(f"{what}. To send one, name it in --files"), err=True)
    return files


def read_sheet(path: str | Path) -> bytes:
    with click.open_file(path, "rb") as file:
        try:
            return disk.read_sheet_bytes(file)
        except Problem as problem:
            raise click.ClickException(printable(f"{path}: {problem}")) from None


@dataclass
class Sources:
    """The local paths that a job's sheet and files came from.

    They are stored on this machine. If they were in the cluster, anyone who may edit the job could make a reload upload
    any file of yours.
    """

    sheet: str | None = None
    layout: dict[str, str] = field(default_factory=dict)
    # An sbatch script, and what the job's fields were made from.
    script: str | None = None
    script_demands: list[str] = field(default_factory=list)
    # Digests of what was last sent, so that an unchanged file doesn't overwrite a ConfigMap that was edited since.
    sheet_digest: str = ""
    files_digest: str = ""

    @staticmethod
    def folder() -> Path:
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "poolkeeper/submitted").expanduser()

    @classmethod
    def _file(cls, job_uid: str) -> Path:
        return cls.folder() / job_uid

    @classmethod
    def recall(cls, job_uid: str) -> "Sources":
        with contextlib.suppress(OSError, ValueError, TypeError):
            return cls(**json.loads(cls._file(job_uid).read_text()))
        return cls()

    def remember(self, job_uid: str, sheet: bytes | None, files: Mapping[str, bytes] | None) -> None:
        if sheet is not None:
            self.sheet_digest = hashlib.sha256(sheet).hexdigest()
        if files is not None:
            self.files_digest = digest_of(files)
        # If the cache can't be written, a reload only has to be told the paths again.
        with contextlib.suppress(OSError):
            if self.sheet or self.layout or self.script:
                self._file(job_uid).parent.mkdir(parents=True, exist_ok=True)
                self._file(job_uid).write_text(json.dumps(asdict(self)))

    def changed_sheet(self) -> bytes | None:
        if not self.sheet:
            return None
        content = read_sheet(self.sheet)
        if hashlib.sha256(content).hexdigest() == self.sheet_digest:
            return None
        return content

    def have_changed(self) -> bool:
        files = disk.read_files(self.layout).files
        if self.script:
            files[SCRIPT_PATH] = SbatchScript.read(Path(self.script)).content
        if files and digest_of(files) != self.files_digest:
            return True
        return self.changed_sheet() is not None

    def changed_files(self) -> dict[str, bytes] | None:
        files = read_files(self.layout)
        if self.script:
            script = SbatchScript.read(Path(self.script))
            if script.demands != self.script_demands:
                what = f"the #SBATCH lines of {self.script} have changed, or whether it loads modules"
                raise click.ClickException(f"{what}; submit it again, or undo that and use flags such as --mem")
            files[SCRIPT_PATH] = script.content
        if not (self.layout or self.script) or digest_of(files) == self.files_digest:
            return None
        return files
