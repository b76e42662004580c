"""Mending a pipeline with the commands."""

from tests.support.cluster import JOB, condition
from tests.support.storage import storage_for

SHEET = "sample,reads,ref\nliver,liver.fq,hg38\nlung,WRONG.fq,oops\n"
TRIM = 'echo "$TASK_ITEM_READS" >"$TASK_OUTPUT/$TASK_ITEM"'
ALIGN = '[ $TASK_ITEM_REF != oops ] && cp "$TASK_STORAGE/trim/$TASK_ITEM" "$TASK_OUTPUT"'
REPORT = 'cat "$TASK_STORAGE"/align/* >"$TASK_OUTPUT/all"'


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
