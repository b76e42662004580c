"""`poolkeeper rerun`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from poolkeeper.api import spellings
from poolkeeper.cli.connecting import job_argument, with_client
from poolkeeper.cli.list_flags import ListFlagsCommand
from poolkeeper.cli.task_flags import Spelled, task_flags, timeout_flag

if TYPE_CHECKING:
    from poolkeeper.client import Client


@click.command(cls=ListFlagsCommand)
@job_argument
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@click.option(
    "--reload",
    is_flag=True,
    help="Read the sheet and files again, and run new rows and corrected rows that have not succeeded.",
)
@click.option(
    "--sheet",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Reload from this file. Default: the one that it was submitted with here, if that has changed.",
)
@click.option("--files", multiple=True, type=click.Path(exists=True, path_type=Path), help="Likewise, for its files.")
@click.option(
    "--indexes",
    multiple=True,
    type=Spelled(spellings.indexes),
    metavar="INDEXES",
    help="Run just these, such as 6,18, even if they succeeded. They count from 0.",
)
@click.option("--item", "items", multiple=True, metavar="ITEM...", help="Likewise, the tasks that have these items.")
@click.option("--all", "all_tasks", is_flag=True, help="Run every task, even those that succeeded.")
@click.option("--fresh", is_flag=True, help="Drop the checkpoints of the tasks that run.")
@click.option("--no-downstream", is_flag=True, help="Redo nothing of the jobs after this one, and leave them Stale.")
@click.option("--outputs", metavar="DIR", help="Publish to this folder, and run every task. '' publishes nothing.")
@task_flags
@click.option("--wait", is_flag=True, help="Follow it until it ends. Exit 1 if it fails.")
@timeout_flag
@with_client
async def rerun(client: "Client", name: str, command: tuple[str, ...], timeout: float | None, **flags: Any) -> int:
    """Run again what did not succeed of an ArrayJob that has ended, with any changes.

    The operator then redoes the tasks of later jobs that depend on those.
    """
    from poolkeeper.cli import following, rerunning

    if (flags["indexes"] or flags["items"]) and flags["all_tasks"]:
        raise click.UsageError("choose tasks with --indexes and --item, or take --all, not both")
    job = await rerunning.rerun(client, name, command, flags)
    if flags["wait"] or timeout is not None:
        return await following.follow(client, job, timeout, as_json=False)
    return 0
