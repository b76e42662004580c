"""Runs the command-line client of podman or docker."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
import tempfile
from collections.abc import Mapping, Sequence
from typing import Self

from poolkeeper.backends.local import processes

_PROGRAMS = ("podman", "docker")
CALL_TIMEOUT = 120.0
_INFO_TIMEOUT = 30.0
_PULL_TIMEOUT = 1800.0
# podman and docker refuse a longer line in an --env-file.
_LONGEST_LINE = 60_000
_USAGE_HINT = re.compile(r"--help|^Usage:")
# How `info` of podman and of docker says that containers run in the user's own namespace.
_ROOTLESS = re.compile(r"rootless: true|^\s*rootless$", re.MULTILINE)
_HAS_REGISTRY = re.compile(r"(localhost|[^/]*[.:][^/]*)/")


class ContainerError(Exception):
    """The engine could not create or start a container."""


class ContainerEngine:
    """Creates and removes containers with podman or docker."""

    def __init__(self, program: str, is_rootless: bool = False) -> None:
        self.program = program
        self.is_rootless = is_rootless
        self._pull_locks: dict[str, asyncio.Lock] = {}

    @classmethod
    async def find(cls) -> Self:
        """Returns podman if it works, or else docker. Raises `ContainerError` if neither does."""
        errors = []
        for program in filter(None, map(shutil.which, _PROGRAMS)):
            try:
                info = await cls(program).call("info", timeout=_INFO_TIMEOUT)
                return cls(program, is_rootless=bool(_ROOTLESS.search(info)))
            except ContainerError as error:
                errors.append(f"{program} doesn't work: {error}")
        raise ContainerError("; ".join(errors) or "neither podman nor docker is on the PATH")

    async def call(self, *arguments: str, env: Mapping[str, str] | None = None, timeout: float = CALL_TIMEOUT) -> str:
        """Runs the client, and returns what it printed."""
        # A pipe would stay open in the helpers that podman leaves running.
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            try:
                client = await asyncio.create_subprocess_exec(
                    self.program,
                    *arguments,
                    env=env,
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=output,
                    stderr=errors,
                    start_new_session=True,
                )
            except (OSError, ValueError) as error:
                raise ContainerError(str(error)) from None
            try:
                async with asyncio.timeout(timeout):
                    code = await client.wait()
            except TimeoutError:
                raise ContainerError(f"{self.program} {arguments[0]} took more than {timeout:g} s") from None
            finally:
                if client.returncode is None:
                    processes.signal_group(client.pid, signal.SIGKILL)
            printed = errors if code else output
            printed.seek(0)
            text = printed.read().decode(errors="replace")
        if code:
            raise ContainerError(last_error_line(text))
        return text

    async def fetch(self, image: str) -> None:
        """Pulls a missing image. This is separate from `create`, since a pull is slow and may be cancelled."""
        async with self._pull_locks.setdefault(image, asyncio.Lock()):
            with contextlib.suppress(ContainerError):
                await self.call("image", "inspect", "--", image)
                return
            # Every cloud takes a short name from Docker Hub, whereas podman would ask which registry is meant.
            full_name = image if _HAS_REGISTRY.match(image) else f"docker.io/{image}"
            await self.call("pull", "--quiet", "--", full_name, timeout=_PULL_TIMEOUT)

    async def create(
        self, name: str, image: str, options: Sequence[str], arguments: Sequence[str], env: Mapping[str, str]
    ) -> None:
        """The variables may be secret, so none of them is put on a command line."""
        # podman would pass the host's proxies to the container. `create` needs no proxy, as the image is already here.
        client_env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        # An --env-file can't hold every value. The others go through the client's own environment, but only those,
        # because the client obeys the variables that it inherits.
        inherited = {key: value for key, value in env.items() if not _fits_a_line(value)}
        if clashes := inherited.keys() & client_env.keys():
            raise ContainerError(
                f"the value of {min(clashes)} has a line break or is too long, "
                "and podman or docker uses that variable too; shorten it to one line, or rename it"
            )
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            file.writelines(f"{key}={value}\n" for key, value in env.items() if key not in inherited)
            file.flush()
            variables = [f"--env-file={file.name}", *(f"--env={key}" for key in inherited)]
            # A container is kept after its process exits, so that `inspect` can tell whether the process ever started.
            own_options = [f"--name={name}", "--rm=false", "--stop-timeout=0"]
            words = [*variables, *options, *own_options, "--", image, *arguments]
            await self.call("create", *words, env=client_env | inherited)

    def start_command(self, name: str) -> list[str]:
        """The client prints the container's output, and passes signals on. The log level keeps its warnings out."""
        return [self.program, "--log-level=error", "start", "--attach", name]

    async def exit_code(self, name: str) -> int | None:
        """None if the container's process has not run to its end."""
        state = await self.call("inspect", "--format={{.State.Status}} {{.State.ExitCode}}", name)
        status, code = state.split()
        return int(code) if status in ("exited", "stopped") else None

    async def remove(self, name: str) -> None:
        await self.call(*removal_arguments(name))


def removal_arguments(name: str) -> list[str]:
    return ["rm", "--force", "--volumes", name]


def _fits_a_line(value: str) -> bool:
    return "\n" not in value and "\r" not in value and len(value.encode()) < _LONGEST_LINE


def last_error_line(errors: str) -> str:
    """The last line of a client's errors, without the hint to read --help that the clients end with."""
    lines = [line for line in errors.splitlines() if line.strip() and not _USAGE_HINT.search(line)]
    return lines[-1] if lines else "it gave no reason"
