"""Prints a job's status, once or until the job ends."""

import asyncio
import json
import sys
from collections.abc import Mapping

import click

from poolkeeper.cli import job_report
from poolkeeper.cli.text import printable
from poolkeeper.client import Client, JobView, history

# The exit status of timeout(1).
TIMED_OUT = 124
# When the output is not a terminal, a change in the counts alone is printed at most this often.
_LINE_INTERVAL_SECONDS = 10.0


def _headline(job: JobView) -> str:
    return f"{job.name}  {job.status.phase}  {job_report.done(job)}/{job.status.total}"


class _Follower:
    """Prints a job's progress until it ends. `job` is the latest view, also after a timeout."""

    def __init__(self, client: Client, job: JobView) -> None:
        self._client = client
        self.job = job

    async def in_lines(self, err: bool) -> None:
        loop = asyncio.get_running_loop()
        # The phase and the notices that were last printed. A change in those is printed at once.
        last_state: object = None
        last_line = ""
        printed_at = 0.0
        async for job in self._client.watch(self.job):
            self.job = job
            now = loop.time()
            notices = job_report.notices(job)
            line = "; ".join([f"{_headline(job)}  {job_report.counts(job)}", *notices])
            is_due = (job.status.phase, notices) != last_state or now - printed_at >= _LINE_INTERVAL_SECONDS
            if is_due and line != last_line and not job.has_ended:
                click.echo(line, err=err)
                last_state = (job.status.phase, notices)
                last_line = line
                printed_at = now

    async def on_terminal(self) -> None:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        with Live(
            console=Console(markup=False, highlight=False, emoji=False), transient=True, auto_refresh=False
        ) as live:
            async for job in self._client.watch(self.job):
                self.job = job
                bar = Table.grid(padding=(0, 2))
                bar.add_row(_headline(job), ProgressBar(job.status.total or 1, job_report.done(job), 30))
                live.update(Group(bar, job_report.counts(job), *job_report.notices(job)), refresh=True)


async def follow(client: Client, job: JobView, timeout: float | None, as_json: bool) -> int:
    """Follows the job until it ends or `timeout` passes, and returns the exit status. It never stops the job."""
    follower = _Follower(client, job)
    try:
        async with asyncio.timeout(timeout):
            if sys.stdout.isatty() and not as_json:
                await follower.on_terminal()
            else:
                await follower.in_lines(err=as_json)
    except TimeoutError:
        pass
    job = follower.job
    await show(client, job, as_json)
    if not job.has_ended:
        click.echo(f"Gave up waiting. Job {job.name} goes on; to end it: poolkeeper cancel {job.name}", err=True)
        return TIMED_OUT
    return 1 if job.status.phase == "Failed" else 0


async def show(client: Client, job: JobView, as_json: bool) -> None:
    failed = await history.failed_tasks(client.access, job)
    items: Mapping[int, str] = {}
    if failed or job.skipped:
        items = await history.items_of(client.access, job)
    if as_json:
        tasks = [{"index": index, "item": items.get(index)} for index in failed]
        click.echo(json.dumps(job_report.as_json(job) | {"failedTasks": tasks}, indent=2))
        return
    usage = job_report.usage(job.status.usage) if job.status.usage else ()
    owner = [f"Owner: {printable(job.owner)}"] if job.owner else []
    for line in (
        _headline(job),
        job_report.counts(job),
        *job_report.notices(job),
        *owner,
        *job_report.pool_usages(job),
        *usage,
    ):
        click.echo(line)
    for line in job_report.failures(job, failed, items):
        click.echo(line)
