"""`poolkeeper cancel`."""

from typing import TYPE_CHECKING

import click

from poolkeeper.cli.connecting import complete_job, with_client
from poolkeeper.cli.text import printable

if TYPE_CHECKING:
    from poolkeeper.client import Client


@click.command()
@click.argument("names", metavar="JOB...", nargs=-1, required=True, shell_complete=complete_job)
@with_client
async def cancel(client: "Client", names: tuple[str, ...]) -> None:
    """End the running tasks of ArrayJobs, and fail them. Records and logs stay, and `rerun` takes them up again."""
    from poolkeeper.client import pool_faults

    for job in [await client.job(name) for name in names]:
        # A job that has ended with skipped tasks could still go on.
        if job.has_ended and not job.status.skipped:
            click.echo(f"Job {job.name} has ended already")
        else:
            await client.cancel(job.name)
            click.echo(f"Job {job.name} is cancelled")
            if job.status.start_time and (why := await pool_faults.why_tasks_may_go_on(client.access, job)):
                click.echo(printable(f"Warning: {why}"), err=True)
