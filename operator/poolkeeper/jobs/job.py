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
from poolkeeper.jobs.funds import NO_FUNDS, Funds
from poolkeeper.jobs.gates import Downstream, Upstream
from poolkeeper.jobs.indexes import NO_INDEXES, frozen, including, united
from poolkeeper.jobs.items import Items
from poolkeeper.jobs.ledger import (
    Gate,
    Ledger,
    Pairing,
    PinnedFiles,
    PoolShare,
    ProviderState,
    RefusedRerun,
    StoredCause,
)
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.pool_state import JobPoolState
from poolkeeper.jobs.records import Records
from poolkeeper.jobs.reruns import RerunPlan
from poolkeeper.jobs.sheet_changes import PinnedSheet
from poolkeeper.jobs.snapshot import Age, Assignment, JobRef, JobSnapshot, Rank, Urgency
from poolkeeper.jobs.snapshot_builder import snapshot_in, whole_snapshot
from poolkeeper.jobs.task import NO_RUN_TERMS, Inputs, TaskSpec
from poolkeeper.jobs.task_events import (
    Billed,
    CutShort,
    Ended,
    EndedTry,
    Interrupted,
    Outcome,
    ProviderStateChanged,
    Refused,
    Requeued,
    Returned,
    Started,
    TaskEvent,
    Waiting,
)
from poolkeeper.jobs.tries import Tries, is_on_spot

_NEVER_RETRIED = (Outcome.TOO_MANY_INTERRUPTIONS, Outcome.OUTPUT_CONFLICT)
_MOST_STORAGE_FAULTS = 5


def _stored(causes: Sequence[Cause]) -> tuple[StoredCause, ...]:
    return tuple(StoredCause(str(cause.reason), cause.message) for cause in causes)


