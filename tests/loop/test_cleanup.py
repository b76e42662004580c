"""Whatever happens to a pool or a job in the cluster, nothing of it is left in the cloud."""

import asyncio
import itertools

import pytest

from poolkeeper.api import names
from poolkeeper.api.conditions import Reason
from poolkeeper.backends.kube_api import FORBIDDEN, ApiError
from poolkeeper.simulation.cloud import TryOutcome
from tests.support.rig import Rig, busy_rig, clouds, failing, on_virtual_time

pytestmark = clouds
ABANDON = {names.ABANDON_ANNOTATION: "true"}


async def is_cleaned(rig):
    await rig.until(lambda: not rig.cloud.leftovers() and not rig.cloud.vms, patience=900)


@on_virtual_time
@pytest.mark.parametrize("while_away", [False, True])
async def test_finalizers_that_a_replace_strips_are_put_back(backend, while_away):
    async with busy_rig(backend) as (rig, pool, job):
        if while_away:
            await rig.kill()
        for ref in (pool, job):
            rig.set_metadata(ref, finalizers=["example.com/theirs"])
        if while_away:
            rig.start()
        await asyncio.sleep(15)
        for ref in (pool, job):
            assert rig.body(ref)["metadata"]["finalizers"] == ["example.com/theirs", names.FINALIZER]


@on_virtual_time
async def test_a_job_that_vanishes_is_cleaned_up_through_failing_calls(backend):
    async with busy_rig(backend) as (rig, _, job):
        rig.faults.append(failing(lambda *_: True))
        rig.force_delete(job)
        await asyncio.sleep(200)
        rig.faults.clear()
        await rig.until(lambda: not rig.tasks.running, patience=300)
        await rig.leaves_nothing()


@on_virtual_time
async def test_a_pool_that_vanishes_is_released_and_its_jobs_finish_in_a_namesake(backend):
    async with busy_rig(backend) as (rig, pool, job):
        rig.force_delete(pool)
        await is_cleaned(rig)
        await rig.shows(job, "Admitted", "PoolNotFound")
        rig.tasks.fate = lambda _: TryOutcome(60)
        rig.pool()
        await rig.succeeded(job)
        assert rig.tasks.successes == list(range(8))
        await rig.leaves_nothing()


@on_virtual_time
async def test_a_namesake_waits_until_the_vanished_pool_is_given_up(backend):
    async with busy_rig(backend) as (rig, pool, _):
        rig.faults.append(failing(lambda *_: True, cloud_only=True))
        rig.force_delete(pool)
        namesake = rig.pool()
        await rig.shows(namesake, "Ready", "EarlierPoolRemains")
        await rig.shows(namesake, "Ready", "CloudUnavailable")


@on_virtual_time
async def test_late_news_of_a_deleted_pool_does_not_end_its_namesake(backend):
    async with Rig(backend) as rig:
        first = rig.pool()
        late_news = rig.body(first)
        rig.delete(first)
        rig.pool()
        job = rig.job()
        await rig.running(job, 1)
        rig.manager.changed(first.kind, late_news)
        await rig.succeeded(job)
        assert len(rig.tasks.runs) == 1


@on_virtual_time
async def test_a_namespace_that_loses_its_secrets_first_is_cleaned_up(backend):
    async with busy_rig(backend) as (rig, pool, _):
        rig.cluster.secrets.clear()
        await rig.shows(pool, "Ready", "SecretNotFound")
        await rig.leaves_nothing()


@on_virtual_time
async def test_kept_credentials_start_nothing(backend):
    async with busy_rig(backend, maxNodes=4) as (rig, pool, job):
        rig.cluster.secrets.clear()
        await rig.shows(pool, "Ready", "SecretNotFound")
        waiting = rig.job("waiting")
        rig.delete(job)
        await rig.gone(job)
        await asyncio.sleep(1800)
        assert not rig.tasks.running and waiting.uid not in {run.job_uid for run in rig.tasks.runs}
        assert rig.condition(pool, "Ready")["reason"] == "SecretNotFound"


@on_virtual_time
async def test_after_a_restart_without_the_secret_the_advice_can_be_followed(backend):
    async with busy_rig(backend) as (rig, pool, job):
        rig.cluster.secrets.clear()
        await rig.restart()
        for ref in (job, pool):
            rig.delete(ref)
        for ref in (job, pool):
            assert "poolkeeper orphans" in await rig.shows(ref, "CleanupBlocked", "SecretNotFound")
        for ref in (job, pool):
            rig.set_metadata(ref, annotations=ABANDON)
        await rig.gone(job, pool)


@on_virtual_time
async def test_a_secret_is_forgotten_with_its_pool(backend):
    async with busy_rig(backend) as (rig, *_):
        secrets = rig.manager._shared.secrets
        await rig.leaves_nothing()
        await asyncio.sleep(60)
        assert not secrets._reads and not rig.manager.owned_uids()


async def abandon_in_an_outage(rig, pool):
    rig.faults.append(failing(lambda *_: True, cloud_only=True))
    rig.set_metadata(pool, annotations=ABANDON)
    rig.delete(pool)
    await rig.gone(pool)
    rig.faults.clear()


