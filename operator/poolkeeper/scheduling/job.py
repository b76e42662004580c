"""A job's progress: which task goes next, and what a result means. Every backend shares these rules."""

import math
from dataclasses import dataclass, field
from enum import StrEnum

from pyroaring import BitMap

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.job import JobSpec
from poolkeeper.api.job_status import TaskFailure
from poolkeeper.api.units import Resources
from poolkeeper.scheduling.indexes import Tally
from poolkeeper.scheduling.ledger import Ledger
from poolkeeper.scheduling.sheets import Items

RECENT_FAILURES = 10
_SHOWN_CHARACTERS = 256


class Outcome(StrEnum):
    SUCCEEDED = "Succeeded"
    ERROR = "Error"
    TIMEOUT = "Timeout"
    START_FAILED = "StartFailed"
    TOO_MANY_INTERRUPTIONS = "TooManyInterruptions"


@dataclass(frozen=True, slots=True)
class Result:
    """How one try ended."""

    index: int
    attempt: int
    outcome: Outcome
    seconds: float | None = None
    exit_code: int | None = None
    message: str = ""


@dataclass(frozen=True)
class Inputs:
    """What a job reads from other objects."""

    env: dict[str, str] = field(default_factory=dict, repr=False)
    items: Items | None = None
    hidden: tuple[str, ...] = field(default=(), repr=False)


