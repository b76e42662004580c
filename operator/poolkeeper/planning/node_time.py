"""Estimates how long a pool's nodes existed between two observations of the pool.

Azure keeps no history of a pool's size. Over a short time the earlier count will do. After an outage or a restart, the
size is pieced together from the times that Azure does report: those of the tries, and that of the pool's last resize.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from typing import NamedTuple

from poolkeeper.api.pool import PoolSpec
from poolkeeper.jobs.cost import NodeTime, NodeUse

_STEPS = 500
_LONGEST_UNSEEN_TRY = 3600.0


class NodeCount(NamedTuple):
    """The nodes that were being billed at one time."""

    at: float
    spot: int
    dedicated: int
    min_nodes: int


class Gap(NamedTuple):
    """What is known of a time in which the pool was not seen."""

    node_uses: Collection[NodeUse]
    # When tries were lost on nodes that are not known, in order.
    preemptions: Sequence[float]
    # The time since which the pool has had its present size.
    steady_since: float
    # The time until which the pool was told to keep its size, even without work.
    kept_until: float
    # How long a node is there before its first try, and after its last.
    boot: float
    linger: float


def while_watched(before: NodeCount, after: NodeCount) -> NodeTime:
    """Return the node time between two observations that are close together, going by the earlier count."""
    seconds = max(0.0, after.at - before.at)
    return NodeTime(before.spot * seconds, before.dedicated * seconds)


def across_gap(spec: PoolSpec, before: NodeCount, after: NodeCount, gap: Gap) -> NodeTime:
    """Return the node time over a gap in the observations, by adding up the estimated size in small steps."""
    gap = gap._replace(linger=_linger(after, gap))
    spot = _NodeLifetimes([use for use in gap.node_uses if use.on_spot], gap)
    dedicated = _NodeLifetimes([use for use in gap.node_uses if not use.on_spot], gap._replace(preemptions=()))
    steady_since = min(max(gap.steady_since, before.at), after.at)
    step = (steady_since - before.at) / _STEPS
    max_dedicated = max(before.dedicated, after.dedicated)
    time = NodeTime()
    for number in range(_STEPS):
        moment = before.at + (number + 0.5) * step
        on_spot = spot.count_at(moment, before.spot)
        on_dedicated = dedicated.count_at(moment, before.dedicated)
        if spec.on_spot and on_dedicated > max_dedicated:
            # Nobody has asked for more, so the others were spot nodes whose capacity is not known.
            on_spot += on_dedicated - max_dedicated
            on_dedicated = max_dedicated
        lacking = max(0, before.min_nodes - on_spot - on_dedicated)
        on_spot = min(on_spot, max(0, spec.node_limit - on_dedicated))
        time = time.plus(NodeTime(on_spot * step, on_dedicated * step)).plus(NodeTime.of(lacking * step, spec.on_spot))
    return time.plus(while_watched(after._replace(at=steady_since), after))


def _linger(after: NodeCount, gap: Gap) -> float:
    """Return how long nodes stayed after their last try. The last node to leave did so with the last resize."""
    last_uses = sorted(use.last for use in gap.node_uses if not use.was_preempted)
    gone = len(last_uses) - after.spot - after.dedicated
    if gone < 1:
        return gap.linger
    last_use = last_uses[gone - 1]
    if last_use < gap.steady_since < after.at:
        return min(gap.steady_since - last_use, 2 * gap.linger)
    # The time of the resize is not known, but the node had left when the gap ended.
    return min(gap.linger, max(0.0, after.at - last_use))


def _removal_time(use: NodeUse, gap: Gap) -> float:
    """A node that ran nothing after a preemption was lost in it, since it would have taken the lost tasks."""
    if use.was_preempted:
        return use.last
    position = bisect_left(gap.preemptions, use.last)
    if position < len(gap.preemptions) and gap.preemptions[position] - use.last < _LONGEST_UNSEEN_TRY:
        return gap.preemptions[position]
    return use.last + gap.linger


class _NodeLifetimes:
    """Estimates how many spot nodes, or how many dedicated nodes, existed at any moment of a gap."""

    def __init__(self, uses: Collection[NodeUse], gap: Gap) -> None:
        self._kept_until = min([gap.kept_until, *gap.preemptions[:1]])
        self._creation_times = sorted(use.first - gap.boot for use in uses)
        self._removal_times = sorted(_removal_time(use, gap) for use in uses)
        self._preemptions = sorted(use.last for use in uses if use.was_preempted)

    def count_at(self, moment: float, count_before: int) -> int:
        in_use = bisect_right(self._creation_times, moment) - bisect_right(self._removal_times, moment)
        if moment > self._kept_until:
            return in_use
        return max(in_use, count_before - bisect_right(self._preemptions, moment))
