"""Starts a rerun from the flags of `poolkeeper rerun`, and reports which tasks it will redo."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import click
from pyroaring import AbstractBitMap, BitMap

from poolkeeper.api.conditions import Reason
from poolkeeper.cli import reloading, task_choice
from poolkeeper.cli.task_flags import task_fields
from poolkeeper.cli.text import printable
from poolkeeper.client import Client, JobView, history, pipeline
from poolkeeper.client.client import require_rerunnable
from poolkeeper.jobs.indexes import format_indexes, name_tasks, parse_indexes
from poolkeeper.sbatch.job import WRAPPER

# A quick task may or may not have ended by the time of the report, and the exit status must not depend on that.
_AFTER_TASKS_RAN = (Reason.TASKS_FAILED, Reason.MAX_FAILED_TASKS_EXCEEDED, Reason.OUTPUT_CONFLICT, Reason.NO_RESULTS)


async def rerun(client: Client, name: str, command: Sequence[str], flags: Mapping[str, Any]) -> JobView:
    before = await client.job(name)
    reload = bool(flags["reload"] or flags["sheet"] or flags["files"])
    chosen = await _chosen_tasks(client, before, flags["indexes"], flags["items"])
    indexes = format_indexes(chosen, sys.maxsize) or None
    require_rerunnable(before, reload, indexes, flags["all_tasks"], flags["outputs"])
    changes = task_fields(flags)
    if command:
        wrapper = WRAPPER if before.spec["command"][: len(WRAPPER)] == WRAPPER else []
        changes["command"] = [*wrapper, *command]
    if flags["outputs"] is not None:
        changes["outputs"] = flags["outputs"] or None
    options = {flag: flags[flag] for flag in ("all_tasks", "fresh", "no_downstream")}
    start_rerun = partial(client.rerun, name, reload=reload, indexes=indexes, changes=changes, **options)
    others = await pipeline.other_jobs(client, before)
    succeeded = await history.succeeded_tasks(client.access, before)
    has_new_outputs = flags["outputs"] not in (None, "", before.spec.get("outputs"))
    redoes_all = flags["all_tasks"] or has_new_outputs or _has_no_results(before)
    if reload:
        local = reloading.LocalEdits(before, flags["sheet"], flags["files"], command or before.spec["command"])
        has_sheet = "itemsFrom" in before.spec
        if has_sheet and changes and succeeded and not redoes_all:
            await local.require_successes_kept(client, succeeded - chosen)
        stages = []
        if has_sheet and not flags["no_downstream"]:
            stages = await pipeline.downstream_with_same_sheet(client, before, others)
        async with local.sent(client, stages):
            job = await start_rerun()
        if stages and (local.sheet is not None or before.condition("SourceChanged")):
            for stage in stages:
                click.echo(f"Job {stage.name} comes after it with the same sheet, and has been reloaded too")
    else:
        reloading.warn_of_changes(before)
        job = await start_rerun()
    everything = BitMap(range(job.status.total))
    tasks = everything if redoes_all else (chosen or everything - succeeded)
    # The operator may redo more than was asked for.
    tasks |= (succeeded & everything) - await history.succeeded_tasks(client.access, job)
    has_moved = "outputs" in before.spec and job.spec.get("outputs") not in (None, before.spec["outputs"])
    await _report_with_downstream(client, job, tasks, others, flags["no_downstream"] or has_moved)
    await _warn_of_numeric_items(client, job, parse_indexes(",".join(flags["indexes"])))
    if left_out := everything.difference(succeeded, before.failed, tasks):
        click.echo(
            f"Warning: this rerun leaves out {name_tasks(left_out)}; "
            f"to finish the job, run poolkeeper rerun {job.name} again when this rerun has ended",
            err=True,
        )
    if "checkpointEvery" in job.spec and (command or reload) and not (flags["fresh"] or redoes_all):
        click.echo("Tasks resume from their checkpoints, unless their rows changed; --fresh drops those", err=True)
    return job


async def _chosen_tasks(client: Client, job: JobView, indexes: Sequence[str], items: Sequence[str]) -> BitMap:
    chosen = parse_indexes(",".join(indexes))
    if not items:
        return chosen
    known = await history.items_of(client.access, job)
    if "itemsFrom" in job.spec and len(known) < job.status.total:
        raise click.ClickException(f"you may not read the sheet of job {job.name}, so name its tasks with --indexes")
    for item in items:
        chosen.update(task_choice.tasks_with(item, known, job))
    return chosen


async def _warn_of_numeric_items(client: Client, job: JobView, indexes: AbstractBitMap) -> None:
    """Warns if an index is also another task's item. A user whose items are 1, 2 and 3 may confuse the two."""
    if not indexes:
        return
    items = await task_choice.items_that_may_be_numbers(client, job)
    numbers = set(items.values())
    ambiguous = (index for index in indexes if str(index) in numbers and items.get(index, str(index)) != str(index))
    if (index := next(ambiguous, None)) is not None:
        advice = f"To run the item {index}, pass --item {index}"
        click.echo(printable(f"Warning: index {index} is the task with the item {items[index]}. {advice}"), err=True)


