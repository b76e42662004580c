"""What Batch's agent does on one VM: it pulls images, mounts volumes and starts runnables."""

import asyncio
import hashlib
import shlex
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from poolkeeper.backends.local.engine import ContainerError
from poolkeeper.sandbox.commands import run_command
from poolkeeper.sandbox.containers import Container, require_bind_sources
from poolkeeper.sandbox.google import volumes
from poolkeeper.sandbox.google.behaviour import EmulatorState
from poolkeeper.sandbox.google.wire import Message

CANNOT_START = 127


class Agent:
    """Batch's agent on one VM. It runs each runnable in a container if there is an engine, or else on the host."""

    def __init__(self, emulator_state: EmulatorState, instance_id: int) -> None:
        self._emulator_state = emulator_state
        self._root = emulator_state.folder.absolute() / "vms" / str(instance_id)
        self._pulled_at: dict[str, float] = {}

    def pull(self, runnable: Message) -> float:
        """Return how many real seconds the runnable has to wait for its image, which a VM pulls only once."""
        if not runnable.HasField("container"):
            return 0
        now = time.monotonic()
        seconds = self._emulator_state.real_seconds(self._emulator_state.behaviour.image_pull_seconds)
        pulled_at = self._pulled_at.setdefault(runnable.container.image_uri, now + seconds)
        return max(0, pulled_at - now)

    async def run(
        self,
        runnable: Message,
        position: int,
        task_volumes: Sequence[Message],
        env: dict[str, str],
        folder: Path,
        send_sigterm: asyncio.Event,
    ) -> int:
        try:
            if runnable.HasField("container"):
                container = _container(runnable.container, task_volumes)
                require_bind_sources(container.options, lambda path: self._as_mounted(path, task_volumes) or Path(path))
                if self._emulator_state.engine:
                    for volume in task_volumes:
                        volumes.mount(volume, self._emulator_state.folder.absolute(), self._root)
                    return await self._emulator_state.engine.run(container, env, folder, self._root)
            argv = _host_command(runnable, position, folder)
            temporary = self._root / "tmp"
            temporary.mkdir(parents=True, exist_ok=True)
            env = {name: self._with_host_path(value, runnable, task_volumes) for name, value in env.items()}
            if self._emulator_state.behaviour.real_mounts:
                buckets = volumes.buckets(task_volumes, self._emulator_state.folder.absolute(), self._root)
                env = await self._emulator_state.mounts.redirect(self._root.name, buckets, env)
            if not argv:
                return CANNOT_START
            return await run_command(argv, {"TMPDIR": str(temporary)} | env, folder, send_sigterm)
        except ContainerError as error:
            (folder / "stderr.txt").write_text(f"{error}\n")
            return CANNOT_START
        except (OSError, ValueError):
            return CANNOT_START

    def on_host(self, vm_path: str, task_volumes: Sequence[Message]) -> Path | None:
        return volumes.on_host(vm_path, task_volumes, self._emulator_state.folder.absolute(), self._root)

    def _with_host_path(self, value: str, runnable: Message, task_volumes: Sequence[Message]) -> str:
        """A process on the host has no mounts, so change a path inside a volume to the folder behind that volume."""
        vm_path = volumes.on_vm(value, runnable, task_volumes)
        if vm_path and (host_path := self._as_mounted(vm_path, task_volumes)):
            return str(host_path)
        return value

    def _as_mounted(self, vm_path: str, task_volumes: Sequence[Message]) -> Path | None:
        storage = (
            self._root if self._emulator_state.behaviour.mounts_are_empty else self._emulator_state.folder.absolute()
        )
        return volumes.on_host(vm_path, task_volumes, storage, self._root)

    def pull_progress(self, runnable: Message) -> str:
        """Return what Docker prints while it pulls the image, or "" if this runnable doesn't have to pull it."""
        image = runnable.container.image_uri
        if not image or image in self._pulled_at or not self._emulator_state.behaviour.image_pull_seconds:
            return ""
        digest = hashlib.sha256(image.encode()).hexdigest()
        name, _, tag = image.partition(":")
        layer = (f"{digest[:12]}: {step}" for step in ("Pulling fs layer", "Download complete", "Pull complete"))
        start = (f"Unable to find image '{image}' locally", f"{tag or 'latest'}: Pulling from {name}")
        return "\n".join([*start, *layer, f"Digest: sha256:{digest}", f"Status: Downloaded newer image for {image}\n"])

    def erase_disk(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)


def _container(container: Message, task_volumes: Sequence[Message]) -> Container:
    options = ["--entrypoint", container.entrypoint] if container.entrypoint else []
    for bind in volumes.binds(container, task_volumes):
        options += ["--volume", bind]
    # With image streaming, Batch ignores the options.
    if not container.enable_image_streaming:
        options += shlex.split(container.options)
    return Container(container.image_uri, options, list(container.commands))


def _host_command(runnable: Message, position: int, folder: Path) -> list[str]:
    container = runnable.container
    script = runnable.script
    if runnable.HasField("container"):
        if container.entrypoint:
            return [container.entrypoint, *container.commands]
        return list(container.commands)
    path = folder / (script.path or f"script-{position}")
    if script.text:
        path.write_text(script.text)
    first_line = path.read_text().split("\n")[0]
    interpreter = first_line[2:].strip().split(maxsplit=1) if first_line.startswith("#!") else ["/bin/sh"]
    return [*interpreter, str(path)]
