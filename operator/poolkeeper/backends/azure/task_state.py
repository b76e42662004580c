"""Reads what Azure says of a task."""

from collections.abc import Mapping
from typing import NamedTuple

from poolkeeper.backends.azure.ids import parse_task_id
from poolkeeper.backends.azure.wire import Json, epoch

# The exit codes for SIGKILL and SIGTERM, as a shell reports them and as the node agent does.
_KILLED = (137, 143, -9, -15)
# The node and the service time a task by different clocks.
_CLOCK_SLACK = 0.01


class TaskState(NamedTuple):
    """One try, as Azure's listing of a Batch job's tasks shows it."""

    task: int
    attempt: int
    state: str
    # How often Azure says that it restarted the try. We allow Azure no retries, so each restart was an interruption.
    restarts: int = 0
    requeued_at: float | None = None
    node: str | None = None
    started: float | None = None
    ended: float | None = None
    exit_code: int | None = None
    # Azure's failureInfo, which may be empty. None unless the try failed.
    failure: Json | None = None

    @classmethod
    def read(cls, task: Json) -> "TaskState | None":
        """Return None if the task's id is not one of ours."""
        if (parsed := parse_task_id(task["id"])) is None:
            return None
        run = task.get("executionInfo") or {}
        failure = run.get("failureInfo")
        if not failure:
            failure = None if run.get("result", "success").lower() == "success" else {}
        return cls(
            *parsed,
            state=task["state"].lower(),
            restarts=max(run.get("requeueCount", 0), run.get("retryCount", 0)),
            requeued_at=epoch(run.get("lastRequeueTime")),
            node=(task.get("nodeInfo") or {}).get("nodeId"),
            started=epoch(run.get("startTime")),
            ended=epoch(run.get("endTime")),
            exit_code=run.get("exitCode"),
            failure=failure,
        )

    @property
    def seconds(self) -> float | None:
        return self.ended - self.started if self.started and self.ended else None

    @property
    def was_killed(self) -> bool:
        return self.failure is not None and (self.failure.get("code") == "TaskEnded" or self.exit_code in _KILLED)

    @property
    def is_node_fault(self) -> bool:
        return self.failure is not None and self.failure.get("category", "").lower() == "servererror"

    @property
    def failed_to_upload(self) -> bool:
        """Once the command has ended by itself, only an upload is left to go wrong."""
        if self.failure is None or self.exit_code is None:
            return False
        code = self.failure.get("code") or ""
        return code.startswith("FileUpload") or (self.exit_code == 0 and code != "TaskEnded")

    def apart_from_uploads(self) -> "TaskState":
        """Return the try with the result that its exit code gives, ignoring a failed upload."""
        if not self.failed_to_upload:
            return self
        return self._replace(failure={} if self.exit_code else None)

    def ran_past(self, timeout: float | None) -> bool:
        """Azure has no failure code for a timeout, so this goes by the run time."""
        if not timeout or self.exit_code == 0 or self.seconds is None:
            return False
        return self.seconds >= timeout * (1 - _CLOCK_SLACK if self.was_killed else 1)

    def lost_the_run_from(self, started: float | None) -> bool:
        """Whether the try has been interrupted since it was seen to start then. Azure may not count a preemption."""
        return started is not None and (self.state == "active" or self.started not in (None, started))


# The tasks whose ids share a prefix, by id.
Block = Mapping[str, TaskState]
