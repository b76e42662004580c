"""The folder in which `poolkeeper up` keeps one user's control plane, jobs and results."""

import fcntl
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

# The name of the cluster, the user and the context in the folder's kubeconfig.
CONTEXT = "poolkeeper"
# etcd sets aside two files of 64 MB as it starts.
_BYTES_TO_START = 200 * 2**20


@dataclass(frozen=True)
class Home:
    """Names the files in $POOLKEEPER_HOME, and tells whether the programs that use them are running."""

    path: Path

    @classmethod
    def current(cls) -> "Home":
        return cls(Path(os.environ.get("POOLKEEPER_HOME") or "~/.poolkeeper").expanduser().absolute())

    @property
    def kubeconfig(self) -> Path:
        return self.path / "kubeconfig"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def state_dir(self) -> Path:
        return self.path / "state"

    @property
    def control_plane(self) -> Path:
        """Holds the store, the keys and the sockets. The programs run in this folder."""
        return self.path / "control-plane"

    @property
    def supervisor_lock(self) -> Path:
        """The supervisor holds a lock on this file, which the system frees however the supervisor ends."""
        return self.control_plane / "supervisor.lock"

    def is_up(self) -> bool:
        try:
            with self.supervisor_lock.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            return False
        return False

    def why_disk_is_full(self) -> str | None:
        free = shutil.disk_usage(self.path).free
        if free >= _BYTES_TO_START:
            return None
        needed = _BYTES_TO_START // 2**20
        return f"the disk of {self.path} has {free // 2**20} MiB free, and poolkeeper needs {needed}; make room there"

    def why_unreachable(self) -> str:
        if not self.is_up():
            return "poolkeeper is down; start it with: poolkeeper up"
        advice = "if that lasts, run: poolkeeper up"
        return self.why_disk_is_full() or f"poolkeeper's API server is not answering; {advice}"
