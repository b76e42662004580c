"""Turns the histories of a wave's tasks into task events for the job."""

from collections.abc import Mapping

from pyroaring import BitMap

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.units import format_duration
from poolkeeper.backends.google import launcher, names, traces
from poolkeeper.backends.google.job_waves import JobWaves
from poolkeeper.backends.google.order import google_of
from poolkeeper.backends.google.states import (
    PREEMPTED,
    TIMED_OUT,
    UNKNOWN_CAUSE,
    VM_FAULTS,
    VM_SILENT,
    BatchJob,
    BatchJobState,
    TaskHistory,
    TaskLog,
    WaveLog,
)
from poolkeeper.backends.google.wave_state import WaveState
from poolkeeper.backends.google.waves import FREE_VM_TIMEOUTS
from poolkeeper.jobs.exit_codes import has_run_to_its_end
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.task_events import CutShort, Ended, Interrupted, Outcome, Place, Started

# Task histories, by position in the wave.
Histories = Mapping[int, TaskHistory]


class WaveResults:
    """Decides for each task of one wave whether it succeeded, failed or was interrupted, and queues the events."""

    def __init__(self, job: JobWaves, state: WaveState, pool: Pool) -> None:
        self._job = job
        self._state = state
        self._pool = pool
        self.id = names.job_id(job.snapshot.job.name, job.snapshot.job.uid, state.wave.number)
        # Failures that Google may still retry, or that another task of the wave may have caused. By position.
        self.undecided: dict[int, TaskHistory] = {}
        self._has_own_failure = False
        self.log: WaveLog | None = None
        self._place = Place(request=state.terms.request)
        # A template decides by itself whether VMs are spot.
        if not google_of(pool.spec).instance_template:
            self._place = self._place._replace(capacity="Dedicated" if state.wave.dedicated else "Spot")

    def _unreported(self, histories: Histories) -> list[tuple[int, int, TaskHistory]]:
        """The position, the index in the job and the history of each task that has no reported result yet."""
        wave = self._state.wave
        found = ((position, wave.indexes[position], history) for position, history in histories.items())
        return [(position, index, history) for position, index, history in found if index in wave.unreported]

    def take_starts(self, histories: Histories, now: float) -> None:
        for _, index, history in self._unreported(histories):
            self._start(index, history, now)

    def take_stops(self, positions: BitMap, now: float) -> None:
        wave = self._state.wave
        if stopped := BitMap([wave.indexes[position] for position in positions]) & wave.unreported:
            self._job.task_events.append(CutShort(stopped, now, on_spot=not wave.dedicated))

    def take_successes(self, histories: Histories, now: float) -> None:
        ended = BitMap()
        for position, index, history in self._unreported(histories):
            self.undecided.pop(position, None)
            self._end(index, history, Outcome.SUCCEEDED, now)
            ended.add(index)
        self._job.mark_reported(self._state, ended)

    def take_failures(self, histories: Histories, now: float) -> None:
        state = self._state
        ended = BitMap()
        for position, index, history in self._unreported(histories):
            # A cancel can end a task with any code but those that the launcher gives a finished try.
            may_be_cancelled = state.wave.cancelled or state.stopping
            has_finished = has_run_to_its_end(self._job.snapshot.task, history.exit_code)
            if not _is_own_failure(history) or (may_be_cancelled and not has_finished):
                self.undecided[position] = history
            else:
                outcome = Outcome.TIMEOUT if history.exit_code == TIMED_OUT else Outcome.ERROR
                self._end(index, history, outcome, now)
                ended.add(index)
        self._has_own_failure |= any(_is_own_failure(history) for history in histories.values())
        self._job.mark_reported(state, ended)

    def take_losses(self, histories: Histories) -> None:
        """Report the lost VMs of tasks that had neither succeeded nor failed when their wave ended."""
        for _, index, history in self._unreported(histories):
            if history.vm_faults:
                self._interrupt(index, history, handed_back=True, cause=_describe_fault(history.exit_code))

    def conclude(self, found: BatchJob, now: float) -> Cause | None:
        """Settle the undecided tasks of an ended wave. Returns why the wave failed, if it did before any task ran."""
        state = self._state
        undecided = self.undecided.values()
        cause = launcher.redact(self._job.snapshot.task, found.why_failed)
        ran = state.wave.has_reported or any(history.started or history.vm_faults for history in undecided)
        if found.state is BatchJobState.FAILED and not ran:
            if state.shortage:
                return None
            return Cause(Reason.CLOUD_REJECTED, f"Batch job {self.id} failed: {cause}")
        had_vm_fault = any(history.exit_code in VM_FAULTS for history in undecided)
        were_interrupted = found.state is BatchJobState.CANCELLED or had_vm_fault or self._has_own_failure
        ended = BitMap()
        for _, index, history in self._unreported(self.undecided):
            if not were_interrupted:
                self._end(index, history, Outcome.START_FAILED, now, f"failed on Google's side: {cause}")
                ended.add(index)
            elif self._settle_interruption(index, history, now):
                ended.add(index)
        self._job.mark_reported(state, ended)
        return None

    def _settle_interruption(self, index: int, history: TaskHistory, now: float) -> bool:
        """Return True if the task likely brought its VM down, and so fails. Otherwise it reruns, spending no retry."""
        vm_timeouts = 0
        if history.vm_timeouts:
            vm_timeouts = self._job.add_vm_timeouts(index, history.vm_timeouts)
        if history.exit_code == VM_SILENT and vm_timeouts > FREE_VM_TIMEOUTS and self._state.per_node == 1:
            message = (
                f"its VM stopped reporting {vm_timeouts} times, the last time with only this task on it; "
                "it may need more memory, so raise resources.memory"
            )
            self._end(index, history._replace(vm_faults=history.vm_faults - 1), Outcome.ERROR, now, message)
            return True
        if history.vm_faults:
            self._interrupt(index, history, handed_back=True, cause=_describe_fault(history.exit_code))
        return False

    def _interrupt(self, index: int, history: TaskHistory, handed_back: bool = False, cause: str = "") -> None:
        lost = history.first_lost
        longest = history.longest_interrupted
        place = self._place_of(lost.node, lost.started)
        task_event = Interrupted(index, history.vm_faults, longest, handed_back, cause, place, lost.seconds == longest)
        self._job.task_events.append(task_event._replace(is_late=True))

    def _place_of(self, node: str | None, started: float | None) -> Place:
        return self._place._replace(node=node, started=started, machine=self._state.wave.earlier_machine(self._pool))

    def _start(self, index: int, history: TaskHistory, now: float) -> None:
        self._job.has_started = True
        self._job.task_events.append(Started(index, history.started or now, self._place))

    def _end(self, index: int, history: TaskHistory, outcome: Outcome, now: float, message: str = "") -> None:
        job = self._job
        code = 0 if outcome is Outcome.SUCCEEDED else history.exit_code
        if history.vm_faults:
            self._interrupt(index, history)
        if not job.has_started:
            self._start(index, history, now)
        if outcome is Outcome.TIMEOUT:
            code = None
            message = f"ran past taskTimeout of {format_duration(self._state.terms.timeout or 0)}"
        wave = self._state.wave
        trace = ""
        place = self._place_of(history.node, history.started)
        if self.log and (outcome is not Outcome.SUCCEEDED or job.snapshot.task.needs_launcher):
            log = TaskLog(self.log, wave.indexes.rank(index) - 1)
            trace = traces.encode(traces.OutputTrace(log, min(now, history.ended or now)))
        ended = Ended(index, wave.attempt, outcome, history.seconds, code, message, place, trace=trace)
        job.task_events.append(ended._replace(brought_down_node=code == VM_SILENT))


def _is_own_failure(history: TaskHistory) -> bool:
    return history.exit_code not in (None, UNKNOWN_CAUSE, *VM_FAULTS)


def _describe_fault(exit_code: int | None) -> str:
    if exit_code == PREEMPTED:
        return "its spot VM was preempted"
    if exit_code in VM_FAULTS:
        return f"its VM failed with code {exit_code}"
    return ""
