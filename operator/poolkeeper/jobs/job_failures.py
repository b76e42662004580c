"""Why a job that has run out of tasks has failed, and after which failures it may resume by itself."""

from collections.abc import Sequence

from pyroaring import AbstractBitMap

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.job import INDEX_PLACEHOLDER, ITEM_PLACEHOLDER, JobSpec
from poolkeeper.jobs import gates, launcher
from poolkeeper.jobs.indexes import NO_INDEXES, name_tasks
from poolkeeper.jobs.ledger import Gate, Ledger, StoredCause
from poolkeeper.jobs.snapshot import JobRef

_TASK_REASONS = (Reason.UPSTREAM_FAILED, Reason.TASKS_FAILED, Reason.OUTPUT_CONFLICT, Reason.NO_RESULTS)


def ended_by_its_tasks(cause: StoredCause | None) -> bool:
    """Whether the job ended as its tasks did, and was not stopped."""
    return cause is None or cause.reason in _TASK_REASONS


def may_resume(cause: StoredCause | None, spec: JobSpec, failed: int, known: Sequence[Gate]) -> bool:
    """Whether a job that ended with this cause runs the tasks that an upstream job releases, or has outdated."""
    if spec.cancel:
        return False
    if cause and cause.reason == Reason.MAX_FAILED_TASKS_EXCEEDED:
        return spec.max_failed_tasks is None or failed <= spec.max_failed_tasks
    if cause and cause.reason == Reason.ITEMS_OUT_OF_ORDER:
        return not any(gate.awaits_pairing or gates.disorder(gate) for gate in known)
    return ended_by_its_tasks(cause)


def why_failed(
    job: JobRef, spec: JobSpec, ledger: Ledger, skipped: AbstractBitMap, is_unfinished: bool
) -> Cause | None:
    """`is_unfinished` means that the job has tasks that could run, and only `cancel` keeps them from running."""
    if is_unfinished:
        return Cause(Reason.CANCELLED, "the job has cancel set, so the tasks whose inputs changed were not run")
    if ledger.conflicts:
        return _conflict(job, ledger, ledger.conflicts)
    never_run = len((ledger.left_out or NO_INDEXES) - ledger.failed)
    parts = []
    cancelled = len(ledger.cancelled or ())
    if len(ledger.failed) > cancelled or never_run:
        parts.append(f"{len(ledger.failed) - cancelled} of {ledger.total} tasks failed")
    if ledger.cancelled:
        parts.append(f"{name_tasks(ledger.cancelled)} {'were' if cancelled > 1 else 'was'} cancelled")
    if never_run:
        parts.append(f"{never_run} were left out of this rerun")
    if skipped:
        parts.append(gates.why_skipped(ledger.gates, spec.after, skipped))
    if parts:
        reason = Reason.TASKS_FAILED if ledger.failed or never_run else Reason.UPSTREAM_FAILED
        return Cause(reason, ", and ".join(parts))
    if spec.outputs is not None and len(ledger.published_nothing or ()) == ledger.total:
        advice = 'TASK_OUTPUT is a folder, so write to a path such as "$TASK_OUTPUT/result.tsv"'
        return Cause(Reason.NO_RESULTS, f"no task left a file to publish to {spec.outputs}. {advice}")
    return None


def _conflict(job: JobRef, ledger: Ledger, conflicts: AbstractBitMap) -> Cause:
    what = ledger.first_conflict or f"task {conflicts.min()} and another write one path, with different bytes"
    kept = f"the unpublished files of {len(conflicts)} of the tasks are in {launcher.failed_folder(job.name, job.uid)}"
    advice = f"give each task its own file names, or put {ITEM_PLACEHOLDER} or {INDEX_PLACEHOLDER} in outputs"
    return Cause(Reason.OUTPUT_CONFLICT, f"{what}; {kept}. To go on, {advice}")
