"""Runs an emulated task in a container, with podman or docker."""

import asyncio
import itertools
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from poolkeeper.backends.local.engine import ContainerEngine, ContainerError, last_error_line
from poolkeeper.sandbox.commands import run_command

_BIND_SOURCE = re.compile(r"\bsource=(/[^,]*)")
_EMPTY_VOLUME = re.compile(r"--mount=type=volume,(?P<target>target=[^,]*),volume-nocopy")
LABEL = "dev.poolkeeper.sandbox"
_LIMIT_OPTIONS = ("--memory", "--memory-swap", "-m", "--cpus")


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


class Engine(ContainerEngine):
    """Runs containers as a cloud's VM would, but with no network, and with a folder in place of the VM's root."""

    async def run(self, container: Container, env: Mapping[str, str], folder: Path, host_root: Path) -> int:
        """Return the exit code. Output goes to stdout.txt and stderr.txt in `folder`.

        `host_root` stands for the VM's root in the sources of volumes. Cancelling ends and removes the container.
        """
        folder.mkdir(parents=True, exist_ok=True)
        for stream in ("stdout.txt", "stderr.txt"):
            (folder / stream).write_bytes(b"")
        await self.fetch(container.image)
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
        options = [*_rooted(container.options, host_root), f"--label={LABEL}", "--network=none"]
        volumes = folder / name
        if Path(self.program).name == "podman":
            options = list(_with_folders_for_volumes(options, volumes))
        # A client that is killed half way can leave a container that nothing removes.
        creation = asyncio.create_task(self.create(name, container.image, options, container.arguments, env))
        try:
            await asyncio.shield(creation)
            await run_command(self.start_command(name), os.environ, folder)
            code = await self.exit_code(name)
        finally:
            await _finish_despite_cancellation(asyncio.create_task(self._remove(name, creation)))
            shutil.rmtree(volumes, ignore_errors=True)
        if code is None:
            raise _NotStarted(last_error_line((folder / "stderr.txt").read_text(errors="replace")))
        return code

    async def _remove(self, name: str, creation: asyncio.Task[None]) -> None:
        await asyncio.wait([creation])
        if not creation.cancelled() and creation.exception() is None:
            await self.remove(name)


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


def _with_folders_for_volumes(options: Sequence[str], parent: Path) -> Iterator[str]:
    """podman lacks Docker's volume-nocopy, and gives a new volume to the container's user. Docker leaves it to root."""
    for number, option in enumerate(options):
        if found := _EMPTY_VOLUME.fullmatch(option):
            source = parent / str(number)
            source.mkdir(mode=0o755, parents=True)
            yield f"--mount=type=bind,source={source.absolute()},{found['target']}"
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
