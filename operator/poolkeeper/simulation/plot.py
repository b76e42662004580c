"""Draws each run's cores and nodes over time, or with several pools, which pool has the work."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from poolkeeper.simulation.scenario import Report

_BLUE = "#4c9be8"
_ORANGE = "#e8923c"
_GREY = "#b8b8b8"
_GREEN = "#2f9e6b"
_POOL_COLOURS = (_BLUE, _GREEN, "#8f6fd0", "#2bb5c0", "#d46aa8", "#a3b832", "#35588f", "#8a6d55")


def draw(runs: Mapping[str, Report], path: Path) -> None:
    pools = list(dict.fromkeys(name for report in runs.values() for name in report.pools))
    figure = _across_pools(runs, pools) if len(pools) > 1 else _in_one_pool(runs)
    entries = {name: mark for axes in figure.axes for mark, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(
        entries.values(), entries.keys(), loc="outside lower center", ncols=min(7, len(entries)), frameon=False
    )
    figure.savefig(path, dpi=100)


def _hours(report: Report) -> list[float]:
    return [moment.seconds / 3600 for moment in report.history]


def _decorate(axes: Axes, report: Report, unit: str) -> None:
    for deadline in report.deadlines.values():
        axes.axvline(deadline / 3600, color="#c92a2a", linestyle="--", linewidth=1.2, label="deadline")
    axes.set_ylabel(unit)
    axes.margins(x=0.01)
    axes.spines[["top", "right"]].set_visible(False)


def _in_one_pool(runs: Mapping[str, Report]) -> Figure:
    figure = Figure(figsize=(12, 1.2 + 1.9 * len(runs)), layout="constrained")
    rows = figure.subplots(len(runs), 2, sharex=True, sharey="col", squeeze=False, width_ratios=(2, 3))
    for (title, report), (cores, nodes) in zip(runs.items(), rows, strict=True):
        _, supply, demand, spot, dedicated, preempted, available = zip(*report.history, strict=True)
        hours = _hours(report)
        cores.fill_between(hours, supply, step="post", color=_GREEN, alpha=0.5, linewidth=0, label="supply")
        cores.step(hours, demand, where="post", color="black", linewidth=1, label="demand")
        layers = {"labels": ("spot", "dedicated", "preempted"), "colors": (_BLUE, _ORANGE, _GREY)}
        nodes.stackplot(hours, spot, dedicated, preempted, step="post", linewidth=0, **layers)
        nodes.step(hours, available, where="post", color="#123a63", linewidth=0.7, label="spot available")
        _decorate(cores, report, "cores")
        _decorate(nodes, report, "nodes")
        cores.set_title(title, loc="left", fontsize=11, parse_math=False)
    for axes in rows[-1]:
        axes.set_xlabel("hours (simulated)")
    return figure


def _across_pools(runs: Mapping[str, Report], pools: Sequence[str]) -> Figure:
    """Draw each pool in a colour of its own. Where a pool runs alone, a line shows the spot that it could have had."""
    figure = Figure(figsize=(11, 1 + 1.25 * len(runs)), layout="constrained")
    rows = figure.subplots(len(runs), 1, sharex=True, sharey=True, squeeze=False)[:, 0]
    for (title, report), axes in zip(runs.items(), rows, strict=True):
        hours = _hours(report)
        pool_reports = report.pools
        layers = [[moment.spot for moment in pool_report.history] for pool_report in pool_reports.values()]
        colours = [_POOL_COLOURS[pools.index(name) % len(_POOL_COLOURS)] for name in pool_reports]
        labels = [*(f"spot in {name}" for name in pool_reports), "dedicated"]
        layers.append([moment.dedicated for moment in report.history])
        axes.stackplot(hours, *layers, step="post", linewidth=0, labels=labels, colors=[*colours, _ORANGE])
        if len(pool_reports) == 1:
            available = [moment.available for moment in report.history]
            axes.step(hours, available, where="post", color="#123a63", linewidth=0.5, label="spot available")
        _decorate(axes, report, "nodes")
        axes.set_title(title, loc="left", fontsize=11, parse_math=False)
    rows[-1].set_xlabel("hours (simulated)")
    return figure
