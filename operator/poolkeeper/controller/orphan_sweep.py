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
from poolkeeper.controller.orphans import AccountListings, list_accounts
from poolkeeper.jobs.pool import Pool

log = logging.getLogger(__name__)

_INTERVAL = 600.0
# However fast the clouds are, a listing takes real time.
_MIN_INTERVAL = 5.0
_INITIAL_DELAY = 60.0
# The pool that names an account may be gone, and its Secret with it.
_CREDENTIAL_ERRORS = (Reason.SECRET_NOT_FOUND, Reason.INVALID_CREDENTIALS, Reason.IDENTITY_NOT_ALLOWED)


class KnownObjects(Protocol):
    """Tells which pools and jobs the operator has. `Manager` implements it."""

    def pools(self) -> Iterable[Pool]: ...

    def owned_uids(self) -> Collection[str]: ...

    def pool_names(self) -> Collection[PoolName]: ...

    async def secret(self, namespace: str, name: str) -> dict[str, str]: ...


class _Account(NamedTuple):
    # The pool whose credentials last worked for this account.
    pool: Pool
    orphans: frozenset[CloudObject]


class OrphanSweep:
    """Lists the cloud accounts of all pools at intervals, and reports the objects that no pool or job owns."""

    def __init__(self, known: KnownObjects, providers: Providers, context: Context) -> None:
        self._known = known
        self._providers = providers
        self._context = context
        # An account is remembered while it holds anything, so that what its last pool leaves behind is seen.
        self._accounts: dict[Hashable, _Account] = {}

    async def run_forever(self) -> None:
        speedup = self._context.settings.cloud_speedup
        await asyncio.sleep(_INITIAL_DELAY / speedup)
        while True:
            try:
                await self.sweep()
            except Exception:
                log.exception("the search for orphans failed")
            await asyncio.sleep(max(_INTERVAL / speedup, _MIN_INTERVAL))

    async def sweep(self) -> None:
        if not self._context.installation:
            return
        pools = {pool.uid: pool for pool in self._known.pools()}
        # Owners are read before the listing too, since one that goes meanwhile deletes objects that were listed.
        owners = set(self._known.owned_uids())
        pool_names = set(self._known.pool_names())
        former = [account.pool for account in self._accounts.values() if account.pool.uid not in pools]
        searched = [*pools.values(), *former]
        async with list_accounts(searched, self._known.secret, self._providers, self._context) as found:
            owners.update(self._known.owned_uids())
            pool_names.update(self._known.pool_names())
            self._record_listings(found, owners, pool_names, pools.keys())
        self._export()
        # Cloud calls are measured by pool, so the listing brings back the series of a deleted pool.
        live = {(pool.namespace, pool.name) for pool in self._known.pools()}
        for namespace, name in {(pool.namespace, pool.name) for pool in searched} - live:
            metrics.forget_pool(namespace, name)

    def _record_listings(
        self,
        found: AccountListings,
        owners: Collection[str],
        pool_names: Collection[PoolName],
        live_pools: Collection[str],
    ) -> None:
        earlier = self._accounts
        namespaces = self._context.settings.namespaces
        failing = set()
        for pool, _, cause in found.unlisted:
            # The pool's own conditions show what is wrong with its account.
            log.debug("can't look for orphans through pool %s/%s: %s", pool.namespace, pool.name, cause.message)
            if pool.uid in live_pools or cause.reason not in _CREDENTIAL_ERRORS:
                failing.add(pool.uid)
        self._accounts = {name: account for name, account in earlier.items() if account.pool.uid in failing}
        for name, listing in found.listings.items():
            orphans = frozenset(listing.orphans(owners, pool_names, namespaces))
            already_logged = earlier[name].orphans if name in earlier else frozenset()
            for new in orphans - already_logged:
                log.warning("%s %s in %s has no owner in namespace %s", new.what, new.id, name, new.namespace)
            self._accounts[name] = _Account(listing.pool, orphans)
            if not listing.cloud_objects and listing.pool.uid not in live_pools:
                del self._accounts[name]

    def _export(self) -> None:
        metrics.ORPHANS.clear()
        for name, account in self._accounts.items():
            for namespace, count in Counter(orphan.namespace for orphan in account.orphans).items():
                metrics.ORPHANS.labels(namespace, account.pool.spec.backend, str(name)).inc(count)
