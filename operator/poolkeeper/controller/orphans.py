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

# Takes a namespace and a name, and raises `Problem`.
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
        """`owners` are the uids in use in `namespaces`, or everywhere if that is empty, and `pools` the pools there.

        Read them after the listing. Otherwise what a new pool or job has just made would count.
        """
        marks = {(pool.namespace, mark) for pool in pools for mark in self.inventory.pool_marks(pool)}

        def is_orphan(cloud_object: CloudObject) -> bool:
            lacks_pool = bool(cloud_object.pool_mark) and (cloud_object.namespace, cloud_object.pool_mark) not in marks
            return lacks_pool or cloud_object.owner_uid not in owners

        in_scope = (each for each in self.cloud_objects if not namespaces or each.namespace in namespaces)
        return list(filter(is_orphan, in_scope))


class Unlisted(NamedTuple):
    pool: Pool
    # None if even that couldn't be learned.
    account: Hashable | None
    cause: Cause


@dataclass
class Survey:
    # By account.
    listings: dict[Hashable, Listing] = field(default_factory=dict)
    # Pools whose account could not be listed, through them or any other.
    unlisted: list[Unlisted] = field(default_factory=list)


@contextlib.asynccontextmanager
async def survey(
    pools: Iterable[Pool], secret: SecretSource, providers: Providers, context: Context
) -> AsyncIterator[Survey]:
    """Lists each of the pools' accounts once. The inventories stay open until the block ends."""
    found = Survey()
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
        found.unlisted = [each for each in found.unlisted if each.account not in found.listings]
        yield found
