"""Reads tasks' lines from Cloud Logging, with plain requests."""

import asyncio
import json
import re
from typing import Any

import aiohttp
from google.auth.exceptions import GoogleAuthError
from google.protobuf.timestamp_pb2 import Timestamp

from poolkeeper.api.conditions import Problem, Reason, timestamp
from poolkeeper.backends.google import names
from poolkeeper.backends.google.sdk.project import Project
from poolkeeper.backends.google.states import LogEntry, LogPage, LogQuery
from poolkeeper.jobs.launcher import PEAK_WORDS

Json = dict[str, Any]

_POSITION = re.compile(r"-group0-(\d+)(?:$|/)")
# Entries are stamped by the VM's clock.
_CLOCK_SKEW_SECONDS = 60


async def list_page(project: Project, query: LogQuery, token: str) -> LogPage:
    body = {
        "resourceNames": [f"projects/{project.id}"],
        "filter": _filter(project.id, query),
        "orderBy": "timestamp desc" if query.newest_first else "timestamp asc",
        "pageSize": query.page_size,
        "pageToken": token,
    }
    try:
        async with asyncio.timeout(project.pace.call_timeout):
            headers = await project.sign("POST", project.logging_url)
            async with project.session.post(project.logging_url, json=body, headers=headers) as response:
                _check(response.status)
                return await asyncio.to_thread(_page, await response.read())
    except (aiohttp.ClientError, TimeoutError, GoogleAuthError, ValueError) as error:
        raise Problem(Reason.CLOUD_UNAVAILABLE, f"Cloud Logging can't be read ({type(error).__name__})") from None


def _check(status: int) -> None:
    if status in (401, 403):
        raise Problem(Reason.INVALID_CREDENTIALS, "Cloud Logging refused the credentials; grant roles/logging.viewer")
    if status == 429:
        raise Problem(Reason.QUOTA_EXCEEDED, "the project's 60 reads of Cloud Logging a minute are used up")
    if status != 200:
        reason = Reason.CLOUD_UNAVAILABLE if status >= 500 else Reason.CLOUD_REJECTED
        raise Problem(reason, f"Cloud Logging answered with status {status}")


def _filter(project_id: str, query: LogQuery) -> str:
    """The Cloud Logging filter for a query. Naming the log and a start time makes the search faster."""
    wanted = [names.tasks_query(query.whole)] if query.whole else []
    if query.peak_only:
        wanted.append(f'(textPayload:"{PEAK_WORDS}" AND ({names.tasks_query(query.peak_only)}))')
    since = min(log.wave.created for log in (*query.whole, *query.peak_only)) - _CLOCK_SKEW_SECONDS
    terms = [f'logName="projects/{project_id}/logs/batch_task_logs"', f'timestamp>="{timestamp(since)}"']
    if query.received_from_ns:
        received = Timestamp()
        received.FromNanoseconds(query.received_from_ns)
        terms.append(f'receiveTimestamp>="{received.ToJsonString()}"')
    return " AND ".join([*terms, f"({' OR '.join(wanted)})"])


def _page(content: bytes) -> LogPage:
    page = json.loads(content)
    entries = [entry for entry in map(_entry, page.get("entries", [])) if entry]
    return LogPage(entries, page.get("nextPageToken", ""))


def _entry(entry: Json) -> LogEntry | None:
    labels = entry.get("labels", {})
    received = Timestamp()
    if (position := _POSITION.search(labels.get("task_id", ""))) is None:
        return None
    received.FromJsonString(entry.get("receiveTimestamp", ""))
    # If a line is a JSON object, Google keeps the parsed value and not the text.
    if "jsonPayload" in entry:
        text = json.dumps(entry["jsonPayload"], ensure_ascii=False)
    else:
        text = entry.get("textPayload") or ""
    return LogEntry(
        id=entry.get("insertId", ""),
        batch_uid=labels.get("job_uid", ""),
        position=int(position[1]),
        text=text.removesuffix("\n"),
        is_stderr=entry.get("severity") == "ERROR",
        received_ns=received.ToNanoseconds(),
    )
