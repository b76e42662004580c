"""Filters, sorts and pages the replies of ListJobs and ListTasks."""

import base64
import json
import operator
import re
from typing import Any

from poolkeeper.sandbox.google.behaviour import GoogleBehaviour
from poolkeeper.sandbox.google.job import EmulatedJob
from poolkeeper.sandbox.google.job_filter import parse_job_filter
from poolkeeper.sandbox.google.wire import Message, RpcError, TaskPhase, new, require

JOBS_PER_PAGE = 100
TASKS_PER_PAGE = 500


def page_of_jobs(jobs: list[EmulatedJob], request: Message, behaviour: GoogleBehaviour) -> Message:
    order = re.fullmatch(r"(name|create_time)( desc)?", request.order_by or "create_time desc")
    if order is None:
        raise RpcError("INVALID_ARGUMENT", "order_by field is invalid: use name or create_time, optionally with desc")
    by_name = order[1] == "name"
    descending = bool(order[2])
    matches = parse_job_filter(request.filter, behaviour.filter_takes_camel_case)
    query = [request.parent, request.filter, request.order_by]
    keyed = {
        job.id if by_name else f"{job.message.create_time.ToNanoseconds()} {job.id}": job
        for job in jobs
        if matches(job.message)
    }
    keys = sorted(keyed, reverse=descending)
    if request.page_token:
        last = _read_token(request.page_token, query)
        comes_after = operator.lt if descending else operator.gt
        keys = [key for key in keys if comes_after(key, last)]
    size = _page_size(request, JOBS_PER_PAGE, behaviour.max_page_size)
    token = _token(query, keys[size - 1]) if len(keys) > size else ""
    return new("ListJobsResponse", jobs=[keyed[key].shown() for key in keys[:size]], next_page_token=token)


def page_of_tasks(job: EmulatedJob, request: Message, max_page_size: int) -> Message:
    state = None
    if request.filter:
        state = TaskPhase.__members__.get(request.filter.removeprefix("State="))
        require(state and request.filter.startswith("State="), "filter field is invalid: use the form State=RUNNING")
    size = _page_size(request, TASKS_PER_PAGE, max_page_size)
    query = [request.parent, request.filter]
    start = 0
    if request.page_token:
        start, token_size = _read_token(request.page_token, query)
        # The token holds the default size, and the service compares it with the unset field.
        require(request.page_size == token_size, f"mismatching token page size: {request.page_size} != {token_size}")
    page = new("ListTasksResponse")
    indexes = job.listed_indexes()
    for position in range(start, len(indexes)):
        if state is None or job.task_states[indexes[position]] == state:
            if len(page.tasks) == size:
                page.next_page_token = _token(query, [position, request.page_size or TASKS_PER_PAGE])
                break
            job.show_task(indexes[position], page.tasks.add())
    return page


def _page_size(request: Message, default: int, limit: int) -> int:
    require(request.page_size >= 0, "page_size field is invalid: it is negative")
    return min(int(request.page_size) or default, limit)


def _token(query: list[str], cursor: object) -> str:
    return base64.urlsafe_b64encode(json.dumps([query, cursor]).encode()).decode()


def _read_token(token: str, query: list[str]) -> Any:
    try:
        token_query, cursor = json.loads(base64.urlsafe_b64decode(token))
    except (ValueError, TypeError):
        raise RpcError("INVALID_ARGUMENT", "page_token field is invalid") from None
    require(token_query == query, "page_token field is invalid: it belongs to another request")
    return cursor
