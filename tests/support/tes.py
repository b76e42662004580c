"""`poolkeeper tes` as a process, whose every reply to any client is checked against TES 1.1, and a small client."""

import asyncio
import contextlib
import json
import signal
import sys

import aiohttp

from poolkeeper.sandbox.service import Service, free_ports
from tests.support import tes_schema
from tests.support.cluster import eventually
from tests.support.tes_schema import FINAL

TOKEN = "test-token"


def shell_task(script, image="ubuntu:24.04", **fields):
    return {"executors": [{"image": image, "command": ["sh", "-c", script]}]} | fields


class TesClient:
    def __init__(self, url):
        self.url = url
        self.session = aiohttp.ClientSession(url, headers={"Authorization": f"Bearer {TOKEN}"})

    async def call(self, method, path, body=None, **query):
        async with self.session.request(method, f"/v1/{path}", json=body, params=query) as response:
            assert response.status == 200, await response.text()
            return await response.json()

    async def info(self):
        return await self.call("GET", "service-info")

    async def create(self, task):
        return (await self.call("POST", "tasks", task))["id"]

    async def get(self, task_id, view="FULL"):
        return await self.call("GET", f"tasks/{task_id}", view=view)

    async def list(self, view="MINIMAL", **query):
        return await self.call("GET", "tasks", view=view, **query)

    async def cancel(self, task_id):
        await self.call("POST", f"tasks/{task_id}:cancel")

    async def until(self, task_id, *states, patience=120):
        seen = {}

        async def probe():
            seen.update(await self.get(task_id))
            return seen["state"] in (*states, *FINAL)

        await eventually(probe, lambda: json.dumps(seen["logs"]), patience, pause=0.1)
        assert seen["state"] in states, json.dumps(seen["logs"])
        return seen

    async def failure(self, task):
        """Returns the reason with which the task ends as SYSTEM_ERROR."""
        return "\n".join((await self.until(await self.create(task), "SYSTEM_ERROR"))["logs"][0]["system_logs"])


class TesServer(TesClient):
    def __init__(self, kube, folder, flags, env=None, checks_replies=True):
        (self.port,) = free_ports(1)
        super().__init__(f"http://127.0.0.1:{self.port}")
        program = ["-P", tes_schema.__file__] if checks_replies else ["-m", "poolkeeper"]
        command = [sys.executable, *program, "tes", "-n", kube.name, "--port", str(self.port), *flags]
        own = {"POOLKEEPER_HOME": str(folder), "POOLKEEPER_TES_TOKEN": TOKEN}
        self.service = Service(command, folder / "tes.log", kube.env | own | (env or {}))

    async def start(self):
        self.service.start()
        await self.service.wait_for(self.session, "/v1/service-info")

    async def kill(self):
        await self.service.stop(signal.SIGKILL)


@contextlib.asynccontextmanager
async def tes_server(kube, folder, *flags, env=None, checks_replies=True):
    server = TesServer(kube, folder, flags or ("--pool", "pool", "--gather", "0.3"), env, checks_replies)
    try:
        await server.start()
        yield server
    finally:
        await server.session.close()
        await server.service.stop()
        log = await asyncio.to_thread(server.service.log.read_text)
        print(log)
    assert "Traceback" not in log
