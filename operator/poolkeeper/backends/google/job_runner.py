"""Creates, follows and cancels the Batch jobs that follower ArrayJob runs as."""

from collections.abc import Mapping

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.backends.accounts import run_concurrently
from poolkeeper.backends.google import names
from poolkeeper.backends.google.budget import packing_of
from poolkeeper.backends.google.client import GoogleClient
from poolkeeper.backends.google.follower import Follower
from poolkeeper.backends.google.job_waves import JobWaves
from poolkeeper.backends.google.launcher import redact
from poolkeeper.backends.google.order import WaveRequest
from poolkeeper.backends.google.states import ENDED, BatchJob, BatchJobState, SentWave
from poolkeeper.backends.google.wave_state import WaveState
from poolkeeper.backends.history import RunHistory, tasks_by_run
from poolkeeper.backends.protocol import Host
from poolkeeper.backends.provider import Context
from poolkeeper.jobs.ledger import ProviderState
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.jobs.task_events import Returned


class JobRunner:
    """Makes the calls to Google for one job's waves, and reports the resulting task events to the host."""

    def __init__(self, snapshot: JobSnapshot, pool: Pool, host: Host, context: Context) -> None:
        self.job = JobWaves(snapshot)
        # Set if the job's provider state can't be read. Nothing is done for the job then.
        self.unreadable: Cause | None = None
        # A wave has ended, so its quota is free. `GoogleBackend` clears this once it has read the quotas.
        self.freed_quota = False
        self._pool = pool
        self._host = host
        self._context = context
        self._followers: dict[WaveState, Follower] = {}
        self._loaded_state: ProviderState | None = None
        self._was_read = False

    def take_snapshot(self, snapshot: JobSnapshot) -> None:
        self.job.take_snapshot(snapshot)
        if snapshot.provider_state is self._loaded_state:
            return
        # A call that went on in the background may have reported since this snapshot was made.
        latest = self._host.snapshot(snapshot.job) or snapshot
        self._loaded_state = latest.provider_state
        try:
            self.job.load(self._loaded_state, self._pool.node, self._context.clock.now())
            self.unreadable = None
        except Problem as problem:
            self.unreadable = problem.cause

    @property
    def needs_reading(self) -> bool:
        return bool(self.job.states or self.job.snapshot.submitted or self.unreadable)

    def _follower(self, state: WaveState) -> Follower:
        if state not in self._followers:
            self._followers[state] = Follower(self.job, state, self, self._pool, self._context)
        return self._followers[state]

    def report(self) -> None:
        if task_events := self.job.take_task_events():
            self._host.report(self.job.snapshot.job, *task_events)

    def close(self, state: WaveState, failed_start: Cause | None = None) -> None:
        self._followers.pop(state, None)
        self.freed_quota = True
        if failed_start is None:
            self.job.close(state)
            return
        fails_job = self.job.close_unstarted(state, failed_start)
        if not fails_job and not state.wave.cancelled:
            message = f"a Google Batch job did not start, so its tasks will be submitted again: {failed_start.message}"
            self._host.event(Cause(failed_start.reason, message), self.job.snapshot.job)

    def close_conflicting(self, state: WaveState) -> None:
        """Close a wave whose id belongs to a Batch job with other tasks. Nothing in that Batch job counts.

        A restored ledger has reused the wave's number, and may lack other waves too.
        """
        self.close(state)
        self._host.suspect_restore(self.job.snapshot.job)

    async def check_history(self, client: GoogleClient) -> RunHistory:
        """Cancel the pool's waves of this job that the provider state doesn't have. Their tasks run again."""
        if self.unreadable:
            raise Problem(*self.unreadable)
        job = self.job.snapshot.job
        sent = await client.list_waves(job.uid)
        self.job.first_free_number = max((wave.number + 1 for wave in sent), default=0)
        # The job's other pools may be in the same region.
        own = [wave for wave in sent if wave.job.pool in names.pool_marks(self._pool.name)]
        unknown = [wave for wave in own if wave.job.state not in ENDED and not self._is_known(wave)]
        running = [wave for wave in unknown if wave.job.state is not BatchJobState.STOPPING]
        await run_concurrently([client.cancel_job(names.job_id(job.name, job.uid, wave.number)) for wave in running])
        return RunHistory(tasks_by_run((wave.run, wave.indexes) for wave in own), is_ending=bool(unknown))

    def _is_known(self, sent: SentWave) -> bool:
        state = self.job.states.get(sent.number)
        return state is not None and self.job.digest_of(state.wave) == sent.job.digest

    async def read(self, client: GoogleClient, listed: Mapping[str, BatchJob]) -> None:
        """Read the job's open waves. The Batch jobs in `listed` need no read of their own."""
        if self.unreadable:
            raise Problem(*self.unreadable)
        job = self.job
        now = self._context.clock.now()
        if not job.states and job.snapshot.submitted:
            job.task_events.append(Returned(job.snapshot.submitted))
        followers = map(self._follower, job.states.values())
        changed = [follower for follower in followers if not follower.is_unchanged(listed.get(follower.id), now)]
        try:
            await run_concurrently([follower.read(client, listed.get(follower.id)) for follower in changed])
        finally:
            self.report()
        self._was_read = True
        job.checked_since_restart = True

    async def carry_out(self, client: GoogleClient, planned_for: PoolSpec) -> None:
        """Cancel and create Batch jobs until Google agrees with the provider state.

        If the pool has been edited since the plan, stop creating: the next plan decides which waves still go.
        """
        try:
            await self._cancel(client)
            for state in self.job.to_create():
                if self._pool.spec is not planned_for:
                    break
                if not await self._create(client, state):
                    break
        finally:
            self.report()

    async def _cancel(self, client: GoogleClient) -> None:
        await run_concurrently([client.cancel_job(self._follower(state).id) for state in self.job.to_cancel()])

    async def _create(self, client: GoogleClient, state: WaveState) -> bool:
        """Create the wave's Batch job. False if its id belongs to a Batch job with other tasks."""
        snapshot = self.job.snapshot
        pool = self._pool
        installation = self._context.installation
        task = state.terms.applied_to(snapshot.task)
        order = WaveRequest(
            pool, packing_of(pool), snapshot.job, task, state.wave, snapshot.spec.in_order, installation
        )
        try:
            created = await client.create_job(order)
        except Problem as problem:
            reason = problem.cause.reason
            message = redact(task, problem.cause.message)
            if reason is Reason.INVALID_SPEC:
                self.close(state, Cause(Reason.UNSUPPORTED_BY_BACKEND, message))
            elif reason is Reason.CLOUD_REJECTED:
                self.close(state, Cause(reason, message))
            else:
                raise Problem(reason, message) from None
            return True
        if created.digest != order.digest:
            self.close_conflicting(state)
            return False
        self.job.mark_seen(state)
        state.full_at = self._context.clock.now()
        return True

    async def withdraw(self, client: GoogleClient) -> None:
        """Cancel the waves that have tasks left. Each wave closes once Google shows that it has ended."""
        for state in self.job.states.values():
            if state.wave.unreported:
                self.job.give_up(state)
        try:
            await self._cancel(client)
            # A pass can fail before it reads the waves, and the job must still be able to end.
            if not self._was_read:
                await self.read(client, {})
        finally:
            self._was_read = False
            self.report()
