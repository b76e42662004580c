"""The replies that TES 1.1 allows. As a script, it runs a poolkeeper command that checks each reply before sending it.

The fields, types and required fields are those of GA4GH's task_execution_service.openapi.yaml. This is stricter: it
allows no other fields, and only the states that engines understand. The view MINIMAL has no executors, as that file's
text says.
"""

import json
import runpy

import jsonschema
from aiohttp import web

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


def schema_of_reply(request):
    if request.method == "POST":
        return _object() if request.path.endswith(":cancel") else _object("id", "id")
    if request.path.endswith("/service-info"):
        return _SERVICE
    task = _TASK[request.query.get("view") or "MINIMAL"]
    is_list = request.path.rstrip("/").endswith("/tasks")
    return _object("tasks", "next_page_token", tasks=_list(task)) if is_list else task


@web.middleware
async def check_reply(request, handler):
    """A wrong reply becomes a 500, and a traceback in the log."""
    response = await handler(request)
    if response.status == 200:
        jsonschema.Draft202012Validator(schema_of_reply(request)).validate(json.loads(response.body))
    return response


class _CheckedRunner(web.AppRunner):
    def __init__(self, app, **options):
        app.middlewares.append(check_reply)
        super().__init__(app, **options)


if __name__ == "__main__":
    web.AppRunner = _CheckedRunner
    runpy.run_module("poolkeeper", run_name="__main__")
