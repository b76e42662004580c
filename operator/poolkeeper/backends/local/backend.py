"""Runs tasks as processes, booked against slices of the host."""

import asyncio
import errno
import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from pyroaring import BitMap

from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.api.units import Resources
from poolkeeper.backends.history import RunHistory
from poolkeeper.backends.local import machine, processes
from poolkeeper.backends.local.folder import JobFolder
from poolkeeper.backends.local.recovery import Recovery
from poolkeeper.backends.local.slices import Slices
from poolkeeper.backends.local.state_dir import StateDir
from poolkeeper.backends.local.storage import provide_storage
from poolkeeper.backends.local.task import ProcessTry
from poolkeeper.backends.protocol import Applied, Host
from poolkeeper.backends.provider import Context
from poolkeeper.jobs import launcher
from poolkeeper.jobs.log_tails import LOG_TAIL_BYTES
from poolkeeper.jobs.pool import Pool, stated_node
from poolkeeper.jobs.snapshot import Assignment, JobRef, JobSnapshot
from poolkeeper.jobs.task import TaskSpec
from poolkeeper.jobs.task_events import Ended, EndedTry, Outcome, Returned
from poolkeeper.planning.autoscaling import Target
from poolkeeper.planning.observation import Observation
from poolkeeper.planning.placement import place

_RETRY_AFTER = 1.0
# Seconds between two looks at the tries' memory, and how much longer for each try that runs.
_SAMPLE_SPACING, _SPACING_A_TRY = 0.2, 0.01
_DISK_FULL = (errno.ENOSPC, os.strerror(errno.ENOSPC))