def _has_no_results(job: JobView) -> bool:
    failed = job.condition("Failed")
    return failed is not None and failed.reason == "NoResults"


async def _report_with_downstream(
    client: Client, job: JobView, tasks: AbstractBitMap, others: Sequence[JobView], no_downstream: bool
) -> None:
    dependents = pipeline.dependent_tasks(job.name, tasks, others)
    totals = {}
    if dependents:
        totals = {other.name: other.status.total for other in await pipeline.other_jobs(client, job)}
    _report(job, tasks, _downstream_lines(job, dependents, totals, no_downstream))


def _report(job: JobView, tasks: AbstractBitMap, downstream: Iterable[str]) -> None:
    if job.status.total and not tasks:
        click.echo(f"Job {job.name} has no new task to run. To redo tasks that succeeded, use --indexes or --all")
    else:
        to_run = f": {len(tasks)} to run" if tasks else ""
        click.echo(f"Rerun {job.rerun} of job {job.name} has begun{to_run}")
        for line in downstream:
            click.echo(line)
    if job.spec.get("suspend"):
        click.echo(
            f"Warning: job {job.name} is suspended, so no task starts until: poolkeeper set {job.name} --resume",
            err=True,
        )
    if changed := job.condition("SourceChanged"):
        click.echo(printable(f"Warning: {changed.message}"), err=True)
    failed = job.condition("Failed")
    if tasks and failed and failed.reason not in _AFTER_TASKS_RAN:
        raise click.ClickException(printable(f"the rerun has failed at once: {failed.message}"))


def _downstream_lines(
    job: JobView,
    dependents: Sequence[tuple[JobView, AbstractBitMap | None]],
    totals: Mapping[str, int],
    no_downstream: bool,
) -> Iterator[str]:
    """`dependents` holds the downstream jobs as they were before the rerun, and `totals` their task counts now."""
    for later, dependent in dependents:
        total = totals.get(later.name, 0)
        everything = BitMap(range(total))
        affected: AbstractBitMap
        if dependent is None:
            affected = everything
            what = "all of its tasks"
        else:
            affected = dependent & everything
            what = name_tasks(affected)
        if no_downstream:
            if affected & later.succeeded:
                yield f"Job {later.name} keeps its results, and is now stale"
        elif affected and later.spec.get("cancel"):
            yield f"Job {later.name} was cancelled, so it runs {what} only when you rerun it"
        elif affected:
            verb = "redo" if affected & (later.succeeded | later.failed) else "run"
            yield f"Job {later.name} will {verb} {what}"
        if dependent is not None and total not in (0, job.status.total):
            yield f"Job {later.name} still has {total} tasks of {job.status.total}; see poolkeeper status {later.name}"
