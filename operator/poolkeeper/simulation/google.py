"""Google Batch in memory, where each job brings its own VMs. It has one region, and never enforces a quota."""

import math
from functools import partial

from pyroaring import AbstractBitMap

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.units import Resources
from poolkeeper.backends.google import machines
from poolkeeper.backends.google.client import GoogleClient
from poolkeeper.backends.google.names import Label
from poolkeeper.backends.google.order import WaveRequest
from poolkeeper.backends.google.provider import GoogleProvider
from poolkeeper.backends.google.states import (
    PREEMPTED,
    TIMED_OUT,
    UNKNOWN_CAUSE,
    BatchJob,
    BatchJobState,
    BatchTaskState,
    LogPage,
    LogQuery,
    QuotaReading,
    SentWave,
    TaskHistory,
    TaskPage,
)
from poolkeeper.backends.provider import Context, Provider
from poolkeeper.backends.storage_files import write_nowhere
from poolkeeper.clock import Clock
from poolkeeper.jobs.pool import Pool
from poolkeeper.simulation.cloud import Cloud, Occupant, Script, Try, Vm
from poolkeeper.simulation.google_job import MemoryBatchJob
from poolkeeper.simulation.scenario import Assumptions, Report
from poolkeeper.simulation.trace import Trace


class GoogleCloud(Cloud):
    """Models what Google Batch does by itself: it makes VMs for each job, runs its tasks, and removes the VMs."""

    client: GoogleClient

    def __init__(self, clock: Clock, script: Script, trace: Trace, assumptions: Assumptions, report: Report) -> None:
        super().__init__(clock, script, trace, assumptions, report)
        self.client = MemoryGoogleClient(self)
        # The jobs by id, the oldest first. The record of an ended job stays.
        self.jobs: dict[str, MemoryBatchJob] = {}
        self._unended: dict[str, MemoryBatchJob] = {}
        self._owners: dict[Vm, MemoryBatchJob] = {}

    def provider(self) -> Provider:
        async def connect(pool: Pool, secret: dict[str, str] | None, context: Context) -> GoogleClient:
            return self.client

        return GoogleProvider(connect, write_nowhere)

    def leftovers(self) -> list[str]:
        return list(self._unended)

    def create(self, order: WaveRequest) -> None:
        if order.id not in self.jobs:
            job = MemoryBatchJob(order, self.now)
            self.jobs[job.id] = self._unended[job.id] = job

    def cancel(self, job_id: str) -> None:
        """Cancel a job. Its tasks end at once, and its VMs at the next tick."""
        if job := self._unended.get(job_id):
            job.set_state(BatchJobState.STOPPING)
            job.queue.clear()
            for vm in job.vms:
                for run in list(vm.tries):
                    self._kill(vm, run)
                    job.end_try(run, UNKNOWN_CAUSE, self.now)

    def _act(self) -> None:
        for job in list(self._unended.values()):
            if job.state is BatchJobState.QUEUED:
                job.schedule(self.now)
            if not (job.queue or job.running):
                self._wind_down(job)
            elif len(job.vms) < job.wave.nodes:
                self._grow(job)

    def _wind_down(self, job: MemoryBatchJob) -> None:
        """End a job and remove its VMs. A VM is paid for until its job ends, busy or not."""
        for vm in job.vms:
            self._remove_vm(vm)
            del self._owners[vm]
        job.vms.clear()
        job.finish(self.now)
        del self._unended[job.id]

    def _grow(self, job: MemoryBatchJob) -> None:
        missing = math.ceil(min(job.wave.parallelism, job.tasks_left) / job.tasks_per_vm) - len(job.vms)
        granted = missing if job.wave.dedicated else min(missing, self.spare_spot)
        if granted < missing:
            job.report_shortage(self.now)
        for _ in range(granted):
            vm = self._add_vm(job.wave.dedicated, job.tasks_per_vm)
            self._owners[vm] = job
            job.vms.append(vm)

    def _fill(self, vm: Vm) -> None:
        job = self._owners.get(vm)
        while job and job.queue and len(job.running) < job.wave.parallelism and self._takes_tasks(vm):
            run = job.start_next(vm, self.now)
            self._start(vm, run, 1)
            if job.timeout:
                self._at(self.now + job.timeout, partial(self._time_out, vm, run, vm.tries[run]))

    def _time_out(self, vm: Vm, run: Try, occupant: Occupant) -> None:
        if vm.tries.get(run) is occupant:
            self._kill(vm, run)
            self._on_end(vm, run, occupant.since, TIMED_OUT)

    def _on_end(self, vm: Vm, run: Try, since: float, exit_code: int) -> None:
        self._owners[vm].end_try(run, exit_code, self.now)
        self._fill(vm)

    def _on_preempted(self, vm: Vm, lost: list[Try]) -> None:
        job = self._owners.pop(vm)
        job.vms.remove(vm)
        self._remove_vm(vm)
        for run in lost:
            job.end_try(run, PREEMPTED, self.now)
        for other in job.vms:
            self._fill(other)


class MemoryGoogleClient:
    """Implements `GoogleClient` by reading and changing a `GoogleCloud` directly, without requests."""

    def __init__(self, cloud: GoogleCloud) -> None:
        self._cloud = cloud

    def check_order(self, order: WaveRequest) -> None:
        """No request is made here, so any order will do."""

    async def create_job(self, order: WaveRequest) -> BatchJob:
        self._cloud.catch_up()
        self._cloud.create(order)
        return self._cloud.jobs[order.id].show()

    async def cancel_job(self, job_id: str) -> None:
        self._cloud.catch_up()
        self._cloud.cancel(job_id)

    async def get_job(self, job_id: str) -> BatchJob | None:
        self._cloud.catch_up()
        job = self._cloud.jobs.get(job_id)
        return job.show() if job else None

    async def list_jobs(self, label: Label, since: float) -> dict[str, BatchJob]:
        self._cloud.catch_up()
        key, value = label
        found = {}
        for job in reversed(self._cloud.jobs.values()):
            if job.created < since:
                break
            if job.labels.get(key) == value:
                found[job.id] = job.show()
        return found

    async def list_waves(self, job_uid: str) -> list[SentWave]:
        self._cloud.catch_up()
        return [job.as_sent() for job in self._cloud.jobs.values() if job.owner.uid == job_uid]

    async def list_tasks(self, job_id: str, state: BatchTaskState, known: AbstractBitMap, token: str) -> TaskPage:
        """Return all the tasks in this state on one page."""
        self._cloud.catch_up()
        job = self._cloud.jobs[job_id]
        positions = job.having(state).copy()
        return TaskPage(positions, {position: job.histories[position] for position in positions - known})

    async def get_task(self, job_id: str, position: int) -> TaskHistory | None:
        self._cloud.catch_up()
        return self._cloud.jobs[job_id].histories.get(position)

    async def list_log_entries(self, query: LogQuery, token: str) -> LogPage:
        """Tasks here write nothing."""
        return LogPage([])

    async def read_quotas(self) -> dict[str, QuotaReading]:
        self._cloud.catch_up()
        limit = self._cloud.vm_quota
        return {} if limit is None else {"INSTANCES": QuotaReading(limit, len(self._cloud.vms))}

    async def read_machine(self, machine_type: str) -> Resources:
        if machine := machines.named(machine_type):
            return machine
        raise Problem(Reason.INVALID_SPEC, f"can't tell the size of {machine_type}; set node.cpu and node.memory")

    async def close(self) -> None:
        pass
