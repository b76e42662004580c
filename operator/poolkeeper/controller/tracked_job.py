"""The operator's copy of one ArrayJob, which connects the object in the cluster to the logic in `jobs`."""

import contextlib
import math
import weakref
from collections.abc import Callable, Mapping
from datetime import datetime
from types import MappingProxyType
from typing import NamedTuple

from pydantic import ValidationError

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, ConditionType, Notice, Problem, Reason
from poolkeeper.api.job import JobSpec
from poolkeeper.api.job_status import RecordPages
from poolkeeper.api.model import explain
from poolkeeper.controller import gitops, job_status, ledger_store, pins, record_store, restores
from poolkeeper.controller.cluster import Body, Gone
from poolkeeper.controller.ledger_store import LaterLedger, LedgerStore
from poolkeeper.controller.restore_check import RestoreCheck
from poolkeeper.controller.tracked import Tracked, TrackingContext
from poolkeeper.jobs import staleness
from poolkeeper.jobs.admission import why_no_rerun
from poolkeeper.jobs.items import PackedItems
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.ledger import Ledger, PoolUsage
from poolkeeper.jobs.records import Records
from poolkeeper.jobs.reruns import RerunPlan
from poolkeeper.jobs.snapshot import JobRef
from poolkeeper.planning.deadlines import Forecast
from poolkeeper.planning.snapshot import JobMemory

# A forecast that moves by less than this fraction of the time left is not worth a write.
_FORECAST_TOLERANCE = 0.02
# These reasons are shown even while a job waits for another job, so that the pool can be mended in time.
_POOL_IS_UNUSABLE = (Reason.POOL_NOT_FOUND, Reason.POOL_NOT_READY, Reason.POOL_DELETING)
# These conditions go first while they hold, since kubectl's Reason column shows the first condition.
_LEADING_CONDITIONS = (
    ConditionType.CLEANUP_BLOCKED,
    ConditionType.FAILED,
    ConditionType.COMPLETE,
    ConditionType.DEGRADED,
)
# An ended job's ConfigMaps are checked for a day: often at first, then at intervals that grow with the time since.
_CHECKED_AFTER_END_FOR = 86400.0
_CHECKED_OFTEN_FOR = 600.0
_CHECK_SPACING_PER_AGE = 0.25
_NO_POOLS: frozenset[str] = frozenset()
_NO_LABELS: Mapping[str, str] = MappingProxyType({})
_LONGEST_OWNER = 512


class Progress(NamedTuple):
    """The totals of a job in one pool that feed the pool's Prometheus counters."""

    preemptions: int = 0
    succeeded: int = 0
    failed: int = 0
    started: bool = False

    @classmethod
    def of(cls, job: Job, pool_name: str) -> "Progress":
        ledger = job.ledger
        if not job.spec.has_several_pools:
            return cls(ledger.preemptions, len(ledger.succeeded), len(ledger.failed), ledger.started_at is not None)
        usage = (ledger.usage and ledger.usage.parts.get(pool_name)) or PoolUsage()
        has_started = ledger.started_at is not None and pool_name == job_status.home_pool(job)
        return cls(usage.preemptions, usage.succeeded, usage.failed, has_started)


def _stored_logs(status: Body, first_pool: str) -> dict[str, str | None]:
    if "pools" in status:
        return {entry["name"]: entry["logs"] for entry in status["pools"] if "logs" in entry}
    return {first_pool: status["logs"]} if "logs" in status else {}


