"""Sheets and files that change, and reruns that take the changes."""

import asyncio
import contextlib
import itertools

import pytest

from poolkeeper.controller.cluster import Data
from poolkeeper.simulation.cloud import TryOutcome
from tests.support.rig import NAMESPACE, Rig, clouds, failing, on_virtual_time

SHEET = "sample,reads\nliver,1\n\nlung,bad\nskin,3\n"
MENDED = SHEET.replace("bad", "2")
_versions = itertools.count(10**6)


def write(rig, name, **keys):
    values = {key: text.encode() for key, text in keys.items()}
    rig.cluster.config_maps[NAMESPACE, name] = Data({}, values, next(_versions))


@contextlib.asynccontextmanager
async def ended_job(backend="google", failing_tasks=(1,), **fields):
    async with Rig(backend) as rig:
        rig.tasks.fate = lambda run: TryOutcome(60, int(run.index in failing_tasks))
        write(rig, "sheet", csv=SHEET)
        write(rig, "scripts", run="old")
        rig.pool()
        source = {"configMapKeyRef": {"name": "sheet", "key": "csv"}, "format": "CSV"}
        job = rig.job(itemsFrom=source, files={"configMap": "scripts"}, **fields)
        await rig.ended(job)
        rig.tasks.fate, rig.tasks.runs = lambda _: TryOutcome(60), []
        yield rig, job


async def rerun(rig, job, **options):
    number = rig.body(job)["spec"].get("rerun", 0) + 1
    rig.edit(job, rerun=number, **({"rerunOptions": {"rerun": number, **options}} if options else {}))
    return await rig.ended(job)


def copies(rig):
    return sorted(name.split("-", 6)[-1] for _, name in rig.cluster.config_maps if name.startswith("poolkeeper-"))


@on_virtual_time
async def test_a_source_that_differs_shows_until_it_is_put_back():
    async with ended_job(failing_tasks=()) as (rig, job):
        write(rig, "sheet", csv="\ufeff" + SHEET.replace("\n", "\r\n"))
        await asyncio.sleep(60)
        assert not rig.condition(job, "SourceChanged")
        write(rig, "sheet", csv=MENDED + "gut,4\n")
        message = await rig.shows(job, "SourceChanged", "SheetChanged", patience=10)
        assert "row 4 (task 1) changed; row 6 (task 3) added" in message
        await rig.restart()
        write(rig, "sheet", csv=SHEET)
        write(rig, "scripts", run="new")
        assert "ConfigMap scripts: run changed" in await rig.shows(job, "SourceChanged", "FilesChanged")
        write(rig, "scripts", run="old")
        await rig.shows(job, "SourceChanged", "Resolved")


@clouds
@on_virtual_time
async def test_a_reload_runs_corrected_and_appended_rows_only(backend):
    async with ended_job(backend) as (rig, job):
        write(rig, "sheet", csv=MENDED + "gut,4\n")
        write(rig, "scripts", run="new")
        await rig.shows(job, "SourceChanged", "SheetChanged")
        status = await rerun(rig, job, reload=True)
        assert (status["phase"], status["total"], rig.tasks.successes) == ("Succeeded", 4, [1, 3])
        assert rig.condition(job, "SourceChanged")["status"] == "False"
        assert copies(rig) == ["files-1", "items-1"]
        write(rig, "sheet", csv=MENDED + "gut,4\nbone,5\n")
        assert (await rerun(rig, job, reload=True))["succeededIndexes"] == "0-4"
        assert rig.tasks.successes == [1, 3, 4]
        await rig.leaves_nothing()
        assert copies(rig) == []


@pytest.mark.parametrize(
    ("sheet", "options", "reason", "message"),
    [
        (MENDED.replace("skin,3", "skin,9"), {}, "SucceededRowChanged", "row 5 (task 2) changed"),
        (SHEET.replace("lung,bad\n", ""), {}, "SucceededRowChanged", "row 5 (task 2) removed"),
        (MENDED + "gut,4,5\n", {}, "InvalidItems", "row 6 has 3 cells"),
        (MENDED, {"indexes": "1-3"}, "NoSuchTask", "no task 3"),
    ],
)
@on_virtual_time
async def test_a_refused_rerun_changes_nothing(sheet, options, reason, message):
    async with ended_job() as (rig, job):
        write(rig, "sheet", csv=sheet)
        status = await rerun(rig, job, reload=True, **options)
        assert message in await rig.shows(job, "RerunRefused", reason, patience=0)
        write(rig, "sheet", csv=MENDED)
        await rig.restart()
        await asyncio.sleep(600)
        assert (status["phase"], status["failedIndexes"], rig.tasks.runs) == ("Failed", "1", [])
        assert copies(rig) == ["files-0", "items"]
        assert (await rerun(rig, job, reload=True))["phase"] == "Succeeded"
        assert not rig.condition(job, "RerunRefused")


@clouds
@on_virtual_time
async def test_chosen_tasks_are_redone_and_no_others(backend):
    async with ended_job(backend, failing_tasks=(1,), maxFailedTasks=1) as (rig, job):
        write(rig, "sheet", csv=SHEET.replace("skin,3", "skin,9") + "gut,4\n")
        status = await rerun(rig, job, reload=True, indexes="2")
        assert (status["phase"], status["succeededIndexes"], status["failedIndexes"]) == ("Failed", "0,2", "1")
        assert rig.condition(job, "Failed")["message"] == "1 of 4 tasks failed, and 1 were left out of this rerun"
        assert rig.tasks.successes == [2]
        assert (await rerun(rig, job))["phase"] == "Succeeded"
        assert rig.tasks.successes == [1, 2, 3]


@on_virtual_time
async def test_a_reload_that_is_cut_off_goes_on_with_what_it_read():
    async with ended_job(ttlSecondsAfterFinished=900) as (rig, job):
        write(rig, "sheet", csv=MENDED + "gut,4\n")
        rig.faults.append(failing(lambda name, _: name == "write_status"))
        rig.edit(job, rerun=1, rerunOptions={"rerun": 1, "reload": True})
        await asyncio.sleep(1000)
        await rig.kill()
        write(rig, "sheet", csv="")
        rig.faults.clear()
        rig.start()
        assert (await rig.succeeded(job))["total"] == 4
