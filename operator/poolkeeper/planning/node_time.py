"""How long a pool's nodes were there, between two looks at it.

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
    # The pool has had its present size since then.
    steady_since: float
    # Until then it was told to keep its size, even without work.
    kept_until: float
    # How long a node is there before its first try, and after its last.
    boot: float
    linger: float


def while_watched(before: NodeCount, after: NodeCount) -> NodeTime:
    seconds = max(0.0, after.at - before.at)
    return NodeTime(before.spot * seconds, before.dedicated * seconds)


def across_gap(spec: PoolSpec, before: NodeCount, after: NodeCount, gap: Gap) -> NodeTime:
    gap = gap._replace(linger=_linger(after, gap))
    spot = _Lives([use for use in gap.node_uses if use.on_spot], gap)
    dedicated = _Lives([use for use in gap.node_uses if not use.on_spot], gap._replace(preemptions=()))
    steady_since = min(max(gap.steady_since, before.at), after.at)
    step = (steady_since - before.at) / _STEPS
    most_dedicated = max(before.dedicated, after.dedicated)
    time = NodeTime()
    for number in range(_STEPS):
        moment = before.at + (number + 0.5) * step
        on_spot = spot.count_at(moment, before.spot)
        on_dedicated = dedicated.count_at(moment, before.dedicated)
        if spec.on_spot and on_dedicated > most_dedicated:
            # Nobody has asked for more, so the others were spot nodes whose capacity is not known.
            on_spot += on_dedicated - most_dedicated
            on_dedicated = most_dedicated
        lacking = max(0, before.min_nodes - on_spot - on_dedicated)
        on_spot = min(on_spot, max(0, spec.node_limit - on_dedicated))
        time = time.plus(NodeTime(on_spot * step, on_dedicated * step)).plus(NodeTime.of(lacking * step, spec.on_spot))
    return time.plus(while_watched(after._replace(at=steady_since), after))


def _linger(after: NodeCount, gap: Gap) -> float:
    """The last node to leave did so with the last resize, which shows how long nodes stayed this time."""
    last_uses = sorted(use.last for use in gap.node_uses if not use.was_preempted)
    gone = len(last_uses) - after.spot - after.dedicated
    if gone < 1 or not last_uses[gone - 1] < gap.steady_since < after.at:
        return gap.linger
    return min(gap.steady_since - last_uses[gone - 1], 2 * gap.linger)


def _death(use: NodeUse, gap: Gap) -> float:
    """A node that ran nothing after a preemption was lost in it, since it would have taken the lost tasks."""
    if use.was_preempted:
        return use.last
    place = bisect_left(gap.preemptions, use.last)
    if place < len(gap.preemptions) and gap.preemptions[place] - use.last < _LONGEST_UNSEEN_TRY:
        return gap.preemptions[place]
    return use.last + gap.linger


class _Lives:
    """Of the nodes of one capacity."""

    def __init__(self, uses: Collection[NodeUse], gap: Gap) -> None:
        self._kept_until = min([gap.kept_until, *gap.preemptions[:1]])
        self._births = sorted(use.first - gap.boot for use in uses)
        self._deaths = sorted(_death(use, gap) for use in uses)
        self._preemptions = sorted(use.last for use in uses if use.was_preempted)

    def count_at(self, moment: float, count_before: int) -> int:
        in_use = bisect_right(self._births, moment) - bisect_right(self._deaths, moment)
        if moment > self._kept_until:
            return in_use
        return max(in_use, count_before - bisect_right(self._preemptions, moment))
