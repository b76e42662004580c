"""Says what deleting jobs means for the jobs after them."""

import contextlib
from collections.abc import Sequence

import click

from poolkeeper.client import Client, JobView, Problem


async def warn_of_later_jobs(client: Client, deleted: Sequence[JobView]) -> None:
    deleted_names = {job.name for job in deleted}
    # A user who may not list jobs gets no warning.
    with contextlib.suppress(Problem):
        remaining = [job for job in await client.jobs() if job.name not in deleted_names]
        for job in remaining:
            for name in sorted(deleted_names & {entry["job"] for entry in job.spec.get("after", ())}):
                if job.status.start_time:
                    effect = f"has used the deleted job {name}, and is stale once another job takes that name"
                else:
                    effect = f"comes after the deleted job {name}, and may wait for the next job of that name"
                click.echo(f"Warning: job {job.name} {effect}", err=True)
