"""Implements the RPCs of the Batch API."""

import re
import uuid
from collections.abc import Callable

from google.longrunning import operations_pb2
from google.protobuf.empty_pb2 import Empty

from poolkeeper.sandbox.google.behaviour import EmulatorState
from poolkeeper.sandbox.google.job import EmulatedJob
from poolkeeper.sandbox.google.listing import page_of_jobs, page_of_tasks
from poolkeeper.sandbox.google.names import Location, parse_name
from poolkeeper.sandbox.google.scheduler import Scheduler
from poolkeeper.sandbox.google.validation import check_job
from poolkeeper.sandbox.google.wire import JobState, Message, RpcError, new, require


class BatchService:
    """Answers each Batch RPC, and remembers request ids so that a repeated request acts only once."""

    def __init__(self, emulator_state: EmulatorState, scheduler: Scheduler) -> None:
        self._emulator_state = emulator_state
        self._scheduler = scheduler
        self._creations: dict[tuple[Location, str], tuple[EmulatedJob, Message]] = {}
        self._operations: dict[str, tuple[EmulatedJob, Message]] = {}
        self._operation_names: dict[tuple[Location, str, str], str] = {}

    def create_job(self, request: Message) -> Message:
        location, _ = parse_name(request.parent)
        behaviour = self._emulator_state.behaviour
        key = (location, _request_id(request))
        if key in self._creations:
            job, first_reply = self._creations[key]
            if behaviour.replayed_request == "AlreadyExists":
                raise _already_exists(job)
            return first_reply if behaviour.replayed_request == "Original" else job.shown()
        job_id = request.job_id or f"job-{uuid.uuid4()}"
        check_job(job_id, request.job, location.region, behaviour)
        if existing := self._scheduler.find(location, job_id):
            raise _already_exists(existing)
        job = EmulatedJob(self._emulator_state, request.parent, location, job_id, request.job)
        self._scheduler.add(job)
        if request.request_id:
            self._creations[key] = job, job.shown()
        return job.shown()

    def get_job(self, request: Message) -> Message:
        return self._job(request.name).shown()

    def list_jobs(self, request: Message) -> Message:
        location, _ = parse_name(request.parent)
        jobs = [job for job in self._scheduler.jobs() if job.location == location]
        return page_of_jobs(jobs, request, self._emulator_state.behaviour)

    def delete_job(self, request: Message) -> Message:
        return self._start_operation(
            request, "delete", lambda job: self._scheduler.stop(job, JobState.DELETION_IN_PROGRESS)
        )

    def cancel_job(self, request: Message) -> Message:
        return self._start_operation(request, "cancel", self._cancel)

    def get_task(self, request: Message) -> Message:
        job = self._job(request.name, "taskGroups", "tasks")
        index = request.name.split("/")[-1]
        if not re.fullmatch("0|[1-9][0-9]{0,5}", index) or int(index) >= len(job.listed_indexes()):
            raise _not_found(request.name)
        task = new("Task")
        job.show_task(int(index), task)
        return task

    def list_tasks(self, request: Message) -> Message:
        return page_of_tasks(
            self._job(request.parent, "taskGroups"), request, self._emulator_state.behaviour.max_page_size
        )

    def get_operation(self, request: Message) -> Message:
        if request.name not in self._operations:
            raise _not_found(request.name)
        job, metadata = self._operations[request.name]
        operation = operations_pb2.Operation(name=request.name)
        operation.metadata.Pack(metadata)
        if job.is_deleted or (metadata.verb == "cancel" and job.has_ended):
            operation.done = True
            operation.response.Pack(new("CancelJobResponse") if metadata.verb == "cancel" else Empty())
        return operation

    def _cancel(self, job: EmulatedJob) -> None:
        if not job.has_ended and job.state != JobState.DELETION_IN_PROGRESS:
            self._scheduler.stop(job, JobState.CANCELLATION_IN_PROGRESS)
        elif self._emulator_state.behaviour.cancel_finished_fails:
            raise RpcError(
                "FAILED_PRECONDITION", f"job {job.internal_name} cannot be cancelled: it is {job.state.name}"
            )

    def _start_operation(self, request: Message, verb: str, act: Callable[[EmulatedJob], None]) -> Message:
        location, _ = parse_name(request.name, "jobs")
        key = (location, verb, _request_id(request))
        name = self._operation_names.get(key)
        if name is None:
            job = self._job(request.name)
            act(job)
            name = f"{request.name.rsplit('/', 2)[0]}/operations/operation-{uuid.uuid4()}"
            metadata = new("OperationMetadata", target=request.name, verb=verb, api_version="v1")
            metadata.create_time.GetCurrentTime()
            self._operations[name] = job, metadata
            if request.request_id:
                self._operation_names[key] = name
        return self.get_operation(operations_pb2.GetOperationRequest(name=name))

    def _job(self, name: str, *collections: str) -> EmulatedJob:
        location, (job_id, *below) = parse_name(name, "jobs", *collections)
        job = self._scheduler.find(location, job_id)
        if job is None or (below and below[0] != "group0"):
            raise _not_found(name)
        return job


def _request_id(request: Message) -> str:
    text = str(request.request_id).lower()
    is_uuid = re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text) and text.strip("0-")
    require(is_uuid or not text, "request_id field is invalid: it must be a non-zero UUID")
    return text


def _already_exists(job: EmulatedJob) -> RpcError:
    return RpcError("ALREADY_EXISTS", f'Resource "{job.internal_name}" already exists')


def _not_found(name: str) -> RpcError:
    return RpcError("NOT_FOUND", f"Resource '{name[:300]}' was not found")
