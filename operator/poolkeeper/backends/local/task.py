"""One try of one task, as a process."""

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

# Between SIGTERM and SIGKILL.
GRACE = 5.0
_GROUP_POLL = 0.02
# The host is short of something. That is no fault of the task.
_HOST_ERRORS = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_FOLDER_ERRORS = (errno.ENOENT, errno.ENOTDIR, errno.EACCES)
_MOST_REPAIRS = 5
_SHELL = "/bin/sh"


class ProcessTry:
    def __init__(self, booking: Booking, folder: JobFolder, clock: Clock, report: Callable[[Started], None]) -> None:
        self.booking = booking
        self._folder, self._clock, self._report = folder, clock, report
        # The first is set while the process runs, and the second until its strays have been ended.
        self._pid: int | None = None
        self._session: int | None = None
        self._timed_out = False
        self._peak_memory = 0
        # As it was when the try was booked. An edit holds for later tries.
        self.task = booking.snapshot.task
        self._ended_by_us = False
        self._timers: list[asyncio.TimerHandle] = []
        self._grace_ends = -math.inf

    async def run(self, env: Mapping[str, str], waiters: Executor) -> Ended | None:
        """None if it was stopped first. Raises OSError if the host could not start it."""
        booking, loop = self.booking, asyncio.get_running_loop()
        task, index = self.task, booking.index
        if self._ended_by_us:
            return None
        process = self._spawn(env)
        if isinstance(process, Ended):
            return process
        self._pid = self._session = process.pid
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
            _, status, usage = await loop.run_in_executor(waiters, os.wait4, process.pid, 0)
            code = process.returncode = os.waitstatus_to_exitcode(status)
            await self._clean_up(process.pid)
        self._peak_memory = max(self._peak_memory, memory.peak_at_exit(usage))
        return self._result(code, started)

    def _result(self, code: int, started: float) -> Ended | None:
        outcome, message = Outcome.ERROR if code else Outcome.SUCCEEDED, ""
        exit_code: int | None = code
        if self._timed_out:
            limit = format_duration(self.task.timeout or 0)
            outcome, exit_code, message = Outcome.TIMEOUT, None, f"ran past taskTimeout of {limit}"
        elif self._ended_by_us:
            return None
        elif code < 0:
            exit_code, message = 128 - code, f"ended by signal {-code}"
        booking, seconds, peak = self.booking, round(self._clock.now() - started, 4), self._peak_memory or None
        return Ended(booking.index, booking.attempt, outcome, seconds, exit_code, message, self._place(started), peak)

    def _place(self, started: float) -> Place:
        return Place(f"local-{self.booking.slice.number}", "Dedicated", self.booking.request, round(started))

    def sample_memory(self) -> None:
        """It reads files, so it is for a thread."""
        if (pid := self._pid) is not None:
            self._peak_memory = max(memory.sample(pid), self._peak_memory)

    def _spawn(self, env: Mapping[str, str]) -> "subprocess.Popen[bytes] | Ended":
        """Another task may have spoiled the job's folders, and may do so again while they are mended."""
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
        task, index, attempt = self.task, self.booking.index, self.booking.attempt
        in_shell = [_SHELL, "-c", launcher.shell_text(task), "poolkeeper"] if task.needs_launcher else []
        command = [*in_shell, *task.command]
        output = self._folder.open_output(index, attempt)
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
            if error.errno in _HOST_ERRORS or error.filename == self._folder.work != command[0]:
                raise
            self._report(Started(index, now := self._clock.now()))
            message = f"can't run {command[0]!r}: {error.strerror}"
            return Ended(index, attempt, Outcome.START_FAILED, message=message, place=self._place(now))
        finally:
            os.close(output)

    async def _clean_up(self, pid: int) -> None:
        self._pid = None
        # A shell around the real program ends at once, while the program may still be saving its work.
        while self._clock.steady() < self._grace_ends and processes.group_exists(pid):
            await asyncio.sleep(_GROUP_POLL)
        for timer in self._timers:
            timer.cancel()
        processes.signal_group(pid, signal.SIGKILL)
        if self._ended_by_us:
            await self.end_strays()

    async def end_strays(self) -> None:
        """End the children that left the try's process group."""
        booking, session, self._session = self.booking, self._session, None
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
