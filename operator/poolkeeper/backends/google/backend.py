"""Runs jobs on Google Batch, in waves that stay inside the pool's demand and the project's quota."""

from collections.abc import Collection, Mapping, Sequence

from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.units import Resources
from poolkeeper.backends.google import checks, machines, mounts, names
from poolkeeper.backends.google.budget import Budget, held_nodes
from poolkeeper.backends.google.client import ConnectGoogle, GoogleClient
from poolkeeper.backends.google.connection import GoogleConnection
from poolkeeper.backends.google.job_waves import JobWaves
from poolkeeper.backends.google.log_tails import LogTailReader
from poolkeeper.backends.google.order import google_of
from poolkeeper.backends.google.pool_quota import PoolQuota
from poolkeeper.backends.google.series import Series
from poolkeeper.backends.google.states import ENDED, BatchJob
from poolkeeper.backends.history import RunHistory
from poolkeeper.backends.protocol import Applied, Host
from poolkeeper.backends.provider import Context
from poolkeeper.backends.storage_files import StorageFiles, WriteFile
from poolkeeper.backends.vms import needs_machine, node_size, overbooking
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import Assignment, JobRef, JobSnapshot
from poolkeeper.jobs.task import TaskSpec
from poolkeeper.jobs.task_events import EndedTry, Waiting
from poolkeeper.planning.autoscaling import Target
from poolkeeper.planning.observation import Observation

# With more waves than this in a region, one list is cheaper than a read of each.
_LIST_ABOVE = 16
_CLOCK_SKEW = 60.0
_IDLE_CHECK_POLLS = 30


