"""A job's progress, usage and failures as lines of text."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

from pyroaring import AbstractBitMap

from poolkeeper.api.job_status import TaskFailure, UsageSummary
from poolkeeper.api.storage import DEFAULT_STORAGE_NAME
from poolkeeper.api.units import format_bytes, format_duration
from poolkeeper.cli.text import printable
from poolkeeper.client import JobView
from poolkeeper.jobs.usage import format_size

# At most this many different outputs of failed tries are shown.
_MAX_OUTPUTS = 3
_MAX_SKIPPED = 20


def counts(job: JobView) -> str:
    status = job.status
    parts = [f"{status.succeeded} succeeded, {status.failed} failed"]
    if status.skipped:
        parts.append(f"{status.skipped} skipped")
    if status.phase not in ("Succeeded", "Failed"):
        parts.append(f"{status.running} running, {status.queued} queued")
    elif status.queued:
        parts.append(f"{status.queued} not run")
    parts.append(f"{status.preemptions} preemptions")
    return ", ".join(parts)


def notices(job: JobView) -> list[str]:
    """Lines about the deadline, the conditions that deserve attention, the results and the job's notices."""
    status = job.status
    lines = []
    if status.deadline:
        estimate = f", estimated finish {status.estimated_finish}" if status.estimated_finish else ""
        lines.append(f"Deadline {status.deadline}{estimate}")
    for condition in status.conditions:
        # Admitted is normally true, and every other condition is normally false.
        if (condition.status == "True") != (condition.type == "Admitted"):
            title = f"Stale ({condition.reason})" if condition.type == "Stale" else condition.reason
            lines.append(printable(f"{title}: {condition.message}"))
    if status.storage and status.storage != DEFAULT_STORAGE_NAME:
        lines.append(printable(f"Results are on {status.storage}"))
    if status.published_nothing:
        lines.append(f"{status.published_nothing} of the {status.succeeded} tasks that succeeded published nothing")
    lines += [printable(f"Notice: {notice.message}") for notice in status.notices or ()]
    if not status.conditions:
        lines.append("The operator has not seen this job yet")
    return list(dict.fromkeys(lines))


def usage(summary: UsageSummary) -> Iterator[str]:
    if summary.median_seconds is not None and summary.longest_seconds is not None:
        median = format_duration(summary.median_seconds)
        longest = format_duration(summary.longest_seconds)
        yield f"Task time: median {median}, longest {longest}"
    if summary.peak_memory:
        booked = format_bytes(summary.booked_memory) if summary.booked_memory else "none"
        yield f"Memory: peak {format_size(summary.peak_memory)}, booked {booked}"
    if summary.cost is not None and summary.cost_is_partial:
        yield f"Cost: more than {format_cost(summary.cost)}, since some tasks ran while their pool had no prices"
    elif summary.cost_is_partial:
        yield "Cost: not known, since the pool had no prices; see poolkeeper pool check"
    elif summary.cost is not None:
        yield f"Cost: {format_cost(summary.cost)}, estimated from the pool's prices"
    if summary.advice:
        yield f"Advice: {printable(summary.advice)}"


def pool_usages(job: JobView) -> Iterator[str]:
    for pool in job.status.pools or ():
        line = f"Pool {pool.name}: {pool.succeeded} succeeded, {pool.running} running, {pool.preemptions} preemptions"
        if pool.cost is not None:
            line += f", cost {format_cost(pool.cost)}"
        if pool.reason:
            line += f"; {pool.reason}: {pool.message}"
        yield printable(line)


def format_cost(cost: float) -> str:
    if abs(cost) >= 0.1:
        return f"{cost:.2f}"
    # Two significant digits. Decimal prints them without an exponent.
    rounded = Decimal(f"{cost:.2g}")
    return f"{rounded:f}"


def failures(job: JobView, failed: AbstractBitMap, items: Mapping[int, str]) -> Iterator[str]:
    recent = {failure.index: failure for failure in job.status.recent_failures or ()}
    yield from _failed_tasks(job, failed, items, recent)
    yield from _skipped_tasks(job, items)
    unresolved = [failure for failure in recent.values() if failure.index not in job.succeeded]
    if retried := [failure for failure in unresolved if failure.index not in failed]:
        yield from ("", "Failed tries of unfinished tasks:")
        for failure in retried:
            yield _task_line(failure.index, failure.item or "", failure)
    by_output = {failure.output: failure for failure in unresolved if failure.output}
    for failure in list(by_output.values())[-_MAX_OUTPUTS:]:
        yield from _output(failure)
    folder = job.status.failed_outputs
    if folder and (failed or unresolved):
        index = failed.min() if failed else unresolved[0].index
        yield from ("", f"To fetch what task {index} left in TASK_OUTPUT, if anything:")
        yield f"  poolkeeper cp {job.pool_names[0]}:{printable(folder)}/{index} failed-{index}"


def _failed_tasks(
    job: JobView, failed: AbstractBitMap, items: Mapping[int, str], recent: Mapping[int, TaskFailure]
) -> Iterator[str]:
    if failed:
        yield from ("", "Failed tasks:")
    for index in failed:
        line = _task_line(index, items.get(index, ""), recent.get(index))
        yield f"{line}  (cancelled)" if index in job.to_cancel else line
    if len(failed) < job.status.failed:
        yield f"and {job.status.failed - len(failed)} more, whose list is in a ConfigMap that you may not read"


def _skipped_tasks(job: JobView, items: Mapping[int, str]) -> Iterator[str]:
    if not job.skipped:
        return
    yield from ("", "Skipped tasks:")
    for index in job.skipped[:_MAX_SKIPPED]:
        yield _task_line(index, items.get(index, ""))
    unlisted = (job.status.skipped or 0) - _MAX_SKIPPED
    if unlisted > 0:
        yield f"and {unlisted} more"


def _task_line(index: int, item: str, failure: TaskFailure | None = None) -> str:
    line = f"{index:>7}  {item}".rstrip()
    if failure is not None:
        line += f"  (try {failure.attempt}: {failure.message})"
    return printable(line)


def _output(failure: TaskFailure) -> Iterator[str]:
    item = f" ({printable(failure.item)})" if failure.item else ""
    yield from ("", f"Last lines of task {failure.index}{item}, try {failure.attempt}:")
    yield from (f"  | {printable(line)}" for line in (failure.output or "").split("\n"))


def done(job: JobView) -> int:
    return job.status.succeeded + job.status.failed + (job.status.skipped or 0)


def seconds_left(job: JobView, now: float) -> float | None:
    """The time until the operator expects the job to finish. None if it has ended, is suspended or has no forecast."""
    status = job.status
    if job.has_ended or status.phase == "Suspended" or not status.estimated_finish:
        return None
    return max(0.0, datetime.fromisoformat(status.estimated_finish).timestamp() - now)


def as_json(job: JobView) -> dict[str, Any]:
    """The job's name, pool, owner and status, without the fields that only the operator reads."""
    status = job.status.model_dump(mode="json", exclude_none=True, exclude={"ledger", "records"})
    created = job.body["metadata"]["creationTimestamp"]
    return {"name": job.name, "pool": job.spec.get("pool"), "owner": job.owner, "created": created, **status}
