"""Checks that `submit --replace` costs no more than the old job, and then deletes that job."""

import asyncio
from collections.abc import Sequence

import click

from poolkeeper.api import names
from poolkeeper.cli.deleting import warn_of_later_jobs
from poolkeeper.cli.text import plural, printable
from poolkeeper.client import Client, JobView, creation, deletion, history
from poolkeeper.client.submission import Submission


async def make_way_for(client: Client, submission: Submission, tasks: int, missing: Sequence[str]) -> None:
    """`tasks` is how many the new job has. `missing` describes the pools and upstream jobs that it lacks."""
    body = await client.access.cluster.read(names.JOB_KIND, client.namespace, submission.job["metadata"]["name"])
    if body is None:
        return
    old_job = JobView(body)
    if missing:
        raise click.ClickException(f"{missing[0]}\nJob {old_job.name} was not replaced")
    shares_outputs = old_job.spec.get("outputs") == submission.job["spec"].get("outputs")
    leaves_results = shares_outputs and "outputs" in old_job.spec and old_job.status.succeeded
    if leaves_results:
        await _require_every_task_again(client, old_job, submission, tasks)
    await creation.prepare_to_replace(client.access, old_job, submission)
    await deletion.delete(client.access, old_job)
    try:
        click.echo(f"Deleting the old job {old_job.name}", err=True)
        await deletion.wait_until_gone(client.access, old_job)
    except (Exception, asyncio.CancelledError):
        click.echo("The new job was not submitted. Run the command again", err=True)
        raise
    if leaves_results:
        folder = printable(old_job.spec["outputs"])
        click.echo(f"Notice: the old job's files stay in {folder}, unless the new job writes the same names", err=True)
    await warn_of_later_jobs(client, [old_job])


async def _require_every_task_again(client: Client, old_job: JobView, submission: Submission, tasks: int) -> None:
    """The results of a task that the new job lacks would stay in its folder, and pass for its own."""
    succeeded = await history.succeeded_tasks(client.access, old_job)
    old_items = await history.items_of(client.access, old_job)
    if old_items and submission.items:
        new_items = set(submission.items.items)
        old_names = (old_items.get(index, f"task {index}") for index in succeeded)
        dropped = [name for name in old_names if name not in new_items]
    else:
        dropped = [f"task {index}" for index in succeeded if index >= tasks]
    if dropped:
        what = f"{len(dropped)} {plural('task', len(dropped))} that the new job lacks, such as {dropped[0]}"
        cause = f"{old_job.spec['outputs']} holds the results of {what}, and they would pass for the new job's"
        advice = f"give other --outputs. To leave them there, first run: poolkeeper delete {old_job.name}"
        raise click.ClickException(printable(f"{cause}; {advice}"))
