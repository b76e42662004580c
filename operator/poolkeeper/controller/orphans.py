"""Orphans: cloud objects that this installation made for a pool or job that no longer exists."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from poolkeeper.api.conditions import Cause, Problem
from poolkeeper.backends.provider import CloudObject, Context, Inventory, PoolName
from poolkeeper.backends.registry import Providers
from poolkeeper.jobs.pool import Pool

# Reads a Secret, given its namespace and name. It may raise `Problem`.
SecretSource = Callable[[str, str], Awaitable[dict[str, str]]]


@dataclass(frozen=True)
class Listing:
    """What this installation holds in one account, as read with one pool's credentials."""

    pool: Pool
    inventory: Inventory
    cloud_objects: list[CloudObject]

    def orphans(
        self, owners: Collection[str], pools: Iterable[PoolName], namespaces: Collection[str]
    ) -> list[CloudObject]:
        """The listed objects in `namespaces` that have no owner. Empty `namespaces` means all.

        `owners` are the uids in use there, and `pools` the pools there. Read both after the listing, or what a new pool
        or job has just made would count as an orphan.
        """
        marks = {(pool.namespace, mark) for pool in pools for mark in self.inventory.pool_marks(pool)}

        def is_orphan(cloud_object: CloudObject) -> bool:
            lacks_pool = bool(cloud_object.pool_mark) and (cloud_object.namespace, cloud_object.pool_mark) not in marks
            return lacks_pool or cloud_object.owner_uid not in owners

        return [
            cloud_object
            for cloud_object in self.cloud_objects
            if (not namespaces or cloud_object.namespace in namespaces) and is_orphan(cloud_object)
        ]


class Unlisted(NamedTuple):
    """A pool through which its cloud account could not be listed, and the cause."""

    pool: Pool
    # None if the error came before the pool's account was known.
    account: Hashable | None
    cause: Cause


@dataclass
class AccountListings:
    """The result of listing the cloud accounts of several pools."""

    # The listing of each account that could be read.
    listings: dict[Hashable, Listing] = field(default_factory=dict)
    # Pools whose account could not be listed, through them or any other.
    unlisted: list[Unlisted] = field(default_factory=list)


@contextlib.asynccontextmanager
async def list_accounts(
    pools: Iterable[Pool], secret: SecretSource, providers: Providers, context: Context
) -> AsyncIterator[AccountListings]:
    """Lists each of the pools' accounts once. The inventories stay open until the block ends."""
    found = AccountListings()
    async with contextlib.AsyncExitStack() as kept:
        for pool in pools:
            account = None
            try:
                async with contextlib.AsyncExitStack() as opened:
                    read_secret = functools.partial(secret, pool.namespace)
                    inventory = await providers[pool.spec.backend].open_inventory(pool, read_secret, context)
                    if inventory is None:
                        continue
                    opened.push_async_callback(inventory.close)
                    if (account := inventory.account) not in found.listings:
                        found.listings[account] = Listing(pool, inventory, await inventory.cloud_objects())
                        kept.push_async_exit(opened.pop_all())
            except Problem as problem:
                found.unlisted.append(Unlisted(pool, account, problem.cause))
        found.unlisted = [entry for entry in found.unlisted if entry.account not in found.listings]
        yield found
