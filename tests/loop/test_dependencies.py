"""Jobs that wait for others."""

import asyncio
import base64
import json
import zlib

import pytest

from poolkeeper.controller import pins
from poolkeeper.simulation.cloud import TryOutcome
from tests.loop.test_reruns import rerun, write
from tests.support.rig import Rig, clouds, failing, on_virtual_time

SHEET = {"configMapKeyRef": {"name": "sheet", "key": "csv"}, "format": "CSV"}


def after(job, when="Succeeded"):
    return {"after": [{"job": job, "when": when}]}


def runs_of(rig, job):
    return sorted(run.index for run in rig.tasks.runs if run.job_uid == job.uid)


@clouds
@on_virtual_time
async def test_one_bad_sample_holds_up_only_itself_and_a_rerun_lets_it_go_on(backend):
    async with Rig(backend) as rig:
        rig.pool()
        rig.pool("other")
        report = rig.job("report", **after("align"))
        align = rig.job("align", pool="other", count=4, **after("trim", "EachTask"))
        trim = rig.job("trim", count=4)
        slow = {3: 5000}
        rig.tasks.fate = lambda run: (
            TryOutcome(slow.get(run.index, 60), run.index == 1) if run.job_uid == trim.uid else TryOutcome(60)
        )
        await rig.until(lambda: rig.status(align).get("succeeded") == 2)
        assert await rig.shows(align, "Admitted", "WaitingForUpstream") == "waits for task 3 of job trim"
        assert (rig.status(align)["skippedIndexes"], rig.status(trim)["phase"]) == ("1", "Running")
        await rig.restart()
        assert (await rig.ended(report))["skipped"] == 1
        status = rig.status(align)
        assert (status["phase"], status["succeededIndexes"], status["queued"]) == ("Failed", "0,2-3", 0)
        assert "1 skipped for a failure in job trim" in await rig.shows(align, "Failed", "UpstreamFailed")
        rig.tasks.fate = lambda _: TryOutcome(60)
        rig.edit(trim, rerun=1)
        await asyncio.sleep(2)
        assert (rig.status(report)["phase"], rig.condition(report, "Failed")) == ("Queued", {})
        await rig.succeeded(report)
        assert (runs_of(rig, trim), runs_of(rig, align), runs_of(rig, report)) == ([0, 1, 1, 2, 3], [0, 1, 2, 3], [0])
        await rig.leaves_nothing()


@clouds
@on_virtual_time
async def test_a_waiting_job_creates_no_demand(backend):
    async with Rig(backend) as rig:
        pool = rig.pool(spot={"fallback": "ForDeadlines", "maxDedicatedNodes": 2})
        rig.job("first", suspend=True)
        job = rig.job(count=100, finishWithin="30m", expectedTaskDuration="10m", **after("first", "Ended"))
        await asyncio.sleep(3600)
        assert (
            await rig.shows(job, "Admitted", "WaitingForUpstream")
            == "waits for job first to end; see poolkeeper status first"
        )
        assert (rig.status(pool)["demand"], rig.report.spot_seconds, rig.cloud.vms) == (0, 0, {})


@pytest.mark.parametrize(
    ("when", "exit_code", "phase"),
    [
        ("Succeeded", 0, "Succeeded"),
        ("EachTask", 0, "Succeeded"),
        ("Ended", 1, "Succeeded"),
        ("Succeeded", 1, "Failed"),
    ],
)
@on_virtual_time
async def test_a_time_to_live_upstream_erases_no_outcome(when, exit_code, phase):
    async with Rig("google") as rig:
        rig.pool()
        first = rig.job("first", ttlSecondsAfterFinished=0)
        job = rig.job(itemsFrom=SHEET, **after("first", when))
        rig.tasks.fate = lambda run: TryOutcome(60, exit_code if run.job_uid == first.uid else 0)
        await rig.running(first, 1)
        rig.faults.append(failing(lambda name, args: name == "write_status" and args[0] == job))
        await rig.ended(first)
        await asyncio.sleep(60)
        await rig.kill()
        rig.faults.clear()
        rig.start()
        await rig.gone(first)
        await rig.restart()
        write(rig, "sheet", csv="sample\nliver\n")
        assert (await rig.ended(job))["phase"] == phase


@on_virtual_time
async def test_what_can_never_start_says_why():
    async with Rig("google") as rig:
        rig.pool()
        rig.job("trim", count=3)
        typo, unequal = rig.job("typo", **after("trimm")), rig.job("unequal", count=2, **after("trim", "EachTask"))
        ring = [rig.job(name, **after(other)) for name, other in ("ab", "bc", "ca", "ss")]
        lost = rig.job("lost", pool="poool", **after("a"))
        assert (await rig.shows(typo, "Admitted", "UpstreamNotFound")).endswith("did you mean trim?")
        assert "has 2 tasks, but job trim has 3" in await rig.shows(unequal, "Admitted", "UnequalCounts")
        assert (await rig.shows(lost, "Admitted", "PoolNotFound")).endswith("did you mean pool?")
        messages = [await rig.shows(job, "Admitted", "DependencyCycle") for job in ring]
        assert "c -> a -> b -> c" in messages[0] and "s -> s" in messages[-1]
        rig.delete(ring[2])
        await rig.shows(ring[0], "Admitted", "WaitingForUpstream")
        await rig.shows(ring[1], "Admitted", "UpstreamNotFound")
        rig.job("c")
        await rig.succeeded(ring[0])
        assert not runs_of(rig, unequal)


