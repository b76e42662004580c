"""A scenario's tasks, which all succeed if they are left to run."""

from typing import NamedTuple

from poolkeeper.api.units import Resources
from poolkeeper.simulation.cloud import Try, TryOutcome, Vm
from poolkeeper.simulation.scenario import START, Assumptions, Report, Workload


class ScenarioTasks:
    """Tracks the progress and the checkpoints of a scenario's tasks, across all its pools."""

    def __init__(self, report: Report, assumptions: Assumptions) -> None:
        self._report = report
        self._assumptions = assumptions
        self._jobs: dict[str, Workload] = {}
        self.unfinished: dict[str, set[int]] = {}
        self.last_success = START
        # By job and task: the work that its checkpoint holds, and when its present try resumed from there.
        self._saved: dict[tuple[str, int], float] = {}
        self._resumed_at: dict[tuple[str, int], float] = {}

    def add(self, uid: str, job: Workload) -> None:
        self._jobs[uid] = job
        self.unfinished[uid] = set(range(len(job.task_seconds)))

    def cores_wanted(self) -> float:
        return sum(len(left) * self._jobs[uid].spec.resources.request.cores for uid, left in self.unfinished.items())

    def request_of(self, run: Try) -> Resources:
        return self._jobs[run.job_uid].spec.resources.request

    def begin(self, run: Try, now: float) -> TryOutcome:
        job = self._jobs[run.job_uid]
        key = (run.job_uid, run.task)
        if not (every := job.spec.checkpoint_every):
            return TryOutcome(job.task_seconds[run.task])
        saved = self._saved.get(key, 0.0)
        assumed = self._assumptions
        reading = assumed.checkpoint_read if saved else 0
        left = job.task_seconds[run.task] - saved
        self._resumed_at[key] = now + reading
        return TryOutcome(reading + left + left // every * assumed.checkpoint_write)

    def interrupt(self, run: Try, now: float) -> float:
        """Record that a try was killed, and return the seconds of work that its checkpoints saved."""
        key = (run.job_uid, run.task)
        every = self._jobs[run.job_uid].spec.checkpoint_every
        if not every:
            return 0.0
        saved = max(0.0, now - self._resumed_at[key]) // (every + self._assumptions.checkpoint_write) * every
        self._saved[key] = self._saved.get(key, 0.0) + saved
        return saved

    def succeed(self, run: Try, now: float) -> None:
        if left := self.unfinished.get(run.job_uid):
            left.discard(run.task)
            self.last_success = now
            if not left:
                del self.unfinished[run.job_uid]
                self._report.finishes[self._jobs[run.job_uid].name] = now - START


class PoolScript(NamedTuple):
    """The `cloud.Script` of one pool. It runs the scenario's tasks, and counts their results in the pool's report."""

    tasks: ScenarioTasks
    # The report of this pool alone.
    report: Report

    def begin(self, run: Try, vm: Vm, now: float) -> TryOutcome:
        return self.tasks.begin(run, now)

    def end(self, run: Try, exit_code: int | None, now: float) -> None:
        if exit_code == 0:
            self.report.succeeded += 1
            self.tasks.succeed(run, now)
        else:
            self.report.lost_task_seconds -= self.tasks.interrupt(run, now)
