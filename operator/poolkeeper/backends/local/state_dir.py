"""Locks the state directory. Two operators that shared one would each end the other's tasks as leftovers."""

import asyncio
import errno
import fcntl
import os
import shutil
from collections.abc import Hashable
from pathlib import Path

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.provider import Context

_MIN_FREE_BYTES = 2**16
_NO_LOCKS_HERE = (errno.ENOLCK, errno.ENOTSUP)


class StateDir:
    """Holds the lock on the state directory, and what the local pools of one operator must know of each other."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock_file = str(path / "lock")
        self._lock: int | None = None
        # Which pools have taken over each job, by its uid. The processes of such a job are watched, and are not
        # leftovers.
        self.watchers: dict[str, set[object]] = {}
        self.cleanup_lock = asyncio.Lock()

    def hold(self) -> None:
        """Take the lock, or check that it is still ours. The system frees it when the operator ends in any way."""
        if self._lock is not None and self._is_in_place(self._lock):
            return
        self._release_lock()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # Tasks must not inherit the lock, because they can outlive the operator.
            self._lock = os.open(self._lock_file, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._release_lock()
            message = f"another operator is using {self.path}; stop it, or give each its own --state-dir"
            raise Problem(Reason.STATE_DIR_IN_USE, message) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS_HERE:
                self._release_lock()
                raise self.unwritable(error) from None

    def _is_in_place(self, lock: int) -> bool:
        """Whether the locked file is still at its path. Someone may have removed the folder."""
        try:
            return os.path.samestat(os.fstat(lock), os.stat(self._lock_file))
        except OSError:
            return False

    def _release_lock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self._lock = None

    def is_full(self) -> bool:
        try:
            return shutil.disk_usage(self.path).free < _MIN_FREE_BYTES
        except FileNotFoundError:
            return False

    def unwritable(self, error: OSError) -> Problem:
        message = f"no task starts until the host has room and {self.path} can be written: {error.strerror or error}"
        return Problem(Reason.STATE_DIR_UNWRITABLE, message)

    async def close(self) -> None:
        self._release_lock()


async def hold_state_dir(user: Hashable, context: Context) -> StateDir:
    """All users in one operator share the lock. Each gives it up with `context.accounts.leave`."""
    path = context.settings.state_dir.expanduser()
    state_dir = await context.accounts.use(user, path, lambda: StateDir(path))
    try:
        state_dir.hold()
    except Problem:
        await context.accounts.leave(user)
        raise
    return state_dir
