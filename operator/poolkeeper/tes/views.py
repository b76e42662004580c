"""Builds the answer about a task, in each of TES's three views."""

from typing import Any

from poolkeeper.api.conditions import timestamp
from poolkeeper.tes.database import StoredTask
from poolkeeper.tes.locations import container_path

VIEWS = ("MINIMAL", "BASIC", "FULL")


def task_in_view(stored: StoredTask, view: str) -> dict[str, Any]:
    """Some clients fail on a field that TES doesn't have, so what poolkeeper adds is in `metadata` or `system_logs`."""
    task: dict[str, Any] = {"id": stored.id, "state": stored.state}
    if view == "MINIMAL":
        return task
    # Preempted tries have no entry, since engines take the first for the task's result.
    log = stored.log or {"logs": [], "outputs": [], "system_logs": _why_waiting(stored)}
    if stored.job:
        log["metadata"] = {"job": stored.job, "index": str(stored.job_index)}
    task |= stored.request | {"creation_time": timestamp(stored.created), "logs": [log]}
    _fill_in_types(task, log.pop("types", {}))
    if view == "BASIC":
        del log["system_logs"]
        for executor_log in log["logs"]:
            executor_log.pop("stdout", None)
            executor_log.pop("stderr", None)
        for given in task.get("inputs", ()):
            given.pop("content", None)
    return task


def _fill_in_types(task: dict[str, Any], types: dict[str, str]) -> None:
    """A client may leave out the type of an input or output, or guess it. TES has the server state it once known."""
    for file in (*task.get("inputs", ()), *task.get("outputs", ())):
        if types and (file_type := types.get(container_path(file["path"]))):
            file["type"] = file_type


def _why_waiting(stored: StoredTask) -> list[str]:
    if stored.job is None:
        return ["the task waits for others that can share its ArrayJob"]
    if stored.why_waiting:
        return [stored.why_waiting]
    return []
