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
from pathlib import Path

from poolkeeper.sandbox.commands import run_command
from poolkeeper.sandbox.programs import SandboxError

_PROGRAMS = ("podman", "docker")
_CALL_TIMEOUT = 120.0
_PULL_TIMEOUT = 1800.0
# podman and docker refuse a longer line in an --env-file.
_LONGEST_LINE = 60_000
_USAGE_HINT = re.compile(r"--help|^Usage:")
_BIND_SOURCE = re.compile(r"\bsource=(/[^,]*)")
LABEL = "dev.poolkeeper.sandbox"
# A container is kept after its process exits, so that `inspect` can tell whether the process ever started.
_FIXED_OPTIONS = ("--network=none", "--rm=false", "--stop-timeout=0")
_LIMIT_OPTIONS = ("--memory", "--memory-swap", "-m", "--cpus")


class ContainerError(Exception):
    """The engine could not create or start a container."""


class _NotStarted(ContainerError):
    pass


@dataclass(frozen=True)
class Container:
    """The image, options and arguments from which a task's container is created."""

    image: str
    # The options of `docker create`, as the cloud's agent would pass them.
    options: Sequence[str]
    # The words that follow the image on the command line.
    arguments: Sequence[str]


class Engine:
    """Runs containers through the command-line client of podman or docker."""

    def __init__(self, program: str) -> None:
        self.program = program

    @classmethod
    async def find(cls) -> "Engine":
        """Return podman if it works, or else docker."""
        errors = []
        for program in filter(None, map(shutil.which, _PROGRAMS)):
            try:
                await cls(program).call("info")
                return cls(program)
            except ContainerError as error:
                errors.append(f"{program} doesn't work: {error}")
        raise SandboxError(f"containers need podman or docker: {'; '.join(errors) or 'neither is on the PATH'}")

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
            # The log level keeps the client's own warnings out of the task's stderr.
            await run_command([self.program, "--log-level=error", "start", "--attach", name], os.environ, folder)
            state = json.loads(await self.call("inspect", "--format={{json .State}}", name))
        finally:
            await _finish_despite_cancellation(asyncio.create_task(self._remove(name, creation)))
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
        """Pull a missing image. This is separate from `create`, since a pull is slow and may be cancelled."""
        try:
            await self.call("image", "inspect", "--", image)
        except ContainerError:
            await self.call("pull", "--quiet", "--", image, timeout=_PULL_TIMEOUT)

    async def _create(self, name: str, container: Container, env: Mapping[str, str], host_root: Path) -> None:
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
            options = _rooted(container.options, host_root)
            own_options = [f"--name={name}", f"--label={LABEL}", *_FIXED_OPTIONS]
            arguments = [*variables, *options, *own_options, "--", container.image, *container.arguments]
            await self.call("create", *arguments, env=client_env | inherited)

    async def _remove(self, name: str, creation: asyncio.Task[None]) -> None:
        await asyncio.wait([creation])
        if not creation.cancelled() and creation.exception() is None:
            await self.call("rm", "--force", "--volumes", name)


async def _finish_despite_cancellation(task: asyncio.Task[None]) -> None:
    """Wait for the task to finish even if the caller is cancelled, and only then raise the cancellation."""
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
    """Return the last line of a client's errors, skipping the hint to read --help that the clients end with."""
    lines = [
        line for line in file.read_text(errors="replace").splitlines() if line.strip() and not _USAGE_HINT.search(line)
    ]
    return lines[-1] if lines else "it gave no reason"


def _without_limits(options: Sequence[str]) -> Iterator[str]:
    remaining = iter(options)
    for option in remaining:
        if option in _LIMIT_OPTIONS:
            next(remaining, None)
        elif option.split("=")[0] not in _LIMIT_OPTIONS:
            yield option


def _rooted(options: Sequence[str], host_root: Path) -> Iterator[str]:
    """Yield the options, with the source of each volume and bind mount moved under `host_root`."""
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
    """Fail if the source of a `--mount` is missing, as Docker does. Docker creates that of a `--volume`."""
    for option, value in itertools.pairwise(options):
        if option != "--mount":
            continue
        found = _BIND_SOURCE.search(value)
        if found and not on_host(os.path.normpath(found[1])).exists():
            message = f'invalid mount config for type "bind": bind source path does not exist: {found[1]}'
            raise ContainerError(message)


def _mount(mount: str, host_root: Path) -> str:
    return "--mount=" + _BIND_SOURCE.sub(lambda found: f"source={path_below(host_root, found[1]).resolve()}", mount)


def path_below(root: Path, path: str) -> Path:
    """Return where a VM's path lies under the folder that stands for its root. A `..` can't climb out."""
    return root / os.path.normpath(f"/{path}").lstrip("/")


def _volume(volume: str, host_root: Path) -> str:
    source, colon, rest = volume.partition(":")
    if not colon or not source.startswith("/"):
        return f"--volume={volume}"
    path = path_below(host_root, source).resolve()
    try:
        missing = [folder for folder in (*reversed(path.parents), path) if not folder.exists()]
        for folder in missing:
            folder.mkdir(exist_ok=True)
            # In a mounted bucket, a new folder shows the same mode as all others.
            folder.chmod(folder.parent.stat().st_mode & 0o777 | 0o755)
    except OSError as error:
        raise ContainerError(f"can't make {source} for a volume: {error.strerror}") from None
    return f"--volume={path}:{rest}"
