"""Builds a job's status from its ledger."""

from collections.abc import Mapping, Sequence

from poolkeeper.api.conditions import Cause, Notice, Reason, timestamp
from poolkeeper.api.job_status import JobPoolStatus, JobStatus, Phase, TaskFailure
from poolkeeper.jobs import launcher, notices
from poolkeeper.jobs.indexes import format_indexes
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.ledger import FailedTry, PoolUsage, StoredCause, Usage
from poolkeeper.jobs.pool_state import JobPoolState
from poolkeeper.jobs.usage import rounded_cost, summarise

_INDEX_CHARACTERS = 32 * 1024
_POOL_MESSAGE_CHARACTERS = 512
ADMITTED = Cause(Reason.ADMITTED, "tasks have started")
_SUSPENDED = Cause(Reason.SUSPENDED, "no task starts until spec.suspend is false")
# A job that has started stays Admitted through these waits.
ORDINARY_WAITS = (Reason.POOL_FULL, Reason.POOL_BOOTING, Reason.POOL_SHORT, Reason.SUSPENDED, Reason.ADMITTED)
# Waiting for one of these reasons causes no warning Event.
WAITS_WITHOUT_WARNING = (*ORDINARY_WAITS, Reason.WAITING_FOR_UPSTREAM, Reason.MAX_CORES_REACHED)
# These reasons are shown even while a job's last tasks run, since the job won't get further by itself.
_SHOWN_WHILE_RUNNING = (
    Reason.EXCEEDS_NODE_SIZE,
    Reason.UNSUPPORTED_BY_BACKEND,
    Reason.STORAGE_DIFFERS,
    Reason.STORAGE_CHANGED,
    Reason.NO_CONTAINER_ENGINE,
    Reason.PRICES_MISSING,
    Reason.INVALID_QUOTA,
    Reason.EXCEEDS_MAX_CORES,
)
_REASONS = {str(reason): reason for reason in Reason}


def why_failed(stored: StoredCause) -> Cause:
    """Turn a stored cause into a `Cause`. Another release may have stored a reason that this release lacks."""
    return Cause(_REASONS.get(stored.reason, Reason.TASKS_FAILED), stored.message)


def phase(job: Job) -> Phase:
    if job.ledger.finished_at is not None:
        return "Failed" if job.ledger.verdict else "Succeeded"
    if job.spec.suspend:
        return "Suspended"
    return "Queued" if job.ledger.started_at is None else "Running"


def wait_in(pool_state: JobPoolState, pool_wait: Cause) -> Cause:
    """Why the job waits in one pool. `pool_wait` is the cause that applies to all of that pool's jobs."""
    if pool_state.blocking_cause and (pool_state.refusal or pool_state.blocking_cause.reason in _SHOWN_WHILE_RUNNING):
        return pool_state.blocking_cause
    return pool_state.backend_wait or pool_wait


def short_of_nodes(job: Job, pool_name: str, may_use_dedicated: bool) -> Cause:
    has_deadline = job.deadline is not None
    if has_deadline and may_use_dedicated and job.cap is not None and job.funds.dedicated_tasks < 1:
        advice = "wait, or raise the job's maxCost or budget, which leaves no money for dedicated nodes"
    elif has_deadline and may_use_dedicated:
        advice = "wait, since the job gets dedicated nodes when its deadline needs them"
    elif has_deadline:
        advice = "wait, or give one of the job's pools a spot.fallback"
    elif may_use_dedicated:
        advice = "wait, or give the job a deadline (finishWithin)"
    else:
        advice = "wait, or give the job a deadline (finishWithin) and one of its pools a spot.fallback"
    return Cause(Reason.POOL_SHORT, f"pool {pool_name} has fewer nodes than this job asked for; {advice}")


def choose_wait(waits: Sequence[Cause]) -> Cause:
    """Choose one cause to show from those of a job's pools. If no pool works, it says what is wrong with each."""
    if len(waits) == 1:
        return waits[0]
    if ordinary := [wait for wait in waits if wait.reason in ORDINARY_WAITS]:
        return min(ordinary, key=lambda wait: wait.reason is Reason.POOL_SHORT)
    return Cause(waits[0].reason, "; ".join(dict.fromkeys(wait.message for wait in waits)))


def home_pool(job: Job) -> str:
    """The pool whose metrics count the job itself, and those of its tasks that no pool holds."""
    return next((name for name, pool_state in job.pool_states.items() if pool_state.pool), job.spec.pool_names[0])


