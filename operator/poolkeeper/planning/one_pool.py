"""Plans a job with one pool. Nothing needs dividing, so the pool's own fallback buys what the deadline lacks."""

from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning import spot_odds
from poolkeeper.planning.deadlines import Demand, NodeLimits
from poolkeeper.planning.earlier_jobs import EarlierJobs, JobDemandInPool, PoolTotals
from poolkeeper.planning.observation import round_down, whole_nodes
from poolkeeper.planning.pace import Pace
from poolkeeper.planning.projections import Projections
from poolkeeper.planning.shared_pools import WorkAhead
from poolkeeper.planning.snapshot import JobBudget, QueuedJob


class OnePoolPlanner:
    """Raises the pool's need to what a job's deadline asks, and reserves the job's nodes."""

    def __init__(self, earlier: EarlierJobs, projections: Projections, pace: Pace) -> None:
        self._earlier = earlier
        self._shared = earlier.shared
        self._projections = projections
        self._pace = pace

    def plan(
        self, position: int, job: QueuedJob, snapshot: JobSnapshot, in_pool: JobDemandInPool, budget: JobBudget | None
    ) -> None:
        totals = in_pool.totals
        if self._projections.may_renew(position) and (
            not totals.is_full or self._projections.is_expired(position, job) or snapshot.running
        ):
            limits = self._node_limits(
                totals, in_pool.tasks_per_node, self._earlier.work_ahead(snapshot, in_pool.pool_name)
            )
            self._projections.current(position, job, snapshot, limits, budget)
        if job.deadline and job.memory.projection:
            demand = job.memory.projection.demand
            in_pool.deadline_nodes = demand.nodes
            nodes_ahead = self._earlier.work_ahead(snapshot, in_pool.pool_name).nodes
            usable = whole_nodes(nodes_ahead + snapshot.slots / in_pool.tasks_per_node)
            spot_nodes = totals.capacity.seen.nodes.spot
            if (unusable := round_down(totals.spot_only_nodes - spot_nodes.usable - spot_nodes.booting)) > 0:
                usable = max(0, usable - unusable)
                demand = demand._replace(nodes=min(demand.nodes, usable))
            if demand.nodes and (for_sample := round_down(totals.sample_nodes)):
                demand = _beside_sample(demand, for_sample, totals.node_limit)
                usable += for_sample
            self._add_need(totals, snapshot, demand, usable)
        if not totals.is_full and (snapshot.slots or snapshot.running):
            self._reserve_nodes(totals, job, snapshot)

    def _reserve_nodes(self, totals: PoolTotals, job: QueuedJob, snapshot: JobSnapshot) -> None:
        seen = totals.capacity.seen
        slots = max(snapshot.slots, len(snapshot.running))
        slots = min(slots, self._shared.fair_slots.get(snapshot.job.uid, slots))
        nodes = seen.packing.nodes_for(snapshot.task.base_request, slots)
        on_spot = min(nodes, max(0.0, seen.nodes.spot.usable + seen.nodes.spot.booting - totals.spot_nodes))
        on_dedicated = min(nodes - on_spot, max(0.0, seen.nodes.dedicated.working - totals.dedicated_nodes))
        totals.reserved_nodes += nodes
        totals.reserved_by_one_pool_jobs += nodes
        totals.spot_nodes += on_spot
        totals.dedicated_nodes += on_dedicated
        if job.memory.sample_slots:
            totals.sample_nodes += nodes

    def _node_limits(self, totals: PoolTotals, tasks_per_node: int, ahead: WorkAhead) -> NodeLimits:
        capacity = totals.capacity
        pool = capacity.pool
        seen = capacity.seen
        spec = pool.spec
        boot = self._pace.boot_in(pool.status)
        spot = seen.nodes.spot.usable + seen.nodes.spot.booting if seen.spot_missing else spec.node_limit
        available = min(spec.node_limit, spot + spec.dedicated_limit)
        for_deadlines = spec.spot.fallback == "ForDeadlines"
        return NodeLimits(
            per_node=tasks_per_node,
            nodes=spec.node_limit,
            dedicated=spec.dedicated_limit,
            bought=capacity.fallback_nodes + whole_nodes(totals.fallback_nodes),
            available=available,
            available_without_buying=spot if for_deadlines else available,
            may_buy=for_deadlines and spec.dedicated_limit > 0,
            spot_price=spot_odds.spot_price(spec),
            reaction=2 * self._pace.reaction,
            boot=boot,
            start_up=boot if pool.traits.boots and not seen.nodes.usable else 0,
            wave_seconds=seen.wave_seconds,
            short_for=capacity.spot_short_for,
            node_seconds_ahead=ahead.node_seconds,
            nodes_ahead=ahead.nodes,
        )

    def _add_need(self, totals: PoolTotals, snapshot: JobSnapshot, demand: Demand, usable: int) -> None:
        """Raise the pool's need to a job's demand. `usable` is how many nodes the job and the earlier jobs can use."""
        spot_nodes = totals.capacity.seen.nodes.spot
        need = totals.need
        bought = whole_nodes(totals.fallback_nodes)
        need.nodes = max(need.nodes, demand.nodes - bought)
        need.needs_every_node |= demand.needs_every_node
        max_nodes = min(usable, totals.node_limit)
        if demand.spot < max_nodes:
            # Tasks that already run on spot stay there, so nodes bought for them would stand idle.
            on_spot = spot_nodes.usable + spot_nodes.draining if snapshot.running else 0
            dedicated = min(demand.nodes - int(demand.spot), usable - on_spot, totals.dedicated_limit)
            need.dedicated = max(need.dedicated, dedicated - bought)
            barred = min(max_nodes - int(demand.spot), totals.dedicated_limit)
            need.barred_from_spot = max(need.barred_from_spot, barred - bought)


def _beside_sample(demand: Demand, sample_nodes: int, node_limit: int) -> Demand:
    """Add the nodes that another job's sample holds. If only the node that probes for spot is left, it is bought."""
    needs_every_node = demand.needs_every_node or node_limit - sample_nodes <= 1
    return Demand(min(demand.nodes + sample_nodes, node_limit), demand.spot, needs_every_node)
