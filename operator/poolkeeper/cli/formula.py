"""`poolkeeper formula`: check and evaluate Azure autoscale formulas offline."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import zip_longest
from pathlib import Path

import click
import durationpy

from poolkeeper.clock import Clock
from poolkeeper.formula import FormulaError, PoolState, check, evaluate, parse
from poolkeeper.formula.errors import Fault, did_you_mean
from poolkeeper.formula.generate import HOLD_SIZE, generate
from poolkeeper.formula.samples import SAMPLE_PERIOD_SECONDS
from poolkeeper.formula.symbols import MAX_TARGET, METRICS
from poolkeeper.formula.times import parse_time

_LONGEST_HISTORY = timedelta(days=7)
_NODES = click.IntRange(0, MAX_TARGET)

# One number is a constant; several are the whole history, oldest first.
Series = tuple[float, ...]


def _series(text: str) -> Series:
    try:
        series = tuple(map(float, text.split(",")))
    except ValueError:
        raise ValueError(f"{text!r} is not a number or a list such as 4,8,15") from None
    if not all(math.isfinite(value) and value >= 0 for value in series):
        raise ValueError(f"samples must be finite and not negative: {text}")
    return series


def _named_series(text: str) -> tuple[str, Series]:
    name, equals, values = text.removeprefix("$").partition("=")
    if not equals:
        raise ValueError(f"{text!r} is not like CPUPercent=0.8")
    if f"${name}" not in METRICS:
        raise ValueError(f"{name} is not a sampled variable{did_you_mean(name, METRICS)}")
    return name, _series(values)


def _duration_seconds(text: str) -> float:
    try:
        duration: timedelta = durationpy.from_str(text)
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r} is not a duration such as 90s, 10m or 1h30m") from None
    if not timedelta(0) <= duration <= _LONGEST_HISTORY:
        raise ValueError(f"{text} is not from 0s to {_LONGEST_HISTORY.days}d")
    return duration.total_seconds()


def _epoch_seconds(text: str) -> float:
    try:
        return parse_time(text).utc.timestamp()
    except Fault as fault:
        raise ValueError(fault.cause) from None


@click.group()
def formula() -> None:
    """Work with Azure Batch autoscale formulas, offline."""


@formula.command("check")
@click.argument("file")
def check_command(file: str) -> None:
    """Find errors and known traps in FILE (- reads standard input). Warnings leave the exit status 0."""
    with _located_errors(file):
        warnings = check(_read(file))
    for warning in warnings:
        click.echo(f"{_label(file)}: warning: {warning}")
    if not warnings:
        click.echo(f"{_label(file)}: ok")


@formula.command("eval", context_settings={"show_default": True})
@click.argument("file")
@click.option("--pending", type=_series, metavar="SAMPLES", help="Queued plus running tasks. Default: their sum.")
@click.option("--active", type=_series, metavar="SAMPLES", help="Queued tasks. Default: pending minus running.")
@click.option("--running", type=_series, metavar="SAMPLES", help="Running tasks. Default: pending minus active, or 0.")
@click.option("--preempted", type=_series, metavar="SAMPLES", help="Preempted nodes. Default: 0.")
@click.option("--metric", "metrics", type=_named_series, multiple=True, metavar="NAME=SAMPLES", help="Any metric.")
@click.option("--current-dedicated", type=_NODES, metavar="N", default=0, help="Dedicated nodes in the pool.")
@click.option("--current-low-priority", type=_NODES, metavar="N", default=0, help="Spot nodes, preempted ones too.")
@click.option("--target-dedicated", type=_NODES, metavar="N", help="The present target. Default: the current nodes.")
@click.option("--target-low-priority", type=_NODES, metavar="N", help="The same for spot nodes.")
@click.option("--slots", type=click.IntRange(1, MAX_TARGET), metavar="N", default=1, help="Task slots per node.")
@click.option("--time", "now", type=_epoch_seconds, metavar="TIME", help="Like 2026-01-05T10:00:00Z. Default: now.")
@click.option("--history", type=_duration_seconds, metavar="DURATION", default="24h", help="0s is a new pool.")
@click.option("--lag", type=_duration_seconds, metavar="DURATION", default="0s", help="Age of the newest sample.")
@click.option("--seed", type=int, help="Makes rand() repeatable.")
def eval_command(
    file: str,
    pending: Series | None,
    active: Series | None,
    running: Series | None,
    preempted: Series | None,
    metrics: Sequence[tuple[str, Series]],
    current_dedicated: int,
    current_low_priority: int,
    target_dedicated: int | None,
    target_low_priority: int | None,
    slots: int,
    now: float | None,
    history: float,
    lag: float,
    seed: int | None,
) -> None:
    """Evaluate FILE (- reads standard input) against a pool and print the service's results string.

    SAMPLES is one number, held for the whole history, or a list such as 4,8,15 that is the whole history:
    30 seconds apart, oldest first.
    """
    if now is None:
        now = Clock().now()
    named = {"PendingTasks": pending, "ActiveTasks": active, "RunningTasks": running, "PreemptedNodeCount": preempted}
    given = {name: series for name, series in named.items() if series} | dict(metrics)
    series = _with_defaults(given, nodes=current_dedicated + current_low_priority)
    state = PoolState(
        now=now,
        target_dedicated=current_dedicated if target_dedicated is None else target_dedicated,
        target_low_priority=current_low_priority if target_low_priority is None else target_low_priority,
        current_dedicated=current_dedicated,
        current_low_priority=current_low_priority,
        task_slots_per_node=slots,
        samples={name: _samples(values, now - lag, history - lag) for name, values in series.items()},
    )
    with _located_errors(file):
        click.echo(evaluate(parse(_read(file)), state, random.Random(seed)).results)


@formula.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
@click.option("--pool", "chosen", metavar="NAME", help="Which pool, if the file has several.")
def render(file: Path, chosen: str | None) -> None:
    """Print the formula that an ElasticPool manifest gives its Azure pool.

    While there is work, the operator adds its own figures to it, which lapse.
    """
    # These are slow to import, and the other formula commands don't need them.
    from poolkeeper.api.conditions import Problem
    from poolkeeper.backends.azure.pool_body import slots_per_node
    from poolkeeper.backends.azure.provider import AzureProvider
    from poolkeeper.cli.manifests import read_manifests
    from poolkeeper.planning.stepwise import RuleTable

    pools = {name: spec for name, spec in read_manifests([file]).pools.items() if spec.azure and chosen in (None, name)}
    if len(pools) > 1:
        raise click.ClickException(f"{file}: choose one of {', '.join(pools)} with --pool")
    if not pools:
        wanted = f"ElasticPool {chosen}" if chosen else "ElasticPool"
        raise click.ClickException(f"{file}: no {wanted} with spec.azure")
    (spec,) = pools.values()
    assert spec.azure
    try:
        text = spec.scaling.formula
        if not text:
            node = AzureProvider().node_size_from_spec(spec)
            text = generate(spec, slots_per_node(spec.azure, node.cores))
        RuleTable(spec.scaling.stepwise or []).check()
        check(text)
    except FormulaError as error:
        raise click.ClickException(f"{file}: spec.scaling.formula: {error}") from None
    except Problem as problem:
        raise click.ClickException(f"{file}: {problem}") from None
    if spec.scaling.mode == "Paused":
        text = HOLD_SIZE
    click.echo(text.rstrip("\n"))


def _with_defaults(given: dict[str, Series], nodes: int) -> dict[str, Series]:
    """A series for every metric. Those that were not given are derived to agree with those that were."""
    series: dict[str, Series] = {metric.removeprefix("$"): (0.0,) for metric in METRICS} | given
    if "PendingTasks" not in given:
        series["PendingTasks"] = _combined(series["ActiveTasks"], +1, series["RunningTasks"])
    elif "ActiveTasks" not in given:
        series["ActiveTasks"] = _combined(series["PendingTasks"], -1, series["RunningTasks"])
    elif "RunningTasks" not in given:
        series["RunningTasks"] = _combined(series["PendingTasks"], -1, series["ActiveTasks"])
    if "UsableNodeCount" not in given:
        series["UsableNodeCount"] = _combined((float(nodes),), -1, series["PreemptedNodeCount"])
    return series


def _combined(left: Series, sign: int, right: Series) -> Series:
    """A sum or difference, lined up at the newest sample. The shorter series is held at its oldest value."""
    shorter = min(left, right, key=len)
    pairs = zip_longest(reversed(left), reversed(right), fillvalue=shorter[0])
    return tuple(max(0.0, first + sign * second) for first, second in pairs)[::-1]


def _samples(series: Series, newest: float, span: float) -> list[tuple[float, float]]:
    if len(series) == 1:
        series *= math.ceil(span / SAMPLE_PERIOD_SECONDS)
    return [(newest - SAMPLE_PERIOD_SECONDS * (len(series) - count), value) for count, value in enumerate(series, 1)]


def _label(file: str) -> str:
    return "<stdin>" if file == "-" else click.format_filename(file)


def _read(file: str) -> str:
    try:
        with click.open_file(file, encoding="utf-8-sig") as stream:
            text: str = stream.read()
    except UnicodeDecodeError:
        raise click.ClickException(f"{_label(file)}: not UTF-8 text") from None
    except OSError as error:
        raise click.ClickException(f"{_label(file)}: {error.strerror}") from None
    return text


@contextmanager
def _located_errors(file: str) -> Iterator[None]:
    try:
        yield
    except FormulaError as error:
        raise click.ClickException(f"{_label(file)}: {error}") from None
