"""`poolkeeper delete`."""

from typing import TYPE_CHECKING

import click

from poolkeeper.cli.connecting import complete_job, with_client

if TYPE_CHECKING:
    from poolkeeper.client import Client


@click.command()
@click.argument("names", metavar="JOB...", nargs=-1, required=True, shell_complete=complete_job)
@click.option("--wait/--no-wait", default=True, help="Whether to wait until their tasks have ended. Default: wait.")
@with_client
async def delete(client: "Client", names: tuple[str, ...], wait: bool) -> None:
    """Delete ArrayJobs, and end their tasks. Their records go, and their results stay on the storage."""
    from poolkeeper.cli.deleting import warn_of_later_jobs
    from poolkeeper.client import Problem, deletion

    # All are looked up first, so that a misspelt name deletes nothing.
    try:
        found = [await client.job(name) for name in names]
    except Problem as problem:
        raise click.ClickException(f"{problem}; nothing was deleted") from None
    jobs = {job.uid: job for job in found}.values()
    for job in jobs:
        await deletion.delete(client.access, job)
    await warn_of_later_jobs(client, found)
    for job in jobs:
        if wait:
            await deletion.wait_until_gone(client.access, job)
        click.echo(f"Job {job.name} is {'deleted' if wait else 'being deleted'}")
