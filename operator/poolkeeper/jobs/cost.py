"""Turns node time into money, and gives it to jobs. Whatever shows or limits money reads what is recorded here.

Each job has an account, which is charged for its tries as they run, or for its own VMs where it has some. Where jobs
share nodes that are billed whole, the pool's account then divides what the tries didn't use among the jobs that caused
it. So a pool's spend is its jobs' costs and its own, and nothing else.
"""

import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from poolkeeper.api.pool import PoolSpec, Prices
from poolkeeper.api.units import Resources
from poolkeeper.jobs.ledger import PoolUsage, Usage
from poolkeeper.jobs.pool import Billing, Pool
from poolkeeper.jobs.task_events import Billed, EarlierMachine, Place

_HOUR = 3600
# A tiny weight divides a cost that no job can be shown to have caused, such as a late report of a try, among the busy
# jobs. It is too small to shift the cost of real idle time.
_WEIGHT_OF_BUSY_NODES = 1e-6


class NodeTime(NamedTuple):
    """An amount of time on spot nodes and on dedicated nodes, in node-seconds."""

    spot: float = 0.0
    dedicated: float = 0.0

    @classmethod
    def of(cls, seconds: float, on_spot: bool) -> "NodeTime":
        if on_spot:
            return cls(spot=seconds)
        return cls(dedicated=seconds)

    @property
    def total(self) -> float:
        return self.spot + self.dedicated

    def plus(self, other: "NodeTime") -> "NodeTime":
        return NodeTime(self.spot + other.spot, self.dedicated + other.dedicated)


def cost_of(spec: PoolSpec, time: NodeTime) -> float:
    """Time in a pool without prices is not counted."""
    if spec.prices is None:
        return 0.0
    return (time.spot * spec.prices.of_node(spot=True) + time.dedicated * spec.prices.of_node(spot=False)) / _HOUR


def time_for(spec: PoolSpec, amount: float) -> NodeTime:
    """The node time that `amount` pays for, on the pool's usual capacity."""
    price_per_second = cost_of(spec, NodeTime.of(1, spec.on_spot))
    seconds = amount / price_per_second if price_per_second else 0.0
    return NodeTime.of(seconds, spec.on_spot)


def saving_of(spec: PoolSpec, time: NodeTime) -> float:
    """How much more the same time would have cost on dedicated nodes."""
    return cost_of(spec, NodeTime(dedicated=time.total)) - cost_of(spec, time)


@functools.lru_cache(maxsize=4096)
def share_of_node(request: Resources, node: Resources) -> float:
    shares = (need / have for need, have in zip(request, node, strict=True) if have)
    return min(1.0, max(shares, default=0.0))


def _priced_for(spec: PoolSpec, machine: EarlierMachine | None) -> PoolSpec:
    if machine is None:
        return spec
    prices = machine.prices and Prices(spot=machine.prices[0], dedicated=machine.prices[1])
    return spec.model_copy(update={"prices": prices})


class Used(NamedTuple):
    """What a job has used of one pool, or some part of that."""

    core_seconds: float = 0.0
    cost: float = 0.0
    saving: float = 0.0
    # The node time that `cost` leaves out, since a cloud pool had no prices.
    unpriced_seconds: float = 0.0

    def plus(self, other: "Used") -> "Used":
        return Used(*map(operator.add, self, other))

    def minus(self, other: "Used") -> "Used":
        return Used(*map(operator.sub, self, other))


def used_in(usage: Usage, pool_name: str) -> Used:
    pool_usage = usage.parts.get(pool_name) or PoolUsage()
    spend = usage.spend.get(pool_name, 0.0)
    return Used(pool_usage.core_seconds, spend, pool_usage.saving, pool_usage.unpriced_seconds)


class NodeUse(NamedTuple):
    """The span of time in which a node is known to have run tries."""

    first: float
    last: float
    on_spot: bool
    was_preempted: bool = False


