import asyncio
import json
from pathlib import Path

import pytest
import yaml

from tests.support.cluster import JOB, POOL

SCRIPT = 'echo "out $TASK_INDEX.$TASK_ATTEMPT"; echo err >&2; [ $TASK_INDEX$TASK_ATTEMPT != 11 ]'


@pytest.fixture
def cli(kube):
    return lambda *arguments: kube.run("poolkeeper", *arguments, "-n", kube.name)


@pytest.mark.parametrize("backend", ["local", "azure"])
async def test_logs_prints_a_try_of_a_task(kube, cli, backend):
    await kube.pool(backend, minNodes=1, maxNodes=1)
    await kube.job(script=SCRIPT, count=2, retries=1)
    await kube.succeeded()
    assert await cli("logs", "job", "1") == (0, "out 1.2\nerr\n")
    assert await cli("logs", "ajob/job", "1", "--attempt", "1") == (0, "out 1.1\nerr\n")


async def test_logs_leads_to_blob_storage_once_the_node_is_gone(kube, cli):
    await kube.secret("sas", {"sasToken": "sig=hidden"})
    outputs = {"containerUrl": "https://mystore.blob.core.windows.net/logs", "credentialsSecret": "sas"}
    await kube.pool("azure", azure={"outputs": outputs})
    uid = (await kube.job())["metadata"]["uid"]
    await kube.succeeded()
    await kube.until(POOL, "pool", lambda status: not any(status["nodes"]["spot"].values()))
    code, output = await cli("logs", "job", "0")
    assert code == 1 and "credentials were refused" in output and "sig=" not in output
    assert output.endswith(f"--blob-url {outputs['containerUrl']}/{kube.name}/job-{uid[:8]}/0/1/stdout.txt\n")


async def test_logs_reads_one_google_task_or_gives_its_query(kube, cli, google):
    await kube.pool("google", google={"maxWaveTasks": 2})
    script = 'echo "{\\"task\\": $TASK_INDEX}"; echo err >&2'
    uid = (await kube.job(count=4, script=script, expectedTaskDuration="1ms"))["metadata"]["uid"]
    await kube.succeeded()
    assert await cli("logs", "job", "3") == (0, '{"task": 3}\nerr\n')
    google.behaviour.logs_readable = False
    (second,) = (job for key, job in google.jobs.items() if key.endswith(f"{uid[-12:]}-1"))
    code, output = await cli("logs", "job", "3")
    assert (code, output.count("\n")) == (1, 1) and "roles/logging.viewer" in output
    assert f'labels.job_uid="{second.uid}" AND labels.task_id=~"-group0-(1)($|/)"' in output


async def test_status_follows_a_job_and_lists_every_failed_item(kube):
    await kube.pool()
    items = ["fine", *(f"[b]ad {n} " + "x" * 300 for n in range(15))]
    await kube.job(script='[ "$TASK_ITEM" = fine ]', items=items)
    code, output = await kube.run("kubectl", "poolkeeper", "status", "job", "--watch", "-n", kube.name)
    assert code == 1
    assert "16/16" in output and "TasksFailed: 15 of 16 tasks failed" in output
    assert all(item in output for item in items[1:])


async def test_mistakes_get_one_line(kube, cli):
    await kube.job(count=2)
    await kube.shows(JOB, "job", "Admitted", "PoolNotFound")
    assert await cli("status", "typo") == (1, f"Error: there is no ArrayJob typo in namespace {kube.name}\n")
    assert await cli("logs", "job", "2") == (1, "Error: job job has tasks 0 to 1\n")
    code, output = await kube.run("poolkeeper", "run", env={"KUBECONFIG": "/no/such/file"})
    assert (code, output.count("\n")) == (1, 1) and "no usable kubeconfig" in output
    code, output = await kube.run("poolkeeper", "run", "--metrics-port", "many")
    assert (code, output.count("\n")) == (1, 1) and "--metrics-port" in output


async def test_a_user_who_may_read_only_jobs_sees_records_and_failures(kube, operator, tmp_path):
    await kube.pool()
    await kube.config_map("sheet", {"csv": "sample\nliver\nlung\nskin\n"})
    source = {"configMapKeyRef": {"name": "sheet", "key": "csv"}, "format": "CSV"}
    script = '[ $TASK_ITEM = liver ] || { echo "no such $TASK_ITEM"; exit 2; }'
    await kube.job(script=script, itemsFrom=source, maxFailedTasks=0, schedulingPolicy="InOrder")
    await kube.ended()
    await operator.kill()
    await operator.start()
    await kube.kubectl("create", "serviceaccount", "reader")
    await kube.kubectl("create", "role", "jobs", "--verb=get", "--resource=arrayjobs")
    await kube.kubectl("create", "rolebinding", "jobs", "--role=jobs", f"--serviceaccount={kube.name}:reader")
    config = yaml.safe_load(Path(kube.env["KUBECONFIG"]).read_text())
    config["users"].append(
        {"name": "reader", "user": {"token": (await kube.kubectl("create", "token", "reader")).strip()}}
    )
    context = {"cluster": config["clusters"][0]["name"], "user": "reader", "namespace": kube.name}
    config["contexts"].append({"name": "reader", "context": context})
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    login = ("--kubeconfig", tmp_path / "config", "--context", "reader")
    (code, status), (_, rows) = await asyncio.gather(
        kube.run("poolkeeper", "status", "job", *login), kube.run("poolkeeper", "tasks", "job", "--json", *login)
    )
    assert code == 0 and "1 succeeded, 1 failed, 1 not run" in status and "queued" not in status
    assert "1  lung  (try 1: exited with code 2)" in status and "  | no such lung" in status
    keys = ("index", "item", "attempt", "outcome", "exitCode", "cost")
    expected = [[0, "liver", 1, "Succeeded", 0, None], [1, "lung", 1, "Error", 2, None]]
    assert [[row[key] for key in keys] for row in json.loads(rows)] == expected


