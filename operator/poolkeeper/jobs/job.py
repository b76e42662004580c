"""A job's progress: what it offers, and what a fact means. Every change to a ledger goes through here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.job import JobSpec
from poolkeeper.jobs import abandoned, gates, memory_retries, redos, reruns, staleness, verdicts
from poolkeeper.jobs.cost import Charges
from poolkeeper.jobs.exit_codes import read_exit_code
from poolkeeper.jobs.facts import (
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
from poolkeeper.jobs.funds import NO_FUNDS, Funds
from poolkeeper.jobs.gates import Downstream, Upstream
from poolkeeper.jobs.indexes import NO_INDEXES, frozen, including, united
from poolkeeper.jobs.items import Items
from poolkeeper.jobs.ledger import Gate, Ledger, Note, Pairing, PinnedFiles, RefusedRerun, Share, Verdict
from poolkeeper.jobs.offer import Age, Claim, JobRef, Offer, Rank, Urgency
from poolkeeper.jobs.offering import offer_in, whole_offer
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.records import Records
from poolkeeper.jobs.reruns import RerunPlan
from poolkeeper.jobs.seat import Seat
from poolkeeper.jobs.sheet_changes import PinnedSheet
from poolkeeper.jobs.task import NO_RUN_TERMS, Inputs, TaskSpec
from poolkeeper.jobs.tries import Tries, is_on_spot

_NEVER_RETRIED = (Outcome.TOO_MANY_INTERRUPTIONS, Outcome.OUTPUT_CONFLICT)
_MOST_STORAGE_FAULTS = 5


def _stored(causes: Sequence[Cause]) -> tuple[Verdict, ...]:
    return tuple(Verdict(str(cause.reason), cause.message) for cause in causes)


class Job:
    # There may be many thousands, most of them waiting or finished.
    __slots__ = (
        "_paused",
        "_tries",
        "_whole_offer",
        "dismissed",
        "funds",
        "ledger",
        "ready",
        "ref",
        "running",
        "sample_slots",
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
        # While the planner lets it go ahead to learn how long its tasks take: how many may run at once.
        self.sample_slots = 0
        self.task = TaskSpec.of(spec, ledger.total, None)
        # Start times of the tasks that are reported running.
        self.running: dict[int, float] = {}
        # The same of tries that have stopped running, but have no result. None for one that has its record.
        self._paused: dict[int, float | None] = {}
        # By the pool's name, in the order of the spec.
        self.seats = {name: Seat(name, self.rank(False)) for name in spec.pool_names}
        self.funds, self.dismissed = NO_FUNDS, False
        # Kept until something in it changes.
        self._whole_offer: Offer | None = None
        # None until a try has ended, since most jobs of a long queue have had none.
        self._tries = Tries(ledger, records or Records()) if records or ledger.usage else None
        # The tasks that no pool holds: those that may go, those that wait for another job, and those that it failed.
        self.ready = NO_INDEXES
        self.waiting: AbstractBitMap = NO_INDEXES
        self.skipped: AbstractBitMap = NO_INDEXES
        if ledger.recipe is None and self.finished and not self.wants_rerun:
            # An earlier release noted none.
            ledger.recipe = reruns.recipe_of(spec)
        self._sort_unclaimed()

    def rank(self, deadlines_first: bool) -> Rank:
        ledger, due = self.ledger, (deadlines_first and self.deadline) or math.inf
        if self.sample_slots and deadlines_first:
            due = -math.inf
        return Rank(Urgency(-self.spec.priority, due), Age(ledger.created, ledger.arrival, ledger.uid))

    def _sort_unclaimed(self) -> None:
        ledger = self.ledger
        claimed = (share.submitted for share in ledger.shares.values())
        ready = BitMap(range(ledger.total)).difference(ledger.succeeded, ledger.failed, self.left_out, *claimed)
        if ledger.outdated:
            ready -= ledger.outdated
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

    @property
    def rows_version(self) -> str:
        """Changes when its items do. Empty if it has none, or none yet."""
        return "listed" if self.spec.items or self.spec.matrix else self.ledger.sheet_digest

    def as_upstream(self) -> Upstream:
        ledger = self.ledger
        return Upstream(
            total=ledger.total,
            succeeded=redos.ready_for_downstream(ledger),
            lost=ledger.failed | self.skipped,
            has_ended=self.finished,
            has_succeeded=self.finished and ledger.verdict is None,
            # Unlike its uid, these stay the same in a restored copy.
            identity=f"{ledger.created:.0f}-{ledger.arrival}",
            created=ledger.created,
            redos=ledger.redos,
            rows=self.rows_version,
            is_stale=staleness.of_inputs(self.ref.name, self.spec, ledger) is not None,
            keeps_old_results=redos.keeps_old_results(ledger, self.spec),
            storage=ledger.storage if self.spec.outputs else None,
        )

    def follow(self, upstreams: Sequence[Upstream | None], may_have_run: bool, now: float) -> bool:
        """One for each entry of `after`, or None where it isn't known. True if that changes anything.

        `may_have_run` is given, since a local pool's journal can be ahead of the ledger.
        """
        ledger = self.ledger
        own = Downstream(ledger.total, self.rows_version, ledger.started_at)
        known = zip(self.gates, self.spec.after, upstreams, strict=True)
        steps = [gates.advance(gate, dependency, upstream, own) for gate, dependency, upstream in known]
        if all(step.gate == gate for step, gate in zip(steps, self.gates, strict=True)):
            return self._refuse_disorder()
        if [step.gate.storage for step in steps] != [gate.storage for gate in self.gates]:
            self._screen_again()
        ledger.gates = tuple(step.gate for step in steps)
        for position, step in enumerate(steps if may_have_run else ()):
            redos.leave_stale(ledger, position, step.to_leave, now)
            redos.outdate(ledger, step.to_redo, now)
        self._go_on(now)
        return True

    def _go_on(self, now: float) -> None:
        """After a change to what its tasks wait for. A job that has ended takes up whatever that leaves to do."""
        self._sort_unclaimed()
        self._touch()
        if self.finished and not self._resume(now) and verdicts.is_by_its_tasks(self.ledger.verdict):
            self.ledger.verdict = self._judge()
        self._refuse_disorder()

    def _resume(self, now: float) -> bool:
        """Begins a new run, unless nothing is left to run or the job was stopped."""
        ledger = self.ledger
        may_go_on = verdicts.lets_it_go_on(ledger.verdict, self.spec, self.failed_in_this_run, self.gates)
        if not (may_go_on and (self.ready or self.waiting)):
            return False
        if reruns.has_no_results(ledger, self.spec):
            redos.outdate(ledger, ledger.succeeded, now)
        if self.finished:
            redos.note_redo(ledger, NO_INDEXES, now)
        if ledger.shares or ledger.usage or not self.finished:
            self._begin_run(ledger.run + 1, now)
        else:
            ledger.verdict = ledger.finished_at = None
        return True

    def _refuse_disorder(self) -> bool:
        """True if that stops the job. One that has started waits instead, so that its running tasks can finish."""
        if self.ledger.verdict or self.finished or self.ledger.started_at is not None or self.submitted:
            return False
        if message := next(filter(None, map(gates.disorder, self.gates)), ""):
            self.stop(Cause(Reason.ITEMS_OUT_OF_ORDER, message))
        return bool(message)

    def note_pairing(self, position: int, pairing: Pairing, now: float) -> None:
        self.ledger.set_gate(position, replace(self.gates[position], rows=pairing.of, pairing=pairing))
        self._go_on(now)

    def take_upstream_sheet(self, sheet: PinnedSheet, items: Items, now: float) -> bool:
        """Also in mid-run. False while a pool still holds a task whose row would go."""
        ledger = self.ledger
        held = ledger.held
        if to_end := held - BitMap(range(sheet.total)):
            redos.outdate(ledger, to_end - (ledger.outdated or NO_INDEXES), now)
            self._touch()
            return False
        added = BitMap(range(ledger.total, sheet.total))
        redos.leave_old_rows(ledger, self.spec, sheet, now)
        self.pin_sheet(sheet)
        ledger.sheet_is_upstreams = ledger.sheet_goes_downstream = True
        redos.outdate(ledger, sheet.changed & ledger.succeeded.union(ledger.failed, held), now)
        if ledger.shares or ledger.last_removed:
            # Within one run, an index stands for one row or for none. Task 0 clears up after removed rows.
            redos.outdate(ledger, added | BitMap([0] if ledger.last_removed else []), now)
        own = self.rows_version
        ledger.gates = tuple(replace(gate, rows=gate.rows and gate.rows._replace(own=own)) for gate in self.gates)
        self.provide(self.task.inputs and replace(self.task.inputs, items=items))
        self._go_on(now)
        return True

    def _touch(self) -> None:
        self.ledger.revision += 1
        self._renew_offers()

    def _renew_offers(self) -> None:
        self._whole_offer = None
        for seat in self.seats.values():
            seat.offer = None

    def _screen_again(self) -> None:
        self._whole_offer = None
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
        if ledger.outdated and all(share.submitted <= ledger.outdated for share in ledger.shares.values()):
            # Nothing is lost by beginning the next run now.
            return True
        settled = len(ledger.succeeded) + self.failed_in_this_run + len(self.left_out) + len(self.skipped)
        return ledger.verdict is not None or 0 < ledger.total <= settled

    @property
    def finished(self) -> bool:
        return self.ledger.finished_at is not None

    @property
    def deadline(self) -> float | None:
        return None if self.spec.finish_within is None else self.submitted_at + self.spec.finish_within

    @property
    def submitted_at(self) -> float:
        """When it was created, or last went on after it had ended."""
        return self.ledger.reopened_at or self.ledger.created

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

    def set_sample_slots(self, slots: int) -> None:
        self.sample_slots = slots
        for seat in self.seats.values():
            seat.rank = self.rank(seat.deadlines_first)
        self._renew_offers()

    def provide(self, inputs: Inputs | None) -> None:
        uses_storage = inputs and (self.spec.outputs or self.spec.checkpoint_every)
        run = reruns.run_terms(self.ledger, self.ref.namespace, self.ref.name) if uses_storage else NO_RUN_TERMS
        self.task = TaskSpec.of(self.spec, self.ledger.total, inputs, run)
        self._screen_again()

    def pin_sheet(self, sheet: PinnedSheet) -> None:
        ledger = self.ledger
        assert self.spec.items_from
        options = reruns.sheet_options(ledger, self.spec.items_from)
        ledger.sheet_skips_rows = not options.keep_all_rows
        ledger.sheet_rules = 1 if options.is_of_earlier_release else 2
        ledger.total, ledger.sheet_digest, ledger.sheet_notices = sheet.total, sheet.digest, _stored(sheet.notices)
        self._sort_unclaimed()
        self._touch()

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

    def note_variables(self, from_config_maps: Mapping[str, str]) -> None:
        if reruns.note_variables(self.ledger, from_config_maps):
            self._touch()

    def pin_files(self, files: PinnedFiles) -> None:
        reruns.pin_files(self.ledger, files)
        self._touch()

    def note_storage(self, pool: Pool) -> None:
        """The job keeps to the storage that the pool had when it first gave it tasks."""
        known = self.ledger.storage or {}
        if pool.name not in known and (names := pool.storage_names):
            self.ledger.storage = known | {pool.name: names}

    def forget_storage(self) -> None:
        self.ledger.storage = None
        self._screen_again()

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

    def set_funds(self, funds: Funds, task_costs: Mapping[str, float]) -> None:
        """`task_costs` are by the pool's name."""
        for name, seat in self.seats.items():
            cost = task_costs.get(name, math.inf)
            if funds.in_tasks(cost) != self.funds.in_tasks(seat.task_cost):
                seat.offer = None
            seat.task_cost = cost
        self.funds = funds

    def whole_offer(self) -> Offer:
        if self._whole_offer is None:
            self._whole_offer = whole_offer(self)
        return self._whole_offer

    def offer(self, pool: Pool) -> Offer:
        seat = self.seats[pool.name]
        if seat.offer is None:
            seat.offer = offer_in(self, self.whole_offer(), seat, self.ledger.shares.get(pool.uid))
        return seat.offer

    def enter(self, pool: Pool) -> None:
        """A share of an earlier pool of this name goes to this one if it has the same backend, and else is dropped."""
        seat = self.seats[pool.name]
        seat.pool, seat.offer, seat.stale = pool, None, False
        for uid, share in list(self.ledger.shares.items()):
            if share.pool not in ("", pool.name):
                continue
            self.note_storage(pool)
            if share.backend not in ("", pool.spec.backend):
                self.leave(pool.name, uid)
            elif (uid, share.backend) != (pool.uid, pool.spec.backend) and not self.finished:
                if uid != pool.uid:
                    self._leave_tries_behind(pool.name, uid)
                share.backend, self.ledger.shares[pool.uid] = pool.spec.backend, self.ledger.shares.pop(uid)
                self._touch()

    def leave(self, pool_name: str, pool_uid: str) -> None:
        """The pool has gone, so its tasks go again."""
        self.seats[pool_name].reset()
        if not self.finished and (share := self.ledger.shares.pop(pool_uid, None)):
            self._give_back(share, share.submitted)
            self._touch()

    def abandon_work(self, pool: Pool) -> None:
        """The pool has gone, and has not ended what it may still hold of the job."""
        if pool.uid in self.ledger.shares and pool.traits.polled and not self.finished:
            self._leave_tries_behind(pool.name, pool.uid)
        self.leave(pool.name, pool.uid)

    def _leave_tries_behind(self, pool_name: str, pool_uid: str) -> None:
        """They may still run or start, so the launcher must take every try from now on for a later one."""
        abandoned.note_pool_went(self.ledger, pool_name, pool_uid)
        if inputs := self.task.inputs:
            self.provide(replace(inputs, read_at=inputs.read_at + 1))

    def note_abandoned_work_ended(self, pool_uid: str) -> None:
        abandoned.note_work_ended(self.ledger, pool_uid)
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
            self.note_storage(pool)
            self.ready -= claim.tasks
            share.submitted |= claim.tasks
            ledger.next_serial += claim.serials
            if self.spec.max_cost is not None and claim.tasks:
                self.funds = self.funds.less(len(claim.tasks) * seat.task_cost)
            self._touch()
        if claim.note is not None:
            self._note(share, claim.note)

    def take_in(self, pool: Pool, fact: Fact, now: float) -> None:
        """`now` times a try that was stopped, since no backend does."""
        share = self.ledger.shares.get(pool.uid)
        match fact:
            case Ended():
                self._record(pool, share, fact)
            case Started() if share and fact.task in share.submitted:
                self._note_start(pool, fact)
            case Interrupted() if share and fact.task in share.submitted:
                self._note_interruption(pool, share, fact)
            case CutShort():
                self._note_cuts(pool, fact)
            case Billed():
                self._history().account.charge_own_nodes(pool, fact, now)
            case Requeued():
                self._note_stops(fact.tasks)
            case Returned() if share:
                self._give_back(share, fact.tasks, now)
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

    def cost_in(self, pool_name: str) -> float:
        return self.ledger.usage.spend.get(pool_name, 0.0) if self.ledger.usage else 0.0

    def collect_charges(self, pool: Pool, now: float) -> Charges:
        """Those in that pool since it last asked, with the time of the tries that still run there."""
        if self._tries is None:
            return Charges()
        if not self.seats[pool.name].stale:
            self._tries.account.charge_running_tries(pool, self.running_in(pool.name), now)
        return self._tries.account.collect(pool.name)

    def charge_overhead(self, pool: Pool, amount: float) -> None:
        self._history().account.charge_overhead(pool, amount)

    def mark_cost_changed(self) -> None:
        """Has the ledger saved. No offer depends on that."""
        self.ledger.revision += 1

    def _note_start(self, pool: Pool, started: Started) -> None:
        request = started.place.request or self.task.request(
            memory_retries.memory_failures_of(self.ledger, started.task), pool.node
        )
        self._history().account.start_try(pool, started.task, request, started.place, started.at)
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

    def _give_back(self, share: Share, indexes: AbstractBitMap, now: float | None = None) -> None:
        if returned := share.submitted & indexes:
            share.submitted -= returned
            self.ready |= returned - self.ledger.outdated if self.ledger.outdated else returned
            if self.ledger.verdict or self.ledger.outdated:
                # A try that we end may have just published.
                self.ledger.may_have_results = united(self.ledger.may_have_results, returned)
            for index in returned if self.running or self._paused else ():
                if (started := self._close_try(index)) is not None:
                    seat = self.seats[share.pool or self.spec.pool_names[0]]
                    self._history().note_stop(seat, self.task, index, self._unlisted_item(index), started, now)
            self._touch()

    def _note_interruption(self, pool: Pool, share: Share, fact: Interrupted) -> None:
        ledger, limit = self.ledger, pool.traits.max_interruptions
        ledger.preemptions += fact.times
        if not fact.is_late:
            is_spot_loss = is_on_spot(pool, fact.place) and not fact.made_room
            self._history().note_cut(pool, self.spec, fact.task, fact.ran_for, is_spot_loss)
        suffered = 0 if fact.made_room else ledger.interruptions.add(fact.task, fact.times)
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
        ended, published_nothing = read_exit_code(ended, self.task, pool.spec.storage is not None)
        self._history().note_end(pool, self.task, ended, self._unlisted_item(index), self._close_try(index))
        was_interrupted = ledger.interruptions.pop(index) > 0
        self._touch()
        if ledger.outdated and index in ledger.outdated:
            ledger.may_have_results = including(ledger.may_have_results, index)
        elif ended.outcome is Outcome.SUCCEEDED:
            redos.note_success(ledger, index, published_nothing)
            self._history().note_success(pool, self.spec, ended, was_interrupted)
        else:
            self._record_failure(pool, ended)

    def _record_failure(self, pool: Pool, ended: Ended) -> None:
        ledger, spec, index = self.ledger, self.spec, ended.task
        hopeless = ended.exit_code in spec.no_retry_exit_codes or ended.outcome in _NEVER_RETRIED
        if ended.outcome is Outcome.STORAGE_MISSING and ledger.storage_faults.add(index) >= _MOST_STORAGE_FAULTS:
            message = f"task {index} found the pool's storage not mounted in {_MOST_STORAGE_FAULTS} tries"
            self.stop(Cause(Reason.STORAGE_MISSING, f"{message}; mend the mount, and rerun the job"))
        if ended.attempt - ledger.storage_faults.get(index) <= spec.retries and not hopeless:
            if spec.retry_memory_factor > 1 and not self._memory_could_explain(pool, ended):
                ledger.other_failures.add(index)
            ledger.failures.add(index)
            self.ready |= BitMap([index])
            return
        ledger.forget_failures(BitMap([index]))
        ledger.failed.add(index)
        if ended.outcome is Outcome.OUTPUT_CONFLICT:
            ledger.conflicts = including(ledger.conflicts, index)
        self._history().note_lost_task(pool, index)
        if (most := spec.max_failed_tasks) is not None and self.failed_in_this_run > most:
            self.stop(Cause(Reason.MAX_FAILED_TASKS_EXCEEDED, f"more than {most} tasks failed for good"))

    def _memory_could_explain(self, pool: Pool, ended: Ended) -> bool:
        return memory_retries.memory_could_explain(ended, self._history().booked(pool, self.task, ended).memory)

    def stop(self, cause: Cause) -> None:
        if self.ledger.verdict is None:
            self.ledger.verdict = Verdict(str(cause.reason), cause.message)
            self._touch()

    def finish(self, now: float) -> None:
        """Once nothing of this run runs. If tasks are outdated, the next run begins, and the job has not ended.

        The shares stay, since pools keep a job's output until it is deleted.
        """
        ledger = self.ledger
        for share in ledger.shares.values():
            self._give_back(share, share.submitted, now)
            share.note = {}
        self.funds = NO_FUNDS
        self.sample_slots = 0
        for seat in self.seats.values():
            seat.reset()
        if self._tries:
            self._tries.close()
        ledger.recipe = ledger.recipe or reruns.recipe_of(self.spec)
        if ledger.outdated:
            redos.forget_results(ledger, ledger.outdated)
            ledger.outdated = None
            self._sort_unclaimed()
        if not self._resume(now):
            ledger.verdict = ledger.verdict or self._judge()
            ledger.finished_at = now
        self.provide(None)
        self._touch()

    def _judge(self) -> Verdict | None:
        is_unfinished = bool(self.ready or self.waiting)
        cause = verdicts.why_failed(self.ref, self.spec, self.ledger, self.skipped, is_unfinished)
        return cause and Verdict(str(cause.reason), cause.message)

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
        least_number = max(self.spec.rerun, ledger.run + 1)
        added = BitMap(range(ledger.total, plan.sheet.total) if plan.sheet and ledger.total else ())
        if plan.sheet:
            redos.leave_old_rows(ledger, self.spec, plan.sheet, now)
            self.pin_sheet(plan.sheet)
            ledger.sheet_rerun, ledger.sheet_is_upstreams = self.spec.rerun, False
            ledger.sheet_goes_downstream = plan.redoes_downstream
        reruns.reopen(ledger, self.spec, plan, added, now)
        self._begin_run(least_number, now)

    def _begin_run(self, least_number: int, now: float) -> None:
        ledger = self.ledger
        if self.finished:
            ledger.reopened_at = now
        reruns.begin_run(ledger, self.spec, least_number, now)
        self.provide(None)
        self.ref = self.ref._replace(rerun=ledger.run, began=ledger.run_began)
        self._sort_unclaimed()
        self._touch()

    def note_restore(self) -> None:
        """Any task may have published since the backup was made."""
        everything = BitMap(range(self.ledger.total))
        if self.spec.outputs is not None and self.spec.items_from and self.ledger.may_have_results != everything:
            self.ledger.may_have_results = everything
            self._touch()

    def note_lost_runs(self, highest_run: int, tasks: AbstractBitMap) -> None:
        """A pool holds runs of the job that this ledger, restored from an older backup, never saw. They ran `tasks`."""
        ledger = self.ledger
        before = (ledger.highest_run, ledger.overwritten)
        if highest_run > ledger.highest_run:
            self.note_restore()
            redos.note_lost_results(ledger, self.spec, tasks)
        ledger.highest_run = max(ledger.highest_run, highest_run)
        ledger.overwritten = united(ledger.overwritten, ledger.succeeded & tasks)
        if (ledger.highest_run, ledger.overwritten) != before:
            self._touch()

    def branch_off(self, uid: str) -> None:
        """For a copy of a job that still exists. It keeps the results, and leaves the original its cloud objects."""
        self.ledger.uid, self.ledger.shares = uid, {}
        self.ledger.abandoned = None
        if self.records:
            self.records.archives = []
        self.ref = self.ref._replace(uid=uid)
        self._screen_again()
        self._sort_unclaimed()
        self._touch()
