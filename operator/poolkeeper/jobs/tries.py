"""What a job remembers of its tries: a record of each, the sums, and the causes of the latest failures."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from poolkeeper.api.job import JobSpec
from poolkeeper.api.units import Resources, format_bytes
from poolkeeper.jobs import launcher
from poolkeeper.jobs.cost import JobAccount
from poolkeeper.jobs.indexes import including
from poolkeeper.jobs.ledger import FailedTry, Ledger, Usage
from poolkeeper.jobs.log_tails import read_log_tail
from poolkeeper.jobs.memory_retries import KILLED, memory_failures_of
from poolkeeper.jobs.pool import Billing, Pool
from poolkeeper.jobs.pool_state import JobPoolState
from poolkeeper.jobs.records import Records, TryRecord
from poolkeeper.jobs.sample import sample_rounds
from poolkeeper.jobs.task import TaskSpec
from poolkeeper.jobs.task_events import Ended, EndedTry, Interrupted, Outcome, Place, Started

RECENT_FAILURES = 10
# To read a try's memory from its output takes a call to the cloud, so only the latest few wait for that.
_MOST_UNMEASURED = 32
# The most unfinished tasks whose earlier, interrupted tries are remembered.
_MOST_CUT_SHORT = 2048
_SHOWN_CHARACTERS = 256
_STAGING_CHARACTERS = 1024
_WITH_OUTPUT = (
    Outcome.ERROR,
    Outcome.STORAGE_MISSING,
    Outcome.OOM_KILLED,
    Outcome.TIMEOUT,
    Outcome.STAGING_FAILED,
    Outcome.OUTPUT_CONFLICT,
)


class Tries:
    """Turns each ended try into a record, a charge and sums in the ledger, and tracks which log tails to read."""

    __slots__ = ("_ledger", "_unmeasured", "_usage", "account", "records")

    def __init__(self, ledger: Ledger, records: Records) -> None:
        self._ledger = ledger
        self.records = records
        ledger.usage = ledger.usage or Usage()
        self._usage = ledger.usage
        # Tries that succeeded, whose peak memory has yet to be read from their logs.
        self._unmeasured: deque[EndedTry] | None = None
        self.account = JobAccount(self._usage)

    def record_end(self, pool: Pool, task: TaskSpec, ended: Ended, item: str | None, started: float | None) -> None:
        """`item` is the task's item, unless the spec lists it."""
        usage = self._usage
        request = self.booked(pool, task, ended)
        self._add_record(pool, request, ended, item, started)
        self._charge(pool, request, ended, ended.seconds)
        if ended.peak_memory:
            self._record_peak(ended.peak_memory, succeeded=ended.outcome is Outcome.SUCCEEDED)
        if ended.outcome is not Outcome.SUCCEEDED:
            self._record_failure(pool, task, ended, request.memory)
            return
        if ended.seconds is not None:
            rounded = float(f"{ended.seconds:.2g}")
            usage.seconds[rounded] = usage.seconds.get(rounded, 0) + 1
            usage.longest = max(usage.longest, ended.seconds)
        if task.needs_launcher and not pool.traits.measures_memory:
            self._unmeasured = self._unmeasured or deque(maxlen=_MOST_UNMEASURED)
            self._unmeasured.append(EndedTry(ended.task, ended.attempt, False, ended.trace, pool.name))

    def record_interruption(
        self, pool: Pool, task: TaskSpec, task_event: Interrupted, item: str | None, times: int
    ) -> None:
        """Adds a record for each of `times` lost tries."""
        attempt = self._ledger.failures.get(task_event.task) + 1
        seconds = None
        place = task_event.place
        if task_event.times == 1 and task_event.is_timed:
            seconds = task_event.ran_for
        if task_event.times != 1:
            # One time and one node can't stand for several tries.
            place = place._replace(node=None, started=None)
        lost = Ended(task_event.task, attempt, Outcome.INTERRUPTED, seconds, place=place)
        self._usage.in_pool(pool.name).preemptions += task_event.times
        if task_event.lost_at:
            self.account.record_preemption(pool, task_event.lost_at)
        request = self.booked(pool, task, lost)
        for _ in range(times):
            self._add_record(pool, request, lost, item, None)
        if times:
            self._charge(pool, request, lost, task_event.ran_for or None)

    def record_cut_short(self, pool: Pool, spec: JobSpec, index: int, seconds: float, on_spot: bool) -> None:
        """Records how much work was kept and lost when a try was interrupted after `seconds`."""
        earlier = self._usage.earlier
        interval = spec.checkpoint_every
        seconds = max(0.0, seconds)
        saved = seconds // interval * interval if interval else 0.0
        if index in earlier or len(earlier) < _MOST_CUT_SHORT:
            before = earlier.get(index, 0.0)
            if interval:
                earlier[index] = round(before + saved, 1)
            else:
                earlier[index] = round(max(before, seconds), 1)
        if on_spot:
            pool_usage = self._usage.in_pool(pool.name)
            pool_usage.spot_kept += saved
            pool_usage.spot_lost = pool_usage.spot_lost + seconds - saved
            pool_usage.spot_losses += 1

    def record_success(self, pool: Pool, spec: JobSpec, ended: Ended, was_interrupted: bool) -> None:
        """Records how long the task took, including the time that its checkpoints held."""
        ledger = self._ledger
        pool_usage = self._usage.in_pool(pool.name)
        earlier = self._usage.earlier.pop(ended.task, None)
        pool_usage.succeeded += 1
        if ended.seconds is None:
            return
        if is_on_spot(pool, ended.place):
            pool_usage.spot_kept += ended.seconds
        seconds = ended.seconds
        if spec.checkpoint_every:
            if was_interrupted and earlier is None:
                # How much the checkpoints held is unknown, so this try's time says nothing of the whole task.
                return
            seconds += earlier or 0.0
        ledger.durations = ledger.durations.plus(seconds)
        ledger.expected_seconds = spec.expected_task_duration
        if spec.finish_within and any(ended.task in sample_round for sample_round in sample_rounds(ledger.total)):
            self._usage.sampled[ended.task] = round(seconds, 3)

    def record_final_failure(self, pool: Pool, index: int) -> None:
        """Counts a task that has failed for good."""
        pool_usage = self._usage.in_pool(pool.name)
        pool_usage.failed += 1
        pool_usage.failed_tasks = including(pool_usage.failed_tasks, index)
        self._usage.earlier.pop(index, None)

    def record_stop(
        self, pool_state: JobPoolState, task: TaskSpec, index: int, item: str | None, started: float, now: float | None
    ) -> None:
        """Records a try that ended with no result, as when its job was stopped. The try is still charged for."""
        stopped = Ended(index, self._ledger.failures.get(index) + 1, Outcome.STOPPED)
        # A pool that bills whole nodes reports a try long after it has stopped.
        if (pool := pool_state.pool) and now is not None and pool.traits.billing is not Billing.OWN_NODES:
            ended = max(now, started, self.account.seen_running_until(index))
            stopped = stopped._replace(seconds=ended - started)
            request = self.booked(pool, task, stopped)
            self._add_record(pool, request, stopped, item, started)
            self._charge(pool, request, stopped, stopped.seconds)
        else:
            row = TryRecord(self._ledger.run, index, stopped.attempt, Outcome.STOPPED, started=int(started))
            self.records.add(row._replace(pool=pool_state.name, item=item and item[:_SHOWN_CHARACTERS]))

    def booked(self, pool: Pool, task: TaskSpec, task_event: Started | Ended) -> Resources:
        """What the try booked. Call it before the try's result is in the ledger, since a failure can raise that."""
        return task_event.place.request or task.request(memory_failures_of(self._ledger, task_event.task), pool.node)

    def _add_record(
        self, pool: Pool, request: Resources, ended: Ended, item: str | None, started: float | None
    ) -> None:
        place = ended.place
        seconds = ended.seconds
        if seconds:
            seconds = round(seconds, 3 if seconds < 10 else 1)
        price = self.account.hourly_price(pool, request, place, ended.seconds)
        row = TryRecord(
            rerun=self._ledger.run,
            task=ended.task,
            attempt=ended.attempt,
            outcome=ended.outcome,
            exit_code=ended.exit_code,
            started=int(place.started or started or 0),
            seconds=seconds,
            peak_mib=ended.peak_memory and _in_mib(ended.peak_memory),
            booked_memory=request.memory or None,
            pool=pool.name,
            node=place.node,
            capacity=place.capacity,
            price_an_hour=price,
            item=item and item[:_SHOWN_CHARACTERS],
        )
        self.records.add(row)

    def _charge(self, pool: Pool, request: Resources, ended: Ended, seconds: float | None) -> None:
        was_preempted = ended.outcome is Outcome.INTERRUPTED
        self.account.end_try(pool, ended.task, request, ended.place, seconds, was_preempted)

    def _record_peak(self, peak: int, succeeded: bool) -> None:
        self._usage.peak_memory = max(self._usage.peak_memory, _in_mib(peak) << 20)
        self._usage.measured += succeeded

    def _record_failure(self, pool: Pool, task: TaskSpec, ended: Ended, booked: int) -> None:
        ledger = self._ledger
        item = task.own_variables(ended.task).get("TASK_ITEM")
        message = ended.message or f"exited with code {ended.exit_code}"
        is_certain = ended.outcome is Outcome.OOM_KILLED
        if is_certain or (ended.exit_code == KILLED and ended.outcome is Outcome.ERROR):
            self._usage.killed_with = max(self._usage.killed_with or 0, booked)
            guess = f"was killed (exit code {KILLED}); memory is the likely cause"
            had = format_bytes(booked) if booked else "none"
            message = f"{'ran out of memory' if is_certain else guess}, and it had booked {had}"
        has_output = ended.outcome in _WITH_OUTPUT
        failure = FailedTry(
            index=ended.task,
            item=item and item[:_SHOWN_CHARACTERS],
            attempt=ended.attempt,
            exit_code=ended.exit_code,
            reason=str(ended.outcome),
            message=message[:_SHOWN_CHARACTERS],
            unread=has_output and (_may_show_output(pool, task) or task.needs_launcher),
            trace=ended.trace,
            pool=pool.name,
        )
        ledger.recent_failures = [*ledger.recent_failures, failure][-RECENT_FAILURES:]

    @property
    def unread(self) -> list[EndedTry]:
        """The tries whose log tails have yet to be read."""
        failed = (
            EndedTry(failure.index, failure.attempt, True, failure.trace, failure.pool)
            for failure in self._ledger.recent_failures
            if failure.unread
        )
        return [*failed, *(self._unmeasured or ())]

    def record_log_tail(self, pool: Pool, task: TaskSpec, tried: EndedTry, streams: Sequence[bytes] | None) -> None:
        """`streams` is None if the try's output can't be had."""
        ledger = self._ledger
        log_tail = None
        if streams is not None and task.inputs is not None:
            log_tail = read_log_tail(streams, task.inputs.secrets)
        if log_tail and log_tail.peak_memory and task.needs_launcher and not pool.traits.measures_memory:
            self._record_peak(log_tail.peak_memory, succeeded=not tried.failed)
            self.records.amend(ledger.run, tried.task, tried.attempt, peak_mib=_in_mib(log_tail.peak_memory))
        if self._unmeasured and tried in self._unmeasured:
            self._unmeasured.remove(tried)
        for position, failure in enumerate(ledger.recent_failures):
            if failure.unread and (failure.index, failure.attempt) == (tried.task, tried.attempt):
                output = log_tail.last_lines if log_tail and _may_show_output(pool, task) else None
                failure = replace(failure, output=output or None, unread=False, trace="")
                if log_tail and failure.reason == Outcome.STAGING_FAILED:
                    failure = self._confirm_staging(failure, log_tail.staging_cause)
                elif log_tail and log_tail.staging_cause and failure.reason == Outcome.OUTPUT_CONFLICT:
                    failure = replace(failure, message=log_tail.staging_cause[:_STAGING_CHARACTERS])
                    ledger.first_conflict = ledger.first_conflict or failure.message
                ledger.recent_failures[position] = failure

    def _confirm_staging(self, failure: FailedTry, cause: str | None) -> FailedTry:
        """Without the launcher's line, the exit code was the command's own."""
        if cause is not None:
            return replace(failure, message=cause[:_STAGING_CHARACTERS])
        code = launcher.STAGING_EXIT_CODE
        self.records.amend(self._ledger.run, failure.index, failure.attempt, outcome=Outcome.ERROR, exit_code=code)
        return replace(failure, reason=str(Outcome.ERROR), exit_code=code, message=f"exited with code {code}")

    def close(self) -> None:
        """Stops waiting for log tails and closes the account, when the run has ended."""
        self._unmeasured = None
        self.account.close()
        self.records.close_page()
        self._ledger.recent_failures = [
            replace(failure, unread=False, trace="") for failure in self._ledger.recent_failures
        ]


def _in_mib(size: int) -> int:
    return math.ceil(size / 2**20)


def _may_show_output(pool: Pool, task: TaskSpec) -> bool:
    """A value that only the VM reads from Secret Manager can't be masked."""
    return pool.spec.show_failed_output is not False and not task.secret_paths


def is_on_spot(pool: Pool, place: Place) -> bool:
    return place.capacity == "Spot" if place.capacity else pool.spec.on_spot
