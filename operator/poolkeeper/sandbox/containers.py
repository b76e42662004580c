"""Runs an emulated task in a container, with podman or docker."""

import asyncio
import itertools
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from poolkeeper.sandbox.commands import run_command
from poolkeeper.sandbox.programs import SandboxError

_PROGRAMS = ("podman", "docker")
_CALL_TIMEOUT = 120.0
_PULL_TIMEOUT = 1800.0
# The clients refuse a longer line in a file of variables.
_LONGEST_LINE = 60_000
_ADVICE = re.compile(r"--help|^Usage:")
_BIND_SOURCE = re.compile(r"\bsource=(/[^,]*)")
LABEL = "dev.poolkeeper.sandbox"
# A container must outlast its process, to say whether that ever started.
_ALWAYS = ("--network=none", "--rm=false", "--stop-timeout=0")
_LIMITS = ("--memory", "--memory-swap", "-m", "--cpus")


class ContainerError(Exception):
    """The engine could not create or start a container."""


class _NotStarted(ContainerError):
    pass


@dataclass(frozen=True)
class Container:
    image: str
    # Of `docker create`, as the cloud's agent would pass them.
    options: Sequence[str]
    # What follows the image.
    arguments: Sequence[str]


class Engine:
    def __init__(self, program: str) -> None:
        self.program = program

    @classmethod
    async def find(cls) -> "Engine":
        """The first of podman and docker that works."""
        faults = []
        for program in filter(None, map(shutil.which, _PROGRAMS)):
            try:
                await cls(program).call("info")
                return cls(program)
            except ContainerError as error:
                faults.append(f"{program} doesn't work: {error}")
        raise SandboxError(f"containers need podman or docker: {'; '.join(faults) or 'neither is on the PATH'}")

    async def run(self, container: Container, env: Mapping[str, str], folder: Path, host_root: Path) -> int:
        """Return the exit code. Output goes to stdout.txt and stderr.txt in `folder`.

        `host_root` stands for the VM's root in the sources of volumes. Cancelling ends and removes the container.
        """
        folder.mkdir(parents=True, exist_ok=True)
        for stream in ("stdout.txt", "stderr.txt"):
            (folder / stream).write_bytes(b"")
        await self._fetch(container.image)
        unlimited = replace(container, options=list(_without_limits(container.options)))
        try:
            return await self._run(container, env, folder, host_root)
        except _NotStarted:
            if len(unlimited.options) == len(container.options):
                raise
        # Without the cgroups for a limit, docker ignores it, but podman may refuse to start.
        return await self._run(unlimited, env, folder, host_root)

    async def _run(self, container: Container, env: Mapping[str, str], folder: Path, host_root: Path) -> int:
        name = f"poolkeeper-{uuid.uuid4().hex}"
        # A client that is killed half way can leave a container that nothing removes.
        creation = asyncio.create_task(self._create(name, container, env, host_root))
        try:
            await asyncio.shield(creation)
            # The client's warnings would pass for the task's.
            await run_command([self.program, "--log-level=error", "start", "--attach", name], os.environ, folder)
            state = json.loads(await self.call("inspect", "--format={{json .State}}", name))
        finally:
            await _despite_cancelling(asyncio.create_task(self._remove(name, creation)))
        if state["Status"] not in ("exited", "stopped"):
            raise _NotStarted(state["Error"] or _last_line(folder / "stderr.txt"))
        return int(state["ExitCode"])

    async def call(self, *arguments: str, env: Mapping[str, str] | None = None, timeout: float = _CALL_TIMEOUT) -> str:
        """Run the engine's client, and return what it printed."""
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            try:
                async with asyncio.timeout(timeout):
                    code = await run_command([self.program, *arguments], env or os.environ, folder)
            except TimeoutError:
                raise ContainerError(f"{self.program} {arguments[0]} took more than {timeout:g} s") from None
            except (OSError, ValueError) as error:
                raise ContainerError(str(error)) from None
            if code:
                raise ContainerError(_last_line(folder / "stderr.txt"))
            return (folder / "stdout.txt").read_text()

    async def _fetch(self, image: str) -> None:
        """Apart from creating, since a pull is slow and may be cancelled."""
        try:
            await self.call("image", "inspect", "--", image)
        except ContainerError:
            await self.call("pull", "--quiet", "--", image, timeout=_PULL_TIMEOUT)

    async def _create(self, name: str, container: Container, env: Mapping[str, str], host_root: Path) -> None:
        # podman would add the host's proxies. Creating needs none, since the image is here.
        client = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        # A file can't hold every value, and the client itself obeys what it inherits. So it inherits only the rest.
        inherited = {key: value for key, value in env.items() if not _fits_a_line(value)}
        if clashes := inherited.keys() & client.keys():
            raise ContainerError(f"{min(clashes)} must be one line, since the engine's client reads it too")
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            file.writelines(f"{key}={value}\n" for key, value in env.items() if key not in inherited)
            file.flush()
            variables = [f"--env-file={file.name}", *(f"--env={key}" for key in inherited)]
            options = _rooted(container.options, host_root)
            ours = [f"--name={name}", f"--label={LABEL}", *_ALWAYS]
            arguments = [*variables, *options, *ours, "--", container.image, *container.arguments]
            await self.call("create", *arguments, env=client | inherited)

    async def _remove(self, name: str, creation: asyncio.Task[None]) -> None:
        await asyncio.wait([creation])
        if not creation.cancelled() and creation.exception() is None:
            await self.call("rm", "--force", "--volumes", name)


