"""`poolkeeper tes`."""

import os
import socket
from pathlib import Path
from typing import Any

import click

from poolkeeper.cli.connecting import complete_pool, kubectl_flags

_TOKEN_VARIABLE = "POOLKEEPER_TES_TOKEN"


@click.command()
@click.option(
    "--pool",
    "pools",
    multiple=True,
    required=True,
    metavar="POOL...",
    shell_complete=complete_pool,
    help="Where tasks run. Repeat it or use commas for several pools, which need one storage.",
)
@click.option(
    "--dedicated-pool",
    "dedicated_pools",
    multiple=True,
    metavar="POOL...",
    help="Where tasks that say `preemptible: false` run. Default: that field is ignored.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on. There is no TLS.")
@click.option("--mount", "mounts", multiple=True, metavar="DIR...", help="Where an engine has the storage mounted.")
@click.option(
    "--gather",
    "gather_seconds",
    type=click.FloatRange(0, 3600),
    metavar="SECONDS",
    help="Submit tasks once no like task has come for this long. Default: 5 on a cloud, and else 0.5.",
)
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where the tasks are kept. Default: a folder in $POOLKEEPER_HOME/tes.",
)
@kubectl_flags
def tes(host: str, port: int, namespace: str | None, context: str | None, kubeconfig: str | None, **flags: Any) -> None:
    """Serve GA4GH TES 1.1, so that Nextflow, Cromwell or Sprocket can run their tasks as ArrayJobs.

    Clients must send the token in $POOLKEEPER_TES_TOKEN. Without that variable, a token is made and printed.
    """
    token = os.environ.get(_TOKEN_VARIABLE)
    if token is not None and not token.strip():
        raise click.UsageError(f"{_TOKEN_VARIABLE} is empty; give it a value, or unset it to have a token made")
    # The port opens before the slow imports, so that a client waits through a restart and is not refused.
    listener = _listen(host, port)

    from poolkeeper.cli import logging
    from poolkeeper.cli.interrupts import run_until_interrupted
    from poolkeeper.client import connect
    from poolkeeper.settings import Settings
    from poolkeeper.tes.server import TesOptions, serve

    options = TesOptions(
        pools=_pool_names("--pool", flags["pools"]),
        dedicated_pools=_pool_names("--dedicated-pool", flags["dedicated_pools"]),
        mounts=[os.path.abspath(mount) for mount in flags["mounts"]],
        state_dir=flags["state_dir"],
        gather_seconds=flags["gather_seconds"],
        token=token and token.strip(),
    )

    def announce(state_dir: Path, token: str) -> None:
        address = f"[{host}]" if ":" in host else host
        click.echo(f"Serving TES at http://{address}:{listener.getsockname()[1]}, with its tasks in {state_dir}")
        if options.token is None:
            click.echo(f"  export {_TOKEN_VARIABLE}={token}")

    async def run() -> None:
        async with connect(namespace, context, kubeconfig) as client:
            await serve(client, listener, options, announce)

    logging.configure(Settings(), subject="tes")
    run_until_interrupted(run())
    click.echo("Stopped. Submitted tasks go on, and the same command takes them up again", err=True)


def _pool_names(flag: str, texts: tuple[str, ...]) -> list[str]:
    pool_names = [name.strip() for text in texts for name in text.split(",")]
    if not all(pool_names):
        raise click.BadParameter("a pool's name can't be empty", param_hint=f"'{flag}'")
    return pool_names


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if not host:
        raise click.BadParameter("give an address; 0.0.0.0 stands for all", param_hint="'--host'")
    try:
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise click.ClickException(
            f"can't listen on {host}:{port}: {error.strerror}; choose another --port or --host"
        ) from None