class LocalBackend:
    def __init__(self, pool: Pool, host: Host, context: Context, state_dir: StateDir) -> None:
        """`state_dir` is held in the name of the pool's uid."""
        self._pool, self._host, self._state_dir = pool, host, state_dir
        self._clock, self._accounts = context.clock, context.accounts
        self.conditions: Mapping[ConditionType, Cause] = {}
        self._recovery = Recovery(state_dir, host)
        self._tries: dict[ProcessTry, asyncio.Task[None]] = {}
        self._starts_tasks = False
        self._sampler: asyncio.Task[None] | None = None
        self._waiters = ThreadPoolExecutor(max_workers=2**16, thread_name_prefix="task")
        self._environment = machine.clean_environment()
        self._gpu_ids = machine.gpu_ids()
        self._trouble: Problem | None = None
        self._trouble_until = 0.0
        self._machine = machine.resources()
        self._slices = Slices(pool)
        self._slices.resize(round(pool.status.applied_demand / stated_node(pool.spec, self._machine).cores))

    async def node_size(self) -> Resources:
        return stated_node(self._pool.spec, self._machine)

    def check(self, task: TaskSpec) -> Sequence[Cause]:
        if task.secret_paths:
            return [Cause(Reason.UNSUPPORTED_BY_BACKEND, "env from secretManager needs a Google pool")]
        fields = {"image": task.image, "volumes": task.volumes, "resources.disk": task.disk}
        if ignored := [name for name, value in fields.items() if value]:
            message = f"a local pool runs the command on the host, and ignores {' and '.join(ignored)}"
            return [Cause(Reason.FIELD_IGNORED, message)]
        return []

    async def active_jobs(self) -> Collection[str]:
        """A restart ends the processes of every unfinished job anyway."""
        return ()

    async def check_history(
        self, snapshot: JobSnapshot, first_run: int, earlier_pools: Sequence[str] = ()
    ) -> RunHistory:
        self._state_dir.hold()
        return await self._recovery.check_history(snapshot.job)

    async def observe(self, snapshots: Sequence[JobSnapshot]) -> Observation:
        try:
            self._state_dir.hold()
            self._drop_all_but({snapshot.job: snapshot for snapshot in snapshots})
            await self._recovery.take_in(snapshots)
            self._check_host()
        except Problem:
            self._starts_tasks = False
            raise
        return self._slices.observe(self._host.snapshots())

    def _drop_all_but(self, snapshots: Mapping[JobRef, JobSnapshot]) -> None:
        """A job can go without being withdrawn, as when it is abandoned."""
        for running in self._tries:
            if snapshot := snapshots.get(running.booking.snapshot.job):
                running.booking.snapshot = snapshot
            else:
                running.stop()
        self._recovery.keep_only(snapshots)

    def _check_host(self) -> None:
        wanted_gpus = self._pool.node.gpu * self._pool.spec.node_limit
        if self._gpu_ids is not None and wanted_gpus > len(self._gpu_ids):
            raise Problem(
                Reason.INVALID_SPEC,
                f"node.gpu times maxNodes is {wanted_gpus}, but CUDA_VISIBLE_DEVICES lists {len(self._gpu_ids)}",
            )
        if self._clock.steady() >= self._trouble_until:
            self._trouble = None
            if self._state_dir.is_full():
                self._pause(OSError(*_DISK_FULL))
            else:
                self._provide_storage()
        if self._trouble:
            raise self._trouble

    def _provide_storage(self) -> None:
        try:
            self._pool.status.local_storage = provide_storage(self._pool, self._state_dir.path)
        except OSError as error:
            self._pause(error)
        except Problem as problem:
            self._trouble = problem
            raise

    def plan(self, snapshots: Sequence[JobSnapshot], target: Target) -> list[Assignment]:
        """Tasks are claimed as they are placed, since that also happens between passes."""
        return []

    async def converge(
        self, snapshots: Sequence[JobSnapshot], assignments: Sequence[Assignment], target: Target
    ) -> Applied:
        if self._pool.spec.scaling.mode != "Observe" and target.nodes != len(self._slices.open):
            self._slices.resize(target.nodes)
            self._host.wake()
        self._starts_tasks = True
        self._start_tasks()
        return Applied(len(self._slices.open))

    def _start_tasks(self) -> None:
        """Also runs as each task ends, so that the next needn't wait for the pool's loop."""
        if self._trouble or not self._starts_tasks:
            return
        folders = self._recovery.folders
        snapshots = (snapshot for snapshot in self._host.snapshots() if snapshot.job in folders)
        for assignment, bookings in place(snapshots, self._slices.open, self._clock.now()):
            self._host.assign(assignment)
            folder, report = folders[assignment.job], partial(self._host.report, assignment.job)
            for booking in bookings:
                running = ProcessTry(booking, folder, self._clock, report)
                self._tries[running] = asyncio.create_task(self._run(running, folder))
            self._sampler = self._sampler or asyncio.create_task(self._sample_memory())

    async def _sample_memory(self) -> None:
        def sample(tries: list[ProcessTry]) -> None:
            for running in tries:
                running.sample_memory()

        while self._tries:
            await asyncio.sleep(_SAMPLE_SPACING + _SPACING_A_TRY * len(self._tries))
            await asyncio.to_thread(sample, list(self._tries))
        self._sampler = None

    async def _run(self, running: ProcessTry, folder: JobFolder) -> None:
        booking = running.booking
        job, recorded = booking.snapshot.job, False
        try:
            await self._host.persist(job)
            if (snapshot := self._host.snapshot(job)) is None or snapshot.held:
                # The pool's storage, for one, may have been edited while the job was saved.
                return
            if not booking.snapshot.running:
                self._host.wake()
            result = await running.run(await self._variables(running, folder), self._waiters)
            if result and result.exit_code == launcher.STORAGE_MISSING_EXIT_CODE:
                # If that raises, the task goes again once the storage is back.
                self._provide_storage()
            if result and result.outcome is not Outcome.SUCCEEDED:
                await self._after_failure(running, result)
            if result:
                # Memory first: the result still reaches the job's status if the disk is full.
                self._host.report(job, result)
                recorded = True
                folder.record_result(result)
            if running.task.needs_launcher:
                # The launcher removes its own files, unless it was killed.
                await asyncio.to_thread(folder.drop_scratch, booking.index, booking.attempt)
        except OSError as error:
            self._pause(error)
        except Problem:
            # The job was deleted, or the API server is away.
            await asyncio.sleep(_RETRY_AFTER)
        finally:
            if not recorded:
                self._host.report(job, Returned(BitMap([booking.index])))
            booking.slice.release(booking)
            del self._tries[running]
            self._start_tasks()
            self._host.wake()

    async def _after_failure(self, running: ProcessTry, result: Ended) -> None:
        """Looking through all processes takes longer than a short task, so it is done only if the task goes again."""
        is_full = self._state_dir.is_full()
        if is_full or running.booking.snapshot.has_retries_left(result.task, result.attempt):
            await running.end_strays()
        if is_full:
            # A task that couldn't write its output has not failed by its own fault.
            raise OSError(*_DISK_FULL)

    def _pause(self, error: OSError) -> None:
        self._trouble = self._state_dir.unwritable(error)
        self._trouble_until = self._clock.steady() + _RETRY_AFTER

    async def _variables(self, running: ProcessTry, folder: JobFolder) -> dict[str, str]:
        booking, task, node, storage = running.booking, running.task, self._pool.node, self._pool.status.local_storage
        assert storage
        variables = {
            **self._environment,
            "HOME": folder.work,
            **(task.inputs.env if task.inputs else {}),
            **task.shared_variables(booking.attempt, booking.request),
            **task.own_variables(booking.index),
            **launcher.storage_variables(task, storage.path, storage.marker or ""),
            processes.MARKER: booking.snapshot.job.uid,
        }
        if task.needs_launcher:
            variables |= launcher.job_variables(task, booking.snapshot.job.uid)
            variables[launcher.SUPERVISED] = "1"
            variables[launcher.SCRATCH] = await asyncio.to_thread(folder.new_scratch, booking.index, booking.attempt)
        if node.gpu:
            devices = [booking.slice.number * node.gpu + gpu for gpu in booking.gpus]
            ids = self._gpu_ids
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(ids[n] if ids else str(n) for n in devices)
        return variables

    async def read_log_tails(
        self, snapshot: JobSnapshot, tries: Sequence[EndedTry]
    ) -> Mapping[EndedTry, Sequence[bytes] | None]:
        folder = JobFolder(self._state_dir.path, snapshot.job.uid, snapshot.job.rerun)

        def read(tried: EndedTry) -> list[bytes] | None:
            ending = folder.read_log_tail(tried.task, tried.attempt, LOG_TAIL_BYTES)
            return None if ending is None else [ending]

        return await asyncio.to_thread(lambda: {tried: read(tried) for tried in tries})

    async def withdraw(self, snapshot: JobSnapshot, erase: bool) -> bool:
        tries = [running for running in self._tries if running.booking.snapshot.job == snapshot.job]
        for running in tries:
            running.stop()
        if tries:
            return False
        may_have_leftovers = not self._recovery.is_watched(snapshot.job) and bool(snapshot.submitted)
        self._recovery.forget(snapshot.job)
        if erase or may_have_leftovers:
            self._state_dir.hold()
            folder = JobFolder(self._state_dir.path, snapshot.job.uid)
            await asyncio.to_thread(folder.erase if erase else folder.end_leftovers)
        return True

    async def release(self) -> bool:
        return not self._tries

    def logs(self, job: JobRef) -> str | None:
        return str(JobFolder(self._state_dir.path, job.uid).path)

    async def close(self) -> None:
        self._starts_tasks = False
        for running in self._tries:
            running.stop()
        await asyncio.gather(*self._tries.values(), return_exceptions=True)
        if self._sampler:
            self._sampler.cancel()
        self._recovery.keep_only(())
        self._waiters.shutdown(wait=False)
        await self._accounts.leave(self._pool.uid)