def parts(job: Job, waits: Mapping[str, Cause], logs: Mapping[str, str | None]) -> list[JobPoolStatus]:
    """The entries of `status.pools`. `waits` and `logs` are by pool name."""
    usage = job.ledger.usage or Usage()
    entries = []
    for name in job.pool_states:
        pool_usage = usage.parts.get(name) or PoolUsage()
        running = len(job.running_in(name))
        wait = waits.get(name)
        if job.finished or (wait and wait.reason in ORDINARY_WAITS and wait.reason is not Reason.POOL_SHORT):
            wait = None
        entries.append(
            JobPoolStatus(
                name=name,
                running=running,
                queued=len(job.held_in(name)) - running,
                succeeded=pool_usage.succeeded,
                failed=min(pool_usage.failed, len(job.ledger.failed)),
                preemptions=pool_usage.preemptions,
                cost=rounded_cost(usage.spend[name]) if name in usage.spend else None,
                reason=wait.reason if wait else None,
                message=wait.message[:_POOL_MESSAGE_CHARACTERS] if wait else None,
                logs=logs.get(name),
            )
        )
    return entries


def admission(job: Job, wait: Cause) -> Cause:
    """The cause for the job's Admitted condition. `wait` is why the job would be waiting, if it is."""
    if job.spec.suspend:
        return _SUSPENDED
    if wait.reason in _SHOWN_WHILE_RUNNING:
        return wait
    if job.running or (job.ledger.started_at is not None and wait.reason in ORDINARY_WAITS):
        return ADMITTED
    return wait


def counts(job: Job) -> dict[str, int]:
    ledger = job.ledger
    done = {"succeeded": len(ledger.succeeded), "failed": len(ledger.failed), "running": len(job.running)}
    return done | {"queued": ledger.total - sum(done.values()) - len(job.skipped)}


def describe(job: Job) -> JobStatus:
    ledger = job.ledger
    succeeded, failed, skipped = (
        format_indexes(indexes, _INDEX_CHARACTERS) if indexes else ""
        for indexes in (ledger.succeeded, ledger.failed, job.skipped)
    )
    tasks = counts(job)
    notice_causes: list[Cause | StoredCause] = [*notices.of_job(job.spec), *ledger.sheet_notices, *ledger.pool_notices]
    return JobStatus(
        phase=phase(job),
        total=ledger.total,
        succeeded=tasks["succeeded"],
        failed=tasks["failed"],
        running=tasks["running"],
        queued=tasks["queued"],
        published_nothing=len(ledger.published_nothing or ()) or None,
        preemptions=ledger.preemptions,
        succeeded_indexes=succeeded or None,
        failed_indexes=failed or None,
        skipped=len(job.skipped) or None,
        skipped_indexes=skipped or None,
        indexes_truncated=any(text.endswith("...") for text in (succeeded, failed, skipped)) or None,
        notices=[Notice(reason=cause.reason, message=cause.message) for cause in notice_causes] or None,
        recent_failures=list(map(_task_failure, ledger.recent_failures)) or None,
        storage=_storage_of_results(job),
        failed_outputs=_failed_outputs(job),
        usage=ledger.usage and summarise(ledger.usage, job.task.base_request.memory, ledger.total),
        rerun=ledger.run or None,
        rerun_time=optional_timestamp(ledger.reopened_at),
        start_time=optional_timestamp(ledger.started_at),
        completion_time=optional_timestamp(ledger.finished_at),
        deadline=optional_timestamp(job.deadline),
    )


def _storage_of_results(job: Job) -> str | None:
    """The storage that holds the job's results. All of a job's pools have the same storage."""
    known = [names[0] for names in (job.ledger.storage or {}).values()]
    return known[0] if known and job.spec.outputs and job.ledger.succeeded else None


def _failed_outputs(job: Job) -> str | None:
    has_failures = job.ledger.failed or job.ledger.failures.by_count
    return launcher.failed_folder(job.ref.name, job.ref.uid) if job.spec.outputs and has_failures else None


def _task_failure(failure: FailedTry) -> TaskFailure:
    return TaskFailure(**{name: getattr(failure, name) for name in TaskFailure.model_fields})


def optional_timestamp(epoch: float | None) -> str | None:
    # With almost no nodes, a forecast can lie beyond the last year that a timestamp can hold.
    return None if epoch is None else timestamp(min(epoch, 2.5e11))
