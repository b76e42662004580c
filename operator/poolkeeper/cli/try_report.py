"""Prints a job's tries as a table, CSV or JSON."""

import json
import sys
from collections.abc import Callable
from typing import Any

import click
from pydantic.alias_generators import to_camel

from poolkeeper.api.units import format_duration
from poolkeeper.cli.job_report import format_cost
from poolkeeper.cli.spreadsheet import print_csv
from poolkeeper.cli.text import printable, table_lines
from poolkeeper.client import Client, TaskTry
from poolkeeper.jobs.usage import format_size

_KEYS = ["index" if field == "task" else to_camel(field) for field in TaskTry._fields]
_MAX_CELL_WIDTH = 40
# The table's heading for a field, and how a value is shown.
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "task": ("INDEX", str),
    "item": ("ITEM", printable),
    "rerun": ("RERUN", str),
    "attempt": ("TRY", str),
    "outcome": ("OUTCOME", str),
    "exit_code": ("EXIT", str),
    "seconds": ("TIME", format_duration),
    "peak_memory": ("MEMORY", format_size),
    "cost": ("COST", format_cost),
    "capacity": ("CAPACITY", str),
    "pool": ("POOL", str),
    "node": ("NODE", printable),
}


async def print_tries(client: Client, name: str, failed: bool, as_csv: bool, as_json: bool) -> None:
    found = await client.tries(name)
    tries = [task_try for task_try in found.tries if task_try.failed or not failed]
    if as_csv:
        print_csv([_KEYS, *tries])
    elif as_json:
        _print_json(tries)
    elif tries:
        _print_table(tries)
    else:
        click.echo("No try has failed" if failed else "No try has ended yet", err=True)
    if found.gap:
        click.echo(found.gap, err=True)


def _print_json(tries: list[TaskTry]) -> None:
    """Prints row by row, since there may be a million tries."""
    sys.stdout.write("[")
    for position, task_try in enumerate(tries):
        separator = ",\n" if position else "\n"
        sys.stdout.write(separator + json.dumps(dict(zip(_KEYS, task_try, strict=True))))
    sys.stdout.write("\n]\n")


def _print_table(tries: list[TaskTry]) -> None:
    """A column with nothing in it is left out."""
    columns = {}
    for field, (heading, show) in _COLUMNS.items():
        if field == "rerun" and not any(task_try.rerun for task_try in tries):
            continue
        values = (getattr(task_try, field) for task_try in tries)
        cells = ["" if value is None else _truncated(show(value)) for value in values]
        if any(cells):
            columns[heading] = cells
    rows = list(zip(*columns.values(), strict=True))
    sys.stdout.writelines(f"{line}\n" for line in table_lines(list(columns), rows))


def _truncated(text: str) -> str:
    """Cuts off the start of a long cell, since the end of a path or of a node's name tells more."""
    return text if len(text) <= _MAX_CELL_WIDTH else "..." + text[3 - _MAX_CELL_WIDTH :]
