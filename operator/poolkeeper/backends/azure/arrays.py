"""All of one pool's arrays: which get a Batch job, which get tasks, and which wait."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from pyroaring import AbstractBitMap

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.backends.accounts import CALLS_AT_ONCE
from poolkeeper.backends.azure import ids, marks, provider_state, support
from poolkeeper.backends.azure.account import SHORT_AGE, USUAL_AGE, Api
from poolkeeper.backends.azure.array import Array, Wish
from poolkeeper.backends.azure.batch_job import ABSENT, UNKNOWN, BatchJobHandle
from poolkeeper.backends.azure.client import JobSummary
from poolkeeper.backends.azure.managed_pool import ManagedPool
from poolkeeper.backends.azure.submission import TASKS_A_PASS, batch_priorities, top_ups
from poolkeeper.backends.azure.task_body import TaskBuilder
from poolkeeper.backends.protocol import Host
from poolkeeper.backends.provider import Context
from poolkeeper.jobs.indexes import NO_INDEXES, first
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import Assignment, JobRef, JobSnapshot
from poolkeeper.jobs.task_events import ProviderStateChanged, Refused, Returned, Waiting
from poolkeeper.planning.packing import Packing

_AT_JOB_QUOTA = Cause(Reason.WAITING_FOR_QUOTA, "the account has all the active Batch jobs it may have")
_NEEDS_LARGER_NODES = Cause(
    Reason.POOL_UPDATE_PENDING, "a task needs the pool's new vmSize, which applies once the pool is empty"
)
_NEEDS_STORAGE = Cause(
    Reason.POOL_UPDATE_PENDING, "the pool's nodes don't have its storage yet, which is mounted once the pool is empty"
)


class _Part(NamedTuple):
    array: Array
    # With only that array's tasks.
    snapshot: JobSnapshot


class Arrays:
    def __init__(self, pool: Pool, managed: ManagedPool, host: Host, context: Context) -> None:
        self._pool, self._managed, self._host, self._context = pool, managed, host, context
        self._judge = managed.quarantine.judge
        self._marks = marks.of_installation(context.installation, pool.namespace)
        # For the jobs that may have a Batch job.
        self._arrays: dict[JobRef, Array] = {}
        # By job and generation, those that an edit has superseded.
        self._superseded: dict[tuple[JobRef, int], Array] = {}
        # The jobs that got as many tasks in the last pass as a pass may add.
        self._filling: set[JobRef] = set()
        self._waits: dict[JobRef, Cause] = {}
        # The account's job quota, as of the last look.
        self._at_quota, self._may_create = False, True

    @property
    def blocked(self) -> set[str]:
        return {job.uid for job in self._waits}

    def _array(self, snapshot: JobSnapshot, state_if_new: str = UNKNOWN) -> Array:
        """The one that gets the job's new tasks."""
        job, generation = snapshot.job, provider_state.generation(snapshot.provider_state)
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
        job, arrays = snapshot.job, []
        for generation in provider_state.superseded(snapshot.provider_state):
            if (job, generation) not in self._superseded:
                self._superseded[job, generation] = self._new_array(job, generation, UNKNOWN)
            arrays.append(self._superseded[job, generation])
        return arrays

    def _parts(self, snapshot: JobSnapshot) -> list[_Part]:
        return [
            _Part(array, array.part(snapshot)) for array in (self._array(snapshot), *self._superseded_arrays(snapshot))
        ]

    def _state(self, snapshot: JobSnapshot) -> str:
        array = self._arrays.get(snapshot.job)
        return array.batch_job.state if array else ABSENT

    async def observe(self, api: Api, snapshots: Sequence[JobSnapshot]) -> list[JobSummary]:
        """Returns the pool's active Batch jobs that are not ours."""
        shared = [snapshot for snapshot in snapshots if snapshot.has_share]
        self._arrays = {snapshot.job: self._array(snapshot) for snapshot in shared}
        superseded = [array for snapshot in shared for array in self._superseded_arrays(snapshot)]
        self._superseded = {(array.job, array.generation): array for array in superseded}
        arrays = [*self._arrays.values(), *self._superseded.values()]
        listing = await api.jobs(SHORT_AGE if any(array.batch_job.is_changing for array in arrays) else USUAL_AGE)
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
        nodes, steady = self._managed.nodes, self._context.clock.steady()
        has_nodes = bool(nodes.usable or nodes.spot.draining or nodes.dedicated.draining)
        filling, self._filling = self._filling, set()
        due: dict[JobRef, list[Array]] = {}
        for snapshot in snapshots:
            for array, part in self._parts(snapshot):
                if array.needs_reading(part, has_nodes, snapshot.job in filling, steady):
                    due.setdefault(snapshot.job, []).append(array)

        async def read(snapshot: JobSnapshot) -> None:
            for array in due[snapshot.job]:
                await array.read(api, array.part(snapshot))

        if due:
            await self._host.follow([snapshot for snapshot in snapshots if snapshot.job in due], read)

    def _settle_failures(self, api: Api, snapshots: Sequence[JobSnapshot]) -> None:
        """Once all jobs are read, since a node is judged by what the others do."""
        parts, now = [part for snapshot in snapshots for part in self._parts(snapshot)], self._context.clock.now()
        if failed := {each: part for part in parts for each in part.array.failed_tries(part.snapshot)}:
            running = [run for part in parts for run in part.array.running_tries()]
            rulings = self._judge.rule(list(failed), running, bool(self._managed.nodes.booting), now)
            for (failure, part), ruling in zip(failed.items(), rulings, strict=True):
                _, index = failure.key
                part.array.settle(api, part.snapshot, index, ruling)
        self._judge.keep_only({snapshot.job for snapshot in snapshots if snapshot.slots or snapshot.submitted}, now)

    def _record_waits(self, api: Api, snapshots: Sequence[JobSnapshot]) -> None:
        now, node, waits = self._context.clock.now(), self._pool.node, {}
        self._at_quota, self._may_create = api.job_quota.is_full(now), api.job_quota.may_try(now)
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
        """`can_build`: tasks can be given all that the pool promises them."""
        managed, waits = self._managed, self._waits
        edits = self._assignments_for_edits(snapshots)
        snapshots = [snapshot for snapshot in snapshots if not snapshot.over and not snapshot.held]
        snapshots = (
            [snapshot for snapshot in snapshots if waits.get(snapshot.job) in (None, _AT_JOB_QUOTA)]
            if waits
            else snapshots
        )
        just_ended = {job.uid: array.just_ended for job, array in self._arrays.items()}
        counts = top_ups(snapshots, just_ended, packing, self._pool.spec, managed.nodes.usable)
        takes_tasks = any(counts) and can_build and managed.takes_tasks
        assignments = (
            self._assign(snapshot, count, takes_tasks) for snapshot, count in zip(snapshots, counts, strict=True)
        )
        return [
            *edits.values(),
            *(assignment for assignment in assignments if assignment and assignment.job not in edits),
        ]

    def _assignments_for_edits(self, snapshots: Sequence[JobSnapshot]) -> dict[JobRef, Assignment]:
        storage = self._pool.spec.storage
        current = (snapshot for snapshot in snapshots if not snapshot.over and not snapshot.stale)
        notes = {
            snapshot.job: provider_state.after_edit(snapshot, storage, self._must_shed(snapshot))
            for snapshot in current
        }
        return {job: Assignment(job, provider_state=changed) for job, changed in notes.items() if changed}

    def _width(self, snapshot: JobSnapshot) -> float:
        """For the current Batch job, beside the tries that superseded ones still run."""
        if not self._superseded:
            return snapshot.max_running
        current = provider_state.part(snapshot, provider_state.generation(snapshot.provider_state)).submitted
        return max(0, snapshot.max_running - sum(index not in current for index in snapshot.running))

    def _must_shed(self, snapshot: JobSnapshot) -> bool:
        """Disabling the Batch job would start nothing more until its running tasks have ended."""
        array = self._arrays.get(snapshot.job) if snapshot.spec.is_rationed else None
        return bool(
            array and array.has_running_tasks and array.holds_too_many(array.part(snapshot), self._width(snapshot))
        )

    def _assign(self, snapshot: JobSnapshot, count: int, takes_tasks: bool) -> Assignment | None:
        state = self._state(snapshot)
        if snapshot.stale:
            return None
        if state == "completed":
            # An ended job takes no tasks. Until it has to be replaced, it keeps the output of those that ran.
            return Assignment(snapshot.job) if snapshot.slots or snapshot.submitted else None
        if state == ABSENT and count and self._may_create:
            # While creating the Batch job may fail, claim no tasks: giving them back costs two status writes a try.
            array = self._arrays.get(snapshot.job)
            if self._at_quota or (array and array.creation_failed) or not takes_tasks:
                return Assignment(snapshot.job)
        elif not (state == "active" and count and takes_tasks):
            return None
        tasks = first(snapshot.next_due(snapshot.ready), count)
        return Assignment(snapshot.job, tasks, provider_state.after_adding(snapshot, tasks, self._pool.spec.storage))

    def _wishes(self, snapshots: Sequence[JobSnapshot]) -> dict[JobRef, Wish]:
        """For the jobs that have a Batch job or are about to."""
        chosen = [snapshot for snapshot in snapshots if snapshot.job in self._arrays and not snapshot.over]
        priorities, emptying = batch_priorities(chosen), self._managed.is_emptying
        wishes = {}
        for snapshot in chosen:
            max_running = 0 if emptying else self._width(snapshot)
            wishes[snapshot.job] = Wish(
                priorities[snapshot.job.uid], self._marks | marks.of_run(snapshot.job), max_running
            )
        return wishes

    async def create_jobs(
        self, api: Api, snapshots: Sequence[JobSnapshot], assignments: Sequence[Assignment]
    ) -> Cause | None:
        """A few at a time, and only up to the first that the quota refuses. Returns a failure, if there was one."""
        assigned, quota = {assignment.job for assignment in assignments}, api.job_quota
        for snapshot in snapshots:
            if snapshot.job in assigned and snapshot.job in self._arrays:
                # Its claim may have superseded its Batch job.
                self._array(snapshot)
        wanted = [snapshot for snapshot in snapshots if snapshot.job in assigned and self._state(snapshot) == ABSENT]
        if not wanted:
            return None
        arrays = {snapshot.job: self._array(snapshot, ABSENT) for snapshot in wanted}
        wishes = self._wishes(snapshots)
        failures: dict[str, Cause] = {}
        has_storage = self._pool.spec.storage is not None

        async def create(snapshot: JobSnapshot) -> None:
            await arrays[snapshot.job].create(api, snapshot, self._managed.id, wishes[snapshot.job], has_storage)

        wanted, at_once = [snapshot for snapshot in wanted if not snapshot.over], 1 if self._at_quota else CALLS_AT_ONCE
        while wanted:
            batch, wanted = wanted[:at_once], wanted[at_once:]
            failures |= await self._host.carry_out(batch, create)
            if any(arrays[snapshot.job].creation_failed and self._state(snapshot) == ABSENT for snapshot in batch):
                quota.refused(self._context.clock.now())
                break
            if not wanted:
                quota.took_all()
            at_once = min(2 * at_once, CALLS_AT_ONCE)
        self._record_waits(api, snapshots)
        return next(iter(failures.values()), None)

    async def feed(
        self, api: Api, snapshots: Sequence[JobSnapshot], assignments: Sequence[Assignment], builder: TaskBuilder | None
    ) -> None:
        """Carry out the claims, and bring each Batch job in line with its ArrayJob. No `builder`, no new tasks."""
        arrays, wishes = self._arrays, self._wishes(snapshots)
        assigned = {assignment.job: assignment.tasks for assignment in assignments}

        async def act(snapshot: JobSnapshot) -> None:
            array, tasks = arrays[snapshot.job], assigned.get(snapshot.job, NO_INDEXES)
            if tasks:
                await self._submit(api, array, array.part(snapshot), tasks, builder)
            elif snapshot.job in assigned and array.batch_job.state == "completed":
                await array.batch_job.delete(api)
            elif (
                snapshot.job in assigned and array.batch_job.state == "active" and builder and self._managed.takes_tasks
            ):
                # It has just got its Batch job, and its tasks come with the next pass.
                self._host.wake()
            await array.adjust(api, array.part(self._host.snapshot(snapshot.job) or snapshot), wishes[snapshot.job])

        def is_due(snapshot: JobSnapshot) -> bool:
            job = snapshot.job
            if (wish := wishes.get(job)) is None or snapshot.stale:
                return False
            if arrays[job].batch_job.state in (ABSENT, UNKNOWN):
                if assigned.get(job):
                    self._host.report(job, Returned(assigned[job]))
                return False
            return job in assigned or arrays[job].needs_adjusting(api, arrays[job].part(snapshot), wish)

        if due := [snapshot for snapshot in snapshots if is_due(snapshot)]:
            await self._host.carry_out(due, act)
        if self._superseded:
            edited = [
                snapshot for snapshot in self._host.snapshots() if provider_state.superseded(snapshot.provider_state)
            ]
            await self._host.carry_out(
                [snapshot for snapshot in edited if not snapshot.stale and not snapshot.over],
                partial(self._wind_down, api),
            )
        self._filling = {assignment.job for assignment in assignments if len(assignment.tasks) >= TASKS_A_PASS}
        if sum(map(len, assigned.values())) >= TASKS_A_PASS:
            self._host.wake()

    async def _wind_down(self, api: Api, snapshot: JobSnapshot) -> None:
        for array in self._superseded_arrays(snapshot):
            if await array.wind_down(api, array.part(snapshot)) and (latest := self._host.snapshot(snapshot.job)):
                self._host.report(
                    snapshot.job, ProviderStateChanged(provider_state.without(latest.provider_state, array.generation))
                )

    async def _submit(
        self, api: Api, array: Array, snapshot: JobSnapshot, tasks: AbstractBitMap, builder: TaskBuilder | None
    ) -> None:
        # The pool may have changed since the job was checked.
        if builder and (refusal := support.refusal(snapshot.task, builder.equipment)):
            self._host.report(snapshot.job, Returned(tasks), Refused(refusal))
        elif snapshot.held or not builder or not self._managed.takes_tasks or array.batch_job.state != "active":
            self._host.report(snapshot.job, Returned(tasks))
        else:
            await array.submit(api, snapshot, tasks, builder)

    async def stop(self, api: Api, snapshot: JobSnapshot) -> bool:
        stopped = []
        for array, part in self._parts(snapshot):
            if array.batch_job.is_changing:
                array.batch_job.record_listing(api, await api.jobs(SHORT_AGE))
            stopped.append(await array.stop(api, part))
        return all(stopped)
