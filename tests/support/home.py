"""A user with an empty home folder, who runs `poolkeeper up`."""

import asyncio
import contextlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from poolkeeper.home import Home
from poolkeeper.sandbox import programs
from poolkeeper.standalone import control
from poolkeeper.standalone.report import SupervisorReport
from tests.support.cluster import eventually


class User:
    def __init__(self, folder, env, programs_folder):
        self.folder = folder
        self.home = Home(folder / ".poolkeeper")
        inherited = {name: value for name, value in os.environ.items() if name not in ("KUBECONFIG", "POOLKEEPER_HOME")}
        path = os.pathsep.join([str(programs_folder), os.environ["PATH"]])
        # The downloaded programs are shared, since tests may not reach beyond loopback.
        own = {"HOME": str(folder), "XDG_CACHE_HOME": str(programs.cache_dir().parent), "PATH": path, "LC_ALL": "C"}
        self.env = inherited | own | env

    async def shell(self, command, status=0, **env):
        """Returns output and errors together."""
        process = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-ec", command),
            cwd=self.folder,
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        output = (await process.communicate())[0].decode()
        assert process.returncode == status and "Traceback" not in output, f"{command}\n{output}"
        return output

    async def job(self, name):
        return json.loads(await self.shell(f"poolkeeper status {shlex.quote(name)} --json 2>/dev/null"))

    async def until_job(self, name, holds):
        seen = []

        async def probe():
            seen.append(await self.job(name))
            return holds(seen[-1])

        await eventually(probe, lambda: str(seen[-1]))

    async def kubectl(self, arguments):
        return await self.shell(f".poolkeeper/bin/kubectl --kubeconfig .poolkeeper/kubeconfig {arguments}")

    @property
    def processes(self):
        return SupervisorReport.read(self.home).live_processes(self.home)


@contextlib.asynccontextmanager
async def new_user(folder, env=None, programs_folder=Path(sys.executable).parent):
    folder.mkdir(exist_ok=True)
    user = User(folder, env or {}, programs_folder)
    try:
        yield user
    finally:
        await control.stop(user.home)
    for log in ("operator.log", "supervisor.log"):
        if (user.home.logs / log).exists():
            assert "Traceback" not in (user.home.logs / log).read_text()


def cloud_endpoints(sandbox):
    """The variables that point an operator at the sandbox's emulators, but not at its cluster."""
    ours = ("POOLKEEPER_AZURE_", "POOLKEEPER_GOOGLE_", "POOLKEEPER_CLOUD_")
    return {name: value for name, value in sandbox.env.items() if name.startswith(ours)}
