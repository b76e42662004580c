"""What a job offers one of its pools."""

import math
from collections.abc import Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from pyroaring import BitMap, FrozenBitMap

from poolkeeper.jobs.indexes import NO_COUNTS, NO_INDEXES, frozen
from poolkeeper.jobs.ledger import Share, Usage
from poolkeeper.jobs.memory_retries import memory_failures
from poolkeeper.jobs.offer import Offer, Portion
from poolkeeper.jobs.sample import sample_rounds
from poolkeeper.jobs.seat import Seat

if TYPE_CHECKING:
    from poolkeeper.jobs.job import Job

_NO_USAGE = Usage()
_NOTHING: MappingProxyType[Any, Any] = MappingProxyType({})


def whole_offer(job: "Job") -> Offer:
    """As if one pool had it all, and no cap held its tasks back."""
    submitted = BitMap().union(*(share.submitted for share in job.ledger.shares.values()))
    return make_offer(job, None, Share("", submitted))


def make_offer(job: "Job", seat: Seat | None, share: Share | None) -> Offer:
    ledger, spec = job.ledger, job.spec
    submitted = frozen(share.submitted) if share else NO_INDEXES
    unfinished, running = len(job.ready) + len(submitted), job.running_in(seat.name) if seat else job.running
    held, stale = job.dismissed or bool(seat and seat.obstacle), bool(seat and seat.stale)
    may_start = not held and job.task.inputs is not None and ledger.verdict is None
    if ledger.outdated and job.over:
        may_start = False
    width = 0 if spec.suspend else 1 if spec.in_order else spec.parallelism or math.inf
    portion, affordable = None, math.inf
    if seat and spec.is_spread:
        # Until it has a portion, a pool keeps what it holds and takes no more.
        portion, may_start = seat.portion or Portion(), may_start and seat.portion is not None
        width = min(width, 0 if held else portion.lanes) if seat.portion else width
    if seat and spec.max_cost is not None:
        affordable = job.funds.tasks_at(seat.task_cost)
        width = min(width, max(len(running), len(submitted) + affordable))
    lanes, failed = int(min(width, unfinished)) if may_start else 0, job.failed_in_this_run
    could_stop = spec.max_failed_tasks is not None and spec.max_failed_tasks < failed + unfinished - 1
    return Offer(
        job=job.ref,
        rank=seat.rank if seat else job.rank(deadlines_first=True),
        task=job.task,
        spec=spec,
        ready=job.ready,
        lanes=lanes,
        startable=0 if stale else int(max(0, min(lanes - len(submitted), affordable))),
        width=width,
        over=job.over,
        held=held,
        stale=stale,
        on_trial=could_stop and len(ledger.succeeded) <= failed + ledger.failures.total,
        has_share=share is not None,
        submitted=submitted,
        running=dict(running) if running else _NOTHING,
        note=share.note if share else _NOTHING,
        next_serial=ledger.next_serial,
        has_started=ledger.started_at is not None,
        succeeded=len(ledger.succeeded),
        failures=ledger.failures.frozen(),
        interruptions=ledger.interruptions.frozen(),
        memory_failures=memory_failures(ledger) if spec.retry_memory_factor > 1 else NO_COUNTS,
        storage_faults=ledger.storage_faults.frozen(),
        durations=ledger.durations,
        usage=ledger.usage or _NO_USAGE,
        deadline=job.deadline,
        sample=_sample(job),
        portion=portion,
        affordable=max(0, affordable),
        affordable_dedicated=math.inf if spec.max_cost is None else job.funds.dedicated_tasks,
    )


def _sample(job: "Job") -> Sequence[FrozenBitMap]:
    """Only where a deadline can buy something is it worth a change of order."""
    if job.spec.finish_within is None or job.spec.in_order:
        return ()
    may_buy = job.spec.is_spread or any(seat.deadlines_first for seat in job.seats.values())
    return sample_rounds(job.ledger.total) if may_buy else ()
