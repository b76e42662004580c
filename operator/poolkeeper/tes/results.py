"""Says how a task ended, from the result that its script wrote, or else from what the operator saw."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from poolkeeper.api.conditions import timestamp
from poolkeeper.client import JobView, TaskTry
from poolkeeper.tes import locations
from poolkeeper.tes.request import TesState

# Cromwell reads a size as a 32-bit number, and fails the call on a larger one.
_LARGEST_LISTED_FILE = 2**31 - 1
_MOST_LISTED_FILES = 1000
_MOST_ERRORS = 20
_KILLED = 137


@dataclass
class TaskResult:
    """A task's final state, with the parts of its TES log."""

    state: TesState
    executor_logs: list[dict[str, Any]] = field(default_factory=list)
    outputs: list[dict[str, str]] = field(default_factory=list)
    system_logs: list[str] = field(default_factory=list)
    # Whether each input and output was a FILE or a DIRECTORY, by its path. The views move these out of the log.
    types: dict[str, str] = field(default_factory=dict)

    def as_log(self, now: float) -> dict[str, Any]:
        log: dict[str, Any] = {"logs": self.executor_logs, "outputs": self.outputs, "system_logs": self.system_logs}
        if self.types:
            log["types"] = self.types
        start = self.executor_logs[0].get("start_time") if self.executor_logs else None
        return log | ({"start_time": start} if start else {}) | {"end_time": timestamp(now)}


def system_error(reason: str) -> TaskResult:
    return TaskResult(TesState.SYSTEM_ERROR, system_logs=[reason])


def read_result(content: bytes) -> TaskResult:
    """After a line with the exit code, the file holds records. Each field ends with a null character."""
    _, _, records = content.decode(errors="replace").partition("\n")
    fields = iter(records.split("\0")[:-1])
    result = TaskResult(TesState.COMPLETE)
    try:
        for kind in fields:
            _add_record(result, kind, fields)
    except (ValueError, OverflowError):
        return system_error("the task's result on the storage is damaged")
    if result.state is TesState.COMPLETE and (result.system_logs or not result.executor_logs):
        result.state = TesState.SYSTEM_ERROR
    result.system_logs = result.system_logs[:_MOST_ERRORS]
    return result


def _add_record(result: TaskResult, kind: str, fields: Iterator[str]) -> None:
    if kind == "executor":
        code, began, ended, stdout, stderr = islice(fields, 5)
        times = {"start_time": timestamp(int(began)), "end_time": timestamp(int(ended))}
        result.executor_logs.append(times | {"exit_code": int(code), "stdout": stdout, "stderr": stderr})
    elif kind == "output":
        size, path, url, rest = islice(fields, 4)
        if size.isdecimal() and int(size) <= _LARGEST_LISTED_FILE and len(result.outputs) < _MOST_LISTED_FILES:
            result.outputs.append({"url": locations.url_below(url, rest), "path": path, "size_bytes": size})
    elif kind == "type":
        path, file_type = islice(fields, 2)
        result.types[path] = file_type
    elif kind == "error":
        (message,) = islice(fields, 1)
        result.system_logs.append(message)
    elif kind == "failed":
        result.state = TesState.EXECUTOR_ERROR
    else:
        raise ValueError(kind)


def without_result(job: JobView, index: int, last_try: TaskTry | None) -> TaskResult:
    """The end of a task whose script left no result: it never ran, or it was killed."""
    failed = job.condition("Failed")
    if index in job.to_cancel or (job.spec.get("cancel") and index not in job.failed):
        return TaskResult(TesState.CANCELED, system_logs=[f"the task was cancelled in ArrayJob {job.name}"])
    if index in job.succeeded:
        return system_error(f"task {index} of ArrayJob {job.name} succeeded, but its result is not on the storage")
    if index not in job.failed:
        return system_error(f"{failed.reason}: {failed.message}" if failed else f"ArrayJob {job.name} has ended")
    recent = next((failure for failure in job.status.recent_failures or () if failure.index == index), None)
    if recent:
        reasons = [f"{recent.reason}: {recent.message}", *filter(None, [recent.output])]
    else:
        outcome = last_try.outcome if last_try else "Error"
        reasons = [f"{outcome}; see poolkeeper logs {job.name} --index {index}"]
    if last_try and (last_try.outcome == "OOMKilled" or last_try.exit_code == _KILLED):
        # Engines retry with more memory on this exit code.
        return TaskResult(TesState.EXECUTOR_ERROR, [{"exit_code": _KILLED}], system_logs=reasons)
    return TaskResult(TesState.SYSTEM_ERROR, system_logs=reasons)
