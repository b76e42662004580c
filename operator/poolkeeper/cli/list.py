"""`poolkeeper list`."""

import json
from typing import TYPE_CHECKING

import click

from poolkeeper.cli.connecting import with_client
from poolkeeper.cli.text import table_lines

if TYPE_CHECKING:
    from poolkeeper.client import Client


@click.command("list")
@click.option("--pools", is_flag=True, help="List the pools instead.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
@with_client
async def list_command(client: "Client", pools: bool, as_json: bool) -> None:
    """List the namespace's ArrayJobs, oldest first, with their progress, time left and cost."""
    from poolkeeper.cli import overview
    from poolkeeper.clock import Clock

    now = Clock().now()
    found = overview.of_pools(await client.pools()) if pools else overview.of_jobs(await client.jobs(), now)
    if as_json:
        click.echo(json.dumps(found.objects, indent=2))
    elif found.rows:
        click.echo("\n".join(table_lines(found.header, found.rows)))
    else:
        click.echo(f"No {'pools' if pools else 'jobs'} in namespace {client.namespace}", err=True)
