"""The commands and the Python client take what people really type, or refuse it."""

import csv
import io
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import pytest

from poolkeeper.client import Problem, SheetFile
from tests.support.cluster import JOB
from tests.support.storage import storage_for


@pytest.mark.long
async def test_a_number_that_is_both_an_index_and_an_item_is_refused(kube, tasks):
    await kube.pool()
    await kube.job(script=f"echo $TASK_ITEM; {tasks.note('$TASK_ITEM')}", items=["2", "0", "1", "3", "01", "70"])
    await kube.succeeded()
    code, output = await kube.poolkeeper("logs", "job", "2")
    assert code == 2 and "pass --index or --item" in output
    for words, item in {"--item 2": "2", "--index 2": "1", "3": "3", "01": "01", "70": "70", "5": "70"}.items():
        assert await kube.poolkeeper("logs", "job", *words.split()) == (0, f"{item}\n")
    _, output = await kube.poolkeeper("rerun", "job", "--indexes", "2", "3", "--wait")
    assert "index 2 is the task with the item 1. To run the item 2, pass --item 2" in output
    await kube.poolkeeper("rerun", "job", "--item", "2", "--wait")
    assert (sorted(tasks.lines[6:8]), tasks.lines[8:]) == (["1", "3"], ["2"])


async def test_text_stays_text_in_csv_and_numbers_stay_numbers(kube):
    await kube.pool()
    await kube.job(items=["=1+1", "@a", "-1+A1", " +x", "a\rb", "-0.5", "7"], command=["true"], priority=-1)
    await kube.succeeded()
    _, output = await kube.poolkeeper("tasks", "job", "--csv")
    rows = list(csv.DictReader(io.StringIO(output, newline="")))
    assert [row["item"] for row in rows] == ["'=1+1", "'@a", "'-1+A1", "' +x", "a\rb", "-0.5", "7"]
    assert [row["index"] for row in rows] == list("0123456") and "\r\n" not in output


@pytest.mark.long
async def test_outputs_may_be_an_address_inside_the_pools_storage(kube):
    url = (storage := storage_for("google", kube)).spec["url"]
    await kube.pool("google", storage=storage.spec)
    await kube.pool("google", "inner", storage={"url": f"{url}/deep"})
    words = ["--pool", "pool", "--wait", "--", "sh", "-c", 'echo >"$TASK_OUTPUT/a"']
    for name, outputs in {"url": f"{url}/one/", "own": "pool:two", "other": "inner:three"}.items():
        assert (await kube.poolkeeper("submit", name, "--outputs", outputs, *words))[0] == 0
    assert {path for path in storage.read("") if path[0] != "."} == {"one/a", "two/a", "deep/three/a"}
    for outputs in (f"{url}-too/x", "s3://b/x", "lab:x", "/tmp/x", "~/x"):
        code, output = await kube.poolkeeper("submit", "job", "--outputs", outputs, *words)
        assert code == 1 and f"not inside the storage of pool pool, {url}" in output
    assert await kube.get(JOB, "job") is None


async def test_yaml_that_turns_a_name_into_a_truth_value_is_refused(kube):
    await kube.pool()
    spec = "{pool: pool, command: [env], matrix: {n: [7]}}"
    manifest = f"{{apiVersion: poolkeeper.dev/v1alpha1, kind: ArrayJob, metadata: {{name: job}}, spec: {spec}}}"
    await kube.kubectl("apply", "--filename=-", stdin=f"---\n{manifest}")
    assert "quote the name" in await kube.shows(JOB, "job", "Failed", "InvalidItems")


async def test_the_client_takes_pythons_own_values(kube, tasks, tmp_path):
    await kube.pool()
    (tmp_path / "words").write_text("read")
    (tmp_path / "s.tsv").write_text("sample\treads\nliver\tl.fq\n")
    script = tasks.note("$TASK_ITEM $1 $N $KEY $(cat words) $TASK_MEMORY")
    spec = {
        "pool": "pool",
        "command": ("sh", Path("run.sh"), 3),
        "env": {"N": 2.0},
        "resources": {"memory": "1GB", "cpu": Decimal("0.5")},
        "taskTimeout": "90min",
        "finishWithin": timedelta(hours=8),
        "image": None,
    }
    more = {"files": {"run.sh": script, Path("words"): tmp_path / "words"}, "secret_env": {"KEY": 9}}
    async with kube.client() as client:
        await client.submit("matrix", spec | {"matrix": {"lr": (1.0, 1e-5)}}, **more)
        await client.submit("items", spec | {"items": range(1)}, **more)
        await client.submit("path", spec, sheet=tmp_path / "s.tsv", **more)
        await client.submit("text", spec, sheet=SheetFile("S01,a\n", "csv", header=False), **more)
        for name in ("matrix", "items", "path", "text"):
            await kube.succeeded(name)
        items = ["0", "S01", "liver", "lr=1.0", "lr=1e-05"]
        assert sorted(tasks.lines) == [f"{item} 3 2.0 9 read {2**30}" for item in items]
        job = await client.rerun("matrix", indexes=[0], changes={"resources": {"memory": "2GB"}})
        assert (job.spec["resources"]["memory"], job.spec["taskTimeout"]) == ("2Gi", "90m")
        for call in (client.edit("matrix", {"max_cost": 5}), client.delete("elsewhere/matrix")):
            with pytest.raises(Problem, match=r"max_cost|is not a valid name"):
                await call


NOT_TAKEN = [
    ({"command": "echo hi"}, {}, "spec.command takes a list, not str"),
    ({"command": [None]}, {}, "spec.command takes text"),
    ({"command": ["\ud800"]}, {}, "not valid Unicode"),
    ({"taskTimeout": 90}, {}, "a timedelta or text with a unit"),
    ({"resources": {"memory": 4000}}, {}, "give it a unit"),
    ({"resources": {"memory": "lots"}}, {}, "like 500M"),
    ({"resources": "4G"}, {}, "takes a dict"),
    ({"count": None, "items": "abc"}, {}, "takes a list"),
    ({"count": None, "items": iter(int, 1)}, {}, "more than"),
    ({"count": None, "matrix": {"a": 1}}, {}, "spec.matrix.a takes a list"),
    ({"maxCost": float("nan")}, {}, "maxCost"),
    ({"retries": object()}, {}, "spec.retries"),
    ({}, {"files": {"a": 1}}, "bytes, text or a Path"),
    ({}, {"files": [Path("/no/such/file")]}, "can't be read"),
    ({}, {"sheet": 3}, "a SheetFile or a path"),
    ({"count": None}, {"sheet": SheetFile(b"a", "xlsx")}, "format"),
    ({}, {"secret_env": {1: "x"}}, "spec.env"),
    ({}, {"secret_env": ["A"]}, "takes a dict"),
]


async def test_the_client_raises_only_problem(kube):
    async with kube.client() as client:
        for fields, more, message in NOT_TAKEN:
            with pytest.raises(Problem, match=message):
                await client.submit("job", {"pool": "pool", "command": ["true"], "count": 1} | fields, **more)
        for call in (client.job(None), client.submit(7, {}), client.submit("job", None), client.copy(None, None)):
            with pytest.raises(Problem):
                await call
    assert not await kube.list(JOB)
