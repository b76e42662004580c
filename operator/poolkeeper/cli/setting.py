"""Checks and makes the changes of `poolkeeper set`, and says what they mean."""

import asyncio
import contextlib
import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import click

from poolkeeper.api.units import format_duration
from poolkeeper.cli.text import printable
from poolkeeper.client import Client, JobView, Problem
from poolkeeper.client.submission import spec_after
from poolkeeper.clock import Clock

_SECONDS_FOR_OPERATOR = 2.0


async def change_job(client: Client, name: str, changes: Mapping[str, Any]) -> None:
    job = await client.job(name)
    spec = spec_after(job, changes)
    left = None
    if changes.get("finishWithin") and spec.finish_within and not job.has_ended:
        left = seconds_left(job, spec.finish_within, Clock().now())
    edited = await client.edit(job, changes)
    if edited.spec == job.spec:
        click.echo(f"Job {job.name} has those values already")
        return
    click.echo(f"Job {job.name} is changed")
    if left is not None:
        click.echo(f"It is due in {format_duration(round(left))}")
    if not job.has_ended:
        await _say_why_it_waits(client, edited)
    elif changes.keys() != {"ttlSecondsAfterFinished"}:
        click.echo(f"It has ended, so nothing runs until: poolkeeper rerun {job.name}")
    elif (ttl := changes["ttlSecondsAfterFinished"]) is not None:
        click.echo(f"It is deleted {format_duration(ttl)} after its end, which was at {job.status.completion_time}")


async def _say_why_it_waits(client: Client, job: JobView) -> None:
    """Gives the operator a moment, since a change can stall a job, or fail to free it."""
    with contextlib.suppress(Problem, TimeoutError):
        async with asyncio.timeout(_SECONDS_FOR_OPERATOR):
            job = await client.wait_until_observed(job)
        for condition in job.status.conditions:
            if condition.type == "Admitted" and condition.status == "False":
                click.echo(printable(f"{condition.reason}: {condition.message}"), err=True)


def seconds_left(job: JobView, finish_within: float, now: float) -> float:
    """Refuses a deadline that has passed. It was meant to count from now, and would buy dedicated nodes at once."""
    submitted = job.status.rerun_time or job.body["metadata"]["creationTimestamp"]
    age = now - datetime.fromisoformat(submitted).timestamp()
    if finish_within <= age:
        enough = format_duration(math.ceil((age + finish_within) / 60) * 60)
        cause = f"a deadline counts from the job's submission or rerun, which was {format_duration(round(age))} ago"
        advice = f"for {format_duration(finish_within)} from now, give --deadline {enough}"
        raise click.ClickException(f"{cause}; {advice}")
    return finish_within - age
