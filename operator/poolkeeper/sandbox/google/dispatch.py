"""Puts a job's tasks on free slots, and decides what follows each try."""

import asyncio
from collections import deque

from google.cloud import batch_v1

from poolkeeper.sandbox.google import wording
from poolkeeper.sandbox.google.attempt import Attempt
from poolkeeper.sandbox.google.job import EmulatedJob
from poolkeeper.sandbox.google.validation import IN_ORDER
from poolkeeper.sandbox.google.vm_group import EmulatedVm
from poolkeeper.sandbox.google.wire import JobState, TaskPhase


class Dispatcher:
    """Holds one job's waiting tasks and free slots. It starts tries, and retries or fails the tasks that fail."""

    def __init__(self, job: EmulatedJob) -> None:
        self._job = job
        self._emulator_state = job.emulator_state
        self._in_order = job.group.scheduling_policy == IN_ORDER
        self._waiting = deque((index, 0) for index in range(job.group.task_count))
        self._free_slots: deque[EmulatedVm] = deque()
        self._interrupted_as: TaskPhase | None = None
        self._is_halted = False
        self.running: dict[Attempt, asyncio.Task[None]] = {}
        self.failure = ""

    @property
    def tasks_left(self) -> int:
        return len(self._waiting) + len(self.running)

    def add_vm(self, vm: EmulatedVm) -> None:
        self._free_slots.extend([vm] * self._job.plan.tasks_per_vm)
        self._fill_slots()

    def halt(self, running_become: TaskPhase | None, waiting_become: TaskPhase | None) -> None:
        """Stop every task. None leaves a task in the state it last showed."""
        if self._is_halted:
            return
        self._is_halted = True
        self._interrupted_as = running_become
        if waiting_become:
            for index, _ in self._waiting:
                self._job.set_task_state(index, waiting_become)
        self._waiting.clear()
        for attempt in self.running:
            attempt.stop(wording.UNKNOWN_FAILURE)

    def _fill_slots(self) -> None:
        while self._waiting and self._free_slots and len(self.running) < self._job.group.parallelism:
            vm = self._free_slots.popleft()
            if vm.removed_at is None:
                attempt = Attempt(self._job, vm.agent, *self._waiting.popleft())
                vm.attempts.add(attempt)
                self._job.report_task(attempt.index, TaskPhase.ASSIGNED, vm.path)
                self.running[attempt] = asyncio.create_task(self._run(attempt, vm))

    async def _run(self, attempt: Attempt, vm: EmulatedVm) -> None:
        exit_code = await attempt.pause(
            self._emulator_state.real_seconds(self._emulator_state.behaviour.assigned_seconds)
        )
        if not exit_code:
            if self._job.state == JobState.SCHEDULED:
                self._job.set_state(JobState.RUNNING)
            self._job.report_task(attempt.index, TaskPhase.RUNNING, vm.path)
            exit_code = await attempt.run()
        del self.running[attempt]
        vm.attempts.remove(attempt)
        if exit_code == 0:
            self._job.report_task(attempt.index, TaskPhase.SUCCEEDED, vm.path)
        elif not self._is_halted:
            self._fail(attempt, vm, exit_code)
        elif self._interrupted_as == TaskPhase.FAILED:
            self._job.report_task(attempt.index, TaskPhase.FAILED, vm.path, exit_code)
        elif self._interrupted_as:
            self._job.report_task(attempt.index, self._interrupted_as, vm.path)
        self._free_slots.appendleft(vm)
        self._fill_slots()

    def _fail(self, attempt: Attempt, vm: EmulatedVm, exit_code: int) -> None:
        behaviour = self._emulator_state.behaviour
        event = self._job.report_task(attempt.index, TaskPhase.FAILED, vm.path, exit_code)
        if self._may_retry(attempt, exit_code):
            if not behaviour.failed_between_attempts:
                self._job.set_task_state(attempt.index, TaskPhase.PENDING)
            goes_first = self._in_order and behaviour.in_order_retries_first
            next_try = (attempt.index, attempt.retry + 1)
            if goes_first:
                self._waiting.appendleft(next_try)
            else:
                self._waiting.append(next_try)
            return
        if not self.failure:
            self.failure = wording.task_failed_job(attempt.index, event)
        if behaviour.failure_stops_siblings or (self._in_order and not behaviour.in_order_continues_after_failure):
            self.halt(TaskPhase.FAILED, TaskPhase.UNEXECUTED)

    def _may_retry(self, attempt: Attempt, exit_code: int) -> bool:
        spec = self._job.group.task_spec
        if attempt.retry >= spec.max_retry_count:
            return False
        for policy in spec.lifecycle_policies:
            # RETRY_TASK retries only the listed exit codes, and FAIL_TASK retries all the others.
            is_listed = exit_code in policy.action_condition.exit_codes
            retries_listed = policy.action == batch_v1.LifecyclePolicy.Action.RETRY_TASK
            if is_listed != retries_listed:
                return False
        return True
