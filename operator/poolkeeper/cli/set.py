"""`poolkeeper set`."""

from typing import TYPE_CHECKING, Any

import click

from poolkeeper.cli.connecting import job_argument, with_client
from poolkeeper.cli.queue_flags import queue_fields, queue_flags
from poolkeeper.cli.task_flags import task_fields, task_size_flags

if TYPE_CHECKING:
    from poolkeeper.client import Client

_REMOVABLE = {
    "max-cost": "maxCost",
    "deadline": "finishWithin",
    "parallelism": "parallelism",
    "time": "taskTimeout",
    "ttl": "ttlSecondsAfterFinished",
}


@click.command("set")
@job_argument
@queue_flags
@task_size_flags
@click.option("--suspend/--resume", default=None, help="Start no more tasks, or go on. Running tasks finish.")
@click.option("--unset", multiple=True, type=click.Choice(list(_REMOVABLE)), help="Remove this limit.")
@with_client
async def set_fields(client: "Client", name: str, suspend: bool | None, unset: tuple[str, ...], **flags: Any) -> None:
    """Change an ArrayJob as it waits or runs. Tries that have begun keep their resources and time limit.

    \b
      poolkeeper set align --max-cost 200 --parallelism 50
      poolkeeper set align --unset deadline

    To change the command, the image or the files, use `rerun`.
    """
    from poolkeeper.cli.setting import change_job

    changes = queue_fields(flags) | task_fields(flags)
    if suspend is not None:
        changes["suspend"] = suspend
    for limit in unset:
        if changes.get(_REMOVABLE[limit]) is not None:
            raise click.UsageError(f"choose --{limit} or --unset {limit}")
        changes[_REMOVABLE[limit]] = None
    if not changes:
        raise click.UsageError("say what to change, as in --max-cost 200")
    await change_job(client, name, changes)
