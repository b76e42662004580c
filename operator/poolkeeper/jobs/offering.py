"""What a job offers one of its pools."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol

from pyroaring import AbstractBitMap, FrozenBitMap

from poolkeeper.api.job import JobSpec
from poolkeeper.jobs.funds import Funds
from poolkeeper.jobs.indexes import NO_COUNTS, NO_INDEXES, frozen
from poolkeeper.jobs.ledger import Durations, Ledger, Share
from poolkeeper.jobs.memory_retries import memory_failures
from poolkeeper.jobs.offer import JobRef, Offer, PlannedSlots, RunTimes, TryCounts
from poolkeeper.jobs.sample import sample_rounds
from poolkeeper.jobs.seat import Seat
from poolkeeper.jobs.task import TaskSpec

_NOTHING: MappingProxyType[Any, Any] = MappingProxyType({})
_NO_TRIES = TryCounts()
_NO_RUN_TIMES = RunTimes(Durations(), 0.0, _NOTHING, _NOTHING)


class OfferSource(Protocol):
    """What an offer is made from."""

    ref: JobRef
    spec: JobSpec
    task: TaskSpec
    ledger: Ledger
    seats: dict[str, Seat]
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


def whole_offer(job: OfferSource) -> Offer:
    """As if one pool had it all, and no cap held its tasks back."""
    ledger, spec = job.ledger, job.spec
    submitted = frozen(ledger.held) if ledger.shares else NO_INDEXES
    unfinished = len(job.ready) + len(submitted)
    failed = job.failed_in_this_run
    width = min(_most_at_once(spec), job.sample_slots or math.inf)
    slots = int(min(width, unfinished)) if _may_start(job) else 0
    could_stop = spec.max_failed_tasks is not None and spec.max_failed_tasks < failed + unfinished - 1
    return Offer(
        job=job.ref,
        rank=next(iter(job.seats.values())).rank,
        task=job.task,
        spec=spec,
        ready=job.ready,
        slots=slots,
        startable=max(0, slots - len(submitted)),
        width=width,
        over=job.over,
        held=job.dismissed,
        stale=False,
        on_trial=could_stop and len(ledger.succeeded) <= failed + ledger.failures.total,
        has_share=bool(ledger.shares),
        submitted=submitted,
        running=dict(job.running) if job.running else _NOTHING,
        note=_NOTHING,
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


def offer_in(job: OfferSource, whole: Offer, seat: Seat, share: Share | None) -> Offer:
    """The part of `whole` that is for one pool."""
    spec = job.spec
    submitted, running, width = whole.submitted, whole.running, whole.width
    is_held = whole.held or bool(seat.obstacle)
    may_start = whole.slots > 0 and not is_held
    planned, affordable = None, math.inf
    if spec.is_spread or share is None:
        submitted = frozen(share.submitted) if share else NO_INDEXES
    if spec.is_spread:
        running = dict(job.running_in(seat.name)) or _NOTHING
        planned = seat.planned or PlannedSlots()
        if seat.planned is None:
            # Until it has been planned for, a pool keeps what it holds and takes no more.
            may_start = False
        else:
            width = min(width, 0 if is_held else planned.total)
    if spec.max_cost is not None:
        affordable = job.funds.tasks_at(seat.task_cost)
        width = min(width, max(len(running), min(job.funds.most_slots, len(submitted) + affordable)))
    slots = int(min(width, len(whole.ready) + len(submitted))) if may_start else 0
    startable = 0 if seat.stale else int(max(0, min(slots - len(submitted), affordable)))
    note = share.note if share else _NOTHING
    if (slots, startable, width, is_held) == (whole.slots, whole.startable, whole.width, whole.held):
        is_plain = not (spec.is_rationed or note or seat.stale) and whole.has_share == (share is not None)
        if is_plain:
            return whole
    return whole._replace(
        rank=seat.rank,
        slots=slots,
        startable=startable,
        width=width,
        held=is_held,
        stale=seat.stale,
        has_share=share is not None,
        submitted=submitted,
        running=running,
        note=note,
        planned=planned,
        affordable=max(0, affordable),
        affordable_dedicated=math.inf if spec.max_cost is None else job.funds.dedicated_tasks,
        is_at_cap=spec.max_cost is not None and job.funds.is_spent,
    )


def _most_at_once(spec: JobSpec) -> float:
    if spec.suspend:
        return 0
    return 1 if spec.in_order else spec.parallelism or math.inf


def _may_start(job: OfferSource) -> bool:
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


def _sample(job: OfferSource) -> Sequence[FrozenBitMap]:
    """Only where a deadline can buy something is it worth a change of order."""
    if job.spec.finish_within is None or job.spec.in_order:
        return ()
    may_buy = job.spec.is_spread or any(seat.deadlines_first for seat in job.seats.values())
    return sample_rounds(job.ledger.total) if may_buy else ()
