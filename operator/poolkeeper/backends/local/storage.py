"""Provides the folder that a local pool's tasks find at TASK_STORAGE.

A marker file in it shows later that the folder is still mounted.
"""

import contextlib
import os
import socket
from pathlib import Path

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.pool_status import LocalStorage
from poolkeeper.jobs import launcher
from poolkeeper.jobs.pool import Pool


def provide_storage(pool: Pool, state_dir: Path) -> LocalStorage:
    """Makes or checks the pool's folder. By default a namespace's local pools share a folder, which outlives them."""
    stated = pool.spec.storage
    host = socket.gethostname()
    if stated is None:
        path = str(state_dir.absolute() / "storage" / pool.namespace)
        os.makedirs(path, exist_ok=True)
        return LocalStorage(host=host, path=path)
    path = stated.address.folder
    known = pool.status.local_storage
    if known and known.path == path and known.marker:
        _require_marker(Path(path, known.marker))
        return LocalStorage(host=host, path=path, marker=known.marker)
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise Problem(Reason.STORAGE_UNUSABLE, f"can't make the folder {path}: {error.strerror}") from None
    return LocalStorage(host=host, path=path, marker=_write_marker(path))


def _write_marker(folder: str) -> str | None:
    """Returns the marker's path within the folder, or None in a read-only folder, where no result can be lost."""
    marker = launcher.marker_path(folder)
    file = Path(folder, marker)
    with contextlib.suppress(OSError):
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(launcher.MARKER_TEXT)
    return marker if os.path.exists(file) else None


def _require_marker(file: Path) -> None:
    if not os.path.exists(file):
        message = (
            f"the storage has lost its marker {file}, so it may not be mounted. "
            "Mount it, or if it was emptied on purpose, make that file again"
        )
        raise Problem(Reason.STORAGE_MISSING, message)
