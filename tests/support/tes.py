"""`poolkeeper tes` as a process, and a client that checks each of its replies against the fields of TES 1.1."""

import asyncio
import contextlib
import json
import signal
import sys

import aiohttp
import jsonschema

from poolkeeper.sandbox.service import Service, free_ports
from tests.support.cluster import eventually

TOKEN = "test-token"
FINAL = ("COMPLETE", "EXECUTOR_ERROR", "SYSTEM_ERROR", "CANCELED")


def _object(required="", texts="", **others):
    """TES allows more fields, but py-tes fails on any."""
    properties = dict.fromkeys(texts.split(), TEXT) | others
    return {"type": "object", "required": required.split(), "properties": properties, "additionalProperties": False}


def _list(of):
    return {"type": "array", "items": of}


TEXT, FLAG, WHOLE, NUMBER = ({"type": name} for name in ("string", "boolean", "integer", "number"))
TIME = {"type": "string", "pattern": r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ$"}
TEXTS_BY_NAME = {"type": "object", "additionalProperties": TEXT}
FILE_TYPE = {"enum": ["FILE", "DIRECTORY"]}
_TASK_LOG = _object(
    "logs outputs",
    logs=_list(_object("exit_code", "stdout stderr", start_time=TIME, end_time=TIME, exit_code=WHOLE)),
    outputs=_list(_object("url path size_bytes", "url path size_bytes")),
    metadata=TEXTS_BY_NAME,
    start_time=TIME,
    end_time=TIME,
    system_logs=_list(TEXT),
)
_EXECUTOR = _object(
    "image command", "image workdir stdin stdout stderr", command=_list(TEXT), env=TEXTS_BY_NAME, ignore_error=FLAG
)
_RESOURCES = _object(
    cpu_cores=WHOLE,
    preemptible=FLAG,
    ram_gb=NUMBER,
    disk_gb=NUMBER,
    zones=_list(TEXT),
    backend_parameters=TEXTS_BY_NAME,
    backend_parameters_strict=FLAG,
)
_STATE = {"enum": ["QUEUED", "RUNNING", *FINAL]}
_WHOLE_TASK = _object(
    "id state executors",
    "id name description",
    state=_STATE,
    inputs=_list(_object("path", "name description url path content", type=FILE_TYPE, streamable=FLAG)),
    outputs=_list(_object("url path", "name description url path path_prefix", type=FILE_TYPE)),
    resources=_RESOURCES,
    executors=_list(_EXECUTOR),
    volumes=_list(TEXT),
    tags=TEXTS_BY_NAME,
    logs=_list(_TASK_LOG),
    creation_time=TIME,
)
_TASK = {"MINIMAL": _object("id state", "id", state=_STATE), "BASIC": _WHOLE_TASK, "FULL": _WHOLE_TASK}
_SERVICE = _object(
    "id name type organization version",
    "id name version",
    type=_object("group artifact version", "group artifact version"),
    organization=_object("name url", "name url"),
    storage=_list(TEXT),
    tesResources_backend_parameters=_list(TEXT),
)


def _check(reply, schema):
    jsonschema.Draft202012Validator(schema).validate(reply)
    return reply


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
        return _check(await self.call("GET", "service-info"), _SERVICE)

    async def create(self, task):
        return _check(await self.call("POST", "tasks", task), _object("id", "id"))["id"]

    async def get(self, task_id, view="FULL"):
        return _check(await self.call("GET", f"tasks/{task_id}", view=view), _TASK[view])

    async def list(self, view="MINIMAL", **query):
        schema = _object("tasks", "next_page_token", tasks=_list(_TASK[view]))
        return _check(await self.call("GET", "tasks", view=view, **query), schema)

    async def cancel(self, task_id):
        _check(await self.call("POST", f"tasks/{task_id}:cancel"), _object())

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
    def __init__(self, kube, folder, flags, env=None):
        (self.port,) = free_ports(1)
        super().__init__(f"http://127.0.0.1:{self.port}")
        command = [sys.executable, "-m", "poolkeeper", "tes", "-n", kube.name, "--port", str(self.port), *flags]
        own = {"POOLKEEPER_HOME": str(folder), "POOLKEEPER_TES_TOKEN": TOKEN}
        self.service = Service(command, folder / "tes.log", kube.env | own | (env or {}))

    async def start(self):
        self.service.start()
        await self.service.wait_for(self.session, "/v1/service-info")

    async def kill(self):
        await self.service.stop(signal.SIGKILL)


@contextlib.asynccontextmanager
async def tes_server(kube, folder, *flags, env=None):
    server = TesServer(kube, folder, flags or ("--pool", "pool", "--gather", "0.3"), env)
    try:
        await server.start()
        yield server
    finally:
        await server.session.close()
        await server.service.stop()
        log = await asyncio.to_thread(server.service.log.read_text)
        print(log)
    assert "Traceback" not in log
