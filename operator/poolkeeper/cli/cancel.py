"""`poolkeeper cancel`."""

from typing import TYPE_CHECKING

import click

from poolkeeper.cli.connecting import complete_job, with_client
from poolkeeper.cli.text import printable

if TYPE_CHECKING:
    from poolkeeper.client import Client, JobView


@click.command()
@click.argument("names", metavar="JOB...", nargs=-1, required=True, shell_complete=complete_job)
@click.option("--indexes", metavar="3,7-9", help="End only these tasks of one job, and let the others go on.")
@click.option("--item", "items", multiple=True, help="End only the tasks with this item. Repeat it for several.")
@with_client
async def cancel(client: "Client", names: tuple[str, ...], indexes: str | None, items: tuple[str, ...]) -> None:
    """End the running tasks of ArrayJobs, and fail them. Records and logs stay, and `rerun` takes them up again."""
    from poolkeeper.client import pool_faults

    has_chosen_tasks = indexes is not None or bool(items)
    if has_chosen_tasks and len(names) > 1:
        raise click.UsageError("--indexes and --item are for one job at a time")
    for job in [await client.job(name) for name in names]:
        # A job that has ended with skipped tasks could still go on.
        if job.has_ended and not job.status.skipped:
            click.echo(f"Job {job.name} has ended already")
        elif has_chosen_tasks:
            await _cancel_tasks(client, job, indexes, items)
        else:
            await client.cancel(job.name)
            click.echo(f"Job {job.name} is cancelled")
            if job.status.start_time and (why := await pool_faults.why_tasks_may_go_on(client.access, job)):
                click.echo(printable(f"Warning: {why}"), err=True)


async def _cancel_tasks(client: "Client", job: "JobView", indexes: str | None, named_items: tuple[str, ...]) -> None:
    from pyroaring import BitMap

    from poolkeeper.cli import task_choice
    from poolkeeper.client import cancelling, history, python_values
    from poolkeeper.jobs.indexes import name_tasks

    items = await history.items_of(client.access, job)
    by_index = BitMap() if indexes is None else cancelling.read_indexes(python_values.as_indexes(indexes))
    chosen = by_index.union(*(BitMap(task_choice.tasks_with(item, items, job)) for item in named_items))
    if ended := chosen & (job.succeeded | job.failed):
        click.echo(f"Job {job.name}: {name_tasks(ended)} had ended already")
    if not (unfinished := chosen - ended):
        return
    await client.cancel(job.name, list(unfinished))
    click.echo(f"Job {job.name}: cancelled {name_tasks(unfinished)}")
    # A Slurm array's ids are its items, and seldom its indexes.
    for index in by_index & unfinished:
        if (item := items.get(index, "")).isdecimal() and item != str(index):
            click.echo(f"Warning: task {index} has the item {item}; to name tasks by their items, use --item", err=True)
            break
    pools = [pool for pool in await client.pools() if pool["metadata"]["name"] in job.pool_names]
    if job.status.running and any("google" in pool["spec"] for pool in pools):
        why = "Google can end only a whole Batch job, so a task that is in one ends once no other is running there"
        click.echo(f"Warning: {why}", err=True)
