"""Prints a job's tries as a table, CSV or JSON."""

import csv
import io
import json
import re
import sys
from collections.abc import Callable
from typing import Any

import click
from pydantic.alias_generators import to_camel

from poolkeeper.api.units import format_duration
from poolkeeper.cli.job_report import format_cost
from poolkeeper.cli.table import table_lines
from poolkeeper.cli.text import printable
from poolkeeper.client import Client, TaskTry
from poolkeeper.jobs.usage import format_size

_KEYS = ["index" if field == "task" else to_camel(field) for field in TaskTry._fields]
_WIDEST_CELL = 40
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@]")
_SIGNED_NUMBER = re.compile(r"[-+]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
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
    tries = [each for each in found.tries if each.failed or not failed]
    if as_csv:
        _print_csv(tries)
    elif as_json:
        _print_json(tries)
    elif tries:
        _print_table(tries)
    else:
        click.echo("No try has failed" if failed else "No try has ended yet", err=True)
    if found.gap:
        click.echo(found.gap, err=True)


def _print_csv(tries: list[TaskTry]) -> None:
    for row in (_KEYS, *tries):
        # The writer quotes only the line breaks that are in its own line ending, so that must have both.
        line = io.StringIO()
        csv.writer(line, lineterminator="\r\n").writerow(map(_as_spreadsheet_text, row))
        sys.stdout.write(line.getvalue().removesuffix("\r\n") + "\n")


def _as_spreadsheet_text(value: object) -> object:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    if isinstance(value, str) and _FORMULA.match(value) and not _SIGNED_NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def _print_json(tries: list[TaskTry]) -> None:
    """Row by row, since there may be a million."""
    sys.stdout.write("[")
    for position, each in enumerate(tries):
        sys.stdout.write((",\n" if position else "\n") + json.dumps(dict(zip(_KEYS, each, strict=True))))
    sys.stdout.write("\n]\n")


def _print_table(tries: list[TaskTry]) -> None:
    """A column with nothing in it is left out."""
    columns = {
        heading: ["" if (value := getattr(each, field)) is None else _fitted(show(value)) for each in tries]
        for field, (heading, show) in _COLUMNS.items()
        if field != "rerun" or any(each.rerun for each in tries)
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    sys.stdout.writelines(f"{line}\n" for line in table_lines(list(columns), list(zip(*columns.values(), strict=True))))


def _fitted(text: str) -> str:
    """The end of a path or of a node's name tells more than its start."""
    return text if len(text) <= _WIDEST_CELL else "..." + text[3 - _WIDEST_CELL :]
