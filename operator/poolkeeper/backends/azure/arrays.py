"""All of one pool's arrays: which get a Batch job, which get tasks, and which wait."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from pyroaring import AbstractBitMap

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.backends.accounts import CALLS_AT_ONCE
from poolkeeper.backends.azure import ids, marks, note, support
from poolkeeper.backends.azure.account import SHORT_AGE, USUAL_AGE, Api
from poolkeeper.backends.azure.array import Array, Wish
from poolkeeper.backends.azure.batch_job import ABSENT, UNKNOWN, BatchJobHandle
from poolkeeper.backends.azure.client import JobSummary
from poolkeeper.backends.azure.managed_pool import ManagedPool
from poolkeeper.backends.azure.submission import TASKS_A_PASS, batch_priorities, top_ups
from poolkeeper.backends.azure.task_body import TaskBuilder
from poolkeeper.backends.kind import Ports
from poolkeeper.backends.protocol import Host
from poolkeeper.jobs.facts import Noted, Refused, Returned, Waiting
from poolkeeper.jobs.indexes import NO_INDEXES, first
from poolkeeper.jobs.offer import Claim, JobRef, Offer
from poolkeeper.jobs.pool import Pool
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
    offer: Offer


class Arrays:
    def __init__(self, pool: Pool, managed: ManagedPool, host: Host, ports: Ports) -> None:
        self._pool, self._managed, self._host, self._ports = pool, managed, host, ports
        self._judge = managed.quarantine.judge
        self._marks = marks.of_installation(ports.installation, pool.namespace)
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

    def _array(self, offer: Offer, state_if_new: str = UNKNOWN) -> Array:
        """The one that gets the job's new tasks."""
        job, generation = offer.job, note.generation(offer.note)
        array = self._arrays.get(job)
        if array is None or array.generation != generation:
            if array:
                self._superseded[job, array.generation] = array
            array = self._arrays[job] = self._new_array(job, generation, state_if_new)
        return array

    def _new_array(self, job: JobRef, generation: int, state: str) -> Array:
        job_id = ids.job_id(job.uid, self._pool.uid, job.rerun, generation)
        batch_job = BatchJobHandle(job_id, job.began, state, self._ports.clock)
        return Array(job, generation, batch_job, self._managed, self._host, self._ports)

    def _superseded_arrays(self, offer: Offer) -> list[Array]:
        job, arrays = offer.job, []
        for generation in note.superseded(offer.note):
            if (job, generation) not in self._superseded:
                self._superseded[job, generation] = self._new_array(job, generation, UNKNOWN)
            arrays.append(self._superseded[job, generation])
        return arrays

    def _parts(self, offer: Offer) -> list[_Part]:
        return [_Part(array, array.part(offer)) for array in (self._array(offer), *self._superseded_arrays(offer))]

    def _state(self, offer: Offer) -> str:
        array = self._arrays.get(offer.job)
        return array.batch_job.state if array else ABSENT

    async def observe(self, api: Api, offers: Sequence[Offer]) -> list[JobSummary]:
        """Returns the pool's active Batch jobs that are not ours."""
        shared = [offer for offer in offers if offer.has_share]
        self._arrays = {offer.job: self._array(offer) for offer in shared}
        superseded = [array for offer in shared for array in self._superseded_arrays(offer)]
        self._superseded = {(array.job, array.generation): array for array in superseded}
        arrays = [*self._arrays.values(), *self._superseded.values()]
        listing = await api.jobs(SHORT_AGE if any(array.batch_job.is_changing for array in arrays) else USUAL_AGE)
        for array in arrays:
            array.batch_job.note_listing(api, listing)
        await self._read(api, shared)
        for array in arrays:
            array.report_if_taken()
        self._settle_failures(api, shared)
        self._note_waits(api, offers)
        ours = {array.batch_job.id for array in arrays}
        return [job for job in listing.active_by_pool.get(self._managed.id.lower(), ()) if job.id not in ours]

    async def _read(self, api: Api, offers: Sequence[Offer]) -> None:
        nodes, steady = self._managed.nodes, self._ports.clock.steady()
        has_nodes = bool(nodes.usable or nodes.spot.draining or nodes.dedicated.draining)
        filling, self._filling = self._filling, set()
        due: dict[JobRef, list[Array]] = {}
        for offer in offers:
            for array, part in self._parts(offer):
                if array.needs_reading(part, has_nodes, offer.job in filling, steady):
                    due.setdefault(offer.job, []).append(array)

        async def read(offer: Offer) -> None:
            for array in due[offer.job]:
                await array.read(api, array.part(offer))

        if due:
            await self._host.follow([offer for offer in offers if offer.job in due], read)

    def _settle_failures(self, api: Api, offers: Sequence[Offer]) -> None:
        """Once all jobs are read, since a node is judged by what the others do."""
        parts, now = [part for offer in offers for part in self._parts(offer)], self._ports.clock.now()
        if failed := {each: part for part in parts for each in part.array.failed_tries(part.offer)}:
            running = [run for part in parts for run in part.array.running_tries()]
            rulings = self._judge.rule(list(failed), running, bool(self._managed.nodes.booting), now)
            for (failure, part), ruling in zip(failed.items(), rulings, strict=True):
                _, index = failure.key
                part.array.settle(api, part.offer, index, ruling)
        self._judge.keep_only({offer.job for offer in offers if offer.slots or offer.submitted}, now)

    def _note_waits(self, api: Api, offers: Sequence[Offer]) -> None:
        now, node, waits = self._ports.clock.now(), self._pool.node, {}
        self._at_quota, self._may_create = api.job_quota.is_full(now), api.job_quota.may_try(now)
        awaits_storage = self._managed.lacks_storage and self._managed.is_set_up and not self._managed.azure.pool_id
        for offer in offers:
            if awaits_storage:
                waits[offer.job] = _NEEDS_STORAGE
            elif not offer.task.base_request.fits(node):
                waits[offer.job] = _NEEDS_LARGER_NODES
            elif self._at_quota and self._state(offer) == ABSENT:
                waits[offer.job] = _AT_JOB_QUOTA
        for job in self._waits.keys() | waits.keys():
            if waits.get(job) is not self._waits.get(job):
                self._host.report(job, Waiting(waits.get(job)))
        self._waits = waits

    def plan(self, offers: Sequence[Offer], packing: Packing, can_build: bool) -> list[Claim]:
        """`can_build`: tasks can be given all that the pool promises them."""
        managed, waits = self._managed, self._waits
        edits = self._claims_for_edits(offers)
        offers = [offer for offer in offers if not offer.over and not offer.held]
        offers = [offer for offer in offers if waits.get(offer.job) in (None, _AT_JOB_QUOTA)] if waits else offers
        just_ended = {job.uid: array.just_ended for job, array in self._arrays.items()}
        counts = top_ups(offers, just_ended, packing, self._pool.spec, managed.nodes.usable)
        takes_tasks = any(counts) and can_build and managed.takes_tasks
        claims = (self._claim(offer, count, takes_tasks) for offer, count in zip(offers, counts, strict=True))
        return [*edits.values(), *(claim for claim in claims if claim and claim.job not in edits)]

    def _claims_for_edits(self, offers: Sequence[Offer]) -> dict[JobRef, Claim]:
        storage = self._pool.spec.storage
        current = (offer for offer in offers if not offer.over and not offer.stale)
        notes = {offer.job: note.after_edit(offer, storage, self._must_shed(offer)) for offer in current}
        return {job: Claim(job, note=changed) for job, changed in notes.items() if changed}

    def _width(self, offer: Offer) -> float:
        """For the current Batch job, beside the tries that superseded ones still run."""
        if not self._superseded:
            return offer.width
        current = note.part(offer, note.generation(offer.note)).submitted
        return max(0, offer.width - sum(index not in current for index in offer.running))

    def _must_shed(self, offer: Offer) -> bool:
        """Disabling the Batch job would start nothing more until its running tasks have ended."""
        array = self._arrays.get(offer.job) if offer.spec.is_rationed else None
        return bool(array and array.has_running_tasks and array.holds_too_many(array.part(offer), self._width(offer)))

    def _claim(self, offer: Offer, count: int, takes_tasks: bool) -> Claim | None:
        state = self._state(offer)
        if offer.stale:
            return None
        if state == "completed":
            # An ended job takes no tasks. Until it has to be replaced, it keeps the output of those that ran.
            return Claim(offer.job) if offer.slots or offer.submitted else None
        if state == ABSENT and count and self._may_create:
            # While creating the Batch job may fail, claim no tasks: giving them back costs two status writes a try.
            array = self._arrays.get(offer.job)
            if self._at_quota or (array and array.creation_failed) or not takes_tasks:
                return Claim(offer.job)
        elif not (state == "active" and count and takes_tasks):
            return None
        tasks = first(offer.next_due(offer.ready), count)
        return Claim(offer.job, tasks, note.after_adding(offer, tasks, self._pool.spec.storage))

    def _wishes(self, offers: Sequence[Offer]) -> dict[JobRef, Wish]:
        """For the jobs that have a Batch job or are about to."""
        chosen = [offer for offer in offers if offer.job in self._arrays and not offer.over]
        priorities, emptying = batch_priorities(chosen), self._managed.is_emptying
        wishes = {}
        for offer in chosen:
            width = 0 if emptying else self._width(offer)
            wishes[offer.job] = Wish(priorities[offer.job.uid], self._marks | marks.of_run(offer.job), width)
        return wishes

    async def create_jobs(self, api: Api, offers: Sequence[Offer], claims: Sequence[Claim]) -> Cause | None:
        """A few at a time, and only up to the first that the quota refuses. Returns a failure, if there was one."""
        claimed, quota = {claim.job for claim in claims}, api.job_quota
        for offer in offers:
            if offer.job in claimed and offer.job in self._arrays:
                # Its claim may have superseded its Batch job.
                self._array(offer)
        wanted = [offer for offer in offers if offer.job in claimed and self._state(offer) == ABSENT]
        if not wanted:
            return None
        arrays = {offer.job: self._array(offer, ABSENT) for offer in wanted}
        wishes = self._wishes(offers)
        failures: dict[str, Cause] = {}
        has_storage = self._pool.spec.storage is not None

        async def create(offer: Offer) -> None:
            await arrays[offer.job].create(api, offer, self._managed.id, wishes[offer.job], has_storage)

        wanted, at_once = [offer for offer in wanted if not offer.over], 1 if self._at_quota else CALLS_AT_ONCE
        while wanted:
            batch, wanted = wanted[:at_once], wanted[at_once:]
            failures |= await self._host.carry_out(batch, create)
            if any(arrays[offer.job].creation_failed and self._state(offer) == ABSENT for offer in batch):
                quota.refused(self._ports.clock.now())
                break
            if not wanted:
                quota.took_all()
            at_once = min(2 * at_once, CALLS_AT_ONCE)
        self._note_waits(api, offers)
        return next(iter(failures.values()), None)

    async def feed(
        self, api: Api, offers: Sequence[Offer], claims: Sequence[Claim], builder: TaskBuilder | None
    ) -> None:
        """Carry out the claims, and bring each Batch job in line with its ArrayJob. No `builder`, no new tasks."""
        arrays, wishes = self._arrays, self._wishes(offers)
        claimed = {claim.job: claim.tasks for claim in claims}

        async def act(offer: Offer) -> None:
            array, tasks = arrays[offer.job], claimed.get(offer.job, NO_INDEXES)
            if tasks:
                await self._submit(api, array, array.part(offer), tasks, builder)
            elif offer.job in claimed and array.batch_job.state == "completed":
                await array.batch_job.delete(api)
            elif offer.job in claimed and array.batch_job.state == "active" and builder and self._managed.takes_tasks:
                # It has just got its Batch job, and its tasks come with the next pass.
                self._host.wake()
            await array.adjust(api, array.part(self._host.offer(offer.job) or offer), wishes[offer.job])

        def is_due(offer: Offer) -> bool:
            job = offer.job
            if (wish := wishes.get(job)) is None or offer.stale:
                return False
            if arrays[job].batch_job.state in (ABSENT, UNKNOWN):
                if claimed.get(job):
                    self._host.report(job, Returned(claimed[job]))
                return False
            return job in claimed or arrays[job].needs_adjusting(api, arrays[job].part(offer), wish)

        if due := [offer for offer in offers if is_due(offer)]:
            await self._host.carry_out(due, act)
        if self._superseded:
            edited = [offer for offer in self._host.offers() if note.superseded(offer.note)]
            await self._host.carry_out(
                [offer for offer in edited if not offer.stale and not offer.over], partial(self._wind_down, api)
            )
        self._filling = {claim.job for claim in claims if len(claim.tasks) >= TASKS_A_PASS}
        if sum(map(len, claimed.values())) >= TASKS_A_PASS:
            self._host.wake()

    async def _wind_down(self, api: Api, offer: Offer) -> None:
        for array in self._superseded_arrays(offer):
            if await array.wind_down(api, array.part(offer)) and (latest := self._host.offer(offer.job)):
                self._host.report(offer.job, Noted(note.without(latest.note, array.generation)))

    async def _submit(
        self, api: Api, array: Array, offer: Offer, tasks: AbstractBitMap, builder: TaskBuilder | None
    ) -> None:
        # The pool may have changed since the job was checked.
        if builder and (refusal := support.refusal(offer.task, builder.equipment)):
            self._host.report(offer.job, Returned(tasks), Refused(refusal))
        elif offer.held or not builder or not self._managed.takes_tasks or array.batch_job.state != "active":
            self._host.report(offer.job, Returned(tasks))
        else:
            await array.submit(api, offer, tasks, builder)

    async def stop(self, api: Api, offer: Offer) -> bool:
        stopped = []
        for array, part in self._parts(offer):
            if array.batch_job.is_changing:
                array.batch_job.note_listing(api, await api.jobs(SHORT_AGE))
            stopped.append(await array.stop(api, part))
        return all(stopped)
