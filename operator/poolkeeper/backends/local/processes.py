"""Ending tasks together with their children."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator, Mapping

import psutil

# Every task gets this variable, so its processes can be found after they leave their group or lose their parent.
MARKER = "POOLKEEPER_JOB_UID"
_START_TIME_TOLERANCE = 2.0
_PATIENCE = 10.0


def signal_group(pid: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def end_marked(job_uid: str, started: Mapping[int, float], index: int | None = None) -> None:
    """Kill a job's processes, or one task's, and wait until they are gone. `started` holds start times by pid."""
    give_up = time.monotonic() + _PATIENCE
    while found := list(_find(job_uid, started, index)):
        if time.monotonic() > give_up:
            raise TimeoutError(f"process {found[0].pid} of an earlier try does not end")
        for process in found:
            with contextlib.suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) == process.pid:
                    signal_group(process.pid, signal.SIGKILL)
                process.kill()
        time.sleep(0.02)


def _find(job_uid: str, started: Mapping[int, float], index: int | None) -> Iterator[psutil.Process]:
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            variables = process.environ()
            marked = variables.get(MARKER) == job_uid and (index is None or variables.get("TASK_INDEX") == str(index))
            # A task may clear its environment. A pid may be reused, but not with the same start time.
            recorded = pid in started and abs(process.create_time() - started[pid]) < _START_TIME_TOLERANCE
            if (marked or recorded) and process.status() != psutil.STATUS_ZOMBIE:
                yield process
