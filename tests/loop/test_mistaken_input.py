"""Manifests whose values can't be meant as they stand, and the jobs that an earlier release began with such."""

import asyncio
import base64
from dataclasses import replace

import pytest

from poolkeeper.jobs import migrations, mistakes
from poolkeeper.simulation.cloud import TryOutcome
from tests.loop.test_dependencies import SHEET
from tests.loop.test_reruns import rerun, write
from tests.support.real_launcher import storage_named
from tests.support.rig import Rig, on_virtual_time

TOTALS = "sample,depth\n\u200bliver,30\nskin,12\nTotal,42\n"


def from_key(key, **fields):
    return {"itemsFrom": {"configMapKeyRef": {"name": "sheet", "key": key}, **fields}}


def failed_items(status):
    return sorted(failure["item"] for failure in status["recentFailures"])


@pytest.mark.parametrize(
    ("fields", "reason", "message"),
    [
        ({"resources": {"memory": 4000}}, "SizeInBytes", "resources.memory is only 4000 bytes"),
        ({"resources": {"disk": "100"}}, "SizeInBytes", "resources.disk"),
        ({"count": None, "matrix": {"false": [7]}}, "InvalidItems", "quote the name"),
        ({"count": None, "matrix": {"axis": ["x", True, "z"]}}, "InvalidItems", "quote each"),
        ({"count": None, "matrix": {"subject": [7, 8, 8]}}, "InvalidItems", "the number 8 twice"),
        ({"outputs": "res/{sample}"}, "InvalidSpec", "which nothing replaces"),
        ({"outputs": "gs://work/res"}, "InvalidSpec", "a folder inside the pool's storage"),
        ({"outputs": "pool:res", "itemsFrom": SHEET}, "InvalidSpec", "a folder inside the pool's storage"),
        (from_key("totals.csv"), "InvalidItems", "row 4 looks like a total"),
        (from_key("ids.csv"), "InvalidItems", "itemsFrom.header: false"),
        (from_key("csv"), "InvalidItems", "itemsFrom.format"),
    ],
)
@on_virtual_time
async def test_a_mistake_fails_the_job_before_anything_runs(fields, reason, message):
    async with Rig("google") as rig:
        rig.pool(storage=storage_named(rig, "work"))
        write(rig, "sheet", **{"totals.csv": TOTALS, "ids.csv": "S01\nS02\n", "csv": "sample,reads\nliver,l.fq\n"})
        job = rig.job(**fields)
        assert message in await rig.shows(job, "Failed", reason)
        assert (await rerun(rig, job))["phase"] == "Failed" and not rig.tasks.runs


@pytest.mark.parametrize(
    ("fields", "items"),
    [
        (from_key("s.CSV"), ["liver"]),
        (from_key("s.CSV", format="Lines"), ["liver,l.fq", "sample,reads"]),
        (from_key("s.CSV", header=False), ["liver", "sample"]),
        ({"count": None, "matrix": {"bias": [True, False]}}, ["bias=false", "bias=true"]),
    ],
)
@on_virtual_time
async def test_the_name_of_a_key_gives_its_format_unless_one_is_stated(fields, items):
    async with Rig("google") as rig:
        rig.pool()
        rig.tasks.fate = lambda _: TryOutcome(60, 1)
        write(rig, "sheet", **{"s.CSV": "sample,reads\nliver,l.fq\n"})
        assert failed_items(await rig.ended(rig.job(**fields))) == items


@on_virtual_time
async def test_a_reload_refuses_a_new_row_of_totals():
    async with Rig("google") as rig:
        rig.pool()
        write(rig, "sheet", csv=TOTALS.removesuffix("Total,42\n"))
        await rig.succeeded(job := rig.job(itemsFrom=SHEET))
        write(rig, "sheet", csv=TOTALS)
        await rerun(rig, job, reload=True)
        assert "looks like a total" in await rig.shows(job, "RerunRefused", "InvalidItems")


@on_virtual_time
async def test_a_job_that_an_earlier_release_pinned_keeps_its_rows():
    async with Rig("google") as rig:
        rig.pool()
        rig.tasks.fate = lambda _: TryOutcome(60, 1)
        write(rig, "sheet", csv=TOTALS)
        await rig.ended(job := rig.job(itemsFrom=SHEET | {"keepAllRows": True}))
        await rig.kill()
        earlier = replace(rig.ledger(job), sheet_skips_rows=True, sheet_rules=1)
        rig.set_status(job, rig.status(job) | {"ledger": base64.b64encode(migrations.encode(earlier)).decode()})
        rig.edit(job, itemsFrom=SHEET)
        rig.start()
        assert failed_items(await rerun(rig, job)) == ["Total", "skin", "\u200bliver"]
        write(rig, "sheet", csv=TOTALS + "gut,7\n")
        assert failed_items(await rerun(rig, job, reload=True)) == ["Total", "gut", "skin", "\u200bliver"]


@on_virtual_time
async def test_a_job_that_an_earlier_release_began_goes_on_with_its_matrix_and_outputs(monkeypatch):
    async with Rig("google") as rig:
        rig.pool(storage=storage_named(rig, "work"))
        with monkeypatch.context() as earlier_release:
            for check in ("check_matrix", "check_outputs"):
                earlier_release.setattr(mistakes, check, lambda spec: None)
            job = rig.job(count=None, matrix={"false": list(range(20))}, outputs="run:1", parallelism=1)
            await rig.running(job, 1)
        await rig.restart()
        await asyncio.sleep(60)
        await rig.succeeded(job)
