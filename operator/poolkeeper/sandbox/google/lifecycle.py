"""Moves a job from QUEUED to its final state."""

import math
import time

from poolkeeper.sandbox.google import wording
from poolkeeper.sandbox.google.dispatch import Dispatcher
from poolkeeper.sandbox.google.job import EmulatedJob
from poolkeeper.sandbox.google.quotas import Quotas
from poolkeeper.sandbox.google.validation import SKIP_QUOTA_CHECK
from poolkeeper.sandbox.google.vm_group import VmGroup
from poolkeeper.sandbox.google.wire import JobState, TaskPhase

AGENT_WINDOW_SECONDS = 1080
RUNNING_AND_WAITING_AFTER_CANCEL = {
    "Failed": (TaskPhase.FAILED, TaskPhase.UNEXECUTED),
    "Unexecuted": (TaskPhase.UNEXECUTED, TaskPhase.UNEXECUTED),
    "Unchanged": (None, None),
}


class Lifecycle:
    """The state machine of one job. Each step resizes the job's VM group, and changes its state when that is due."""

    def __init__(self, job: EmulatedJob, quotas: Quotas) -> None:
        self.job = job
        self._emulator_state = job.emulator_state
        self.vm_group = VmGroup(job, quotas)
        self.dispatcher = Dispatcher(job)
        self._failure = ""

    def stop(self, state: JobState) -> None:
        """Begin a cancellation or a deletion."""
        if self.job.state != state:
            self.job.set_state(state)
            self.dispatcher.halt(*RUNNING_AND_WAITING_AFTER_CANCEL[self._emulator_state.behaviour.tasks_after_cancel])

    def step(self) -> None:
        self.vm_group.release_removed()
        if not self.dispatcher.tasks_left:
            self._wind_down()
        elif self.job.state == JobState.QUEUED:
            self._step_queued()
        elif self.job.state == JobState.SCHEDULED:
            self._step_scheduled()
        elif self.job.state == JobState.RUNNING:
            if time.monotonic() - self.job.changed_at > self._emulator_state.behaviour.max_running_seconds:
                self._fail("Job failed because it ran for longer than the limit.")
            self._resize()

    def _step_queued(self) -> None:
        job = self.job
        behaviour = self._emulator_state.behaviour
        if not self._has_passed(job.changed_at, behaviour.queue_seconds):
            return
        checks_quota = behaviour.quota_check == "Queued" and job.message.labels.get(SKIP_QUOTA_CHECK) != "true"
        if job.config_error:
            self._reject(job.config_error)
        elif self._has_passed(job.created_at, behaviour.max_queued_seconds):
            self._fail("Job failed because it was queued for longer than the limit.")
        elif not checks_quota or self.vm_group.passes_quota_check(self._vms_wanted()):
            self._schedule()

    def _schedule(self) -> None:
        if self.job.plan.vm_creation_error:
            self._reject(self.job.plan.vm_creation_error)
        else:
            self.job.set_state(JobState.SCHEDULED)
            self._resize()

    def _reject(self, config_error: str) -> None:
        self.job.set_state(JobState.SCHEDULED)
        self.job.add_event("OPERATIONAL_INFO", wording.non_retryable(config_error))
        self._fail(wording.non_retryable(config_error))

    def _step_scheduled(self) -> None:
        job = self.job
        behaviour = self._emulator_state.behaviour
        self._resize()
        if not self.vm_group.vms:
            if self._has_passed(job.changed_at, behaviour.lap_seconds):
                job.set_state(JobState.QUEUED, via="SCHEDULED_PENDING_QUEUED")
        elif not behaviour.agents_report and self._has_passed(job.changed_at, AGENT_WINDOW_SECONDS):
            self._fail(wording.no_agent(AGENT_WINDOW_SECONDS))

    def _resize(self) -> None:
        wanted = self._vms_wanted()
        self.vm_group.grow_to(wanted)
        for vm in self.vm_group.newly_booted():
            self.dispatcher.add_vm(vm)
        if self._emulator_state.behaviour.idle_vms_removed:
            live = self.vm_group.live_vms
            idle = [vm for vm in reversed(live) if not vm.attempts]
            for vm in idle[: max(len(live) - wanted, 0)]:
                self.vm_group.remove(vm)

    def _vms_wanted(self) -> int:
        at_once: int = min(self.job.group.parallelism, self.dispatcher.tasks_left)
        return min(math.ceil(at_once / self.job.plan.tasks_per_vm), self.job.plan.max_vms)

    def _fail(self, reason: str) -> None:
        self._failure = reason
        self.dispatcher.halt(TaskPhase.FAILED, TaskPhase.UNEXECUTED)

    def _wind_down(self) -> None:
        job = self.job
        for vm in self.vm_group.live_vms:
            self.vm_group.remove(vm)
        if self.vm_group.vms:
            return
        if job.state == JobState.DELETION_IN_PROGRESS:
            job.is_deleted = self._has_passed(job.changed_at, self._emulator_state.behaviour.vm_removal_seconds)
        elif job.state == JobState.CANCELLATION_IN_PROGRESS:
            job.set_state(JobState.CANCELLED)
        elif reason := self._failure or self.dispatcher.failure:
            via = "SCHEDULED_PENDING_FAILED" if job.state == JobState.SCHEDULED else ""
            job.set_state(JobState.FAILED, via=via, reason=reason)
        else:
            job.set_state(JobState.SUCCEEDED)

    def _has_passed(self, since: float, service_seconds: float) -> bool:
        return time.monotonic() - since >= self._emulator_state.real_seconds(service_seconds)