@dataclass(slots=True)
class Charges:
    """What a job has been charged in one pool since that pool last collected."""

    amount: float = 0.0
    saving: float = 0.0
    spot_seconds: float = 0.0
    dedicated_seconds: float = 0.0
    # By the node's name.
    node_uses: dict[str, NodeUse] = field(default_factory=dict)
    # When tries were lost on nodes that are not known.
    preemptions: list[float] = field(default_factory=list)

    @property
    def node_time(self) -> NodeTime:
        return NodeTime(self.spot_seconds, self.dedicated_seconds)


@dataclass(slots=True)
class _RunningTry:
    request: Resources
    on_spot: bool
    node: str | None
    started: float
    charged_until: float


class JobAccount:
    """Charges one job for its tries and nodes. The sums are in the ledger, so they are saved with their results."""

    __slots__ = ("_charged_before", "_charges", "_paused", "_price_changes", "_running", "_usage", "counted")

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        # By pool: tries that ran when the ledger was saved have been charged up to this time.
        self._charged_before = {name: pool_usage.charged_until for name, pool_usage in usage.parts.items()}
        self._running: dict[int, _RunningTry] = {}
        self._paused: dict[int, _RunningTry] = {}
        self._charges: dict[str, Charges] = {}
        # By pool: each of its prices since tries have run there, with the time from which they applied.
        self._price_changes: dict[str, list[tuple[float, Prices | None]]] = {}
        # By pool: how much of the job's use its namespace's usage includes.
        self.counted = {name: used_in(usage, name) for name in (*usage.parts, *usage.spend)}

    def running_cores(self, indexes: Iterable[int]) -> float:
        """The cores that these tries booked when they started, which an edit may have changed since."""
        return sum(running.request.cores for index in indexes if (running := self._running.get(index)))

    def seen_running_until(self, index: int) -> float:
        running = self._running.get(index)
        return running.charged_until if running else 0.0

    def start_try(self, pool: Pool, index: int, request: Resources, place: Place, started: float) -> None:
        known = self._running.get(index)
        if known and known.started == started:
            return
        charged_until = max(started, self._charged_before.get(pool.name, 0.0))
        self._running[index] = _RunningTry(request, _is_on_spot(pool, place), place.node, started, charged_until)

    def charge_running_tries(self, pool: Pool, indexes: Mapping[int, float], now: float) -> None:
        """Call this only once the pool has confirmed that the tries of `indexes` still run."""
        for index in indexes:
            running = self._running.get(index)
            if running and now > running.charged_until:
                self._charge_try(pool, running.request, now - running.charged_until, running.on_spot)
                self._record_use(pool, running.node, NodeUse(running.started, now, running.on_spot))
                running.charged_until = now
        if indexes:
            self._record_prices(pool)
            self._usage.in_pool(pool.name).charged_until = now

    def _record_prices(self, pool: Pool) -> None:
        changes = self._price_changes.setdefault(pool.name, [(-math.inf, pool.spec.prices)])
        latest = changes[-1][1]
        if latest is not pool.spec.prices and latest != pool.spec.prices:
            changes.append((self._usage.in_pool(pool.name).charged_until, pool.spec.prices))

    def hourly_price(self, pool: Pool, request: Resources, place: Place, seconds: float | None) -> float | None:
        """The price of the share of a node that an ended try booked. If prices changed meanwhile, it is their mean."""
        node = place.machine.node if place.machine else pool.node
        if not (place.capacity and node.cpu):
            return None
        periods = [(1.0, _priced_for(pool.spec, place.machine).prices)]
        if (
            len(changes := self._price_changes.get(pool.name, ())) > 1
            and place.started
            and seconds
            and not place.machine
        ):
            periods = _periods(changes, place.started, seconds)
        price = 0.0
        for fraction, prices in periods:
            if prices is None:
                return None
            price += fraction * prices.of_node(spot=place.capacity == "Spot")
        return price * share_of_node(request, node)

    def end_try(
        self, pool: Pool, index: int, request: Resources, place: Place, seconds: float | None, was_preempted: bool
    ) -> None:
        """Charges for a try, however it ended. `seconds`, if known, replaces what was charged while the try ran."""
        paused = self._paused.pop(index, None)
        running = paused if paused and was_preempted else self._running.pop(index, None)
        if paused and not running and place.started in (None, paused.started):
            running = paused
        if seconds is None:
            return
        on_spot = _is_on_spot(pool, place)
        if running and not place.capacity:
            on_spot = running.on_spot
        unpaid = seconds
        if running:
            self._charge_try(pool, running.request, running.started - running.charged_until, running.on_spot)
        elif place.started:
            unpaid -= min(seconds, max(0.0, self._charged_before.get(pool.name, 0.0) - place.started))
        self._charge_try(pool, request, unpaid, on_spot)
        if place.node and place.started:
            self._record_use(pool, place.node, NodeUse(place.started, place.started + seconds, on_spot, was_preempted))

    def pause_try(self, index: int) -> None:
        """Stops charging for a try. If it was preempted, the cloud may report that after the next try has begun."""
        if running := self._running.pop(index, None):
            self._paused[index] = running

    def record_preemption(self, pool: Pool, at: float) -> None:
        self._charges_in(pool).preemptions.append(at)

    def charge_own_nodes(self, pool: Pool, billed: Billed, now: float) -> None:
        """Until the final `Billed` event, a bill only rises, since a backend knows less after a restart."""
        open_bills = self._usage.open_bills
        before = open_bills.pop(billed.serial, 0.0)
        if before is None:
            before = billed.node_seconds
        seconds = billed.node_seconds if billed.is_final else max(before, billed.node_seconds)
        self._charge(pool, seconds - before, billed.on_spot, billed.machine)
        self._usage.in_pool(pool.name).charged_until = now
        if not billed.is_final:
            open_bills[billed.serial] = seconds

    def charge_overhead(self, pool: Pool, amount: float, saving: float) -> None:
        """Charges for boots and idle time. `amount` is negative if tries were charged more than their nodes cost."""
        spend = self._usage.spend
        spend[pool.name] = max(0.0, spend.get(pool.name, 0.0) + amount)
        self._usage.in_pool(pool.name).saving += saving

    def collect(self, pool_name: str) -> Charges:
        return self._charges.pop(pool_name, None) or Charges()

    def close(self) -> None:
        """Forgets the running tries and open bills, when the run has ended."""
        self._running.clear()
        self._paused.clear()
        self._usage.open_bills.clear()

    def _charges_in(self, pool: Pool) -> Charges:
        if pool.name not in self._charges:
            self._charges[pool.name] = Charges()
        return self._charges[pool.name]

    def _charge_try(self, pool: Pool, request: Resources, seconds: float, on_spot: bool) -> None:
        self._usage.in_pool(pool.name).core_seconds += request.cores * seconds
        if pool.traits.billing is not Billing.OWN_NODES:
            self._charge(pool, share_of_node(request, pool.node) * seconds, on_spot)

    def _charge(self, pool: Pool, node_seconds: float, on_spot: bool, machine: EarlierMachine | None = None) -> None:
        spec = _priced_for(pool.spec, machine)
        charges = self._charges_in(pool)
        if on_spot:
            charges.spot_seconds += node_seconds
        else:
            charges.dedicated_seconds += node_seconds
        if spec.prices:
            time = NodeTime.of(node_seconds, on_spot)
            amount = cost_of(spec, time)
            saving = saving_of(spec, time)
            self._usage.in_pool(pool.name).saving += saving
            charges.saving += saving
            charges.amount += amount
            self._usage.spend[pool.name] = self._usage.spend.get(pool.name, 0.0) + amount
        elif pool.traits.boots:
            pool_usage = self._usage.in_pool(pool.name)
            pool_usage.unpriced_seconds = max(0.0, pool_usage.unpriced_seconds + node_seconds)

    def _record_use(self, pool: Pool, node: str | None, use: NodeUse) -> None:
        if node and pool.traits.billing is Billing.SHARED_NODES:
            add_use(self._charges_in(pool).node_uses, node, use)


