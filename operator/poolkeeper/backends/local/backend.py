"""The local backend runs tasks as processes or containers, booked against slices of the host."""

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
from poolkeeper.backends.local import machine, processes, support
from poolkeeper.backends.local.container_try import ContainerTry
from poolkeeper.backends.local.engine import ContainerError
from poolkeeper.backends.local.engine_watch import EngineWatch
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
from poolkeeper.planning.slices import Booking

_RETRY_AFTER = 1.0
# Seconds between two samples of the tries' memory, and how many more for each try that runs.
_SAMPLE_INTERVAL = 0.2
_SAMPLE_INTERVAL_PER_TRY = 0.01
_DISK_FULL = (errno.ENOSPC, os.strerror(errno.ENOSPC))


class LocalBackend:
    """Runs one pool's tasks as child processes of the operator, and starts the next task as each one ends."""

    def __init__(self, pool: Pool, host: Host, context: Context, state_dir: StateDir) -> None:
        """The caller has locked `state_dir` under the pool's uid, and `close` gives that up."""
        self._pool = pool
        self._host = host
        self._state_dir = state_dir
        self._clock = context.clock
        self._accounts = context.accounts
        self.conditions: Mapping[ConditionType, Cause] = {}
        self._recovery = Recovery(state_dir, host, context.clock)
        self._tries: dict[ProcessTry, asyncio.Task[None]] = {}
        self._engine_watch = EngineWatch(pool, host.wake)
        self._starts_tasks = False
        self._sampler: asyncio.Task[None] | None = None
        # One thread waits for each running process.
        self._waiters = ThreadPoolExecutor(max_workers=2**16, thread_name_prefix="task")
        self._environment = machine.inherited_environment()
        self._gpu_ids = machine.gpu_ids()
        # Why no task may start. The host is checked again from the steady time `_paused_until`.
        self._problem: Problem | None = None
        self._paused_until = 0.0
        self._machine = machine.resources()
        self._slices = Slices(pool)
        node = stated_node(pool.spec, self._machine)
        self._slices.resize(round(pool.status.applied_demand / node.cores))

    async def node_size(self) -> Resources:
        return stated_node(self._pool.spec, self._machine)

    def check(self, task: TaskSpec) -> Sequence[Cause]:
        return support.check(self._pool.spec, task)

    async def active_jobs(self) -> Collection[str]:
        """Returns no jobs, since a restart ends the processes of every unfinished job anyway."""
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
            self._engine_watch.set_wanted(any(map(self._needs_container, snapshots)))
            await self._recovery.recover_jobs(snapshots)
            self._check_host()
        except Problem:
            self._starts_tasks = False
            raise
        return self._slices.observe(self._host.snapshots())

    def _drop_all_but(self, snapshots: Mapping[JobRef, JobSnapshot]) -> None:
        """Stops cancelled tasks, and the tries of all other jobs. An abandoned job goes without being withdrawn."""
        for running in self._tries:
            snapshot = snapshots.get(running.booking.snapshot.job)
            if snapshot and running.booking.index not in snapshot.to_cancel:
                running.booking.snapshot = snapshot
            else:
                running.stop()
        self._recovery.keep_only(snapshots)

    def _check_host(self) -> None:
        wanted_gpus = self._pool.node.gpu * self._pool.spec.node_limit
        if self._gpu_ids is not None and wanted_gpus > len(self._gpu_ids):
            raise Problem(
                Reason.INVALID_SPEC,
                f"node.gpu times maxNodes is {wanted_gpus}, "
                f"but CUDA_VISIBLE_DEVICES lists {len(self._gpu_ids)}; lower node.gpu or maxNodes",
            )
        if self._clock.steady() >= self._paused_until:
            self._problem = None
            if self._state_dir.is_full():
                self._pause(OSError(*_DISK_FULL))
            else:
                self._provide_storage()
        if self._problem:
            raise self._problem

    def _provide_storage(self) -> None:
        try:
            self._pool.status.local_storage = provide_storage(self._pool, self._state_dir.path)
        except OSError as error:
            self._pause(error)
        except Problem as problem:
            self._problem = problem
            raise

    def plan(self, snapshots: Sequence[JobSnapshot], target: Target) -> list[Assignment]:
        """Assigns nothing: `_start_tasks` assigns tasks as it places them, since it also runs between passes."""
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
        """Starts the tasks that fit. It also runs as each task ends, so the next needn't wait for the pool's loop."""
        if self._problem or not self._starts_tasks:
            return
        folders = self._recovery.folders
        snapshots = (snapshot for snapshot in self._host.snapshots() if snapshot.job in folders)
        if self._engine_watch.engine is None:
            snapshots = (snapshot for snapshot in snapshots if not self._needs_container(snapshot))
        for assignment, bookings in place(snapshots, self._slices.open, self._clock.now()):
            self._host.assign(assignment)
            folder = folders[assignment.job]
            for booking in bookings:
                running = self._new_try(booking, folder)
                self._tries[running] = asyncio.create_task(self._run(running, folder))
            if self._sampler is None:
                self._sampler = asyncio.create_task(self._sample_memory())

    def _needs_container(self, snapshot: JobSnapshot) -> bool:
        return support.runs_in_container(self._pool.spec, snapshot.task)

    def _new_try(self, booking: Booking, folder: JobFolder) -> ProcessTry:
        report = partial(self._host.report, booking.snapshot.job)
        if not self._needs_container(booking.snapshot):
            return ProcessTry(booking, folder, self._clock, report)
        engine = self._engine_watch.engine
        storage = self._pool.status.local_storage
        assert engine and storage
        return ContainerTry(booking, folder, self._clock, report, engine, storage.path)

    async def _sample_memory(self) -> None:
        def sample(tries: list[ProcessTry]) -> None:
            for running in tries:
                running.sample_memory()

        while self._tries:
            await asyncio.sleep(_SAMPLE_INTERVAL + _SAMPLE_INTERVAL_PER_TRY * len(self._tries))
            await asyncio.to_thread(sample, list(self._tries))
        self._sampler = None

    async def _run(self, running: ProcessTry, folder: JobFolder) -> None:
        booking = running.booking
        job = booking.snapshot.job
        recorded = False
        try:
            await self._host.persist(job)
            snapshot = self._host.snapshot(job)
            if snapshot is None or snapshot.held:
                # While it was being saved, the job may have gone or been held, as by an edit of the pool's storage.
                return
            if not booking.snapshot.running:
                self._host.wake()
            result = await self._result_of(running, folder)
            if result:
                if result.exit_code == launcher.STORAGE_MISSING_EXIT_CODE:
                    # If this raises, the task runs again once the storage is back.
                    self._provide_storage()
                if result.outcome is not Outcome.SUCCEEDED:
                    await self._after_failure(running, result)
                # Reported before the journal is written, so that the result reaches the job's status on a full disk.
                self._host.report(job, result)
                recorded = True
                folder.record_result(result)
            if running.task.needs_launcher or running.task.scratch_paths:
                # The launcher removes its own files, unless it was killed. It doesn't remove scratch volumes.
                await asyncio.to_thread(folder.drop_scratch, booking.index, booking.attempt)
        except OSError as error:
            self._pause(error)
        except Problem:
            # The job was deleted, or the API server can't be reached.
            await asyncio.sleep(_RETRY_AFTER)
        finally:
            if not recorded:
                self._host.report(job, Returned(BitMap([booking.index])))
            booking.slice.release(booking)
            del self._tries[running]
            self._start_tasks()
            self._host.wake()

    async def _result_of(self, running: ProcessTry, folder: JobFolder) -> Ended | None:
        try:
            return await running.run(await self._variables(running, folder), self._waiters)
        except ContainerError as error:
            # An engine that has stopped working is no fault of the task, which then waits for it.
            if not await self._engine_watch.look():
                return None
            return running.failed_start(running.task.redact(f"can't run the image {running.task.image}: {error}"))

    async def _after_failure(self, running: ProcessTry, result: Ended) -> None:
        """Ends the failed try's escaped children, and raises OSError if the disk is full.

        Looking through all processes takes longer than a short task, so it is done only if the task will run again.
        """
        is_full = self._state_dir.is_full()
        if is_full or running.booking.snapshot.has_retries_left(result.task, result.attempt):
            await running.end_escaped_children()
        if is_full:
            # A task that couldn't write its output has not failed by its own fault.
            raise OSError(*_DISK_FULL)

    def _pause(self, error: OSError) -> None:
        self._problem = self._state_dir.unwritable(error)
        self._paused_until = self._clock.steady() + _RETRY_AFTER

    async def _variables(self, running: ProcessTry, folder: JobFolder) -> dict[str, str]:
        booking = running.booking
        task = running.task
        node = self._pool.node
        storage = self._pool.status.local_storage
        assert storage
        is_on_host = not isinstance(running, ContainerTry)
        variables = {
            **(self._environment | {"HOME": folder.work} if is_on_host else {}),
            **(task.inputs.env if task.inputs else {}),
            **task.shared_variables(booking.attempt, booking.request),
            **task.own_variables(booking.index),
            **launcher.storage_variables(task, storage.path, storage.marker or ""),
            processes.MARKER: booking.snapshot.job.uid,
        }
        if task.needs_launcher:
            variables |= launcher.job_variables(task, booking.snapshot.job.uid)
        if task.needs_launcher and is_on_host:
            variables[launcher.SUPERVISED] = "1"
            variables[launcher.SCRATCH] = await asyncio.to_thread(folder.new_scratch, booking.index, booking.attempt)
        if node.gpu:
            devices = [booking.slice.number * node.gpu + gpu for gpu in booking.gpus]
            if self._gpu_ids:
                visible = [self._gpu_ids[device] for device in devices]
            else:
                visible = [str(device) for device in devices]
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
        return variables

    async def read_log_tails(
        self, snapshot: JobSnapshot, tries: Sequence[EndedTry]
    ) -> Mapping[EndedTry, Sequence[bytes] | None]:
        folder = JobFolder(self._state_dir.path, snapshot.job.uid, snapshot.job.rerun)

        def read(tried: EndedTry) -> list[bytes] | None:
            log_tail = folder.read_log_tail(tried.task, tried.attempt, LOG_TAIL_BYTES)
            return None if log_tail is None else [log_tail]

        return await asyncio.to_thread(lambda: {tried: read(tried) for tried in tries})

    async def withdraw(self, snapshot: JobSnapshot, erase: bool) -> bool:
        tries = [running for running in self._tries if running.booking.snapshot.job == snapshot.job]
        for running in tries:
            running.stop()
        if tries:
            return False
        may_have_leftovers = snapshot.job not in self._recovery.folders and bool(snapshot.submitted)
        self._recovery.forget(snapshot.job)
        if erase or may_have_leftovers:
            self._state_dir.hold()
        if may_have_leftovers:
            await self._recovery.end_unwatched_tries(snapshot)
        # Another pool may still need the journal. The provider's `erase_kept` removes the folder in the end.
        if erase and not snapshot.spec.has_several_pools:
            await asyncio.to_thread(JobFolder(self._state_dir.path, snapshot.job.uid).erase)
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
        self._engine_watch.close()
        self._recovery.keep_only(())
        self._waiters.shutdown(wait=False)
        await self._accounts.leave(self._pool.uid)
