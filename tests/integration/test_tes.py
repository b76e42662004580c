"""`poolkeeper tes` on the emulated clouds. Tasks run on the host here, so their paths are in the test's own folder."""

import asyncio
import json

import aiohttp
import pytest

from poolkeeper.tes.routes import MAX_BODY_BYTES
from tests.support.cluster import JOB, POOL, QUOTA, condition, eventually
from tests.support.py_tes_calls import make_every_call
from tests.support.storage import storage_for
from tests.support.tes import TOKEN, shell_task, tes_server

pytestmark = pytest.mark.long
RUN = "poolkeeper.dev/run"
POOLS = "poolkeeper.dev/pools"


@pytest.fixture(params=["google"])
def backend(request):
    return request.param


both_clouds = pytest.mark.parametrize("backend", ["azure", "google"], indirect=True)


@pytest.fixture
async def storage(kube, backend):
    storage = storage_for(backend, kube)
    await kube.pool(backend, storage=storage.spec, prices={"spot": 1, "dedicated": 3})
    return storage


@pytest.fixture
async def server(kube, storage, tmp_path):
    async with tes_server(kube, tmp_path) as server:
        yield server


@both_clouds
async def test_py_tes_makes_every_call(server, storage, tmp_path):
    await make_every_call(server, storage, "ubuntu", tmp_path)


@both_clouds
async def test_like_tasks_share_a_job_and_each_ends_by_itself(kube, storage, tasks, tmp_path):
    async with tes_server(kube, tmp_path, "--pool", "pool", "--gather", "2") as server:
        scripts = [
            f"{tasks.gate()}; {tasks.note('slow')}",
            "exit 137",
            f"while :; do {tasks.note('tick')}; sleep 0.1; done",
        ]
        slow, killed, endless = [await server.create(shell_task(script, tags={RUN: "Run one"})) for script in scripts]
        larger = await server.create(shell_task("true", resources={"cpu_cores": 2, "ram_gb": 1.5}))
        assert (await server.until(killed, "EXECUTOR_ERROR"))["logs"][0]["logs"][0]["exit_code"] == 137
        await server.until(larger, "COMPLETE")
        await server.until(endless, "RUNNING")
        name = (await server.until(slow, "RUNNING"))["logs"][0]["metadata"]["job"]
        jobs = {job["spec"]["count"]: job["spec"]["resources"] for job in await kube.list(JOB)}
        assert jobs.keys() == {1, 3} and (jobs[1]["cpu"], jobs[1]["memory"]) == (2, "1536Mi")

        await server.cancel(endless)
        await kube.until(JOB, name, lambda status: status["failed"] == 2)
        ticks = len(tasks.lines)
        tasks.open()
        await server.until(slow, "COMPLETE")
        assert tasks.lines[ticks:] == ["slow"]
        await server.until(endless, "CANCELED")
        await eventually(lambda: not storage.read(".poolkeeper/tes"))

    listed = json.loads((await kube.poolkeeper("list", "--run", "Run one", "--json"))[1])
    assert [job["name"] for job in listed] == [name]

    async def usage_rows():
        return json.loads((await kube.poolkeeper("usage", "--run", "Run one", "--json"))[1])

    async def usage_agrees_with_job():
        cost_in_usage = sum(row["cost"] for row in await usage_rows())
        return cost_in_usage == pytest.approx((await kube.ended(name))["usage"]["cost"], rel=0.01)

    # On Azure, a job's cost goes on growing after its end, while its nodes stand idle.
    await kube.until(POOL, "pool", lambda status: not any(any(counts.values()) for counts in status["nodes"].values()))
    await eventually(usage_agrees_with_job)
    cost = (await kube.ended(name))["usage"]["cost"]
    await kube.delete(JOB, name)
    (used,) = await usage_rows()
    assert cost > 0
    assert used["cost"] == pytest.approx(cost, rel=0.05)


