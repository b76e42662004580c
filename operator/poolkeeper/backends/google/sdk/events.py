"""Reads Google's jobs and tasks from their status events, which come in any order."""

import re
from typing import Any

from google.cloud import batch_v1

from poolkeeper.backends.google import mounts, names
from poolkeeper.backends.google.states import (
    ENDED,
    VM_FAULTS,
    VM_SILENT,
    BatchJob,
    BatchJobState,
    BatchTaskCounts,
    LostTry,
    Shortage,
    TaskHistory,
    WaveLog,
)

# A raw protobuf message. Reading through the SDK's wrappers costs 25 times as much.
Message = Any

_State = batch_v1.JobStatus.State
_JOB_STATES = {
    _State.QUEUED: BatchJobState.QUEUED,
    _State.CANCELLATION_IN_PROGRESS: BatchJobState.STOPPING,
    _State.DELETION_IN_PROGRESS: BatchJobState.STOPPING,
    _State.SUCCEEDED: BatchJobState.SUCCEEDED,
    _State.FAILED: BatchJobState.FAILED,
    _State.CANCELLED: BatchJobState.CANCELLED,
}
_TASK_RUNNING = 3
_TASK_FAILED = 4
_TASK_SUCCEEDED = 5
_NUMBER = r"(\d+(?:\.\d+)?)"
_QUOTA_BEFORE_START = re.compile(rf"Quota: (\w+), limit: {_NUMBER}, usage: {_NUMBER}, wanted: {_NUMBER}")
_QUOTA_AT_CREATION = re.compile(rf"Quota '?(\w+)'? exceeded\.\s*Limit: {_NUMBER}")
_INSTANCE = re.compile(r"/instances/([\w-]+)")
_Destination = batch_v1.LogsPolicy.Destination


def _when(event: Message) -> float:
    return float(event.event_time.seconds + event.event_time.nanos / 1e9)


def batch_job(job: Message, digest: str) -> BatchJob:
    state = _JOB_STATES.get(job.status.state, BatchJobState.ACTIVE)
    groups = job.status.task_groups
    counts = groups["group0"].counts if "group0" in groups else {}
    return BatchJob(
        state=state,
        counts=BatchTaskCounts(*(counts.get(name.upper(), 0) for name in BatchTaskCounts._fields)) if counts else None,
        shortage=_latest_shortage(job),
        why_failed=_why_failed(job) if state is BatchJobState.FAILED else "",
        namespace=job.labels.get(names.NAMESPACE_KEY, ""),
        job_uid=job.labels.get(names.JOB_UID_KEY, ""),
        digest=digest,
        log=wave_log(job),
        pool=job.labels.get(names.POOL_DIGEST_KEY) or job.labels.get(names.POOL_KEY, ""),
        scheduled_at=_scheduled_at(job),
        ended_at=max(map(_when, job.status.status_events), default=None) if state in ENDED else None,
    )


def _scheduled_at(job: Message) -> float | None:
    events = (event for event in job.status.status_events if " to SCHEDULED for job " in event.description)
    return max(map(_when, events), default=None)


def wave_log(job: Message) -> WaveLog | None:
    policy = job.logs_policy
    log = WaveLog(job.uid, job.create_time.seconds)
    if policy.destination == _Destination.PATH and policy.logs_path.startswith(mounts.LOGS_ON_VM):
        _, _, number = job.name.rpartition("-")
        return log._replace(folder=f"{mounts.logs_folder(job.labels.get(names.JOB_UID_KEY, ''))}/{number}")
    if policy.destination == _Destination.CLOUD_LOGGING:
        return log
    return None


def _latest_shortage(job: Message) -> Shortage | None:
    found = filter(None, map(_shortage, job.status.status_events))
    return max(found, key=lambda shortage: shortage.time, default=None)


def _shortage(event: Message) -> Shortage | None:
    text = event.description
    if match := _QUOTA_BEFORE_START.search(text):
        limit, usage, wanted = map(float, match.groups()[1:])
        return Shortage(_when(event), match[0], match[1], limit, max(0.0, limit - usage) / max(wanted, 1))
    if match := _QUOTA_AT_CREATION.search(text):
        return Shortage(_when(event), match[0], match[1], float(match[2]))
    if "CODE_GCE_QUOTA_EXCEEDED" in text or "inadequate quotas" in text:
        return Shortage(_when(event), text[-200:], "an unnamed quota")
    if "ZONE_RESOURCE_POOL_EXHAUSTED" in text:
        return Shortage(_when(event), "the zones have no machines of this type to spare")
    return None


def _why_failed(job: Message) -> str:
    events = sorted(job.status.status_events, key=_when)
    informative = [
        event
        for event in events
        if not re.fullmatch(r"Job state is set from \S+ to \S+ for job \S+", event.description)
    ]
    if not events:
        return "Google gives no cause"
    return str((informative or events)[-1].description)


def task_history(task: Message) -> TaskHistory:
    """Replay a task's status events in the order of their times."""
    started: float | None = None
    seconds: float | None = None
    exit_code: int | None = None
    node: str | None = None
    lost = []
    vm_timeouts = 0
    longest_lost = 0.0
    running = False
    for event in sorted(task.status.status_events, key=_when):
        code = event.task_execution.exit_code
        if code or event.task_state in (_TASK_FAILED, _TASK_SUCCEEDED):
            if running:
                node = _node(event) or node
                if code == VM_SILENT:
                    vm_timeouts += 1
            else:
                # No event showed this try running, so its start is unknown.
                started = None
                node = _node(event)
            seconds = _when(event) - started if started else None
            exit_code = code or None
            running = False
            if code in VM_FAULTS:
                longest_lost = max(longest_lost, seconds or 0.0)
                lost.append(LostTry(node, started, seconds))
        elif event.task_state == _TASK_RUNNING:
            started = _when(event)
            seconds = None
            exit_code = None
            node = _node(event)
            running = True
    return TaskHistory(started, seconds, exit_code, len(lost), longest_lost, vm_timeouts, node, tuple(lost))


def _node(event: Message) -> str | None:
    """The instance id of the event's VM, which only the event's description gives."""
    match = _INSTANCE.search(event.description)
    return match[1] if match else None
