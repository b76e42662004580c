"""Workflow engines on `poolkeeper tes`, with tasks in real containers whose user isn't root."""

import asyncio
import contextlib
import itertools
import json
import os
import re
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from poolkeeper.sandbox.sandbox import open_sandbox
from tests.support.cluster import JOB, Namespace, eventually
from tests.support.nextflow import nextflow_task
from tests.support.operator import Operator
from tests.support.py_tes_calls import make_every_call
from tests.support.storage import storage_for
from tests.support.tes import TOKEN, shell_task, tes_server

EXAMPLES = Path(__file__).parents[2] / "examples/wdl"
_numbers = itertools.count()

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
async def sandbox(tmp_path_factory, session_engine):
    """Unlike the other tests' operator, this one runs on the host, so that it can have a local pool."""
    folder = tmp_path_factory.mktemp("engines")
    # The test node has no way out, and so no network to offer.
    (folder / "no-network.conf").write_text('[containers]\nnetns = "none"\n')
    async with open_sandbox(folder, engine=session_engine) as sandbox:
        sandbox.env["CONTAINERS_CONF_OVERRIDE"] = str(folder / "no-network.conf")
        yield sandbox


@pytest.fixture(scope="module")
async def operator(sandbox):
    operator = Operator(sandbox)
    yield operator
    await operator.stop()


@pytest.fixture
async def kube(sandbox, operator, engine):
    async with operator.serving(Namespace(sandbox, f"engines-{next(_numbers)}").open) as namespace:
        sandbox.azure.behaviour.admin_containers_run_as = "image"
        yield namespace


@pytest.fixture(params=["local", "azure", "google"])
def backend(request):
    return request.param


@pytest.fixture
async def storage(kube, backend):
    storage = storage_for(backend, kube)
    if backend == "local":
        folder = kube.sandbox.folder / "storage" / kube.name
        storage = storage._replace(spec={"url": f"file://{folder}"}, folder=folder)
    await kube.pool(backend, storage=storage.spec)
    await kube.ready()
    storage.folder.mkdir(parents=True, exist_ok=True)
    return storage


@pytest.fixture
async def server(kube, storage, tmp_path):
    """The engines' host has the storage mounted at the folder in which the emulator keeps it."""
    async with tes_server(kube, tmp_path, "--pool", "pool", "--gather", "1", "--mount", str(storage.folder)) as server:
        yield server


@pytest.mark.parametrize("backend", ["local"], indirect=True)
async def test_py_tes_makes_every_call_on_a_local_pool(server, storage, task_images):
    await make_every_call(server, storage, task_images["non-root"], "/work")


async def test_nextflows_requests_get_their_files_and_exit_codes(kube, server, storage, backend, task_images):
    urls = {"local": str(storage.folder), "azure": f"az://work/{kube.name}", "google": storage.spec["url"]}
    storage.write("reads/a.fq", "acgt\n")
    storage.write("index/sub/genome", "tt\n")
    script = "mkdir -p qc/deep; cat a.fq index/sub/genome | shout >a.bam; touch a.bam.csi qc/deep/x.html other"
    script += "; echo V=1 >.command.env; echo said"
    outputs = ["*.bam", "a.bam.{bai,csi}", "qc/**.html", "optional.txt"]

    def task(name, script, **fields):
        return nextflow_task(storage, urls[backend], task_images["non-root"], name, script, **fields)

    ids = [
        await server.create(task("RNASEQ:ALIGN (plain)", script, inputs=["reads/a.fq", "index"], outputs=outputs)),
        await server.create(
            task("RNASEQ:ALIGN (typed)", script, inputs=["reads/a.fq", "index"], outputs=outputs, is_typed=True)
        ),
        await server.create(task("RNASEQ:ALIGN (killed)", "echo too big >&2; kill -s KILL $$")),
    ]
    for task_id, name in zip(ids, ["plain", "typed"], strict=False):
        await server.until(task_id, "COMPLETE")
        files = storage.read(f"nf/{name}")
        del files[".command.sh"], files[".command.run"]
        logs = {".command.out": "said\n", ".command.log": "said\n", ".command.err": "", ".exitcode": "0"}
        assert files == logs | {"a.bam": "ACGT\nTT\n", "a.bam.csi": "", "qc/deep/x.html": "", ".command.env": "V=1\n"}
    assert (await server.until(ids[2], "EXECUTOR_ERROR"))["logs"][0]["logs"][0]["exit_code"] == 137
    assert storage.read("nf/killed")[".command.err"].startswith("too big")
    assert [job["metadata"]["name"].split("-")[0] for job in await kube.list(JOB)] == ["align"]


async def test_a_volume_starts_empty_for_each_task_even_where_the_image_has_files(server, storage, task_images):
    script = "ls -A /var/lib/dpkg; touch /var/lib/dpkg/$$-mine; sleep 1; ls -A /var/lib/dpkg | wc -l"
    ids = [await server.create(shell_task(script, task_images["non-root"], volumes=["/var/lib/dpkg"])) for _ in "ab"]
    outputs = [{"path": "/work/*.txt", "path_prefix": "/work/", "url": f"{storage.folder}/out"}]
    in_busybox = await server.create(
        shell_task("echo 1 >/work/a.txt", task_images["non-root-busybox"], outputs=outputs)
    )
    for task_id in ids:
        assert (await server.until(task_id, "COMPLETE"))["logs"][0]["logs"][0]["stdout"] == "1"
    assert (await server.until(in_busybox, "COMPLETE"))["logs"][0]["outputs"][0]["size_bytes"] == "2"
    assert storage.read("out") == {"a.txt": "1\n"}


