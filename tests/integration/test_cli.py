import pytest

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
    outputs = {"containerUrl": "https://acct.blob.core.windows.net/logs", "credentialsSecret": "sas"}
    await kube.pool("azure", azure={"outputs": outputs})
    uid = (await kube.job())["metadata"]["uid"]
    await kube.succeeded()
    await kube.until(POOL, "pool", lambda status: not any(status["nodes"]["spot"].values()))
    _, output = await cli("logs", "job", "0")
    assert output.endswith(f"--blob-url {outputs['containerUrl']}/{kube.name}/job-{uid[:8]}/0/1/stdout.txt\n")


async def test_logs_gives_the_query_for_one_google_task(kube, cli, google):
    google.behaviour.run_commands = False
    await kube.pool("google", google={"maxWaveTasks": 250})
    uid = (await kube.job(count=500, expectedTaskDuration="1ms"))["metadata"]["uid"]
    await kube.succeeded()
    (second,) = (job for key, job in google.jobs.items() if key.endswith(f"{uid[-12:]}-1"))
    _, output = await cli("logs", "job", "260")
    assert f'labels.job_uid="{second.uid}" AND labels.task_id=~"-group0-10($|/)"' in output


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
