"""Formats the results of `poolkeeper simulate` as JSON rows and as a table."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from poolkeeper.api.pool import Prices
from poolkeeper.api.units import format_duration
from poolkeeper.cli.scenarios import Comparison
from poolkeeper.cli.text import plural
from poolkeeper.simulation.scenario import Report

Row = dict[str, Any]
_WIDTH_WHEN_PIPED = 160


def _cost(report: Report, prices: Mapping[str, Prices]) -> float:
    return sum(
        pool_report.cost(prices[name].spot, prices[name].dedicated) for name, pool_report in report.pools.items()
    )


def _node_hours(report: Report) -> Row:
    return {
        "spotNodeHours": round(report.spot_seconds / 3600, 2),
        "dedicatedNodeHours": round(report.dedicated_seconds / 3600, 2),
        "preemptions": report.preemptions,
    }


def _figures(report: Report, prices: Mapping[str, Prices]) -> Row:
    return {
        "finishSeconds": report.finish and round(report.finish),
        "deadlines": len(report.deadlines),
        "deadlinesMet": report.deadlines_met,
        "cost": round(_cost(report, prices), 4),
        **_node_hours(report),
        "lostTaskHours": round(report.lost_task_seconds / 3600, 2),
        "formulaFailures": report.formula_failures,
        "lastFormulaError": report.last_formula_error,
        "jobFinishSeconds": {name: end and round(end) for name, end in report.finishes.items()},
        "pools": {
            name: {"succeeded": pool_report.succeeded, **_node_hours(pool_report)}
            for name, pool_report in report.pools.items()
        },
    }


def row(label: str, reports: Sequence[Report], prices: Mapping[str, Prices]) -> Row:
    """One policy's figures in the first run. With several runs, the row also has a summary and the figures of each."""
    draws = [_figures(report, prices) for report in reports]
    if len(draws) == 1:
        return {"policy": label, **draws[0]}
    costs = [draw["cost"] for draw in draws]
    on_time = sum(draw["deadlinesMet"] == draw["deadlines"] and draw["finishSeconds"] is not None for draw in draws)
    cost_summary = {
        "min": min(costs),
        "median": statistics.median(costs),
        "mean": statistics.mean(costs),
        "max": max(costs),
    }
    return {"policy": label, **draws[0], "onTime": on_time, "costs": cost_summary, "draws": draws}


def _time(seconds: float | None) -> str:
    return "never" if seconds is None or math.isinf(seconds) else format_duration(seconds)


def title(figures: Row) -> str:
    return f"{figures['policy']}: {_time(figures['finishSeconds'])}, cost {figures['cost']:.0f}"


def _percentage(amount: float, total: float) -> str:
    return f"{amount / total:.0%}" if total else "-"


def _cells_of_one_run(figures: Row, dedicated: Row) -> dict[str, str]:
    return {
        "FINISH": _time(figures["finishSeconds"]),
        "ON TIME": f"{figures['deadlinesMet']}/{figures['deadlines']}" if figures["deadlines"] else "-",
        "COST": f"{figures['cost']:.2f}",
        "VS DEDICATED": _percentage(figures["cost"], dedicated["cost"]) if figures["finishSeconds"] else "-",
        "PREEMPTIONS": str(figures["preemptions"]),
        "LOST WORK": f"{figures['lostTaskHours']:.1f}h",
    }


def _cells_of_runs(figures: Row, dedicated: Row) -> dict[str, str]:
    costs = figures["costs"]
    ends = [draw["finishSeconds"] or math.inf for draw in figures["draws"]]
    return {
        "ON TIME": f"in {figures['onTime']} of {len(ends)}" if figures["deadlines"] else "-",
        "MEDIAN FINISH": _time(statistics.median(ends)),
        "LATEST": _time(max(ends)),
        "MEAN COST": f"{costs['mean']:.2f}",
        "RANGE": f"{costs['min']:.2f} to {costs['max']:.2f}",
        "VS DEDICATED": _percentage(costs["mean"], dedicated["costs"]["mean"]) if max(ends) < math.inf else "-",
    }


def show(comparison: Comparison, rows: Sequence[Row]) -> None:
    _print_table(rows)
    for figures in rows:
        if failures := figures["formulaFailures"]:
            last_error = figures["lastFormulaError"]
            click.echo(f"{figures['policy']} failed in {failures} evaluations, last with: {last_error}")
    if multi_pool_rows := [figures for figures in rows if len(figures["pools"]) > 1]:
        _print_tasks_by_pool(comparison, multi_pool_rows[-1])
    click.echo(f"\n{_assumptions_text(comparison)}")


def _print_table(rows: Sequence[Row]) -> None:
    dedicated = rows[0]
    cells = []
    for figures in rows:
        cells_of = _cells_of_runs if "draws" in figures else _cells_of_one_run
        cells.append(cells_of(figures, dedicated))
    table = Table(box=None, pad_edge=False)
    table.add_column("POLICY", overflow="fold")
    for heading in cells[0]:
        table.add_column(heading, justify="right", no_wrap=True)
    for figures, shown in zip(rows, cells, strict=True):
        table.add_row(figures["policy"], *shown.values())
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH_WHEN_PIPED
    console.print(table)


def _print_tasks_by_pool(comparison: Comparison, figures: Row) -> None:
    runs = figures.get("draws", [figures])
    succeeded = {name: sum(run["pools"][name]["succeeded"] for run in runs) for name in comparison.pools}
    total = sum(succeeded.values())
    percentages = ", ".join(f"{name} {_percentage(count, total)}" for name, count in succeeded.items())
    click.echo(f"\nWhere tasks succeeded under {figures['policy']}: {percentages}.")


def _traces_text(comparison: Comparison) -> str:
    options = comparison.options
    pools = comparison.pools
    seeds = f"{options.seed} and on" if options.runs > 1 else str(options.seed)
    synthetic = f"a synthetic trace (seed {seeds})"
    traces = (comparison.trace_name(name) for name, pool in pools.items() if pool.on_spot or len(pools) == 1)
    distinct = dict.fromkeys(synthetic if trace == "synthetic" else trace for trace in traces)
    return ", ".join(distinct) or "no trace"


def _assumptions_text(comparison: Comparison) -> str:
    workloads = comparison.workloads(0)
    names = list(comparison.pools)
    tasks = [seconds for job in workloads for seconds in job.task_seconds]
    has_checkpoints = any(job.spec.checkpoint_every for job in workloads)
    times = ", ".join(
        f"{key.replace('_', ' ')} {format_duration(value)}"
        for key, value in vars(comparison.assumptions).items()
        if has_checkpoints or not key.startswith("checkpoint")
    )
    rates = dict.fromkeys(f"{price.spot:g} spot, {price.dedicated:g} dedicated" for price in comparison.prices.values())
    text = (
        f"A simulation of {plural('pool', len(names))} {', '.join(names)}, not a bill: {len(tasks)} tasks of "
        f"{format_duration(sum(tasks) / len(tasks))} on {_traces_text(comparison)}.\n"
        f"Assumed: {times}; a node-hour at {', or '.join(rates)}."
    )
    if any(job.spec.max_cost for job in workloads):
        text += "\nThe row Dedicated is the whole job's cost for comparison, so it ignores maxCost."
    if len(names) > 1:
        text += "\nMoving data between regions is not priced."
    return text
