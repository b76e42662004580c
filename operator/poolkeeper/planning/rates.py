"""What a job can expect to pay in a pool, for its tasks and for the nodes around them."""

from collections.abc import Mapping
from typing import NamedTuple

from poolkeeper.jobs import cost
from poolkeeper.jobs.cost import NodeTime
from poolkeeper.jobs.pool import Billing, Pool
from poolkeeper.jobs.snapshot import JobSnapshot, PlannedSlots
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.packing import Packing, average_per_node
from poolkeeper.planning.snapshot import PoolCapacity


class Rates(NamedTuple):
    """What a job pays in one pool."""

    # The cost of a task: on the nodes that the next task may get, on the cheapest nodes, and on dedicated ones.
    task: float
    cheapest_task: float
    dedicated_task: float
    # The cost of one second of a running task.
    second: float
    # Where jobs pay for nodes: the cost of a node's boot, and of the time that the node idles before it goes.
    boot: float
    idle: float
    # How many of the job's tasks run on a node at once.
    per_node: int
    # The boot and the idle time of a dedicated node, and of one of the cheapest.
    dedicated_overhead: float
    cheapest_overhead: float
    # The share of that time which is the boot.
    boot_share: float
    # What such nodes cost while a task runs. Where jobs pay by the try, these are for one task's share.
    dedicated_round: float
    cheapest_round: float

    def on_cheapest_nodes(self) -> "Rates":
        share = self.cheapest_task / self.task if self.task else 1.0
        return self._replace(task=self.task * share, second=self.second * share)


class _NodePrices(NamedTuple):
    """What a second of one of a pool's nodes costs."""

    # The price on the nodes that the next task may get.
    expected: float
    cheapest: float
    dedicated: float


class PriceList:
    """The pools' prices during one plan, worked out once for all its jobs."""

    def __init__(self, pace: Pace, capacities: Mapping[str, PoolCapacity]) -> None:
        self._pace = pace
        self._capacities = capacities
        self._by_pool: dict[str, _NodePrices] = {}

    def rates(
        self, pool: Pool, snapshot: JobSnapshot, task_seconds: float, planned: PlannedSlots | None = None
    ) -> Rates:
        """`planned` has the slots that a job with several pools was last given in this one. It is None for others."""
        if pool.name not in self._by_pool:
            self._by_pool[pool.name] = _node_prices(pool, self._capacities.get(pool.name))
        prices = self._by_pool[pool.name]
        request = snapshot.task.base_request
        per_node = Packing(pool.node).per_node(request)
        billing = pool.traits.billing
        boot_seconds = 0.0
        # Any node idles until it is removed. A long `scaleDownAfter` keeps only the cheapest, of jobs with one pool.
        idle_seconds = 0.0
        kept_seconds = 0.0
        paid_share = 1.0
        if billing is Billing.TRIES:
            share = next_share = paid_share = cost.share_of_node(request, pool.node)
        else:
            # The job also pays for the part of a node that its tasks can't fill.
            per_node = int(max(1, min(per_node, snapshot.max_running)))
            is_limited = snapshot.max_running < min(snapshot.unfinished, pool.spec.node_limit * per_node)
            share = next_share = 1 / (average_per_node(per_node, snapshot.max_running) if is_limited else per_node)
            if planned and planned.total and snapshot.max_running < snapshot.unfinished:
                next_share = 1 / average_per_node(per_node, planned.total)
            boot_seconds = self._pace.boot_in(pool.status)
        with_wave_boots = share * task_seconds
        if billing is Billing.OWN_NODES:
            # Over the whole job, each task bears a part of its wave's boot.
            with_wave_boots += share * boot_seconds * min(1.0, 2 * task_seconds / self._pace.wave)
        elif billing is Billing.SHARED_NODES:
            usual_wait = min(pool.spec.scale_down_after, self._pace.scale_down_after)
            idle_seconds = usual_wait + self._pace.reaction
            if planned is None:
                kept_seconds = pool.spec.scale_down_after - usual_wait
        expected = prices.expected
        if planned and planned.dedicated and pool.spec.spot.fallback == "WhenShort":
            expected = max(expected, prices.dedicated)
        return Rates(
            task=expected * next_share * task_seconds,
            cheapest_task=prices.cheapest * with_wave_boots,
            dedicated_task=prices.dedicated * with_wave_boots,
            second=expected * next_share,
            boot=expected * boot_seconds,
            idle=expected * idle_seconds + prices.cheapest * kept_seconds,
            per_node=per_node,
            dedicated_overhead=prices.dedicated * (boot_seconds + idle_seconds),
            cheapest_overhead=prices.cheapest * (boot_seconds + idle_seconds + kept_seconds),
            boot_share=boot_seconds and boot_seconds / (boot_seconds + idle_seconds + kept_seconds),
            dedicated_round=prices.dedicated * paid_share * task_seconds,
            cheapest_round=prices.cheapest * paid_share * task_seconds,
        )


def _node_prices(pool: Pool, capacity: PoolCapacity | None) -> _NodePrices:
    spec = pool.spec
    status = pool.status
    cheapest = cost.cost_of(spec, NodeTime.of(1, spec.on_spot))
    dedicated = cost.cost_of(spec, NodeTime(dedicated=1)) if spec.dedicated_limit else cheapest
    has_dedicated = status.target_dedicated_nodes or (status.nodes and status.nodes.dedicated.billed)
    # Halfway to the fallback, a job that can't pay for dedicated nodes still has time to stop asking for them.
    is_short = capacity is None or capacity.spot_short_for > spec.spot.fallback_after / 2
    may_get_dedicated = has_dedicated or (spec.spot.fallback == "WhenShort" and is_short)
    expected = max(cheapest, dedicated) if may_get_dedicated else cheapest
    return _NodePrices(expected, cheapest, dedicated)
