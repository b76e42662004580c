"""Later stages follow their inputs."""

import asyncio
import contextlib

import pytest

from poolkeeper.simulation.cloud import TryOutcome
from tests.loop.test_dependencies import SHEET, after, runs_of
from tests.loop.test_reruns import rerun, write
from tests.support.rig import Rig, clouds, failing, on_virtual_time

ROWS = "sample,reads,ref\nliver,liver.fq,hg38\nlung,WRONG.fq,oops\nskin,skin.fq,hg38\n"
MENDED = ROWS.replace("WRONG.fq,oops", "lung.fq,hg38")


def stale(rig, job):
    condition = rig.condition(job, "Stale")
    return condition["reason"] if condition.get("status") == "True" else None


def items_tried(rig, job):
    return [failure["item"] for failure in rig.status(job)["recentFailures"]]


@contextlib.asynccontextmanager
async def pipeline(backend="google", pool=None, **align_fields):
    """Three stages that have succeeded, with their tries forgotten."""
    async with Rig(backend) as rig:
        rig.pool(**pool or {})
        write(rig, "sheet", csv=ROWS)
        trim = rig.job("trim", itemsFrom=SHEET)
        align = rig.job("align", itemsFrom=SHEET, **after("trim", "EachTask"), **align_fields)
        report = rig.job("report", count=2, **after("align"))
        await rig.succeeded(report)
        rig.tasks.runs.clear()
        yield rig, trim, align, report


@clouds
@on_virtual_time
async def test_a_corrected_row_is_redone_down_the_chain(backend):
    async with pipeline(backend) as (rig, trim, align, report):
        write(rig, "sheet", csv=MENDED)
        await rerun(rig, trim, reload=True)
        assert "--indexes 1" in await rig.shows(trim, "RerunRefused", "SucceededRowChanged")
        await rig.shows(align, "SourceChanged", "SheetChanged")
        assert (rig.tasks.runs, rig.status(align).get("rerun")) == ([], None)
        rig.edit(trim, rerun=2, rerunOptions={"rerun": 2, "reload": True, "indexes": "1"})
        await rig.until(lambda: rig.status(trim)["observedGeneration"] == 3, every=0.001)
        assert [rig.status(job)["phase"] for job in (align, report)] == ["Queued", "Queued"]
        await rig.succeeded(report)
        assert [runs_of(rig, job) for job in (trim, align, report)] == [[1], [1], [0, 1]]
        await rig.shows(align, "SourceChanged", "Resolved")
        await rig.leaves_nothing()
        assert list(rig.cluster.config_maps) == [("default", "sheet")]


@on_virtual_time
async def test_added_rows_go_down_the_chain_and_a_reload_that_adds_none_does_not():
    async with pipeline() as (rig, trim, align, report):
        await rerun(rig, trim, reload=True)
        await asyncio.sleep(600)
        assert rig.tasks.runs == []
        write(rig, "sheet", csv=ROWS + "gut,gut.fq,hg38\n")
        await rerun(rig, trim, reload=True)
        await rig.succeeded(report)
        assert [runs_of(rig, job) for job in (trim, align, report)] == [[3], [3], [0, 1]]


@pytest.mark.parametrize("tasks", [{"itemsFrom": SHEET}, {"count": 2}])
@on_virtual_time
async def test_a_row_that_takes_the_index_of_a_removed_one_is_waited_for(tasks):
    async with Rig("azure") as rig:
        rig.pool(minNodes=1)
        write(rig, "sheet", csv="sample\nliver\nlung\n")
        trim, align = rig.job("trim", itemsFrom=SHEET), rig.job("align", **tasks, **after("trim", "EachTask"))
        await rig.succeeded(align)
        write(rig, "sheet", csv="sample\nliver\n")
        await rerun(rig, trim, reload=True, all=True)
        await asyncio.sleep(3600)
        write(rig, "sheet", csv="sample\nliver\nskin\n")
        await rerun(rig, trim, reload=True)
        await rig.succeeded(align)
        last_try = {run.job_uid: run for run in rig.tasks.runs if run.index == 1}
        assert last_try[align.uid].began >= last_try[trim.uid].ended


@on_virtual_time
async def test_a_redo_that_later_jobs_could_not_save_is_found_after_a_restart():
    async with pipeline() as (rig, trim, align, report):
        rig.faults.append(failing(lambda name, args: name == "write_status" and args[0] != trim))
        await rerun(rig, trim, indexes="2")
        await rig.kill()
        rig.faults.clear()
        rig.start()
        await rig.until(lambda: runs_of(rig, report) == [0, 1])
        assert runs_of(rig, align) == [2]


