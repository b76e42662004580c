"""What the operator makes of a job's outputs, storage and checkpoints."""

import asyncio

import pytest

from poolkeeper.jobs.launcher import CONFLICT_EXIT_CODE, NOTHING_PUBLISHED_EXIT_CODE
from poolkeeper.simulation.cloud import TryOutcome
from tests.loop.test_dependencies import SHEET, after, runs_of
from tests.loop.test_reruns import rerun, write
from tests.support.real_launcher import RealLauncher, storage_named
from tests.support.rig import Rig, clouds, failing, on_virtual_time


@clouds
@on_virtual_time
async def test_tasks_that_publish_nothing_are_counted_and_fail_a_job_if_all_do(backend):
    async with Rig(backend) as rig:
        rig.pool(storage=storage_named(rig, "work"))
        rig.tasks.fate = lambda _: TryOutcome(1, NOTHING_PUBLISHED_EXIT_CODE)
        job = rig.job(count=20, outputs="out", retries=2)
        await rig.shows(job, "Failed", "NoResults")
        assert (rig.status(job)["publishedNothing"], len(rig.tasks.runs)) == (20, 20)
        rig.tasks.fate = lambda run: TryOutcome(1, NOTHING_PUBLISHED_EXIT_CODE if run.index else 0)
        status = await rerun(rig, job)
        assert (status["phase"], status["publishedNothing"], len(rig.tasks.runs)) == ("Succeeded", 19, 40)
        assert "recentFailures" not in status


@on_virtual_time
async def test_the_launchers_exit_codes_mean_nothing_in_a_job_without_outputs():
    async with Rig("google") as rig:
        rig.pool()
        rig.tasks.fate = lambda run: TryOutcome(1, (NOTHING_PUBLISHED_EXIT_CODE, CONFLICT_EXIT_CODE)[run.index])
        status = await rig.ended(rig.job(count=2))
        assert [failure["reason"] for failure in status["recentFailures"]] == ["Error", "Error"]


@clouds
@on_virtual_time
async def test_a_conflict_fails_the_job_without_retries(backend):
    async with Rig(backend) as rig:
        rig.pool(storage=storage_named(rig, "work"))
        rig.tasks.fate = lambda run: TryOutcome(1, CONFLICT_EXIT_CODE if run.index else 0)
        job = rig.job(count=6, outputs="out", retries=2)
        message = await rig.shows(job, "Failed", "OutputConflict")
        assert rig.status(job)["failedOutputs"] in message and len(rig.tasks.runs) == 6


@pytest.mark.parametrize(
    ("tasks", "outputs", "refusal"),
    [
        ({"items": ["a", "../b"]}, "out/{item}", "the item of task 1, '../b', holds a slash"),
        ({"items": [".."]}, "out/{item}", "is no name for a folder"),
        ({"items": [".poolkeeper"]}, "{item}", "is no name for a folder"),
        ({"items": ["a", "b", "a"]}, "out/{item}", "tasks 0 and 2 would share the folder 'out/a'"),
        ({"items": ["é" * 128]}, "out/{item}", "over 255 bytes"),
        ({"count": None, "matrix": {"model": ["org/a"]}}, "out/{item}", "'model=org/a', holds a slash"),
        ({"count": None, "matrix": {"seed": [1, "1"]}}, "out/{item}", "two values of seed"),
        ({"itemsFrom": SHEET}, "out/{item}", "tasks 0 and 1 would share"),
        ({"itemsFrom": SHEET}, "out/{item}-{index}", None),
        ({"items": ["../b"]}, "out/{index}", None),
    ],
)
@on_virtual_time
async def test_each_item_needs_a_folder_of_its_own(tasks, outputs, refusal):
    async with Rig("google") as rig:
        rig.pool(storage=storage_named(rig, "work"))
        write(rig, "sheet", csv="sample,lane\nliver,1\nliver,2\n")
        job = rig.job(outputs=outputs, **tasks)
        if refusal:
            assert refusal in await rig.shows(job, "Failed", "InvalidItems")
            assert not rig.tasks.runs
        else:
            await rig.succeeded(job)


@on_virtual_time
async def test_a_rerun_to_other_outputs_runs_every_task():
    async with Rig("google") as rig:
        rig.pool(storage=storage_named(rig, "work"))
        rig.tasks.fate = lambda run: TryOutcome(60, run.index)
        job = rig.job(count=2, outputs="first")
        await rig.ended(job)
        rig.tasks.fate = lambda _: TryOutcome(60)
        rig.edit(job, outputs="second", rerun=1)
        await rig.succeeded(job)
        assert runs_of(rig, job) == [0, 0, 1, 1]


