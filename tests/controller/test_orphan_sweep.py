"""What the operator calls an orphan, over accounts that are lists."""

from collections import Counter
from dataclasses import replace

import pytest

from poolkeeper import metrics
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.accounts import measured
from poolkeeper.backends.provider import CloudObject, Context, PoolName
from poolkeeper.controller.orphan_sweep import OrphanSweep
from poolkeeper.settings import Settings
from tests.support.builders import make_pool


class World:
    """The cluster, and a kind of backend in which a pool's name up to its dash is its account."""

    def __init__(self):
        self.live_pools, self.uids, self.held = [], set(), {}
        self.failures, self.listings, self.open = {}, Counter(), 0
        self.during_listing = lambda: None

    def add_pool(self, name):
        self.live_pools.append(replace(make_pool("azure"), name=name, uid=name))

    def hold(self, account, owner, namespace="default"):
        self.held.setdefault(account, []).append(CloudObject("thing", f"of-{owner}", namespace, owner))

    def pools(self):
        return self.live_pools

    def owned_uids(self):
        return self.uids | {pool.uid for pool in self.live_pools}

    def pool_names(self):
        return {PoolName(pool.namespace, pool.name, pool.uid) for pool in self.live_pools}

    async def secret(self, namespace, name):
        return {}

    async def open_inventory(self, pool, secret, context):
        self.open += 1
        return FakeInventory(self, pool)

    def sweeper(self, installation="ours", **settings):
        return OrphanSweep(self, {"azure": self}, Context(Settings(**settings), installation=installation))


class FakeInventory:
    def __init__(self, world, pool):
        self.world, self.pool, self.account = world, pool, pool.name.partition("-")[0]

    async def cloud_objects(self):
        if reason := self.world.failures.get(self.pool.name):
            raise Problem(reason, "no")
        with measured(self.pool, "list"):
            self.world.listings[self.account] += 1
        self.world.during_listing()
        return list(self.world.held.get(self.account, []))

    def pool_marks(self, pool):
        return (pool.name,)

    async def close(self):
        self.world.open -= 1


@pytest.fixture
def world():
    world = World()
    world.add_pool("west")
    yield world
    metrics.ORPHANS.clear()
    assert world.open == 0


async def counts(sweeper):
    await sweeper.sweep()
    (family,) = metrics.ORPHANS.collect()
    return {f"{each.labels['account']}/{each.labels['namespace']}": each.value for each in family.samples}


async def test_the_work_of_a_job_that_exists_is_an_orphan_once_its_pool_has_gone(world):
    world.uids.add("job")
    world.held["west"] = [CloudObject("thing", f"in-{pool}", "default", "job", pool) for pool in ("west", "abandoned")]
    assert await counts(world.sweeper()) == {"west/default": 1}


async def test_each_account_is_listed_once_and_each_orphan_logged_once(world, caplog):
    for name in ("west-2", "north"):
        world.add_pool(name)
    world.uids.add("job")
    for owner in ("west", "job", "gone", "gone-too"):
        world.hold("west", owner)
    world.hold("north", "gone", "deleted")
    sweeper = world.sweeper()
    assert await counts(sweeper) == await counts(sweeper) == {"west/default": 2, "north/deleted": 1}
    assert world.listings == {"west": 2, "north": 2}
    assert caplog.text.count("has no owner") == 3
    world.held.clear()
    assert await counts(sweeper) == {}


async def test_an_owner_that_comes_or_goes_during_the_listing_counts(world):
    world.uids.add("leaving")
    world.hold("west", "leaving")
    world.hold("west", "new")
    world.during_listing = lambda: setattr(world, "uids", {"new"})
    assert await counts(world.sweeper()) == {}


async def test_only_the_namespaces_that_are_served_count(world):
    world.hold("west", "gone")
    world.hold("west", "unseen", "theirs")
    assert await counts(world.sweeper(namespaces=["default"])) == {"west/default": 1}


async def test_without_an_id_nothing_is_an_orphan(world):
    world.hold("west", "gone")
    assert (await counts(world.sweeper(installation="")), world.listings) == ({}, {})


async def test_an_outage_keeps_the_count_and_stops_no_other_account(world):
    world.add_pool("north")
    world.hold("west", "gone")
    sweeper = world.sweeper()
    await sweeper.sweep()
    world.failures["west"] = Reason.CLOUD_UNAVAILABLE
    world.hold("north", "gone")
    assert await counts(sweeper) == {"west/default": 1, "north/default": 1}


async def test_another_pool_serves_where_one_has_bad_credentials(world):
    world.add_pool("west-2")
    world.failures["west"] = Reason.INVALID_CREDENTIALS
    world.hold("west", "gone")
    assert await counts(world.sweeper()) == {"west/default": 1}


@pytest.mark.parametrize("end", ["emptied", "secret deleted"])
async def test_an_account_outlasts_its_last_pool_while_there_is_something_to_see(world, end):
    world.hold("west", "west")
    sweeper = world.sweeper()
    assert await counts(sweeper) == {}
    world.live_pools.clear()
    assert await counts(sweeper) == {"west/default": 1}
    assert not [each for each in metrics.CLOUD_CALLS.collect()[0].samples if each.labels["pool"] == "west"]
    if end == "emptied":
        world.held.clear()
    else:
        world.failures["west"] = Reason.SECRET_NOT_FOUND
    assert await counts(sweeper) == {}
    world.failures.clear()
    world.listings.clear()
    await sweeper.sweep()
    assert not world.listings