@on_virtual_time
async def test_rows_that_are_appended_wait_for_their_upstream_rows():
    async with Rig("google") as rig:
        rig.pool()
        write(rig, "sheet", csv="sample\nliver\n")
        first, second = rig.job("first", itemsFrom=SHEET), rig.job(itemsFrom=SHEET, **after("first", "EachTask"))
        await rig.succeeded(second)
        write(rig, "sheet", csv="sample\nliver\nlung\n")
        rig.edit(second, rerun=1, rerunOptions={"rerun": 1, "reload": True})
        await rig.shows(second, "Admitted", "UnequalCounts")
        await rerun(rig, first, reload=True)
        assert (await rig.succeeded(second))["succeededIndexes"] == "0-1"


@on_virtual_time
async def test_in_order_waits_for_the_lowest_index():
    async with Rig("azure") as rig:
        rig.pool()
        first = rig.job("first", count=3)
        job = rig.job(count=3, schedulingPolicy="InOrder", **after("first", "EachTask"))
        rig.tasks.fate = lambda run: TryOutcome(3000 if (run.job_uid, run.index) == (first.uid, 0) else 60)
        await rig.succeeded(job)
        assert [run.index for run in rig.tasks.runs if run.job_uid == job.uid] == [0, 1, 2]


@clouds
@on_virtual_time
async def test_a_cancelled_job_ends_its_tasks_and_keeps_its_records(backend):
    async with Rig(backend) as rig:
        rig.pool()
        rig.tasks.fate = lambda run: TryOutcome(60 if run.index == 0 else 10**6)
        job, later = rig.job(count=3), rig.job("later", **after("job"))
        await rig.until(lambda: (rig.status(job).get("succeeded"), rig.status(job).get("running")) == (1, 2))
        for each in (later, job):
            rig.edit(each, cancel=True)
            await rig.shows(each, "Failed", "Cancelled")
        assert (rig.tasks.running, rig.status(job)["records"]["tries"]) == ([], 3)
        rig.tasks.fate = lambda _: TryOutcome(60)
        rig.edit(job, cancel=None, rerun=1)
        await rig.succeeded(job)
        await asyncio.sleep(600)
        assert not runs_of(rig, later)


@on_virtual_time
async def test_a_failure_in_a_matrix_shows_its_whole_combination():
    async with Rig("google") as rig:
        rig.pool()
        rig.tasks.fate = lambda run: TryOutcome(60, run.index == 4)
        status = await rig.ended(rig.job(count=None, matrix={"seed": [1, 2, 3], "lr": [0.1, 0.01], "fast": [True]}))
        assert (status["total"], status["recentFailures"][0]["item"]) == (6, "fast=true,lr=0.01,seed=2")


@on_virtual_time
async def test_notices_stay_in_the_status():
    async with Rig("azure") as rig:
        pool = rig.pool(node={"cpu": 4, "memory": 8000})
        write(rig, "sheet", **{"csv": "sample\nliver\n#lung\n", "a.csv": "sample\nliver\n"})
        table = rig.job(itemsFrom=SHEET, resources={"disk": "1Gi"})
        lines = rig.job("lines", itemsFrom={"configMapKeyRef": {"name": "sheet", "key": "a.csv"}, "format": "Lines"})
        await asyncio.gather(rig.succeeded(table), rig.succeeded(lines))
        await rig.restart()
        await asyncio.sleep(60)
        reasons = [[notice["reason"] for notice in rig.status(each)["notices"]] for each in (table, lines, pool)]
        assert reasons == [["RowsSkipped", "FieldIgnored"], ["TableReadAsLines"], ["SizeInBytes"]]


@on_virtual_time
async def test_a_sheet_that_the_last_release_pinned_keeps_its_rows():
    async with Rig("google") as rig:
        await rig.kill()
        text = "sample\nliver\n#lung\nskin\n"
        write(rig, "sheet", csv=text)
        rig.pool()
        job = rig.job(itemsFrom=SHEET)
        ledger = {"format": 1, "arrival": 1, "total": 3, "sheet_digest": pins.sheet_digest(text.encode())}
        rig.set_status(job, {"ledger": base64.b64encode(zlib.compress(json.dumps(ledger).encode())).decode()})
        rig.tasks.fate = lambda run: TryOutcome(60, run.index == 2)
        rig.start()
        assert (await rig.ended(job))["recentFailures"][0]["item"] == "skin"
        write(rig, "sheet", csv=text + "gut\n")
        assert (await rerun(rig, job, reload=True))["succeededIndexes"] == "0-1,3"
