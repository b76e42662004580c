"""An emulated account with the real SDK in front of it."""

import asyncio
import contextlib
import inspect
import shlex

import psutil
import pytest
from azure.batch import models
from azure.batch.aio import BatchClient
from azure.core.credentials import AzureNamedKeyCredential
from azure.core.exceptions import HttpResponseError

from poolkeeper.sandbox.azure import AzureEmulator

SPEEDUP = 3000
# As a duration of the service, this holds a state until the test lowers it again.
FOREVER = 1e9
MACHINE = {
    "imageReference": {"publisher": "Canonical", "offer": "ubuntu-24_04-lts", "sku": "server"},
    "nodeAgentSKUId": "batch.node.ubuntu 24.04",
}
CONTAINER_MACHINE = MACHINE | {"containerConfiguration": {"type": "dockerCompatible"}}


async def until(condition):
    async with asyncio.timeout(30):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.005)


async def listed(pages):
    return [item async for item in pages]


@contextlib.contextmanager
def refused(status, code):
    with pytest.raises(HttpResponseError) as caught:
        yield caught
    assert (caught.value.status_code, caught.value.error.code) == (status, code)


def shell(script):
    return shlex.join(["sh", "-c", script])


def task_body(task_id, command="true", **fields):
    return models.BatchTaskCreateOptions({"id": str(task_id), "commandLine": command, **fields})


class Batch:
    """Unless told otherwise, it works on the pool "pool" and the job "job"."""

    def __init__(self, emulator, folder, certificate):
        self.emulator, self.folder, self.certificate = emulator, folder, certificate
        self.client = self.connect(retry_total=0)

    @property
    def behaviour(self):
        return self.emulator.behaviour

    def connect(self, credential=None, **options):
        credential = credential or AzureNamedKeyCredential(self.emulator.account_name, self.emulator.account_key)
        return BatchClient(self.emulator.endpoint, credential, **self.trust(), **options)

    def trust(self):
        return {"connection_verify": str(self.certificate.cert_file)}

    async def add_pool(self, pool_id="pool", **fields):
        body = {"id": pool_id, "vmSize": "Standard_D2s_v5", "virtualMachineConfiguration": MACHINE, **fields}
        await self.client.create_pool(models.BatchPoolCreateOptions(body))

    async def add_scaling_pool(self, formula, interval="PT5M", **fields):
        await self.add_pool(
            enableAutoScale=True, autoScaleFormula=formula, autoScaleEvaluationInterval=interval, **fields
        )

    async def add_job(self, job_id="job", **fields):
        body = {"id": job_id, "poolInfo": {"poolId": "pool"}, **fields}
        await self.client.create_job(models.BatchJobCreateOptions(body))

    async def add_tasks(self, *bodies, job_id="job"):
        reply = await self.client.create_task_collection(job_id, models.BatchTaskGroup({"value": list(bodies)}))
        return {item["taskId"]: item for item in reply["value"]}

    async def start(self, nodes=1, **pool_fields):
        """A steady pool of idle spot nodes, and a job on it."""
        await self.add_pool(targetLowPriorityNodes=nodes, **pool_fields)
        await self.add_job()
        await self.nodes_become(["idle"] * nodes)
        await self.steady()

    async def resize(self, spot, option="requeue"):
        body = {"targetLowPriorityNodes": spot, "nodeDeallocationOption": option}
        await self.client.begin_resize_pool("pool", models.BatchPoolResizeOptions(body))

    async def enable(self, formula, **fields):
        body = models.BatchPoolEnableAutoScaleOptions({"autoScaleFormula": formula, **fields})
        await self.client.enable_pool_auto_scale("pool", body)

    async def evaluate(self, formula):
        body = models.BatchPoolEvaluateAutoScaleOptions(auto_scale_formula=formula)
        return await self.client.evaluate_pool_auto_scale("pool", body)

    async def steady(self, pool_id="pool"):
        return await self._reaches(lambda: self.client.get_pool(pool_id), "allocationState", "steady")

    async def task_becomes(self, task_id, state="completed"):
        return await self._reaches(lambda: self.client.get_task("job", str(task_id)), "state", state)

    async def job_becomes(self, state):
        return await self._reaches(lambda: self.client.get_job("job"), "state", state)

    async def nodes_become(self, states):
        async def matches():
            return sorted(node["state"] for node in await listed(self.client.list_nodes("pool"))) == sorted(states)

        await until(matches)
        return await listed(self.client.list_nodes("pool"))

    async def start_sleeper(self, task_id="sleeper", **fields):
        """Return the child process of a task that runs until it is ended."""
        marker = self.folder / f"{task_id}.pid"
        await self.add_tasks(task_body(task_id, shell(f"sleep 600 & echo $! > {marker}; wait"), **fields))
        return psutil.Process(int(await until(lambda: marker.exists() and marker.read_text())))

    async def start_gated(self):
        """Run the task "gated", and return the file whose creation lets it succeed."""
        gate = self.folder / "gate"
        await self.add_tasks(task_body("gated", shell(f"until [ -e {gate} ]; do sleep 0.02; done")))
        await self.task_becomes("gated", "running")
        return gate

    async def read(self, task_id, path="stdout.txt", **options):
        return b"".join(await listed(await self.client.download_task_file("job", task_id, path, **options))).decode()

    async def _reaches(self, fetch, name, value):
        async def matching():
            resource = await fetch()
            return resource if resource[name] == value else None

        return await until(matching)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(name="batch")
async def batch_fixture(tmp_path, certificate):
    async with AzureEmulator(tmp_path, certificate, SPEEDUP) as emulator:
        emulator.behaviour.boot_seconds = 30
        batch = Batch(emulator, tmp_path, certificate)
        async with batch.client:
            yield batch
