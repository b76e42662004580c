"""Reads and writes a job's folder in the state directory.

jobs/<uid>/journal                       one JSON array a line, appended
jobs/<uid>/output/<index // 1000>/<index>.<attempt>.log
jobs/<uid>/output/rerun-<n>/...          the same, for each rerun
jobs/<uid>/work/                         the tasks' working and home directory
jobs/<uid>/scratch/<index>.<attempt>/    the launcher's files, while a try runs
jobs/<uid>/containers/<name>             the path of the engine's client, while a try's container exists
"""

import contextlib
import json
import os
import shutil
import stat
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pyroaring import BitMap

from poolkeeper.api.units import Resources
from poolkeeper.backends.history import RunId, tasks_by_run
from poolkeeper.backends.local import engine, processes
from poolkeeper.jobs.task_events import Ended, Outcome, Place

_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_PER_FOLDER = 1000


class StoppedTry(NamedTuple):
    """A try that has no result, and no longer runs."""

    started: float
    # The last time at which the journal knows it to have run.
    ran_until: float


def _output_folder(rerun: int) -> str:
    return f"output/rerun-{rerun}" if rerun else "output"


def output_pattern(rerun: int, index: int, attempt: int | None) -> str:
    return f"{_output_folder(rerun)}/{index // _PER_FOLDER}/{index}.{attempt or '*'}.log"


def _read_run(stored: int | list[int]) -> RunId:
    return RunId(stored) if isinstance(stored, int) else RunId(*stored)


def _remove_tree(path: str | Path) -> None:
    """Removes a folder with its contents, even if a task has left folders in it that can't be written to."""
    shutil.rmtree(path, ignore_errors=True)
    for parent, names, _ in os.walk(path):
        for folder in (parent, *(os.path.join(parent, name) for name in names)):
            with contextlib.suppress(OSError):
                if not os.path.islink(folder):
                    os.chmod(folder, stat.S_IRWXU)
    shutil.rmtree(path, ignore_errors=True)


def _make_folder(folder: Path, mode: int) -> None:
    if not folder.is_dir():
        folder.unlink(missing_ok=True)
        folder.mkdir(mode)
    elif not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        folder.chmod(folder.stat().st_mode | stat.S_IRWXU)


