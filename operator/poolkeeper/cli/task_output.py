"""Picks the tries that a user means, and prints their output."""

import contextlib
from collections.abc import AsyncIterator, Iterable

import click

from poolkeeper.cli.text import printable
from poolkeeper.client import Chunk, Client, JobView, Problem, history
from poolkeeper.client.output import JobOutput, chunks_without_peak_line


async def print_output(
    client: Client, job: JobView, task: int | None, failed: bool, follow: bool, attempt: int | None, rerun: int | None
) -> int:
    """Prints the output of one task, or of several if `task` is None. Returns the exit status."""
    if task is None and (job.status.total or job.spec.get("count")) == 1:
        task = 0
    if task is None:
        if follow:
            raise click.UsageError("name the task to follow, by its index or item")
        return await _print_several(client, job, await _tasks_to_show(client, job, failed), attempt, rerun)
    if failed and attempt is None:
        tries = (await client.tries(job.name)).tries
        failures = [
            task_try
            for task_try in tries
            if task_try.task == task and task_try.failed and rerun in (None, task_try.rerun)
        ]
        if not failures:
            raise click.ClickException(f"no try of task {task} has failed")
        attempt = failures[-1].attempt
        rerun = failures[-1].rerun
    await _print(client.output(job.name, task, attempt=attempt, rerun=rerun, follow=follow))
    return 0


async def _print(chunks: AsyncIterator[Chunk]) -> bool:
    """Prints the chunks. Returns True if standard output is left without a final line break."""
    lacks_newline = False
    async for chunk in chunks:
        click.echo(chunk.content, nl=False, err=chunk.is_stderr)
        if chunk.content and not chunk.is_stderr:
            lacks_newline = not chunk.content.endswith(b"\n")
    return lacks_newline


async def _tasks_to_show(client: Client, job: JobView, failed: bool) -> Iterable[int]:
    tasks = set(await history.failed_tasks(client.access, job))
    tasks |= {failure.index for failure in job.status.recent_failures or () if failure.index not in job.succeeded}
    if not failed:
        tasks.update(await history.succeeded_tasks(client.access, job))
        tasks.update(task_try.task for task_try in (await client.tries(job.name)).tries)
    if not tasks:
        what = "failed" if failed else "ended; to see a running task's output, give its index or item"
        click.echo(f"No task of job {job.name} has {what}", err=True)
    return sorted(tasks)


async def _print_several(
    client: Client, job: JobView, tasks: Iterable[int], attempt: int | None, rerun: int | None
) -> int:
    """Prints each task's output under a heading. Returns 1 if some output could not be read, and otherwise 0."""
    items = await history.items_of(client.access, job)
    output = JobOutput(client.access, job)
    exit_status = 0
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(output.close)
        for task in tasks:
            if (found := await output.find(task, attempt, rerun)) is None:
                continue
            item = f" ({printable(items[task])})" if task in items else ""
            run = f" of rerun {found.address.job.rerun}" if found.address.job.rerun else ""
            click.echo(f"==> task {task}{item}, try {found.address.attempt}{run} <==")
            try:
                lacks_newline = await _print(chunks_without_peak_line(found))
                click.echo(nl=lacks_newline)
            except Problem as problem:
                click.echo(printable(str(problem)), err=True)
                exit_status = 1
    return exit_status
