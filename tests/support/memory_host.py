"""A host in memory, on which the real local backend runs its tasks on virtual time. Only the processes are played."""

import asyncio
import contextlib
import itertools
import signal
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

from poolkeeper.backends.local import processes
from poolkeeper.backends.local.backend import LocalBackend
from poolkeeper.backends.local.provider import LocalProvider
from poolkeeper.backends.local.state_dir import hold_state_dir
from poolkeeper.backends.local.task import ProcessTry
from poolkeeper.simulation.cloud import Cloud, Try, Vm
from tests.support.bills import HOUR, NODE_CORES, PRICES

# No real process has such a pid.
FIRST_PID = 10**8


@dataclass
class Process:
    pid: int
    run: Try
    pool_name: str
    cores: float
    began: float
    exited: asyncio.Future
    orphaned_at: float | None = None


class MemoryHost(Cloud):
    """Each process has a `Vm` to itself, and is billed for its cores from its start to its end."""

    def __init__(self, clock, script, trace, assumptions, report):
        super().__init__(clock, script, trace, replace(assumptions, boot=0), report)
        self.client = None
        self.by_pool, self.by_job = Counter(), Counter()
        # The part of the bill for what tries used after their operator was killed, if they ended before the next came.
        self.unseen_by_pool, self.unseen_by_job = Counter(), Counter()
        self._processes: dict[Vm, Process] = {}
        self._pids = itertools.count(FIRST_PID)
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        self.state_dir = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        played = {
            "signal_group": self._signal,
            "group_exists": lambda pid: False,
            "is_running": self._is_running,
            "end_job": self._end_job,
            "end_try": lambda *_: None,
        }
        self._stack.enter_context(mock.patch.multiple(processes, **played))
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def bill(self):
        return self.by_pool.total()

    def provider(self):
        return _Provider(self, self.client)

    def leftovers(self):
        return [folder.name for folder in self.state_dir.glob("jobs/*")]

    def spawn(self, run, pool_name, cores):
        self.catch_up()
        exited = asyncio.get_running_loop().create_future()
        vm = self._add_vm(dedicated=True, slots=1)
        process = self._processes[vm] = Process(next(self._pids), run, pool_name, cores, self.now, exited)
        self._start(vm, run, 1)
        return process

    def _at(self, when, action):
        """A process ends at its own time, and not at the next tick."""
        super()._at(when, action)
        asyncio.get_running_loop().call_later(when - self.now + 1e-3, self.catch_up)

    def _on_end(self, vm, run, since, exit_code):
        self._exit(vm, exit_code)

    def _exit(self, vm, exit_code):
        process = self._processes.pop(vm)
        self._remove_vm(vm)
        price = PRICES["dedicated"] * process.cores / NODE_CORES / HOUR
        self.by_pool[process.pool_name] += price * (self.now - process.began)
        self.by_job[process.run.job_uid] += price * (self.now - process.began)
        if process.orphaned_at and exit_code >= 0:
            self.unseen_by_pool[process.pool_name] += price * (self.now - process.orphaned_at)
            self.unseen_by_job[process.run.job_uid] += price * (self.now - process.orphaned_at)
        if not process.exited.done():
            process.exited.set_result(exit_code)

    def _kill_all(self, is_meant, number):
        self.catch_up()
        for vm in [vm for vm, process in self._processes.items() if is_meant(process)]:
            self._exit(vm, -number)

    def _is_running(self, pid, started):
        return any(process.pid == pid for process in self._processes.values())

    def _signal(self, pid, number):
        self._kill_all(lambda process: process.pid == pid, number)

    def _end_job(self, job_uid, started):
        self._kill_all(lambda process: process.run.job_uid == job_uid, signal.SIGKILL)

    def _act(self):
        pass

    def _fill(self, vm):
        pass

    def _on_preempted(self, vm, lost):
        raise AssertionError("a host is never preempted")


class _Provider(LocalProvider):
    def __init__(self, machine, line):
        self._machine, self._line = machine, line

    def _on_machine(self, context):
        return replace(context, settings=context.settings.model_copy(update={"state_dir": self._machine.state_dir}))

    async def open(self, pool, host, context):
        context = self._on_machine(context)
        backend = _Backend(pool, host, context, await hold_state_dir(pool.uid, context))
        backend.machine, backend.line = self._machine, self._line
        return backend

    async def erase_kept(self, job_uid, context):
        return await super().erase_kept(job_uid, self._on_machine(context))


class _Backend(LocalBackend):
    def _new_try(self, booking, folder):
        played = _PlayedTry(booking, folder, self._clock, lambda event: self._host.report(booking.snapshot.job, event))
        played.machine, played.line, played.pool_name = self.machine, self.line, self._pool.name
        return played

    async def _sample_memory(self):
        pass


class _PlayedTry(ProcessTry):
    _process = None

    def _spawn(self, env):
        booking, job = self.booking, self.booking.snapshot.job
        run = Try(job.uid, booking.index, booking.attempt, job.rerun, job.began)
        self._process = self.machine.spawn(run, self.pool_name, booking.request.cores)
        return self._process

    async def _wait(self, process, waiters):
        return await process.exited

    def stop(self):
        if self.line.is_cut and self._process:
            # A killed operator sends no signal, and its tasks run on with nobody to see them end.
            self._process.orphaned_at = self._clock.now()
            self._process.exited.cancel()
        else:
            super().stop()
