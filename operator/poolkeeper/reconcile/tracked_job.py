"""One ArrayJob, between the cluster and the deciding code."""

import contextlib
from datetime import datetime

from pydantic import ValidationError

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.api.job import JobSpec
from poolkeeper.api.model import explain
from poolkeeper.reconcile import inputs, job_status, ledger_store
from poolkeeper.reconcile.cluster import Body
from poolkeeper.reconcile.tracked import Tracked, Writers
from poolkeeper.scaling.deadlines import Forecast
from poolkeeper.scheduling.job import Job
from poolkeeper.scheduling.ledger import Ledger

_READ_AGAIN_AFTER = 2.0
_FATAL_INPUTS = (Reason.INVALID_ITEMS, Reason.INVALID_ENV)
# A forecast that moves by less than this share of the time left is not worth a write.
_FORECAST_TOLERANCE = 0.02
# kubectl's Reason column shows the first.
_MOST_TELLING = (ConditionType.CLEANUP_BLOCKED, ConditionType.FAILED, ConditionType.COMPLETE)


class TrackedJob(Tracked):
    def __init__(self, body: Body, writers: Writers) -> None:
        super().__init__(names.JOB_KIND, body, writers)
        meta = body["metadata"]
        self.created = datetime.fromisoformat(meta["creationTimestamp"]).timestamp()
        self._arrival = int(meta["resourceVersion"]) if meta["resourceVersion"].isdigit() else 0
        self.job: Job | None = None
        # Why the job itself can't go on, whatever its pool does.
        self.problem: Cause | None = None
        self.retry_at = 0.0
        self.logs: str | None = self.stored.get("logs")
        self._spec: JobSpec | None = None
        self._spec_error: Cause | None = None
        self._applied = 0
        self._estimated_finish: float | None = None
        self._stored_ledger = (-1, self.stored.get("ledger", ""))
        self._reported: object = None
        # What the pool's counters have taken in: preemptions, successes, failures, and whether it has started.
        self.counted = (0, 0, 0, False)
        self.update(body)

    def _edit(self, body: Body) -> None:
        try:
            self._spec, self._spec_error = JobSpec.model_validate(body["spec"]), None
        except ValidationError as error:
            self._spec_error = Cause(Reason.INVALID_SPEC, explain(error))

    async def refresh(self, deadlines_first: bool, now: float) -> bool:
        """Read the ledger if that is still to do, and apply the latest spec. False if it must be tried again."""
        if self._spec is None:
            self.problem = self._spec_error
            return True
        if self.job is None:
            try:
                self.job = await self._load(self._spec)
            except Problem as problem:
                self.problem, self.retry_at = problem.cause, now + 5 * _READ_AGAIN_AFTER
                return False
            self.problem, self.counted = None, self.tally()
        job = self.job
        job.edit(self._spec, deadlines_first)
        self._applied = self.generation
        if job.spec.rerun > job.ledger.rerun and job.ledger.finished_at is not None:
            job.rerun()
            self.conditions.pop(ConditionType.FAILED, None)
        if self._spec_error:
            self.problem, job.inputs = self._spec_error, None
        return True

    async def _load(self, spec: JobSpec) -> Job:
        if stored := self._stored_ledger[1]:
            ledger = await ledger_store.load(self.cluster, self.ref.namespace, stored)
            self._stored_ledger = (ledger.revision, stored)
        else:
            ledger = Ledger(1, self._arrival, total=spec.count or len(spec.items or ()), rerun=spec.rerun)
            self.conditions.pop(ConditionType.FAILED, None)
        return Job(self.ref.namespace, self.ref.name, self.ref.uid, self.created, spec, ledger)

    def tally(self) -> tuple[int, int, int, bool]:
        assert self.job
        ledger = self.job.ledger
        return ledger.preemptions, len(ledger.succeeded), len(ledger.failed), ledger.started_at is not None

    async def read_inputs(self, job: Job, now: float) -> None:
        if now < self.retry_at or self._spec_error:
            return
        try:
            job.inputs, self.problem = await inputs.read_inputs(self.cluster, self.ref, job), None
        except Problem as problem:
            if problem.cause.reason in _FATAL_INPUTS:
                job.stop(*problem.cause)
            else:
                self.problem, self.retry_at = problem.cause, now + _READ_AGAIN_AFTER

    @property
    def expires(self) -> float | None:
        job = self.job
        if job is None or job.ledger.finished_at is None or job.spec.ttl_seconds_after_finished is None:
            return None
        return job.ledger.finished_at + job.spec.ttl_seconds_after_finished

    async def let_go(self) -> None:
        # The garbage collector would take these too, but a megabyte each is worth not waiting for.
        leftovers = [ledger_store.config_map_name(self._stored_ledger[1])]
        if self._spec and self._spec.items_from:
            leftovers.append(inputs.pinned_sheet_name(self.ref.uid))
        await super().let_go()
        for name in filter(None, leftovers):
            with contextlib.suppress(Problem):
                await self.cluster.delete_config_map(self.ref.namespace, name)

    def report(self, pool_wait: Cause, forecast: Forecast | None, now: float) -> None:
        job = self.job
        if job is None:
            self._report_unusable()
            return
        if job.spec.finish_within or self.conditions.get(ConditionType.DEADLINE_AT_RISK):
            self._report_deadline(job, forecast, now)
        finished = job.ledger.finished_at is not None
        wait = None if finished else self.problem or job.waits_for or pool_wait
        state = (job.ledger.revision, len(job.running), self._applied, wait)
        if state == self._reported or self._applied != self.generation:
            return
        self._reported = state
        self._report_conditions(job, wait)
        self.save_soon(news=job_status.phase(job) != self.stored.get("phase"))

    def _report_conditions(self, job: Job, wait: Cause | None) -> None:
        verdict = job.ledger.verdict
        if wait:
            cause = job_status.admission(job, wait)
            warn = None if cause.reason in job_status.ORDINARY_WAITS else True
            self.set_condition(ConditionType.ADMITTED, cause.reason is Reason.ADMITTED, cause, warn=warn)
            return
        ran = job.ledger.started_at is not None
        admitted = job_status.ADMITTED if ran or not verdict else verdict
        self.set_condition(ConditionType.ADMITTED, admitted is not verdict, admitted)
        if verdict:
            self.set_condition(ConditionType.FAILED, True, verdict, warn=True)
        else:
            done = Cause(Reason.ALL_TASKS_SUCCEEDED, f"all {job.ledger.total} tasks succeeded")
            self.set_condition(ConditionType.COMPLETE, True, done, warn=False)

    def _report_unusable(self) -> None:
        if self.problem and self.problem.reason is Reason.INVALID_SPEC and not self._stored_ledger[1]:
            self.set_condition(ConditionType.FAILED, True, self.problem, warn=True)
        elif self.problem:
            self.set_condition(ConditionType.ADMITTED, False, self.problem, warn=True)

    def _report_deadline(self, job: Job, forecast: Forecast | None, now: float) -> None:
        deadline, ended = job.deadline, job.ledger.finished_at
        finish, known = forecast.finish if forecast and ended is None else None, self._estimated_finish
        if finish != known and not (finish and known and abs(finish - known) < _FORECAST_TOLERANCE * (finish - now)):
            self._estimated_finish = finish
            self.save_soon()
        cause = None
        if deadline is not None and (ended or now) > deadline:
            cause = Cause(Reason.DEADLINE_MISSED, "the job was not done by its deadline")
        elif forecast and forecast.late and ended is None:
            advice = "raise maxNodes, maxDedicatedNodes or parallelism, or give the pool a spot fallback"
            cause = Cause(Reason.PROJECTED_LATE, f"the nodes that can be had won't finish the job in time; {advice}")
        self.set_trouble(ConditionType.DEADLINE_AT_RISK, cause)

    async def _render(self) -> Body:
        def order(kind: str) -> tuple[bool, bool]:
            return not (kind in _MOST_TELLING and self.holds(ConditionType(kind))), kind != ConditionType.ADMITTED

        conditions = [self.conditions[kind].wire() for kind in sorted(self.conditions, key=order)]
        job = self.job
        if job is None:
            phase = "Failed" if self.holds(ConditionType.FAILED) else self.stored.get("phase", "Queued")
            kept = {key: value for key, value in self.stored.items() if key != "unsure"}
            return kept | {"phase": phase, "observedGeneration": self.generation, "conditions": conditions}
        status = job_status.describe(job)
        status.observed_generation, status.logs = self._applied, self.logs
        status.estimated_finish = job_status.optional_timestamp(self._estimated_finish)
        if (revision := job.ledger.revision) != self._stored_ledger[0]:
            stored = await ledger_store.store(self.cluster, self.ref, job.ledger, self._stored_ledger[1])
            self._stored_ledger = (revision, stored)
        return status.wire() | {"ledger": self._stored_ledger[1], "conditions": conditions}
