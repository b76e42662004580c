"""Starts and stops the supervisor, for `poolkeeper up` and `poolkeeper down`."""

import asyncio
import contextlib
import fcntl
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import psutil

from poolkeeper.backends.local.folder import end_all_leftovers
from poolkeeper.home import Home
from poolkeeper.sandbox import programs
from poolkeeper.sandbox.certificates import LOOPBACK
from poolkeeper.sandbox.programs import SandboxError
from poolkeeper.sandbox.service import reserve_port
from poolkeeper.standalone import files
from poolkeeper.standalone.report import SUPERVISOR, SupervisorReport, installed_code

_POLL = 0.1
_START_TIMEOUT = 240.0
_STOP_TIMEOUT = 60.0


async def start(home: Home, port: int | None, announce: Callable[[str], None]) -> bool:
    """Returns False if everything was running already."""
    files.make_private(home)
    async with _one_command_at_a_time(home):
        report = SupervisorReport.read(home)
        if home.is_up():
            _require_this_host(home, report)
            reason = _why_restart(report, port)
            if reason is None:
                await _wait_until_ready(home)
                return False
            announce(f"Starting again, since {reason}")
        # Whatever can fail comes before anything is stopped.
        if full := home.why_disk_is_full():
            raise SandboxError(full)
        binaries = await programs.install(programs.CONTROL_PLANE, announce)
        if port and port != report.port:
            _require_free(port)
        await _stop_all(home)
        SupervisorReport(code=installed_code(), port=port or _free_port_like(report.port)).write(home)
        if port:
            _require_free(port)
        files.link_kubectl(home, binaries)
        _spawn_supervisor(home, binaries)
        await _wait_until_ready(home)
        return True


async def stop(home: Home) -> None:
    if not home.control_plane.exists():
        return
    async with _one_command_at_a_time(home):
        if home.is_up():
            _require_this_host(home, SupervisorReport.read(home))
        await _stop_all(home)
        # An operator that was killed has left its tasks running.
        await asyncio.to_thread(end_all_leftovers, home.state_dir)


@contextlib.asynccontextmanager
async def _one_command_at_a_time(home: Home) -> AsyncIterator[None]:
    with (home.control_plane / "command.lock").open("a") as lock:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await asyncio.sleep(_POLL)
        yield


def _require_this_host(home: Home, report: SupervisorReport) -> None:
    """Login nodes often share home folders. A laptop's name can change, though, so the process decides."""
    if report.host != socket.gethostname() and SUPERVISOR not in report.live_processes(home):
        raise SandboxError(f"poolkeeper is up for {home.path} on the machine {report.host}; run this command there")


def _why_restart(report: SupervisorReport, port: int | None) -> str | None:
    if report.code != installed_code():
        return "poolkeeper has been installed anew"
    if port and port != report.port:
        return "the port has changed"
    return report.problem


def _require_free(port: int) -> None:
    try:
        reserve_port(port)
    except OSError as error:
        advice = "choose another --port, or leave it out to get a free one"
        raise SandboxError(f"can't listen on {LOOPBACK}:{port}: {error.strerror}; {advice}") from None


def _free_port_like(last_port: int) -> int:
    """Prefers the last port, so that a program which waits for a job finds the API server again."""
    try:
        return reserve_port(last_port)
    except OSError:
        return reserve_port(0)


def _spawn_supervisor(home: Home, binaries: Path) -> None:
    """The supervisor inherits the lock, so there is no moment in which a second one could start."""
    with home.supervisor_lock.open("a") as lock, (home.logs / "supervisor.log").open("ab") as output:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.Popen(
            [sys.executable, "-P", "-m", "poolkeeper.standalone.supervisor", binaries],
            cwd=home.control_plane,
            env=os.environ | {"POOLKEEPER_HOME": str(home.path)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )


async def _wait_until_ready(home: Home) -> None:
    try:
        async with asyncio.timeout(_START_TIMEOUT):
            while True:
                is_up = home.is_up()
                report = SupervisorReport.read(home)
                if report.problem or not is_up:
                    cause = report.problem or home.why_disk_is_full() or f"see {home.logs / 'supervisor.log'}"
                    raise SandboxError(f"poolkeeper could not start: {cause}")
                if report.all_run(home):
                    return
                await asyncio.sleep(_POLL)
    except TimeoutError:
        raise SandboxError(f"poolkeeper was not ready in {_START_TIMEOUT:g} s; see the logs in {home.logs}") from None


async def _stop_all(home: Home) -> None:
    """Asks the supervisor to stop, and then kills whatever is left, such as the programs of one that was killed."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_STOP_TIMEOUT):
            while home.is_up():
                # A supervisor that has only just started is not in the report yet. It ignores further requests.
                if supervisor := SupervisorReport.read(home).live_processes(home).get(SUPERVISOR):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        supervisor.terminate()
                await asyncio.sleep(_POLL)
    while left := SupervisorReport.read(home).live_processes(home):
        for process in left.values():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        await asyncio.sleep(_POLL)
    if home.is_up():
        raise SandboxError(f"a process still holds {home.supervisor_lock}; end it, and run the command again")
