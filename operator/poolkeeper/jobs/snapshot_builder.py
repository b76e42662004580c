"""What a job offers one of its pools."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol

from pyroaring import AbstractBitMap, FrozenBitMap

from poolkeeper.api.job import JobSpec
from poolkeeper.jobs.funds import Funds
from poolkeeper.jobs.indexes import NO_COUNTS, NO_INDEXES, frozen
from poolkeeper.jobs.ledger import Durations, Ledger, PoolShare
from poolkeeper.jobs.memory_retries import memory_failures
from poolkeeper.jobs.pool_state import JobPoolState
from poolkeeper.jobs.sample import sample_rounds
from poolkeeper.jobs.snapshot import JobRef, JobSnapshot, PlannedSlots, RunTimes, TryCounts
from poolkeeper.jobs.task import TaskSpec

_NOTHING: MappingProxyType[Any, Any] = MappingProxyType({})
_NO_TRIES = TryCounts()
_NO_RUN_TIMES = RunTimes(Durations(), 0.0, _NOTHING, _NOTHING)


class SnapshotSource(Protocol):
    """What an offer is made from."""

    ref: JobRef
    spec: JobSpec
    task: TaskSpec
    ledger: Ledger
    pool_states: dict[str, JobPoolState]
    ready: FrozenBitMap
    waiting: AbstractBitMap
    running: dict[int, float]
    funds: Funds
    dismissed: bool
    sample_slots: int

    @property
    def over(self) -> bool: ...

    @property
    def failed_in_this_run(self) -> int: ...

    def running_in(self, pool_name: str) -> Mapping[int, float]: ...


def whole_snapshot(job: SnapshotSource) -> JobSnapshot:
    """As if one pool had it all, and no cap held its tasks back."""
    ledger, spec = job.ledger, job.spec
    submitted = frozen(ledger.held) if ledger.shares else NO_INDEXES
    unfinished = len(job.ready) + len(submitted)
    failed = job.failed_in_this_run
    max_running = min(_most_at_once(spec), job.sample_slots or math.inf)
    slots = int(min(max_running, unfinished)) if _may_start(job) else 0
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
        over=job.over,
        held=job.dismissed,
        stale=False,
        may_hit_failure_limit=could_stop and len(ledger.succeeded) <= failed + ledger.failures.total,
        has_share=bool(ledger.shares),
        submitted=submitted,
        running=dict(job.running) if job.running else _NOTHING,
        provider_state=_NOTHING,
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


def snapshot_in(
    job: SnapshotSource, whole: JobSnapshot, pool_state: JobPoolState, share: PoolShare | None
) -> JobSnapshot:
    """The part of `whole` that is for one pool."""
    spec = job.spec
    submitted, running, max_running = whole.submitted, whole.running, whole.max_running
    is_held = whole.held or bool(pool_state.obstacle)
    may_start = whole.slots > 0 and not is_held
    planned, affordable = None, math.inf
    if spec.is_spread or share is None:
        submitted = frozen(share.submitted) if share else NO_INDEXES
    if spec.is_spread:
        running = dict(job.running_in(pool_state.name)) or _NOTHING
        planned = pool_state.planned or PlannedSlots()
        if pool_state.planned is None:
            # Until it has been planned for, a pool keeps what it holds and takes no more.
            may_start = False
        else:
            max_running = min(max_running, 0 if is_held else planned.total)
    if spec.max_cost is not None:
        affordable = job.funds.tasks_at(pool_state.task_cost)
        max_running = min(max_running, max(len(running), min(job.funds.most_slots, len(submitted) + affordable)))
    slots = int(min(max_running, len(whole.ready) + len(submitted))) if may_start else 0
    free_slots = 0 if pool_state.stale else int(max(0, min(slots - len(submitted), affordable)))
    provider_state = share.note if share else _NOTHING
    if (slots, free_slots, max_running, is_held) == (whole.slots, whole.free_slots, whole.max_running, whole.held):
        is_plain = not (spec.is_rationed or provider_state or pool_state.stale) and whole.has_share == (
            share is not None
        )
        if is_plain:
            return whole
    return whole._replace(
        rank=pool_state.rank,
        slots=slots,
        free_slots=free_slots,
        max_running=max_running,
        held=is_held,
        stale=pool_state.stale,
        has_share=share is not None,
        submitted=submitted,
        running=running,
        provider_state=provider_state,
        planned=planned,
        affordable=max(0, affordable),
        affordable_dedicated=math.inf if spec.max_cost is None else job.funds.dedicated_tasks,
        is_at_cap=spec.max_cost is not None and job.funds.is_spent,
    )


def _most_at_once(spec: JobSpec) -> float:
    if spec.suspend:
        return 0
    return 1 if spec.in_order else spec.parallelism or math.inf


def _may_start(job: SnapshotSource) -> bool:
    ledger = job.ledger
    if job.dismissed or job.task.inputs is None or ledger.verdict is not None:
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
        return RunTimes(ledger.durations, usage.longest, usage.earlier, usage.sampled)
    return _NO_RUN_TIMES._replace(finished=ledger.durations) if ledger.durations.tasks else _NO_RUN_TIMES


def _sample(job: SnapshotSource) -> Sequence[FrozenBitMap]:
    """Only where a deadline can buy something is it worth a change of order."""
    if job.spec.finish_within is None or job.spec.in_order:
        return ()
    may_buy = job.spec.is_spread or any(pool_state.deadlines_first for pool_state in job.pool_states.values())
    return sample_rounds(job.ledger.total) if may_buy else ()
