"""Tells a pool how much it may run of the jobs that have other pools, or a cap on their cost."""

from collections.abc import Callable

from poolkeeper.api.conditions import Cause, ConditionType, Reason
from poolkeeper.backends.kind import Ports
from poolkeeper.controller.roster import Roster
from poolkeeper.controller.tracked_job import TrackedJob
from poolkeeper.controller.tracked_pool import TrackedPool
from poolkeeper.jobs.job import Job
from poolkeeper.jobs.offer import Offer
from poolkeeper.jobs.offering import whole_offer
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.tries import price_of
from poolkeeper.planning import cap
from poolkeeper.planning.observation import Observation
from poolkeeper.planning.outlooks import outlook_of
from poolkeeper.planning.spread import Spread


class Rationing:
    def __init__(
        self, tracked: TrackedPool, pool: Pool, roster: Roster, ports: Ports, wake: Callable[[str], None]
    ) -> None:
        """`wake` takes the name of another pool."""
        self._tracked, self._pool, self._roster, self._wake = tracked, pool, roster, wake
        self._pace, self._clock = ports.pace, ports.clock
        # The lanes that each job had when this pass made its plan.
        self._planned: dict[Spread, int] = {}
        self.is_active = False

    def review(self, seen: Observation) -> None:
        pool, jobs, self._planned = self._pool, self._roster.live, {}
        self.is_active = self._roster.has_rationed_jobs
        nodes_ahead = 0.0
        for job in jobs if self.is_active else ():
            tracked = self._roster.all[job.ref.uid]
            if job.spec.max_cost is not None:
                self._review_cap(tracked, job, job.spec.max_cost)
            # After a restart it keeps what it has until its inputs have been read.
            if job.spec.is_spread and (job.task.inputs or job.over):
                self._divide(tracked, job, seen, nodes_ahead)
            offer = job.offer(pool)
            nodes_ahead += seen.packing.nodes_for(offer.task.base_request, max(offer.lanes, len(offer.running)))

    def settle(self) -> None:
        """The backend has taken this pass's target, so lanes that were given up are free for other pools."""
        for spread, lanes in self._planned.items():
            spread.settle(self._pool.name, lanes)

    def _divide(self, tracked: TrackedJob, job: Job, seen: Observation, nodes_ahead: float) -> None:
        pool, seat = self._pool, job.seats[self._pool.name]
        spread = tracked.spread = tracked.spread or Spread(list(job.seats), self._pace)
        held = {name: len(job.held_in(name)) for name in job.seats}
        for name in tracked.unusable_pools:
            spread.rule_out(name)
        cannot_pay = job.spec.max_cost is not None and job.funds.tasks_at(seat.task_cost) + held[pool.name] < 1
        if seat.obstacle or pool.only_watches or pool.name in tracked.unusable_pools or cannot_pay:
            spread.rule_out(pool.name)
        else:
            is_held_up = bool(seat.backend_wait or seat.stale or self._tracked.holds(ConditionType.NODES_UNHEALTHY))
            spread.see(pool.name, outlook_of(pool, seen, job.offer(pool), nodes_ahead, is_held_up), held[pool.name])
        is_due = spread.is_due(now := self._clock.now()) or seat.portion is None
        for name, portion in spread.divide(_affordable_part(job), held, now).items() if is_due else ():
            other = job.seats[name]
            # A pool that has yet to be seen keeps what it holds.
            if portion != other.portion and (other is seat or other.portion is not None):
                other.portion, other.offer = portion, None
                if other is not seat:
                    self._wake(name)
        self._planned[spread] = job.offer(pool).lanes

    def _review_cap(self, tracked: TrackedJob, job: Job, most: float) -> None:
        whole, now = whole_offer(job), self._clock.now()
        seconds = cap.expected_duration(whole, now).mean
        seats = [(seat, seat.pool) for seat in job.seats.values() if seat.pool and seat.pool.node.cpu]
        seats = [
            (seat, pool) for seat, pool in seats if pool is self._pool or not seat.obstacle or job.held_in(seat.name)
        ]
        commitments = [
            cap.Commitment(self._rates(pool, whole, seconds), len(job.held_in(seat.name)), job.running_in(seat.name))
            for seat, pool in seats
        ]
        review = cap.review(whole, most, seconds, commitments, now)
        for (seat, _), cost in zip(seats, review.task_costs, strict=True):
            if cost != seat.task_cost:
                seat.task_cost, seat.offer = cost, None
        job.set_funds(review.funds)
        tracked.cap_wait = None
        usable = [seat for seat, _ in seats if not seat.obstacle]
        if job.ready and not job.submitted and usable and all(job.funds.tasks_at(s.task_cost) < 1 for s in usable):
            spent = sum(whole.usage.spend.values())
            figures = (
                f"{spent:.4g} of maxCost {most:g} is spent, and finishing should take {review.cost_to_finish:.4g} more"
            )
            tracked.cap_wait = Cause(Reason.MAX_COST_REACHED, f"{figures}; raise maxCost to go on")

    def _rates(self, pool: Pool, whole: Offer, seconds: float) -> cap.Rates:
        spec, status, request = pool.spec, pool.status, whole.task.base_request
        cheapest, dedicated = ((price_of(pool, request, on_spot) or 0.0) / 3600 for on_spot in (spec.on_spot, False))
        has_dedicated = status.target_dedicated_nodes or (status.nodes and status.nodes.dedicated.billed)
        expected = max(cheapest, dedicated) if has_dedicated or spec.spot.fallback == "WhenShort" else cheapest
        dedicated = dedicated if spec.dedicated_limit else cheapest
        if not pool.traits.bills_jobs:
            return cap.Rates(expected, cheapest, dedicated)
        # Each wave pays for a boot.
        overhead = self._pace.boot_in(status) * min(1.0, 2 * seconds / self._pace.wave)
        return cap.Rates(expected, cheapest, dedicated, overhead, is_billed_live=True)


def _affordable_part(job: Job) -> Offer:
    """No pool should get nodes for tasks that the cap won't let start."""
    whole = whole_offer(job)
    if job.spec.max_cost is None:
        return whole
    more = max((job.funds.tasks_at(seat.task_cost) for seat in job.seats.values() if not seat.obstacle), default=0)
    return whole._replace(lanes=int(min(whole.lanes, max(len(whole.running), len(whole.submitted) + more))))
