"""Which of its jobs a pool may run, which must wait, and which can never run there."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.jobs import mistakes
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.pool_state import JobPoolState
from poolkeeper.jobs.task import TaskSpec

# Returns what the backend doesn't support of a task, or None if the backend can't tell yet.
Check = Callable[[TaskSpec], Sequence[Cause] | None]

UNCHECKED = Cause(Reason.POOL_NOT_READY, "the pool has not looked at this job yet")
_REASONS_DECIDED_EACH_PASS = (Reason.POOL_DELETING, Reason.STORAGE_DIFFERS)


@dataclass
class Screening:
    """What one pass of admission found: whether the queue's order changed, and the warnings for each job."""

    ranks_changed: bool = False
    warnings: dict[Job, list[Cause]] = field(default_factory=dict)


def is_under_way(job: Job, pool_name: str) -> bool:
    """Whether a pool that is being deleted waits for this job. A job with several pools continues in the others."""
    cause = job.pool_states[pool_name].wait_cause
    is_admitted = cause is None or cause is UNCHECKED
    can_continue = is_admitted and not (job.spec.suspend or job.spec.has_several_pools)
    return bool(job.held_in(pool_name)) or (job.ledger.started_at is not None and can_continue)


class Admission:
    """Decides which jobs one pool admits. A job is checked again only after the job or the pool has changed."""

    def __init__(self) -> None:
        # What admission depends on of the pool. Replaced only when they change, so that it can be compared by identity.
        self._pool_version: object = None

    def screen(self, jobs: Iterable[Job], pool: Pool, check: Check, closing: bool) -> Screening:
        """Sets why each job waits in this pool, if it does. With `closing`, even jobs that are under way must stop."""
        version = (pool.spec, pool.node, pool.next_node, pool.container_error, pool.price_error)
        if version != self._pool_version:
            self._pool_version = version
        result = Screening()
        for job in jobs:
            pool_state = job.pool_states[pool.name]
            if pool_state.screened_for is not self._pool_version or pool.deleting or len(job.pool_states) > 1:
                cause = self._screen(job, pool_state, pool, check, result)
                if pool.deleting and (
                    closing or job.spec.has_several_pools or not _keeps_running(job, pool_state, cause)
                ):
                    cause = Cause(Reason.POOL_DELETING, f"pool {pool.name} is being deleted")
                _set_hold(pool_state, cause or _why_storage_differs(job))
        return result

    def _screen(self, job: Job, pool_state: JobPoolState, pool: Pool, check: Check, result: Screening) -> Cause | None:
        """Returns why the job must wait in this pool, if it must."""
        if pool_state.screened_for is self._pool_version:
            if pool_state.wait_cause and pool_state.wait_cause.reason in _REASONS_DECIDED_EACH_PASS:
                return None
            return pool_state.wait_cause
        result.ranks_changed |= job.rank_by_deadline(pool_state, pool.spec.spot.fallback == "ForDeadlines")
        findings: Sequence[Cause] | None = ()
        if not pool.only_watches and job.task.inputs is not None:
            findings = check(job.task)
        pool_state.screened_for = None if findings is None else self._pool_version
        pool_state.refusal = None
        pool_state.snapshot = None
        if cause := _why_never_runs(job, pool, findings or ()):
            if job.submitted or job.ledger.started_at is not None:
                # The job could run when it began, so the cause may be an edit, which can be undone.
                return Cause(cause.reason, f"{cause.message}; no more tasks start until that is changed")
            job.refuse(pool_state, cause)
            return None
        if changed := _why_storage_changed(job, pool) or _why_inputs_moved(job, pool):
            # Check again in each pass: the job may continue as soon as its tries have ended without a result.
            pool_state.screened_for = None
            return changed
        if findings is None:
            return UNCHECKED
        return _why_no_container_engine(job, pool) or _admit(job, pool, findings, result)


def _admit(job: Job, pool: Pool, warnings: Sequence[Cause], result: Screening) -> Cause | None:
    """Records the job's warnings, or returns a cause if its cap or budget needs prices that the pool lacks."""
    if (job.spec.max_cost is not None or job.has_budget) and pool.spec.prices is None:
        limit = "the job's budget" if job.spec.max_cost is None else "maxCost"
        if pool.traits.boots:
            message = f"{limit} can't be enforced, since pool {pool.name} has no prices; set the pool's spec.prices"
            if pool.price_error:
                message += f", or mend their look-up: {pool.price_error}"
            return Cause(Reason.PRICES_MISSING, message)
        warnings = [*warnings, Cause(Reason.FIELD_IGNORED, f"the pool has no prices, so {limit} counts it as free")]
    if job.task.inputs:
        job.record_pool_notices(pool.name, warnings)
    if warnings:
        result.warnings[job] = list(warnings)
    return None


