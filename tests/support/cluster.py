"""One test's namespace on a real API server."""

import asyncio
import contextlib
import inspect
import json
import os
import sys
import time

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from poolkeeper.api import names
from poolkeeper.client import connect

POOL, JOB, QUOTA, USAGE = "elasticpools", "arrayjobs", "batchquotas", "batchusages"
_KINDS = {plural: kind for kind, plural in names.PLURALS.items()}
PATIENCE = float(os.environ.get("TEST_PATIENCE", "60"))

# Those whose tasks run with no kubelet. `make test-cluster` puts pods through the same tests.
SANDBOX_BACKENDS = ("azure", "google", "local")

AZURE = {
    "endpoint": "https://myaccount.westeurope.batch.azure.com",
    "credentialsSecret": "azure-batch",
    "vmSize": "Standard_D4ds_v5",
}
GOOGLE = {
    "project": "my-project",
    "region": "europe-west4",
    "machineType": "n2-standard-4",
    "credentialsSecret": "google-batch",
}


class Refused(Exception):
    pass


def pool_spec(backend, **fields):
    """Two nodes of four cores. `azure=` and `google=` add to that backend's defaults, and None removes one."""
    settings = {"azure": AZURE, "google": GOOGLE, "kubernetes": {}, "local": {}}[backend] | fields.pop(backend, {})
    settings = {name: value for name, value in settings.items() if value is not None}
    spec = {backend: settings, "node": {"cpu": 4, "memory": "8Gi"}, "maxNodes": 2} | fields
    return {name: value for name, value in spec.items() if value is not None}


def without_containers(backend):
    """Fields with which a local pool runs an image's command on the host, as the emulators do."""
    return {"local": {"containers": False}} if backend == "local" else {}


def condition(status, kind):
    return next((each for each in status.get("conditions", []) if each["type"] == kind), {})


def indexes(ranges):
    spans = [[int(end) for end in part.split("-")] for part in ranges.split(",") if part]
    return {index for span in spans for index in range(span[0], span[-1] + 1)}


async def eventually(probe, describe=lambda: "", patience=PATIENCE, pause=0.05):
    """Returns the first true value of `probe`, which may be async."""
    give_up = time.monotonic() + patience
    while True:
        value = probe()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < give_up, f"gave up waiting. {describe()}"
        await asyncio.sleep(pause)


