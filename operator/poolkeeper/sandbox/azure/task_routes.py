"""The routes for tasks and their files."""

import re
from pathlib import Path

from aiohttp import web

from poolkeeper.sandbox.azure import execution, jobs, queueing, validation, views
from poolkeeper.sandbox.azure.account import Account
from poolkeeper.sandbox.azure.calls import RestCall, Routes, changed
from poolkeeper.sandbox.azure.filters import Filterable, ordered
from poolkeeper.sandbox.azure.model import JobRecord, TaskRecord
from poolkeeper.sandbox.azure.wire import Json, ServiceError, invalid, timestamp, wrong_state

routes = Routes()


def _add(job: JobRecord, body: Json) -> TaskRecord:
    validation.check_task(body, job.body)
    if body["id"] in job.tasks:
        raise ServiceError(409, "TaskExists", "The task already exists.")
    return queueing.add(job, body)


def _add_item(account: Account, job: JobRecord, body: Json) -> Json:
    try:
        if account.chance.random() < account.behaviour.task_add_error_rate:
            raise ServiceError(500, "InternalError", "The task was not added; try again.")
        task = _add(job, body)
    except ServiceError as error:
        status = "ClientError" if error.status < 500 else "ServerError"
        return {"status": account.spell(status), "taskId": body.get("id"), "error": error.body()}
    location = views.task_url(account, task)
    return {"status": account.spell("Success"), "taskId": task.id, "eTag": task.etag, "location": location}


@routes.on("POST", "/jobs/{job}/tasks")
async def create_task(call: RestCall) -> web.Response:
    job = call.job()
    jobs.require_live(job)
    return changed(_add(job, call.body), 201)


@routes.on("POST", "/jobs/{job}/addtaskcollection")
async def create_task_collection(call: RestCall) -> web.Response:
    job = call.job()
    bodies = validation.required(call.body, "value", list)
    if not 1 <= len(bodies) <= 100:
        raise invalid("value", "It takes from 1 to 100 tasks.")
    jobs.require_live(job)
    results = [_add_item(call.account, job, body) for body in bodies]
    call.account.chance.shuffle(results)
    return web.json_response({"value": results})


@routes.on("GET", "/jobs/{job}/tasks")
async def list_tasks(call: RestCall) -> web.Response:
    filterable = {
        "id": Filterable(lambda task: task.id, "eq startswith"),
        "state": Filterable(lambda task: task.state),
        "executionInfo/exitCode": ordered(lambda task: task.exit_code, int),
    }
    if call.account.behaviour.filters_by_transition_time:
        filterable["stateTransitionTime"] = ordered(lambda task: task.state_changed_at)
    if call.account.behaviour.filters_by_result:
        filterable["executionInfo/result"] = Filterable(lambda task: task.result)
    return call.page(call.job().tasks, views.task_view, filterable)


@routes.on("GET", "/jobs/{job}/tasks/{task}")
async def get_task(call: RestCall) -> web.Response:
    return call.show(views.task_view(call.account, call.task()))


@routes.on("DELETE", "/jobs/{job}/tasks/{task}")
async def delete_task(call: RestCall) -> web.Response:
    await execution.stop_and_wait([call.task()], "delete")
    return web.Response()


@routes.on("POST", "/jobs/{job}/tasks/{task}/terminate")
async def terminate_task(call: RestCall) -> web.Response:
    task = call.task()
    if task.state == "completed":
        raise ServiceError(409, "TaskCompleted", "The task has already completed.")
    await execution.stop_and_wait([task], "terminate")
    return changed(task, 204)


@routes.on("POST", "/jobs/{job}/tasks/{task}/reactivate")
async def reactivate_task(call: RestCall) -> web.Response:
    task = call.task()
    jobs.require_live(task.job)
    if task.result != "failure":
        raise wrong_state("Only a failed task can be reactivated.")
    task.retry_count = 0
    execution.requeue(task)
    return changed(task, 204)


def _files(call: RestCall, recursive: bool) -> dict[str, Path]:
    task = call.task()
    node = task.node
    folder = task.folder
    if node and node.id not in node.pool.nodes:
        raise ServiceError(404, "NodeNotFound", "The node that ran the task is gone.")
    expired = task.state == "completed" and call.account.since(task.state_changed_at) > task.retention
    if not node or node.dead or not folder or not folder.exists() or expired:
        raise ServiceError(409, "TaskFilesUnavailable", "The task has no files on a working node.")
    paths = folder.rglob("*") if recursive else folder.iterdir()
    return {str(path.relative_to(folder)): path for path in paths if not path.is_symlink()}


@routes.on("GET", "/jobs/{job}/tasks/{task}/files")
async def list_task_files(call: RestCall) -> web.Response:
    def view(account: Account, name: str) -> Json:
        path = files[name]
        status = path.stat()
        properties = {"contentLength": str(status.st_size), "lastModified": timestamp(status.st_mtime)}
        url = f"{views.task_url(account, call.task())}/files/{name}"
        is_directory = path.is_dir()
        return {
            "name": name,
            "url": url,
            "isDirectory": is_directory,
            "properties": None if is_directory else properties,
        }

    files = _files(call, recursive=call.request.query.get("recursive") == "true")
    return call.page({name: name for name in files}, view, {"name": Filterable(str, "startswith")})


@routes.on("GET", "/jobs/{job}/tasks/{task}/files/{path:.+}")
async def download_task_file(call: RestCall) -> web.Response:
    path = _files(call, recursive=True).get(call.request.match_info["path"])
    if not path or not path.is_file():
        raise ServiceError(404, "FileNotFound", "The file does not exist.")
    start = 0
    length = -1  # to the end of the file
    if "ocp-range" in call.request.headers:
        span = re.fullmatch(r"bytes=(?P<first>\d+)-(?P<last>\d*)", call.request.headers["ocp-range"])
        if not span or int(span["first"]) >= path.stat().st_size:
            raise ServiceError(416, "InvalidRange", "The range is not within the file.")
        start = int(span["first"])
        if span["last"]:
            length = max(0, int(span["last"]) + 1 - start)
    with path.open("rb") as file:
        file.seek(start)
        return web.Response(body=file.read(length))
