"""What is stored in the cluster stays true, whoever else writes there."""

import asyncio
import base64
import json
import random

import pytest

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.controller.cluster import Data
from poolkeeper.jobs import migrations
from poolkeeper.simulation.cloud import TryOutcome
from tests.support.builders import make_job
from tests.support.rig import Rig, busy_rig, on_virtual_time


@on_virtual_time
async def test_a_status_that_is_wiped_or_rolled_back_is_written_again():
    async with busy_rig("google") as (rig, pool, job):
        earlier = rig.status(job)
        finished = await rig.succeeded(job)
        for status in ({}, earlier):
            rig.set_status(job, status)
            rig.set_status(pool, {})
            await asyncio.sleep(5)
            assert (rig.status(job), rig.status(pool)["originalUid"]) == (finished, pool.uid)


@on_virtual_time
async def test_a_later_ledger_that_the_watch_missed_is_not_overwritten():
    async with Rig("google") as rig:
        job = rig.job(count=3, suspend=True)
        await rig.shows(job, "Admitted", "Suspended")
        theirs = migrations.decode(base64.b64decode(rig.status(job)["ledger"]), "", 0)
        theirs.succeeded.update([0, 1])
        theirs.revision += 9
        watcher, rig.cluster.watcher = rig.cluster.watcher, None
        rig.set_status(job, rig.status(job) | {"ledger": base64.b64encode(migrations.encode(theirs)).decode()})
        rig.cluster.watcher = watcher
        watcher.known[job.uid].set_error_condition("Degraded", Cause(Reason.CLOUD_UNAVAILABLE, "a reason to write"))
        await rig.until(lambda: rig.status(job)["succeeded"] == 2, patience=10)


@on_virtual_time
async def test_a_condition_of_another_controller_stays():
    async with busy_rig("google") as (rig, _, job):
        theirs = rig.condition(job, "Admitted") | {"type": "Audited"}
        rig.set_status(job, rig.status(job) | {"conditions": [*rig.status(job)["conditions"], theirs]})
        await rig.succeeded(job)
        assert rig.condition(job, "Audited") == theirs


@on_virtual_time
@pytest.mark.parametrize("damage", [None, Data({}, {})], ids=["deleted", "emptied"])
@pytest.mark.parametrize("ending", ["kill", "stop"])
async def test_a_large_ledger_is_written_again(damage, ending):
    async with Rig("google") as rig:
        await rig.kill()
        job, ledger, chance = rig.job(count=500_000, suspend=True), make_job(500_000).ledger, random.Random(1)
        ledger.uid = job.uid
        ledger.succeeded.update(index for index in range(500_000) if chance.random() < 0.5)
        key = (job.namespace, f"poolkeeper-{job.uid}-ledger")
        rig.cluster.config_maps[key] = Data({}, {"ledger": migrations.encode(ledger)}, version=1)
        rig.set_status(job, {"ledger": f"configmap:poolkeeper-{job.uid}-ledger"})
        rig.start()
        await rig.shows(job, "Admitted", "Suspended")
        rig.cluster.config_maps = {key: damage} if damage else {}
        if ending == "kill":
            await asyncio.sleep(6)
        await getattr(rig, ending)()
        rig.start()
        rig.edit(job, suspend=False)
        await rig.shows(job, "Admitted", "PoolNotFound")
        assert rig.status(job)["succeeded"] == len(ledger.succeeded)


@on_virtual_time
async def test_a_large_ledger_that_another_replica_has_taken_further_is_kept():
    async with Rig("google") as rig:
        await rig.kill()
        job, ledger, chance = rig.job(count=500_000, suspend=True), make_job(500_000).ledger, random.Random(1)
        ledger.uid = job.uid
        ledger.succeeded.update(index for index in range(10, 500_000) if chance.random() < 0.5)
        name = f"poolkeeper-{job.uid}-ledger"
        await rig.cluster.write_config_map(job, name, {"ledger": migrations.encode(ledger)})
        rig.set_status(job, {"ledger": f"configmap:{name}"})
        rig.start()
        await rig.shows(job, "Admitted", "Suspended")
        ledger.succeeded.update(range(10))
        ledger.revision += 100
        await rig.cluster.write_config_map(job, name, {"ledger": migrations.encode(ledger)})
        await asyncio.sleep(30)
        stored = migrations.decode(rig.cluster.config_maps[job.namespace, name].values["ledger"], job.uid, 0)
        assert len(stored.succeeded) == rig.status(job)["succeeded"] == len(ledger.succeeded)


@on_virtual_time
async def test_an_absurd_price_leaves_a_status_that_is_json():
    async with busy_rig("google", prices={"spot": 1.7e308, "dedicated": 1.7e308}) as (rig, pool, job):
        await rig.succeeded(job)
        json.dumps(rig.status(pool), allow_nan=False)
        assert rig.status(pool)["cost"]["spend"] > 0


@on_virtual_time
async def test_a_time_to_live_starts_anew_after_a_rerun_and_adds_no_polls():
    async def calls_in_an_hour(**ttl):
        async with Rig("azure", latency=0) as rig:
            rig.pool()
            rig.tasks.fate = lambda _: TryOutcome(60, exit_code=1)
            job = rig.job(**ttl)
            await rig.ended(job)
            rig.tasks.fate = lambda _: TryOutcome(9000)
            rig.edit(job, rerun=1)
            await rig.running(job, 1)
            rig.calls.clear()
            await asyncio.sleep(3600)
            calls = rig.calls.total()
            await rig.succeeded(job)
            await asyncio.sleep(700)
            return calls, rig.exists(job)

    (plain, stays), (with_ttl, outstays) = await calls_in_an_hour(), await calls_in_an_hour(ttlSecondsAfterFinished=600)
    assert stays and not outstays and with_ttl <= 1.05 * plain
