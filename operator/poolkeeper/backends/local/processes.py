"""Finds and kills the processes of tasks, together with their children."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping

import psutil

# Every task gets this variable, so its processes can be found after they leave their group or lose their parent.
MARKER = "POOLKEEPER_JOB_UID"
_START_TIME_TOLERANCE = 2.0
_PAUSE = 0.02
_MOST_ROUNDS = 500


def signal_group(pid: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def group_exists(pid: int) -> bool:
    try:
        os.killpg(pid, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def is_running(pid: int, started: float) -> bool:
    """Whether the process that began at `started` is still there. A pid may be reused, but not with the same time."""
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - started) < _START_TIME_TOLERANCE and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def end_job(job_uid: str, started: Mapping[int, float]) -> None:
    """Kill a job's processes, and wait until they are gone. `started` holds its tries' start times, by pid."""
    mark = f"{MARKER}={job_uid}".encode()
    _kill_all(lambda pid: (pid in started and is_running(pid, started[pid])) or mark in _variables(pid))


def end_jobs(job_uids: Iterable[str]) -> None:
    marks = {f"{MARKER}={job_uid}".encode() for job_uid in job_uids}
    _kill_all(lambda pid: not marks.isdisjoint(_variables(pid)))


def end_try(job_uid: str, index: int, session: int, output_file: str) -> None:
    """Kill what is left of a try whose first process has ended, and wait until it is gone.

    A process is the try's if it is in its session, has its variables, or writes to its log file. Any other child
    escapes.
    """
    marks = {f"{MARKER}={job_uid}".encode(), f"TASK_INDEX={index}".encode()}
    output = os.path.realpath(output_file)
    _kill_all(lambda pid: os.getsid(pid) == session or marks.issubset(_variables(pid)) or _writes_to(pid, output))


def _variables(pid: int) -> list[bytes]:
    if not psutil.LINUX:
        return [os.fsencode(f"{name}={value}") for name, value in psutil.Process(pid).environ().items()]
    # Reading /proc is several times as fast as psutil, which matters with every process of the host to look at.
    with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
        return file.read().split(b"\0")


def _writes_to(pid: int, file: str) -> bool:
    return any(os.readlink(f"/proc/{pid}/fd/{stream}") == file for stream in (1, 2))


def _kill_all(is_ours: Callable[[int], bool]) -> None:
    for _ in range(_MOST_ROUNDS):
        # One look can miss a process that is just forking, or starting another program.
        found = _find(is_ours) or _find(is_ours)
        if not found:
            return
        for pid in found:
            with contextlib.suppress(OSError):
                if os.getpgid(pid) == pid:
                    signal_group(pid, signal.SIGKILL)
                os.kill(pid, signal.SIGKILL)
        time.sleep(_PAUSE)
    raise TimeoutError(
        f"process {min(found)} of an earlier try still runs after SIGKILL; check the host for a hung disk or mount"
    )


def _find(is_ours: Callable[[int], bool]) -> list[int]:
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if pid and is_ours(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found
