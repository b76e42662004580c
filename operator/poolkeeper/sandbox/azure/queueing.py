"""Moves tasks between states, keeping their job's queue, counts and dependencies in step."""

import heapq
import itertools
from collections.abc import Iterator

from poolkeeper.sandbox.azure.model import JobRecord, Queued, TaskKey, TaskRecord
from poolkeeper.sandbox.azure.wire import Json


def add(job: JobRecord, body: Json) -> TaskRecord:
    task = TaskRecord(body=body, job=job, parents=_parents(body.get("dependsOn", {})))
    job.tasks[body["id"]] = task
    _count(task, 1)
    _queue_when_unblocked(task)
    return task


def move(task: TaskRecord, state: str, failure: Json | None = None) -> None:
    _count(task, -1)
    task.enter(state)
    task.failure = failure
    _count(task, 1)
    if state == "active" and not task.blocked:
        _queue_when_unblocked(task)
    elif state == "completed" and (not failure or _dependency_action(task) == "satisfy"):
        keys: list[TaskKey] = [task.id.lower()]
        if task.id.isdigit():
            keys.append(int(task.id))
        task.job.satisfied.update(keys)
        for key in keys:
            for child in task.job.waiting_for.pop(key, []):
                _queue_when_unblocked(child)


def remove(task: TaskRecord) -> None:
    _count(task, -1)
    task.enter("deleted")
    del task.job.tasks[task.id]


def pop_oldest(job: JobRecord, max_slots: int) -> TaskRecord | None:
    """Take the oldest queued task that needs at most `max_slots` slots."""
    for slots, queue in list(job.queues.items()):
        # Tasks that were terminated or deleted while queued are dropped only here.
        while queue and queue[0].task.state != "active":
            heapq.heappop(queue)
        if not queue:
            del job.queues[slots]
    fitting = [queue for slots, queue in job.queues.items() if slots <= max_slots]
    if not fitting:
        return None
    queue_with_oldest = min(fitting, key=lambda queue: queue[0].serial)
    return heapq.heappop(queue_with_oldest).task


def _count(task: TaskRecord, sign: int) -> None:
    if task.state == "deleted":
        return
    names = [task.state]
    if task.state == "completed":
        names.append("failed" if task.failure else "succeeded")
    elif task.blocked:
        names.append("blocked")
    for name in names:
        task.job.counts[f"tasks/{name}"] += sign
        task.job.counts[f"slots/{name}"] += sign * task.slots


def _parents(depends_on: Json) -> Iterator[TaskKey]:
    ranges = [range(span["start"], span["end"] + 1) for span in depends_on.get("taskIdRanges", [])]
    return itertools.chain([parent.lower() for parent in depends_on.get("taskIds", [])], *ranges)


def _queue_when_unblocked(task: TaskRecord) -> None:
    unmet = next((parent for parent in task.parents if parent not in task.job.satisfied), None)
    is_blocked = unmet is not None
    if task.blocked != is_blocked:
        _count(task, -1)
        task.blocked = is_blocked
        _count(task, 1)
    if unmet is None:
        heapq.heappush(task.job.queues.setdefault(task.slots, []), Queued(task.serial, task))
    else:
        task.job.waiting_for[unmet].append(task)


def _dependency_action(task: TaskRecord) -> str:
    """Return what a failed task's exit conditions do to the tasks that depend on it: block or satisfy."""
    conditions = task.body.get("exitConditions", {})
    code = task.exit_code
    if code is None:
        matches = [conditions.get("preProcessingError")]
    elif code == 0:
        matches = [conditions.get("fileUploadError")]
    else:
        matches = [rule["exitOptions"] for rule in conditions.get("exitCodes", []) if rule["code"] == code]
        ranges = conditions.get("exitCodeRanges", [])
        matches += [rule["exitOptions"] for rule in ranges if rule["start"] <= code <= rule["end"]]
    options: Json = next(filter(None, [*matches, conditions.get("default")]), {})
    return str(options.get("dependencyAction", "block")).lower()
