"""`poolkeeper up`."""

import asyncio
import shlex

import click


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), help="The API server's port on loopback. Default: a free one.")
def up(port: int | None) -> None:
    """Start poolkeeper in the background, for you alone, with the pool `local`. It needs no cluster and no root.

    Jobs, records and results are kept in $POOLKEEPER_HOME, which is ~/.poolkeeper by default.
    """
    from poolkeeper.api.conditions import Problem
    from poolkeeper.home import Home
    from poolkeeper.kube.login import KubeLogin
    from poolkeeper.standalone import control

    home = Home.current()
    try:
        has_started = asyncio.run(control.start(home, port, lambda text: click.echo(text, err=True)))
    except KeyboardInterrupt:
        if home.is_up():
            click.echo("\npoolkeeper goes on starting in the background; to stop it: poolkeeper down", err=True)
        raise
    click.echo(f"poolkeeper is {'up' if has_started else 'already up'}, with its files in {home.path}")
    try:
        is_chosen = KubeLogin.for_user().home is not None
    except Problem:
        is_chosen = False
    if not is_chosen:
        click.echo("This shell is set up for another cluster. To send commands here, run:")
        click.echo(f"  export KUBECONFIG={shlex.quote(str(home.kubeconfig))}")
