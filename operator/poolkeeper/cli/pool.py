"""`poolkeeper pool`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from poolkeeper.api import spellings
from poolkeeper.cli.connecting import complete_pool, kubectl_flags, run_connected, with_client
from poolkeeper.cli.task_flags import Spelled, timeout_flag

if TYPE_CHECKING:
    from poolkeeper.client import Client

# click would quote a missing file's name, and a user may have pasted the key in its place.
_KEY_FILE = Path
_FLAGS = (
    click.option("--storage", help="gs://BUCKET/DIR, a blob container's URL, a claim's name, or a local folder."),
    click.option("--machine-type", "--vm-size", help="Default: n2-standard-4 on Google, Standard_D4ds_v5 on Azure."),
    click.option("--max-nodes", type=click.IntRange(min=1), help="Default: 4 on a cloud, and else 1."),
    click.option("--spot/--dedicated", default=None, help="Default on a cloud: spot, with dedicated for deadlines."),
    click.option(
        "--key-file",
        type=_KEY_FILE,
        metavar="FILE",
        help="Google's key.json, or the Batch account's key, or a service principal's JSON. It goes into a Secret. "
        "Default: the operator's identity, which under `up` is your own login.",
    ),
    click.option(
        "--storage-key-file", type=_KEY_FILE, metavar="FILE", help="Azure: the storage account's key, or a SAS token."
    ),
    click.option("--service-account", help="Google: the account that VMs run as."),
    click.option("--gpu-type", help="Google: a GPU to attach to each VM, such as nvidia-tesla-t4."),
    click.option("--cpu", type=Spelled(spellings.cores), help="The cores of a node. Default: the machine's."),
    click.option("--memory", type=Spelled(spellings.size), help="The memory of a node. Default: the machine's."),
    click.option("--gpu", type=click.IntRange(min=0), help="The GPUs of a node. Default: the machine's."),
    click.option("--prices", metavar="SPOT,DEDICATED", help="For a node and an hour. Default: the cloud's list."),
    click.option("--containers/--no-containers", default=None, help="Local: whether a job runs in its image."),
)
_pool_argument = click.argument("name", metavar="POOL", shell_complete=complete_pool)


def _pool_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


@click.group()
def pool() -> None:
    """Create, change, check or delete an ElasticPool. To list them: poolkeeper list --pools"""


@pool.command()
@click.argument("name")
@click.option("--azure", metavar="ENDPOINT", help="The Batch account's, such as lab.westeurope.batch.azure.com.")
@click.option("--google", metavar="PROJECT", help="The project's id.")
@click.option("--kubernetes", is_flag=True, help="Run tasks as pods.")
@click.option("--local", is_flag=True, help="Run tasks on the operator's machine.")
@click.option("--region", help="Google: where tasks run, such as europe-west4.")
@_pool_flags
@click.option("--dry-run", is_flag=True, help="Print the YAML, and create nothing.")
@kubectl_flags
def create(name: str, namespace: str | None, context: str | None, kubeconfig: str | None, **flags: Any) -> None:
    """Create a pool, with Secrets for its keys.

    \b
    poolkeeper pool create lab --google my-project --region europe-west4 \\
        --storage gs://my-bucket/work
    """
    from poolkeeper.cli import pool_editing, pool_spec

    draft = pool_spec.new_pool(name, flags)
    if flags["dry_run"]:
        pool_editing.print_dry_run(draft, namespace)
    else:
        run_connected(partial(pool_editing.create, draft=draft), namespace, context, kubeconfig)


@pool.command("set")
@_pool_argument
@_pool_flags
@with_client
async def set_command(client: "Client", name: str, **flags: Any) -> None:
    """Change what the flags name, and leave the rest of the pool as it is.

    An empty --prices, --gpu-type or --service-account removes that setting.
    """
    from poolkeeper.cli import pool_editing

    await pool_editing.change(client, name, flags)


@pool.command()
@_pool_argument
@timeout_flag
@with_client
async def check(client: "Client", name: str, timeout: float | None) -> int:
    """Try the pool's login, storage and quota with one small task, and say how to mend what fails.

    On a cloud this rents one node for some minutes. It gives up after 20 minutes, unless you give --timeout.
    """
    from poolkeeper.cli.pool_check import PoolCheck

    return await PoolCheck(client, name).run(timeout)


@pool.command()
@_pool_argument
@with_client
async def delete(client: "Client", name: str) -> None:
    """Delete a pool once its running jobs have ended, with its nodes. Its storage keeps the files."""
    from poolkeeper.cli import pool_editing

    await pool_editing.delete(client, name)