@clouds
@on_virtual_time
async def test_a_job_waits_while_its_pool_has_other_storage(backend):
    async with Rig(backend) as rig:
        # Too much work for one wave.
        rig.tasks.fate = lambda _: TryOutcome(300)
        pool = rig.pool(storage=storage_named(rig, "first"))
        job = rig.job(count=40, parallelism=2, outputs="out")
        await rig.until(lambda: rig.status(job).get("succeeded"))
        rig.edit(pool, storage=storage_named(rig, "second"))
        assert "/first, but pool pool now has" in await rig.shows(job, "Admitted", "StorageChanged")
        await rig.restart()
        await asyncio.sleep(3 * 3600)
        assert rig.status(job)["succeeded"] < 40 and not rig.tasks.running
        rig.edit(pool, storage=storage_named(rig, "first"))
        await rig.succeeded(job)
        rig.edit(pool, storage=storage_named(rig, "second"))
        rig.edit(job, rerun=1, rerunOptions={"rerun": 1, "indexes": "0"})
        await rig.shows(job, "Admitted", "StorageChanged")
        rig.edit(job, cancel=True)
        await rig.ended(job)
        rig.edit(job, cancel=None, rerun=2, rerunOptions={"rerun": 2, "all": True})
        await rig.succeeded(job)


@clouds
@on_virtual_time
async def test_tasks_that_the_cloud_had_not_taken_yet_do_not_go_to_the_new_storage(backend, tmp_path):
    async with Rig(backend) as rig:
        RealLauncher(rig, tmp_path, lambda _: (60, 'echo >"$TASK_OUTPUT/$TASK_INDEX"'))
        pool = rig.pool(storage=storage_named(rig, "first"))
        job = rig.job(count=2, outputs="out")
        await rig.succeeded(job)
        rig.faults.append(failing(lambda name, _: name in ("create_job", "add_tasks"), cloud_only=True))
        rig.edit(job, rerun=1, rerunOptions={"rerun": 1, "indexes": "0"})
        await asyncio.sleep(600)
        rig.edit(pool, storage=storage_named(rig, "second"))
        await asyncio.sleep(600)
        rig.faults.clear()
        await asyncio.sleep(3600)
        assert not (tmp_path / "second").exists()
        await rig.shows(job, "Admitted", "StorageChanged")
        rig.edit(pool, storage=storage_named(rig, "first"))
        await rig.succeeded(job)


@on_virtual_time
async def test_a_job_that_comes_back_to_a_storage_clears_up_after_the_rows_that_it_lost_meanwhile(tmp_path):
    async with Rig("google") as rig:
        RealLauncher(rig, tmp_path, lambda _: (60, 'echo >"$TASK_OUTPUT/$TASK_ITEM"'))
        pool = rig.pool(storage=storage_named(rig, "first"))
        write(rig, "sheet", csv="sample\nliver\nlung\n")
        await rig.succeeded(job := rig.job(itemsFrom=SHEET, outputs="out"))
        write(rig, "sheet", csv="sample\nliver\n")
        for bucket in ("second", "first"):
            rig.edit(pool, storage=storage_named(rig, bucket))
            await rerun(rig, job, reload=True, all=True)
            assert [path.name for path in (tmp_path / bucket / "out").iterdir()] == ["liver"]


@clouds
@on_virtual_time
async def test_a_job_with_no_result_yet_follows_a_corrected_storage(backend):
    async with Rig(backend) as rig:
        pool = rig.pool(storage=storage_named(rig, "typo"))
        rig.tasks.fate = lambda run: TryOutcome(600, run.attempt == 1)
        job = rig.job(count=2, outputs="out", retries=1)
        await rig.running(job, 2)
        rig.edit(pool, storage=storage_named(rig, "work"))
        await rig.succeeded(job)


@on_virtual_time
async def test_a_checkpoint_lasts_until_the_row_or_the_upstream_task_changes(tmp_path):
    def plan(variables):
        script = f'echo "$TASK_ITEM" >>"$TASK_CHECKPOINT/seen"; cp "$TASK_CHECKPOINT/seen" {tmp_path}/seen; exit 1'
        return 60, script if "POOLKEEPER_CHECKPOINTS" in variables else "true"

    async def seen():
        await rig.ended(job)
        return (tmp_path / "seen").read_text().split()

    async with Rig("google") as rig:
        RealLauncher(rig, tmp_path, plan)
        rig.pool(storage=storage_named(rig, "work"))
        write(rig, "sheet", csv="sample\nlnug\n")
        first = rig.job("first")
        job = rig.job(itemsFrom=SHEET, checkpointEvery="1m", **after("first", "EachTask"))
        await rig.ended(job)
        await rerun(rig, job, reload=True)
        assert await seen() == ["lnug", "lnug"]
        write(rig, "sheet", csv="sample\nlung\n")
        await rerun(rig, job, reload=True)
        await rerun(rig, job)
        assert await seen() == ["lung", "lung"]
        await rerun(rig, first, all=True)
        assert await seen() == ["lung"]
        await rerun(rig, job, fresh=True)
        assert (await seen(), len(runs_of(rig, job))) == (["lung"], 6)
        rig.edit(job, command=["mended"])
        await rerun(rig, job, all=True)
        assert await seen() == ["lung"]


