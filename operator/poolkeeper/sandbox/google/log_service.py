"""Cloud Logging's entries:list, over the output of the tasks."""

import contextlib
import hashlib
import heapq
import json
import time
from collections.abc import Iterator
from itertools import dropwhile, islice
from typing import Any, NamedTuple

from google.cloud import batch_v1
from google.protobuf.timestamp_pb2 import Timestamp

from poolkeeper.sandbox.google.behaviour import EmulatorState
from poolkeeper.sandbox.google.job import EmulatedJob
from poolkeeper.sandbox.google.log_filter import Predicate, parse_log_filter
from poolkeeper.sandbox.google.names import project_number
from poolkeeper.sandbox.google.scheduler import Scheduler
from poolkeeper.sandbox.google.task_log import severity
from poolkeeper.sandbox.google.wire import RpcError, require

Json = dict[str, Any]

_DEFAULT_PAGE = 50
_LARGEST_PAGE = 1000


class _Order(NamedTuple):
    time_ns: int
    insert_id: str


class _Entry(NamedTuple):
    order: _Order
    body: Json


class _LogSearch(NamedTuple):
    project: str
    matches: Predicate
    newest_first: bool
    first_ns: int
    last_ns: int
    lag_ns: int


class LogService:
    """Searches the output of the jobs that log to Cloud Logging, and returns it a page at a time."""

    def __init__(self, emulator_state: EmulatorState, scheduler: Scheduler) -> None:
        self._emulator_state = emulator_state
        self._scheduler = scheduler

    def list_entries(self, request: Json) -> Json:
        behaviour = self._emulator_state.behaviour
        order = request.get("orderBy") or "timestamp asc"
        size = request.get("pageSize") or _DEFAULT_PAGE
        resources = request.get("resourceNames") or []
        require(len(resources) == 1 and resources[0].startswith("projects/"), "resourceNames must name one project")
        require(order in ("timestamp asc", "timestamp desc"), "orderBy must be timestamp asc or timestamp desc")
        require(0 < size <= _LARGEST_PAGE, f"pageSize must be between 0 and {_LARGEST_PAGE}")
        if not behaviour.logs_readable:
            raise RpcError("PERMISSION_DENIED", "Permission denied for all log views")
        text = request.get("filter", "")
        newest_first = order.endswith("desc")
        matches = parse_log_filter(text)
        # A page token holds a hash of its query, so that it can't be used with another query.
        query_hash = hashlib.sha256(repr((resources, text, order)).encode()).hexdigest()[:12]
        pages, start = _read_token(request.get("pageToken", ""), query_hash)
        if pages < behaviour.empty_log_pages:
            return {"nextPageToken": json.dumps([query_hash, pages + 1, start])}
        lag_ns = int(self._emulator_state.real_seconds(behaviour.log_lag_seconds) * 1e9)
        search = _LogSearch(
            resources[0].removeprefix("projects/"), matches, newest_first, 0, time.time_ns() - lag_ns, lag_ns
        )
        if start and newest_first:
            search = search._replace(last_ns=start.time_ns)
        elif start:
            search = search._replace(first_ns=start.time_ns)
        found = dropwhile(lambda entry: start and entry.order != start, self._find(search))
        entries = list(islice(found, size + 1))
        page: Json = {"entries": [entry.body for entry in entries[:size]]} if entries else {}
        if len(entries) > size:
            page["nextPageToken"] = json.dumps([query_hash, pages + 1, entries[size].order])
        return page

    def _find(self, search: _LogSearch) -> Iterator[_Entry]:
        tasks = [
            _entries(job, index, search)
            for job in self._scheduler.jobs()
            if job.location.project_number == project_number(search.project)
            and job.logs_policy.destination == batch_v1.LogsPolicy.Destination.CLOUD_LOGGING
            and search.matches({"labels.job_uid": job.uid})
            for index in job.task_logs
        ]
        return heapq.merge(*tasks, key=lambda entry: entry.order, reverse=search.newest_first)


def _read_token(token: str, query_hash: str) -> tuple[int, _Order | None]:
    """Return how many pages came before, and the entry that the requested page starts with."""
    if not token:
        return 0, None
    with contextlib.suppress(ValueError, TypeError):
        token_hash, pages, start = json.loads(token)
        if token_hash == query_hash:
            if start:
                start = _Order(*start)
            return pages, start
    raise RpcError("INVALID_ARGUMENT", "page_token doesn't match arguments from the request")


def _entries(job: EmulatedJob, index: int, search: _LogSearch) -> Iterator[_Entry]:
    labels = {"job_uid": job.uid, "task_group_name": job.group.name, "task_id": job.task_id(index)}
    log_name = f"projects/{search.project}/logs/batch_task_logs"
    shared = {"logName": log_name} | {f"labels.{key}": value for key, value in labels.items()}
    if not search.matches(shared):
        return
    for line in job.task_logs[index].lines(search.first_ns, search.last_ns, search.newest_first):
        payload = _payload(line.content.decode(errors="replace"))
        times = {"timestamp": line.time_ns, "receiveTimestamp": line.time_ns + search.lag_ns}
        if search.matches({**shared, **times, "severity": severity(line), "textPayload": payload.get("textPayload")}):
            insert_id = hashlib.sha256(f"{labels['task_id']} {line.time_ns}".encode()).hexdigest()[:14]
            body = {"insertId": insert_id, "logName": log_name, "labels": labels, "severity": severity(line)}
            stamps = {field: _stamp(time_ns) for field, time_ns in times.items()}
            yield _Entry(_Order(line.time_ns, insert_id), body | payload | stamps)


def _payload(text: str) -> Json:
    if text.startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            return {"jsonPayload": json.loads(text)}
    return {"textPayload": text}


def _stamp(time_ns: int) -> str:
    moment = Timestamp()
    moment.FromNanoseconds(time_ns)
    return str(moment.ToJsonString())
