"""Which Batch pools and jobs an installation marks, finds and removes."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.azure import ids, marks
from poolkeeper.backends.azure.provider import AzureProvider
from poolkeeper.backends.azure.wire import metadata, metadata_items
from poolkeeper.backends.provider import CloudObject, Context
from poolkeeper.settings import Settings
from tests.emulators.azure_support import FOREVER, batch_fixture  # noqa: F401
from tests.support.builders import make_pool
from tests.support.rig import Rig, on_virtual_time

UID = "0c5d0a52-6c5b-4d0e-9c55-3f1a6f0a7b11"
ADOPT = {"poolId": "theirs", "vmSize": None}


async def no_keys(name):
    return {}


@asynccontextmanager
async def inventory_of(kind, context, secret=no_keys, **azure):
    inventory = await kind.open_inventory(make_pool("azure", azure=azure), secret, context)
    try:
        yield inventory
    finally:
        await inventory.close()


async def cloud_objects(rig, installation):
    context = Context(Settings.model_construct(), clock=rig.clock, installation=installation)
    async with inventory_of(rig.cloud.provider(), context) as inventory:
        return {(held.what, held.namespace, held.owner_uid) for held in await inventory.cloud_objects()}


@on_virtual_time
async def test_our_pool_and_unended_job_are_held_by_our_installation_alone():
    async with Rig("azure", installation="ours") as rig:
        pool = rig.pool()
        await rig.succeeded(rig.job("done"))
        job = rig.job()
        await rig.running(job, 1)
        assert await cloud_objects(rig, "ours") == {
            ("Azure Batch pool", "default", pool.uid),
            ("Azure Batch job", "default", job.uid),
        }
        assert await cloud_objects(rig, "theirs") == await cloud_objects(rig, "") == set()


@on_virtual_time
async def test_an_adopted_pool_is_never_held_though_its_jobs_are():
    async with Rig("azure", installation="ours") as rig:
        rig.cloud.add_pool({"id": "theirs", "vmSize": "Standard_D4ds_v5", "taskSlotsPerNode": 4})
        rig.pool(azure=ADOPT)
        job = rig.job()
        await rig.running(job, 1)
        assert marks.INSTALLATION not in metadata(rig.cloud.pools["theirs"].body)
        assert await cloud_objects(rig, "ours") == {("Azure Batch job", "default", job.uid)}


@on_virtual_time
async def test_a_retained_pool_is_no_longer_held():
    async with Rig("azure", installation="ours") as rig:
        pool = rig.pool(deletionPolicy="Retain")
        await rig.until(lambda: rig.cloud.pools)
        rig.delete(pool)
        await rig.gone(pool)
        assert (len(rig.cloud.pools), await cloud_objects(rig, "ours")) == (1, set())


@pytest.mark.parametrize("earlier", ["", "lost"])
@on_virtual_time
async def test_what_an_earlier_installation_made_is_marked_by_the_one_that_runs_it(earlier):
    async with Rig("azure", installation=earlier) as rig:
        rig.pool()
        await rig.running(rig.job(count=8), 8)
        rig._context["installation"] = "ours"
        await rig.restart()
        await asyncio.sleep(30)
        assert (len(await cloud_objects(rig, "ours")), await cloud_objects(rig, earlier)) == (2, set())


async def test_removing_what_is_held_leaves_everything_else(batch, certificate):
    emulator = batch.emulator
    for mark in ("ours", "theirs", ""):
        found = marks.of_installation(mark, "default")
        await batch.add_pool(f"p{mark}-{UID}", metadata=metadata_items(found | {marks.OWNER: UID}))
        await batch.add_job(ids.job_id(UID, f"p{mark}", 0), metadata=metadata_items(found))
    # Someone copied our marks, as when a pool is cloned in the portal.
    copied = metadata_items(marks.of_installation("ours", "default") | {marks.OWNER: UID})
    await batch.add_pool("clone", metadata=copied)
    await batch.add_job("clone", metadata=copied)
    batch.behaviour.transition_seconds = FOREVER

    async def keys(name):
        return {"accountName": emulator.account_name, "accountKey": emulator.account_key}

    settings = Settings(azure_batch_endpoint=emulator.endpoint, cloud_ca_file=certificate.cert_file)
    async with inventory_of(AzureProvider(), Context(settings, installation="ours"), keys) as inventory:
        held = await inventory.cloud_objects()
        assert held == [
            CloudObject("Azure Batch pool", f"pours-{UID}", "default", UID),
            CloudObject("Azure Batch job", ids.job_id(UID, "pours", 0), "default", UID, "pours"),
        ]
        for cloud_object in held:
            await inventory.remove(cloud_object)
        assert await inventory.cloud_objects() == []
    everything = [*emulator.pools.values(), *emulator.jobs.values()]
    assert [each.id for each in everything if each.state != "active"] == [cloud_object.id for cloud_object in held]


async def test_an_inventory_needs_the_same_grant_as_its_pool():
    with pytest.raises(Problem) as raised:
        async with inventory_of(
            AzureProvider(), Context(Settings(), installation="ours"), credentialsSecret=None
        ) as found:
            await found.cloud_objects()
    assert raised.value.cause.reason is Reason.IDENTITY_NOT_ALLOWED