@clouds
@pytest.mark.parametrize("slow", [{0}, {1}, {0, 1}])
@on_virtual_time
async def test_a_later_job_that_is_still_running_redoes_only_that_task(backend, slow):
    async with Rig(backend) as rig:
        rig.pool()
        trim = rig.job("trim", count=3)
        await rig.succeeded(trim)
        rig.tasks.fate = lambda run: TryOutcome(5000 if run.job_uid != trim.uid and run.index in slow else 60)
        align = rig.job("align", count=3, **after("trim", "EachTask"))
        await rig.until(lambda: rig.status(align).get("succeeded") == 3 - len(slow))
        await rerun(rig, trim, indexes="1")
        redone_at = max(run.ended for run in rig.tasks.runs if run.job_uid == trim.uid)
        await rig.restart()
        await rig.succeeded(align)
        assert runs_of(rig, align) == [0, 1, 1, 2]
        assert rig.tasks.runs[-1].began > redone_at and rig.tasks.runs[-1].exit_code == 0
        await rig.leaves_nothing()


@on_virtual_time
async def test_a_redo_stays_within_the_later_jobs_cap():
    # The nodes are always there, so that the job pays only for its tries.
    pool = {"prices": {"spot": 60, "dedicated": 60}, "minNodes": 2}
    async with pipeline("azure", pool, maxCost=1) as (rig, trim, align, report):
        await rerun(rig, trim, all=True)
        await rig.shows(align, "Admitted", "MaxCostReached")
        assert rig.status(align)["usage"]["cost"] <= 1
        rig.edit(align, maxCost=10)
        await rig.succeeded(report)
        assert runs_of(rig, align) == [0, 1, 2]


@on_virtual_time
async def test_a_redo_that_fails_fails_the_later_jobs_and_a_cancelled_one_stays_so():
    async with pipeline() as (rig, trim, align, report):
        rig.edit(report, cancel=True)
        rig.tasks.fate = lambda _: TryOutcome(60, 1)
        await rerun(rig, trim, indexes="1")
        await rig.shows(align, "Failed", "UpstreamFailed")
        assert (rig.status(align)["succeededIndexes"], rig.condition(align, "Complete")) == ("0,2", {})
        rig.tasks.fate = lambda _: TryOutcome(60)
        await rerun(rig, trim)
        await rig.succeeded(align)
        await rig.shows(report, "Failed", "Cancelled")
        assert (rig.status(report)["succeeded"], runs_of(rig, report)) == (0, [])


@on_virtual_time
async def test_no_downstream_leaves_later_jobs_stale_until_they_are_redone():
    async with pipeline() as (rig, trim, align, report):
        await rerun(rig, trim, indexes="1", noDownstream=True)
        await rig.restart()
        await asyncio.sleep(600)
        assert [stale(rig, job) for job in (trim, align, report)] == [None, "UpstreamChanged", "UpstreamStale"]
        assert rig.condition(align, "Stale")["message"].endswith("poolkeeper rerun align --indexes 1")
        assert (rig.status(report)["phase"], len(rig.tasks.runs)) == ("Succeeded", 1)
        await rerun(rig, align, indexes="1")
        await rig.succeeded(report)
        assert [stale(rig, job) for job in (align, report)] == [None, None]


@on_virtual_time
async def test_a_namesake_leaves_later_jobs_stale():
    async with pipeline() as (rig, trim, align, report):
        rig.delete(trim)
        await rig.gone(trim)
        assert not stale(rig, align)
        await rig.succeeded(rig.job("trim", itemsFrom=SHEET))
        assert [stale(rig, job) for job in (align, report)] == ["UpstreamReplaced", "UpstreamStale"]
        await rerun(rig, align, all=True)
        await rig.succeeded(report)
        assert (runs_of(rig, align), stale(rig, align), stale(rig, report)) == ([0, 1, 2], None, None)


@on_virtual_time
async def test_a_restored_pipeline_is_not_stale_and_redoes_nothing():
    async with pipeline() as (rig, trim, _, report):
        await rerun(rig, trim, indexes="1")
        await rig.succeeded(report)
        await rig.kill()
        backup, tries = rig.wipe(), len(rig.tasks.runs)
        rig.start()
        restored = await rig.restore(backup)
        await asyncio.sleep(900)
        assert ([stale(rig, job) for job in restored.values()], len(rig.tasks.runs)) == ([None] * 4, tries)


@on_virtual_time
async def test_a_later_job_that_alone_takes_a_corrected_row_is_stale():
    async with pipeline() as (rig, trim, align, report):
        write(rig, "sheet", csv=MENDED)
        await rerun(rig, align, reload=True, indexes="1")
        assert stale(rig, align) == "RowsDiffer"
        await rerun(rig, trim, reload=True, indexes="1")
        await rig.succeeded(report)
        assert (runs_of(rig, align), stale(rig, align)) == ([1, 1], None)