async def _despite_cancelling(task: asyncio.Task[None]) -> None:
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
    task.result()


def _fits_a_line(value: str) -> bool:
    return "\n" not in value and "\r" not in value and len(value.encode()) < _LONGEST_LINE


def _last_line(file: Path) -> str:
    """Less the advice to read the help, with which the clients end."""
    lines = [
        line for line in file.read_text(errors="replace").splitlines() if line.strip() and not _ADVICE.search(line)
    ]
    return lines[-1] if lines else "it gave no reason"


def _without_limits(options: Sequence[str]) -> Iterator[str]:
    remaining = iter(options)
    for option in remaining:
        if option in _LIMITS:
            next(remaining, None)
        elif option.split("=")[0] not in _LIMITS:
            yield option


def _rooted(options: Sequence[str], host_root: Path) -> Iterator[str]:
    remaining = iter(options)
    for option in remaining:
        if option in ("-v", "--volume"):
            yield _volume(next(remaining, ""), host_root)
        elif option == "--mount":
            yield _mount(next(remaining, ""), host_root)
        elif option.startswith(("-v", "--volume=")):
            yield _volume(option.removeprefix("--volume").removeprefix("-v").removeprefix("="), host_root)
        else:
            yield option


def require_bind_sources(options: Sequence[str], on_host: Callable[[str], Path]) -> None:
    """Docker makes the missing source of a `--volume`, but not that of a `--mount`."""
    for option, value in itertools.pairwise(options):
        found = _BIND_SOURCE.search(value) if option == "--mount" else None
        if found and not on_host(os.path.normpath(found[1])).exists():
            message = f'invalid mount config for type "bind": bind source path does not exist: {found[1]}'
            raise ContainerError(message)


def _mount(mount: str, host_root: Path) -> str:
    return "--mount=" + _BIND_SOURCE.sub(lambda found: f"source={_below(host_root, found[1])}", mount)


def _below(host_root: Path, path: str) -> Path:
    return host_root.joinpath(*PurePosixPath(os.path.normpath(path)).parts[1:]).resolve()


def _volume(volume: str, host_root: Path) -> str:
    source, colon, rest = volume.partition(":")
    if not colon or not source.startswith("/"):
        return f"--volume={volume}"
    path = _below(host_root, source)
    try:
        for folder in [each for each in (*reversed(path.parents), path) if not each.exists()]:
            folder.mkdir(exist_ok=True)
            # In a mounted bucket, a new folder shows the same mode as all others.
            folder.chmod(folder.parent.stat().st_mode & 0o777 | 0o755)
    except OSError as error:
        raise ContainerError(f"can't make {source} for a volume: {error.strerror}") from None
    return f"--volume={path}:{rest}"
