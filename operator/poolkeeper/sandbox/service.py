"""Starts and stops the programs that the sandbox and `poolkeeper up` run in the background."""

import asyncio
import atexit
import contextlib
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import aiohttp

from poolkeeper.sandbox.certificates import LOOPBACK
from poolkeeper.sandbox.programs import SandboxError

_START_TIMEOUT = 90.0
# This script sets PR_SET_PDEATHSIG and execs the program, so the kernel kills the program if the sandbox dies first.
_TIED_TO_PARENT = """\
import ctypes, os, sys
if sys.platform == "linux":
    ctypes.CDLL(None).prctl(1, 9)
os.execvp(sys.argv[1], sys.argv[1:])
"""


def free_ports(count: int) -> list[int]:
    return [reserve_port(0) for _ in range(count)]


def reserve_port(port: int) -> int:
    """Returns the port, or any free one for 0. Raises OSError if a server listens there.

    On Linux the port stays reserved until this process ends, so that no connection takes it meanwhile. Linux lets a
    server with SO_REUSEADDR listen on a port that is bound, as long as nothing else listens there.
    """
    with contextlib.ExitStack() as stack:
        reservation = stack.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((LOOPBACK, port))
        if sys.platform == "linux":
            atexit.register(stack.pop_all().close)
        return int(reservation.getsockname()[1])


class Service:
    """A child process, such as etcd or the operator, whose output goes to a log file."""

    def __init__(self, argv: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None) -> None:
        self.log = log
        self._argv = argv
        self._env = env
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-IS", "-c", _TIED_TO_PARENT, *self._argv],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def check(self) -> None:
        if not self.running:
            last_line = self.log.read_text(errors="replace").strip().split("\n")[-1]
            raise SandboxError(f"{self.log.stem} stopped: {last_line[:300]} (see {self.log})")

    async def wait_for(self, session: aiohttp.ClientSession, url: str, also_running: "Service | None" = None) -> None:
        """Wait until the URL answers 200. Raise SandboxError if that takes too long, or if either process exits."""
        try:
            async with asyncio.timeout(_START_TIMEOUT):
                while True:
                    if also_running:
                        also_running.check()
                    self.check()
                    with contextlib.suppress(aiohttp.ClientError):
                        async with session.get(url) as response:
                            if response.status == 200:
                                return
                    await asyncio.sleep(0.1)
        except TimeoutError:
            raise SandboxError(f"{self.log.stem} was not ready in {_START_TIMEOUT:g} s (see {self.log})") from None

    async def stop(self, stop_signal: signal.Signals = signal.SIGTERM, grace_seconds: float = 15.0) -> None:
        if self.process is None:
            return
        self.process.send_signal(stop_signal)
        try:
            await asyncio.to_thread(self.process.wait, grace_seconds)
        except subprocess.TimeoutExpired:
            self.process.kill()
            await asyncio.to_thread(self.process.wait)