def _why_no_container_engine(job: Job, pool: Pool) -> Cause | None:
    if not (job.task.image and pool.container_error):
        return None
    return Cause(
        Reason.NO_CONTAINER_ENGINE,
        f"the job names an image, but pool {pool.name} can't run containers: {pool.container_error}. Install or start "
        "one of the two. To run the command with the host's own programs, set the pool's local.containers: false, "
        f"with: poolkeeper pool set {pool.name} --no-containers",
    )


def _set_hold(pool_state: JobPoolState, cause: Cause | None) -> None:
    if cause != pool_state.wait_cause:
        pool_state.wait_cause = cause
        pool_state.snapshot = None


def _keeps_running(job: Job, pool_state: JobPoolState, cause: Cause | None) -> bool:
    """Sets why the job waits, and returns whether it keeps running in a pool that is being deleted."""
    _set_hold(pool_state, cause)
    return is_under_way(job, pool_state.name)


def why_no_rerun(job: Job) -> Cause | None:
    """A rerun drops results, downstream too. So it is refused if the job's spec is such that no task could run."""
    try:
        mistakes.check_outputs(job.spec)
    except Problem as problem:
        return problem.cause
    pools = [pool_state.pool for pool_state in job.pool_states.values()]
    causes = [_why_never_runs(job, pool, ()) if pool and pool.node.cpu else None for pool in pools]
    return causes[0] if all(causes) else None


def _why_never_runs(job: Job, pool: Pool, findings: Sequence[Cause]) -> Cause | None:
    unsupported = next((cause for cause in findings if cause.reason is not Reason.FIELD_IGNORED), None)
    return mistakes.size_too_small(job.spec) or _why_too_large(job, pool) or _why_no_storage(job, pool) or unsupported


def _why_too_large(job: Job, pool: Pool) -> Cause | None:
    request = job.task.base_request
    node = pool.next_node or pool.node
    if request.fits(pool.node) or request.fits(node):
        return None
    return Cause(
        Reason.EXCEEDS_NODE_SIZE,
        f"a task can never fit in pool {pool.name}: {request.excess_over(node)}; "
        "lower the job's resources, or use a pool with larger nodes",
    )


def _why_no_storage(job: Job, pool: Pool) -> Cause | None:
    if not job.task.needs_storage or pool.has_storage:
        return None
    field = "checkpointEvery" if job.task.outputs is None else "outputs"
    return Cause(
        Reason.UNSUPPORTED_BY_BACKEND,
        f"the job has {field}, but pool {pool.name} has no spec.storage; set that, or remove {field}",
    )


def _why_storage_changed(job: Job, pool: Pool) -> Cause | None:
    """A job keeps to the storage that it began with. With `outputs` or checkpoints, that holds across its pools."""
    known = job.ledger.storage or {}
    earlier = (names for name, names in known.items() if name == pool.name or job.task.needs_storage)
    old = next((names for names in earlier if set(names).isdisjoint(pool.storage_names)), None)
    if old is None:
        return None
    if not (job.ledger.succeeded or job.submitted):
        job.forget_storage()
        return None
    new = next(iter(pool.storage_names), "no storage")
    advice = (
        "change the pool's storage back, or cancel the job and redo it on the new storage with: "
        f"poolkeeper rerun {job.ref.name} --all"
    )
    return Cause(Reason.STORAGE_CHANGED, f"the job began with {old[0]}, but pool {pool.name} now has {new}; {advice}")


def _why_inputs_moved(job: Job, pool: Pool) -> Cause | None:
    for gate, dependency in zip(job.gates, job.spec.after, strict=True):
        old = (gate.storage or {}).get(pool.name)
        if old and set(old).isdisjoint(pool.storage_names):
            what = f"the results of job {dependency.job} are in {old[0]}, which pool {pool.name} no longer has"
            return Cause(
                Reason.STORAGE_CHANGED,
                f"{what}; change the pool's storage back, or run: poolkeeper rerun {dependency.job} --all",
            )
    return None


def _why_storage_differs(job: Job) -> Cause | None:
    if len(job.pool_states) == 1 or not job.task.needs_storage:
        return None
    pools = [
        pool_state.pool
        for pool_state in job.pool_states.values()
        if pool_state.pool and pool_state.pool.has_storage and not pool_state.pool.deleting
    ]
    for one, other in itertools.combinations(pools, 2):
        if set(one.storage_names).isdisjoint(other.storage_names):
            advice = "outputs and checkpoints need the same storage.url in all of a job's pools"
            return Cause(Reason.STORAGE_DIFFERS, f"pools {one.name} and {other.name} have different storage; {advice}")
    return None
