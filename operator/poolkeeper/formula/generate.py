"""The autoscale formula that poolkeeper gives an Azure pool."""

from dataclasses import dataclass
from datetime import UTC, datetime

from poolkeeper.api.pool import PoolSpec

# The share of a window's samples below which it isn't read. Azure's own default of 70 fails on every new pool.
_COVERAGE = 20
_SHORTEST_WINDOW = 60

SIGNATURE = "// Written by poolkeeper."

HOLD_SIZE = f"""\
{SIGNATURE} Scaling is paused.
$TargetDedicatedNodes = $TargetDedicatedNodes;
$TargetLowPriorityNodes = $TargetLowPriorityNodes;
$NodeDeallocationOption = taskcompletion;
"""


@dataclass(frozen=True)
class Advice:
    """What the operator knows and Azure's metrics don't. It lapses, so a pool drains if the operator stays away."""

    nodes: int
    dedicated: int
    # The most spot nodes to ask for.
    spot_limit: int
    slots_per_task: float
    expires: float
    # Samples lag, so until then they may count nodes that were removed, or tasks of another size.
    ignore_samples_until: float = 0.0


def operator_sets_size(spec: PoolSpec) -> bool:
    """Otherwise its figure is a floor, and the formula also follows the queue by itself."""
    return bool(spec.scaling.stepwise or spec.scaling.surplus or spec.scaling.backlog)


def generate(spec: PoolSpec, slots_per_node: int, advice: Advice | None = None) -> str:
    """Only numbers reach the text, never a user's words."""
    lines = [
        f"{SIGNATURE} Change the ElasticPool, not this text.",
        *_demand(spec, slots_per_node, advice),
        *(_spot_targets(spec, advice) if spec.on_spot else _DEDICATED_TARGETS),
        "$NodeDeallocationOption = taskcompletion;",
    ]
    return "\n".join(lines) + "\n"


def _time(epoch: float) -> str:
    return f'time("{datetime.fromtimestamp(epoch, UTC):%Y-%m-%dT%H:%M:%S.%fZ}")'


def _demand(spec: PoolSpec, slots: int, advice: Advice | None) -> list[str]:
    assumed = min(slots, (spec.azure and spec.azure.assumed_slots_per_task) or slots)
    lines = ["// Queued and running tasks, whoever submitted them.", "tasks = max(0, $PendingTasks.GetSample(1));"]
    recent = "tasks"
    if spec.scale_down_after >= _SHORTEST_WINDOW:
        recent = "recentTasks"
        lines += [
            f"window = TimeInterval_Second * {round(spec.scale_down_after)};",
            f"recentTasks = $PendingTasks.GetSamplePercent(window) < {_COVERAGE} ? tasks"
            f" : max(tasks, $PendingTasks.GetSample(window, {_COVERAGE}));",
        ]
    lines += [f"tasksPerNode = {slots // assumed};", f"nodes = ceil({recent} / tasksPerNode);"]
    if advice:
        lines += [
            "// The operator's figures lapse if it stays away.",
            f"fresh = time() < {_time(advice.expires)};",
            f"sampled = time() >= {_time(advice.ignore_samples_until)};"
            if advice.ignore_samples_until
            else "sampled = 1;",
        ]
        advised = str(advice.nodes)
        if not operator_sets_size(spec):
            # Rounded down, so that no rounding error buys a node.
            lines.append(f"slotsPerTask = {int(advice.slots_per_task * 1024) / 1024:.14g};")
            advised = f"max({advice.nodes}, sampled * ceil(tasks * slotsPerTask / {slots}))"
        lines.append(f"nodes = fresh ? {advised} : nodes;")
    return [*lines, f"nodes = max({spec.min_nodes}, min(nodes, {spec.node_limit}));"]


_DEDICATED_TARGETS = ["$TargetDedicatedNodes = nodes;", "$TargetLowPriorityNodes = 0;"]


def _spot_targets(spec: PoolSpec, advice: Advice | None) -> list[str]:
    preempted = "min(max(0, $PreemptedNodeCount.GetSample(1)), $CurrentLowPriorityNodes)"
    if advice is None:
        lines = ["dedicated = 0;", "spot = nodes;"]
    else:
        dedicated = min(advice.dedicated, spec.dedicated_limit)
        lines = [
            f"dedicated = fresh ? min({dedicated}, nodes) : 0;",
            f"spot = fresh ? min(nodes, {min(advice.spot_limit, spec.node_limit - dedicated)}) : nodes;",
        ]
        preempted = f"sampled ? {preempted} : 0"
    lines += [
        "// Preempted nodes count towards the target, but do no work.",
        f"preempted = {preempted};",
        "working = $CurrentLowPriorityNodes - preempted;",
        "$TargetDedicatedNodes = dedicated;",
    ]
    if spec.spot.preempted == "Shed":
        return [*lines, "$TargetLowPriorityNodes = preempted > 0 ? min(spot, working) : spot;"]
    replaced = f"spot + min(preempted, {spec.node_limit})"
    return [*lines, f"$TargetLowPriorityNodes = spot > 0 && working <= spot ? {replaced} : spot;"]
