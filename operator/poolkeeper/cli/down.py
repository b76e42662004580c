"""`poolkeeper down`."""

import asyncio

import click


@click.command()
def down() -> None:
    """Stop what `poolkeeper up` started, and say what still runs in a cloud. Nothing is deleted.

    Tasks on this machine are stopped, and start again after the next `up`.
    """
    from poolkeeper.cli import work_left
    from poolkeeper.home import Home
    from poolkeeper.standalone import control

    home = Home.current()
    was_up = home.is_up()
    lines = asyncio.run(work_left.describe(home))
    asyncio.run(control.stop(home))
    click.echo("\n".join(["poolkeeper is down" if was_up else "poolkeeper was down already", *lines]))
