"""The operator's side of the interface between it and a backend."""

from collections.abc import Callable, Iterable, Iterator

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.backends.protocol import JobStep
from poolkeeper.controller.pool_queue import PoolQueue
from poolkeeper.controller.secrets import Credentials, Secrets
from poolkeeper.controller.tracked_pool import TrackedPool
from poolkeeper.controller.work_queue import Step, WorkQueue
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import Assignment, JobRef, JobSnapshot
from poolkeeper.jobs.task_events import Ended, Outcome, TaskEvent


class PoolHost:
    """Gives one pool's backend its jobs' snapshots, and takes its task events. See `backends.protocol.Host`."""

    def __init__(
        self,
        tracked: TrackedPool,
        pool: Pool,
        pool_queue: PoolQueue,
        work_queue: WorkQueue,
        secrets: Secrets,
        wake: Callable[[], None],
    ) -> None:
        self._tracked = tracked
        self._pool = pool
        self._pool_queue = pool_queue
        self._work_queue = work_queue
        self._secrets = secrets
        self.credentials = Credentials(secrets, pool.namespace)
        self.wake = wake

    def _unfinished(self, ref: JobRef) -> Job | None:
        tracked = self._pool_queue.all.get(ref.uid)
        job = tracked.job if tracked else None
        if job and job.ref == ref and job.ledger.finished_at is None:
            return job
        return None

    def report(self, job: JobRef, *task_events: TaskEvent) -> None:
        if found := self._unfinished(job):
            check = self._pool_queue.checks.get(job.uid)
            now = self._tracked.clock.now()
            for task_event in task_events:
                found.apply_event(self._pool, task_event, now)
                if check and isinstance(task_event, Ended) and task_event.outcome is Outcome.SUCCEEDED:
                    check.check_success(found, task_event)

    def snapshot(self, job: JobRef) -> JobSnapshot | None:
        found = self._unfinished(job)
        return self._snapshot_of(found) if found else None

    def snapshots(self) -> Iterator[JobSnapshot]:
        return map(self._snapshot_of, self._pool_queue.live)

    def _snapshot_of(self, job: Job) -> JobSnapshot:
        snapshot = job.snapshot(self._pool)
        if self._pool_queue.checks and self._pool_queue.is_being_checked(job.ref.uid):
            return snapshot._replace(stale=True, free_slots=0)
        return snapshot

    async def follow(self, snapshots: Iterable[JobSnapshot], read: JobStep) -> dict[str, Cause]:
        return await self._run(Step.FOLLOW, snapshots, read)

    async def carry_out(self, snapshots: Iterable[JobSnapshot], act: JobStep) -> dict[str, Cause]:
        return await self._run(Step.CARRY_OUT, snapshots, act)

    async def _run(self, step: Step, snapshots: Iterable[JobSnapshot], run: JobStep) -> dict[str, Cause]:
        jobs = {
            snapshot.job.uid: snapshot.job
            for snapshot in snapshots
            if not self._pool_queue.is_being_checked(snapshot.job.uid)
        }

        async def run_if_unfinished(uid: str) -> None:
            if snapshot := self.snapshot(jobs[uid]):
                await run(snapshot)

        return await self._work_queue.run(step, jobs, run_if_unfinished)

    def assign(self, assignment: Assignment) -> None:
        if job := self._unfinished(assignment.job):
            job.assign(self._pool, assignment)

    async def persist(self, job: JobRef) -> None:
        """Save the job before acting on it. Every backend waits here before it does anything for a job."""
        tracked = self._pool_queue.all.get(job.uid)
        if tracked is None:
            raise Problem(Reason.DELETING, f"job {job.name} was deleted")
        await tracked.add_finalizer()
        # Only this pool reads its journal, so after a kill another pool would take the same task.
        has_several_pools = len(tracked.pool_names) > 1
        # A restored job finds its journal only by the uid in its ledger.
        journal_can_be_found = "ledger" in tracked.stored and tracked.has_saved_its_run
        if not self._pool.traits.keeps_journal or has_several_pools or not journal_can_be_found:
            await tracked.save()

    def suspect_restore(self, job: JobRef) -> None:
        if found := self._unfinished(job):
            self._pool_queue.suspect_restore(found)
            self.wake()

    def resource_uid(self, job: JobRef) -> str:
        tracked = self._pool_queue.all.get(job.uid)
        return tracked.ref.uid if tracked else job.uid

    async def save_pool(self) -> None:
        # A pool that has vanished is still cleaned up after, with nowhere to save.
        if not self._tracked.gone:
            await self._tracked.add_finalizer()
            await self._tracked.save()

    async def secret(self, name: str, *, for_tasks: bool = False) -> dict[str, str]:
        if for_tasks:
            return await self._secrets.read(self._pool.namespace, name, for_tasks=True)
        return await self.credentials.read(name, for_cleanup=self._pool.deleting or bool(self._pool_queue.to_erase))

    def event(self, cause: Cause, job: JobRef | None = None) -> None:
        tracked = self._pool_queue.all.get(job.uid) if job else self._tracked
        if tracked:
            tracked.event(cause, warning=True)
