"""A job's progress, usage and failures as lines of text."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

from pyroaring import AbstractBitMap

from poolkeeper.api.job_status import TaskFailure, UsageSummary
from poolkeeper.api.units import format_bytes, format_duration
from poolkeeper.cli.text import printable
from poolkeeper.client import JobView
from poolkeeper.jobs.usage import format_size

# So many different outputs of failed tries are shown.
_MOST_OUTPUTS = 3
_MOST_SKIPPED = 20


def counts(job: JobView) -> str:
    status = job.status
    rest = f"{status.queued} not run" if status.queued else ""
    if status.phase not in ("Succeeded", "Failed"):
        rest = f"{status.running} running, {status.queued} queued"
    skipped = f"{status.skipped} skipped" if status.skipped else ""
    parts = (
        f"{status.succeeded} succeeded, {status.failed} failed",
        skipped,
        rest,
        f"{status.preemptions} preemptions",
    )
    return ", ".join(filter(None, parts))


def notices(job: JobView) -> list[str]:
    """The deadline, and the conditions that are worth a look."""
    status, lines = job.status, []
    if status.deadline:
        estimate = f", estimated finish {status.estimated_finish}" if status.estimated_finish else ""
        lines.append(f"Deadline {status.deadline}{estimate}")
    for condition in status.conditions:
        if (condition.status == "True") != (condition.type == "Admitted"):
            title = f"Stale ({condition.reason})" if condition.type == "Stale" else condition.reason
            lines.append(printable(f"{title}: {condition.message}"))
    if status.storage:
        lines.append(printable(f"Results are on {status.storage}"))
    if status.published_nothing:
        lines.append(f"{status.published_nothing} of the {status.succeeded} tasks that succeeded published nothing")
    lines += [printable(f"Notice: {notice.message}") for notice in status.notices or ()]
    if not status.conditions:
        lines.append("The operator has not seen this job yet")
    return list(dict.fromkeys(lines))


def usage(summary: UsageSummary) -> Iterator[str]:
    if summary.median_seconds is not None and summary.longest_seconds is not None:
        median, longest = format_duration(summary.median_seconds), format_duration(summary.longest_seconds)
        yield f"Task time: median {median}, longest {longest}"
    if summary.peak_memory:
        booked = format_bytes(summary.booked_memory) if summary.booked_memory else "none"
        yield f"Memory: peak {format_size(summary.peak_memory)}, booked {booked}"
    if summary.cost is not None:
        yield f"Cost: {format_cost(summary.cost)}, estimated from the pool's prices"
    if summary.advice:
        yield f"Advice: {printable(summary.advice)}"


def pool_parts(job: JobView) -> Iterator[str]:
    for part in job.status.pools or ():
        counts = f"{part.succeeded} succeeded, {part.running} running, {part.preemptions} preemptions"
        cost = "" if part.cost is None else f", cost {format_cost(part.cost)}"
        yield printable(
            f"Pool {part.name}: {counts}{cost}" + (f"; {part.reason}: {part.message}" if part.reason else "")
        )


def format_cost(cost: float) -> str:
    return f"{cost:.2f}" if cost >= 0.1 else f"{Decimal(f'{cost:.2g}'):f}"


def failures(job: JobView, failed: AbstractBitMap, items: Mapping[int, str]) -> Iterator[str]:
    recent = {failure.index: failure for failure in job.status.recent_failures or ()}
    if failed:
        yield from ("", "Failed tasks:")
    for index in failed:
        cause = f"  (try {recent[index].attempt}: {recent[index].message})" if index in recent else ""
        yield printable(f"{index:>7}  {items.get(index, '')}".rstrip() + cause)
    if len(failed) < job.status.failed:
        yield f"and {job.status.failed - len(failed)} more, whose list is in a ConfigMap that you may not read"
    if job.skipped:
        yield from ("", "Skipped tasks:")
        yield from (printable(f"{index:>7}  {items.get(index, '')}".rstrip()) for index in job.skipped[:_MOST_SKIPPED])
        yield from [f"and {more} more"] if (more := (job.status.skipped or 0) - _MOST_SKIPPED) > 0 else []
    unresolved = [failure for failure in recent.values() if failure.index not in job.succeeded]
    if retried := [failure for failure in unresolved if failure.index not in failed]:
        yield from ("", "Failed tries of unfinished tasks:")
        for each in retried:
            yield printable(f"{each.index:>7}  {each.item or ''}".rstrip() + f"  (try {each.attempt}: {each.message})")
    for failure in list({each.output: each for each in unresolved if each.output}.values())[-_MOST_OUTPUTS:]:
        yield from _output(failure)
    if (folder := job.status.failed_outputs) and (failed or unresolved):
        index = failed.min() if failed else unresolved[0].index
        yield from ("", f"To fetch what task {index} left in TASK_OUTPUT, if anything:")
        yield f"  poolkeeper cp {job.pool_names[0]}:{printable(folder)}/{index} failed-{index}"


def _output(failure: TaskFailure) -> Iterator[str]:
    item = f" ({printable(failure.item)})" if failure.item else ""
    yield from ("", f"Last lines of task {failure.index}{item}, try {failure.attempt}:")
    yield from (f"  | {printable(line)}" for line in (failure.output or "").split("\n"))


def done(job: JobView) -> int:
    return job.status.succeeded + job.status.failed + (job.status.skipped or 0)


def seconds_left(job: JobView, now: float) -> float | None:
    """By the operator's forecast."""
    status = job.status
    if job.has_ended or status.phase == "Suspended" or not status.estimated_finish:
        return None
    return max(0.0, datetime.fromisoformat(status.estimated_finish).timestamp() - now)


def as_json(job: JobView) -> dict[str, Any]:
    """Its status, without the parts that only the operator reads."""
    status = job.status.model_dump(mode="json", exclude_none=True, exclude={"ledger", "records"})
    meta = job.body["metadata"]
    return {"name": job.name, "pool": job.spec.get("pool"), "created": meta["creationTimestamp"], **status}
