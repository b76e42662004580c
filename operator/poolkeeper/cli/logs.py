"""`poolkeeper logs`."""

from typing import TYPE_CHECKING, Any

import click

from poolkeeper.cli.connecting import job_argument, with_client

if TYPE_CHECKING:
    from poolkeeper.client import Client


@click.command()
@job_argument
@click.argument("which", metavar="[INDEX | ITEM]", required=False)
@click.option("--index", type=click.IntRange(min=0), help="The task with this index, from 0.")
@click.option("--item", help="The task with this item.")
@click.option("--failed", is_flag=True, help="Every task that failed. With a task: its last failed try.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the task has ended.")
@click.option("--attempt", type=click.IntRange(min=1), help="Which try. Default: the latest.")
@click.option("--rerun", type=click.IntRange(min=0), help="Which run; the first is 0. Default: the task's latest.")
@with_client
async def logs(
    client: "Client", name: str, which: str | None, index: int | None, item: str | None, **flags: Any
) -> int:
    """Print the output of one task of an ArrayJob, or of all that have ended."""
    from poolkeeper.cli import task_choice
    from poolkeeper.cli.task_output import print_output
    from poolkeeper.client import history

    if sum(choice is not None for choice in (which, index, item)) > 1:
        raise click.UsageError("name the task in one way only: as an argument, with --index or with --item")
    job = await client.job(name)
    if item is not None:
        index = task_choice.task_with(item, await history.items_of(client.access, job), job)
    if which is not None:
        index = await task_choice.task_meant_by(which, client, job)
    return await print_output(client, job, index, **flags)
