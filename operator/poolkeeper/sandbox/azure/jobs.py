"""Moves a job through its states, from active to completed or deleted."""

import math

from poolkeeper.sandbox.azure import execution
from poolkeeper.sandbox.azure.account import Account
from poolkeeper.sandbox.azure.model import JobRecord, now
from poolkeeper.sandbox.azure.wire import ServiceError, seconds_in

_NEXT_STATE = {"disabling": "disabled", "enabling": "active", "terminating": "completed"}
_ERROR_CODE_BY_STATE = {"completed": "JobCompleted", "terminating": "JobBeingTerminated", "deleting": "JobBeingDeleted"}


def require_live(job: JobRecord) -> None:
    if job.state in _ERROR_CODE_BY_STATE:
        raise ServiceError(409, _ERROR_CODE_BY_STATE[job.state], f"The job is {job.state}.")


def terminates_when_done(job: JobRecord) -> bool:
    return str(job.body.get("onAllTasksComplete")).lower() == "terminatejob"


def terminate(job: JobRecord, reason: str) -> None:
    job.terminate_reason = reason
    job.enter("terminating")
    execution.stop(job.running, "terminate")


def advance(account: Account, job: JobRecord) -> None:
    if job.state == "active":
        time_limit = seconds_in(job.body.get("constraints", {}), "maxWallClockTime", math.inf)
        if terminates_when_done(job) and job.counts["tasks/completed"] == len(job.tasks):
            terminate(job, "AllTasksComplete")
        elif now() - job.created_at > time_limit:
            terminate(job, "MaxWallClockTimeExpiry")
    elif not job.running and account.settled(job.state_changed_at):
        if job.state == "deleting":
            del account.jobs[job.id]
        elif job.state in _NEXT_STATE:
            job.enter(_NEXT_STATE[job.state])
            account.may_schedule.set()
