"""The operator of a sandbox, which a test can stop, kill and start with other settings."""

import contextlib
import os
import signal
import sys

from poolkeeper.sandbox.service import Service
from tests.support import shifted_calendar


class Operator:
    """The real `poolkeeper run`, as a process."""

    def __init__(self, sandbox):
        self._sandbox, self._service, self._env = sandbox, None, None
        self.log = sandbox.folder / "operator.log"

    @property
    def pid(self):
        return self._service.process.pid

    async def start(self, **env):
        """Replaces an operator that runs with other variables."""
        if self._service and self._service.running and env == self._env:
            return
        await self.stop()
        self._service, self._env = self._sandbox.operator(env), env
        if shifted_calendar.DAYS_FILE_VARIABLE in env:
            argv = [sys.executable, "-P", shifted_calendar.__file__, "run"]
            self._service = Service(argv, self.log, os.environ | self._sandbox.env | env)
        await self._sandbox.start_operator(self._service)

    @contextlib.asynccontextmanager
    async def serving(self, open_namespace):
        """Afterwards everything in the namespace must delete cleanly, with no traceback in the log."""
        await self.start()
        logged = self.log.stat().st_size
        namespace = await open_namespace()
        yield namespace
        self._sandbox.azure.reset()
        self._sandbox.google.reset()
        await self.start()
        await namespace.empty()
        log = self.log.read_bytes()[logged:].decode()
        print(log)
        assert "Traceback" not in log

    async def stop(self, number=signal.SIGTERM):
        if self._service:
            await self._service.stop(number)

    async def kill(self):
        await self.stop(signal.SIGKILL)
