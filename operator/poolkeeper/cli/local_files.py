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

_MOST_NAMED = 10


def lay_out(paths: Sequence[Path], command: Sequence[str]) -> dict[str, str]:
    """Absolute paths, by where each goes in a task's working directory.

    A path inside the current folder keeps its place if the command names it so. Otherwise it goes by its last part,
    and a folder that is given alone stands for its contents.
    A path inside another that is given stays in its place there.
    """
    absolute = [Path(os.path.abspath(path)) for path in paths]
    inner = [path for path in absolute if not set(path.parents).isdisjoint(absolute)]
    paths = [path for path, whole in zip(paths, absolute, strict=True) if whole not in inner]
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
        inside = (path for path in inner if path.is_relative_to(folder))
        layout |= {Path(name, path.relative_to(folder)).as_posix(): str(path) for path in inside}
    return layout


def _is_named(path: str, is_folder: bool, command: Sequence[str]) -> bool:
    words = (word.removeprefix("./") for argument in command for word in argument.replace("=", " ").split())
    return any(word.startswith(f"{path}/") if is_folder else word.rstrip(";") == path for word in words)


def read_files(layout: Mapping[str, str]) -> dict[str, bytes]:
    """It says what it leaves out."""
    files, left_out = disk.read_files(layout)
    if left_out:
        more = f" and {len(left_out) - _MOST_NAMED} more" if len(left_out) > _MOST_NAMED else ""
        what = f"Left out as hidden, ignored by git or no plain file: {', '.join(left_out[:_MOST_NAMED])}{more}"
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
    """Kept on this machine. In the cluster, anyone who may edit the job could make it name any file of yours."""

    sheet: str | None = None
    layout: dict[str, str] = field(default_factory=dict)
    # Of what was last sent, so that a ConfigMap which was edited since is not overwritten by an unchanged file.
    sheet_digest: str = ""
    files_digest: str = ""

    @staticmethod
    def _file(job_uid: str) -> Path:
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "poolkeeper/submitted", job_uid).expanduser()

    @classmethod
    def recall(cls, job_uid: str) -> "Sources":
        with contextlib.suppress(OSError, ValueError, TypeError):
            return cls(**json.loads(cls._file(job_uid).read_text()))
        return cls()

    def remember(self, job_uid: str, sheet: bytes | None, files: Mapping[str, bytes] | None) -> None:
        self.sheet_digest = self.sheet_digest if sheet is None else hashlib.sha256(sheet).hexdigest()
        self.files_digest = self.files_digest if files is None else digest_of(files)
        # Without it, a reload only needs to be told the paths again.
        with contextlib.suppress(OSError):
            if self.sheet or self.layout:
                self._file(job_uid).parent.mkdir(parents=True, exist_ok=True)
                self._file(job_uid).write_text(json.dumps(asdict(self)))

    def changed_sheet(self) -> bytes | None:
        content = read_sheet(self.sheet) if self.sheet else None
        return None if content is None or hashlib.sha256(content).hexdigest() == self.sheet_digest else content

    def have_changed(self) -> bool:
        files_differ = self.layout and digest_of(disk.read_files(self.layout).files) != self.files_digest
        return bool(files_differ) or self.changed_sheet() is not None

    def changed_files(self) -> dict[str, bytes] | None:
        files = read_files(self.layout)
        return None if not self.layout or digest_of(files) == self.files_digest else files