@both_clouds
async def test_kills_and_a_preemption_lose_nothing_and_repeat_no_finished_task(server, kube, backend, tasks):
    def task(number):
        return shell_task(f"{tasks.gate()}; {tasks.note(number)}")

    ids = []
    # The server dies while tasks are gathered, while their job is submitted, and after that.
    for number, pause in enumerate([0, 0.45, 0.6, 1.5]):
        ids.append(await server.create(task(number)))
        await asyncio.sleep(pause)
        await server.kill()
        await server.start()
    await server.until(ids[0], "RUNNING")
    assert getattr(kube.sandbox, backend).preempt()
    for _ in range(30):
        assert {(await server.get(task_id))["state"] for task_id in ids} <= {"QUEUED", "RUNNING"}
        await asyncio.sleep(0.1)
    jobs = await eventually(lambda: all_in_jobs(kube, len(ids)))
    await server.kill()
    tasks.open()
    # The jobs end and expire while no server runs.
    assert sum([(await kube.succeeded(name))["preemptions"] for name in jobs])
    for name in jobs:
        await kube.delete(JOB, name)
    await server.start()
    for task_id in ids:
        assert len((await server.until(task_id, "COMPLETE"))["logs"]) == 1
    assert tasks.indexes == [0, 1, 2, 3]


async def all_in_jobs(kube, count):
    jobs = await kube.list(JOB)
    return sum(job["spec"]["count"] for job in jobs) == count and [job["metadata"]["name"] for job in jobs]


async def test_a_task_that_cannot_run_says_why(server, kube, tasks):
    elsewhere = [{"url": "s3://other/x", "path": "/x"}]
    assert "outside the pool's storage" in await server.failure(shell_task("true", inputs=elsewhere))
    assert "ExceedsNodeSize" in await server.failure(shell_task("true", resources={"cpu_cores": 64}))
    assert "can't be created" in await server.failure(shell_task("true", image="two words"))
    assert "uses only pool" in await server.failure(shell_task("true", tags={"poolkeeper.dev/pools": "other"}))
    assert "name the run" in await server.failure(shell_task("true", tags={"poolkeeper.dev/budget": "5"}))
    assert "there is no tag" in await server.failure(shell_task("true", tags={"poolkeeper.dev/budgets": "5"}))
    assert "--containers" in await server.failure(shell_task("true", volumes=["/no-such-volume"]))

    deleted = await server.create(shell_task(tasks.gate()))
    await kube.delete(JOB, (await server.until(deleted, "RUNNING"))["logs"][0]["metadata"]["job"])
    await server.until(deleted, "SYSTEM_ERROR", "CANCELED")


async def test_a_runs_budget_holds_its_tasks_until_it_is_raised(server, kube, tasks):
    held = await server.create(shell_task(tasks.note("ran"), tags={RUN: "capped", "poolkeeper.dev/budget": "0"}))
    await server.until(await server.create(shell_task("true")), "COMPLETE")

    async def says_why():
        return "BudgetReached" in "".join((await server.get(held))["logs"][0]["system_logs"])

    await eventually(says_why)
    assert not tasks.lines
    await kube.edit(QUOTA, "tes-capped", budget={"amount": 100})
    await server.until(held, "COMPLETE")
    assert condition(await kube.until(QUOTA, "tes-capped", lambda status: status["spent"] > 0), "Ready")


async def test_tags_and_preemptible_choose_among_the_servers_pools(kube, storage, tmp_path):
    await kube.pool("google", "second", storage=storage.spec)
    await kube.pool("google", "steady", storage=storage.spec, capacity="Dedicated")
    flags = ["--pool", "pool,second", "--dedicated-pool", "steady", "--gather", "0.3"]
    async with tes_server(kube, tmp_path, *flags) as server:
        fields = [
            {},
            {"resources": {"preemptible": True}, "tags": {POOLS: "second"}},
            {"resources": {"backend_parameters": {POOLS.upper(): "second, pool"}}},
            {"resources": {"preemptible": False}},
        ]
        chosen = []
        for task_id in [await server.create(shell_task("true", **each)) for each in fields]:
            name = (await server.until(task_id, "COMPLETE"))["logs"][0]["metadata"]["job"]
            spec = (await kube.get(JOB, name))["spec"]
            chosen.append(spec.get("pools") or spec["pool"])
        assert "uses only" in await server.failure(shell_task("true", tags={POOLS: "other"}, **fields[-1]))
    assert chosen == [["pool", "second"], "second", ["second", "pool"], "steady"]


