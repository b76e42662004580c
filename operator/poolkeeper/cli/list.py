"""`poolkeeper list`."""

import json
from typing import TYPE_CHECKING

import click

from poolkeeper.api import names
from poolkeeper.cli.connecting import as_run_label, with_client
from poolkeeper.cli.text import printable, table_lines

if TYPE_CHECKING:
    from poolkeeper.client import Client


@click.command("list")
@click.option("--mine", is_flag=True, help="Only the jobs that you own.")
@click.option("--run", callback=as_run_label, help="Only the jobs of this run of a workflow.")
@click.option("--pools", is_flag=True, help="List the pools instead.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
@with_client
async def list_command(client: "Client", mine: bool, run: str | None, pools: bool, as_json: bool) -> None:
    """List the namespace's ArrayJobs, oldest first, with their progress, owner, time left and cost."""
    from poolkeeper.cli import overview
    from poolkeeper.clock import Clock

    if pools and mine:
        raise click.UsageError("pools have no owner, so choose --mine or --pools")
    if pools and run:
        raise click.UsageError("pools belong to no run, so choose --run or --pools")
    if pools:
        found = overview.of_pools(await client.pools())
    else:
        selector = f"{names.RUN_LABEL}={run}" if run else None
        found = overview.of_jobs(await client.jobs(selector, mine=mine), Clock().now())
    if as_json:
        click.echo(json.dumps(found.objects, indent=2))
    elif found.rows:
        click.echo("\n".join(table_lines(found.header, found.rows)))
    elif run:
        click.echo(f"No jobs of run {run} in namespace {client.namespace}", err=True)
    elif mine:
        click.echo(f"No jobs of {printable(await client.user_name())} in namespace {client.namespace}", err=True)
    else:
        click.echo(f"No {'pools' if pools else 'jobs'} in namespace {client.namespace}", err=True)
