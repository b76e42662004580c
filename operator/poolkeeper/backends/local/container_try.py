"""Runs one try of one task in the image that its job names."""

import asyncio
import contextlib
import csv
import io
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor

from poolkeeper.backends.local.engine import ContainerEngine, ContainerError, last_error_line
from poolkeeper.backends.local.folder import JobFolder
from poolkeeper.backends.local.task import ProcessTry
from poolkeeper.clock import Clock
from poolkeeper.jobs import launcher
from poolkeeper.jobs.log_tails import LOG_TAIL_BYTES
from poolkeeper.jobs.task_events import Ended, Outcome, Started
from poolkeeper.planning.slices import Booking

JOB_LABEL = "dev.poolkeeper.job-uid"


class ContainerTry(ProcessTry):
    """Creates a try's container, and runs the engine's client as the try's process. The client passes signals on."""

    def __init__(
        self,
        booking: Booking,
        folder: JobFolder,
        clock: Clock,
        report: Callable[[Started], None],
        engine: ContainerEngine,
        storage_path: str,
    ) -> None:
        super().__init__(booking, folder, clock, report)
        self._engine = engine
        self._storage_path = storage_path
        self._name = f"poolkeeper-{uuid.uuid4().hex}"
        self._pull: asyncio.Task[None] | None = None

    async def run(self, env: Mapping[str, str], waiters: Executor) -> Ended | None:
        """Raises `ContainerError` if the engine could not start the task, or lost sight of it."""
        if not await self._has_image():
            return None
        self._folder.record_container(self._name, self._engine.program)
        try:
            await self._create(env)
            result = await super().run(os.environ, waiters)
            if result is None or result.outcome is Outcome.TIMEOUT:
                return result and result._replace(peak_memory=None)
            return await self._own_result(result)
        finally:
            # A container that can't be removed now keeps its record, and goes with the job.
            with contextlib.suppress(ContainerError):
                await self._engine.remove(self._name)
                self._folder.forget_container(self._name)

    async def _has_image(self) -> bool:
        """Returns False if the try is stopped meanwhile."""
        assert self.task.image
        if not self._ended_by_us:
            self._pull = asyncio.create_task(self._engine.fetch(self.task.image))
            await asyncio.wait([self._pull])
            if not self._pull.cancelled():
                self._pull.result()
        return not self._ended_by_us

    async def _create(self, env: Mapping[str, str]) -> None:
        assert self.task.image
        variables = dict(env)
        scratch_folders = await asyncio.to_thread(self._make_scratch_folders)
        devices = variables.pop("CUDA_VISIBLE_DEVICES", "") if self.booking.gpus else ""
        program, *arguments = super()._command()
        options = [
            f"--label={JOB_LABEL}={self.booking.snapshot.job.uid}",
            f"--entrypoint={program}",
            f"--user={self._user()}",
            # SELinux would keep the container out of the user's folders.
            "--security-opt=label=disable",
            *self._mount_options(scratch_folders),
            *self._gpu_options(devices),
        ]
        await self._engine.create(self._name, self.task.image, options, arguments, variables)

    def _user(self) -> str:
        """The task runs as the operator's user, so that it can write to the storage, and its files are that user's."""
        return "0:0" if self._engine.is_rootless else f"{os.getuid()}:{os.getgid()}"

    def _make_scratch_folders(self) -> dict[str, str]:
        """Returns the folder on the host for each scratch volume, by its path in the container."""
        folders = {}
        if paths := self.task.scratch_paths:
            parent = self._folder.new_scratch(self.booking.index, self.booking.attempt)
            for number, path in enumerate(paths):
                folders[path] = os.path.join(parent, str(number))
                os.mkdir(folders[path])
                # The task may switch to another user. The job's folder above keeps the host's other users out.
                os.chmod(folders[path], 0o777)
        return folders

    def _mount_options(self, scratch_folders: Mapping[str, str]) -> Iterator[str]:
        mounts = {path: (folder, False) for path, folder in scratch_folders.items()}
        mounts[self._storage_path] = (self._storage_path, False)
        for volume in self.task.shared_volumes:
            assert volume.host_path
            mounts[volume.mount_path] = (volume.host_path, volume.read_only)
        for target, (source, read_only) in mounts.items():
            fields = ["type=bind", f"source={source}", f"target={target}"]
            if read_only:
                fields.append("readonly")
            yield f"--mount={_as_csv(fields)}"

    def _gpu_options(self, devices: str) -> list[str]:
        if not devices:
            return []
        if os.path.basename(self._engine.program) == "docker":
            return [f"--gpus={_as_csv([f'device={devices}'])}"]
        return [f"--device=nvidia.com/gpu={device}" for device in devices.split(",")]

    def _command(self) -> list[str]:
        return self._engine.start_command(self._name)

    async def _own_result(self, clients_result: Ended) -> Ended:
        """The client has exit codes of its own, so only the engine can say how the task ended."""
        code = await self._engine.exit_code(self._name)
        tail = self._folder.read_log_tail(self.booking.index, self.booking.attempt, LOG_TAIL_BYTES) or b""
        text = tail.decode(errors="replace")
        if code is None:
            raise ContainerError(last_error_line(text))
        peaks = [int(kib) * 1024 for kib in launcher.PEAK_LINE.findall(text) if kib]
        outcome = Outcome.ERROR if code else Outcome.SUCCEEDED
        peak = peaks[-1] if peaks else None
        return clients_result._replace(outcome=outcome, exit_code=code, message="", peak_memory=peak)

    def sample_memory(self) -> None:
        """The client's memory is not the task's. As in a cloud, the launcher measures that."""

    def stop(self) -> None:
        super().stop()
        if self._pull:
            self._pull.cancel()


def _as_csv(fields: Sequence[str]) -> str:
    """Both clients read such an option as a row of CSV, so a path may hold a comma."""
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(fields)
    return row.getvalue()
