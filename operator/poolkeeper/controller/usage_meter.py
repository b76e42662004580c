"""Carries the growth of jobs' ledgers, and of pools' own cost, into their namespace's usage."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from poolkeeper.api import names, usage
from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.backends.provider import Context
from poolkeeper.controller.owner_metrics import OwnerMetrics
from poolkeeper.controller.tracked import Tracked
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.controller.tracked_quota import TrackedQuota
from poolkeeper.controller.usage_store import UsageStore
from poolkeeper.jobs import cost
from poolkeeper.jobs.cost import Used
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.pool import Billing, Pool
from poolkeeper.planning.packing import Packing
from poolkeeper.planning.usage_record import Reading, UsageRecord

log = logging.getLogger(__name__)

_POLLS_BETWEEN_SAVES = 3
# However many jobs start or end, the record is written at most this often.
_SHORTEST_SPACING = 1.0
# After the record is read, a job that it names gets this long to turn up, as it must after a restore.
_GRACE_SECONDS = 600.0
_NOT_READ_YET = Cause(Reason.USAGE_UNREADABLE, "the operator has yet to read what the namespace has spent")


class UsageMeter:
    """Keeps one namespace's usage up to date, and saves it in the background."""

    def __init__(
        self,
        store: UsageStore,
        context: Context,
        quotas: dict[str, TrackedQuota],
        find: Callable[[str], Tracked | None],
        metrics: OwnerMetrics,
    ) -> None:
        """`quotas` is live. `find` returns the job or pool whose cloud objects have that uid."""
        self._store = store
        self._clock = context.clock
        self._spacing = max(_SHORTEST_SPACING, _POLLS_BETWEEN_SAVES * context.pace.poll)
        self._quotas = quotas
        self._find = find
        self._metrics = metrics
        # Why there is no record, while there is none.
        self.problem = _NOT_READ_YET
        self._read_at = 0.0
        # The readings that came while there was no record, by uid and pool name.
        self._pending: dict[tuple[str, str], Reading] = {}
        self._save_soon = asyncio.Event()

    @property
    def record(self) -> UsageRecord | None:
        return self._store.record

    def update_quotas(self) -> None:
        if record := self.record:
            record.set_quotas({name: (quota.selector_text, quota.covers_owner) for name, quota in self._quotas.items()})

    def count_job(self, tracked: TrackedJob, job: Job, pool_name: str) -> None:
        if not (job.ledger.usage or job.ledger.shares):
            return
        account = job.account
        assert job.ledger.usage
        total = cost.used_in(job.ledger.usage, pool_name)
        counted = account.counted.get(pool_name, Used())
        account.counted[pool_name] = total
        uid = job.ref.uid
        if self.record and uid not in self.record.accounts.counted:
            if job.finished and total == counted:
                return
            # Until the record names the job, a kill would lose what the job has used.
            self._save_soon.set()
        blocked = _cores_blocked(job, job.pool_states[pool_name].pool)
        run = tracked.labels.get(names.RUN_LABEL, "")
        self._count(Reading(uid, pool_name, tracked.owner, total, counted, tracked.quota_names, blocked, run))

    def count_pool(self, pool: Pool, before: Used, total: Used) -> None:
        """`before` and `total` are the pool's own cost before and after a pass."""
        if any(total):
            quotas = [name for name, quota in self._quotas.items() if quota.covers_owner(usage.POOL_ITSELF)]
            self._count(Reading(pool.uid, pool.name, usage.POOL_ITSELF, total, before, quotas))

    def _count(self, reading: Reading) -> None:
        if record := self.record:
            self._metrics.add_spend(reading.owner, record.count(reading, self._clock.now()).cost)
        else:
            first = self._pending.get((reading.uid, reading.pool), reading)
            self._pending[reading.uid, reading.pool] = reading._replace(counted=first.counted)

    def save_soon(self) -> None:
        self._save_soon.set()

    async def save_job(self, uid: str) -> None:
        """Call this before a deleted job goes, since its ledger goes with it. A failure holds up no deletion."""
        if self.record and uid in self.record.accounts.counted:
            await self.flush()

    async def flush(self) -> None:
        with contextlib.suppress(Problem):
            await self._store.save(self._clock.now())

    async def run(self, after_each_round: Callable[[], None]) -> None:
        while True:
            self._save_soon.clear()
            try:
                await self._round()
            except Problem as problem:
                if problem.cause.message not in self.problem.message:
                    log.warning("usage is not saved: %s", problem)
                self.problem = Cause(Reason.USAGE_UNREADABLE, f"can't tell what the namespace has spent: {problem}")
            except Exception:
                log.exception("usage is not saved")
            after_each_round()
            await asyncio.sleep(_SHORTEST_SPACING)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._spacing - _SHORTEST_SPACING if self.record else 0):
                    await self._save_soon.wait()

    async def _round(self) -> None:
        if self.record is None:
            await self._store.load()
            self._read_at = self._clock.steady()
            self.update_quotas()
            pending = self._pending
            self._pending = {}
            for reading in pending.values():
                self._count(reading)
        self._review_counted()
        await self._store.save(self._clock.now())
        await self._store.archive(self._clock.now())

    def _review_counted(self) -> None:
        """Catch up with ended jobs whose ledgers are ahead of the record, and forget those that no longer grow."""
        record = self.record
        assert record
        for uid in list(record.accounts.counted):
            tracked = self._find(uid)
            if tracked is None:
                if self._clock.steady() - self._read_at > _GRACE_SECONDS:
                    record.forget(uid)
            elif isinstance(tracked, TrackedJob) and tracked.has_saved_its_end:
                self._count_to_the_end(tracked, record)

    def _count_to_the_end(self, tracked: TrackedJob, record: UsageRecord) -> None:
        job = tracked.job
        if job and job.finished:
            for pool_name in job.pool_states:
                self.count_job(tracked, job, pool_name)
            record.forget(job.ref.uid)


def _cores_blocked(job: Job, pool: Pool | None) -> float:
    request = job.task.base_request
    if pool is None or not pool.node.cpu:
        return 1.0
    share = cost.share_of_node(request, pool.node)
    if pool.traits.billing is Billing.OWN_NODES:
        # No other job can use what this job leaves of a VM.
        at_once = 1 if job.spec.in_order else min(job.ledger.total, job.spec.parallelism or job.ledger.total)
        share = max(share, 1 / max(1, min(at_once, Packing(pool.node).per_node(request))))
    return max(1.0, share * pool.node.cores / request.cores)