@pytest.mark.long
async def test_a_corrected_sheet_is_noticed_and_reloaded(kube, cli, tasks):
    await kube.pool()
    await kube.config_map("sheet", {"txt": "a\nbad\n"})
    source = {"configMapKeyRef": {"name": "sheet", "key": "txt"}}
    await kube.job(script=f"{tasks.note('$TASK_ITEM')}; [ $TASK_ITEM != bad ]", itemsFrom=source, parallelism=1)
    await kube.ended()
    await kube.patch("configmaps", "sheet", {"data": {"txt": "A\nb\nc\n"}})
    code, output = await cli("rerun", "job", "--reload")
    assert code == 1 and "nothing was rerun" in output and "row 1 (task 0) changed" in output
    code, output = await cli("rerun", "job", "--mem", "1GB", "--time", "01:30:00")
    assert code == 0 and "Warning: ConfigMap sheet: row 1 (task 0), row 2 (task 1) changed" in output
    await kube.ended()
    await kube.patch("configmaps", "sheet", {"data": {"txt": "a\nb\nc\n"}})
    assert await cli("rerun", "job", "--reload") == (0, "Rerun 3 of job job has begun: 2 to run\n")
    await kube.succeeded()
    assert await cli("rerun", "job", "--indexes", "0") == (0, "Rerun 4 of job job has begun: 1 to run\n")
    await kube.succeeded()
    assert tasks.lines == ["a", "bad", "bad", "b", "c", "a"]
    spec = (await kube.get(JOB, "job"))["spec"]
    assert (spec["resources"]["memory"], spec["taskTimeout"]) == ("1Gi", "1h30m")


@pytest.mark.long
async def test_a_wait_off_a_terminal_says_why_and_times_out(kube, tmp_path):
    await kube.pool(name="genomics")
    (tmp_path / "items.txt").write_text("a\nb\n")
    flags = ("--pool", "genomic", "--sheet", tmp_path / "items.txt", "--timeout", "0.1", "--", "true")
    code, output = await kube.poolkeeper("submit", "job", *flags, env={"XDG_CACHE_HOME": str(tmp_path)})
    assert code == 124 and output.startswith("Submitted job job with 2 tasks\nWarning: ElasticPool genomic does not")
    await kube.until(JOB, "job", lambda status: status["total"])
    code, output = await kube.poolkeeper("status", "job", "--timeout", "0.5s")
    progress = "job  Queued  0/2  0 succeeded, 0 failed, 0 running, 2 queued, 0 preemptions; PoolNotFound: "
    assert code == 124 and output.startswith(progress)
    (config_map,) = (each for each in await kube.list("configmaps") if each["metadata"]["name"] == "job-sheet")
    assert [owner["name"] for owner in config_map["metadata"]["ownerReferences"]] == ["job"]
    words = {
        "_POOLKEEPER_COMPLETE": "bash_complete",
        "COMP_WORDS": f"poolkeeper cancel -n {kube.name} j",
        "COMP_CWORD": "4",
    }
    again, cancelled, completed = await asyncio.gather(
        kube.poolkeeper("submit", "job", *flags), kube.poolkeeper("cancel", "job"), kube.run("poolkeeper", env=words)
    )
    assert (again[0], "exists already" in again[1]) == (1, True)
    assert (cancelled, completed) == ((0, "Job job is cancelled\n"), (0, "plain,job\n"))
    await kube.ended()
    (code, status), (_, jobs), (_, pools) = await asyncio.gather(
        kube.poolkeeper("status", "job", "--json", "--watch"),
        kube.poolkeeper("list", "--json"),
        kube.poolkeeper("list", "--pools"),
    )
    assert (code, json.loads(status)["conditions"][0]["reason"]) == (1, "Cancelled")
    assert [(job["name"], job["phase"], job["secondsLeft"]) for job in json.loads(jobs)] == [("job", "Failed", None)]
    assert pools.splitlines()[1].split()[:4] == ["genomics", "local", "True", "0/2"]
