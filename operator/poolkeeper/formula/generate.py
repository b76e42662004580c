"""The autoscale formula that poolkeeper gives an Azure pool."""

import functools
import re
from dataclasses import dataclass
from datetime import UTC, datetime

from poolkeeper.api.pool import PoolSpec

# The share of a window's samples below which it isn't read. Azure's own default of 70 fails on every new pool.
_MIN_SAMPLE_PERCENT = 20
_SHORTEST_WINDOW = 60
# Azure may stop sampling, and the last sample then stays the newest for hours.
_OLDEST_SAMPLE = "TimeInterval_Minute * 10"
# The operator removes preempted nodes sooner than this, unless it is away.
_STUCK_FOR = "TimeInterval_Minute * 15"
_STUCK_COVERAGE = 70

SIGNATURE = "// Written by poolkeeper."

HOLD_SIZE = f"""\
{SIGNATURE} Scaling is paused.
$TargetDedicatedNodes = $TargetDedicatedNodes;
$TargetLowPriorityNodes = $TargetLowPriorityNodes;
$NodeDeallocationOption = taskcompletion;
"""


@dataclass(frozen=True)
class Advice:
    """What the operator knows and Azure's metrics don't, to be written into the formula.

    The figures expire, so that a pool drains if the operator stays away.
    """

    nodes: int
    dedicated: int
    # The most spot nodes to ask for.
    spot_limit: int
    slots_per_task: float
    expires: float
    # Samples lag, so until this time they may count nodes that were removed, or tasks of another size.
    ignore_samples_until: float = 0.0
    # Tasks that Azure counts as queued, though they will never run.
    unrunnable_tasks: int = 0
    # A cap on all nodes, which overrides even minNodes.
    most_nodes: int | None = None

    @property
    def asked_nodes(self) -> int:
        return self.nodes if self.most_nodes is None else min(self.nodes, self.most_nodes)


def operator_sets_size(spec: PoolSpec) -> bool:
    """Whether the operator's node count is exact. If not, it is a floor, and the formula also follows the queue."""
    return bool(spec.scaling.stepwise or spec.scaling.surplus or spec.scaling.backlog)


def generate(spec: PoolSpec, slots_per_node: int, advice: Advice | None = None) -> str:
    """Writes a pool's formula. Only numbers from the spec reach the text, never a user's words."""
    lines = [
        f"{SIGNATURE} Change the ElasticPool, not this text.",
        *_demand(spec, slots_per_node, advice),
        *(_spot_targets(spec, advice) if spec.on_spot else _DEDICATED_TARGETS),
        "$NodeDeallocationOption = taskcompletion;",
    ]
    return "\n".join(lines) + "\n"


@functools.lru_cache(maxsize=1024)
def advice_expiry(formula: str) -> float:
    """When the operator's figures in a generated formula expire. 0 if the formula has none."""
    found = re.search(r'^fresh = time\(\) < time\("(.+)"\);$', formula, re.MULTILINE)
    if found and formula.startswith(SIGNATURE):
        return datetime.fromisoformat(found[1]).timestamp()
    return 0.0


def _time(epoch: float) -> str:
    return f'time("{datetime.fromtimestamp(epoch, UTC):%Y-%m-%dT%H:%M:%S.%fZ}")'


def _newest(metric: str) -> str:
    return f"(${metric}.GetSamplePercent({_OLDEST_SAMPLE}) > 0 ? max(0, ${metric}.GetSample(1)) : 0)"


def _tasks_per_node_without_advice(spec: PoolSpec, slots: int, advice: Advice | None) -> int:
    """How many tasks the formula expects a node to run once the operator's figures have expired.

    If each task that the operator left queued counted as a whole node, the pool would grow while the operator is away.
    """
    if spec.azure and spec.azure.assumed_slots_per_task:
        return max(1, slots // spec.azure.assumed_slots_per_task)
    if advice and advice.nodes > spec.min_nodes:
        return max(1, int(slots / advice.slots_per_task + 1e-6))
    return 1


def _demand(spec: PoolSpec, slots: int, advice: Advice | None) -> list[str]:
    lines = ["// Queued and running tasks, whoever submitted them.", f"tasks = {_newest('PendingTasks')};"]
    lines += [
        f"tasksPerNode = {_tasks_per_node_without_advice(spec, slots, advice)};",
        "nodes = ceil(tasks / tasksPerNode);",
    ]
    if spec.scale_down_after >= _SHORTEST_WINDOW:
        lines += _keep_idle_nodes(spec)
    if advice:
        lines += _advised_demand(spec, slots, advice)
    lines.append(f"nodes = max({spec.min_nodes}, min(nodes, {spec.node_limit}));")
    if advice and advice.most_nodes is not None:
        lines.append(f"nodes = fresh ? min(nodes, {advice.most_nodes}) : nodes;")
    return lines


def _keep_idle_nodes(spec: PoolSpec) -> list[str]:
    """The lines that raise `nodes` until scaleDownAfter has passed."""
    present = "$CurrentDedicatedNodes"
    if spec.on_spot:
        present = f"$CurrentLowPriorityNodes - {_newest('PreemptedNodeCount')}"
    return [
        "// Recent tasks keep the nodes that are there, and bring none back.",
        f"window = TimeInterval_Second * {round(spec.scale_down_after)};",
        f"recentTasks = $PendingTasks.GetSamplePercent(window) < {_MIN_SAMPLE_PERCENT} ? 0"
        f" : max(0, $PendingTasks.GetSample(window, {_MIN_SAMPLE_PERCENT}));",
        f"present = {present};",
        "nodes = max(nodes, min(present, ceil(recentTasks / tasksPerNode)));",
    ]


def _advised_demand(spec: PoolSpec, slots: int, advice: Advice) -> list[str]:
    """The lines that set `nodes` from the operator's figures, until those expire."""
    lines = ["// The operator's figures lapse if it stays away.", f"fresh = time() < {_time(advice.expires)};"]
    if advice.ignore_samples_until:
        lines.append(f"sampled = time() >= {_time(advice.ignore_samples_until)};")
    else:
        lines.append("sampled = 1;")
    advised = str(advice.nodes)
    if not operator_sets_size(spec):
        # The task size is rounded down, so that no rounding error buys a node.
        lines.append(f"slotsPerTask = {int(advice.slots_per_task * 1024) / 1024:.14g};")
        tasks = f"max(0, tasks - {advice.unrunnable_tasks})" if advice.unrunnable_tasks else "tasks"
        advised = f"max({advice.nodes}, sampled * ceil({tasks} * slotsPerTask / {slots}))"
    lines.append(f"nodes = fresh ? {advised} : nodes;")
    return lines


_DEDICATED_TARGETS = ["$TargetDedicatedNodes = nodes;", "$TargetLowPriorityNodes = 0;"]


def _spot_targets(spec: PoolSpec, advice: Advice | None) -> list[str]:
    preempted = f"min({_newest('PreemptedNodeCount')}, $CurrentLowPriorityNodes)"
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
    return [
        *lines,
        "// If no replacements come, preempted nodes may be holding the quota, and are shed.",
        f"longPreempted = $PreemptedNodeCount.GetSamplePercent({_STUCK_FOR}) < {_STUCK_COVERAGE} ? 0"
        f" : min($PreemptedNodeCount.GetSample({_STUCK_FOR}, {_STUCK_COVERAGE}));",
        "stuck = preempted > 0 && longPreempted > 0 && $TargetLowPriorityNodes > $CurrentLowPriorityNodes;",
        f"$TargetLowPriorityNodes = stuck ? min(spot, working) : (spot > 0 && working <= spot ? {replaced} : spot);",
    ]