def _periods(
    changes: Sequence[tuple[float, Prices | None]], started: float, seconds: float
) -> list[tuple[float, Prices | None]]:
    """The prices that applied in a span of time, each with its fraction of the span."""
    ends = [since for since, _ in changes[1:]] + [math.inf]
    periods = []
    for (since, prices), until in zip(changes, ends, strict=True):
        overlap = min(until, started + seconds) - max(since, started)
        if overlap > 0:
            periods.append((overlap / seconds, prices))
    return periods


def add_use(uses: dict[str, NodeUse], node: str, use: NodeUse) -> None:
    if earlier := uses.get(node):
        latest = use if use.last >= earlier.last else earlier
        use = latest._replace(first=min(earlier.first, use.first))
    uses[node] = use


def _is_on_spot(pool: Pool, place: Place) -> bool:
    """A try on a node of unknown capacity is charged at the dearest capacity that the pool has or has asked for."""
    if place.capacity:
        return place.capacity == "Spot"
    status = pool.status
    has_dedicated = status.target_dedicated_nodes or (status.nodes and status.nodes.dedicated.billed)
    return pool.spec.on_spot and not has_dedicated


class NodesOfJob(NamedTuple):
    """How many of a pool's nodes one job used and wanted, over some time."""

    # The nodes that the job's tries filled, and the nodes that it wants now.
    busy: float
    wanted: float
    # The nodes that the job was charged for before, busy or not.
    held: float


