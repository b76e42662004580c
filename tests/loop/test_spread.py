"""A job with several pools, when one of them fails it."""

import asyncio
from collections import Counter

import pytest

from poolkeeper.api.names import TASK_ENV_LABEL
from poolkeeper.controller.cluster import Data
from poolkeeper.simulation.cloud import TryOutcome
from poolkeeper.simulation.trace import Trace
from tests.support.priced_rig import MINUTE, PLENTY, PricedRig
from tests.support.rig import NAMESPACE, Rig, clouds, on_virtual_time

BOTH = {"pools": ["first", "second"]}


def parts(rig, job, field):
    return [part.get(field) for part in rig.status(job)["pools"]]


@clouds
@pytest.mark.parametrize(
    ("first", "reason"),
    [
        (None, "PoolNotFound"),
        ({"node": {"cpu": 1}}, "ExceedsNodeSize"),
        ({"scaling": {"mode": "Paused"}}, "PoolPaused"),
        ({"scaling": {"mode": "Observe"}}, "PoolPaused"),
        ({"credentialsSecret": "absent"}, "PoolNotReady"),
    ],
)
@on_virtual_time
async def test_a_pool_that_cannot_run_it_leaves_the_job_to_the_next(backend, first, reason):
    async with Rig(backend) as rig:
        if first:
            rig.pool("first", **{backend: first} if "credentialsSecret" in first else first)
        rig.pool("second")
        job = rig.job(count=8, parallelism=4, resources={"cpu": 2}, **BOTH)
        await rig.running(job, 4)
        assert (parts(rig, job, "running"), parts(rig, job, "reason")) == ([0, 4], [reason, None])
        await rig.succeeded(job)
        assert parts(rig, job, "succeeded") == [0, 8]
        rig.delete(job)
        await rig.gone(job)


@on_virtual_time
async def test_a_task_that_fits_in_no_pool_fails_the_job_at_once():
    async with Rig("azure") as rig:
        rig.pool("first")
        rig.pool("second")
        message = await rig.shows(rig.job(resources={"cpu": 5}, **BOTH), "Failed", "ExceedsNodeSize", patience=20)
        assert "pool first" in message and "pool second" in message


@clouds
@on_virtual_time
async def test_a_deleted_pool_finishes_what_runs_and_hands_back_the_rest(backend):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(2000)
        first, _ = rig.pool("first", maxNodes=1), rig.pool("second", maxNodes=1)
        job = rig.job(count=24, **BOTH)
        await rig.running(job, 8)
        rig.delete(first)
        await rig.gone(first)
        await rig.succeeded(job)
        assert (parts(rig, job, "succeeded"), len(rig.tasks.runs)) == ([4, 20], 24)
        await rig.leaves_nothing()


@clouds
@on_virtual_time
async def test_parallelism_bounds_the_sum_through_kills(backend):
    async with Rig(backend) as rig:
        widths = []
        rig.tasks.fate = lambda run: widths.append(len(rig.tasks.running)) or TryOutcome(100 + 37 * (run.index % 7))
        rig.pool("first", maxNodes=1)
        rig.pool("second")
        job = rig.job(count=60, parallelism=6, **BOTH)
        while "completionTime" not in rig.status(job):
            await asyncio.sleep(rig.chance.uniform(1, 200))
            await rig.restart()
        assert (max(widths), Counter(run.index for run in rig.tasks.runs)) == (6, Counter(range(60)))
        assert all(parts(rig, job, "succeeded"))


@clouds
@on_virtual_time
async def test_a_pool_that_is_full_of_other_work_is_passed_over(backend):
    async with Rig(backend) as rig:
        rig.pool("first")
        rig.pool("second")
        other = rig.job("other", pool="first", count=8, priority=-1)
        rig.tasks.fate = lambda run: TryOutcome(10**5 if run.job_uid == other.uid else 60)
        await rig.running(other, 8)
        job = rig.job(count=8, parallelism=4, **BOTH)
        await rig.succeeded(job, patience=1800)
        assert parts(rig, job, "succeeded") == [0, 8]


@on_virtual_time
async def test_pools_with_different_storage_start_nothing_until_that_is_mended():
    async with Rig("azure") as rig:
        rig.cluster.secrets[NAMESPACE, "key"] = Data({TASK_ENV_LABEL: "true"}, {"accountKey": b"a2V5"})
        storage = {"url": "https://mystore.blob.core.windows.net/work", "credentialsSecret": "key"}
        rig.pool("first", storage=storage)
        second = rig.pool("second", storage=storage | {"url": f"{storage['url']}/other"})
        job = rig.job(checkpointEvery="1m", **BOTH)
        assert "first and second" in await rig.shows(job, "Admitted", "StorageDiffers")
        await asyncio.sleep(900)
        assert not rig.tasks.runs
        rig.edit(second, storage=storage | {"url": f"{storage['url']}/"})
        await rig.succeeded(job)


@on_virtual_time
async def test_pools_with_no_spot_do_not_keep_released_tasks_from_a_pool_that_has_nodes():
    async with Rig("google", trace=Trace(300, (0,))) as rig:
        rig.pool("upstream", maxNodes=4, capacity="Dedicated")
        rig.pool("first", maxNodes=1)
        rig.pool("second", maxNodes=1)
        rig.pool("dedicated", maxNodes=1, capacity="Dedicated")
        upstream = rig.job("upstream", pool="upstream", count=13)
        after = [{"job": "upstream", "when": "EachTask"}]
        job = rig.job(count=13, expectedTaskDuration="100s", after=after, pools=["first", "second", "dedicated"])
        # While one task is still to come, the others are gathered into waves.
        rig.tasks.fate = lambda run: TryOutcome(90_000 if (run.job_uid, run.index) == (upstream.uid, 12) else 100)
        await rig.until(lambda: rig.status(job).get("succeeded") == 12, patience=7200)


@on_virtual_time
async def test_slots_that_idle_at_the_end_of_a_wave_do_not_cancel_the_waves_of_another_pool():
    async with PricedRig("google", PLENTY) as rig:
        rig.add_pools("a", 1, prices={"spot": 1, "dedicated": 9})
        rig.add_pools("b", 1, prices={"spot": 2, "dedicated": 9})
        job = rig.submit("job", "ab", 11, 45, cpu=1)
        # One task keeps the first pool's only VM, while three slots beside it stay empty.
        rig.tasks.fate = lambda run: TryOutcome((180 if run is rig.tasks.runs[0] else 45) * MINUTE)
        await rig.succeeded(job, 190 * MINUTE)
        assert rig.calls["cancel_job"] == 0
