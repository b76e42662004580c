"""`set`, `delete`, `ls` and `submit --replace`."""

import re
import shlex

import pytest

from poolkeeper.cli import setting
from poolkeeper.client import JobView, Problem
from tests.support.cluster import JOB
from tests.support.storage import storage_for
from tests.support.stores import lay


async def spec_of(kube, name="job"):
    return (await kube.get(JOB, name))["spec"]


async def test_set_changes_and_removes_only_the_named_fields(kube):
    await kube.job(resources={"cpu": 2}, parallelism=3, retries=1)
    before = await spec_of(kube)
    flags = ["--max-cost", "2.5", "--priority", "-1", "--mem", "4G", "--suspend", "--unset", "parallelism"]
    code, output = await kube.poolkeeper("set", "job", *flags)
    assert code == 0 and output.startswith("Job job is changed\n")
    changed = {"maxCost": 2.5, "priority": -1, "suspend": True, "resources": before["resources"] | {"memory": "4Gi"}}
    del before["parallelism"]
    assert await spec_of(kube) == before | changed
    code, output = await kube.poolkeeper("set", "job", "--max-cost", "nan")
    assert code == 1 and "maxCost" in output
    assert await spec_of(kube) == before | changed


async def test_a_rerun_that_could_not_work_is_refused_in_plain_words_and_drops_no_result(kube):
    await kube.pool()
    await kube.job(count=2)
    await kube.job("later", count=2, after=[{"job": "job"}])
    await kube.succeeded("later")
    refusals = {
        "--outputs ../elsewhere": "outputs is a folder inside the pool's storage",
        "--outputs {sample}": "outputs holds {sample}, which nothing replaces",
        "--all --retries 101": "retries: Input should be less than or equal to 100",
        "--all --cpu 64": "nothing was rerun: a task can never fit",
    }
    for flags, refusal in refusals.items():
        code, output = await kube.poolkeeper("rerun", "job", *flags.split())
        assert code == 1 and refusal in output, output
    for name in ("job", "later"):
        assert (await kube.succeeded(name))["succeeded"] == 2


async def test_a_change_that_the_api_server_refuses_is_explained_in_the_words_of_the_rule(kube):
    await kube.job()
    async with kube.client() as client:
        with pytest.raises(Problem, match=r"^ArrayJob job was not saved: spec\.outputs: outputs is a folder inside"):
            await client.edit("job", {"outputs": "../elsewhere"})


async def test_the_command_that_a_capped_job_shows_lets_it_finish(kube):
    await kube.pool("azure", prices={"spot": 100, "dedicated": 100})
    await kube.job(maxCost=0.0001, expectedTaskDuration="1m")
    message = await kube.shows(JOB, "job", "Admitted", "MaxCostReached")
    command = shlex.split(message.partition("raise maxCost: ")[2])
    assert command[:2] == ["poolkeeper", "set"] and (await kube.run(*command))[0] == 0
    await kube.succeeded()


def job_from(created, **status):
    return JobView({"metadata": {"name": "j", "uid": "u", "creationTimestamp": created}, "spec": {}, "status": status})


def test_a_deadline_counts_from_the_submission_or_the_rerun_and_one_that_has_passed_is_refused():
    five_hours = 5 * 3600
    assert setting.seconds_left(job_from("1970-01-01T00:00:00Z"), 8 * 3600, five_hours) == 3 * 3600
    assert (
        setting.seconds_left(job_from("1970-01-01T00:00:00Z", rerunTime="1970-01-01T04:00:00Z"), 7200, five_hours)
        == 3600
    )
    with pytest.raises(Exception, match="5h00m ago; for 2h00m from now, give --deadline 7h00m"):
        setting.seconds_left(job_from("1970-01-01T00:00:00Z"), 7200, five_hours)


async def test_the_status_shows_the_rerun_that_a_deadline_counts_from(kube):
    await kube.pool()
    await kube.job(script="false")
    ended = await kube.ended()
    assert "rerunTime" not in ended
    async with kube.client() as client:
        assert (await client.rerun("job")).status.rerun_time >= ended["completionTime"]


