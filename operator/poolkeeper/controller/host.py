"""What a backend can reach of the operator."""

from collections.abc import Callable, Iterable, Iterator

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.backends.protocol import JobStep
from poolkeeper.controller.errands import Errands, Step
from poolkeeper.controller.roster import Roster
from poolkeeper.controller.secrets import Credentials, Secrets
from poolkeeper.controller.tracked_pool import TrackedPool
from poolkeeper.jobs.facts import Ended, Fact, Outcome
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.offer import Claim, JobRef, Offer
from poolkeeper.jobs.pool import Pool


class PoolHost:
    """See `backends.protocol.Host`."""

    def __init__(
        self,
        tracked: TrackedPool,
        pool: Pool,
        roster: Roster,
        errands: Errands,
        secrets: Secrets,
        wake: Callable[[], None],
    ) -> None:
        self._tracked, self._pool, self._roster, self._errands = tracked, pool, roster, errands
        self._secrets, self.credentials = secrets, Credentials(secrets, pool.namespace)
        self._wake = wake

    def _unfinished(self, ref: JobRef) -> Job | None:
        tracked = self._roster.all.get(ref.uid)
        job = tracked.job if tracked else None
        return job if job and job.ref == ref and job.ledger.finished_at is None else None

    def report(self, job: JobRef, *facts: Fact) -> None:
        if found := self._unfinished(job):
            check = self._roster.checks.get(job.uid)
            now = self._tracked.clock.now()
            for fact in facts:
                found.take_in(self._pool, fact, now)
                if check and isinstance(fact, Ended) and fact.outcome is Outcome.SUCCEEDED:
                    check.check_success(found, fact)

    def offer(self, job: JobRef) -> Offer | None:
        found = self._unfinished(job)
        return self._offer_of(found) if found else None

    def offers(self) -> Iterator[Offer]:
        return map(self._offer_of, self._roster.live)

    def _offer_of(self, job: Job) -> Offer:
        offer = job.offer(self._pool)
        if self._roster.checks and self._roster.is_being_checked(job.ref.uid):
            return offer._replace(stale=True, startable=0)
        return offer

    async def follow(self, offers: Iterable[Offer], read: JobStep) -> dict[str, Cause]:
        return await self._run(Step.FOLLOW, offers, read)

    async def carry_out(self, offers: Iterable[Offer], act: JobStep) -> dict[str, Cause]:
        return await self._run(Step.CARRY_OUT, offers, act)

    async def _run(self, step: Step, offers: Iterable[Offer], run: JobStep) -> dict[str, Cause]:
        jobs = {offer.job.uid: offer.job for offer in offers if not self._roster.is_being_checked(offer.job.uid)}

        async def run_if_unfinished(uid: str) -> None:
            if offer := self.offer(jobs[uid]):
                await run(offer)

        return await self._errands.run(step, jobs, run_if_unfinished)

    def grant(self, claim: Claim) -> None:
        if job := self._unfinished(claim.job):
            job.grant(self._pool, claim)

    async def secure(self, job: JobRef) -> None:
        """Save before acting: every backend's every act for a job waits here first."""
        tracked = self._roster.all.get(job.uid)
        if tracked is None:
            raise Problem(Reason.DELETING, f"job {job.name} was deleted")
        await tracked.claim()
        # Only this pool reads its journal, so after a kill another would take the same task.
        is_shared = len(tracked.pool_names) > 1
        # A restored job finds its journal only by the uid in its ledger.
        can_be_found = "ledger" in tracked.stored and tracked.has_saved_its_run
        if not self._pool.traits.keeps_journal or is_shared or not can_be_found:
            await tracked.save()

    def suspect_restore(self, job: JobRef) -> None:
        if found := self._unfinished(job):
            self._roster.suspect_restore(found)
            self._wake()

    def resource_uid(self, job: JobRef) -> str:
        tracked = self._roster.all.get(job.uid)
        return tracked.ref.uid if tracked else job.uid

    async def save_pool(self) -> None:
        # A pool that has vanished is still cleaned up after, with nowhere to save.
        if not self._tracked.gone:
            await self._tracked.claim()
            await self._tracked.save()

    async def secret(self, name: str, *, for_tasks: bool = False) -> dict[str, str]:
        if for_tasks:
            return await self._secrets.read(self._pool.namespace, name, for_tasks=True)
        return await self.credentials.read(name, for_cleanup=self._pool.deleting or bool(self._roster.to_erase))

    def event(self, cause: Cause, job: JobRef | None = None) -> None:
        if tracked := self._roster.all.get(job.uid) if job else self._tracked:
            tracked.event(cause, warning=True)

    def wake(self) -> None:
        self._wake()
