"""Runs a pool and its jobs on Azure Batch."""

import contextlib
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.api.units import Resources
from poolkeeper.backends.accounts import SharedRead
from poolkeeper.backends.azure import (
    array,
    history,
    ids,
    log_tails,
    pool_body,
    provider_state,
    sizing,
    storage,
    support,
    uploads,
)
from poolkeeper.backends.azure.account import USUAL_AGE, AccountAccess, Api
from poolkeeper.backends.azure.archive_reader import storage_credentials
from poolkeeper.backends.azure.arrays import Arrays
from poolkeeper.backends.azure.client import JobSummary
from poolkeeper.backends.azure.core_quota import CoreQuota, PoolDemand
from poolkeeper.backends.azure.managed_pool import ManagedPool
from poolkeeper.backends.azure.other_clients import OtherWork, read_other_work
from poolkeeper.backends.azure.queue import Queue
from poolkeeper.backends.azure.release import release
from poolkeeper.backends.azure.submission import slots_per_task
from poolkeeper.backends.azure.task_body import TaskBuilder
from poolkeeper.backends.history import RunHistory
from poolkeeper.backends.protocol import Applied, Host
from poolkeeper.backends.provider import Context
from poolkeeper.backends.storage_files import StorageFiles, WriteFile
from poolkeeper.backends.vms import needs_machine
from poolkeeper.formula.generate import advice_expiry
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import Assignment, JobRef, JobSnapshot
from poolkeeper.jobs.task import TaskSpec
from poolkeeper.jobs.task_events import EndedTry
from poolkeeper.planning.autoscaling import Target
from poolkeeper.planning.observation import Observation
from poolkeeper.planning.packing import Packing
from poolkeeper.storage import Store, open_store

_AT_QUOTA_SHARE = Cause(
    Reason.QUOTA_EXCEEDED,
    "the account's core quota is divided among namespaces, and this pool has its share; "
    "raise the quota, or the weight in the namespace's BatchQuota",
)


