"""The record of one job and its tasks: what the service stores and shows."""

import random
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property

from poolkeeper.sandbox.google import wording
from poolkeeper.sandbox.google.behaviour import EmulatorState
from poolkeeper.sandbox.google.names import Location
from poolkeeper.sandbox.google.plan import plan_vms
from poolkeeper.sandbox.google.task_log import WrittenLog
from poolkeeper.sandbox.google.validation import fill_defaults
from poolkeeper.sandbox.google.wire import JobState, Message, TaskPhase, copy_of, new

UNKNOWN_ENUM = 99


class EmulatedJob:
    """A Batch job as the service stores it: its definition, its state, and its tasks' states, events and logs."""

    def __init__(
        self, emulator_state: EmulatorState, parent: str, location: Location, job_id: str, definition: Message
    ) -> None:
        self.emulator_state = emulator_state
        self.location = location
        self.id = job_id
        message = copy_of(definition)
        self._message = message
        self.group = message.task_groups[0]
        fill_defaults(self.group)
        self.plan = plan_vms(message, location.region, emulator_state.behaviour)
        self.config_error = emulator_state.behaviour.reject_jobs or self.plan.config_error
        self.project = location.project_number if emulator_state.behaviour.use_project_number else parent.split("/")[1]
        self.internal_name = f"projects/{self.project}/locations/{location.region}/jobs/{job_id}"
        self.uid = f"{job_id[:20]}-{uuid.uuid4()}"
        message.uid = self.uid
        self.priority: int = message.priority
        message.name = f"{parent}/jobs/{job_id}"
        self.group.name = f"{self.internal_name}/taskGroups/group0"
        message.allocation_policy.labels["batch-job-id"] = job_id
        message.create_time.FromNanoseconds(time.time_ns())
        message.update_time.CopyFrom(message.create_time)
        message.status.Clear()
        self.state = JobState.QUEUED
        message.status.state = self.state
        self.created_at = self.changed_at = time.monotonic()
        self.is_deleted = False
        self.task_states = [TaskPhase.PENDING] * self.group.task_count
        self.counts = Counter({TaskPhase.PENDING: len(self.task_states)})
        self._task_statuses: dict[int, Message] = {}
        self.logs_policy = message.logs_policy
        self.task_logs: defaultdict[int, WrittenLog] = defaultdict(WrittenLog)

    def task_id(self, index: int) -> str:
        return f"{self.uid}-group0-{index}"

    @property
    def message(self) -> Message:
        status = self._message.status
        if "group0" in status.task_groups:
            counts = status.task_groups["group0"].counts
            counts.clear()
            counts.update({state.name: count for state, count in self.counts.items() if count})
        return self._message

    @property
    def has_ended(self) -> bool:
        return self.state in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)

    def set_state(self, state: JobState, *, via: str = "", reason: str = "") -> None:
        """Change the job's state, with an event. `via` is a state on the way that only events mention."""
        status = self._message.status
        now = time.monotonic()
        if via:
            self.add_event("STATUS_CHANGED", wording.job_change(self.state.name, via, self.internal_name))
        text = wording.job_change(via or self.state.name, state.name, self.internal_name)
        self.add_event("STATUS_CHANGED", text + reason)
        if self.state == JobState.RUNNING:
            status.run_duration.FromNanoseconds(int((now - self.changed_at) * 1e9))
        self.state = state
        status.state = state
        self.changed_at = now
        if not self.config_error and "group0" not in status.task_groups:
            plan = self.plan
            status.task_groups["group0"].instances.add(
                machine_type=plan.machine_type, provisioning_model=plan.model, task_pack=plan.tasks_per_vm
            )

    def add_event(self, kind: str, description: str) -> None:
        self._message.update_time.FromNanoseconds(time.time_ns())
        self._message.status.status_events.add(
            type_=kind, description=description, event_time=self._message.update_time
        )

    def set_task_state(self, index: int, state: TaskPhase) -> None:
        self.counts[self.task_states[index]] -= 1
        self.counts[state] += 1
        self.task_states[index] = state

    def report_task(self, index: int, state: TaskPhase, vm_path: str, exit_code: int | None = None) -> str:
        """Change a task's state with an event, and return the event's text."""
        text = wording.task_change(self.task_states[index].name, state.name, vm_path, exit_code)
        if index not in self._task_statuses:
            self._task_statuses[index] = new("TaskStatus")
        event = self._task_statuses[index].status_events.add(type_="STATUS_CHANGED", description=text, task_state=state)
        event.event_time.seconds, event.event_time.nanos = divmod(time.time_ns(), 10**9)
        if exit_code is not None:
            event.task_execution.exit_code = exit_code
        self.set_task_state(index, state)
        return text

    def listed_indexes(self) -> Sequence[int]:
        behaviour = self.emulator_state.behaviour
        listed_at = self.created_at + self.emulator_state.real_seconds(behaviour.tasks_listed_after_seconds)
        if self.config_error or (time.monotonic() < listed_at and not self.has_ended):
            return ()
        return self._shuffled_indexes if behaviour.shuffle_tasks else range(len(self.task_states))

    def shown(self) -> Message:
        job = copy_of(self.message)
        self._distort(job.status, JobState.SCHEDULED)
        return job

    def show_task(self, index: int, task: Message) -> None:
        task.name = f"{self.group.name}/tasks/{index}"
        if index in self._task_statuses:
            task.status.CopyFrom(self._task_statuses[index])
        task.status.state = self.task_states[index]
        self._distort(task.status, TaskPhase.ASSIGNED)

    @cached_property
    def _shuffled_indexes(self) -> list[int]:
        return random.Random(0).sample(range(len(self.task_states)), len(self.task_states))

    def _distort(self, status: Message, passing_state: int) -> None:
        """Apply the `shuffle_events` and `unknown_enums` behaviours to a status that is about to be sent."""
        if self.emulator_state.behaviour.shuffle_events:
            status.status_events.reverse()
            # Neither end of the list may be trusted to hold the newest event.
            if len(status.status_events) > 2:
                status.status_events.insert(0, copy_of(status.status_events.pop()))
        if self.emulator_state.behaviour.unknown_enums:
            if status.state == passing_state:
                status.state = UNKNOWN_ENUM
            for event in status.status_events:
                if event.task_state == TaskPhase.ASSIGNED:
                    event.task_state = UNKNOWN_ENUM