class GoogleBackend:
    def __init__(self, pool: Pool, host: Host, context: Context, connect: ConnectGoogle, write: WriteFile) -> None:
        self._pool, self._host, self._context, self._pace = pool, host, context, context.pace
        self._quota = PoolQuota(pool, context.pace)
        self._budget = Budget(pool, context.pace, self._quota)
        self._connection = GoogleConnection(pool, host.secret, context, connect, self._quota)
        self._log_tails = LogTailReader(self._connection, context)
        self._storage_files = StorageFiles(pool, host, context, write)
        self._series: dict[JobRef, Series] = {}
        self._reported_waits: dict[JobRef, Cause] = {}
        self._asked_machines: dict[str, Resources] = {}
        self._checked_spec: PoolSpec | None = None
        self._overbooked: Cause | None = None

    @property
    def conditions(self) -> Mapping[ConditionType, Cause]:
        found = {ceiling.condition: ceiling.cause for ceiling in self._budget.shortages.ceilings.values()}
        if wait := next(iter(self._quota.waits.values()), None):
            found.setdefault(ConditionType.QUOTA_BLOCKED, Cause(Reason.QUOTA_EXCEEDED, wait.message))
        if self._overbooked:
            found[ConditionType.OVERBOOKED] = self._overbooked
        return found

    async def node_size(self) -> Resources:
        spec, machine_type = self._pool.spec, google_of(self._pool.spec).machine_type
        if spec is self._checked_spec:
            return self._pool.node
        if needs_machine(spec) and self._machine is None:
            client = await self._connection.client()
            self._asked_machines[machine_type] = await client.read_machine(machine_type)
        return node_size(spec, self._machine)

    @property
    def _machine(self) -> Resources | None:
        machine_type = google_of(self._pool.spec).machine_type
        machine = machines.named(machine_type) or self._asked_machines.get(machine_type)
        return machine and machines.with_attached_gpus(machine, self._pool.spec)

    def check(self, task: TaskSpec) -> Sequence[Cause]:
        return checks.check_task(self._pool, task)

    def _series_of(self, snapshot: JobSnapshot) -> Series:
        series = self._series.get(snapshot.job)
        if series is None:
            series = self._series[snapshot.job] = Series(snapshot, self._pool, self._host, self._context)
        series.take_snapshot(snapshot)
        return series

    async def active_jobs(self) -> Collection[str]:
        client = await self._connection.client()

        async def read() -> set[str]:
            listed = await client.list_jobs(names.MANAGED_BY, 0)
            return {job.job_uid for job in listed.values() if job.state not in ENDED}

        return await self._connection.reads.active_jobs.get(read, self._pace.poll)

    async def check_history(
        self, snapshot: JobSnapshot, first_run: int, earlier_pools: Sequence[str] = ()
    ) -> RunHistory:
        return await self._series_of(snapshot).check_history(await self._connection.client())

    async def observe(self, snapshots: Sequence[JobSnapshot]) -> Observation:
        client = await self._connection.client()
        # Those of an abandoned job drop out here.
        self._series = {snapshot.job: self._series_of(snapshot) for snapshot in snapshots}
        jobs = [series.job for series in self._series.values()]
        try:
            problem = await self._read_waves(client, jobs)
        except Problem as failure:
            self._count_quota(jobs, failure.cause)
            raise
        self._count_quota(jobs, problem)
        self._check_pool(client)
        await self._read_quotas(client, jobs)
        seen = self._budget.describe(jobs, self._context.clock.now())
        seen.blocked = {job.uid for job, series in self._series.items() if series.unreadable}
        seen.problem = problem
        return seen

    async def _read_waves(self, client: GoogleClient, jobs: Sequence[JobWaves]) -> Cause | None:
        """Returns what is wrong if no job could be read."""
        followed = [series for series in self._series.values() if series.needs_reading]
        if not followed:
            return None
        listed = await self._list_region(client, jobs)
        snapshots = [series.job.snapshot for series in followed]
        by_job = {series.job.snapshot.job: series for series in followed}
        failures = await self._host.follow(snapshots, lambda snapshot: by_job[snapshot.job].read(client, listed))
        for job, series in by_job.items():
            series.take_snapshot(self._host.snapshot(job) or series.job.snapshot)
        return _if_all_failed([series.job.snapshot for series in followed if series.job.states], failures)

    async def _list_region(self, client: GoogleClient, jobs: Sequence[JobWaves]) -> Mapping[str, BatchJob]:
        shares = self._quota.region.regional_shares
        if not any(job.states for job in jobs) or sum(share.waves for share in shares) <= _LIST_ABOVE:
            return {}
        since = min(share.oldest_wave for share in shares) - _CLOCK_SKEW
        reads = self._connection.reads
        return await reads.jobs.get(lambda: client.list_jobs(names.MANAGED_BY, since), self._pace.poll * 0.9)

    def _count_quota(self, jobs: Sequence[JobWaves], problem: Cause | None) -> None:
        # Whoever can't sign in to a project mustn't hold its quota.
        self._quota.count(jobs, only_seen=problem is not None and problem.reason is Reason.INVALID_CREDENTIALS)

    def _check_pool(self, client: GoogleClient) -> None:
        pool = self._pool
        if pool.spec is not self._checked_spec:
            for warning in checks.check_pool(pool, client.check_order):
                self._host.event(warning)
            self._overbooked = overbooking(pool.node, self._machine, google_of(pool.spec).machine_type)
            self._checked_spec = pool.spec

    async def _read_quotas(self, client: GoogleClient, jobs: Sequence[JobWaves]) -> None:
        async def read() -> None:
            self._quota.region.record_reading(await client.read_quotas())

        has_room = sum(held_nodes(jobs).values()) < self._pool.spec.node_limit
        if not (has_room and any(map(_may_want_a_wave, jobs))):
            # Read now and then all the same, so that bad credentials show before the first job.
            max_age = self._pace.poll * _IDLE_CHECK_POLLS
        else:
            max_age = 0 if any(series.freed_quota for series in self._series.values()) else self._pace.poll
        await self._connection.reads.quotas.get(read, max_age, keep_failure=self._pace.poll)
        for series in self._series.values():
            series.freed_quota = False

    def plan(self, snapshots: Sequence[JobSnapshot], target: Target) -> list[Assignment]:
        if self._pool.only_watches:
            return []
        now = self._context.clock.now()
        jobs = [series.job for series in map(self._series_of, snapshots) if not series.unreadable]
        self._quota.begin_plan(jobs, now)
        self._budget.plan(jobs, target, now)
        return [
            assignment for job in jobs if job.has_waves and not job.snapshot.stale and (assignment := job.assignment())
        ]

    async def converge(
        self, snapshots: Sequence[JobSnapshot], assignments: Sequence[Assignment], target: Target
    ) -> Applied:
        self._report_waits()
        if self._pool.only_watches:
            return Applied(0)
        if assignments or any(snapshot.submitted for snapshot in snapshots):
            await self._storage_files.mark(self._connection.store)
        if not assignments:
            return Applied(target.nodes)
        spec = self._pool.spec
        client, assigned = await self._connection.client(), {assignment.job for assignment in assignments}
        due = [snapshot for snapshot in snapshots if snapshot.job in assigned]
        failures = await self._host.carry_out(due, lambda snapshot: self._series_of(snapshot).carry_out(client, spec))
        return Applied(target.nodes, _if_all_failed(due, failures))

    def _report_waits(self) -> None:
        waits, reported = self._quota.waits, self._reported_waits
        for job in waits.keys() | reported.keys():
            if waits.get(job) != reported.get(job):
                self._host.report(job, Waiting(waits.get(job)))
        self._reported_waits = waits

    async def read_log_tails(
        self, snapshot: JobSnapshot, tries: Sequence[EndedTry]
    ) -> Mapping[EndedTry, Sequence[bytes] | None]:
        return await self._log_tails.read(tries)

    async def withdraw(self, snapshot: JobSnapshot, erase: bool) -> bool:
        """There is nothing to erase: Google's record of an ended job costs nothing, and leads to its logs."""
        series = self._series_of(snapshot)
        if series.unreadable:
            raise Problem(*series.unreadable)
        if series.job.states:
            await series.withdraw(await self._connection.client())
        return not series.job.states

    async def release(self) -> bool:
        """Google has no pools."""
        return True

    def logs(self, job: JobRef) -> str | None:
        if google_of(self._pool.spec).cloud_logging:
            return names.logs_query(job.uid, job.name)
        storage = self._pool.spec.storage
        return storage.url_of(f"{mounts.logs_folder(job.uid)}/") if storage else None

    async def close(self) -> None:
        await self._connection.close()


def _may_want_a_wave(job: JobWaves) -> bool:
    """A new job gets its slots later in the pass, once it has been checked."""
    snapshot = job.snapshot
    return bool(
        job.slots_wanted
        or (snapshot.ready and snapshot.max_running and not (snapshot.held or snapshot.slots or snapshot.over))
    )


def _if_all_failed(snapshots: Sequence[JobSnapshot], failures: Mapping[str, Cause]) -> Cause | None:
    """Then the trouble is likely the pool's."""
    causes = [failures.get(snapshot.job.uid) for snapshot in snapshots]
    return next(iter(causes), None) if all(causes) else None
