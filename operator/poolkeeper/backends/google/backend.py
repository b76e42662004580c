"""Runs jobs on Google Batch, in waves that stay inside the pool's demand and the project's quota."""

from collections.abc import Collection, Mapping, Sequence

from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.units import Resources
from poolkeeper.backends.google import checks, machines, mounts, names
from poolkeeper.backends.google.budget import Budget, held_nodes
from poolkeeper.backends.google.client import ConnectGoogle, GoogleClient
from poolkeeper.backends.google.connection import GoogleConnection
from poolkeeper.backends.google.job_runner import JobRunner
from poolkeeper.backends.google.job_waves import JobWaves
from poolkeeper.backends.google.log_tails import LogTailReader
from poolkeeper.backends.google.order import google_of
from poolkeeper.backends.google.pool_quota import PoolQuota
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
_MOST_WAVES_READ_SINGLY = 16
_CLOCK_SKEW_SECONDS = 60.0
# A pool that can start no wave reads the quotas once in this many polls.
_IDLE_CHECK_POLLS = 30


class GoogleBackend:
    """The `Backend` of one Google pool. It plans waves with a `Budget`, and keeps a `JobRunner` for each job."""

    def __init__(self, pool: Pool, host: Host, context: Context, connect: ConnectGoogle, write: WriteFile) -> None:
        self._pool = pool
        self._host = host
        self._context = context
        self._pace = context.pace
        self._quota = PoolQuota(pool, context.pace)
        self._budget = Budget(pool, context.pace, self._quota)
        self._connection = GoogleConnection(pool, host.secret, context, connect, self._quota)
        self._log_tails = LogTailReader(self._connection, context)
        self._storage_files = StorageFiles(pool, host, context, write)
        self._runners: dict[JobRef, JobRunner] = {}
        self._reported_waits: dict[JobRef, Cause] = {}
        self._fetched_machines: dict[str, Resources] = {}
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
        spec = self._pool.spec
        machine_type = google_of(self._pool.spec).machine_type
        if spec is self._checked_spec:
            return self._pool.node
        if needs_machine(spec) and self._machine is None:
            client = await self._connection.client()
            self._fetched_machines[machine_type] = await client.read_machine(machine_type)
        return node_size(spec, self._machine)

    @property
    def _machine(self) -> Resources | None:
        machine_type = google_of(self._pool.spec).machine_type
        machine = machines.named(machine_type) or self._fetched_machines.get(machine_type)
        if machine is None:
            return None
        return machines.with_attached_gpus(machine, self._pool.spec)

    def check(self, task: TaskSpec) -> Sequence[Cause]:
        return checks.check_task(self._pool, task)

    def _runner_for(self, snapshot: JobSnapshot) -> JobRunner:
        runner = self._runners.get(snapshot.job)
        if runner is None:
            runner = JobRunner(snapshot, self._pool, self._host, self._context)
            self._runners[snapshot.job] = runner
        runner.take_snapshot(snapshot)
        return runner

    async def active_jobs(self) -> Collection[str]:
        client = await self._connection.client()

        async def read() -> set[str]:
            listed = await client.list_jobs(names.MANAGED_BY, 0)
            return {job.job_uid for job in listed.values() if job.state not in ENDED}

        return await self._connection.reads.active_jobs.get(read, self._pace.poll)

    async def check_history(
        self, snapshot: JobSnapshot, first_run: int, earlier_pools: Sequence[str] = ()
    ) -> RunHistory:
        return await self._runner_for(snapshot).check_history(await self._connection.client())

    async def observe(self, snapshots: Sequence[JobSnapshot]) -> Observation:
        client = await self._connection.client()
        # Rebuilding the table drops the runners of abandoned jobs.
        self._runners = {snapshot.job: self._runner_for(snapshot) for snapshot in snapshots}
        jobs = [runner.job for runner in self._runners.values()]
        try:
            problem = await self._read_waves(client, jobs)
        except Problem as failure:
            self._count_quota(jobs, failure.cause)
            raise
        self._count_quota(jobs, problem)
        self._check_pool(client)
        await self._read_quotas(client, jobs)
        observation = self._budget.describe(jobs, self._context.clock.now())
        observation.blocked = {job.uid for job, runner in self._runners.items() if runner.unreadable}
        observation.problem = problem
        return observation

    async def _read_waves(self, client: GoogleClient, jobs: Sequence[JobWaves]) -> Cause | None:
        """Read every job's waves. Returns a cause only if no job could be read."""
        followed = [runner for runner in self._runners.values() if runner.needs_reading]
        if not followed:
            return None
        listed = await self._list_region(client, jobs)
        snapshots = [runner.job.snapshot for runner in followed]
        by_job = {runner.job.snapshot.job: runner for runner in followed}
        failures = await self._host.follow(snapshots, lambda snapshot: by_job[snapshot.job].read(client, listed))
        for job, runner in by_job.items():
            runner.take_snapshot(self._host.snapshot(job) or runner.job.snapshot)
        return _cause_if_all_failed([runner.job.snapshot for runner in followed if runner.job.states], failures)

    async def _list_region(self, client: GoogleClient, jobs: Sequence[JobWaves]) -> Mapping[str, BatchJob]:
        """Our Batch jobs in the region, by id. Empty if reading each wave singly is cheaper."""
        usages = self._quota.region.regional_usages
        if not any(job.states for job in jobs):
            return {}
        if sum(usage.waves for usage in usages) <= _MOST_WAVES_READ_SINGLY:
            return {}
        since = min(usage.oldest_wave for usage in usages) - _CLOCK_SKEW_SECONDS
        reads = self._connection.reads
        return await reads.jobs.get(lambda: client.list_jobs(names.MANAGED_BY, since), self._pace.poll * 0.9)

    def _count_quota(self, jobs: Sequence[JobWaves], problem: Cause | None) -> None:
        # A pool that can't sign in to a project mustn't reserve its quota for waves that Google has never shown.
        cannot_sign_in = problem is not None and problem.reason is Reason.INVALID_CREDENTIALS
        self._quota.count(jobs, only_seen=cannot_sign_in)

    def _check_pool(self, client: GoogleClient) -> None:
        pool = self._pool
        if pool.spec is not self._checked_spec:
            for warning in checks.check_pool(pool, client.check_order):
                self._host.event(warning)
            self._overbooked = overbooking(pool.node, self._machine, google_of(pool.spec).machine_type)
            self._checked_spec = pool.spec

    async def _read_quotas(self, client: GoogleClient, jobs: Sequence[JobWaves]) -> None:
        async def read() -> None:
            reading = await client.read_quotas()
            self._quota.region.record_reading(reading, self._context.clock.now(), self._pace.poll)

        has_room = sum(held_nodes(jobs).values()) < self._pool.spec.node_limit
        if not (has_room and any(map(_may_want_a_wave, jobs))):
            # Read occasionally even so, so that bad credentials show before the first job.
            max_age = self._pace.poll * _IDLE_CHECK_POLLS
        elif any(runner.freed_quota for runner in self._runners.values()):
            max_age = 0
        else:
            max_age = self._pace.poll
        await self._connection.reads.quotas.get(read, max_age, keep_failure=self._pace.poll)
        for runner in self._runners.values():
            runner.freed_quota = False

    def plan(self, snapshots: Sequence[JobSnapshot], target: Target) -> list[Assignment]:
        if self._pool.only_watches:
            return []
        now = self._context.clock.now()
        jobs = [runner.job for runner in map(self._runner_for, snapshots) if not runner.unreadable]
        self._quota.begin_plan(jobs, now)
        self._budget.plan(jobs, target, now)
        assignments = []
        for job in jobs:
            if job.has_waves and not job.snapshot.stale and (assignment := job.assignment()):
                assignments.append(assignment)
        return assignments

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
        client = await self._connection.client()
        assigned = {assignment.job for assignment in assignments}
        due = [snapshot for snapshot in snapshots if snapshot.job in assigned]
        failures = await self._host.carry_out(due, lambda snapshot: self._runner_for(snapshot).carry_out(client, spec))
        return Applied(target.nodes, _cause_if_all_failed(due, failures))

    def _report_waits(self) -> None:
        waits = self._quota.waits
        reported = self._reported_waits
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
        runner = self._runner_for(snapshot)
        if runner.unreadable:
            raise Problem(*runner.unreadable)
        if runner.job.states:
            await runner.withdraw(await self._connection.client())
        return not runner.job.states

    async def release(self) -> bool:
        """There is nothing to release, since Google has no pools."""
        return True

    def logs(self, job: JobRef) -> str | None:
        if google_of(self._pool.spec).cloud_logging:
            return names.logs_query(job.uid, job.name)
        storage = self._pool.spec.storage
        return storage.url_of(f"{mounts.logs_folder(job.uid)}/") if storage else None

    async def close(self) -> None:
        await self._connection.close()


def _may_want_a_wave(job: JobWaves) -> bool:
    if job.slots_wanted:
        return True
    # A new job has no slots yet. It gets them later in the pass, once it has been checked.
    snapshot = job.snapshot
    if snapshot.held or snapshot.slots or snapshot.over:
        return False
    return bool(snapshot.ready and snapshot.max_running)


def _cause_if_all_failed(snapshots: Sequence[JobSnapshot], failures: Mapping[str, Cause]) -> Cause | None:
    """The first job's failure if every job failed, since the fault is then likely the pool's."""
    causes = [failures.get(snapshot.job.uid) for snapshot in snapshots]
    if causes and all(causes):
        return causes[0]
    return None
