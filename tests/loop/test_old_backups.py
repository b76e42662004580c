"""A restore from a backup that is older than what the cloud holds."""

import asyncio
import itertools

import pytest

from poolkeeper.simulation.cloud import TryOutcome
from tests.support.rig import Rig, clouds, on_virtual_time

pytestmark = clouds
restores = pytest.mark.parametrize("keep_uids", [False, True], ids=["velero", "etcd"])


async def rerun(rig, job, indexes):
    number = rig.body(job)["spec"].get("rerun", 0) + 1
    rig.edit(job, rerun=number, rerunOptions={"rerun": number, "indexes": indexes})
    await rig.until(lambda: rig.status(job)["observedGeneration"] == rig.body(job)["metadata"]["generation"], every=0.1)


def assert_no_task_ran_twice_at_once(rig):
    for earlier, later in itertools.combinations(rig.tasks.runs, 2):
        assert earlier.index != later.index or earlier.ended <= later.began, (earlier, later)


def overwritten(rig, job):
    return list(rig.ledger(job).overwritten or ())


@restores
@pytest.mark.parametrize("seconds", [60, 3000], ids=["ended", "running"])
@on_virtual_time
async def test_every_task_runs_though_the_ledger_never_knew_the_last_ones_sent(backend, keep_uids, seconds):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(seconds)
        rig.pool()
        job = rig.job(count=7, parallelism=3, suspend=True)
        await rig.until(lambda: "ledger" in rig.status(job))
        backup = rig.back_up()
        rig.edit(job, suspend=False)
        await rig.running(job, 3)
        await rig.kill()
        await asyncio.sleep(300)
        job = (await rig.go_back_to(backup, keep_uids))["job"]
        rig.edit(job, suspend=False, parallelism=7)
        await rig.succeeded(job)
        assert set(rig.tasks.successes) == set(range(7))
        assert_no_task_ran_twice_at_once(rig)
        await rig.leaves_nothing()


@restores
@on_virtual_time
async def test_no_task_starts_in_one_pool_while_a_lost_try_of_it_runs_in_another(backend, keep_uids):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(3000)
        rig.pool("north", minNodes=2)
        south = rig.pool("south")
        job = rig.job(count=16, pools=["south", "north"], suspend=True)
        await asyncio.sleep(600)
        backup = rig.back_up()
        rig.edit(job, suspend=False)
        await rig.running(job, 16)
        restored = await rig.go_back_to(backup, keep_uids)
        rig.edit(restored[south.name], scaling={"mode": "Paused"})
        rig.edit(restored["job"], suspend=False)
        await asyncio.sleep(900)
        assert len(rig.tasks.running) == rig.status(restored["job"])["running"] > 0
        rig.edit(restored[south.name], scaling={"mode": "Active"})
        await rig.succeeded(restored["job"])
        assert_no_task_ran_twice_at_once(rig)
        await rig.leaves_nothing()


@restores
@pytest.mark.parametrize("has_ended", [True, False])
@on_virtual_time
async def test_nothing_of_a_lost_run_counts_for_a_new_one_with_its_number(backend, keep_uids, has_ended):
    async with Rig(backend) as rig:
        rig.pool()
        job = rig.job(count=4)
        await rig.succeeded(job)
        backup = rig.back_up()
        rig.tasks.fate = lambda _: TryOutcome(3000)
        await rerun(rig, job, "0-2")
        await (rig.succeeded(job) if has_ended else rig.running(job, 3))
        # The rerun is asked for again before any pool has been asked.
        asked = {ref: body | {"spec": rig.body(ref)["spec"]} for ref, body in backup.objects.items()}
        job = (await rig.go_back_to(backup._replace(objects=asked), keep_uids))["job"]
        await rig.until(lambda: rig.ledger(job).run == 1)
        await rig.succeeded(job)
        began = rig.ledger(job).run_began
        assert sorted(run.index for run in rig.tasks.runs if run.run_began == began and run.exit_code == 0) == [0, 1, 2]
        assert_no_task_ran_twice_at_once(rig)
        await rig.restart()
        await asyncio.sleep(60)
        assert overwritten(rig, job) == []
        await rig.leaves_nothing()


@restores
@on_virtual_time
async def test_a_finished_job_learns_what_lost_runs_redid_and_they_are_ended(backend, keep_uids):
    async with Rig(backend) as rig:
        rig.pool()
        job = rig.job(count=6)
        await rig.succeeded(job)
        backup = rig.back_up()
        await rerun(rig, job, "1")
        await rig.succeeded(job)
        rig.tasks.fate = lambda _: TryOutcome(30_000)
        await rerun(rig, job, "3,4")
        await rig.running(job, 2)
        job = (await rig.go_back_to(backup, keep_uids))["job"]
        await asyncio.sleep(120)
        assert (rig.ledger(job).highest_run, overwritten(rig, job), rig.tasks.running) == (2, [1, 3, 4], [])
        await rig.leaves_nothing()


@on_virtual_time
async def test_a_restored_jobs_own_runs_are_not_lost_runs(backend):
    async with Rig(backend) as rig:
        rig.pool()
        await rig.succeeded(rig.job(count=3))
        job = (await rig.go_back_to(rig.back_up()))["job"]
        for indexes in ("0", "1"):
            await rerun(rig, job, indexes)
            await rig.succeeded(job)
            await rig.restart()
            await asyncio.sleep(60)
        assert (rig.ledger(job).run, overwritten(rig, job)) == (2, [])


@on_virtual_time
async def test_a_success_that_is_found_after_the_restore_may_be_overwritten_too(backend):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(600)
        rig.pool()
        job = rig.job(count=3)
        await rig.running(job, 3)
        backup = rig.back_up()
        await rig.succeeded(job)
        await rerun(rig, job, "1")
        await rig.succeeded(job)
        job = (await rig.go_back_to(backup))["job"]
        await rig.ended(job)
        assert (len(rig.tasks.runs), overwritten(rig, job)) == (4, [1])


@on_virtual_time
async def test_a_job_from_before_its_first_task_gets_its_finalizer_back(backend):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda _: TryOutcome(30_000)
        rig.pool()
        job = rig.job(count=3, suspend=True)
        await asyncio.sleep(60)
        backup = rig.back_up()
        rig.edit(job, suspend=False)
        await rig.running(job, 3)
        await rig.go_back_to(backup, keep_uids=True)
        await asyncio.sleep(5)
        assert rig.body(job)["metadata"].get("finalizers")


@restores
@on_virtual_time
async def test_a_restored_job_whose_ttl_has_passed_ends_its_lost_rerun_before_it_goes(backend, keep_uids):
    async with Rig(backend) as rig:
        rig.pool()
        job = rig.job(ttlSecondsAfterFinished=100, cancel=True)
        await rig.ended(job)
        backup = rig.back_up()
        rig.tasks.fate = lambda _: TryOutcome(10_000)
        rig.edit(job, rerun=1, cancel=None)
        await rig.running(job, 1)
        await asyncio.sleep(200)
        restored = await rig.go_back_to(backup, keep_uids)
        await rig.gone(restored["job"])
        await rig.until(lambda: not rig.tasks.running, patience=120)
