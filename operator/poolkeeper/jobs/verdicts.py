"""Why a job that has run out of tasks has failed, and which failures it may go on from by itself."""

from collections.abc import Sequence

from pyroaring import AbstractBitMap

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.job import INDEX_PLACEHOLDER, ITEM_PLACEHOLDER, JobSpec
from poolkeeper.jobs import gates, launcher
from poolkeeper.jobs.indexes import NO_INDEXES
from poolkeeper.jobs.ledger import Gate, Ledger, StoredCause
from poolkeeper.jobs.snapshot import JobRef

_BY_ITS_TASKS = (Reason.UPSTREAM_FAILED, Reason.TASKS_FAILED, Reason.OUTPUT_CONFLICT, Reason.NO_RESULTS)


def is_by_its_tasks(verdict: StoredCause | None) -> bool:
    """Whether the job ended as its tasks did, and was not stopped."""
    return verdict is None or verdict.reason in _BY_ITS_TASKS


def lets_it_go_on(verdict: StoredCause | None, spec: JobSpec, failed: int, known: Sequence[Gate]) -> bool:
    """Whether a job with this verdict takes up tasks that an upstream job lets go, or has outdated."""
    if spec.cancel:
        return False
    if verdict and verdict.reason == Reason.MAX_FAILED_TASKS_EXCEEDED:
        return spec.max_failed_tasks is None or failed <= spec.max_failed_tasks
    if verdict and verdict.reason == Reason.ITEMS_OUT_OF_ORDER:
        return not any(gate.awaits_pairing or gates.disorder(gate) for gate in known)
    return is_by_its_tasks(verdict)


def why_failed(
    job: JobRef, spec: JobSpec, ledger: Ledger, skipped: AbstractBitMap, is_unfinished: bool
) -> Cause | None:
    """`is_unfinished`: it has tasks that could run, and only `cancel` keeps them from it."""
    if is_unfinished:
        return Cause(Reason.CANCELLED, "the job has cancel set, so the tasks whose inputs changed were not run")
    if ledger.conflicts:
        return _conflict(job, ledger, ledger.conflicts)
    never_run = len((ledger.left_out or NO_INDEXES) - ledger.failed)
    parts = []
    if ledger.failed or never_run:
        parts.append(f"{len(ledger.failed)} of {ledger.total} tasks failed")
    if never_run:
        parts.append(f"{never_run} were left out of this rerun")
    if skipped:
        parts.append(gates.why_skipped(ledger.gates, spec.after, skipped))
    if parts:
        return Cause(
            Reason.TASKS_FAILED if ledger.failed or never_run else Reason.UPSTREAM_FAILED, ", and ".join(parts)
        )
    if spec.outputs is not None and len(ledger.published_nothing or ()) == ledger.total:
        advice = 'TASK_OUTPUT is a folder, so write to a path such as "$TASK_OUTPUT/result.tsv"'
        return Cause(Reason.NO_RESULTS, f"no task left a file to publish to {spec.outputs}. {advice}")
    return None


def _conflict(job: JobRef, ledger: Ledger, conflicts: AbstractBitMap) -> Cause:
    what = ledger.first_conflict or f"task {conflicts.min()} and another write one path, with different bytes"
    kept = f"the files of the {len(conflicts)} that lost are in {launcher.failed_folder(job.name, job.uid)}"
    advice = f"give each task its own file names, or put {ITEM_PLACEHOLDER} or {INDEX_PLACEHOLDER} in outputs"
    return Cause(Reason.OUTPUT_CONFLICT, f"{what}; {kept}. To go on, {advice}")
