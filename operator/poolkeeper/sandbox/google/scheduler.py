"""Holds all the jobs, and advances each unfinished job on every tick."""

import asyncio
import time

from poolkeeper.sandbox.google.behaviour import EmulatorState
from poolkeeper.sandbox.google.job import EmulatedJob
from poolkeeper.sandbox.google.lifecycle import Lifecycle
from poolkeeper.sandbox.google.names import Location
from poolkeeper.sandbox.google.quotas import Quotas
from poolkeeper.sandbox.google.vm_group import EmulatedVm, VmGroup
from poolkeeper.sandbox.google.wire import JobState
from poolkeeper.sandbox.google.wording import PREEMPTED

# Callers edit the behaviour's dicts in place, which only polling can notice.
TICK_SECONDS = 0.025


class Scheduler:
    """The table of jobs, and the loop that steps their lifecycles in order of priority."""

    def __init__(self, emulator_state: EmulatorState, quotas: Quotas) -> None:
        self._emulator_state = emulator_state
        self._quotas = quotas
        self._jobs: dict[tuple[Location, str], EmulatedJob] = {}
        self._active: dict[EmulatedJob, Lifecycle] = {}
        self._lifecycles: dict[EmulatedJob, Lifecycle] = {}
        self._has_work = asyncio.Event()

    def jobs(self) -> list[EmulatedJob]:
        return [job for key in list(self._jobs) if (job := self.find(*key))]

    def find(self, location: Location, job_id: str) -> EmulatedJob | None:
        job = self._jobs.get((location, job_id))
        if job is None:
            return None
        retention = self._emulator_state.real_seconds(self._emulator_state.behaviour.retention_seconds)
        if job.has_ended and time.monotonic() - job.changed_at > retention:
            self._forget(job)
            return None
        return job

    def add(self, job: EmulatedJob) -> None:
        self._jobs[job.location, job.id] = job
        self._active[job] = self._lifecycles[job] = Lifecycle(job, self._quotas)
        self._has_work.set()

    def stop(self, job: EmulatedJob, state: JobState) -> None:
        self._active[job] = self._lifecycles[job]
        self._active[job].stop(state)
        self._has_work.set()

    def live_vms(self, project_number: str, job_id: str) -> list[EmulatedVm]:
        jobs = (job for job in self._active if (job.location.project_number, job.id) == (project_number, job_id))
        return [vm for job in jobs for vm in self._active[job].vm_group.live_vms]

    def all_vm_paths(self) -> list[str]:
        return [vm.path for lifecycle in self._active.values() for vm in lifecycle.vm_group.live_vms]

    def preempt(self, count: int | None) -> int:
        spot_groups = [lifecycle.vm_group for job, lifecycle in self._active.items() if job.plan.is_spot]
        vms = [(group, vm) for group in spot_groups for vm in group.live_vms]
        busy = [(group, vm) for group, vm in vms if vm.attempts]
        idle = [(group, vm) for group, vm in vms if not vm.attempts]
        return _remove_vms([*busy, *idle][:count], PREEMPTED)

    def break_vm(self, exit_code: int) -> int:
        groups = [lifecycle.vm_group for lifecycle in self._active.values()]
        busy = [(group, vm) for group in groups for vm in group.live_vms if vm.attempts]
        return _remove_vms(busy[:1], exit_code)

    async def run(self) -> None:
        try:
            while await self._has_work.wait():
                self._step()
                await asyncio.sleep(TICK_SECONDS)
        finally:
            for job in list(self._active):
                self.stop(job, JobState.DELETION_IN_PROGRESS)
            running = [task for lifecycle in self._active.values() for task in lifecycle.dispatcher.running.values()]
            await asyncio.gather(*running)

    def _step(self) -> None:
        capacity = self._emulator_state.behaviour.spot_capacity
        if capacity is not None and self._quotas.spot_vms > capacity:
            self.preempt(self._quotas.spot_vms - capacity)
        for job in sorted(self._active, key=lambda job: -job.priority):  # stable, so ties go to the older job
            self._active[job].step()
            if job.has_ended or job.is_deleted:
                del self._active[job]
            if job.is_deleted:
                self._forget(job)
        if not self._active:
            self._has_work.clear()

    def _forget(self, job: EmulatedJob) -> None:
        del self._jobs[job.location, job.id], self._lifecycles[job]


def _remove_vms(vms: list[tuple[VmGroup, EmulatedVm]], exit_code: int) -> int:
    for group, vm in vms:
        group.remove(vm, exit_code)
    return len(vms)
