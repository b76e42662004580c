"""Gives a folder the modes that a mounted bucket or share would show."""

import contextlib
import os
from pathlib import Path


def show_modes(folder: Path, file_mode: int, dir_mode: int, admits_others: bool) -> None:
    """Set the modes of the folder and of everything in it.

    A mount shows one mode for all its files. The folder on the host has only one set of modes, so the latest mount
    decides for every mount of it.
    """
    # os.walk skips a folder that a task on another node removes meanwhile.
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            path = Path(parent, name)
            # What a container's user wrote may belong to another uid.
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(dir_mode if path.is_dir() else file_mode)
    with contextlib.suppress(PermissionError):
        folder.chmod(dir_mode if admits_others else 0o700)
