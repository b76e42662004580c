"""A job's progress: what it offers, and what a fact means. Every change to a ledger goes through here."""

import math
from collections.abc import Mapping, Sequence

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.job import JobSpec
from poolkeeper.scheduling import gates
from poolkeeper.scheduling.facts import (
    Billed,
    CutShort,
    Ended,
    EndedTry,
    Fact,
    Interrupted,
    Noted,
    Outcome,
    Refused,
    Requeued,
    Returned,
    Started,
    Waiting,
)
from poolkeeper.scheduling.funds import NO_FUNDS, Funds
from poolkeeper.scheduling.gates import Upstream
from poolkeeper.scheduling.indexes import NO_INDEXES, frozen
from poolkeeper.scheduling.ledger import Gate, Ledger, Note, PinnedFiles, RefusedRerun, Share, Verdict
from poolkeeper.scheduling.offer import Age, Claim, JobRef, Offer, Rank, Urgency
from poolkeeper.scheduling.offering import make_offer
from poolkeeper.scheduling.pool import Pool
from poolkeeper.scheduling.records import Records
from poolkeeper.scheduling.reruns import PinnedSheet, RerunPlan, reopen, skips_rows
from poolkeeper.scheduling.seat import Seat
from poolkeeper.scheduling.task import Inputs, TaskSpec
from poolkeeper.scheduling.tries import Tries, is_on_spot


def _stored(causes: Sequence[Cause]) -> tuple[Verdict, ...]:
    return tuple(Verdict(str(cause.reason), cause.message) for cause in causes)