class TrackedJob(Tracked):
    """Holds one ArrayJob's spec and its `Job`, and writes its conditions, status and ledger."""

    def __init__(
        self, body: Body, tracking: TrackingContext, estimate_finish: "Callable[[TrackedJob], float | None]"
    ) -> None:
        self._estimate_finish = estimate_finish
        self.spec: JobSpec | None = None
        self.spec_error: Cause | None = None
        # The GitOps tool that would create the job again, if any.
        self._synced_by: str | None = None
        self.labels: Mapping[str, str] = _NO_LABELS
        # Empty if the job names none. A later change of the annotation is not followed.
        self.owner: str = body["metadata"].get("annotations", {}).get(names.OWNER_ANNOTATION, "")[:_LONGEST_OWNER]
        # The BatchQuotas that match the job, and the lowest of their `maxPriority` with the name of its quota.
        self.quota_names: tuple[str, ...] = ()
        self.max_priority: tuple[int, str] | None = None
        # The versions of the job and its quotas that its limits are for.
        self.divided_for: object = None
        # The spec and the priority that were last given to the job.
        self._applied: tuple[int, int] | None = None
        super().__init__(names.JOB_KIND, body, tracking)
        self.pool_names: list[str]
        if self.spec:
            self.pool_names = self.spec.pool_names
        else:
            self.pool_names = body["spec"].get("pools") or [body["spec"]["pool"]]
        self.original_uid = restores.original_job_uid(self.stored, self.ref.uid)
        self._created = datetime.fromisoformat(body["metadata"]["creationTimestamp"]).timestamp()
        self._arrival = self.version
        self.store = LedgerStore(self.cluster, self.ref, self.stored.get("ledger", ""))
        # None until the job's ledger has been read.
        self.job: Job | None = None
        # Why the job itself can't go on, whatever its pool does.
        self.problem: Cause | None = None
        # Says which upstream job the tasks wait for, if any wait.
        self.upstream_wait: Cause | None = None
        # Set if the last plan found the job waiting at its cap: why it waits, and its cap and its successes then.
        self.planned_cap_wait: Cause | None = None
        self.blocked_at: tuple[float | None, int] | None = None
        # Why the job would be waiting in each pool, by the pool's name.
        self._waits: dict[str, Cause] = {}
        # Where the job's output is in each pool.
        self.logs: dict[str, str | None] = _stored_logs(self.stored, self.pool_names[0])
        # How much of the job's progress each pool's metrics have counted.
        self.counted: dict[str, Progress] = {}
        # Why each pool's calls about the job fail, if they do.
        self._pool_errors: dict[str, Cause | None] = {}
        self.unusable_pools: frozenset[str] = _NO_POOLS
        # The pools in which the deleted job's clean-up is given up.
        self.abandoned_in: frozenset[str] = _NO_POOLS
        self._planner_memory: JobMemory | None = None
        # Only a job with a deadline has a forecast.
        self.forecast: Forecast | None = None
        # When the forecast was made, for a job that waits for other jobs.
        self.forecast_at = -math.inf
        # True if the job has begun a rerun that the downstream jobs' statuses don't show yet.
        self.downstream_lags = False
        self._run: JobRef | None = None
        self._observed_generation = 0
        self._estimated_finish: float | None = None
        self._reported: object = None
        self._restore_check: weakref.ref[RestoreCheck] | None = None

    def planner_memory(self) -> JobMemory:
        if self._planner_memory is None:
            self._planner_memory = JobMemory()
        return self._planner_memory

    def restore_check(self, job: Job) -> RestoreCheck:
        """The check that all of the job's pools share. Once the last of them has dropped it, a new one begins."""
        check = self._restore_check() if self._restore_check else None
        if check is None:
            is_restored = self.ref.uid != job.ref.uid
            check = RestoreCheck(job, self.stored.get("rerun", 0), is_restored, self.clock.now())
            self._restore_check = weakref.ref(check)
        return check

    def read_spec(self, body: Body) -> bool:
        before = (self._synced_by, self.labels)
        if body["metadata"]["generation"] >= self.generation:
            self._synced_by = gitops.tool_that_syncs(body["metadata"])
            self.labels = body["metadata"].get("labels") or _NO_LABELS
        return super().read_spec(body) or (self._synced_by, self.labels) != before

    def _edit(self, body: Body) -> None:
        try:
            spec = JobSpec.model_validate(body["spec"])
        except ValidationError as error:
            self.spec_error = Cause(Reason.INVALID_SPEC, explain(error))
            return
        if spec.items:
            # Items are immutable, so every generation shares one packed copy.
            packed = (self.spec and self.spec.items) or PackedItems(spec.items)
            spec = spec.model_copy(update={"items": packed})
        self.spec = spec
        self.spec_error = None

    def _is_superseded_by(self, status: Body) -> bool:
        """Whether the status holds the ledger of another job, or a later ledger of this job."""
        text = status.get("ledger", "")
        if text in ("", self.store.text, self.stored.get("ledger")):
            return False
        if self.job is None or ledger_store.config_map_name(text):
            return True
        try:
            theirs = ledger_store.read_inline(text, restores.original_job_uid(status, self.ref.uid), self._created)
        except Problem:
            return False
        return theirs.uid != self.job.ledger.uid or theirs.revision > self.job.ledger.revision

    def load_inline(self, spec: JobSpec) -> None:
        """Load a job whose ledger is in its status, or that has no ledger yet."""
        if self.store.text:
            self._open(spec, self.store.load_inline(self.original_uid, self._created))
            return
        total = spec.stated_count
        self._open(spec, Ledger(2, self.ref.uid, self._created, self._arrival, total=total, rerun=spec.rerun))

    async def load(self, spec: JobSpec) -> None:
        self._open(spec, await self.store.load(self.original_uid, self._created))

    def _open(self, spec: JobSpec, ledger: Ledger) -> None:
        if ledger.first_labels is None and self.labels:
            ledger.first_labels = dict(self.labels)
        self.job = Job(self.ref.namespace, self.ref.name, spec, ledger, self._stored_records())
        self.problem = None
        self.record_run(self.job)

    def record_run(self, job: Job) -> None:
        """If the job has begun a new run, drop what was counted or planned for the earlier run."""
        if job.ref != self._run:
            if self._run:
                self.conditions.pop(ConditionType.ADMITTED, None)
            self._run = job.ref
            self._planner_memory = None
            self.forecast = None
            self.counted = {name: Progress.of(job, name) for name in job.pool_states}

    def _stored_records(self) -> Records | None:
        """Damaged records are dropped, since the job can go on without them."""
        beside_ledger = self.store.records
        self.store.records = None
        with contextlib.suppress(ValidationError):
            if beside_ledger:
                return Records(RecordPages.model_validate_json(beside_ledger))
            if self.store.text and "records" in self.stored:
                return Records(RecordPages.model_validate(self.stored["records"]))
        return None

    def apply_edits(self, job: Job) -> None:
        self._apply_spec(job)
        if job.spec.finish_within is None:
            self.forecast = None
        if job.wants_rerun and (cause := why_no_rerun(job)):
            job.refuse_rerun(cause)
        if job.wants_rerun and not self.leaving and not job.spec.current_rerun_options:
            self.begin_rerun(job, RerunPlan())
        if job.spec.cancel and not job.over:
            job.stop(Cause(Reason.CANCELLED, "the job was cancelled"))
        # Until a rerun has begun or been refused, the status must not look like its result.
        if not (job.wants_rerun or self.downstream_lags) or self.leaving:
            self._observed_generation = self.generation
        if self.spec_error:
            self.problem = self.spec_error
            job.set_inputs(None)

    def _apply_spec(self, job: Job) -> None:
        """The job gets the spec with the priority that its quotas allow."""
        spec = self.spec or job.spec
        priority = min(spec.priority, self.max_priority[0]) if self.max_priority else spec.priority
        if (self.generation, priority) != self._applied:
            self._applied = (self.generation, priority)
            job.edit(spec if priority == spec.priority else spec.model_copy(update={"priority": priority}))
            self._reported = None

    @property
    def cap_wait(self) -> Cause | None:
        """Why the job waits at its cap, if it does."""
        return self.planned_cap_wait if self.job and self.job.cap is not None else None

    @property
    def has_saved_its_end(self) -> bool:
        return "completionTime" in self.stored and self.has_saved_its_run

    def begin_rerun(self, job: Job, plan: RerunPlan) -> None:
        job.rerun(plan, self.clock.now())
        self.downstream_lags = True
        self.record_run(job)
        self.conditions.pop(ConditionType.RERUN_REFUSED, None)

    @property
    def may_have_run(self) -> bool:
        """The finalizer goes on before any task starts."""
        return self.needs_cleanup or (self.job is not None and self.job.ledger.usage is not None)

    @property
    def has_saved_its_run(self) -> bool:
        """Whether the ledger in the cluster names the current run. A backend's journal is of no use until it does."""
        return self.job is None or self.stored.get("rerun", 0) == self.job.ledger.run

    def _drop_conditions_that_ended(self, job: Job) -> None:
        """A job that has ended can go on again, or end another way, when its upstream jobs are rerun."""
        if not job.finished or job.ledger.verdict:
            self.conditions.pop(ConditionType.COMPLETE, None)
        if not job.finished or not job.ledger.verdict:
            self.conditions.pop(ConditionType.FAILED, None)

    @property
    def expires(self) -> float | None:
        job = self.job
        if job is None or job.ledger.finished_at is None or job.spec.ttl_seconds_after_finished is None:
            return None
        if job.wants_rerun or self._synced_by:
            return None
        return job.ledger.finished_at + job.spec.ttl_seconds_after_finished

    def spacing_of_checks(self, least: float) -> float:
        """The seconds between checks of the job's ConfigMaps.

        The spacing grows once the job has ended, and is infinite after a day.
        """
        ended = self.job and self.job.ledger.finished_at
        age = self.clock.now() - ended if ended else 0.0
        if age > _CHECKED_AFTER_END_FOR:
            return math.inf
        return max(least, (age - _CHECKED_OFTEN_FOR) * _CHECK_SPACING_PER_AGE)

    async def repair_ledger(self) -> None:
        if self.job and not self.gone and await self.store.is_damaged():
            await self.save()

    async def flush(self) -> None:
        await super().flush()
        with contextlib.suppress(Problem):
            await self.repair_ledger()

    async def delete_unused_copies(self, earlier: set[str]) -> None:
        """Delete those of the `earlier` copies of the job's sheet and files that it no longer uses.

        A copy that can't be deleted now is deleted with the job.
        """
        if self.job and (unused := earlier.difference(pins.copy_names(self.job.ledger))):
            with contextlib.suppress(Problem):
                await self.save()
                for name in unused:
                    await self.cluster.delete_config_map(self.ref.namespace, name)

    async def delete_config_maps(self) -> None:
        """The garbage collector would delete the job's ConfigMaps too, but they can be a megabyte each."""
        if job := self.job:
            archives = job.records.archives if job.records else ()
            archive_names = (record_store.archive_name(job.ref.uid, number) for number in archives)
            for name in (self.store.config_map, *pins.copy_names(job.ledger), *archive_names):
                if name and job.ref.uid in name:
                    with contextlib.suppress(Problem):
                        await self.cluster.delete_config_map(self.ref.namespace, name)

    def show_pool_error(self, pool_name: str, cause: Cause | None) -> None:
        """Show why that pool's calls about this job fail, or with None that they no longer do."""
        self._pool_errors[pool_name] = cause
        cause = next(filter(None, self._pool_errors.values()), None)
        self.set_error_condition(ConditionType.CLEANUP_BLOCKED if self.leaving else ConditionType.DEGRADED, cause)

    def record_blocked_in(self, pool_name: str) -> None:
        """Record that the job can't be cleaned up in that pool.

        If the job is abandoned, only that pool's clean-up is given up, and its other pools are still cleaned up.
        """
        if self.abandoned and self.leaving and pool_name not in self.abandoned_in:
            self.abandoned_in |= {pool_name}
            self._tracking.changed(self)

    def record_wait(self, pool_name: str, wait: Cause, is_usable: bool) -> None:
        """`wait` is why the job would be waiting in that pool."""
        self._waits[pool_name] = wait
        was_usable = pool_name not in self.unusable_pools
        if is_usable and not was_usable:
            self.unusable_pools -= {pool_name}
        elif was_usable and not is_usable:
            self.unusable_pools |= {pool_name}

    def _pool_waits(self, job: Job) -> dict[str, Cause]:
        """Why the job would be waiting in each of the pools that have reported so far."""
        waits = {}
        divider = self._planner_memory.divider if self._planner_memory else None
        for name, pool_state in job.pool_states.items():
            if wait := self._waits.get(name):
                if divider and divider.is_short(name) and wait.reason in job_status.ORDINARY_WAITS:
                    wait = job_status.short_of_nodes(job, name, divider.may_use_dedicated)
                waits[name] = job_status.wait_in(pool_state, wait)
        return waits

    def report(self) -> None:
        job = self.job
        if job is None:
            self._report_unusable()
            return
        if job.spec.finish_within or ConditionType.DEADLINE_AT_RISK in self.conditions:
            self._report_deadline(job, self.forecast, self.clock.now())
        self._drop_conditions_that_ended(job)
        self._report_staleness(job)
        waits = self._pool_waits(job)
        wait: Cause | None = None
        if not job.finished:
            if len(waits) < len(job.pool_states):
                return
            wait = self._why_waiting(job, waits)
        state = (
            job.ledger.revision,
            len(job.running),
            self._observed_generation,
            self._synced_by,
            wait,
            *waits.values(),
        )
        if state == self._reported or self._observed_generation != self.generation:
            return
        self._reported = state
        self._report_conditions(job, wait)
        self.save_soon(urgent=job_status.phase(job) != self.stored.get("phase"))

    def _why_waiting(self, job: Job, pool_waits: dict[str, Cause]) -> Cause:
        """Choose the one cause that an unfinished job shows if it is waiting."""
        if self.problem:
            return self.problem
        waits = list(pool_waits.values())
        if not job.running:
            # A pool that holds none of the tasks says nothing of why they don't start.
            waits = [wait for name, wait in pool_waits.items() if job.held_in(name)] or waits
        pool_wait = job_status.choose_wait(waits)
        if pool_wait.reason in _POOL_IS_UNUSABLE:
            return pool_wait
        if self.upstream_wait and not (job.ready or job.submitted):
            return self.upstream_wait
        quota_wait = job.limits.slots_cause if not job.limits.slots else None
        return self.cap_wait or quota_wait or pool_wait

    def _report_staleness(self, job: Job) -> None:
        self.set_error_condition(ConditionType.STALE, staleness.why_stale(self.ref.name, job.spec, job.ledger))

    def _report_conditions(self, job: Job, wait: Cause | None) -> None:
        if wait:
            cause = job_status.admission(job, wait)
            warn = None if cause.reason in job_status.WAITS_WITHOUT_WARNING or self.leaving else True
            self.set_condition(ConditionType.ADMITTED, cause.reason is Reason.ADMITTED, cause, warn=warn)
            return
        if refused := job.ledger.refused_rerun:
            self.set_error_condition(ConditionType.RERUN_REFUSED, job_status.why_failed(refused.why))
        failure = job_status.why_failed(job.ledger.verdict) if job.ledger.verdict else None
        if failure and job.ledger.started_at is None:
            self.set_condition(ConditionType.ADMITTED, False, failure)
        else:
            self.set_condition(ConditionType.ADMITTED, True, job_status.ADMITTED)
        if failure:
            self.set_condition(ConditionType.FAILED, True, failure, warn=True)
        else:
            done = Cause(Reason.ALL_TASKS_SUCCEEDED, f"all {job.ledger.total} tasks succeeded")
            self.set_condition(ConditionType.COMPLETE, True, done, warn=False)

    def _report_unusable(self) -> None:
        if self.problem and self.problem.reason is Reason.INVALID_SPEC and not self.store.text:
            self.set_condition(ConditionType.FAILED, True, self.problem, warn=True)
        elif self.problem:
            self.set_condition(ConditionType.ADMITTED, False, self.problem, warn=True)

    def _update_estimate(self, finish: float | None, now: float) -> bool:
        """Returns True if the new estimate changes `estimatedFinish`."""
        known = self._estimated_finish
        if finish == known or (finish and known and abs(finish - known) < _FORECAST_TOLERANCE * (finish - now)):
            return False
        self._estimated_finish = finish
        return True

    def _estimate_without_deadline(self, job: Job) -> None:
        """This is done only for a status that is written anyway, so a job that makes no progress gets no estimate."""
        is_between_tasks = bool(job.waiting) and job.ledger.started_at is not None
        is_under_way = not job.over and (bool(job.running) or is_between_tasks)
        self._update_estimate(self._estimate_finish(self) if is_under_way else None, self.clock.now())

    def _report_deadline(self, job: Job, forecast: Forecast | None, now: float) -> None:
        if job.deadline is not None:
            finish = forecast.finish if forecast and job.ledger.finished_at is None else None
            if self._update_estimate(finish, now):
                self.save_soon()
        self.set_error_condition(ConditionType.DEADLINE_AT_RISK, self._why_deadline_at_risk(job, forecast, now))

    def _why_deadline_at_risk(self, job: Job, forecast: Forecast | None, now: float) -> Cause | None:
        deadline = job.deadline
        ended = job.ledger.finished_at
        if deadline is None:
            return None
        if (ended or now) > deadline:
            return Cause(Reason.DEADLINE_MISSED, "the job was not done by its deadline")
        if ended is not None:
            return None
        if job.is_capped_by_budget and (self.cap_wait or job.funds.falls_short):
            advice = "a budget outranks the deadline; see kubectl get batchquotas"
            return Cause(Reason.PROJECTED_LATE, f"the job's part of its budget won't pay for the rest of it; {advice}")
        if self.cap_wait:
            return Cause(
                Reason.PROJECTED_LATE, "the job waits at its maxCost, which outranks the deadline; raise maxCost"
            )
        if job.funds.falls_short:
            return Cause(
                Reason.PROJECTED_LATE, "the rest of the job will cost more than its maxCost leaves; raise maxCost"
            )
        if forecast and forecast.is_behind_cap:
            return Cause(Reason.PROJECTED_LATE, "an upstream job will stop at its maxCost or its budget; raise that")
        if forecast and forecast.late and forecast.finish is None and job.waiting:
            advice = "give the pool a spot fallback, and with ForDeadlines give each upstream job a deadline too"
            return Cause(Reason.PROJECTED_LATE, f"no nodes can be had for the job or one that it waits for; {advice}")
        if forecast and forecast.late and job.limits.slots_cause:
            return Cause(Reason.PROJECTED_LATE, f"the job won't finish in time: {job.limits.slots_cause.message}")
        if forecast and forecast.late and job.cap is not None and job.funds.dedicated_tasks < 1:
            return Cause(
                Reason.PROJECTED_LATE, "the job's maxCost or budget leaves no money for dedicated nodes; raise it"
            )
        if forecast and forecast.late:
            advice = "raise maxNodes, maxDedicatedNodes or parallelism, or give the pool a spot fallback"
            return Cause(Reason.PROJECTED_LATE, f"the available nodes won't finish the job in time; {advice}")
        return None

    def _condition_order(self, kind: str) -> int:
        if kind == ConditionType.STALE and self.holds(ConditionType.STALE) and self.holds(ConditionType.COMPLETE):
            return -1
        if kind in _LEADING_CONDITIONS and self.holds(ConditionType(kind)):
            return 0
        return 1 if kind == ConditionType.ADMITTED else 2

    async def _render(self) -> Body:
        records = self.job.records if self.job and self._tracking.limits.keeps_records else None
        if self.job and records:
            await record_store.archive_overflow(self.cluster, self.ref, self.job.ref.uid, records)
        if self.job:
            # `report` does this too. It is repeated here so that no status shows a success that no longer holds.
            self._drop_conditions_that_ended(self.job)
            self._report_staleness(self.job)
        conditions = [self.conditions[kind].wire() for kind in sorted(self.conditions, key=self._condition_order)]
        job = self.job
        if job is None:
            phase = "Failed" if self.holds(ConditionType.FAILED) else self.stored.get("phase", "Queued")
            return self.stored | {"phase": phase, "observedGeneration": self.generation, "conditions": conditions}
        if job.deadline is None:
            self._estimate_without_deadline(job)
        status = job_status.describe(job)
        status.observed_generation = self._observed_generation
        status.logs = next(filter(None, map(self.logs.get, job.pool_states)), None)
        status.pools = job_status.parts(job, self._pool_waits(job), self.logs) if job.spec.has_several_pools else None
        status.original_uid = None if job.ref.uid == self.ref.uid else job.ref.uid
        status.estimated_finish = job_status.optional_timestamp(self._estimated_finish)
        status.records = records.stored() if records and records.tries else None
        if self._synced_by and job.spec.ttl_seconds_after_finished is not None:
            ignored = gitops.ttl_ignored(self._synced_by)
            status.notices = [*(status.notices or ()), Notice(reason=ignored.reason, message=ignored.message)]
        if self.spec and self.max_priority and self.spec.priority > job.spec.priority:
            message = f"priority counts as {job.spec.priority}, the maxPriority of BatchQuota {self.max_priority[1]}"
            status.notices = [*(status.notices or ()), Notice(reason=Reason.PRIORITY_LIMITED, message=message)]
        return status.wire() | {"ledger": await self._store_ledger(job, status.records), "conditions": conditions}

    async def _store_ledger(self, job: Job, records: RecordPages | None) -> str:
        try:
            return await self.store.store(job.ledger, records)
        except LaterLedger:
            body = await self.cluster.current(self.ref)
            # The job is read afresh, and its work goes on under the later ledger.
            self.hand_over()
            self._tracking.superseded(self, body)
            raise Gone(self.ref) from None
