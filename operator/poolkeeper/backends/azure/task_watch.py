"""Turns listings of a Batch job's tasks into task events. No I/O."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.units import format_duration
from poolkeeper.backends.azure import provider_state
from poolkeeper.backends.azure.ids import BLOCK, blocks_of
from poolkeeper.backends.azure.task_state import Block, TaskState
from poolkeeper.jobs import launcher
from poolkeeper.jobs.indexes import Counts
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.jobs.task_events import Ended, Interrupted, Outcome, Place, Requeued, Started, TaskEvent

# Says where a try ran.
Locate = Callable[[TaskState], Place]


class Changes(NamedTuple):
    """How a listing of tasks differs from the previous listing."""

    # The tries that differ, if they are the current tries of submitted tasks.
    tasks: list[TaskState]
    blocks: dict[int, Block]
    # The blocks that are new, or have gained or lost tasks. All their current tries are in `tasks`.
    rebuilt: list[int]


class ListingResult(NamedTuple):
    """What `TaskWatch.apply` found in a listing's changes."""

    task_events: list[TaskEvent]
    # The tries that have just been seen to end with a result.
    ended: list[TaskState]


class TaskWatch:
    """Remembers the last listing of one Batch job's tasks, so that only the differences have to be looked at."""

    def __init__(self, trace: str) -> None:
        self._trace = trace
        # The submitted tasks that Azure is known to have, and those of them that are queued.
        self.present = BitMap()
        self.queued = BitMap()
        self.running: dict[int, TaskState] = {}
        # Failed tries that are not reported yet.
        self.failed: dict[int, TaskState] = {}
        self._blocks: dict[int, Block] = {}

    def record_added(self, sent: AbstractBitMap, added: AbstractBitMap) -> None:
        self.present |= added
        self.queued |= added
        for block in blocks_of(sent):
            self._blocks.pop(block, None)

    def forget(self, indexes: AbstractBitMap) -> None:
        self.present -= indexes
        self.queued -= indexes
        for index in indexes:
            self.running.pop(index, None)
            self.failed.pop(index, None)

    def keep_only(self, blocks: Sequence[int]) -> None:
        for block in self._blocks.keys() - blocks:
            del self._blocks[block]

    def compare(self, snapshot: JobSnapshot, blocks: Sequence[int], listed: Mapping[int, Block]) -> Changes:
        changes = Changes([], {}, [])
        differing: list[TaskState] = []
        for block in blocks:
            old = self._blocks.get(block)
            new = listed.get(block, {})
            if old == new:
                continue
            changes.blocks[block] = new
            if old is None or old.keys() != new.keys():
                changes.rebuilt.append(block)
                differing += new.values()
            else:
                differing += [task for name, task in new.items() if task is not old[name] and task != old[name]]
        submitted = snapshot.submitted
        failures = snapshot.tries.failures.get
        for task in differing:
            if task.task in submitted and task.attempt == failures(task.task) + 1:
                changes.tasks.append(task)
        return changes

    def apply(
        self, snapshot: JobSnapshot, changes: Changes, job_has_ended: bool, locate: Locate, now: float
    ) -> ListingResult:
        self._blocks |= changes.blocks
        for block in changes.rebuilt:
            self.present.remove_range(block * BLOCK, (block + 1) * BLOCK)
        task_events: list[TaskEvent] = []
        ended = []
        stopped = BitMap()
        earlier = provider_state.earlier_interruptions(snapshot.provider_state)
        for task in changes.tasks:
            index = task.task
            run = self.running.pop(task.task, None)
            if (run or task.restarts) and (interruption := _interruption(snapshot, earlier, task, run, locate, now)):
                task_events.append(interruption)
            self.present.add(index)
            if task.state == "active":
                self.queued.add(index)
                stopped.add(index)
                continue
            self.queued.discard(index)
            known_start = snapshot.running.get(index)
            since = task.started or known_start or now
            if since != known_start:
                task_events.append(Started(index, since, locate(task)))
            if task.state != "completed":
                self.running[index] = task
            elif task.failure is None:
                self.present.discard(index)
                place = locate(task)
                trace = self._trace
                task_events.append(
                    Ended(index, task.attempt, Outcome.SUCCEEDED, task.seconds, 0, place=place, trace=trace)
                )
                ended.append(task)
            else:
                stopped.add(index)
                # A try that was killed along with its Batch job runs again once that Batch job has been replaced.
                went_with_job = job_has_ended and task.was_killed and not task.ran_past(snapshot.task.timeout)
                if not went_with_job and index not in self.failed:
                    self.failed[index] = task
                    ended.append(task)
        if stopped:
            task_events.append(Requeued(stopped))
        return ListingResult(task_events, ended)


def _interruption(
    snapshot: JobSnapshot, earlier: Counts, task: TaskState, run: TaskState | None, locate: Locate, now: float
) -> Interrupted | None:
    """`run` is the task as it was last seen running."""
    lost = run if run and task.lost_the_run_from(run.started) else None
    counted = snapshot.tries.interruptions.get(task.task) - earlier.get(task.task)
    if not (times := max(task.restarts - counted, int(lost is not None))):
        return None
    if lost is None or lost.started is None:
        place = locate(task._replace(node=None, started=None))
        return Interrupted(task.task, times, place=place, lost_at=task.requeued_at)
    # If Azure didn't count this interruption, `requeued_at` is the time of an earlier one.
    requeued_at = task.requeued_at if task.requeued_at and task.requeued_at >= lost.started else None
    ran_for = max(0.0, (requeued_at or now) - lost.started)
    return Interrupted(task.task, times, ran_for, place=locate(lost), is_timed=requeued_at is not None)


def result_of_failure(task: TaskState, timeout: float | None, cause: str, place: Place, trace: str) -> Ended:
    """`cause` is Azure's own description of the failure."""
    ended = Ended(task.task, task.attempt, Outcome.ERROR, task.seconds, place=place, trace=trace)
    if timeout and task.ran_past(timeout):
        return ended._replace(outcome=Outcome.TIMEOUT, message=f"ran past taskTimeout of {format_duration(timeout)}")
    if task.exit_code is None and launcher.MARKER_PREFIX in cause:
        # Docker found no marker to bind.
        return ended._replace(exit_code=launcher.STORAGE_MISSING_EXIT_CODE)
    outcome = Outcome.START_FAILED if task.exit_code is None else Outcome.ERROR
    says_more = (task.failure or {}).get("code") not in (None, "FailureExitCode")
    return ended._replace(outcome=outcome, exit_code=task.exit_code, message=cause if says_more else "")
