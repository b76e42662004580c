"""Decides which of a pool's jobs get a Batch job, which get more tasks, and which wait."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from pyroaring import AbstractBitMap

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.backends.accounts import CALLS_AT_ONCE
from poolkeeper.backends.azure import ids, marks, provider_state, support
from poolkeeper.backends.azure.account import SHORT_AGE, USUAL_AGE, Api
from poolkeeper.backends.azure.array import Array, DesiredJob
from poolkeeper.backends.azure.batch_job import ABSENT, UNKNOWN, BatchJobHandle
from poolkeeper.backends.azure.client import JobSummary
from poolkeeper.backends.azure.managed_pool import ManagedPool
from poolkeeper.backends.azure.submission import TASKS_A_PASS, batch_priorities, most_submitted_in_fairness, top_ups
from poolkeeper.backends.azure.task_body import TaskBuilder
from poolkeeper.backends.protocol import Host
from poolkeeper.backends.provider import Context
from poolkeeper.jobs.indexes import NO_INDEXES, first
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import Assignment, JobRef, JobSnapshot
from poolkeeper.jobs.task_events import ProviderStateChanged, Refused, Returned, Waiting
from poolkeeper.planning.packing import Packing

_EXCESS_TOLERATED = 1.2
_AT_JOB_QUOTA = Cause(
    Reason.WAITING_FOR_QUOTA,
    "the Azure account is at its quota of active Batch jobs; wait for one to end, or have the quota raised",
)
_NEEDS_LARGER_NODES = Cause(
    Reason.POOL_UPDATE_PENDING,
    "a task needs the pool's new vmSize, which applies once the pool is empty; set minNodes: 0, and let it drain",
)
_NEEDS_STORAGE = Cause(
    Reason.POOL_UPDATE_PENDING,
    "the pool's nodes don't have its storage yet, which is mounted once the pool is empty; "
    "set minNodes: 0, and let it drain",
)


class _ArrayView(NamedTuple):
    """An array, and its job's snapshot narrowed to that array's tasks."""

    array: Array
    snapshot: JobSnapshot


class Arrays:
    """Keeps an `Array` for each Batch job of one pool, and takes all of them through the steps of a pass."""

    def __init__(self, pool: Pool, managed: ManagedPool, host: Host, context: Context) -> None:
        self._pool = pool
        self._managed = managed
        self._host = host
        self._context = context
        self._judge = managed.quarantine.judge
        self._marks = marks.of_installation(context.installation, pool.namespace)
        # The current array of each job that may have a Batch job.
        self._arrays: dict[JobRef, Array] = {}
        # The arrays that an edit has superseded, by job and generation.
        self._superseded: dict[tuple[JobRef, int], Array] = {}
        # The jobs that got as many tasks in the last pass as a pass may add.
        self._filling: set[JobRef] = set()
        # Why each blocked job waits.
        self._waits: dict[JobRef, Cause] = {}
        # These two describe the account's job quota, as of the last `_record_waits`.
        self._at_quota = False
        self._may_create = True

    @property
    def blocked(self) -> set[str]:
        return {job.uid for job in self._waits}

    def _array(self, snapshot: JobSnapshot, state_if_new: str = UNKNOWN) -> Array:
        """Return the array that gets the job's new tasks, and make it if the job has none of this generation."""
        job = snapshot.job
        generation = provider_state.generation(snapshot.provider_state)
        array = self._arrays.get(job)
        if array is None or array.generation != generation:
            if array:
                self._superseded[job, array.generation] = array
            array = self._arrays[job] = self._new_array(job, generation, state_if_new)
        return array

    def _new_array(self, job: JobRef, generation: int, state: str) -> Array:
        job_id = ids.job_id(job.uid, self._pool.uid, job.rerun, generation)
        batch_job = BatchJobHandle(job_id, job.began, state, self._context.clock)
        return Array(job, generation, batch_job, self._managed, self._host, self._context)

    def _superseded_arrays(self, snapshot: JobSnapshot) -> list[Array]:
        job = snapshot.job
        arrays = []
        for generation in provider_state.superseded(snapshot.provider_state):
            if (job, generation) not in self._superseded:
                self._superseded[job, generation] = self._new_array(job, generation, UNKNOWN)
            arrays.append(self._superseded[job, generation])
        return arrays

    def _views(self, snapshot: JobSnapshot) -> list[_ArrayView]:
        arrays = (self._array(snapshot), *self._superseded_arrays(snapshot))
        return [_ArrayView(array, array.own_snapshot(snapshot)) for array in arrays]

    def _state(self, snapshot: JobSnapshot) -> str:
        array = self._arrays.get(snapshot.job)
        return array.batch_job.state if array else ABSENT

    async def observe(self, api: Api, snapshots: Sequence[JobSnapshot]) -> list[JobSummary]:
        """Report what has happened to the tasks. Return the active Batch jobs that other clients have in the pool."""
        shared = [snapshot for snapshot in snapshots if snapshot.has_share]
        self._arrays = {snapshot.job: self._array(snapshot) for snapshot in shared}
        superseded = [array for snapshot in shared for array in self._superseded_arrays(snapshot)]
        self._superseded = {(array.job, array.generation): array for array in superseded}
        arrays = [*self._arrays.values(), *self._superseded.values()]
        is_changing = any(array.batch_job.is_changing for array in arrays)
        listing = await api.jobs(SHORT_AGE if is_changing else USUAL_AGE)
        for array in arrays:
            array.batch_job.record_listing(api, listing)
        await self._read(api, shared)
        for array in arrays:
            array.report_if_taken()
        self._settle_failures(api, shared)
        self._record_waits(api, snapshots)
        ours = {array.batch_job.id for array in arrays}
        return [job for job in listing.active_by_pool.get(self._managed.id.lower(), ()) if job.id not in ours]

    async def _read(self, api: Api, snapshots: Sequence[JobSnapshot]) -> None:
        nodes = self._managed.nodes
        steady = self._context.clock.steady()
        has_nodes = bool(nodes.usable or nodes.spot.draining or nodes.dedicated.draining)
        filling = self._filling
        self._filling = set()
        due: dict[JobRef, list[Array]] = {}
        for snapshot in snapshots:
            for array, own_snapshot in self._views(snapshot):
                if array.needs_reading(own_snapshot, has_nodes, snapshot.job in filling, steady):
                    due.setdefault(snapshot.job, []).append(array)

        async def read(snapshot: JobSnapshot) -> None:
            for array in due[snapshot.job]:
                await array.read(api, array.own_snapshot(snapshot))

        if due:
            await self._host.follow([snapshot for snapshot in snapshots if snapshot.job in due], read)

    def _settle_failures(self, api: Api, snapshots: Sequence[JobSnapshot]) -> None:
        """Call this after all jobs are read, since a node is judged by comparison with the other nodes."""
        views = [view for snapshot in snapshots for view in self._views(snapshot)]
        now = self._context.clock.now()
        failed = {failure: view for view in views for failure in view.array.failed_tries(view.snapshot)}
        if failed:
            running = [run for view in views for run in view.array.running_tries()]
            actions = self._judge.decide(list(failed), running, bool(self._managed.nodes.booting), now)
            for (failure, view), action in zip(failed.items(), actions, strict=True):
                _, index = failure.key
                view.array.settle(api, view.snapshot, index, action)
        self._judge.keep_only({snapshot.job for snapshot in snapshots if snapshot.slots or snapshot.submitted}, now)

    def _record_waits(self, api: Api, snapshots: Sequence[JobSnapshot]) -> None:
        now = self._context.clock.now()
        node = self._pool.node
        waits = {}
        self._at_quota = api.job_quota.is_full(now)
        self._may_create = api.job_quota.may_try(now)
        awaits_storage = self._managed.lacks_storage and self._managed.is_set_up and not self._managed.azure.pool_id
        for snapshot in snapshots:
            if awaits_storage:
                waits[snapshot.job] = _NEEDS_STORAGE
            elif not snapshot.task.base_request.fits(node):
                waits[snapshot.job] = _NEEDS_LARGER_NODES
            elif self._at_quota and self._state(snapshot) == ABSENT:
                waits[snapshot.job] = _AT_JOB_QUOTA
        for job in self._waits.keys() | waits.keys():
            if waits.get(job) is not self._waits.get(job):
                self._host.report(job, Waiting(waits.get(job)))
        self._waits = waits

    def plan(self, snapshots: Sequence[JobSnapshot], packing: Packing, can_build: bool) -> list[Assignment]:
        """`can_build` is False while tasks can't be given the pool's storage or uploads."""
        managed = self._managed
        waits = self._waits
        edits = self._assignments_for_edits(snapshots)
        snapshots = [snapshot for snapshot in snapshots if not snapshot.over and not snapshot.held]
        if waits:
            snapshots = [snapshot for snapshot in snapshots if waits.get(snapshot.job) in (None, _AT_JOB_QUOTA)]
        just_ended = {job.uid: array.just_ended for job, array in self._arrays.items()}
        counts = top_ups(
            list(map(self._within_fair_slots, snapshots)), just_ended, packing, self._pool.spec, managed.nodes.usable
        )
        takes_tasks = any(counts) and can_build and managed.takes_tasks
        assignments = list(edits.values())
        for snapshot, count in zip(snapshots, counts, strict=True):
            assignment = self._assign(snapshot, count, takes_tasks)
            if assignment and assignment.job not in edits:
                assignments.append(assignment)
        return assignments

    def _most_submitted_in_fairness(self, snapshot: JobSnapshot) -> float:
        array = self._arrays.get(snapshot.job)
        return most_submitted_in_fairness(snapshot, array.just_ended if array else 0, self._context.pace.poll)

    def _within_fair_slots(self, snapshot: JobSnapshot) -> JobSnapshot:
        """Azure fills any gap with a task that fits, so a long queue of small tasks would starve another owner's."""
        if math.isinf(snapshot.fair_slots):
            return snapshot
        room = self._most_submitted_in_fairness(snapshot) - len(snapshot.submitted)
        return snapshot._replace(free_slots=int(max(0, min(snapshot.free_slots, room))))

    def _assignments_for_edits(self, snapshots: Sequence[JobSnapshot]) -> dict[JobRef, Assignment]:
        storage = self._pool.spec.storage
        assignments = {}
        for snapshot in snapshots:
            if snapshot.over or snapshot.stale:
                continue
            if changed := provider_state.after_edit(snapshot, storage, self._must_shed(snapshot)):
                assignments[snapshot.job] = Assignment(snapshot.job, provider_state=changed)
        return assignments

    def _max_running(self, snapshot: JobSnapshot) -> float:
        """Return the current Batch job's limit: the job's own, less the tries that superseded Batch jobs still run."""
        max_running = snapshot.max_running
        if math.isfinite(snapshot.fair_slots):
            fair = max(len(snapshot.running), self._most_submitted_in_fairness(snapshot))
            # Shortening a queue takes a new Batch job. A few tasks too many aren't worth that, except under a cap,
            # or for a job that may run none.
            is_strict = snapshot.affordable_dedicated < len(snapshot.submitted) or not fair
            max_running = min(max_running, fair if is_strict else math.ceil(fair * _EXCESS_TOLERATED) + 1)
        if not self._superseded:
            return max_running
        generation = provider_state.generation(snapshot.provider_state)
        current = provider_state.for_generation(snapshot, generation).submitted
        return max(0, max_running - sum(index not in current for index in snapshot.running))

    def _must_shed(self, snapshot: JobSnapshot) -> bool:
        """Whether to shorten the job's queue by superseding its Batch job.

        A Batch job that was merely disabled would start nothing more until its running tasks had ended.
        """
        if not snapshot.may_hand_back_tasks and math.isinf(snapshot.fair_slots):
            return False
        array = self._arrays.get(snapshot.job)
        if array is None or not array.has_running_tasks:
            return False
        return array.holds_too_many(array.own_snapshot(snapshot), self._max_running(snapshot))

    def _assign(self, snapshot: JobSnapshot, count: int, takes_tasks: bool) -> Assignment | None:
        state = self._state(snapshot)
        if snapshot.stale:
            return None
        if state == "completed":
            # A completed Batch job takes no tasks. It keeps their output, so it is replaced only when there is work.
            return Assignment(snapshot.job) if snapshot.slots or snapshot.submitted else None
        if state == ABSENT and count and self._may_create:
            # Assign no tasks while creating the Batch job may fail: giving them back costs two status writes each time.
            array = self._arrays.get(snapshot.job)
            if self._at_quota or (array and array.creation_failed) or not takes_tasks:
                return Assignment(snapshot.job)
        elif not (state == "active" and count and takes_tasks):
            return None
        tasks = first(snapshot.next_due(snapshot.ready), count)
        return Assignment(snapshot.job, tasks, provider_state.after_adding(snapshot, tasks, self._pool.spec.storage))

    def _desired_jobs(self, snapshots: Sequence[JobSnapshot]) -> dict[JobRef, DesiredJob]:
        """Return the desired settings for each job that has a Batch job, or is about to get one."""
        chosen = [snapshot for snapshot in snapshots if snapshot.job in self._arrays and not snapshot.over]
        priorities = batch_priorities(chosen)
        emptying = self._managed.is_emptying
        desired_jobs = {}
        for snapshot in chosen:
            max_running = 0 if emptying else self._max_running(snapshot)
            job_marks = self._marks | marks.of_run(snapshot.job)
            desired_jobs[snapshot.job] = DesiredJob(priorities[snapshot.job.uid], job_marks, max_running)
        return desired_jobs

    async def create_jobs(
        self, api: Api, snapshots: Sequence[JobSnapshot], assignments: Sequence[Assignment]
    ) -> Cause | None:
        """Create the missing Batch jobs a few at a time, until the quota refuses one. Return the first error if any."""
        assigned = {assignment.job for assignment in assignments}
        quota = api.job_quota
        for snapshot in snapshots:
            if snapshot.job in assigned and snapshot.job in self._arrays:
                # The job's assignment may have superseded its Batch job.
                self._array(snapshot)
        wanted = [snapshot for snapshot in snapshots if snapshot.job in assigned and self._state(snapshot) == ABSENT]
        if not wanted:
            return None
        arrays = {snapshot.job: self._array(snapshot, ABSENT) for snapshot in wanted}
        desired_jobs = self._desired_jobs(snapshots)
        failures: dict[str, Cause] = {}
        has_storage = self._pool.spec.storage is not None

        async def create(snapshot: JobSnapshot) -> None:
            await arrays[snapshot.job].create(api, snapshot, self._managed.id, desired_jobs[snapshot.job], has_storage)

        wanted = [snapshot for snapshot in wanted if not snapshot.over]
        at_once = 1 if self._at_quota else CALLS_AT_ONCE
        while wanted:
            batch = wanted[:at_once]
            wanted = wanted[at_once:]
            failures |= await self._host.carry_out(batch, create)
            if any(arrays[snapshot.job].creation_failed and self._state(snapshot) == ABSENT for snapshot in batch):
                quota.record_refusal(self._context.clock.now())
                break
            if not wanted:
                quota.record_all_created()
            at_once = min(2 * at_once, CALLS_AT_ONCE)
        self._record_waits(api, snapshots)
        return next(iter(failures.values()), None)

    async def feed(
        self, api: Api, snapshots: Sequence[JobSnapshot], assignments: Sequence[Assignment], builder: TaskBuilder | None
    ) -> None:
        """Carry out the assignments, and reconcile each Batch job. Without a `builder`, no tasks are added."""
        arrays = self._arrays
        desired_jobs = self._desired_jobs(snapshots)
        assigned = {assignment.job: assignment.tasks for assignment in assignments}

        async def act(snapshot: JobSnapshot) -> None:
            array = arrays[snapshot.job]
            tasks = assigned.get(snapshot.job, NO_INDEXES)
            state = array.batch_job.state
            if tasks:
                await self._submit(api, array, array.own_snapshot(snapshot), tasks, builder)
            elif snapshot.job in assigned and state == "completed":
                await array.batch_job.delete(api)
            elif snapshot.job in assigned and state == "active" and builder and self._managed.takes_tasks:
                # The job has just got its Batch job, and its tasks come with the next pass.
                self._host.wake()
            latest = self._host.snapshot(snapshot.job) or snapshot
            await array.adjust(api, array.own_snapshot(latest), desired_jobs[snapshot.job])

        def is_due(snapshot: JobSnapshot) -> bool:
            job = snapshot.job
            if (desired := desired_jobs.get(job)) is None or snapshot.stale:
                return False
            if arrays[job].batch_job.state in (ABSENT, UNKNOWN):
                if assigned.get(job):
                    self._host.report(job, Returned(assigned[job]))
                return False
            return job in assigned or arrays[job].needs_adjusting(api, arrays[job].own_snapshot(snapshot), desired)

        if due := [snapshot for snapshot in snapshots if is_due(snapshot)]:
            await self._host.carry_out(due, act)
        if self._superseded:
            edited = [
                snapshot
                for snapshot in self._host.snapshots()
                if provider_state.superseded(snapshot.provider_state) and not snapshot.stale and not snapshot.over
            ]
            await self._host.carry_out(edited, partial(self._wind_down, api))
        self._filling = {assignment.job for assignment in assignments if len(assignment.tasks) >= TASKS_A_PASS}
        if sum(map(len, assigned.values())) >= TASKS_A_PASS:
            self._host.wake()

    async def _wind_down(self, api: Api, snapshot: JobSnapshot) -> None:
        for array in self._superseded_arrays(snapshot):
            has_ended = await array.wind_down(api, array.own_snapshot(snapshot))
            if has_ended and (latest := self._host.snapshot(snapshot.job)):
                changed = provider_state.without(latest.provider_state, array.generation)
                self._host.report(snapshot.job, ProviderStateChanged(changed))

    async def _submit(
        self, api: Api, array: Array, snapshot: JobSnapshot, tasks: AbstractBitMap, builder: TaskBuilder | None
    ) -> None:
        # The pool may have changed since the job was checked.
        if builder and (cause := support.refusal(snapshot.task, builder.features)):
            self._host.report(snapshot.job, Returned(tasks), Refused(cause))
        elif snapshot.held or not builder or not self._managed.takes_tasks or array.batch_job.state != "active":
            self._host.report(snapshot.job, Returned(tasks))
        else:
            await array.submit(api, snapshot, tasks, builder)

    async def stop(self, api: Api, snapshot: JobSnapshot) -> bool:
        stopped = []
        for array, own_snapshot in self._views(snapshot):
            if array.batch_job.is_changing:
                array.batch_job.record_listing(api, await api.jobs(SHORT_AGE))
            stopped.append(await array.stop(api, own_snapshot))
        return all(stopped)
