"""Runs one try of one task: its runnables in turn, with their timeouts."""

import asyncio
import contextlib
import math
from collections.abc import Collection
from pathlib import Path

from google.cloud import batch_v1

from poolkeeper.sandbox.commands import SECONDS_AFTER_WARNING
from poolkeeper.sandbox.google.agent import CANNOT_START, Agent
from poolkeeper.sandbox.google.job import EmulatedJob
from poolkeeper.sandbox.google.wire import Message
from poolkeeper.sandbox.google.wording import TIMED_OUT, UNKNOWN_FAILURE


class Attempt:
    """One try of a task on a VM. A timeout, the loss of the VM or the end of the job can stop it early."""

    def __init__(self, job: EmulatedJob, agent: Agent, index: int, retry: int) -> None:
        self.index = index
        self.retry = retry
        self._job = job
        self._agent = agent
        self._spec = job.group.task_spec
        self._stopped: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._send_sigterm = asyncio.Event()

    def stop(self, exit_code: int) -> None:
        if not self._stopped.done():
            self._stopped.set_result(exit_code)

    async def pause(self, seconds: float) -> int:
        """Return 0 once the time has passed, or the exit code that stopped the attempt."""
        if seconds > 0:
            await asyncio.wait([self._stopped], timeout=seconds)
        return self._stopped.result() if self._stopped.done() else 0

    async def run(self) -> int:
        """Return the task's exit code, and only once all its processes have ended."""
        limit = _seconds(self._spec.max_run_duration)
        timer = None
        if limit:
            timer = asyncio.get_running_loop().call_later(limit, self.stop, TIMED_OUT)
        try:
            environments = [self._environment(runnable) for runnable in self._spec.runnables]
        except KeyError:  # a secret that doesn't exist
            return UNKNOWN_FAILURE
        else:
            if self._job.emulator_state.behaviour.run_commands:
                return await self._run_runnables(environments)
            return await self._simulate(environments[-1])
        finally:
            if timer:
                timer.cancel()

    async def _simulate(self, environment: dict[str, str]) -> int:
        """Wait instead of running commands. Earlier runnables only pull images, and the last takes the task's time."""
        try:
            seconds = float(environment.get("EMULATED_SECONDS", self._job.emulator_state.behaviour.task_seconds))
        except ValueError:
            return CANNOT_START
        if not math.isfinite(seconds):
            return CANNOT_START
        *earlier, last = self._spec.runnables
        for runnable in earlier:
            await self.pause(self._agent.pull(runnable))
        seconds += self._agent.pull(last)
        limit = _seconds(last.timeout) or math.inf
        if stop_code := await self.pause(min(seconds, limit)):
            return stop_code
        return TIMED_OUT if seconds > limit else 0

    async def _run_runnables(self, environments: list[dict[str, str]]) -> int:
        folder = self._job.emulator_state.folder.absolute() / self._job.id / str(self.index)
        first_error = 0
        background: dict[asyncio.Task[int], Message] = {}
        for position, runnable in enumerate(self._spec.runnables):
            if self._stopped.done():
                first_error = self._stopped.result()
                break
            if first_error and not runnable.always_run:
                continue
            process = asyncio.create_task(self._run_one(runnable, position, environments[position], folder))
            if runnable.background:
                background[process] = runnable
            elif code := await self._finish(process, runnable):
                first_error = first_error or code
        background_codes = [
            process.result()
            for process, runnable in background.items()
            if process.done() and not runnable.ignore_exit_status
        ]
        await _kill(background)
        return next(filter(None, [first_error, *background_codes]), 0)

    async def _run_one(self, runnable: Message, position: int, env: dict[str, str], folder: Path) -> int:
        log = self._job.task_logs[self.index]
        since_ns = log.end_ns
        try:
            if progress := self._agent.pull_progress(runnable):
                with log.capturing(folder, position):
                    (folder / "stderr.txt").write_text(progress)
            await asyncio.sleep(self._agent.pull(runnable))
            with log.capturing(folder, position):
                return await self._agent.run(runnable, position, self._spec.volumes, env, folder, self._send_sigterm)
        except OSError:
            return CANNOT_START
        finally:
            self._write_log_files(since_ns)

    def _write_log_files(self, since_ns: int) -> None:
        """Write to the job's logs path. This waits for a runnable's end, since a bucket may not show an open file."""
        job = self._job
        policy = self._job.logs_policy
        if policy.destination == batch_v1.LogsPolicy.Destination.PATH and policy.logs_path.endswith("/"):
            with contextlib.suppress(OSError):
                if folder := self._agent.on_host(policy.logs_path, self._spec.volumes):
                    job.task_logs[self.index].write_files(folder, job.task_id(self.index), since_ns)

    async def _finish(self, process: asyncio.Task[int], runnable: Message) -> int:
        timeout = _seconds(runnable.timeout) or None
        await asyncio.wait([process, self._stopped], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if process.done():
            return 0 if runnable.ignore_exit_status else process.result()
        timed_out = await self.pause(0) in (0, TIMED_OUT)
        if timed_out and self._job.emulator_state.behaviour.warns_at_time_limit:
            self._send_sigterm.set()
            await asyncio.wait([process], timeout=SECONDS_AFTER_WARNING)
            self._send_sigterm = asyncio.Event()
        await _kill([process])
        if stop_code := await self.pause(0):
            return stop_code
        return 0 if runnable.ignore_exit_status else TIMED_OUT

    def _environment(self, runnable: Message) -> dict[str, str]:
        job = self._job
        task_environment = self._job.group.task_environments[self.index : self.index + 1]
        variables = dict(self._spec.environments)
        for layer in (self._spec.environment, *task_environment, runnable.environment):
            variables.update(layer.variables)
            variables.update({name: job.emulator_state.secrets[path] for name, path in layer.secret_variables.items()})
        return variables | {
            "BATCH_JOB_ID": job.id,
            "BATCH_JOB_UID": job.uid,
            "BATCH_TASK_INDEX": str(self.index),
            "BATCH_TASK_COUNT": str(job.group.task_count),
            "BATCH_TASK_RETRY_ATTEMPT": str(self.retry),
        }


def _seconds(duration: Message) -> float:
    return float(duration.seconds + duration.nanos / 1e9)


async def _kill(processes: Collection[asyncio.Task[int]]) -> None:
    if not processes:
        return
    for process in processes:
        process.cancel()
    await asyncio.wait(processes)
