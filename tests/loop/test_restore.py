"""A restore from backup: every object is created anew, and its status is written a moment later."""

import asyncio

import pytest

from poolkeeper.simulation.cloud import TryOutcome
from tests.support.rig import Rig, busy_rig, clouds, on_virtual_time

pytestmark = clouds


@on_virtual_time
@pytest.mark.parametrize("operator_runs", [True, False])
async def test_a_restore_takes_the_work_back(backend, operator_runs):
    async with Rig(backend) as rig:
        rig.pool()
        await rig.succeeded(rig.job("finished"))
        rig.tasks.fate = lambda _: TryOutcome(3000)
        job = rig.job(count=12, finishWithin="9h")
        await rig.running(job, 8)
        held, deadline = rig.cloud.leftovers(), rig.status(job)["deadline"]
        await rig.kill()
        backup = rig.wipe()
        if operator_runs:
            rig.start()
        restored = await rig.restore(backup)
        if not operator_runs:
            rig.start()
        await asyncio.sleep(120)
        assert rig.cloud.leftovers() == held
        status = await rig.succeeded(restored["job"])
        assert (status["deadline"], status["originalUid"]) == (deadline, job.uid)
        assert len(rig.tasks.runs) == 13
        await rig.restart()
        await rig.leaves_nothing()


@on_virtual_time
async def test_what_began_before_a_late_status_is_withdrawn(backend):
    async with busy_rig(backend, maxNodes=4) as (rig, _, job):
        await rig.kill()
        backup = {job: rig.cluster.objects.pop(job)}
        rig.start()
        restored = await rig.restore(backup, gap=900)
        await rig.until(lambda: {run.job_uid for run in rig.tasks.running} == {job.uid}, patience=300)
        await rig.succeeded(restored["job"])
        assert rig.tasks.successes == list(range(8))
        await rig.leaves_nothing()


@on_virtual_time
async def test_a_copy_without_a_status_starts_afresh(backend):
    async with Rig(backend) as rig:
        rig.pool()
        job = rig.job()
        await rig.succeeded(job)
        body = rig.body(job)
        copy = rig.cluster.create(
            job.kind, job.namespace, "copy", body["spec"], finalizers=body["metadata"]["finalizers"]
        )
        await rig.succeeded(copy)
        assert [run.job_uid for run in rig.tasks.runs] == [job.uid, copy.uid]


@on_virtual_time
async def test_a_copy_of_what_still_exists_leaves_the_original_alone(backend):
    async with busy_rig(backend) as (rig, pool, job):
        rig.create_secrets("elsewhere")
        copies = await rig.restore({ref: rig.body(ref) for ref in (job, pool)}, namespace="elsewhere")
        await rig.until(lambda: len(rig.tasks.running) == 16)
        await rig.restart()
        for copy in copies.values():
            rig.delete(copy)
        await rig.gone(*copies.values())
        await rig.succeeded(job)
        assert sum(run.job_uid == job.uid for run in rig.tasks.runs) == 8
        await rig.leaves_nothing()


@on_virtual_time
async def test_a_restore_stops_the_clean_up_of_what_had_vanished(backend):
    async with busy_rig(backend) as (rig, pool, job):
        backup = {ref: rig.body(ref) for ref in (job, pool)}
        for ref in backup:
            rig.force_delete(ref)
        restored = await rig.restore(backup)
        await rig.succeeded(restored["job"])
        assert rig.tasks.successes == list(range(8))
        await rig.leaves_nothing()