def redact(text: str, secrets: tuple[str, ...]) -> str:
    """Clouds quote the request in their errors."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "[hidden]")
    return text


class Job:
    def __init__(self, namespace: str, name: str, uid: str, created: float, spec: JobSpec, ledger: Ledger) -> None:
        self.namespace, self.name, self.uid, self.created = namespace, name, uid, created
        self.ledger = ledger
        self.inputs: Inputs | None = None
        # Start times of the tasks that the backend reports running.
        self.running: dict[int, float] = {}
        # Set while something outside the job keeps it from starting tasks.
        self.held = False
        # The backend's reason for not starting more, if it has one of its own.
        self.waits_for: Cause | None = None
        self.edit(spec)
        self.waiting = self._unclaimed()

    def edit(self, spec: JobSpec, deadlines_first: bool = False) -> None:
        self.spec = spec
        self.base_request = spec.resources.request
        due = (deadlines_first and self.deadline) or math.inf
        self.rank = (-spec.priority, due, self.created, self.ledger.arrival, self.uid)
        self.width = 0 if spec.suspend else 1 if spec.in_order else spec.parallelism or math.inf

    def _unclaimed(self) -> BitMap:
        ledger = self.ledger
        return BitMap(range(ledger.total)) - ledger.succeeded - ledger.failed - ledger.submitted

    def touch(self) -> None:
        self.ledger.revision += 1

    def pin_sheet(self, total: int, digest: str) -> None:
        self.ledger.total, self.ledger.sheet_digest = total, digest
        self.waiting = self._unclaimed()
        self.touch()

    @property
    def unfinished(self) -> int:
        return len(self.waiting) + len(self.ledger.submitted)

    @property
    def limit(self) -> int:
        """How many tasks may run at once just now."""
        if self.held or self.inputs is None or self.ledger.verdict:
            return 0
        return int(min(self.width, self.unfinished))

    @property
    def startable(self) -> int:
        return max(0, self.limit - len(self.ledger.submitted))

    @property
    def over(self) -> bool:
        """Nothing more will start, though tasks of a stopped job may still run."""
        return self.ledger.verdict is not None or (self.ledger.total > 0 and not self.unfinished)

    @property
    def deadline(self) -> float | None:
        return None if self.spec.finish_within is None else self.created + self.spec.finish_within

    def attempt(self, index: int) -> int:
        return self.ledger.failures.get(index) + 1

    def request(self, attempt: int, node: Resources) -> Resources:
        if attempt == 1:
            return self.base_request
        grown = self.base_request.memory * self.spec.retry_memory_factor ** (attempt - 1)
        return self.base_request._replace(memory=max(self.base_request.memory, int(min(grown, node.memory))))

    def shared_variables(self, attempt: int, node: Resources) -> dict[str, str]:
        request = self.request(attempt, node)
        variables = {"TASK_COUNT": str(self.ledger.total), "TASK_ATTEMPT": str(attempt)}
        variables["TASK_CPU"] = f"{request.cores:g}"
        if request.memory:
            variables["TASK_MEMORY"] = str(request.memory)
        return variables

    def own_variables(self, index: int) -> dict[str, str]:
        items = self.inputs and self.inputs.items
        return {"TASK_INDEX": str(index), **(items.variables(index) if items else {})}

    def take_next(self) -> int:
        """Hand out the lowest waiting index, which puts retries first."""
        index = self.waiting.min()
        self.waiting.remove(index)
        self.ledger.submitted.add(index)
        self.touch()
        return index

    def take(self, indexes: BitMap) -> None:
        self.waiting -= indexes
        self.ledger.submitted |= indexes
        self.touch()

    def give_back(self, indexes: BitMap) -> None:
        """These ended with no result of their own, or never started, and go again for free."""
        if returned := indexes & self.ledger.submitted:
            self.ledger.submitted -= returned
            self.waiting |= returned
            self.running = {index: since for index, since in self.running.items() if index not in returned}
            self.touch()

    def note_start(self, index: int, since: float) -> None:
        self.running[index] = since
        if self.ledger.started_at is None:
            self.ledger.started_at = since
            self.touch()

    def note_interruptions(self, index: int, count: int, ran_for: float = 0.0) -> int:
        """Returns how many this task has suffered."""
        self.ledger.preemptions += count
        self.ledger.longest_interrupted = max(self.ledger.longest_interrupted, ran_for)
        self.touch()
        return self.ledger.interruptions.add(index, count)

    def record(self, result: Result) -> None:
        """A result that was already recorded is ignored, so backends may repeat themselves."""
        ledger, index = self.ledger, result.index
        if not (index in ledger.submitted or index in self.waiting) or result.attempt != self.attempt(index):
            return
        ledger.submitted.discard(index)
        self.waiting.discard(index)
        self.running.pop(index, None)
        ledger.interruptions.pop(index)
        self.touch()
        if result.outcome is Outcome.SUCCEEDED:
            ledger.succeeded.add(index)
            ledger.failures.pop(index)
            if result.seconds is not None:
                ledger.durations.add(result.seconds)
        else:
            self._record_failure(result)

    def _record_failure(self, result: Result) -> None:
        ledger, spec, index = self.ledger, self.spec, result.index
        item = self.own_variables(index).get("TASK_ITEM")
        failure = TaskFailure(
            index=index,
            item=item and item[:_SHOWN_CHARACTERS],
            attempt=result.attempt,
            exit_code=result.exit_code,
            reason=result.outcome,
            message=(result.message or f"exited with code {result.exit_code}")[:_SHOWN_CHARACTERS],
        )
        ledger.recent_failures = [*ledger.recent_failures, failure][-RECENT_FAILURES:]
        hopeless = result.exit_code in spec.no_retry_exit_codes or result.outcome is Outcome.TOO_MANY_INTERRUPTIONS
        if result.attempt <= spec.retries and not hopeless:
            ledger.failures.add(index)
            self.waiting.add(index)
            return
        ledger.failures.pop(index)
        ledger.failed.add(index)
        if spec.max_failed_tasks is not None and len(ledger.failed) > spec.max_failed_tasks:
            self.stop(Reason.MAX_FAILED_TASKS_EXCEEDED, f"more than {spec.max_failed_tasks} tasks failed for good")

    def redact(self, text: str) -> str:
        """For whatever a cloud says about this job."""
        return redact(text, self.inputs.hidden) if self.inputs else text

    def stop(self, reason: Reason, message: str) -> None:
        if self.ledger.verdict is None:
            self.ledger.verdict = Cause(reason, message)
            self.touch()

    def finish(self, now: float) -> None:
        ledger = self.ledger
        if ledger.failed:
            self.stop(Reason.TASKS_FAILED, f"{len(ledger.failed)} of {ledger.total} tasks failed")
        self.give_back(ledger.submitted)
        ledger.finished_at = now
        self.inputs = None
        self.touch()

    def rerun(self) -> None:
        ledger = self.ledger
        ledger.rerun = self.spec.rerun
        ledger.failed, ledger.failures, ledger.interruptions = BitMap(), Tally(), Tally()
        ledger.verdict = ledger.finished_at = ledger.started_at = None
        ledger.recent_failures = []
        self.waiting = self._unclaimed()
        self.touch()
