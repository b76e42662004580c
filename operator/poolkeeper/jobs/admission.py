"""Which of its jobs a pool may run, which must wait, and which can never run there."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.jobs import mistakes
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.pool_state import JobPoolState
from poolkeeper.jobs.task import TaskSpec

# What the backend doesn't support of a task, or None if it can't tell yet.
Check = Callable[[TaskSpec], Sequence[Cause] | None]

UNCHECKED = Cause(Reason.POOL_NOT_READY, "the pool has not looked at this job yet")
_DECIDED_EACH_PASS = (Reason.POOL_DELETING, Reason.STORAGE_DIFFERS)


@dataclass
class Screening:
    ranks_changed: bool = False
    warnings: dict[Job, list[Cause]] = field(default_factory=dict)


def is_under_way(job: Job, pool_name: str) -> bool:
    """Whether a pool that is being deleted waits for it. A job that has other pools goes on in those."""
    hold = job.pool_states[pool_name].hold
    can_go_on = not (job.spec.suspend or job.spec.is_spread) and (hold is None or hold is UNCHECKED)
    return bool(job.held_in(pool_name)) or (job.ledger.started_at is not None and can_go_on)


class Admission:
    """Looks at a job again only after it or the pool has changed."""

    def __init__(self) -> None:
        self._terms: object = None

    def screen(self, jobs: Iterable[Job], pool: Pool, check: Check, closing: bool) -> Screening:
        """`closing`: even jobs that are under way must stop."""
        terms = (pool.spec, pool.node, pool.next_node)
        if terms != self._terms:
            self._terms = terms
        result = Screening()
        for job in jobs:
            pool_state = job.pool_states[pool.name]
            if pool_state.screened_for is not self._terms or pool.deleting or len(job.pool_states) > 1:
                hold = self._screen(job, pool_state, pool, check, result)
                if pool.deleting and (closing or job.spec.is_spread or not _goes_on(job, pool_state, hold)):
                    hold = Cause(Reason.POOL_DELETING, f"pool {pool.name} is being deleted")
                _set_hold(pool_state, hold or _why_storage_differs(job))
        return result

    def _screen(self, job: Job, pool_state: JobPoolState, pool: Pool, check: Check, result: Screening) -> Cause | None:
        """Returns what holds the job back there."""
        if pool_state.screened_for is self._terms:
            return None if pool_state.hold is None or pool_state.hold.reason in _DECIDED_EACH_PASS else pool_state.hold
        result.ranks_changed |= job.rank_by_deadline(pool_state, pool.spec.spot.fallback == "ForDeadlines")
        findings = () if pool.only_watches or job.task.inputs is None else check(job.task)
        pool_state.screened_for, pool_state.refusal, pool_state.snapshot = (
            None if findings is None else self._terms,
            None,
            None,
        )
        refusals = [cause for cause in findings or () if cause.reason is not Reason.FIELD_IGNORED]
        unfit = mistakes.in_sizes(job.spec) or _why_too_large(job, pool) or _why_no_storage(job, pool)
        if refusal := unfit or next(iter(refusals), None):
            if job.submitted or job.ledger.started_at is not None:
                # It could run when it began, so the cause may be an edit, which can be undone.
                return Cause(refusal.reason, f"{refusal.message}; no more tasks start until that is changed")
            job.refuse(pool_state, refusal)
            return None
        if changed := _why_storage_changed(job, pool) or _why_inputs_moved(job, pool):
            # It may go on as soon as its tries have ended without a result.
            pool_state.screened_for = None
            return changed
        if findings is None:
            return UNCHECKED
        unpriced = job.spec.max_cost is not None and pool.spec.prices is None
        if unpriced and pool.traits.boots:
            return Cause(Reason.PRICES_MISSING, f"maxCost can't be kept in pool {pool.name}; give the pool prices")
        if unpriced:
            findings = [*findings, Cause(Reason.FIELD_IGNORED, "the pool has no prices, so maxCost counts it as free")]
        if job.task.inputs:
            job.record_pool_notices(pool.name, findings)
        if findings:
            result.warnings[job] = list(findings)
        return None


def _set_hold(pool_state: JobPoolState, cause: Cause | None) -> None:
    if cause != pool_state.hold:
        pool_state.hold, pool_state.snapshot = cause, None


def _goes_on(job: Job, pool_state: JobPoolState, hold: Cause | None) -> bool:
    _set_hold(pool_state, hold)
    return is_under_way(job, pool_state.name)


def _why_too_large(job: Job, pool: Pool) -> Cause | None:
    request, node = job.task.base_request, pool.next_node or pool.node
    if request.fits(pool.node) or request.fits(node):
        return None
    return Cause(Reason.EXCEEDS_NODE_SIZE, f"a task can never fit in pool {pool.name}: {request.excess_over(node)}")


def _why_no_storage(job: Job, pool: Pool) -> Cause | None:
    if not job.task.needs_storage or pool.has_storage:
        return None
    field = "checkpointEvery" if job.task.outputs is None else "outputs"
    return Cause(Reason.UNSUPPORTED_BY_BACKEND, f"the job has {field}, but pool {pool.name} has no spec.storage")


def _why_storage_changed(job: Job, pool: Pool) -> Cause | None:
    """A job with `outputs` or checkpoints has one storage in all of its pools."""
    known = job.ledger.storage or {}
    earlier = (names for name, names in known.items() if name == pool.name or job.task.needs_storage)
    old = next((names for names in earlier if set(names).isdisjoint(pool.storage_names)), None)
    if old is None:
        return None
    if not (job.ledger.succeeded or job.submitted):
        job.forget_storage()
        return None
    new = next(iter(pool.storage_names), "no storage")
    advice = f"put that back, or cancel the job and redo it there with: poolkeeper rerun {job.ref.name} --all"
    return Cause(Reason.STORAGE_CHANGED, f"the job began with {old[0]}, but pool {pool.name} now has {new}; {advice}")


def _why_inputs_moved(job: Job, pool: Pool) -> Cause | None:
    for gate, dependency in zip(job.gates, job.spec.after, strict=True):
        old = (gate.storage or {}).get(pool.name)
        if old and set(old).isdisjoint(pool.storage_names):
            what = f"the results of job {dependency.job} are in {old[0]}, which pool {pool.name} no longer has"
            return Cause(
                Reason.STORAGE_CHANGED, f"{what}; put that back, or run: poolkeeper rerun {dependency.job} --all"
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