class NodeSplit(NamedTuple):
    """How a pool's nodes, and the cost of their idle time, are divided between the pool and its jobs."""

    # The nodes that each job is charged for.
    held: list[float]
    # The shares of the pool and of each job in whatever the nodes cost beyond the tries.
    pools_share: float
    jobs_shares: list[float]


def split_nodes(nodes: float, min_nodes: int, foreign_nodes: float, jobs: Sequence[NodesOfJob]) -> NodeSplit:
    """Says who caused the nodes that ran no try of ours. `jobs` are in queue order.

    Other clients' work and `minNodes` are charged to the pool. Next come the jobs that wait for nodes, and then the
    jobs that have just stopped using theirs. The rest, such as the unfilled part of a node, is divided in proportion
    to the nodes that each job holds.
    """
    busy = sum(job.busy for job in jobs)
    left = max(0.0, nodes - busy)
    pools_own = min(left, max(foreign_nodes, min_nodes - busy))
    left -= pools_own
    idle = []
    for job in jobs:
        awaited = min(left, max(0.0, job.wanted - job.busy))
        idle.append(awaited)
        left -= awaited
    vacated = [max(0.0, job.held - job.busy - awaited) for job, awaited in zip(jobs, idle, strict=True)]
    still_there = min(left, sum(vacated))
    idle = _plus_shares(idle, still_there, vacated)
    left -= still_there
    held = [job.busy + unused for job, unused in zip(jobs, idle, strict=True)]
    if any(held):
        idle = _plus_shares(idle, left, held)
    else:
        pools_own += left
    weights = [unused + _WEIGHT_OF_BUSY_NODES * job.busy for job, unused in zip(jobs, idle, strict=True)]
    total = pools_own + sum(weights)
    held = [job.busy + unused for job, unused in zip(jobs, idle, strict=True)]
    if not total:
        return NodeSplit(held, 1.0, weights)
    return NodeSplit(held, pools_own / total, [weight / total for weight in weights])


def _plus_shares(values: list[float], amount: float, weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    if not total:
        return values
    return [value + amount * weight / total for value, weight in zip(values, weights, strict=True)]
