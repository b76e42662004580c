"""`poolkeeper simulate`."""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from pydantic import TypeAdapter, ValidationError

from poolkeeper.api.units import Seconds
from poolkeeper.cli import simulation_report
from poolkeeper.cli.manifests import read_manifests
from poolkeeper.cli.scenarios import Comparison, SimulationOptions
from poolkeeper.simulation.parallel import simulate_all
from poolkeeper.simulation.scenario import Report

_FILE = click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
_MAX_RUNS = 1000


def duration(text: str) -> float:
    try:
        return TypeAdapter(Seconds).validate_python(text)
    except ValidationError:
        raise ValueError(f"{text!r} is not a duration such as 90s, 10m or 1h30m") from None


def number(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(f"{text} is not a number from 0 up")
    return float(text)


def _named_files(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> dict[str | None, Path]:
    """Parses [NAME=]FILE arguments into paths by name. A file that is given alone has the key None."""
    files = {}
    for text in texts:
        name, equals, path = text.partition("=")
        key: str | None = name
        if not equals or Path(text).exists():
            key = None
            path = text
        if key in files:
            raise click.BadParameter(f"{key} has two files" if key else "give each file a name, as in NAME=FILE")
        files[key] = Path(str(_FILE.convert(str(Path(path).expanduser()), option, context)))
    return files


@click.command(context_settings={"show_default": True})
@click.argument("files", nargs=-1, required=True, type=_FILE)
@click.option("--pool", metavar="NAME", help="Only this pool, of several in the files.")
@click.option(
    "--trace",
    "traces",
    multiple=True,
    metavar="[POOL=]FILE",
    callback=_named_files,
    help='{"metadata": {"gap_seconds": 300}, "data": [NODES, ...]}, for one pool or all. Default: synthetic.',
)
@click.option("--scale-trace", is_flag=True, help="Scale each trace so that its peak is maxNodes.")
@click.option("--start", type=duration, default="0s", help="How far into the traces to start.")
@click.option("--seed", default=0, help="For the synthetic traces and the task times.")
@click.option(
    "--runs",
    type=click.IntRange(1, _MAX_RUNS),
    default=1,
    help="Draws, each with its own seed and part of the traces.",
)
@click.option("--formula", type=_FILE, multiple=True, help="Also run this Azure formula, with no operator. Repeatable.")
@click.option(
    "--task-times",
    "--tasks",
    multiple=True,
    metavar="[JOB=]FILE",
    callback=_named_files,
    help="Real times, from `poolkeeper tasks JOB --csv`.",
)
@click.option("--task-duration", type=duration, help="The true mean. Default: each job's expectedTaskDuration, or 30m.")
@click.option("--task-spread", type=number, default="0.1", help="Standard deviation of task times, over their mean.")
@click.option("--boot", type=duration, default="4m", help="From a node's allocation to its first task.")
@click.option("--sample-lag", type=duration, default="1m", help="Azure: until a formula can read a sample.")
@click.option(
    "--restore-delay", type=duration, default="30m", help="Azure: the least time a preempted node stays dead."
)
@click.option("--spot-price", type=number, help="A node-hour. Default: the pool's prices, or 0.3.")
@click.option("--dedicated-price", type=number, help="A node-hour. Default: the pool's prices, or 1.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw the first run to this PNG or SVG.")
def simulate(files: Sequence[Path], as_json: bool, plot: Path | None, **given: Any) -> None:
    """Estimate the time and cost of jobs under spot traces: for each fallback mode, and for each pool alone.

    It runs the operator's own deciding code against a model of the cloud. It is not a bill.
    """
    if plot:
        from poolkeeper.simulation.plot import draw

        if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise click.ClickException(f"{plot}: the name must end in .png, .svg or .pdf")
    options = SimulationOptions(**given)
    comparison = Comparison(read_manifests(files), options)
    runs = _run_all(comparison, options.runs, keeps_history=plot is not None)
    rows = [simulation_report.row(label, reports, comparison.prices) for label, reports in runs.items()]
    if as_json:
        _print_json(comparison, rows)
    else:
        simulation_report.show(comparison, rows)
    if plot:
        draw({simulation_report.title(row): reports[0] for row, reports in zip(rows, runs.values(), strict=True)}, plot)


def _print_json(comparison: Comparison, rows: Sequence[simulation_report.Row]) -> None:
    first_pool = next(iter(comparison.pools))
    assumptions = asdict(comparison.assumptions) | {
        "prices": comparison.prices[first_pool].wire(),
        "trace": comparison.trace_name(first_pool),
        "seed": comparison.options.seed,
    }
    result = {"pool": first_pool, "pools": list(comparison.pools), "assumptions": assumptions, "runs": rows}
    click.echo(json.dumps(result, indent=2))


def _run_all(comparison: Comparison, run_count: int, keeps_history: bool) -> dict[str, list[Report]]:
    """Simulates every scenario. Returns each policy's reports, in the order of the runs."""
    labelled = [variant for run_index in range(run_count) for variant in comparison.variants(run_index)]
    runs: dict[str, list[Report]] = {}
    reports = zip(labelled, simulate_all([scenario for _, scenario in labelled]), strict=True)
    for done, ((label, _), report) in enumerate(reports, 1):
        # Only the first run of each policy is plotted.
        if label in runs or not keeps_history:
            report.history.clear()
            for pool_report in report.pools.values():
                pool_report.history.clear()
        runs.setdefault(label, []).append(report)
        if sys.stderr.isatty():
            click.echo(f"\rSimulated {done} of {len(labelled)}", err=True, nl=done == len(labelled))
        elif run_count > 1 and done % (len(labelled) // run_count) == 0:
            click.echo(f"Simulated {len(runs[label])} of {run_count} runs", err=True)
    return runs