@pytest.fixture
async def patient_proxy(server):
    """The URL of a proxy that holds requests while the server is down. Sprocket gives up on one refused connection."""

    async def forward(request):
        body = await request.read()

        async def attempt():
            with contextlib.suppress(aiohttp.ClientError):
                async with server.session.request(request.method, request.path_qs, data=body) as response:
                    return [web.json_response(await response.json(), status=response.status)]

        return (await eventually(attempt))[0]

    async with RawTestServer(forward) as proxy:
        yield str(proxy.make_url("")).rstrip("/")


def example(name, url, storage):
    text = (EXAMPLES / name).read_text().replace("http://127.0.0.1:8000", url)
    return text.replace('"TOKEN"', f'"{TOKEN}"').replace("/STORAGE", str(storage.folder))


def contents(outputs, folder):
    return [
        (folder / path.removeprefix("file://")).read_text()
        for path in (outputs["count.table"], *outputs["count.notes"])
    ]


class Sprocket:
    config = "sprocket.toml"
    own_run = '[run.backends.default]\ntype = "local"\n'

    @staticmethod
    async def run(kube, folder, config, inputs):
        folder.mkdir()
        (folder / "sprocket.toml").write_text(config)
        (folder / "inputs.json").write_text(json.dumps(inputs))
        # Sprocket 0.17 has no glob for any TES server, so the task lists its files.
        workflow = (EXAMPLES / "count.wdl").read_text().replace('glob("*.part")', 'read_lines("parts.txt")')
        (folder / "count.wdl").write_text(workflow.replace('.part"; done', '.part"; done; ls *.part >parts.txt'))
        command = 'cd "$1" && exec "$2" run count.wdl inputs.json >outputs.json'
        code, log = await kube.run("sh", "-c", command, "sh", folder, os.environ["SPROCKET"])
        return (None if code else contents(json.loads((folder / "outputs.json").read_text()), folder)), log


class Cromwell:
    config = "cromwell.conf"
    own_run = """
        include required(classpath("application"))
        docker.hash-lookup.enabled = false
        google.auths = []
        backend.providers.Local.config.submit-docker = "bash ${script}"
        backend.providers.Local.config.runtime-attributes = ""
    """

    @staticmethod
    async def run(kube, folder, config, inputs):
        folder.mkdir()
        (folder / "cromwell.conf").write_text(config)
        (folder / "inputs.json").write_text(json.dumps(inputs))
        program = Path(os.environ["CROMWELL"])
        env = {"POOLKEEPER_TES_TOKEN": TOKEN, "PATH": f"{program.parent}:{kube.env['PATH']}"}
        command = 'cd "$1" && exec "$2" -Dconfig.file=cromwell.conf run "$3" -i inputs.json -m metadata.json'
        code, log = await kube.run("sh", "-c", command, "sh", folder, program, EXAMPLES / "count.wdl", env=env)
        return (None if code else contents(json.loads((folder / "metadata.json").read_text())["outputs"], folder)), log


_own_results = {}


@pytest.mark.parametrize("wdl_engine", [Sprocket, Cromwell], ids=["sprocket", "cromwell"])
async def test_a_wdl_workflow_gives_the_files_of_the_engines_own_run(
    kube, operator, server, patient_proxy, storage, backend, task_images, tmp_path, wdl_engine
):
    if wdl_engine.__name__.upper() not in os.environ:
        pytest.skip("Sprocket comes with the test node, and Cromwell with `make test-cromwell`")
    inputs = {"count.image": task_images["non-root"]}
    if wdl_engine not in _own_results:
        files, log = await wdl_engine.run(kube, tmp_path / "own", wdl_engine.own_run, inputs)
        assert files and re.search(r"2 l\n", files[0]), log
        _own_results[wdl_engine] = files
    config = example(wdl_engine.config, patient_proxy if wdl_engine is Sprocket else server.url, storage)
    (storage.folder / "sprocket/inputs/file").mkdir(parents=True)

    workflow = asyncio.create_task(wdl_engine.run(kube, tmp_path / "served", config, inputs))

    async def is_under_way():
        return workflow.done() or (await server.list(state="RUNNING"))["tasks"]

    await eventually(is_under_way, patience=180)
    assert not workflow.done(), workflow.result()[1]
    if backend == "local":
        await operator.stop()
        await operator.start()
    else:
        assert getattr(kube.sandbox, backend).preempt()
    await server.kill()
    await server.start()
    files, log = await workflow
    assert files == _own_results[wdl_engine], log
    assert [task["state"] for task in (await server.list("FULL"))["tasks"]] == ["COMPLETE"] * 4

    files, log = await wdl_engine.run(kube, tmp_path / "broken", config, inputs | {"count.broken": "skin"})
    assert files is None and "no reads for skin" in log, log

    async def failed_tasks():
        return [failure for job in await kube.list(JOB) for failure in job["status"].get("recentFailures", ())]

    assert 3 in [failure.get("exitCode") for failure in await eventually(failed_tasks)]
