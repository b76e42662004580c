"""Mending a pipeline with the commands."""

import pytest

from tests.support.cluster import JOB, condition
from tests.support.storage import storage_for

SHEET = "sample,reads,ref\nliver,liver.fq,hg38\nlung,WRONG.fq,oops\n"
TRIM = 'echo "$TASK_ITEM_READS" >"$TASK_OUTPUT/$TASK_ITEM"'
ALIGN = '[ $TASK_ITEM_REF != oops ] && cp "$TASK_STORAGE/trim/$TASK_ITEM" "$TASK_OUTPUT"'
REPORT = 'cat "$TASK_STORAGE"/align/* >"$TASK_OUTPUT/all"'


@pytest.mark.long
async def test_a_reload_changes_everything_or_nothing_and_says_what_it_redoes(kube, tmp_path):
    storage, sheet = storage_for("local", kube), tmp_path / "sheet.csv"
    await kube.pool("local", storage=storage.spec)
    sheet.write_text(SHEET)
    stages = (
        ("trim", "--sheet", sheet, TRIM),
        ("align", "--after-each", "trim", ALIGN),
        ("report", "--after", "align", REPORT),
    )
    for name, flag, value, script in stages:
        await kube.poolkeeper(
            "submit", name, "--pool=pool", f"{flag}={value}", f"--outputs={name}", "--", "sh", "-c", script
        )
    await kube.ended("report")

    sheet.write_text(SHEET.replace("WRONG.fq,oops", "lung.fq,hg38"))
    for changes in ((), ("--", "true")):
        code, said = await kube.poolkeeper("rerun", "trim", "--reload", "--sheet", str(sheet), *changes)
        assert code == 1 and "nothing was rerun" in said and "--indexes 1" in said
    assert (await kube.request("GET", "configmaps/trim-sheet"))["data"] == {"sheet": SHEET}
    assert (await kube.get(JOB, "trim"))["spec"]["command"][-1] == TRIM
    assert condition(await kube.ended("align"), "Failed")["reason"] == "TasksFailed"

    _, said = await kube.poolkeeper("rerun", "trim", "--sheet", str(sheet), "--indexes", "1")
    assert said.endswith("1 to run\nJob align will redo task 1\nJob report will run all of its tasks\n")
    await kube.succeeded("report")
    assert storage.read("report") == {"all": "liver.fq\nlung.fq\n"}

    _, said = await kube.poolkeeper("rerun", "trim", "--all", "--no-downstream", "--wait")
    assert "Job report keeps its results, and is now stale" in said
    rows = {line.split()[0]: line.split()[-1] for line in (await kube.poolkeeper("list"))[1].splitlines()}
    assert [rows[name] == "Stale" for name in ("trim", "align", "report")] == [False, True, True]
    assert "Stale (UpstreamChanged): " in (await kube.poolkeeper("status", "align"))[1]

    sheet.write_text("sample\nlung\nliver\n")
    code, said = await kube.poolkeeper(
        "submit", "x", "--pool=pool", f"--sheet={sheet}", "--after-each=trim", "--", "true"
    )
    assert code == 1 and "index 0 is 'lung' here, but 'liver' in job trim" in said


async def test_other_outputs_rerun_every_task_and_no_outputs_can_be_asked_for(kube):
    await kube.pool()
    await kube.job(script='touch "${TASK_OUTPUT:-.}/$TASK_INDEX"', count=2, outputs="old")
    await kube.succeeded()
    code, output = await kube.poolkeeper("rerun", "job", "--outputs", "new", "--indexes", "0")
    assert code and "none can be chosen" in output
    code, output = await kube.poolkeeper("rerun", "job", "--outputs", "new", "--wait")
    assert code == 0 and "2 to run" in output, output
    code, output = await kube.poolkeeper("rerun", "job", "--outputs", "", "--all", "--wait")
    assert code == 0, output
    assert "outputs" not in (await kube.get("arrayjobs", "job"))["spec"]


async def test_submit_refuses_a_program_that_would_stay_behind(kube, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "qc.sh").touch()
    code, output = await kube.poolkeeper("submit", "job", "--pool", "pool", "--", "./qc.sh")
    assert code == 2 and "--files ./qc.sh" in output
