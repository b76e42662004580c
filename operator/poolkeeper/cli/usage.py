"""`poolkeeper usage`."""

from datetime import date
from typing import TYPE_CHECKING

import click

from poolkeeper.cli.connecting import as_run_label, with_client

if TYPE_CHECKING:
    from poolkeeper.client import Client


@click.command()
@click.option(
    "--since", metavar="DATE", help="The first day, in UTC: 2027-01-15, or 2027-01. Default: all that is kept."
)
@click.option(
    "--by",
    metavar="owner|pool|run|month",
    multiple=True,
    default=["owner"],
    help="What gets a row. Repeat it or use commas for several. Default: owner.",
)
@click.option("--run", callback=as_run_label, help="Only the jobs of this run of a workflow.")
@click.option("-A", "--all-namespaces", is_flag=True, help="Cover every namespace that you may read.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@with_client
async def usage(
    client: "Client",
    since: str | None,
    by: tuple[str, ...],
    run: str | None,
    all_namespaces: bool,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Sum the core hours and cost of jobs, also of deleted ones, and the saving against dedicated nodes."""
    from poolkeeper.cli import usage_report

    if as_csv and as_json:
        raise click.UsageError("choose --csv or --json")
    first_day, keys = _parse_flags(since, by)
    report = await client.usage(since=first_day, by=keys, all_namespaces=all_namespaces, run=run)
    if as_json:
        usage_report.print_json(report)
    elif as_csv:
        usage_report.print_csv(report)
    elif report.rows:
        usage_report.print_table(report)
    else:
        where = "" if all_namespaces else f" in namespace {client.namespace}"
        when = f" since {first_day}" if first_day else ""
        click.echo(f"No usage{f' of run {run}' if run else ''} is recorded{where}{when}", err=True)
    usage_report.warn_of_unpriced_time(report)
    if report.gap:
        click.echo(report.gap, err=True)


def _parse_flags(since: str | None, by: tuple[str, ...]) -> tuple[date | None, tuple[str, ...]]:
    from poolkeeper.client import Problem, usage_sums

    try:
        first_day = None if since is None else usage_sums.as_first_day(since)
    except Problem as problem:
        raise click.BadParameter(str(problem), param_hint="'--since'") from None
    try:
        return first_day, usage_sums.as_keys(by)
    except Problem as problem:
        raise click.BadParameter(str(problem), param_hint="'--by'") from None
