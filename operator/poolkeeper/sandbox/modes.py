"""Gives a folder the modes that a mounted bucket or share would show."""

import contextlib
from pathlib import Path


def show_modes(folder: Path, file_mode: int, dir_mode: int, admits_others: bool) -> None:
    """Set the modes of the folder and of everything in it.

    A mount shows one mode for all its files. The folder on the host has only one set of modes, so the latest mount
    decides for every mount of it.
    """
    for path in folder.rglob("*"):
        if not path.is_symlink():
            # What a container's user wrote may belong to another uid.
            with contextlib.suppress(OSError):
                path.chmod(dir_mode if path.is_dir() else file_mode)
    with contextlib.suppress(PermissionError):
        folder.chmod(dir_mode if admits_others else 0o700)
