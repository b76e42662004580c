"""The second half of a pass: takes jobs that have ended or are deleted out of a pool, and empties a deleted pool."""

from functools import partial

from poolkeeper.backends.protocol import Backend
from poolkeeper.controller.errands import Errands, Step
from poolkeeper.controller.host import PoolHost
from poolkeeper.controller.job_table import JobTable
from poolkeeper.controller.roster import Roster
from poolkeeper.jobs.pool import Pool


class Withdrawals:
    def __init__(self, pool: Pool, table: JobTable, roster: Roster, host: PoolHost, errands: Errands) -> None:
        self._pool, self._table, self._roster, self._host, self._errands = pool, table, roster, host, errands
        # The jobs of which a deleted pool holds nothing any more.
        self._cleared: set[str] = set()

    async def run(self, backend: Backend, closing: bool) -> None:
        """`closing`: every job goes, because the pool does."""
        roster = self._roster
        over = (job for job in roster.live if job.over and not job.dismissed)
        uids = [*roster.to_erase, *(job.ref.uid for job in over if not job.seats[roster.name].is_withdrawn)]
        if closing:
            uids += self.uncleared()
        else:
            self._cleared.clear()
        if uids:
            await self._errands.run(Step.WITHDRAW, dict.fromkeys(uids), partial(self._withdraw, backend, closing))

    def uncleared(self) -> list[str]:
        """The jobs of which the pool may hold something."""
        sharing = (
            uid for uid, each in self._roster.all.items() if each.job and self._pool.uid in each.job.ledger.shares
        )
        return [uid for uid in sharing if uid not in self._cleared]

    async def _withdraw(self, backend: Backend, closing: bool, uid: str) -> None:
        pool, tracked = self._pool, self._roster.all.get(uid)
        if tracked is None or (job := tracked.job) is None:
            return
        erase = tracked.leaving or (closing and not pool.traits.keeps_output)
        if pool.uid in job.ledger.shares:
            if not tracked.leaving:
                await self._host.secure(job.ref)
            offer = job.offer(pool)
            # A new run may begin meanwhile, and the answer says nothing about that one.
            if not await backend.withdraw(offer, erase) or job.ref != offer.job:
                return
            if job.unread_in(pool.name) and not (closing or tracked.leaving):
                return
        self._table.withdrawn(tracked, job, self._roster, erase)
        if closing:
            self._cleared.add(uid)
            job.leave(pool.name, pool.uid)
