"""The routes for jobs."""

from aiohttp import web

from poolkeeper.sandbox.azure import execution, jobs, validation, views
from poolkeeper.sandbox.azure.calls import RestCall, Routes, changed
from poolkeeper.sandbox.azure.filters import Filterable
from poolkeeper.sandbox.azure.model import JobRecord
from poolkeeper.sandbox.azure.wire import ServiceError, invalid, wrong_state

routes = Routes()

_UPDATABLE = {"priority", "maxParallelTasks", "constraints", "poolInfo", "onAllTasksComplete", "metadata"}


def _live_job(call: RestCall) -> JobRecord:
    job = call.job()
    jobs.require_live(job)
    return job


@routes.on("POST", "/jobs")
async def create_job(call: RestCall) -> web.Response:
    account = call.account
    validation.check_job(call.body, account.behaviour)
    if existing := account.jobs.get(call.body["id"]):
        code = "JobBeingDeleted" if existing.state == "deleting" else "JobExists"
        raise ServiceError(409, code, "The id is taken.")
    if sum(job.state != "completed" for job in account.jobs.values()) >= account.behaviour.active_job_quota:
        raise ServiceError(409, "ActiveJobAndScheduleQuotaReached", "The account has no job quota left.")
    # The pool need not exist: the tasks wait until it does.
    job = JobRecord(body=call.body)
    account.jobs[call.body["id"]] = job
    jobs.advance(account, job)
    return changed(job, 201)


@routes.on("GET", "/jobs")
async def list_jobs(call: RestCall) -> web.Response:
    filterable = {
        "id": Filterable(lambda job: job.id, "eq startswith"),
        "state": Filterable(lambda job: job.state),
        "executionInfo/poolId": Filterable(lambda job: job.pool_id, "eq startswith"),
    }
    return call.page(call.account.jobs, views.job_view, filterable)


@routes.on("GET", "/jobs/{job}")
async def get_job(call: RestCall) -> web.Response:
    return call.show(views.job_view(call.account, call.job()))


@routes.on("PATCH", "/jobs/{job}")
async def update_job(call: RestCall) -> web.Response:
    job = _live_job(call)
    if fixed := call.body.keys() - _UPDATABLE:
        raise invalid(min(fixed), "It can't be updated.")
    validation.check_job(job.body | call.body, call.account.behaviour)
    if "poolInfo" in call.body and job.state != "disabled":
        raise wrong_state("Only a disabled job can move to another pool.")
    if jobs.terminates_when_done(job) and call.body.get("onAllTasksComplete", "").lower() == "noaction":
        raise invalid("onAllTasksComplete", "Automatic termination can't be switched off.")
    job.body |= call.body
    return changed(job)


@routes.on("POST", "/jobs/{job}/disable")
async def disable_job(call: RestCall) -> web.Response:
    job = _live_job(call)
    validation.required(call.body, "disableTasks")
    option = validation.choice(call.body, "disableTasks", "requeue", "terminate", "wait")
    if job.state == "enabling":
        raise wrong_state("The job is enabling.")
    if job.state == "active":
        job.enter("disabling")
    if option != "wait":
        execution.stop(job.running, "requeue" if option == "requeue" else "terminate")
    return changed(job, 202)


@routes.on("POST", "/jobs/{job}/enable")
async def enable_job(call: RestCall) -> web.Response:
    job = _live_job(call)
    if job.state == "disabled":
        job.enter("enabling")
    elif job.state != "active":
        raise wrong_state(f"The job is {job.state}.")
    return changed(job, 202)


@routes.on("POST", "/jobs/{job}/terminate")
async def terminate_job(call: RestCall) -> web.Response:
    job = _live_job(call)
    jobs.terminate(job, call.body.get("terminateReason", "UserTerminate"))
    return changed(job, 202)


@routes.on("DELETE", "/jobs/{job}")
async def delete_job(call: RestCall) -> web.Response:
    job = call.job()
    if job.state == "deleting":
        raise ServiceError(409, "JobBeingDeleted", "The job is deleting.")
    job.enter("deleting")
    execution.stop(job.tasks.values(), "delete")
    return changed(job, 202)


@routes.on("GET", "/jobs/{job}/taskcounts")
async def get_job_task_counts(call: RestCall) -> web.Response:
    job = call.job()
    lag = call.account.real(call.account.behaviour.counts_lag_seconds)
    return web.json_response(views.task_counts_view(job.lagging_counts.read(job.counts, lag)))
