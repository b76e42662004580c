"""Builds the snapshot of a job that one of its pools sees."""

import math
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

from pyroaring import FrozenBitMap

from poolkeeper.api.job import JobSpec
from poolkeeper.jobs.indexes import NO_COUNTS, NO_INDEXES, frozen
from poolkeeper.jobs.job_progress import JobProgress
from poolkeeper.jobs.ledger import Durations, Ledger, PoolShare
from poolkeeper.jobs.memory_retries import memory_failures
from poolkeeper.jobs.pool_state import JobPoolState
from poolkeeper.jobs.sample import sample_rounds
from poolkeeper.jobs.snapshot import JobSnapshot, PlannedSlots, RunTimes, TryCounts

_EMPTY_MAPPING: MappingProxyType[Any, Any] = MappingProxyType({})
_NO_TRIES = TryCounts()
_NO_RUN_TIMES = RunTimes(Durations(), 0.0, _EMPTY_MAPPING, _EMPTY_MAPPING)


def whole_snapshot(job: JobProgress) -> JobSnapshot:
    """The job's snapshot as if one pool had the whole job, and no cap held any task back."""
    ledger = job.ledger
    spec = job.spec
    submitted = frozen(ledger.held) if ledger.shares else NO_INDEXES
    unfinished = len(job.ready) + len(submitted)
    failed = job.failed_by_themselves
    limits = job.limits
    max_running = min(_parallelism(spec), job.sample_slots or math.inf, limits.max_running)
    slots = int(min(slots_wanted(job), limits.slots))
    could_stop = spec.max_failed_tasks is not None and spec.max_failed_tasks < failed + unfinished - 1
    return JobSnapshot(
        job=job.ref,
        rank=next(iter(job.pool_states.values())).rank,
        task=job.task,
        spec=spec,
        ready=job.ready,
        slots=slots,
        free_slots=max(0, slots - len(submitted)),
        max_running=max_running,
        fair_slots=math.inf,
        may_hand_back_tasks=spec.has_several_pools or job.cap is not None or math.isfinite(limits.max_running),
        is_held_by_quota=math.isfinite(limits.slots),
        over=job.over,
        held=job.is_deleting,
        stale=False,
        may_hit_failure_limit=could_stop and len(ledger.succeeded) <= failed + ledger.failures.total,
        has_share=bool(ledger.shares),
        submitted=submitted,
        to_cancel=job.to_cancel,
        running=dict(job.running) if job.running else _EMPTY_MAPPING,
        provider_state=_EMPTY_MAPPING,
        next_serial=ledger.next_serial,
        has_started=ledger.started_at is not None,
        succeeded=len(ledger.succeeded),
        tries=_try_counts(ledger, spec),
        run_times=_run_times(ledger),
        sample=_sample(job),
        awaits_more_tasks=bool(job.waiting),
        planned=None,
        affordable=math.inf,
        affordable_dedicated=math.inf,
        is_at_cap=False,
    )


def slots_wanted(job: JobProgress) -> int:
    """How many tasks the job could run at once, if no pool, cap or quota held it back."""
    if not _may_start(job):
        return 0
    return int(min(_parallelism(job.spec), job.sample_slots or math.inf, len(job.ready) + job.submitted))


def _plan_exceeds_quota(job: JobProgress) -> bool:
    """Whether a quota has taken slots from a job with several pools since it was last planned."""
    if math.isinf(job.limits.slots):
        return False
    planned = sum(pool_state.planned.total for pool_state in job.pool_states.values() if pool_state.planned)
    return planned > job.limits.max_running


