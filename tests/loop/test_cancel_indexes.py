"""`cancelIndexes` ends some of a job's tasks, and leaves the others."""

import asyncio

from poolkeeper.simulation.cloud import TryOutcome
from tests.support.rig import Rig, clouds, on_virtual_time


@clouds
@on_virtual_time
async def test_a_running_and_a_queued_task_end_and_the_others_run_once(backend):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda run: TryOutcome(50_000 if run.index == 1 else 600)
        rig.pool()
        job = rig.job(count=20, retries=3, maxFailedTasks=0)
        await rig.running(job, 8)
        rig.edit(job, cancelIndexes="1,19")
        await rig.restart()
        status = await rig.ended(job, patience=10_000)
        assert (status["succeededIndexes"], status["failedIndexes"]) == ("0,2-18", "1,19")
        assert rig.condition(job, "Failed")["message"] == "tasks 1,19 were cancelled"
        assert sorted(run.index for run in rig.tasks.runs) == list(range(19))
        assert not rig.tasks.running

        rig.tasks.fate = lambda _: TryOutcome(60)
        rig.edit(job, cancelIndexes=None, rerun=1)
        await rig.succeeded(job)
        assert rig.tasks.successes == list(range(20))


@clouds
@on_virtual_time
async def test_a_task_that_has_succeeded_keeps_its_result(backend):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda run: TryOutcome(60 + 3000 * run.index)
        rig.pool()
        job = rig.job(count=2)
        await rig.until(lambda: rig.status(job).get("succeeded"))
        rig.edit(job, cancelIndexes="0,7")
        await rig.succeeded(job)


@clouds
@on_virtual_time
async def test_a_cancelled_task_is_not_retried_and_its_downstream_task_is_skipped(backend):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda run: TryOutcome(300, int(run.index == 0)) if run.index < 2 else TryOutcome(900)
        rig.pool()
        first = rig.job("first", count=3, retries=50)
        second = rig.job("second", count=3, after=[{"job": "first", "when": "EachTask"}], cancelIndexes="2")
        await rig.running(first, 3)
        rig.edit(first, cancelIndexes="0")
        status = await rig.ended(second)
        assert (status["skippedIndexes"], status["succeededIndexes"], status["failedIndexes"]) == ("0", "1", "2")
        assert [run.index for run in rig.tasks.runs].count(0) == 1


@clouds
@on_virtual_time
async def test_cancelling_every_task_before_a_node_is_up_runs_none(backend):
    async with Rig(backend, boot=600) as rig:
        rig.pool()
        job = rig.job(count=4)
        await asyncio.sleep(120)
        rig.edit(job, cancelIndexes="0-3")
        assert (await rig.ended(job))["failed"] == 4
        assert not rig.tasks.runs