async def test_the_server_states_types_that_were_left_out_and_drops_unknown_parameters(server, storage, tmp_path):
    url = storage.spec["url"]
    storage.write("in/a.txt", "a")
    inputs = [{"url": f"{url}/in", "path": f"{tmp_path}/in/", "type": "FILE"}]
    outputs = [{"url": f"{url}/{name}", "path": f"{tmp_path}/{name}"} for name in ("folder", "file", "missing")]
    resources = {"backend_parameters": {"VmSize": "large"}}
    task = shell_task(f"cd {tmp_path}; mkdir folder; touch file", inputs=inputs, outputs=outputs, resources=resources)
    done = await server.until(await server.create(task), "COMPLETE")
    assert [file.get("type") for file in done["inputs"] + done["outputs"]] == ["DIRECTORY", "DIRECTORY", "FILE", None]
    assert done["resources"]["backend_parameters"] == {}
    assert "have no effect: 'vmsize'" in server.service.log.read_text()


async def test_a_list_is_filtered_by_name_state_and_tags(server):
    refused = {"inputs": [{"url": "s3://other/x", "path": "/x"}]}
    tags = [{"a": "1", "b": "2"}, {"a": "2", "b": None}, {}]
    ids = [
        await server.create(shell_task("true", name=name, tags=each, **refused))
        for name, each in zip(["x%1", "x_2", "X3"], tags, strict=True)
    ]

    async def found(**query):
        return [ids.index(task["id"]) for task in (await server.list("BASIC", **query))["tasks"]]

    assert [await found(name_prefix=prefix) for prefix in ("x", "x%", "")] == [[0, 1], [0], [0, 1, 2]]
    assert [await found(state=state) for state in ("SYSTEM_ERROR", "PAUSED")] == [[0, 1, 2], []]
    assert await found(tag_key="a") == [0, 1]
    assert await found(tag_key="a", tag_value="2") == [1]
    assert await found(tag_key=["a", "b"], tag_value=["", ""]) == [0]


async def test_requests_without_the_token_or_with_a_bad_body_are_refused(server):
    async def status(body, path="/ga4gh/tes/v1/tasks", method="POST"):
        async with server.session.request(method, path, data=body) as response:
            assert (await response.json())["message"]
            return response.status

    async with aiohttp.ClientSession(server.url) as stranger:
        for authorization in ("", "Bearer ", "Bearer wrong", "Basic !", "Basic Og==", TOKEN):
            async with stranger.post(
                "/v1/tasks", json=shell_task("true"), headers={"Authorization": authorization}
            ) as response:
                assert response.status == 401
    strict = {"backend_parameters": {"VmSize": "x"}, "backend_parameters_strict": True}
    two_images = {"executors": [{"image": image, "command": ["true"]} for image in "ab"]}
    tasks = [
        [],
        {},
        {"executors": []},
        shell_task("\0"),
        shell_task("\ud800"),
        shell_task("true", resources=strict),
        two_images,
    ]
    assert {await status(body) for body in ["", "{", "[" * 100_000, *map(json.dumps, tasks)]} == {400}

    async def endless():
        for _ in range(MAX_BODY_BYTES // 2**20 + 1):
            yield bytes(2**20)

    assert await status(endless()) == 413
    for query in ("view=ALL", "page_size=2048", "page_token=x", "state=DONE", "tag_value=1"):
        assert await status(None, f"/v1/tasks?{query}", "GET") == 400
    assert (await server.list())["tasks"] == []


async def test_a_token_is_made_and_kept_and_one_server_has_the_tasks(kube, storage, tmp_path):
    async def start():
        command = f"exec poolkeeper tes -n {kube.name} --pool pool --port 0 --state-dir {tmp_path}/tes"
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_shell(command, env=kube.env, stdout=pipe)
        assert b"http://127.0.0.1:" in await process.stdout.readline()
        return process, await process.stdout.readline()

    first, token_line = await start()
    try:
        code, output = await kube.poolkeeper("tes", "--pool", "pool", "--port", "0", "--state-dir", tmp_path / "tes")
        assert code == 1 and "another poolkeeper tes" in output
    finally:
        first.terminate()
    assert await first.wait() == 0
    second, again = await start()
    second.terminate()
    await second.wait()
    assert again == token_line and len(token_line.split(b"=")[1]) > 32
    assert (tmp_path / "tes/token").stat().st_mode & 0o077 == 0


async def test_pools_that_would_give_wrong_results_are_refused(kube, storage):
    await kube.pool("local", "host", local={"containers": False})
    await kube.pool("google", "other", storage={"url": "gs://my-bucket/other"})
    refusals = {"host": "on the host", "pool,other": "different storage", "pool --dedicated-pool pool": "spot nodes"}
    for pools, reason in refusals.items():
        code, output = await kube.poolkeeper("tes", "--pool", *pools.split(), "--port", "0")
        assert code == 1 and reason in output
