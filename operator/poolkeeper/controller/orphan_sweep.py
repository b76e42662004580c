"""Looks for orphans every so often, and shows them in a metric and the log. It removes nothing."""

import asyncio
import logging
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple, Protocol

from poolkeeper import metrics
from poolkeeper.api.conditions import Reason
from poolkeeper.backends.provider import CloudObject, Context, PoolName
from poolkeeper.backends.registry import Providers
from poolkeeper.controller.orphans import Survey, survey
from poolkeeper.jobs.pool import Pool

log = logging.getLogger(__name__)

_EVERY = 600.0
# However fast the clouds are, a listing takes real time.
_LEAST_REST = 5.0
_FIRST_REST = 60.0
# The pool that names an account may be gone, and its Secret with it.
_NO_WAY_IN = (Reason.SECRET_NOT_FOUND, Reason.INVALID_CREDENTIALS, Reason.IDENTITY_NOT_ALLOWED)


class KnownObjects(Protocol):
    """The operator's pools and jobs."""

    def pools(self) -> Iterable[Pool]: ...

    def owned_uids(self) -> Collection[str]: ...

    def pool_names(self) -> Collection[PoolName]: ...

    async def secret(self, namespace: str, name: str) -> dict[str, str]: ...


class _Account(NamedTuple):
    # Whose credentials last worked.
    pool: Pool
    orphans: frozenset[CloudObject]


class OrphanSweep:
    def __init__(self, known: KnownObjects, providers: Providers, context: Context) -> None:
        self._known, self._providers, self._context = known, providers, context
        # An account is remembered while it holds anything, so that what its last pool leaves behind is seen.
        self._accounts: dict[Hashable, _Account] = {}

    async def run_forever(self) -> None:
        speedup = self._context.settings.cloud_speedup
        await asyncio.sleep(_FIRST_REST / speedup)
        while True:
            try:
                await self.sweep()
            except Exception:
                log.exception("the search for orphans failed")
            await asyncio.sleep(max(_EVERY / speedup, _LEAST_REST))

    async def sweep(self) -> None:
        if not self._context.installation:
            return
        pools = {pool.uid: pool for pool in self._known.pools()}
        # An owner that leaves during the listing has cleaned up after it was taken.
        owners = set(self._known.owned_uids())
        pool_names = set(self._known.pool_names())
        former = [account.pool for account in self._accounts.values() if account.pool.uid not in pools]
        searched = [*pools.values(), *former]
        async with survey(searched, self._known.secret, self._providers, self._context) as found:
            owners.update(self._known.owned_uids())
            pool_names.update(self._known.pool_names())
            self._take_in(found, owners, pool_names, pools.keys())
        self._export()
        # Calls are measured by pool, which would bring back the series of one that has gone.
        live = {(pool.namespace, pool.name) for pool in self._known.pools()}
        for namespace, name in {(pool.namespace, pool.name) for pool in searched} - live:
            metrics.forget_pool(namespace, name)

    def _take_in(
        self, found: Survey, owners: Collection[str], pool_names: Collection[PoolName], live_pools: Collection[str]
    ) -> None:
        earlier, namespaces = self._accounts, self._context.settings.namespaces
        failing = set()
        for pool, _, cause in found.unlisted:
            # The pool's own conditions show what is wrong with its account.
            log.debug("can't look for orphans through pool %s/%s: %s", pool.namespace, pool.name, cause.message)
            if pool.uid in live_pools or cause.reason not in _NO_WAY_IN:
                failing.add(pool.uid)
        self._accounts = {name: account for name, account in earlier.items() if account.pool.uid in failing}
        for name, listing in found.listings.items():
            orphans = frozenset(listing.orphans(owners, pool_names, namespaces))
            for new in orphans - earlier[name].orphans if name in earlier else orphans:
                log.warning("%s %s in %s has no owner in namespace %s", new.what, new.id, name, new.namespace)
            self._accounts[name] = _Account(listing.pool, orphans)
            if not listing.cloud_objects and listing.pool.uid not in live_pools:
                del self._accounts[name]

    def _export(self) -> None:
        metrics.ORPHANS.clear()
        for name, account in self._accounts.items():
            for namespace, count in Counter(each.namespace for each in account.orphans).items():
                metrics.ORPHANS.labels(namespace, account.pool.spec.backend, str(name)).inc(count)
