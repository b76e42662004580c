"""What each run of a workflow keeps in `.snakemake/poolkeeper`, so that the next can clear up after a kill.

RUN/run.json says where its ArrayJobs are, and is locked while the run lives.
RUN/ARRAYJOB/ is there from before the ArrayJob is made until it has ended.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import shutil
import socket
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from snakemake_executor_plugin_poolkeeper.settings import ExecutorSettings

RUN_LABEL = "poolkeeper.dev/run"
WORKDIR_LABEL = "poolkeeper.dev/snakemake-workdir"
_ROOT = Path(".snakemake", "poolkeeper")
_RECORD = "run.json"
_OUTPUTS = "outputs.json"


def workdir_id() -> str:
    """An id for the working directory on this machine. The inode tells apart containers that share a host name."""
    return hashlib.sha256(os.fsencode(f"{socket.gethostname()}:{os.getcwd()}:{os.stat('.').st_ino}")).hexdigest()[:32]


@dataclass(frozen=True)
class Record:
    """The contents of run.json: the process that runs the workflow, and the cluster that has its ArrayJobs."""

    host: str
    pid: int
    namespace: str
    context: str | None
    kubeconfig: str | None


class Run:
    """The folder of the current run, with a lock that shows other runs that this one is alive."""

    def __init__(self, settings: ExecutorSettings, namespace: str) -> None:
        self.id = secrets.token_hex(5)
        self.labels = {RUN_LABEL: self.id, WORKDIR_LABEL: workdir_id()}
        self._folder = (_ROOT / self.id).absolute()
        self._folder.mkdir(parents=True)
        self._file = (self._folder / _RECORD).open("w")
        # Some file systems have no locks.
        with contextlib.suppress(OSError):
            fcntl.flock(self._file, fcntl.LOCK_EX)
        kubeconfig = settings.kubeconfig or os.environ.get("KUBECONFIG")
        if kubeconfig:
            kubeconfig = os.pathsep.join(map(_absolute, filter(None, kubeconfig.split(os.pathsep))))
        record = Record(socket.gethostname(), os.getpid(), namespace, settings.context, kubeconfig)
        json.dump(asdict(record), self._file)
        self._file.flush()
        os.fsync(self._file.fileno())

    def folder_of(self, array_job: str) -> Path:
        return self._folder / array_job

    def add(self, array_job: str, outputs: Iterable[str], files: Mapping[str, bytes]) -> None:
        folder = self.folder_of(array_job)
        folder.mkdir()
        for name, content in {**files, _OUTPUTS: json.dumps(list(outputs)).encode()}.items():
            (folder / name).write_bytes(content)

    def remove(self, array_job: str) -> None:
        shutil.rmtree(self.folder_of(array_job), ignore_errors=True)

    def close(self, all_ended: bool) -> None:
        self._file.close()
        if all_ended:
            shutil.rmtree(self._folder, ignore_errors=True)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


@dataclass(frozen=True)
class OtherRun:
    """Another run in the same working directory, alive or dead, as its folder shows it."""

    folder: Path
    record: Record
    # None if we can't tell: a lock may not show on another machine.
    is_alive: bool | None

    @property
    def is_on_this_host(self) -> bool:
        return self.record.host == socket.gethostname()

    def array_jobs(self) -> list[str]:
        return sorted(path.name for path in self.folder.glob("*") if path.is_dir())

    def outputs(self) -> set[str]:
        found: set[str] = set()
        for path in self.folder.glob(f"*/{_OUTPUTS}"):
            # The file's ArrayJob may have just ended, or may not be made yet.
            with contextlib.suppress(FileNotFoundError, ValueError):
                found.update(json.loads(path.read_text()))
        return found

    def forget(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def is_recorded(run_id: str) -> bool:
    return (_ROOT / run_id / _RECORD).exists()


def other_runs() -> Iterator[OtherRun]:
    for path in sorted(_ROOT.glob(f"*/{_RECORD}")):
        try:
            with path.open() as file:
                record = Record(**json.load(file))
                is_locked = _is_locked(file.fileno())
        except (FileNotFoundError, ValueError):
            # That run has just ended, or has yet to submit anything.
            continue
        is_known = is_locked or record.host == socket.gethostname()
        yield OtherRun(path.parent, record, is_locked if is_known else None)


def _is_locked(descriptor: int) -> bool | None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False
