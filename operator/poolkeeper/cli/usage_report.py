"""Prints sums of usage as a table, CSV or JSON."""

import json
import math

import click

from poolkeeper.cli import spreadsheet
from poolkeeper.cli.job_report import format_cost
from poolkeeper.cli.text import owner_cell, printable, table_lines
from poolkeeper.client import UsageReport, UsageSum

_AMOUNT_KEYS = ("coreHours", "cost", "saving")
_AMOUNT_HEADINGS = ("CORE-HOURS", "COST", "SAVING")


def print_json(report: UsageReport) -> None:
    fields = (*report.keys, *_AMOUNT_KEYS)
    objects = [dict(zip(fields, (*_group(report, row), *_amounts(row)), strict=True)) for row in report.rows]
    click.echo(json.dumps(objects, indent=2))


def print_csv(report: UsageReport) -> None:
    rows = [(*(printable(key or "") for key in _group(report, row)), *_amounts(row)) for row in report.rows]
    spreadsheet.print_csv([(*report.keys, *_AMOUNT_KEYS), *rows])


def print_table(report: UsageReport) -> None:
    header = [*map(str.upper, report.keys), *_AMOUNT_HEADINGS]
    # Of the chosen keys, only an owner and a run can be None.
    rows = [[*map(owner_cell, _group(report, row)), *map(format_cost, _amounts(row))] for row in report.rows]
    totals = [math.fsum(column) for column in zip(*map(_amounts, report.rows), strict=True)]
    blanks = [""] * (len(report.keys) - 1)
    rows.append(["TOTAL", *blanks, *map(format_cost, totals)])
    click.echo("\n".join(table_lines(header, rows)))


def warn_of_unpriced_time(report: UsageReport) -> None:
    if hours := math.fsum(row.unpriced_hours for row in report.rows):
        what = f"{format_cost(hours)} node hours in which a cloud pool had no prices"
        click.echo(f"Warning: the cost is too low, since it leaves out {what}", err=True)


def _group(report: UsageReport, row: UsageSum) -> list[str | None]:
    return [getattr(row, key) for key in report.keys]


def _amounts(row: UsageSum) -> tuple[float, float, float]:
    return row.core_hours, row.cost, row.saving