def snapshot_in(job: JobProgress, whole: JobSnapshot, pool_state: JobPoolState, share: PoolShare | None) -> JobSnapshot:
    """Narrows the snapshot of the whole job to one pool."""
    spec = job.spec
    submitted = whole.submitted
    running = whole.running
    max_running = whole.max_running
    is_held = whole.held or bool(pool_state.blocking_cause)
    may_start = whole.slots > 0 and not is_held
    planned = None
    affordable = math.inf
    affordable_dedicated = math.inf
    if spec.has_several_pools or share is None:
        submitted = frozen(share.submitted) if share else NO_INDEXES
    if spec.has_several_pools:
        running = dict(job.running_in(pool_state.name)) or _EMPTY_MAPPING
        planned = pool_state.planned or PlannedSlots()
        if pool_state.planned is None or _plan_exceeds_quota(job):
            # Until it has been planned for, a pool keeps what it holds and takes no more.
            may_start = False
        else:
            max_running = min(max_running, 0 if is_held else planned.total)
    has_cap = job.cap is not None
    if has_cap:
        affordable = job.funds.tasks_at(pool_state.task_cost)
        affordable_dedicated = min(job.funds.dedicated_tasks, planned.affordable_dedicated if planned else math.inf)
        within_cap = min(job.funds.max_slots, len(submitted) + affordable)
        # The cap never stops a task that is already running.
        max_running = min(max_running, max(len(running), within_cap))
    slots = 0
    if may_start:
        slots = int(min(max_running, job.limits.slots, len(whole.ready) + len(submitted)))
    free_slots = 0
    if not pool_state.stale:
        free_slots = int(max(0, min(slots - len(submitted), affordable)))
    provider_state = share.note if share else _EMPTY_MAPPING
    if (slots, free_slots, max_running, is_held) == (whole.slots, whole.free_slots, whole.max_running, whole.held):
        has_pool_details = whole.may_hand_back_tasks or provider_state or pool_state.stale
        has_pool_details = has_pool_details or math.isfinite(pool_state.fair_slots)
        if not has_pool_details and whole.has_share == (share is not None):
            return whole
    return whole._replace(
        rank=pool_state.rank,
        slots=slots,
        free_slots=free_slots,
        max_running=max_running,
        fair_slots=pool_state.fair_slots,
        held=is_held,
        stale=pool_state.stale,
        has_share=share is not None,
        submitted=submitted,
        running=running,
        provider_state=provider_state,
        planned=planned,
        affordable=max(0, affordable),
        affordable_dedicated=affordable_dedicated,
        is_at_cap=has_cap and job.funds.is_spent,
    )


def _parallelism(spec: JobSpec) -> float:
    if spec.suspend:
        return 0
    if spec.in_order:
        return 1
    return spec.parallelism or math.inf


def _may_start(job: JobProgress) -> bool:
    ledger = job.ledger
    if job.is_deleting or job.task.inputs is None or ledger.verdict is not None:
        return False
    return not (ledger.outdated and job.over)


def _try_counts(ledger: Ledger, spec: JobSpec) -> TryCounts:
    if not (ledger.failures.by_count or ledger.interruptions.by_count):
        return _NO_TRIES
    for_memory = memory_failures(ledger) if spec.retry_memory_factor > 1 else NO_COUNTS
    return TryCounts(
        ledger.failures.frozen(), ledger.interruptions.frozen(), for_memory, ledger.storage_faults.frozen()
    )


def _run_times(ledger: Ledger) -> RunTimes:
    if usage := ledger.usage:
        # `usage.longest` also covers the run times that a rerun has dropped from `durations`.
        longest = min(usage.longest, math.sqrt(ledger.durations.squares))
        return RunTimes(ledger.durations, longest, usage.earlier, usage.sampled)
    if ledger.durations.tasks:
        return _NO_RUN_TIMES._replace(finished=ledger.durations)
    return _NO_RUN_TIMES


def _sample(job: JobProgress) -> Sequence[FrozenBitMap]:
    """The tasks to run first. Changing the order pays only where a deadline can affect which nodes the job gets."""
    if job.spec.finish_within is None or job.spec.in_order:
        return ()
    if job.spec.has_several_pools or any(pool_state.deadlines_first for pool_state in job.pool_states.values()):
        return sample_rounds(job.ledger.total)
    return ()
