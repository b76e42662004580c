"""Runs one try of one task as a process."""

import asyncio
import contextlib
import errno
import math
import os
import signal
import subprocess
from collections.abc import Callable, Mapping
from concurrent.futures import Executor

from poolkeeper.api.units import format_duration
from poolkeeper.backends.local import memory, processes
from poolkeeper.backends.local.folder import JobFolder
from poolkeeper.clock import Clock
from poolkeeper.jobs import launcher
from poolkeeper.jobs.task_events import Ended, Outcome, Place, Started
from poolkeeper.planning.slices import Booking

# Seconds between SIGTERM and SIGKILL.
GRACE = 5.0
_GROUP_POLL = 0.02
# These errors mean that the host is short of something, which is no fault of the task.
_HOST_ERRORS = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_FOLDER_ERRORS = (errno.ENOENT, errno.ENOTDIR, errno.EACCES)
_MOST_REPAIRS = 5
_SHELL = "/bin/sh"


class ProcessTry:
    """Starts a try's process in a session of its own, waits for it, and stops it at its timeout or on request."""

    def __init__(self, booking: Booking, folder: JobFolder, clock: Clock, report: Callable[[Started], None]) -> None:
        self.booking = booking
        self._folder = folder
        self._clock = clock
        self._report = report
        # `_pid` is set while the process runs, and `_session` until its escaped children have been ended.
        self._pid: int | None = None
        self._session: int | None = None
        self._timed_out = False
        self._peak_memory = 0
        # The task as it was when the try was booked. An edit applies only to later tries.
        self.task = booking.snapshot.task
        self._ended_by_us = False
        self._timers: list[asyncio.TimerHandle] = []
        self._grace_ends = -math.inf

    async def run(self, env: Mapping[str, str], waiters: Executor) -> Ended | None:
        """Returns the try's result, or None if it was stopped. Raises OSError if the host could not start it."""
        booking = self.booking
        loop = asyncio.get_running_loop()
        task = self.task
        index = booking.index
        if self._ended_by_us:
            return None
        process = self._spawn(env)
        if isinstance(process, Ended):
            return process
        self._pid = process.pid
        self._session = process.pid
        started = self._clock.now()
        self._report(Started(index, started))
        if task.timeout:
            self._timers.append(loop.call_later(task.timeout, self._time_out))
        try:
            self._folder.record_start(index, process.pid, started)
        except OSError:
            self.stop()
            raise
        finally:
            code = await self._wait(process, waiters)
            await self._clean_up(process.pid)
        result = self._result(code, started)
        if result is None:
            self._folder.record_stop(index, self._clock.now())
        return result

    async def _wait(self, process: "subprocess.Popen[bytes]", waiters: Executor) -> int:
        """Returns the exit code. `Popen.wait` would not say how much memory the process took."""
        _, status, usage = await asyncio.get_running_loop().run_in_executor(waiters, os.wait4, process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        self._peak_memory = max(self._peak_memory, memory.peak_at_exit(usage))
        return process.returncode

    def _result(self, code: int, started: float) -> Ended | None:
        outcome = Outcome.ERROR if code else Outcome.SUCCEEDED
        message = ""
        exit_code: int | None = code
        if self._timed_out:
            limit = format_duration(self.task.timeout or 0)
            outcome = Outcome.TIMEOUT
            exit_code = None
            message = f"ran past taskTimeout of {limit}"
        elif self._ended_by_us:
            return None
        elif code < 0:
            exit_code = 128 - code
            message = f"ended by signal {-code}"
        booking = self.booking
        seconds = round(self._clock.now() - started, 4)
        peak = self._peak_memory or None
        return Ended(booking.index, booking.attempt, outcome, seconds, exit_code, message, self._place(started), peak)

    def _place(self, started: float) -> Place:
        return Place(f"local-{self.booking.slice.number}", "Dedicated", self.booking.request, round(started))

    def sample_memory(self) -> None:
        """Updates the try's peak memory. It reads files, so call it from a thread."""
        if (pid := self._pid) is not None:
            self._peak_memory = max(memory.sample(pid), self._peak_memory)

    def _spawn(self, env: Mapping[str, str]) -> "subprocess.Popen[bytes] | Ended":
        """Starts the process, and mends the job's folders if they keep it from starting.

        Another task may have spoiled the folders, and may do so again while they are mended.
        """
        for _ in range(_MOST_REPAIRS):
            try:
                return self._spawn_once(env)
            except OSError as error:
                if error.errno not in _FOLDER_ERRORS:
                    raise
            with contextlib.suppress(FileNotFoundError):
                self._folder.mend(self.booking.index)
        return self._spawn_once(env)

    def _spawn_once(self, env: Mapping[str, str]) -> "subprocess.Popen[bytes] | Ended":
        command = self._command()
        output = self._folder.open_output(self.booking.index, self.booking.attempt)
        try:
            return subprocess.Popen(
                command,
                env=env,
                cwd=self._folder.work,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            is_about_work_folder = error.filename == self._folder.work and self._folder.work != command[0]
            if error.errno in _HOST_ERRORS or is_about_work_folder:
                raise
            return self.failed_start(f"can't run {command[0]!r}: {error.strerror}")
        finally:
            os.close(output)

    def _command(self) -> list[str]:
        task = self.task
        in_shell = [_SHELL, "-c", launcher.shell_text(task), "poolkeeper"] if task.needs_launcher else []
        return [*in_shell, *task.command]

    def failed_start(self, message: str) -> Ended:
        booking = self.booking
        now = self._clock.now()
        self._report(Started(booking.index, now))
        return Ended(booking.index, booking.attempt, Outcome.START_FAILED, message=message, place=self._place(now))

    async def _clean_up(self, pid: int) -> None:
        self._pid = None
        # A shell around the real program ends at once, while the program may still be saving its work.
        while self._clock.steady() < self._grace_ends and processes.group_exists(pid):
            await asyncio.sleep(_GROUP_POLL)
        for timer in self._timers:
            timer.cancel()
        processes.signal_group(pid, signal.SIGKILL)
        if self._ended_by_us:
            await self.end_escaped_children()

    async def end_escaped_children(self) -> None:
        """End the children that left the try's process group."""
        booking = self.booking
        session = self._session
        self._session = None
        if session is not None:
            output = self._folder.output_file(booking.index, booking.attempt)
            await asyncio.to_thread(processes.end_try, booking.snapshot.job.uid, booking.index, session, output)

    def _time_out(self) -> None:
        self._timed_out = not self._ended_by_us
        self.stop()

    def stop(self) -> None:
        if self._pid is not None and not self._ended_by_us:
            processes.signal_group(self._pid, signal.SIGTERM)
            self._grace_ends = self._clock.steady() + GRACE
            loop = asyncio.get_running_loop()
            self._timers.append(loop.call_later(GRACE, processes.signal_group, self._pid, signal.SIGKILL))
        self._ended_by_us = True