@on_virtual_time
async def test_an_abandoned_pool_leaves_nothing_in_its_jobs(backend):
    async with busy_rig(backend, maxNodes=9) as (rig, pool, job):
        await abandon_in_an_outage(rig, pool)
        await rig.running(job, 0)
        assert len(rig.tasks.running) == 8
        assert rig.condition(job, "Degraded").get("status") != "True"
        rig.edit(job, suspend=True)
        namesake = rig.pool()
        await rig.shows(namesake, "Ready", "Ready")
        assert rig.status(namesake)["demand"] == 0
        rig.delete(job)
        await rig.gone(job)


@pytest.mark.long
@on_virtual_time
@pytest.mark.parametrize("pools", [["pool"], ["pool", "missing"]])
@pytest.mark.parametrize("how", ["abandoned", "abandoned before a restart", "removed while away"])
async def test_no_task_runs_both_in_a_new_pool_and_in_the_one_that_it_replaces(backend, pools, how):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(10_000)
        pool, job = rig.pool(), rig.job(count=8, pools=pools)
        await rig.running(job, 8)
        if how == "removed while away":
            await rig.stop()
            rig.force_delete(pool)
        else:
            await abandon_in_an_outage(rig, pool)
            await rig.running(job, 0)
        if how != "abandoned":
            await rig.restart()
        rig.pool()
        await rig.succeeded(job, patience=24 * 3600)
        assert rig.tasks.successes == list(range(8))
        for index in range(8):
            tries = [run for run in rig.tasks.runs if run.index == index]
            assert all(earlier.ended <= later.began for earlier, later in itertools.pairwise(tries))
        assert rig.ledger(job).abandoned is None and not rig.condition(job, "Stale")


@on_virtual_time
async def test_a_redo_is_stale_while_an_abandoned_try_could_replace_its_results(backend):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(1_000_000)
        pool, job = rig.pool(), rig.job(count=2, pools=["pool", "other"])
        await rig.running(job, 2)
        await abandon_in_an_outage(rig, pool)
        rig.tasks.fate = lambda _: TryOutcome(60)
        rig.pool("other")
        await rig.succeeded(job)
        assert not rig.condition(job, "Stale")
        for rerun, is_stale in ((1, "True"), (2, "False")):
            rig.edit(job, rerun=rerun, rerunOptions={"rerun": rerun, "all": True})
            await rig.succeeded(job)
            assert rig.condition(job, "Stale")["status"] == is_stale
        (told,) = rig.events("ResultsOverwritten")
        assert "poolkeeper orphans --remove" in told


@on_virtual_time
@pytest.mark.parametrize("how", ["delete", "force_delete"])
async def test_abandon_leaves_nothing_that_can_be_cleaned_up(backend, how):
    async with busy_rig(backend) as (rig, pool, job):
        for ref in (job, pool):
            rig.set_metadata(ref, annotations=ABANDON)
        getattr(rig, how)(job)
        await rig.gone(job)
        await rig.until(lambda: not rig.tasks.running, patience=300)
        getattr(rig, how)(pool)
        await is_cleaned(rig)


@on_virtual_time
async def test_a_healthy_pool_waits_for_its_jobs_though_it_is_abandoned(backend):
    async with busy_rig(backend) as (rig, pool, job):
        rig.set_metadata(pool, annotations=ABANDON)
        rig.delete(pool)
        await rig.succeeded(job)
        await rig.gone(pool)
        await is_cleaned(rig)


@on_virtual_time
async def test_abandon_that_is_set_ahead_applies_once_the_cleanup_is_blocked(backend):
    async with busy_rig(backend) as (rig, _, job):
        rig.set_metadata(job, annotations=ABANDON)
        rig.faults.append(failing(lambda *_: True, cloud_only=True))
        rig.delete(job)
        await rig.until(lambda: not rig.exists(job), patience=300)


@on_virtual_time
async def test_abandon_ends_a_cleanup_that_hangs_without_an_error(backend, monkeypatch):
    async def never_done(*_):
        return False

    async with busy_rig(backend) as (rig, pool, job):
        (loop,) = rig.manager._loops.values()
        monkeypatch.setattr(loop.session._backend, "withdraw", never_done)
        monkeypatch.setattr(loop.session._backend, "release", never_done)
        for ref in (job, pool):
            rig.delete(ref)
        await asyncio.sleep(1800)
        for ref in (job, pool):
            assert rig.exists(ref)
            rig.set_metadata(ref, annotations=ABANDON)
            await rig.until(lambda ref=ref: not rig.exists(ref), patience=60)


@on_virtual_time
async def test_a_namespace_that_takes_the_operators_role_with_it_is_cleaned_up(backend):
    async def forbid(reason, *_):
        if reason is Reason.KUBERNETES_UNAVAILABLE:
            raise ApiError(FORBIDDEN, "forbidden")

    async with busy_rig(backend) as (rig, pool, job):
        rig.faults.append(forbid)
        await asyncio.sleep(60)
        for ref in (job, pool):
            rig.delete(ref)
        await is_cleaned(rig)
