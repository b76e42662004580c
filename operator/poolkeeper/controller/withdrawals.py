"""The last step of a pass: takes jobs that have ended or are deleted out of a pool, and empties a deleted pool."""

from functools import partial

from poolkeeper.backends.protocol import Backend
from poolkeeper.controller.host import PoolHost
from poolkeeper.controller.job_table import JobTable
from poolkeeper.controller.pool_queue import PoolQueue
from poolkeeper.controller.work_queue import Step, WorkQueue
from poolkeeper.jobs.pool import Pool


class Withdrawals:
    """Has one pool's backend end or erase jobs, and tells the job table when each is done."""

    def __init__(
        self, pool: Pool, table: JobTable, pool_queue: PoolQueue, host: PoolHost, work_queue: WorkQueue
    ) -> None:
        self._pool = pool
        self._table = table
        self._pool_queue = pool_queue
        self._host = host
        self._work_queue = work_queue
        # The jobs of which a deleted pool holds nothing any more.
        self._cleared: set[str] = set()

    async def run(self, backend: Backend, closing: bool) -> None:
        """`closing` means that the pool is being deleted, so every job is withdrawn."""
        pool_queue = self._pool_queue
        over = (job for job in pool_queue.live if job.over and not job.is_deleting)
        uids = [
            *pool_queue.to_erase,
            *(job.ref.uid for job in over if not job.pool_states[pool_queue.name].is_withdrawn),
        ]
        if closing:
            uids += self.uncleared()
        else:
            self._cleared.clear()
        if uids:
            await self._work_queue.run(Step.WITHDRAW, dict.fromkeys(uids), partial(self._withdraw, backend, closing))

    def uncleared(self) -> list[str]:
        """The jobs of which the pool may hold something."""
        return [
            uid
            for uid, tracked in self._pool_queue.all.items()
            if tracked.job and self._pool.uid in tracked.job.ledger.shares and uid not in self._cleared
        ]

    async def _withdraw(self, backend: Backend, closing: bool, uid: str) -> None:
        pool = self._pool
        tracked = self._pool_queue.all.get(uid)
        if tracked is None or (job := tracked.job) is None:
            return
        erase = tracked.leaving or (closing and not pool.traits.keeps_output)
        if pool.uid in job.ledger.shares:
            if not tracked.leaving:
                await self._host.persist(job.ref)
            snapshot = job.snapshot(pool)
            # A new run may begin during the call, and the answer says nothing about that run.
            if not await backend.withdraw(snapshot, erase) or job.ref != snapshot.job:
                return
            if job.unread_in(pool.name) and not (closing or tracked.leaving):
                return
        self._table.withdrawn(tracked, job, self._pool_queue, erase)
        if closing:
            self._cleared.add(uid)
            job.detach_pool(pool.name, pool.uid)