@on_virtual_time
async def test_a_later_job_that_keeps_its_own_copy_of_a_corrected_sheet_is_stale_until_it_reloads():
    async with Rig("google") as rig:
        rig.pool()
        for name in ("sheet", "copy"):
            write(rig, name, csv=ROWS)
        rig.tasks.fate = lambda run: TryOutcome(60, run.index == 1)
        trim = rig.job("trim", itemsFrom=SHEET)
        copy = SHEET | {"configMapKeyRef": {"name": "copy", "key": "csv"}}
        await rig.ended(align := rig.job("align", itemsFrom=copy, **after("trim", "EachTask")))
        rig.tasks.fate = lambda _: TryOutcome(60)
        write(rig, "sheet", csv=MENDED)
        await rerun(rig, trim, reload=True)
        await rig.succeeded(align)
        assert stale(rig, align) == "RowsDiffer"
        write(rig, "copy", csv=MENDED.replace("hg38", "hg19"))
        await rerun(rig, align, reload=True, all=True)
        assert stale(rig, align) is None


@on_virtual_time
async def test_results_of_an_earlier_command_are_stale_in_that_job_alone():
    async with pipeline() as (rig, trim, align, _):
        rig.edit(trim, command=["better"], rerun=1, rerunOptions={"rerun": 1, "indexes": "1"})
        assert "tasks 0,2 succeeded" in await rig.shows(trim, "Stale", "CommandChanged")
        await rig.succeeded(align)
        assert not stale(rig, align)
        await rerun(rig, trim, all=True)
        assert not stale(rig, trim)


@pytest.mark.parametrize("sheet_now", [ROWS.replace("liver", "heart"), "not,a\nsheet,at,all\n"])
@on_virtual_time
async def test_a_later_job_takes_the_rows_that_the_first_pinned(sheet_now):
    async with Rig("google") as rig:
        rig.pool()
        write(rig, "sheet", csv=ROWS)
        await rig.succeeded(rig.job("trim", itemsFrom=SHEET))
        write(rig, "sheet", csv=sheet_now)
        rig.tasks.fate = lambda _: TryOutcome(60, 1)
        align = rig.job("align", itemsFrom=SHEET, **after("trim", "EachTask"))
        await rig.ended(align)
        assert sorted(items_tried(rig, align)) == ["liver", "lung", "skin"]


@pytest.mark.parametrize(
    ("first", "second", "refusal"),
    [
        ("a b c", "a c b", "index 1 is 'c' here, but 'b' in job first"),
        ("a b c", "x c b", "index 0 is 'x' here, but 'a' in job first"),
        ("a,1 a,2 b,1", "a,2 a,1 b,1", "index 0 is 'a,2' here, but 'a,1' in job first"),
        ("a b c", "a.bam b.bam c.bam", None),
        ("a,1 a,2 b,1", "a,x a,y b,x", None),
    ],
)
@on_virtual_time
async def test_the_same_items_in_another_order_are_refused(first, second, refusal):
    def tasks(name, rows):
        if "," not in rows:
            return {"items": rows.split()}
        write(rig, name, csv="\n".join(["sample,lane", *rows.split()]))
        return {"itemsFrom": {"configMapKeyRef": {"name": name, "key": "csv"}, "format": "CSV"}}

    async with Rig("google") as rig:
        rig.pool()
        await rig.succeeded(rig.job("first", **tasks("first", first)))
        job = rig.job(**tasks("second", second), **after("first", "EachTask"))
        if refusal:
            assert refusal in await rig.shows(job, "Failed", "ItemsOutOfOrder")
            assert not runs_of(rig, job)
        else:
            await rig.succeeded(job)


@on_virtual_time
async def test_jobs_that_come_to_wait_for_each_other_do_not_redo_each_other():
    async with pipeline() as (rig, trim, align, _):
        rig.delete(trim)
        await rig.gone(trim)
        rig.job("trim", **after("align"))
        await rerun(rig, align, indexes="0")
        await asyncio.sleep(3600)
        assert runs_of(rig, align) == [0]


@on_virtual_time
async def test_a_later_job_with_a_row_that_has_gone_is_stale_until_it_follows_the_advice():
    async with pipeline() as (rig, trim, align, report):
        write(rig, "sheet", csv=ROWS.removesuffix("skin,skin.fq,hg38\n"))
        await rerun(rig, trim, reload=True, all=True, noDownstream=True)
        await rerun(rig, align, indexes="0-1")
        assert (await rig.shows(align, "Stale", "RowsDiffer")).endswith("poolkeeper rerun align --reload --all")
        await rerun(rig, align, reload=True, all=True)
        await rig.succeeded(report)
        assert (rig.status(align)["total"], stale(rig, align), stale(rig, report)) == (2, None, None)


@on_virtual_time
async def test_a_variable_whose_config_map_has_changed_makes_earlier_results_stale():
    async with Rig("google") as rig:
        rig.pool()
        write(rig, "ref", id="hg19")
        rig.tasks.fate = lambda run: TryOutcome(60, run.index)
        job = rig.job(count=2, env=[{"name": "REF", "valueFrom": {"configMapKeyRef": {"name": "ref", "key": "id"}}}])
        await rig.ended(job)
        await rerun(rig, job)
        assert not stale(rig, job)
        write(rig, "ref", id="hg38")
        rig.tasks.fate = lambda _: TryOutcome(60)
        await rerun(rig, job)
        assert "task 0 succeeded" in await rig.shows(job, "Stale", "CommandChanged")
