"""How a job changes, and what each task event means for it. Every change to a ledger goes through this module."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.job import JobSpec
from poolkeeper.jobs import abandoned, gates, job_failures, memory_retries, redos, reruns
from poolkeeper.jobs.cost import Charges, JobAccount
from poolkeeper.jobs.exit_codes import read_exit_code
from poolkeeper.jobs.funds import NO_FUNDS, Funds
from poolkeeper.jobs.gates import Downstream, Upstream
from poolkeeper.jobs.indexes import NO_INDEXES, including, united
from poolkeeper.jobs.items import Items
from poolkeeper.jobs.job_limits import JobLimits
from poolkeeper.jobs.job_progress import JobProgress, tasks_to_cancel
from poolkeeper.jobs.ledger import (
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
from poolkeeper.jobs.snapshot import Assignment, JobSnapshot, Standing
from poolkeeper.jobs.snapshot_builder import snapshot_in, whole_snapshot
from poolkeeper.jobs.task import NO_RUN_INFO, Inputs, TaskSpec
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


def _stored(cause: Cause) -> StoredCause:
    return StoredCause(str(cause.reason), cause.message)


class Job(JobProgress):
    """Applies everything that happens to one job: edits, upstream changes, assignments, task events and reruns."""

    __slots__ = ("_requeued", "_tries", "_whole_snapshot")

    def __init__(
        self, namespace: str, name: str, spec: JobSpec, ledger: Ledger, records: Records | None = None
    ) -> None:
        super().__init__(namespace, name, spec, ledger)
        # Start times of tries that have stopped running but have no result. None once the try has been recorded.
        self._requeued: dict[int, float | None] = {}
        # Cached until something in the snapshot changes.
        self._whole_snapshot: JobSnapshot | None = None
        # Created on first use, since most jobs of a long queue have had no try.
        self._tries: Tries | None = None
        if records or ledger.usage:
            self._tries = Tries(ledger, records or Records())
        if ledger.recipe is None and self.finished and not self.wants_rerun:
            # A ledger from an earlier release has no recipe.
            ledger.recipe = reruns.recipe_of(spec)
        self._sort_unassigned()

    def follow(self, upstreams: Sequence[Upstream | None], may_have_run: bool, now: float) -> bool:
        """Updates the gates from the upstream jobs. Returns True if that changes the job.

        `upstreams` has one element for each entry of `after`, which is None for a job that isn't known.
        The caller says whether any task `may_have_run`, since a local pool's journal can be ahead of the ledger.
        """
        ledger = self.ledger
        own = Downstream(ledger.total, self.rows_version, ledger.started_at)
        known = zip(self.gates, self.spec.after, upstreams, strict=True)
        steps = [gates.advance(gate, dependency, upstream, own) for gate, dependency, upstream in known]
        if all(step.gate == gate for step, gate in zip(steps, self.gates, strict=True)):
            return self._stop_if_out_of_order()
        if [step.gate.storage for step in steps] != [gate.storage for gate in self.gates]:
            self._reset_admission()
        ledger.gates = tuple(step.gate for step in steps)
        if may_have_run:
            for position, step in enumerate(steps):
                redos.leave_stale(ledger, position, step.to_leave, now)
                redos.outdate(ledger, step.to_redo, now)
        self._after_gates_changed(now)
        return True

    def _after_gates_changed(self, now: float) -> None:
        """Sorts the unassigned tasks again. A job that has ended resumes, if the change leaves it tasks to run."""
        self._sort_unassigned()
        self._fail_cancelled_tasks()
        self._touch()
        if self.finished and not self._resume(now) and job_failures.ended_by_its_tasks(self.ledger.verdict):
            self.ledger.verdict = self._failure_cause()
        self._stop_if_out_of_order()

    def _resume(self, now: float) -> bool:
        """Begins a new run and returns True, unless nothing is left to run or the job was stopped."""
        ledger = self.ledger
        may_go_on = job_failures.may_resume(ledger.verdict, self.spec, self.failed_by_themselves, self.gates)
        if not (may_go_on and (self.ready or self.waiting)):
            return False
        if reruns.has_no_results(ledger, self.spec):
            redos.outdate(ledger, ledger.succeeded, now)
        if self.finished:
            redos.record_redo(ledger, NO_INDEXES, now)
        if ledger.shares or ledger.usage or not self.finished:
            self._begin_run(ledger.run + 1, now)
        else:
            ledger.verdict = None
            ledger.finished_at = None
        return True

    def _stop_if_out_of_order(self) -> bool:
        """Stops the job, and returns True, if its items are in another order than an upstream job's.

        A job that has started waits instead, so that its running tasks can finish.
        """
        if self.ledger.verdict or self.finished or self.ledger.started_at is not None or self.submitted:
            return False
        if message := next(filter(None, map(gates.disorder, self.gates)), ""):
            self.stop(Cause(Reason.ITEMS_OUT_OF_ORDER, message))
        return bool(message)

    def record_pairing(self, position: int, pairing: Pairing, now: float) -> None:
        self.ledger.set_gate(position, replace(self.gates[position], rows=pairing.of, pairing=pairing))
        self._after_gates_changed(now)

    def take_upstream_sheet(self, sheet: PinnedSheet, items: Items, now: float) -> bool:
        """Adopts an upstream job's sheet, even in mid-run. False while a pool holds a task whose row is removed."""
        ledger = self.ledger
        held = ledger.held
        if to_end := held - BitMap(range(sheet.total)):
            redos.outdate(ledger, to_end - (ledger.outdated or NO_INDEXES), now)
            self._touch()
            return False
        added = BitMap(range(ledger.total, sheet.total))
        redos.leave_old_rows(ledger, self.spec, sheet, now)
        self.pin_sheet(sheet)
        ledger.sheet_is_upstreams = True
        ledger.sheet_goes_downstream = True
        redos.outdate(ledger, sheet.changed & ledger.succeeded.union(ledger.failed, held), now)
        if ledger.shares or ledger.last_removed:
            # Within one run, an index stands for one row or for none. Task 0 clears up after removed rows.
            redos.outdate(ledger, added | BitMap([0] if ledger.last_removed else []), now)
        own_version = self.rows_version
        ledger.gates = tuple(
            replace(gate, rows=gate.rows._replace(own=own_version) if gate.rows else None) for gate in self.gates
        )
        inputs = self.task.inputs
        self.set_inputs(replace(inputs, items=items) if inputs else None)
        self._after_gates_changed(now)
        return True

    def _touch(self) -> None:
        """Marks the ledger as changed, so that it is saved, and drops the cached snapshots."""
        self.ledger.revision += 1
        self._renew_snapshots()

    def _renew_snapshots(self) -> None:
        self._whole_snapshot = None
        for pool_state in self.pool_states.values():
            pool_state.snapshot = None

    def _reset_admission(self) -> None:
        """Makes every pool decide again whether it admits the job."""
        for pool_state in self.pool_states.values():
            pool_state.screened_for = None
            pool_state.refusal = None
        self._rank_again()

    @property
    def records(self) -> Records | None:
        return self._tries.records if self._tries else None

    @property
    def unread(self) -> Sequence[EndedTry]:
        """The tries whose log tails have yet to be read. The job doesn't finish while there are any."""
        return self._tries.unread if self._tries else ()

    def unread_in(self, pool_name: str) -> Sequence[EndedTry]:
        if not self._tries:
            return ()
        return [ended_try for ended_try in self._tries.unread if ended_try.pool in ("", pool_name)]

    def _ensure_tries(self) -> Tries:
        if self._tries is None:
            self._tries = Tries(self.ledger, Records())
        return self._tries

    def _unlisted_item(self, index: int) -> str | None:
        """The task's item, for its record. None if `spec.items` lists it, or the job has no items."""
        inputs = self.task.inputs
        if self.spec.items or not inputs or not inputs.items:
            return None
        return inputs.items.items[index]

    def edit(self, spec: JobSpec) -> None:
        if spec is not self.spec:
            self.spec = spec
            self.to_cancel = tasks_to_cancel(spec)
            self.set_inputs(self.task.inputs)

    def _fail_cancelled_tasks(self) -> None:
        """Fails the tasks of `cancelIndexes` that no pool holds. The others follow once their pool has ended them."""
        if not self.to_cancel or self.finished:
            return
        if cancelled := self.to_cancel & (self.ready | self.waiting):
            ledger = self.ledger
            ledger.failed |= cancelled
            ledger.cancelled = united(ledger.cancelled, cancelled)
            ledger.forget_failures(cancelled)
            self._sort_unassigned()
            self._touch()

    def rank_by_deadline(self, pool_state: JobPoolState, deadlines_first: bool) -> bool:
        """Sets whether the pool orders jobs by deadline. Returns True if that changes the job's rank in the pool."""
        before = pool_state.rank
        if deadlines_first != pool_state.deadlines_first:
            pool_state.deadlines_first = deadlines_first
            pool_state.rank = self.rank(deadlines_first)
            self._renew_snapshots()
        return pool_state.rank != before

    def set_sample_slots(self, slots: int) -> None:
        self.sample_slots = slots
        self._rank_again()

    def set_standing(self, standing: Standing) -> None:
        self.standing = standing
        self._rank_again()

    def set_limits(self, limits: JobLimits) -> bool:
        """Returns True if that changes what the job's pools may do. A new amount of a cap waits for the next plan."""
        before = self.limits
        had_cap = self.cap is not None
        self.limits = limits
        has_cap = self.cap is not None
        if had_cap != has_cap:
            self.set_funds(NO_FUNDS, {})
        elif (before.slots, before.max_running) == (limits.slots, limits.max_running):
            return False
        self._renew_snapshots()
        return True

    def set_has_budget(self, has_budget: bool) -> None:
        if has_budget != self.has_budget:
            self.has_budget = has_budget
            self._reset_admission()

    def _rank_again(self) -> None:
        for pool_state in self.pool_states.values():
            pool_state.rank = self.rank(pool_state.deadlines_first)
        self._renew_snapshots()

    def set_inputs(self, inputs: Inputs | None) -> None:
        """Gives the job its inputs. With None, no task starts until the inputs have been read again."""
        run = NO_RUN_INFO
        if inputs and (self.spec.outputs or self.spec.checkpoint_every):
            run = reruns.run_info(self.ledger, self.ref.namespace, self.ref.name)
        self.task = TaskSpec.of(self.spec, self.ledger.total, inputs, run)
        if inputs:
            self._fail_cancelled_tasks()
        self._reset_admission()

    def pin_sheet(self, sheet: PinnedSheet) -> None:
        ledger = self.ledger
        assert self.spec.items_from
        options = reruns.sheet_options(ledger, self.spec.items_from)
        ledger.sheet_skips_rows = not options.keep_all_rows
        ledger.sheet_rules = 1 if options.is_of_earlier_release else 2
        ledger.total = sheet.total
        ledger.sheet_digest = sheet.digest
        ledger.sheet_notices = tuple(map(_stored, sheet.notices))
        self._sort_unassigned()
        self._touch()

    def record_pool_notices(self, pool_name: str, notices: Sequence[Cause]) -> None:
        stored = tuple(map(_stored, notices))
        if self.spec.has_several_pools:
            prefix = f"pool {pool_name}: "
            others = (notice for notice in self.ledger.pool_notices if not notice.message.startswith(prefix))
            own = (StoredCause(notice.reason, prefix + notice.message) for notice in stored)
            stored = tuple(sorted((*others, *own), key=lambda notice: notice.message))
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
        """Records which storage the pool had when it was first assigned tasks. The job keeps to that storage."""
        known = self.ledger.storage or {}
        if pool.name not in known and (names := pool.storage_names):
            self.ledger.storage = known | {pool.name: names}

    def forget_storage(self) -> None:
        self.ledger.storage = None
        self._reset_admission()

    def mark_deleting(self) -> None:
        """Keeps a job that is being deleted from starting more tasks."""
        self.is_deleting = True
        self._renew_snapshots()

    def refuse(self, pool_state: JobPoolState, cause: Cause) -> None:
        """Records that the job can never run in this pool. The job fails once all its pools have refused it."""
        pool_state.refusal = cause
        pool_state.snapshot = None
        causes = [state.refusal for state in self.pool_states.values() if state.refusal]
        if len(causes) == len(self.pool_states):
            messages = dict.fromkeys(refusal.message for refusal in causes)
            self.stop(Cause(cause.reason, "; ".join(messages)))

    def set_funds(self, funds: Funds, task_costs: Mapping[str, float]) -> None:
        """`task_costs` holds the expected cost of one task, by the pool's name."""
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

    def attach_pool(self, pool: Pool) -> None:
        """Attaches the job to a pool.

        The pool inherits the share of an earlier pool of its name if both have the same backend. Otherwise that share
        is dropped.
        """
        pool_state = self.pool_states[pool.name]
        pool_state.pool = pool
        pool_state.snapshot = None
        pool_state.stale = False
        for uid, share in list(self.ledger.shares.items()):
            if share.pool not in ("", pool.name):
                continue
            self.record_storage(pool)
            if share.backend not in ("", pool.spec.backend):
                self.detach_pool(pool.name, uid)
            elif (uid, share.backend) != (pool.uid, pool.spec.backend) and not self.finished:
                if uid != pool.uid:
                    self._leave_tries_behind(pool.name, uid)
                share.backend = pool.spec.backend
                self.ledger.shares[pool.uid] = self.ledger.shares.pop(uid)
                self._touch()

    def detach_pool(self, pool_name: str, pool_uid: str) -> None:
        """Detaches the job from a pool that has gone. The tasks that the pool held become ready again."""
        self.pool_states[pool_name].reset()
        if not self.finished and (share := self.ledger.shares.pop(pool_uid, None)):
            self._give_back(share, share.submitted)
            self._touch()

    def abandon_work(self, pool: Pool) -> None:
        """Detaches the job from a pool that has gone without ending the job's tries."""
        if pool.uid in self.ledger.shares and pool.traits.polled and not self.finished:
            self._leave_tries_behind(pool.name, pool.uid)
        self.detach_pool(pool.name, pool.uid)

    def _leave_tries_behind(self, pool_name: str, pool_uid: str) -> None:
        """Records the pool's tries as abandoned.

        Those tries may still run or start. Raising `read_at` makes the launcher take every new try for a later one.
        """
        abandoned.record_pool_gone(self.ledger, pool_name, pool_uid)
        if inputs := self.task.inputs:
            self.set_inputs(replace(inputs, read_at=inputs.read_at + 1))

    def record_abandoned_work_ended(self, pool_uid: str) -> None:
        abandoned.record_work_ended(self.ledger, pool_uid)
        self._touch()

    def assign(self, pool: Pool, assignment: Assignment) -> None:
        ledger = self.ledger
        pool_state = self.pool_states[pool.name]
        if assignment.job != self.ref or not assignment.tasks <= self.ready:
            raise ValueError(f"a pool tried to start tasks of job {self.ref.name} that are not ready to start")
        pool_state.is_withdrawn = False
        share = ledger.shares.get(pool.uid)
        if share is None:
            share = PoolShare(pool.spec.backend, pool=pool.name if self.spec.has_several_pools else "")
            ledger.shares[pool.uid] = share
            self._touch()
        if assignment.tasks or assignment.serials:
            self.record_storage(pool)
            self.ready -= assignment.tasks
            share.submitted |= assignment.tasks
            pool_state.slots_taken = None
            ledger.next_serial += assignment.serials
            if self.cap is not None and assignment.tasks:
                self.funds = self.funds.less(len(assignment.tasks) * pool_state.task_cost)
            self._touch()
        if assignment.provider_state is not None:
            self._set_provider_state(share, assignment.provider_state)

    def apply_event(self, pool: Pool, task_event: TaskEvent, now: float) -> None:
        """Applies a task event. `now` serves as the end time of a stopped try, unless the backend gives one."""
        share = self.ledger.shares.get(pool.uid)
        match task_event:
            case Ended():
                self._record_end(pool, share, task_event)
            case Started() if share and task_event.task in share.submitted:
                self._record_start(pool, task_event)
            case Interrupted() if share and task_event.task in share.submitted:
                self._record_interruption(pool, share, task_event)
            case CutShort():
                self._record_cut_short(pool, task_event)
            case Billed():
                self.account.charge_own_nodes(pool, task_event, now)
            case Requeued():
                self._record_requeued(task_event.tasks)
            case Returned() if share:
                self._give_back(share, task_event.tasks, task_event.at or now)
            case ProviderStateChanged() if share:
                self._set_provider_state(share, task_event.provider_state)
            case Waiting():
                self.pool_states[pool.name].backend_wait = task_event.cause
            case Refused():
                self.refuse(self.pool_states[pool.name], task_event.cause)

    def record_log_tail(self, pool: Pool, tried: EndedTry, streams: Sequence[bytes] | None) -> None:
        """`streams` is None if the try's output can't be had."""
        self._ensure_tries().record_log_tail(pool, self.task, tried, streams)
        self._touch()

    def _set_provider_state(self, share: PoolShare, provider_state: ProviderState) -> None:
        if provider_state != share.note:
            share.note = dict(provider_state)
            self._touch()

    def collect_charges(self, pool: Pool, now: float) -> Charges:
        """Returns the job's charges in the pool since the last call, including the time of tries that still run."""
        if self._tries is None:
            return Charges()
        if not self.pool_states[pool.name].stale:
            self._tries.account.charge_running_tries(pool, self.running_in(pool.name), now)
        return self._tries.account.collect(pool.name)

    @property
    def account(self) -> JobAccount:
        return self._ensure_tries().account

    def mark_cost_changed(self) -> None:
        """Causes the ledger to be saved. The cached snapshots stay, since none depends on the cost."""
        self.ledger.revision += 1

    def _record_start(self, pool: Pool, started: Started) -> None:
        request = self._ensure_tries().booked(pool, self.task, started)
        self.account.start_try(pool, started.task, request, started.place, started.at)
        self.running[started.task] = started.at
        self._renew_snapshots()
        self._requeued.pop(started.task, None)
        if self.ledger.started_at is None:
            self.ledger.started_at = started.at
            self._touch()

    def _record_requeued(self, indexes: AbstractBitMap) -> None:
        for index in indexes:
            if (started := self.running.pop(index, None)) is not None:
                self._requeued.setdefault(index, started)
                self._renew_snapshots()

    def _record_cut_short(self, pool: Pool, task_event: CutShort) -> None:
        for index in task_event.tasks:
            if (since := self.running.get(index)) is not None:
                self._ensure_tries().record_cut_short(pool, self.spec, index, task_event.at - since, task_event.on_spot)
                self.account.pause_try(index)
        self._record_requeued(task_event.tasks)

    def _close_try(self, index: int) -> float | None:
        """Forgets the task's current try. Returns when that try started, if that is known."""
        requeued_start = self._requeued.pop(index, None)
        return self.running.pop(index, requeued_start)

    def _give_back(self, share: PoolShare, indexes: AbstractBitMap, now: float | None = None) -> None:
        """Takes tasks that have no result out of a pool's share. They become ready again, unless they are outdated."""
        ledger = self.ledger
        returned = share.submitted & indexes
        if not returned:
            return
        share.submitted -= returned
        self.ready |= returned - (ledger.outdated or NO_INDEXES)
        if ledger.verdict or ledger.outdated or returned.intersect(self.to_cancel):
            # A try that the operator ends may have just published its results.
            ledger.may_have_results = united(ledger.may_have_results, returned)
        if self.running or self._requeued:
            for index in returned:
                if (started := self._close_try(index)) is not None:
                    pool_state = self.pool_states[share.pool or self.spec.pool_names[0]]
                    self._ensure_tries().record_stop(
                        pool_state, self.task, index, self._unlisted_item(index), started, now
                    )
        self._fail_cancelled_tasks()
        self._touch()

    def _record_interruption(self, pool: Pool, share: PoolShare, task_event: Interrupted) -> None:
        ledger = self.ledger
        index = task_event.task
        limit = pool.traits.max_interruptions
        ledger.preemptions += task_event.times
        if not task_event.is_late:
            is_spot_loss = is_on_spot(pool, task_event.place) and not task_event.made_room
            self._ensure_tries().record_cut_short(pool, self.spec, index, task_event.ran_for, is_spot_loss)
        interruptions = 0
        if not task_event.made_room:
            interruptions = ledger.interruptions.add(index, task_event.times)
        is_over_limit = task_event.handed_back and interruptions > limit
        # The try that passes the limit is recorded below, as a failure.
        tries_to_record = task_event.times - 1 if is_over_limit else task_event.times
        self._ensure_tries().record_interruption(
            pool, self.task, task_event, self._unlisted_item(index), tries_to_record
        )
        self._touch()
        if is_over_limit:
            message = f"preemptions or VM faults ended {interruptions} tries, more than the limit of {limit}"
            if task_event.cause:
                message += f"; the last: {task_event.cause}"
            attempt = ledger.failures.get(index) + 1
            ended = Ended(index, attempt, Outcome.TOO_MANY_INTERRUPTIONS, message=message, place=task_event.place)
            self._record_end(pool, share, ended)
        elif task_event.handed_back:
            self._close_try(index)
            self._give_back(share, BitMap([index]))
        else:
            self._requeued[index] = None

    def _record_end(self, pool: Pool, share: PoolShare | None, ended: Ended) -> None:
        """A task that no pool holds can have a result too: a backend's journal may be ahead of the ledger."""
        ledger = self.ledger
        index = ended.task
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
        self._ensure_tries().record_end(pool, self.task, ended, self._unlisted_item(index), self._close_try(index))
        was_interrupted = ledger.interruptions.pop(index) > 0
        self._touch()
        if ledger.outdated and index in ledger.outdated:
            ledger.may_have_results = including(ledger.may_have_results, index)
        elif ended.outcome is Outcome.SUCCEEDED:
            redos.record_success(ledger, index, published_nothing)
            self._ensure_tries().record_success(pool, self.spec, ended, was_interrupted)
        else:
            self._record_failure(pool, ended)

    def _record_failure(self, pool: Pool, ended: Ended) -> None:
        ledger = self.ledger
        spec = self.spec
        index = ended.task
        is_retryable = ended.exit_code not in spec.no_retry_exit_codes and ended.outcome not in _NEVER_RETRIED
        if ended.outcome is Outcome.STORAGE_MISSING and ledger.storage_faults.add(index) >= _MOST_STORAGE_FAULTS:
            message = f"task {index} found the pool's storage not mounted in {_MOST_STORAGE_FAULTS} tries"
            self.stop(Cause(Reason.STORAGE_MISSING, f"{message}; repair the mount, and rerun the job"))
        if index in self.to_cancel:
            self.ready |= BitMap([index])
            self._fail_cancelled_tasks()
            return
        if is_retryable and ended.attempt - ledger.storage_faults.get(index) <= spec.retries:
            if spec.retry_memory_factor > 1 and not self._memory_could_explain(pool, ended):
                ledger.other_failures.add(index)
            ledger.failures.add(index)
            self.ready |= BitMap([index])
            return
        ledger.forget_failures(BitMap([index]))
        ledger.failed.add(index)
        if ended.outcome is Outcome.OUTPUT_CONFLICT:
            ledger.conflicts = including(ledger.conflicts, index)
        self._ensure_tries().record_final_failure(pool, index)
        if (most := spec.max_failed_tasks) is not None and self.failed_by_themselves > most:
            self.stop(
                Cause(
                    Reason.MAX_FAILED_TASKS_EXCEEDED,
                    f"more than {most} tasks failed for good (maxFailedTasks); "
                    f"find the cause with poolkeeper logs {self.ref.name} --failed",
                )
            )

    def _memory_could_explain(self, pool: Pool, ended: Ended) -> bool:
        return memory_retries.memory_could_explain(ended, self._ensure_tries().booked(pool, self.task, ended).memory)

    def stop(self, cause: Cause) -> None:
        if self.ledger.verdict is None:
            self.ledger.verdict = _stored(cause)
            self._touch()

    def finish(self, now: float) -> None:
        """Ends the run, once none of its tasks is running. If tasks are outdated, the next run begins instead.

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
            ledger.verdict = ledger.verdict or self._failure_cause()
            ledger.finished_at = now
        self.set_inputs(None)
        self._touch()

    def _failure_cause(self) -> StoredCause | None:
        is_unfinished = bool(self.ready or self.waiting)
        cause = job_failures.why_failed(self.ref, self.spec, self.ledger, self.skipped, is_unfinished)
        return _stored(cause) if cause else None

    def refuse_rerun(self, cause: Cause) -> None:
        self.ledger.refused_rerun = RefusedRerun(self.spec.rerun, _stored(cause))
        self._touch()

    def rerun(self, plan: RerunPlan, now: float) -> None:
        ledger = self.ledger
        least_number = max(self.spec.rerun, ledger.run + 1)
        added = BitMap()
        if plan.sheet and ledger.total:
            added = BitMap(range(ledger.total, plan.sheet.total))
        if plan.sheet:
            redos.leave_old_rows(ledger, self.spec, plan.sheet, now)
            self.pin_sheet(plan.sheet)
            ledger.sheet_rerun = self.spec.rerun
            ledger.sheet_is_upstreams = False
            ledger.sheet_goes_downstream = plan.redoes_downstream
        reruns.reopen(ledger, self.spec, plan, added, now)
        self._begin_run(least_number, now)

    def _begin_run(self, least_number: int, now: float) -> None:
        ledger = self.ledger
        if self.finished:
            ledger.reopened_at = now
        reruns.begin_run(ledger, self.spec, least_number, now)
        self.set_inputs(None)
        self.ref = self.ref._replace(rerun=ledger.run, began=ledger.run_began)
        self._sort_unassigned()
        self._touch()

    def record_restore(self) -> None:
        """Records a restore from a backup: any task may have published results since the backup was made."""
        everything = BitMap(range(self.ledger.total))
        if self.spec.outputs is not None and self.spec.items_from and self.ledger.may_have_results != everything:
            self.ledger.may_have_results = everything
            self._touch()

    def record_lost_runs(self, highest_run: int, tasks: AbstractBitMap) -> None:
        """Records runs that a pool holds but this ledger, from an older backup, never saw. Those runs ran `tasks`."""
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
        """Separates a copy from a job that still exists. The copy keeps the results, the original its cloud objects."""
        self.ledger.uid = uid
        self.ledger.shares = {}
        self.ledger.abandoned = None
        if self.records:
            self.records.archives = []
        self.ref = self.ref._replace(uid=uid)
        self._reset_admission()
        self._sort_unassigned()
        self._touch()