class Job:
    # There may be many thousands, most of them waiting or finished.
    __slots__ = (
        "_paused",
        "_tries",
        "dismissed",
        "funds",
        "ledger",
        "ready",
        "ref",
        "running",
        "seats",
        "skipped",
        "spec",
        "task",
        "waiting",
    )

    def __init__(
        self, namespace: str, name: str, spec: JobSpec, ledger: Ledger, records: Records | None = None
    ) -> None:
        self.ref = JobRef(namespace, name, ledger.uid, ledger.run, ledger.run_began)
        self.ledger, self.spec = ledger, spec
        self.task = TaskSpec.of(spec, ledger.total, None)
        # Start times of the tasks that are reported running.
        self.running: dict[int, float] = {}
        # The same of tries that have stopped running, but have no result. None for one that has its record.
        self._paused: dict[int, float | None] = {}
        # By the pool's name, in the order of the spec.
        self.seats = {name: Seat(name, self.rank(False)) for name in spec.pool_names}
        self.funds, self.dismissed = NO_FUNDS, False
        # None until a try has ended, since most jobs of a long queue have had none.
        self._tries = Tries(ledger, records or Records()) if records or ledger.usage else None
        # The tasks that no pool holds: those that may go, those that wait for another job, and those that it failed.
        self.ready = NO_INDEXES
        self.waiting: AbstractBitMap = NO_INDEXES
        self.skipped: AbstractBitMap = NO_INDEXES
        self._sort_unclaimed()

    def rank(self, deadlines_first: bool) -> Rank:
        ledger, due = self.ledger, (deadlines_first and self.deadline) or math.inf
        return Rank(Urgency(-self.spec.priority, due), Age(ledger.created, ledger.arrival, ledger.uid))

    def _sort_unclaimed(self) -> None:
        ledger = self.ledger
        claimed = (share.submitted for share in ledger.shares.values())
        ready = BitMap(range(ledger.total)).difference(ledger.succeeded, ledger.failed, self.left_out, *claimed)
        if self.spec.after:
            self.skipped = gates.failed_upstream(self.gates, ready)
            ready -= self.skipped
            self.waiting = gates.held_back(self.gates, ready)
            if self.spec.in_order and self.waiting:
                self.waiting = ready - BitMap(range(self.waiting.min()))
            ready -= self.waiting
        self.ready = frozen(ready)

    @property
    def gates(self) -> Sequence[Gate]:
        known = self.ledger.gates
        return known if len(known) == len(self.spec.after) else [Gate()] * len(self.spec.after)

    def as_upstream(self) -> Upstream:
        ledger, has_ended = self.ledger, self.finished and not self.wants_rerun
        lost = ledger.failed | self.skipped
        return Upstream(ledger.total, ledger.succeeded, lost, has_ended, has_ended and ledger.verdict is None)

    def follow(self, upstreams: Sequence[Upstream | None]) -> bool:
        """One for each entry of `after`, or None where it isn't known. True if that changes anything."""
        ledger = self.ledger
        known = zip(self.gates, self.spec.after, upstreams, strict=True)
        advanced = tuple(gates.advance(gate, dependency, each, ledger.total) for gate, dependency, each in known)
        if advanced == tuple(self.gates):
            return False
        ledger.gates = advanced
        self._sort_unclaimed()
        self._touch()
        ended_by_itself = ledger.verdict and ledger.verdict.reason in (Reason.UPSTREAM_FAILED, Reason.TASKS_FAILED)
        if self.finished and (self.ready or self.waiting) and ended_by_itself and not self.spec.cancel:
            ledger.verdict = ledger.finished_at = None
        return True

    def _touch(self) -> None:
        self.ledger.revision += 1
        self._renew_offers()

    def _renew_offers(self) -> None:
        for seat in self.seats.values():
            seat.offer = None

    def _screen_again(self) -> None:
        for seat in self.seats.values():
            seat.offer = seat.screened_for = seat.refusal = None
            seat.rank = self.rank(seat.deadlines_first)

    def share_in(self, pool_name: str) -> Share | None:
        return next((share for share in self.ledger.shares.values() if share.pool in ("", pool_name)), None)

    def held_in(self, pool_name: str) -> AbstractBitMap:
        return share.submitted if (share := self.share_in(pool_name)) else NO_INDEXES

    def running_in(self, pool_name: str) -> Mapping[int, float]:
        if not self.running or len(self.seats) == 1:
            return self.running
        held = self.held_in(pool_name)
        return {index: since for index, since in self.running.items() if index in held}

    @property
    def submitted(self) -> int:
        return sum(len(share.submitted) for share in self.ledger.shares.values())

    @property
    def left_out(self) -> AbstractBitMap:
        return self.ledger.left_out or NO_INDEXES

    @property
    def failed_in_this_run(self) -> int:
        ledger = self.ledger
        return len(ledger.failed) - (ledger.failed.intersection_cardinality(ledger.left_out) if ledger.left_out else 0)

    @property
    def records(self) -> Records | None:
        return self._tries.records if self._tries else None

    @property
    def unread(self) -> Sequence[EndedTry]:
        """The tries whose last output is wanted. The job doesn't finish while there are any."""
        return self._tries.unread if self._tries else ()

    def unread_in(self, pool_name: str) -> Sequence[EndedTry]:
        return [each for each in self._tries.unread if each.pool in ("", pool_name)] if self._tries else ()

    def _history(self) -> Tries:
        self._tries = self._tries or Tries(self.ledger, Records())
        return self._tries

    def _unlisted_item(self, index: int) -> str | None:
        """The task's item, unless the spec lists it."""
        items = not self.spec.items and self.task.inputs and self.task.inputs.items
        return items.items[index] if items else None

    @property
    def over(self) -> bool:
        """Nothing more will start, though tasks of a stopped job may still run."""
        ledger = self.ledger
        settled = len(ledger.succeeded) + self.failed_in_this_run + len(self.left_out) + len(self.skipped)
        return ledger.verdict is not None or 0 < ledger.total <= settled

    @property
    def finished(self) -> bool:
        return self.ledger.finished_at is not None

    @property
    def deadline(self) -> float | None:
        return None if self.spec.finish_within is None else self.ledger.created + self.spec.finish_within

    def edit(self, spec: JobSpec) -> None:
        if spec is not self.spec:
            self.spec = spec
            self.provide(self.task.inputs)

    def rank_by_deadline(self, seat: Seat, deadlines_first: bool) -> bool:
        """True if that changes its rank there."""
        before = seat.rank
        if deadlines_first != seat.deadlines_first:
            seat.deadlines_first, seat.rank = deadlines_first, self.rank(deadlines_first)
            self._renew_offers()
        return seat.rank != before

    def provide(self, inputs: Inputs | None) -> None:
        self.task = TaskSpec.of(self.spec, self.ledger.total, inputs)
        self._screen_again()

    def pin_sheet(self, sheet: PinnedSheet) -> None:
        ledger = self.ledger
        ledger.sheet_skips_rows = self.skips_rows
        ledger.total, ledger.sheet_digest, ledger.sheet_notices = sheet.total, sheet.digest, _stored(sheet.notices)
        self._sort_unclaimed()
        self._touch()

    @property
    def skips_rows(self) -> bool:
        return skips_rows(self.ledger, self.spec.items_from)

    def note_pool_notices(self, pool_name: str, notices: Sequence[Cause]) -> None:
        stored = _stored(notices)
        if self.spec.is_spread:
            start = f"pool {pool_name}: "
            others = (each for each in self.ledger.pool_notices if not each.message.startswith(start))
            own = (Verdict(each.reason, start + each.message) for each in stored)
            stored = tuple(sorted((*others, *own), key=lambda each: each.message))
        if stored != self.ledger.pool_notices:
            self.ledger.pool_notices = stored
            self._touch()

    def pin_files(self, files: PinnedFiles) -> None:
        self.ledger.files = files
        self._touch()

    def dismiss(self) -> None:
        """It is being deleted, and starts nothing more."""
        self.dismissed = True
        self._renew_offers()

    def refuse(self, seat: Seat, cause: Cause) -> None:
        """It can never run in that pool, and fails if the same goes for all."""
        seat.refusal, seat.offer = cause, None
        if all(each.refusal for each in self.seats.values()):
            causes = dict.fromkeys(each.refusal.message for each in self.seats.values() if each.refusal)
            self.stop(Cause(cause.reason, "; ".join(causes)))

    def set_funds(self, funds: Funds) -> None:
        if funds != self.funds:
            self.funds = funds
            self._renew_offers()

    def offer(self, pool: Pool) -> Offer:
        seat = self.seats[pool.name]
        if seat.offer is None:
            seat.offer = make_offer(self, seat, self.ledger.shares.get(pool.uid))
        return seat.offer

    def enter(self, pool: Pool) -> None:
        """A share of an earlier pool of this name goes to this one if it has the same backend, and else is dropped."""
        seat = self.seats[pool.name]
        seat.pool, seat.offer, seat.stale = pool, None, False
        for uid, share in list(self.ledger.shares.items()):
            if share.pool not in ("", pool.name):
                continue
            if share.backend not in ("", pool.spec.backend):
                self.leave(pool.name, uid)
            elif (uid, share.backend) != (pool.uid, pool.spec.backend) and not self.finished:
                share.backend, self.ledger.shares[pool.uid] = pool.spec.backend, self.ledger.shares.pop(uid)
                self._touch()

    def leave(self, pool_name: str, pool_uid: str) -> None:
        """The pool has gone, so its tasks go again."""
        self.seats[pool_name].reset()
        if not self.finished and (share := self.ledger.shares.pop(pool_uid, None)):
            self._give_back(share, share.submitted)
            self._touch()

    def grant(self, pool: Pool, claim: Claim) -> None:
        ledger, seat = self.ledger, self.seats[pool.name]
        if claim.job != self.ref or not claim.tasks <= self.ready:
            raise ValueError(f"a claim on job {self.ref.name} asks for tasks that were not offered")
        seat.is_withdrawn = False
        share = ledger.shares.get(pool.uid)
        if share is None:
            share = ledger.shares[pool.uid] = Share(pool.spec.backend, pool=pool.name if self.spec.is_spread else "")
            self._touch()
        if claim.tasks or claim.serials:
            self.ready -= claim.tasks
            share.submitted |= claim.tasks
            ledger.next_serial += claim.serials
            if self.spec.max_cost is not None and claim.tasks:
                self.funds = self.funds.less(len(claim.tasks) * seat.task_cost)
            self._touch()
        if claim.note is not None:
            self._note(share, claim.note)

    def take_in(self, pool: Pool, fact: Fact) -> None:
        share = self.ledger.shares.get(pool.uid)
        match fact:
            case Ended():
                self._record(pool, share, fact)
            case Started() if share and fact.task in share.submitted:
                self._note_start(fact)
            case Interrupted() if share and fact.task in share.submitted:
                self._note_interruption(pool, share, fact)
            case CutShort():
                self._note_cuts(pool, fact)
            case Billed() if pool.spec.prices and self._history().note_bill(pool, fact):
                self._touch()
            case Requeued():
                self._note_stops(fact.tasks)
            case Returned() if share:
                self._give_back(share, fact.tasks)
            case Noted() if share:
                self._note(share, fact.note)
            case Waiting():
                self.seats[pool.name].backend_wait = fact.cause
            case Refused():
                self.refuse(self.seats[pool.name], fact.cause)

    def note_ending(self, pool: Pool, tried: EndedTry, streams: Sequence[bytes] | None) -> None:
        """`streams` is None if the try's output can't be had."""
        self._history().note_ending(pool, self.task, tried, streams)
        self._touch()

    def _note(self, share: Share, note: Note) -> None:
        if note != share.note:
            share.note = dict(note)
            self._touch()

    def _note_start(self, started: Started) -> None:
        self.running[started.task] = started.at
        self._renew_offers()
        self._paused.pop(started.task, None)
        if self.ledger.started_at is None:
            self.ledger.started_at = started.at
            self._touch()

    def _note_stops(self, indexes: AbstractBitMap) -> None:
        for index in indexes:
            if (started := self.running.pop(index, None)) is not None:
                self._paused.setdefault(index, started)
                self._renew_offers()

    def _note_cuts(self, pool: Pool, fact: CutShort) -> None:
        for index in fact.tasks:
            if (since := self.running.get(index)) is not None:
                self._history().note_cut(pool, self.spec, index, fact.at - since, fact.on_spot)
        self._note_stops(fact.tasks)

    def _close_try(self, index: int) -> float | None:
        """Returns when it started, if that is known."""
        paused = self._paused.pop(index, None)
        return self.running.pop(index, paused)

    def _give_back(self, share: Share, indexes: AbstractBitMap) -> None:
        if returned := share.submitted & indexes:
            share.submitted -= returned
            self.ready |= returned
            for index in returned if self.running or self._paused else ():
                if (started := self._close_try(index)) is not None:
                    pool_name = share.pool or self.spec.pool_names[0]
                    self._history().note_stop(index, self._unlisted_item(index), started, pool_name)
            self._touch()

    def _note_interruption(self, pool: Pool, share: Share, fact: Interrupted) -> None:
        ledger, limit = self.ledger, pool.traits.max_interruptions
        ledger.preemptions += fact.times
        if not fact.is_late:
            self._history().note_cut(pool, self.spec, fact.task, fact.ran_for, is_on_spot(pool, fact.place))
        suffered = ledger.interruptions.add(fact.task, fact.times)
        is_the_last = fact.handed_back and suffered > limit
        self._history().note_interruption(
            pool, self.task, fact, self._unlisted_item(fact.task), fact.times - is_the_last
        )
        self._touch()
        if is_the_last:
            message = f"preemptions or VM faults ended {suffered} tries, more than the limit of {limit}"
            attempt, last = ledger.failures.get(fact.task) + 1, f"; the last: {fact.cause}" if fact.cause else ""
            ended = Ended(fact.task, attempt, Outcome.TOO_MANY_INTERRUPTIONS, message=message + last, place=fact.place)
            self._record(pool, share, ended)
        elif fact.handed_back:
            self._close_try(fact.task)
            self._give_back(share, BitMap([fact.task]))
        else:
            self._paused[fact.task] = None

    def _record(self, pool: Pool, share: Share | None, ended: Ended) -> None:
        """A task that no pool holds can have a result too: a backend's journal may be ahead of the ledger."""
        ledger, index = self.ledger, ended.task
        if ended.attempt != ledger.failures.get(index) + 1:
            return
        if share and index in share.submitted:
            share.submitted.remove(index)
        elif index in self.ready:
            self.ready -= BitMap([index])
        elif index in self.waiting:
            self.waiting = self.waiting - BitMap([index])
        else:
            return
        self._history().note_end(pool, self.task, ended, self._unlisted_item(index), self._close_try(index))
        was_interrupted = ledger.interruptions.pop(index) > 0
        self._touch()
        if ended.outcome is Outcome.SUCCEEDED:
            ledger.succeeded.add(index)
            ledger.failures.pop(index)
            self._history().note_success(pool, self.spec, ended, was_interrupted)
        else:
            self._record_failure(pool, ended)

    def _record_failure(self, pool: Pool, ended: Ended) -> None:
        ledger, spec, index = self.ledger, self.spec, ended.task
        hopeless = ended.exit_code in spec.no_retry_exit_codes or ended.outcome is Outcome.TOO_MANY_INTERRUPTIONS
        if ended.attempt <= spec.retries and not hopeless:
            ledger.failures.add(index)
            self.ready |= BitMap([index])
            return
        ledger.failures.pop(index)
        ledger.failed.add(index)
        self._history().note_lost_task(pool, index)
        if (most := spec.max_failed_tasks) is not None and self.failed_in_this_run > most:
            self.stop(Cause(Reason.MAX_FAILED_TASKS_EXCEEDED, f"more than {most} tasks failed for good"))

    def stop(self, cause: Cause) -> None:
        if self.ledger.verdict is None:
            self.ledger.verdict = Verdict(str(cause.reason), cause.message)
            self._touch()

    def finish(self, now: float) -> None:
        """Once nothing of it runs. The shares stay, since pools keep a job's output until it is deleted."""
        ledger = self.ledger
        if ledger.failed or ledger.left_out or self.skipped:
            self.stop(self._why_incomplete())
        for share in ledger.shares.values():
            self._give_back(share, share.submitted)
            share.note = {}
        ledger.finished_at, self.funds = now, NO_FUNDS
        for seat in self.seats.values():
            seat.reset()
        if self._tries:
            self._tries.close()
        self.provide(None)
        self._touch()

    def _why_incomplete(self) -> Cause:
        ledger, never_run = self.ledger, len(self.left_out - self.ledger.failed)
        parts = [f"{len(ledger.failed)} of {ledger.total} tasks failed"] if ledger.failed or never_run else []
        parts += [f"{never_run} were left out of this rerun"] if never_run else []
        parts += [gates.why_skipped(self.gates, self.spec.after, self.skipped)] if self.skipped else []
        return Cause(
            Reason.TASKS_FAILED if ledger.failed or never_run else Reason.UPSTREAM_FAILED, ", and ".join(parts)
        )

    @property
    def wants_rerun(self) -> bool:
        ledger = self.ledger
        answered = max(ledger.rerun, ledger.refused_rerun.rerun if ledger.refused_rerun else 0)
        return self.spec.rerun > answered and self.finished

    def refuse_rerun(self, cause: Cause) -> None:
        self.ledger.refused_rerun = RefusedRerun(self.spec.rerun, Verdict(str(cause.reason), cause.message))
        self._touch()

    def rerun(self, plan: RerunPlan, now: float) -> None:
        ledger = self.ledger
        if plan.sheet:
            self.pin_sheet(plan.sheet)
        reopen(ledger, self.spec.rerun, plan, now)
        self.provide(None)
        self.ref = self.ref._replace(rerun=ledger.run, began=ledger.run_began)
        self._sort_unclaimed()
        self._touch()

    def note_lost_runs(self, highest_run: int, tasks: AbstractBitMap) -> None:
        """A pool holds runs of the job that this ledger, restored from an older backup, never saw. They ran `tasks`."""
        ledger = self.ledger
        overwritten = (ledger.succeeded & tasks) | (ledger.overwritten or NO_INDEXES)
        if highest_run > ledger.highest_run or overwritten != (ledger.overwritten or NO_INDEXES):
            ledger.highest_run = max(ledger.highest_run, highest_run)
            ledger.overwritten = overwritten or None
            self._touch()

    def branch_off(self, uid: str) -> None:
        """For a copy of a job that still exists. It keeps the results, and leaves the original its cloud objects."""
        self.ledger.uid, self.ledger.shares = uid, {}
        if self.records:
            self.records.archives = []
        self.ref = self.ref._replace(uid=uid)
        self._screen_again()
        self._sort_unclaimed()
        self._touch()