@on_virtual_time
async def test_a_rerun_that_succeeds_leaves_no_failure_in_any_pool():
    async with Rig("google") as rig:
        rig.pool("north")
        rig.pool("south")
        rig.tasks.fate = lambda run: TryOutcome(60, run.index < 3)
        job = rig.job(pools=["north", "south"], count=6)
        assert sum(part["failed"] for part in (await rig.ended(job))["pools"]) == 3
        rig.tasks.fate = lambda _: TryOutcome(60)
        assert sum(part["failed"] for part in (await rerun(rig, job, indexes="1"))["pools"]) == 2
        assert sum(part["failed"] for part in (await rerun(rig, job))["pools"]) == 0


@on_virtual_time
async def test_rows_that_swap_places_go_downstream_only_when_both_are_redone():
    """Until then, one sample's old files lie beside its new ones."""
    async with Rig("google") as rig:
        rig.pool(storage=storage_named(rig, "work"))
        write(rig, "sheet", csv="sample\nliver\nlung\nskin\n")
        trim = rig.job("trim", itemsFrom=SHEET, outputs="out/{item}")
        align = rig.job("align", itemsFrom=SHEET, **after("trim", "EachTask"))
        await rig.succeeded(align)
        rig.tasks.fate = lambda run: TryOutcome(5000 if (run.job_uid, run.index) == (trim.uid, 1) else 60)
        write(rig, "sheet", csv="sample\nlung\nliver\nskin\n")
        rig.edit(trim, rerun=1, rerunOptions={"rerun": 1, "reload": True, "all": True})
        await asyncio.sleep(3000)
        assert [rig.status(job)["succeededIndexes"] for job in (trim, align)] == ["0,2", "2"]
        await rig.succeeded(align)


@on_virtual_time
async def test_a_job_that_gathers_the_old_result_of_a_failed_redo_is_stale():
    async with Rig("google") as rig:
        rig.pool(storage=storage_named(rig, "work"))
        first, report = rig.job("first", count=2, outputs="out"), rig.job("report", **after("first", "Ended"))
        await rig.succeeded(report)
        rig.tasks.fate = lambda run: TryOutcome(60, run.job_uid == first.uid)
        await rerun(rig, first, indexes="1")
        await rig.succeeded(report)
        await rig.shows(report, "Stale", "UpstreamStale", patience=0)
        rig.tasks.fate = lambda _: TryOutcome(60)
        await rerun(rig, first)
        await rig.succeeded(report)
        assert rig.condition(report, "Stale")["status"] == "False"


@on_virtual_time
async def test_a_job_after_one_whose_outputs_have_moved_is_stale_until_it_is_rerun():
    async with Rig("google") as rig:
        rig.pool(storage=storage_named(rig, "work"))
        first, report = rig.job("first", count=2, outputs="old"), rig.job("report", **after("first"))
        await rig.succeeded(report)
        rig.edit(first, outputs="new", rerun=1)
        await rig.succeeded(first)
        await rig.restart()
        await asyncio.sleep(900)
        assert "now publishes to new" in await rig.shows(report, "Stale", "UpstreamChanged", patience=0)
        assert sum(run.job_uid == report.uid for run in rig.tasks.runs) == 1
        await rerun(rig, report, all=True)
        assert rig.condition(report, "Stale")["status"] == "False"


@on_virtual_time
async def test_a_job_waits_while_its_inputs_are_on_a_storage_that_the_pool_has_left():
    async with Rig("google") as rig:
        pool = rig.pool(storage=storage_named(rig, "first"))
        first = rig.job("first", outputs="out")
        await rig.succeeded(first)
        rig.edit(pool, storage=storage_named(rig, "second"))
        job = rig.job(**after("first"))
        assert "results of job first are in gs://first" in await rig.shows(job, "Admitted", "StorageChanged")
        await rerun(rig, first, all=True)
        await rig.succeeded(job)
        assert runs_of(rig, job) == [0]


@clouds
@on_virtual_time
async def test_a_job_costs_at_least_its_tries_whether_they_are_stopped_or_unwatched(backend):
    async with Rig(backend) as rig:
        rig.pool(prices={"spot": 3600, "dedicated": 3600})
        rig.tasks.fate = lambda _: TryOutcome(5000)
        stopped, unwatched = (rig.job(name, resources={"cpu": 4}) for name in ("stopped", "unwatched"))
        await asyncio.gather(rig.running(stopped, 1), rig.running(unwatched, 1))
        await asyncio.sleep(1000)
        rig.edit(stopped, cancel=True)
        assert 1000 <= (await rig.ended(stopped))["usage"]["cost"] < 1300
        await rig.kill()
        await asyncio.sleep(5000)
        rig.start()
        assert 5000 <= (await rig.succeeded(unwatched))["usage"]["cost"] < 5600