class Namespace:
    # As its tasks find it.
    python = sys.executable

    def __init__(self, sandbox, name):
        self.sandbox, self.name = sandbox, name

    async def open(self):
        await self.sandbox.control_plane.create("/api/v1/namespaces", {"metadata": {"name": self.name}})
        await self.sandbox.create_secrets(self.name)
        return self

    async def request(self, method, plural, name="", body=None, content_type="application/json"):
        root = f"/apis/{names.API_VERSION}" if plural in _KINDS else "/api/v1"
        path = f"{root}/namespaces/{self.name}/{plural}/{name}".rstrip("/")
        options = {"headers": {"Content-Type": content_type}, "data": None if body is None else json.dumps(body)}
        if method in ("POST", "PATCH"):
            options["params"] = {"fieldValidation": "Strict"}
        async with self.sandbox.control_plane.session.request(method, path, **options) as response:
            answer = await response.json()
        if response.status == 404 and method in ("GET", "DELETE"):
            return None
        if not response.ok:
            raise Refused(answer["message"])
        return answer

    async def create(self, plural, name, spec, owner=None):
        metadata = {"name": name} | ({"annotations": {names.OWNER_ANNOTATION: owner}} if owner else {})
        body = {"apiVersion": names.API_VERSION, "kind": _KINDS[plural], "metadata": metadata, "spec": spec}
        return await self.request("POST", plural, body=body)

    async def pool(self, backend="local", name="pool", **fields):
        return await self.create(POOL, name, pool_spec(backend, **fields))

    async def job(self, name="job", script="true", owner=None, **fields):
        tasks = {} if {"items", "itemsFrom"} & fields.keys() else {"count": 1}
        pool = {} if "pools" in fields else {"pool": "pool"}
        return await self.create(JOB, name, pool | {"command": ["sh", "-c", script]} | tasks | fields, owner)

    async def secret(self, name, values, for_tasks=True):
        labels = {names.TASK_ENV_LABEL: "true"} if for_tasks else {}
        await self.request("POST", "secrets", body={"metadata": {"name": name, "labels": labels}, "stringData": values})

    async def config_map(self, name, values):
        await self.request("POST", "configmaps", body={"metadata": {"name": name}, "data": values})

    async def patch(self, plural, name, body):
        return await self.request("PATCH", plural, name, body, "application/merge-patch+json")

    async def edit(self, plural, name, **spec):
        return await self.patch(plural, name, {"spec": spec})

    async def get(self, plural, name):
        return await self.request("GET", plural, name)

    async def list(self, plural):
        return (await self.request("GET", plural))["items"]

    async def status(self, plural, name):
        return (await self.get(plural, name)).get("status", {})

    async def delete(self, plural, name, wait=True):
        await self.request("DELETE", plural, name)
        if wait:
            await self.gone(plural, name)

    async def gone(self, plural, name):
        last = None

        async def probe():
            nonlocal last
            last = await self.get(plural, name)
            return last is None

        await eventually(probe, lambda: f"{name} is still there: {last}")

    async def until(self, plural, name, holds, patience=PATIENCE):
        """Returns the first status of the present generation for which `holds` is true."""
        status = {}

        async def probe():
            nonlocal status
            body = await self.get(plural, name)
            status = body.get("status", {})
            return status.get("observedGeneration") == body["metadata"]["generation"] and holds(status)

        await eventually(probe, lambda: f"{name}: {json.dumps(status | {'ledger': ''})[:3000]}", patience)
        return status

    async def shows(self, plural, name, kind, reason):
        """Returns the message, once the condition has this reason."""
        status = await self.until(plural, name, lambda status: condition(status, kind).get("reason") == reason)
        return condition(status, kind)["message"]

    async def ready(self, name="pool"):
        return await self.until(POOL, name, lambda status: condition(status, "Ready").get("status") == "True")

    async def ended(self, name="job", patience=PATIENCE):
        return await self.until(JOB, name, lambda status: status["phase"] in ("Succeeded", "Failed"), patience)

    async def succeeded(self, name="job", patience=PATIENCE):
        status = await self.ended(name, patience)
        assert status["phase"] == "Succeeded", status
        return status

    async def running(self, count, name="job"):
        return await self.until(JOB, name, lambda status: status["running"] == count)

    async def event(self, reason):
        async def probe():
            return next((event for event in await self.list("events") if event["reason"] == reason), None)

        return await eventually(probe, lambda: f"no Event {reason}")

    async def metric(self, name, **labels):
        """The values of this namespace's series."""
        async with aiohttp.ClientSession() as session, session.get(self.sandbox.metrics_url) as response:
            families = text_string_to_metric_families(await response.text())
        wanted = (labels | {"namespace": self.name}).items()
        samples = (sample for family in families for sample in family.samples)
        return [sample.value for sample in samples if sample.name == name and wanted <= sample.labels.items()]

    @property
    def env(self):
        return os.environ | self.sandbox.env

    async def run(self, *argv, stdin="", env=None):
        """Exit status, and output and errors together."""
        process = await asyncio.create_subprocess_exec(
            *map(str, argv),
            env=self.env | (env or {}),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output, _ = await process.communicate(stdin.encode())
        return process.returncode, output.decode()

    def client(self):
        return connect(self.name, kubeconfig=self.sandbox.env["KUBECONFIG"])

    async def poolkeeper(self, command, *arguments, env=None):
        return await self.run(sys.executable, "-m", "poolkeeper", command, "-n", self.name, *arguments, env=env)

    async def kubectl(self, *arguments, stdin=""):
        code, output = await self.run("kubectl", "--namespace", self.name, *arguments, stdin=stdin)
        assert code == 0, output
        return output

    async def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        await self.request("POST", "pods", f"{pod}/eviction", eviction)

    async def pods(self, count, holds=lambda pod: True):
        """Returns those for which `holds` is true, once there are that many."""
        found = []

        async def probe():
            nonlocal found
            found = [pod for pod in await self.list("pods") if holds(pod)]
            return len(found) == count

        await eventually(probe, lambda: f"the pods are: {json.dumps([pod['status'] for pod in found])[:3000]}")
        return found

    async def force_delete(self, plural, name):
        """Takes the finalizers off, even if the operator puts its own back first."""
        await self.request("DELETE", plural, name)
        if await self.get(plural, name):
            with contextlib.suppress(Refused):
                await self.patch(plural, name, {"metadata": {"finalizers": None}})
        await self.gone(plural, name)

    async def take_backup(self):
        """Removes the pools and jobs that aren't being deleted, and returns them. The operator must be away."""
        found = [(plural, body) for plural in (JOB, POOL) for body in await self.list(plural)]
        backup = [(plural, body) for plural, body in found if "deletionTimestamp" not in body["metadata"]]
        for plural, body in backup:
            await self.force_delete(plural, body["metadata"]["name"])
        return backup

    async def restore(self, backup):
        """As Velero does: each object is created with a new uid, and then given its status."""
        for plural, body in backup:
            name = body["metadata"]["name"]
            kept = ("name", "finalizers", "annotations")
            metadata = {field: body["metadata"][field] for field in kept if field in body["metadata"]}
            await self.request("POST", plural, body=body | {"metadata": metadata})
            await self.patch(plural, f"{name}/status", {"status": body.get("status", {})})

    async def empty(self):
        for plural in (JOB, POOL, QUOTA):
            await self.request("DELETE", plural)
            for body in await self.list(plural):
                await self.gone(plural, body["metadata"]["name"])