async def test_delete_waits_for_the_tasks_to_end_and_a_misspelt_name_deletes_nothing(kube, tasks):
    await kube.pool()
    await kube.job(script=tasks.gate())
    await kube.job("other")
    await kube.job("later", after=[{"job": "job"}])
    await kube.running(1)
    assert (await kube.poolkeeper("delete", "job", "typo"))[0] == 1
    assert "deletionTimestamp" not in (await kube.get(JOB, "job"))["metadata"]
    code, output = await kube.poolkeeper("delete", "job", "other", "job")
    assert code == 0 and output.startswith("Warning: job later comes after the deleted job job")
    assert output.endswith("\nJob job is deleted\nJob other is deleted\n")
    assert [job["metadata"]["name"] for job in await kube.list(JOB)] == ["later"]


@pytest.mark.long
async def test_replace_runs_the_new_sheet_and_a_refused_job_leaves_the_old_one(kube, tmp_path):
    storage = storage_for("local", kube)
    await kube.pool(storage=storage.spec)
    sheet = tmp_path / "samples.txt"

    def submit(word, *flags):
        script = f'echo {word} >"$TASK_OUTPUT/$TASK_ITEM"'
        fixed = ["--sheet", sheet, "--outputs", "out", "--replace", "--wait"]
        return kube.run("poolkeeper", "submit", "job", "-n", kube.name, *fixed, *flags, "--", "sh", "-c", script)

    sheet.write_text("liver\n")
    assert (await submit("old"))[0] == 0
    old_uid = (await kube.get(JOB, "job"))["metadata"]["uid"]
    sheet.write_text("lung\n")
    for flags, message in {
        (): "holds the results of 1 task that the new job lacks, such as liver",
        ("--outputs", "../out"): "outputs",
        ("--after", "typo"): "Job job was not replaced",
    }.items():
        code, output = await submit("new", *flags)
        assert code == 1 and message in output
        assert (await kube.get(JOB, "job"))["metadata"]["uid"] == old_uid
    sheet.write_text("lung\nliver\n")
    assert (await submit("new"))[0] == 0
    assert [(storage.folder / "out" / name).read_text() for name in ("liver", "lung")] == ["new\n"] * 2
    async with kube.client() as client:
        config_map = await client.access.connection.request(
            "GET", f"/api/v1/namespaces/{kube.name}/configmaps/job-sheet"
        )
    new_uid = (await kube.get(JOB, "job"))["metadata"]["uid"]
    assert [owner["uid"] for owner in config_map["metadata"]["ownerReferences"]] == [new_uid]


async def test_replace_spares_another_user_s_job_and_the_pool_must_be_clear(kube):
    def submit(*flags):
        return kube.run("poolkeeper", "submit", "job", "-n", kube.name, "--replace", *flags, "--", "true")

    await kube.job(owner="user-b")
    await kube.pool()
    await kube.pool(name="second")
    code, output = await submit()
    assert code == 2 and "choose with --pool among: pool, second" in output
    code, output = await submit("--pool", "pool")
    assert code == 1 and "belongs to 'user-b'" in output
    assert "deletionTimestamp" not in (await kube.get(JOB, "job"))["metadata"]


async def test_ls_lists_a_folder_a_file_or_a_tree(kube):
    storage = storage_for("google", kube)
    await kube.pool("google", storage=storage.spec)
    await kube.ready()
    lay(storage.folder, {"reads/a.fq": b"123", "reads/old/b.fq": b"", "ref.fa": b"1"})
    assert await kube.poolkeeper("ls", "pool:") == (0, "reads/\nref.fa\n")
    assert await kube.poolkeeper("ls", "pool:reads/", "-R") == (0, "a.fq\nold/b.fq\n")
    assert re.fullmatch(r"3  20\S+Z  a.fq\n", (await kube.poolkeeper("ls", "pool:reads/a.fq", "-l"))[1])
    code, output = await kube.poolkeeper("ls", "pool:read")
    assert code == 1 and output.endswith("/read does not exist\n")
