"""Shows a progress bar during a copy, and a summary after it."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import AsyncIterator

import click
from rich import filesize, progress
from rich.console import Console

from poolkeeper.cli.text import plural, printable
from poolkeeper.client import Client, CopyTotals, Problem

_REFRESH_SECONDS = 0.1


async def copy_with_progress(client: Client, source: str, target: str) -> int:
    """Runs the copy, and returns the command's exit status."""
    totals = CopyTotals()
    try:
        async with _progress_bar(totals):
            await client.copy(source, target, totals)
    except asyncio.CancelledError:
        click.echo(f"{_summary(totals)}. Interrupted; run it again to go on", err=True)
        return 128 + signal.SIGINT
    except Problem as problem:
        if totals.copied_files or totals.skipped_files:
            click.echo(_summary(totals))
        raise click.ClickException(printable(str(problem))) from None
    click.echo(_summary(totals))
    _warn_of_old_files(totals.no_longer_on_storage)
    return 0


def _warn_of_old_files(names: list[str]) -> None:
    if names:
        click.echo(f"Warning: kept {_files(len(names))} downloaded earlier but no longer on the storage:", err=True)
    for name in names:
        click.echo(f"  {printable(name)}", err=True)


def _files(count: int) -> str:
    return f"{count:,} {plural('file', count)}"


def _summary(totals: CopyTotals) -> str:
    parts = [f"Copied {_files(totals.copied_files)} ({filesize.decimal(totals.copied_bytes)})"]
    if totals.skipped_files:
        parts.append(f"skipped {totals.skipped_files:,} already there")
    if totals.failed_files:
        parts.append(f"{totals.failed_files:,} failed")
    return ", ".join(parts)


@contextlib.asynccontextmanager
async def _progress_bar(totals: CopyTotals) -> AsyncIterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    bar = progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    )
    task = bar.add_task(_files(0), total=None)

    async def refresh() -> None:
        while True:
            files = totals.copied_files + totals.skipped_files
            done_bytes = totals.copied_bytes + totals.skipped_bytes
            bar.update(task, description=_files(files), completed=done_bytes, total=totals.total_bytes)
            await asyncio.sleep(_REFRESH_SECONDS)

    refreshing = asyncio.create_task(refresh())
    try:
        with bar:
            yield
    finally:
        refreshing.cancel()