class JobFolder:
    """Gives access to one job's journal, log files and working folders, for one run of the job."""

    def __init__(self, state_dir: Path, uid: str, rerun: int = 0, began: int = 0) -> None:
        self.path = state_dir.expanduser().absolute() / "jobs" / uid
        self.work = str(self.path / "work")
        self._uid = uid
        self._rerun = rerun
        # The run, as the journal names it. An earlier release wrote only the number.
        self._run = [rerun, began] if began else rerun
        self._journal: int | None = None

    def output_file(self, index: int, attempt: int) -> str:
        return f"{self.path}/{output_pattern(self._rerun, index, attempt)}"

    def read_log_tail(self, index: int, attempt: int, size: int) -> bytes | None:
        try:
            # A task can put anything in the file's place, such as a pipe that would never end.
            with open(os.open(self.output_file(index, attempt), os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                return os.pread(file.fileno(), size, max(0, os.fstat(file.fileno()).st_size - size))
        except OSError:
            return None

    def _scratch(self, index: int, attempt: int) -> str:
        """Each try has its own scratch folder, since a retry may start while the last try's is being removed."""
        return f"{self.path}/scratch/{index}.{attempt}"

    def new_scratch(self, index: int, attempt: int) -> str:
        self.drop_scratch(index, attempt)
        path = self._scratch(index, attempt)
        os.makedirs(path, exist_ok=True)
        return path

    def drop_scratch(self, index: int, attempt: int) -> None:
        _remove_tree(self._scratch(index, attempt))

    def open_output(self, index: int, attempt: int) -> int:
        """Returns a descriptor of the try's emptied log file. Raises OSError if the file's folder needs `mend`."""
        return os.open(self.output_file(index, attempt), _APPEND | os.O_TRUNC, 0o600)

    def mend(self, index: int) -> None:
        """Make the folders that a task needs. An earlier task may have removed, replaced or locked them."""
        outputs = Path(output_pattern(self._rerun, index, 1)).parents[:-1]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        _make_folder(self.path, 0o700)
        for folder in (Path(self.work), *(self.path / output for output in reversed(outputs))):
            _make_folder(folder, 0o777)
        # The journal may have been removed with the folders, so the next entry opens it again.
        self.close()

    def record_start(self, index: int, pid: int, now: float) -> None:
        self._append(["started", index, pid, now, self._run])

    def record_result(self, result: Ended) -> None:
        details = (result.outcome, result.seconds, result.exit_code, result.message)
        place = result.place
        measures = (result.peak_memory, place.node, place.request, place.started)
        self._append(["ended", self._run, result.task, result.attempt, *details, *measures])

    def record_stop(self, index: int, ran_until: float) -> None:
        """The entry serves only the job's cost, so a full disk must not keep the try from being stopped."""
        with contextlib.suppress(OSError):
            self._append(["stopped", index, ran_until])

    def record_container(self, name: str, program: str) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        (self.path / "containers").mkdir(exist_ok=True)
        (self.path / "containers" / name).write_text(program)

    def forget_container(self, name: str) -> None:
        (self.path / "containers" / name).unlink(missing_ok=True)

    def remove_containers(self) -> None:
        """A container goes on without the operator, and docker's processes can't be killed by their user."""
        for record in self.path.glob("containers/*"):
            program = record.read_text()
            if os.path.exists(program):
                removal = [program, *engine.removal_arguments(record.name)]
                try:
                    subprocess.run(removal, check=True, capture_output=True, timeout=engine.CALL_TIMEOUT)
                except subprocess.SubprocessError:
                    raise OSError(f"{program} can't remove the container {record.name}") from None
            record.unlink(missing_ok=True)

    def _append(self, entry: list[Any]) -> None:
        if self._journal is None:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            self._journal = os.open(self.path / "journal", _APPEND, 0o600)
        # The line break comes first, so an entry cut short by a full disk can't spoil the next.
        line = b"\n" + json.dumps(entry).encode()
        while line:
            line = line[os.write(self._journal, line) :]

    def _entries(self) -> Iterator[list[Any]]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), (self.path / "journal").open("rb") as journal:
            for line in journal:
                with contextlib.suppress(ValueError):
                    yield json.loads(line)

    def results(self) -> Iterator[Ended]:
        for entry in self._entries():
            match entry:
                case ["ended", run, index, attempt, outcome, seconds, exit_code, message] if run == self._run:
                    yield Ended(index, attempt, Outcome(outcome), seconds, exit_code, message)
                case ["ended", run, index, attempt, outcome, seconds, exit_code, message, *rest] if run == self._run:
                    peak, node, request, started = rest
                    place = Place(node, "Dedicated", request and Resources(*request), started)
                    yield Ended(index, attempt, Outcome(outcome), seconds, exit_code, message, place, peak)

    def stopped_tries(self) -> dict[int, StoppedTry]:
        """Returns, by index, the tasks whose last try in this run was stopped."""
        started: dict[int, float] = {}
        stopped: dict[int, StoppedTry] = {}
        for entry in self._entries():
            match entry:
                case ["started", index, _, at, run] if run == self._run:
                    started[index] = at
                    stopped.pop(index, None)
                case ["ended", _, index, *_]:
                    started.pop(index, None)
                case ["stopped", index, ran_until] if index in started:
                    stopped[index] = StoppedTry(started.pop(index), ran_until)
        return stopped

    def _tries(self) -> Iterator[tuple[RunId, list[int]]]:
        for entry in self._entries():
            match entry:
                case ["started", index, _, _, run] | ["ended", run, index, *_]:
                    yield _read_run(run), [index]

    def runs(self) -> dict[RunId, BitMap]:
        """Returns the tasks that each run has started."""
        return tasks_by_run(self._tries())

    def drop_lost_output(self) -> None:
        """Removes the output of a lost run that had this run's number, whose files would pass for this run's tries.

        The ledger loses a run when the cluster is restored from an older backup.
        """
        if self._rerun and _read_run(self._run) not in self.runs():
            _remove_tree(self.path / _output_folder(self._rerun))

    def _unfinished(self) -> dict[int, tuple[int, float]]:
        """Returns the pid and start time of each try whose end the journal doesn't have, by index."""
        unfinished: dict[int, tuple[int, float]] = {}
        for entry in self._entries():
            match entry:
                case ["started", index, pid, started, *_]:
                    unfinished[index] = (pid, started)
                case ["ended", _, index, *_] | ["stopped", index, *_]:
                    unfinished.pop(index, None)
        return unfinished

    def _kill(self, unfinished: Mapping[int, tuple[int, float]]) -> None:
        self.remove_containers()
        processes.end_job(self._uid, dict(unfinished.values()))

    def end_leftovers(self, now: float) -> None:
        """Ends the job's processes and containers that no operator is watching, and records that they have stopped."""
        unfinished = self._unfinished()
        running = {index for index, (pid, started) in unfinished.items() if processes.is_running(pid, started)}
        self._kill(unfinished)
        for index, (_, started) in unfinished.items():
            self.record_stop(index, now if index in running else started)
        self.close()

    def close(self) -> None:
        journal = self._journal
        self._journal = None
        if journal is not None:
            os.close(journal)

    def erase(self) -> None:
        self._kill(self._unfinished())
        _remove_tree(self.path)


def end_all_leftovers(state_dir: Path) -> None:
    """Ends the processes and containers of every job. No operator may be using the folder."""
    uids = [folder.name for folder in state_dir.glob("jobs/*")]
    for uid in uids:
        JobFolder(state_dir, uid).remove_containers()
    processes.end_jobs(uids)