class Job:
    # There may be many thousands, most of them waiting or finished.
    __slots__ = (
        "_paused",
        "_tries",
        "_whole_snapshot",
        "dismissed",
        "funds",
        "ledger",
        "pool_states",
        "ready",
        "ref",
        "running",
        "sample_slots",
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
        self.pool_states = {name: JobPoolState(name, self.rank(False)) for name in spec.pool_names}
        self.funds, self.dismissed = NO_FUNDS, False
        # Kept until something in it changes.
        self._whole_snapshot: JobSnapshot | None = None
        # None until a try has ended, since most jobs of a long queue have had none.
        self._tries = Tries(ledger, records or Records()) if records or ledger.usage else None
        # The tasks that no pool holds: those that may go, those that wait for another job, and those that it failed.
        self.ready = NO_INDEXES
        self.waiting: AbstractBitMap = NO_INDEXES
        self.skipped: AbstractBitMap = NO_INDEXES
        if ledger.recipe is None and self.finished and not self.wants_rerun:
            # An earlier release noted none.
            ledger.recipe = reruns.recipe_of(spec)
        self._sort_unassigned()

    def rank(self, deadlines_first: bool) -> Rank:
        ledger, due = self.ledger, (deadlines_first and self.deadline) or math.inf
        if self.sample_slots and deadlines_first:
            due = -math.inf
        return Rank(Urgency(-self.spec.priority, due), Age(ledger.created, ledger.arrival, ledger.uid))

    def _sort_unassigned(self) -> None:
        ledger = self.ledger
        assigned = (share.submitted for share in ledger.shares.values())
        ready = BitMap(range(ledger.total)).difference(ledger.succeeded, ledger.failed, self.left_out, *assigned)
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
        self._sort_unassigned()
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
            redos.record_redo(ledger, NO_INDEXES, now)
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

    def record_pairing(self, position: int, pairing: Pairing, now: float) -> None:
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
        self._renew_snapshots()

    def _renew_snapshots(self) -> None:
        self._whole_snapshot = None
        for pool_state in self.pool_states.values():
            pool_state.snapshot = None

    def _screen_again(self) -> None:
        self._whole_snapshot = None
        for pool_state in self.pool_states.values():
            pool_state.snapshot = pool_state.screened_for = pool_state.refusal = None
            pool_state.rank = self.rank(pool_state.deadlines_first)

    def share_in(self, pool_name: str) -> PoolShare | None:
        return next((share for share in self.ledger.shares.values() if share.pool in ("", pool_name)), None)

    def held_in(self, pool_name: str) -> AbstractBitMap:
        return share.submitted if (share := self.share_in(pool_name)) else NO_INDEXES

    def running_in(self, pool_name: str) -> Mapping[int, float]:
        if not self.running or len(self.pool_states) == 1:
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

    def rank_by_deadline(self, pool_state: JobPoolState, deadlines_first: bool) -> bool:
        """True if that changes its rank there."""
        before = pool_state.rank
        if deadlines_first != pool_state.deadlines_first:
            pool_state.deadlines_first, pool_state.rank = deadlines_first, self.rank(deadlines_first)
            self._renew_snapshots()
        return pool_state.rank != before

    def set_sample_slots(self, slots: int) -> None:
        self.sample_slots = slots
        for pool_state in self.pool_states.values():
            pool_state.rank = self.rank(pool_state.deadlines_first)
        self._renew_snapshots()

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
        self._sort_unassigned()
        self._touch()

    def record_pool_notices(self, pool_name: str, notices: Sequence[Cause]) -> None:
        stored = _stored(notices)
        if self.spec.is_spread:
            start = f"pool {pool_name}: "
            others = (each for each in self.ledger.pool_notices if not each.message.startswith(start))
            own = (StoredCause(each.reason, start + each.message) for each in stored)
            stored = tuple(sorted((*others, *own), key=lambda each: each.message))
        if stored != self.ledger.pool_notices:
            self.ledger.pool_notices = stored
            self._touch()

    def record_variables(self, from_config_maps: Mapping[str, str]) -> None:
        if reruns.record_variables(self.ledger, from_config_maps):
            self._touch()

    def pin_files(self, files: PinnedFiles) -> None:
        reruns.pin_files(self.ledger, files)
        self._touch()

    def record_storage(self, pool: Pool) -> None:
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
        self._renew_snapshots()

    def refuse(self, pool_state: JobPoolState, cause: Cause) -> None:
        """It can never run in that pool, and fails if the same goes for all."""
        pool_state.refusal, pool_state.snapshot = cause, None
        if all(each.refusal for each in self.pool_states.values()):
            causes = dict.fromkeys(each.refusal.message for each in self.pool_states.values() if each.refusal)
            self.stop(Cause(cause.reason, "; ".join(causes)))

    def set_funds(self, funds: Funds, task_costs: Mapping[str, float]) -> None:
        """`task_costs` are by the pool's name."""
        for name, pool_state in self.pool_states.items():
            cost = task_costs.get(name, math.inf)
            if funds.in_tasks(cost) != self.funds.in_tasks(pool_state.task_cost):
                pool_state.snapshot = None
            pool_state.task_cost = cost
        self.funds = funds

    def whole_snapshot(self) -> JobSnapshot:
        if self._whole_snapshot is None:
            self._whole_snapshot = whole_snapshot(self)
        return self._whole_snapshot

    def snapshot(self, pool: Pool) -> JobSnapshot:
        pool_state = self.pool_states[pool.name]
        if pool_state.snapshot is None:
            pool_state.snapshot = snapshot_in(self, self.whole_snapshot(), pool_state, self.ledger.shares.get(pool.uid))
        return pool_state.snapshot

    def enter(self, pool: Pool) -> None:
        """A share of an earlier pool of this name goes to this one if it has the same backend, and else is dropped."""
        pool_state = self.pool_states[pool.name]
        pool_state.pool, pool_state.snapshot, pool_state.stale = pool, None, False
        for uid, share in list(self.ledger.shares.items()):
            if share.pool not in ("", pool.name):
                continue
            self.record_storage(pool)
            if share.backend not in ("", pool.spec.backend):
                self.leave(pool.name, uid)
            elif (uid, share.backend) != (pool.uid, pool.spec.backend) and not self.finished:
                if uid != pool.uid:
                    self._leave_tries_behind(pool.name, uid)
                share.backend, self.ledger.shares[pool.uid] = pool.spec.backend, self.ledger.shares.pop(uid)
                self._touch()

    def leave(self, pool_name: str, pool_uid: str) -> None:
        """The pool has gone, so its tasks go again."""
        self.pool_states[pool_name].reset()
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
        abandoned.record_pool_went(self.ledger, pool_name, pool_uid)
        if inputs := self.task.inputs:
            self.provide(replace(inputs, read_at=inputs.read_at + 1))

    def record_abandoned_work_ended(self, pool_uid: str) -> None:
        abandoned.record_work_ended(self.ledger, pool_uid)
        self._touch()

    def assign(self, pool: Pool, assignment: Assignment) -> None:
        ledger, pool_state = self.ledger, self.pool_states[pool.name]
        if assignment.job != self.ref or not assignment.tasks <= self.ready:
            raise ValueError(f"a claim on job {self.ref.name} asks for tasks that were not offered")
        pool_state.is_withdrawn = False
        share = ledger.shares.get(pool.uid)
        if share is None:
            share = ledger.shares[pool.uid] = PoolShare(
                pool.spec.backend, pool=pool.name if self.spec.is_spread else ""
            )
            self._touch()
        if assignment.tasks or assignment.serials:
            self.record_storage(pool)
            self.ready -= assignment.tasks
            share.submitted |= assignment.tasks
            ledger.next_serial += assignment.serials
            if self.spec.max_cost is not None and assignment.tasks:
                self.funds = self.funds.less(len(assignment.tasks) * pool_state.task_cost)
            self._touch()
        if assignment.provider_state is not None:
            self._set_provider_state(share, assignment.provider_state)

    def take_in(self, pool: Pool, task_event: TaskEvent, now: float) -> None:
        """`now` times a try that was stopped, since no backend does."""
        share = self.ledger.shares.get(pool.uid)
        match task_event:
            case Ended():
                self._record(pool, share, task_event)
            case Started() if share and task_event.task in share.submitted:
                self._record_start(pool, task_event)
            case Interrupted() if share and task_event.task in share.submitted:
                self._record_interruption(pool, share, task_event)
            case CutShort():
                self._record_cuts(pool, task_event)
            case Billed():
                self._history().account.charge_own_nodes(pool, task_event, now)
            case Requeued():
                self._record_stops(task_event.tasks)
            case Returned() if share:
                self._give_back(share, task_event.tasks, now)
            case ProviderStateChanged() if share:
                self._set_provider_state(share, task_event.provider_state)
            case Waiting():
                self.pool_states[pool.name].backend_wait = task_event.cause
            case Refused():
                self.refuse(self.pool_states[pool.name], task_event.cause)

    def record_log_tail(self, pool: Pool, tried: EndedTry, streams: Sequence[bytes] | None) -> None:
        """`streams` is None if the try's output can't be had."""
        self._history().record_log_tail(pool, self.task, tried, streams)
        self._touch()

    def _set_provider_state(self, share: PoolShare, provider_state: ProviderState) -> None:
        if provider_state != share.note:
            share.note = dict(provider_state)
            self._touch()

    def cost_in(self, pool_name: str) -> float:
        return self.ledger.usage.spend.get(pool_name, 0.0) if self.ledger.usage else 0.0

    def collect_charges(self, pool: Pool, now: float) -> Charges:
        """Those in that pool since it last asked, with the time of the tries that still run there."""
        if self._tries is None:
            return Charges()
        if not self.pool_states[pool.name].stale:
            self._tries.account.charge_running_tries(pool, self.running_in(pool.name), now)
        return self._tries.account.collect(pool.name)

    def charge_overhead(self, pool: Pool, amount: float) -> None:
        self._history().account.charge_overhead(pool, amount)

    def mark_cost_changed(self) -> None:
        """Has the ledger saved. No offer depends on that."""
        self.ledger.revision += 1

    def _record_start(self, pool: Pool, started: Started) -> None:
        request = started.place.request or self.task.request(
            memory_retries.memory_failures_of(self.ledger, started.task), pool.node
        )
        self._history().account.start_try(pool, started.task, request, started.place, started.at)
        self.running[started.task] = started.at
        self._renew_snapshots()
        self._paused.pop(started.task, None)
        if self.ledger.started_at is None:
            self.ledger.started_at = started.at
            self._touch()

    def _record_stops(self, indexes: AbstractBitMap) -> None:
        for index in indexes:
            if (started := self.running.pop(index, None)) is not None:
                self._paused.setdefault(index, started)
                self._renew_snapshots()

    def _record_cuts(self, pool: Pool, task_event: CutShort) -> None:
        for index in task_event.tasks:
            if (since := self.running.get(index)) is not None:
                self._history().record_cut(pool, self.spec, index, task_event.at - since, task_event.on_spot)
        self._record_stops(task_event.tasks)

    def _close_try(self, index: int) -> float | None:
        """Returns when it started, if that is known."""
        paused = self._paused.pop(index, None)
        return self.running.pop(index, paused)

    def _give_back(self, share: PoolShare, indexes: AbstractBitMap, now: float | None = None) -> None:
        if returned := share.submitted & indexes:
            share.submitted -= returned
            self.ready |= returned - self.ledger.outdated if self.ledger.outdated else returned
            if self.ledger.verdict or self.ledger.outdated:
                # A try that we end may have just published.
                self.ledger.may_have_results = united(self.ledger.may_have_results, returned)
            for index in returned if self.running or self._paused else ():
                if (started := self._close_try(index)) is not None:
                    pool_state = self.pool_states[share.pool or self.spec.pool_names[0]]
                    self._history().record_stop(pool_state, self.task, index, self._unlisted_item(index), started, now)
            self._touch()

    def _record_interruption(self, pool: Pool, share: PoolShare, task_event: Interrupted) -> None:
        ledger, limit = self.ledger, pool.traits.max_interruptions
        ledger.preemptions += task_event.times
        if not task_event.is_late:
            is_spot_loss = is_on_spot(pool, task_event.place) and not task_event.made_room
            self._history().record_cut(pool, self.spec, task_event.task, task_event.ran_for, is_spot_loss)
        suffered = 0 if task_event.made_room else ledger.interruptions.add(task_event.task, task_event.times)
        is_the_last = task_event.handed_back and suffered > limit
        self._history().record_interruption(
            pool, self.task, task_event, self._unlisted_item(task_event.task), task_event.times - is_the_last
        )
        self._touch()
        if is_the_last:
            message = f"preemptions or VM faults ended {suffered} tries, more than the limit of {limit}"
            attempt, last = (
                ledger.failures.get(task_event.task) + 1,
                f"; the last: {task_event.cause}" if task_event.cause else "",
            )
            ended = Ended(
                task_event.task, attempt, Outcome.TOO_MANY_INTERRUPTIONS, message=message + last, place=task_event.place
            )
            self._record(pool, share, ended)
        elif task_event.handed_back:
            self._close_try(task_event.task)
            self._give_back(share, BitMap([task_event.task]))
        else:
            self._paused[task_event.task] = None

    def _record(self, pool: Pool, share: PoolShare | None, ended: Ended) -> None:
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
        self._history().record_end(pool, self.task, ended, self._unlisted_item(index), self._close_try(index))
        was_interrupted = ledger.interruptions.pop(index) > 0
        self._touch()
        if ledger.outdated and index in ledger.outdated:
            ledger.may_have_results = including(ledger.may_have_results, index)
        elif ended.outcome is Outcome.SUCCEEDED:
            redos.record_success(ledger, index, published_nothing)
            self._history().record_success(pool, self.spec, ended, was_interrupted)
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
        self._history().record_lost_task(pool, index)
        if (most := spec.max_failed_tasks) is not None and self.failed_in_this_run > most:
            self.stop(Cause(Reason.MAX_FAILED_TASKS_EXCEEDED, f"more than {most} tasks failed for good"))

    def _memory_could_explain(self, pool: Pool, ended: Ended) -> bool:
        return memory_retries.memory_could_explain(ended, self._history().booked(pool, self.task, ended).memory)

    def stop(self, cause: Cause) -> None:
        if self.ledger.verdict is None:
            self.ledger.verdict = StoredCause(str(cause.reason), cause.message)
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
        for pool_state in self.pool_states.values():
            pool_state.reset()
        if self._tries:
            self._tries.close()
        ledger.recipe = ledger.recipe or reruns.recipe_of(self.spec)
        if ledger.outdated:
            redos.forget_results(ledger, ledger.outdated)
            ledger.outdated = None
            self._sort_unassigned()
        if not self._resume(now):
            ledger.verdict = ledger.verdict or self._judge()
            ledger.finished_at = now
        self.provide(None)
        self._touch()

    def _judge(self) -> StoredCause | None:
        is_unfinished = bool(self.ready or self.waiting)
        cause = verdicts.why_failed(self.ref, self.spec, self.ledger, self.skipped, is_unfinished)
        return cause and StoredCause(str(cause.reason), cause.message)

    @property
    def wants_rerun(self) -> bool:
        ledger = self.ledger
        answered = max(ledger.rerun, ledger.refused_rerun.rerun if ledger.refused_rerun else 0)
        return self.spec.rerun > answered and self.finished

    def refuse_rerun(self, cause: Cause) -> None:
        self.ledger.refused_rerun = RefusedRerun(self.spec.rerun, StoredCause(str(cause.reason), cause.message))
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
        self._sort_unassigned()
        self._touch()

    def record_restore(self) -> None:
        """Any task may have published since the backup was made."""
        everything = BitMap(range(self.ledger.total))
        if self.spec.outputs is not None and self.spec.items_from and self.ledger.may_have_results != everything:
            self.ledger.may_have_results = everything
            self._touch()

    def record_lost_runs(self, highest_run: int, tasks: AbstractBitMap) -> None:
        """A pool holds runs of the job that this ledger, restored from an older backup, never saw. They ran `tasks`."""
        ledger = self.ledger
        before = (ledger.highest_run, ledger.overwritten)
        if highest_run > ledger.highest_run:
            self.record_restore()
            redos.record_lost_results(ledger, self.spec, tasks)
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
        self._sort_unassigned()
        self._touch()