class AzureBackend:
    """Implements `Backend` for one pool, with a `ManagedPool` for its nodes and `Arrays` for its jobs."""

    def __init__(self, pool: Pool, host: Host, context: Context, access: AccountAccess, write: WriteFile) -> None:
        self._pool = pool
        self._host = host
        self._context = context
        self._access = access
        self._managed = ManagedPool(pool, host, context)
        self._arrays = Arrays(pool, self._managed, host, context)
        self._storage_files = StorageFiles(pool, host, context, write)
        self._other_work_read: SharedRead[OtherWork] = SharedRead()
        self._other_work = OtherWork()
        # False while the pool's storage or uploads can't be given to a task.
        self._can_build_tasks = True
        self._core_quota: CoreQuota | None = None
        self._is_held_to_share = False
        # The spot nodes that the pool wants and leaves to other namespaces.
        self._spot_left_to_others = 0

    @property
    def conditions(self) -> Mapping[ConditionType, Cause]:
        if self._is_held_to_share:
            return {ConditionType.QUOTA_BLOCKED: _AT_QUOTA_SHARE} | self._managed.conditions
        return self._managed.conditions

    @property
    def _packing(self) -> Packing:
        return Packing(self._pool.node, slots=self._managed.slots)

    async def _node_secrets(self, api: Api) -> pool_body.Secrets:
        names = pool_body.secret_names(self._pool.spec)
        secrets = {name: await self._host.secret(name, for_tasks=True) for name in names}
        for secret in secrets.values():
            hidden = (value for key, value in secret.items() if key != "accountName")
            api.login.node_secrets.update(value.removeprefix("?") for value in hidden)
        return secrets

    async def node_size(self) -> Resources:
        pool = self._pool
        managed = self._managed
        if managed.azure.pool_id and needs_machine(pool.spec) and managed.actual is None:
            # Only Azure knows the VM size of an adopted pool.
            await managed.observe(await self._access.api())
        sizing.size_nodes(pool, managed.status)
        return pool.node

    def check(self, task: TaskSpec) -> Sequence[Cause] | None:
        managed = self._managed
        actual = managed.actual if managed.azure.pool_id or managed.is_set_up else None
        if cause := storage.why_not_in_adopted_pool(self._pool.spec, actual):
            return [cause]
        features = support.PoolFeatures.of(self._pool.spec, actual)
        if cause := support.refusal(task, features):
            if not actual and managed.azure.extra_pool_fields:
                # Until the pool exists, extraPoolFields may yet give it what the task needs.
                return None
            return [cause]
        return support.warnings(task, features, bool(self._pool.spec.limit_memory))

    async def active_jobs(self) -> Collection[str]:
        api = await self._access.api()
        listing = await api.jobs(USUAL_AGE)
        return set(filter(None, map(ids.job_uid, listing.by_id)))

    async def check_history(
        self, snapshot: JobSnapshot, first_run: int, earlier_pools: Sequence[str] = ()
    ) -> RunHistory:
        api = await self._access.api()
        return await history.check(api.client, self._pool, self._host, snapshot, first_run, earlier_pools)

    async def observe(self, snapshots: Sequence[JobSnapshot]) -> Observation:
        api = await self._access.api()
        managed = self._managed
        if managed.nodes.unusable or any(snapshot.submitted for snapshot in snapshots):
            # The login must know these Secrets, to hide them in what Azure says of nodes and tasks.
            await self._node_secrets(api)
        await managed.observe(api)
        other_jobs = await self._arrays.observe(api, snapshots)
        other_work = self._other_work = await self._read_other_work(api, other_jobs)
        booked = self._with_running_tasks(other_work.booked)
        return Observation(
            self._packing,
            managed.nodes,
            booked=booked,
            spot_missing=managed.spot_missing + self._spot_left_to_others,
            foreign_nodes=other_work.needed_nodes,
            foreign_queued_cores=other_work.queued_cores,
            blocked=self._arrays.blocked,
            nodes_by_job=self._nodes_of_edited_jobs(),
            steady_since=managed.steady_since,
            kept_until=advice_expiry(managed.status.formula or ""),
        )

    def _nodes_of_edited_jobs(self) -> dict[str, float]:
        """A task that was running when its job's resources were edited keeps the size that it had."""
        nodes_by_job = {}
        for snapshot in self._host.snapshots():
            if not snapshot.running:
                continue
            request = snapshot.task.base_request
            generations = provider_state.split_by_generation(snapshot)
            if older := [generation for generation in generations if generation.task.base_request != request]:
                nodes = 0.0
                tasks = max(snapshot.slots, len(snapshot.running))
                for generation in older:
                    running = len(snapshot.running.keys() & generation.submitted)
                    nodes += self._packing.nodes_for(generation.task.base_request, running)
                    tasks -= running
                nodes_by_job[snapshot.job.uid] = nodes + self._packing.nodes_for(request, tasks)
        return nodes_by_job

    def _with_running_tasks(self, booked: Resources) -> Resources:
        """Add the requests of our running tasks, as they were when each task was submitted."""
        for snapshot in self._host.snapshots():
            if not snapshot.running:
                continue
            generations = provider_state.split_by_generation(snapshot)
            for generation in generations:
                if len(generations) > 1:
                    running = len(snapshot.running.keys() & generation.submitted)
                else:
                    running = len(snapshot.running)
                booked = booked.plus(generation.task.base_request, running)
        return booked

    async def _read_other_work(self, api: Api, jobs: Sequence[JobSummary]) -> OtherWork:
        if not jobs:
            return OtherWork()
        read = partial(read_other_work, api, jobs, self._pool.node, self._managed.slots)
        return await self._other_work_read.get(read, USUAL_AGE * self._context.pace.poll)

    def plan(self, snapshots: Sequence[JobSnapshot], target: Target) -> list[Assignment]:
        if self._pool.only_watches:
            return []
        return self._arrays.plan(snapshots, self._packing, self._can_build_tasks)

    async def converge(
        self, snapshots: Sequence[JobSnapshot], assignments: Sequence[Assignment], target: Target
    ) -> Applied:
        api = await self._access.api()
        managed = self._managed
        arrays = self._arrays
        secrets = await self._node_secrets(api)
        blocked = arrays.blocked
        took_tasks = managed.takes_tasks
        problem = await arrays.create_jobs(api, snapshots, assignments)
        try:
            # This comes before any task is added, so that no retry lands on a node that is about to be closed.
            await managed.quarantine.enforce(api)
        except Problem as failure:
            problem = failure.cause
        if arrays.blocked - blocked:
            # The target counts jobs that Azure has just refused. The next pass's target won't.
            self._host.wake()
        else:
            try:
                await managed.scale(
                    api, secrets, await self._within_quota_share(target), self._queue(snapshots, assignments)
                )
            except Problem as failure:
                problem = failure.cause
        if self._pool.only_watches:
            return Applied(managed.asked_nodes, problem)
        if snapshots and not took_tasks and managed.takes_tasks:
            self._host.wake()
        if any(snapshot.submitted for snapshot in snapshots):
            await self._storage_files.mark(partial(self._open_store, api))
        builder = None
        could_build = self._can_build_tasks
        try:
            builder = self._task_builder(api, secrets)
        except Problem as failure:
            problem = problem or failure.cause
        self._can_build_tasks = builder is not None
        if snapshots and builder and not could_build:
            self._host.wake()
        await arrays.feed(api, snapshots, assignments, builder)
        return Applied(managed.asked_nodes, problem)

    async def _within_quota_share(self, target: Target) -> Target:
        """Hold the pool to its namespace's share of the account's quota. A user's own formula can't be held to it."""
        pool = self._pool
        managed = self._managed
        on_spot = pool.spec.on_spot
        key = (CoreQuota, managed.azure.host, on_spot)
        quota = await self._context.accounts.use((self, CoreQuota), key, lambda: CoreQuota(self._context.pace))
        if self._core_quota not in (None, quota):
            self._leave_core_quota()
        self._core_quota = quota
        most_nodes = None
        wanted = target.spot if on_spot else target.nodes
        if pool.spec.scaling.mode == "Active" and not pool.spec.scaling.formula:
            nodes = managed.nodes.spot if on_spot else managed.nodes.dedicated
            is_refused = ConditionType.QUOTA_BLOCKED in managed.conditions
            now = self._context.clock.now()
            demand = PoolDemand(pool.namespace, pool.weight, pool.node.cores, nodes.billed, wanted, is_refused, now)
            most_nodes = quota.most_nodes(pool.uid, demand)
        if most_nodes is not None and most_nodes >= wanted:
            most_nodes = None
        managed.quota_share = None if on_spot else most_nodes
        self._spot_left_to_others = 0
        self._is_held_to_share = most_nodes is not None
        if most_nodes is None or not on_spot:
            return target
        self._spot_left_to_others = wanted - most_nodes
        return replace(target, spot=most_nodes, is_exact=True)

    def _leave_core_quota(self) -> None:
        if self._core_quota:
            self._core_quota.leave(self._pool.uid)

    def _task_builder(self, api: Api, secrets: pool_body.Secrets) -> TaskBuilder | None:
        """Return None while the pool's nodes don't mount its storage."""
        spec = self._pool.spec
        actual = self._managed.actual or {}
        if cause := storage.why_not_in_adopted_pool(spec, actual) or storage.why_stale_in_adopted_pool(spec, actual):
            raise Problem(*cause)
        mounted = storage.on_nodes(spec, actual)
        prepared = uploads.prepare(spec, mounted, secrets, self._context.clock.now())
        api.login.node_secrets.update(signature for upload in prepared for signature in upload.signatures)
        if spec.storage and not mounted:
            return None
        keep_file = partial(self._storage_files.keep, partial(self._open_store, api))
        return TaskBuilder(spec, self._packing, actual, mounted, prepared, self._pool.storage_proof, keep_file)

    @contextlib.asynccontextmanager
    async def _open_store(self, api: Api) -> AsyncIterator[Store]:
        stated = self._pool.spec.storage
        assert stated
        secret = partial(self._host.secret, for_tasks=True)
        credentials = await storage_credentials("spec.storage", stated.credentials_secret, secret, api.login.secret)
        async with open_store(stated.address, credentials, self._context.settings) as store:
            yield store

    def _queue(self, snapshots: Sequence[JobSnapshot], assignments: Sequence[Assignment]) -> Queue:
        others = self._other_work
        blocked = self._arrays.blocked
        submitted = sum(len(snapshot.submitted) for snapshot in snapshots)
        # The snapshots count this pass's assignments as submitted, but Azure doesn't have those tasks yet.
        ours = submitted - sum(len(assignment.tasks) for assignment in assignments)
        unblocked = [snapshot for snapshot in snapshots if snapshot.job.uid not in blocked] if blocked else snapshots
        if any(provider_state.superseded(snapshot.provider_state) for snapshot in unblocked):
            unblocked = [part for snapshot in unblocked for part in _parts_with_tasks(snapshot)]
        return Queue(
            runnable=ours + others.tasks,
            running=sum(len(snapshot.running) for snapshot in snapshots) + others.running,
            ours=ours,
            slots_per_task=slots_per_task(unblocked, self._packing, others.tasks, others.nodes),
            too_large_by_job=others.too_large_by_job,
        )

    async def read_log_tails(
        self, snapshot: JobSnapshot, tries: Sequence[EndedTry]
    ) -> Mapping[EndedTry, Sequence[bytes] | None]:
        api = await self._access.api()
        await self._node_secrets(api)
        secret = partial(self._host.secret, for_tasks=True)
        return await log_tails.read(api, self._pool, snapshot.job, tries, secret, self._context.settings)

    async def withdraw(self, snapshot: JobSnapshot, erase: bool) -> bool:
        api = await self._access.api()
        prefix = history.prefix_of(snapshot, self._pool)
        if erase:
            return await array.erase(api, prefix)
        return await self._arrays.stop(api, snapshot)

    async def release(self) -> bool:
        return await release(await self._access.api(), self._pool, self._managed)

    def logs(self, job: JobRef) -> str | None:
        return f"Batch job {ids.job_id(job.uid, self._pool.uid, job.rerun)}"

    async def close(self) -> None:
        self._leave_core_quota()
        await self._context.accounts.leave((self, CoreQuota))
        await self._access.close()


def _parts_with_tasks(snapshot: JobSnapshot) -> list[JobSnapshot]:
    """The job's snapshot for each of its Batch jobs that has tasks, or else the snapshot itself."""
    return [part for part in provider_state.split_by_generation(snapshot) if part.submitted] or [snapshot]
