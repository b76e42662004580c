"""The first half of a pass, which matches work and nodes: observe, charge, plan, claim, save, converge."""

from collections.abc import Sequence

from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.backends.accounts import each
from poolkeeper.backends.kind import Ports
from poolkeeper.backends.protocol import Backend
from poolkeeper.controller.errands import Errands
from poolkeeper.controller.host import PoolHost
from poolkeeper.controller.plans import Plans
from poolkeeper.controller.pool_account import PoolAccount
from poolkeeper.controller.roster import Roster
from poolkeeper.controller.tracked_pool import TrackedPool
from poolkeeper.jobs.allotment import Allotter, is_under_way
from poolkeeper.jobs.offer import Claim
from poolkeeper.jobs.pool import Pool
from poolkeeper.planning.autoscaling import Scaler, Target
from poolkeeper.planning.boot_times import BootTimes
from poolkeeper.planning.observation import Observation
from poolkeeper.planning.slot_divider import SlotDivider
from poolkeeper.planning.snapshot import NodeNeed, PoolCapacity


class Balancer:
    def __init__(
        self,
        tracked: TrackedPool,
        pool: Pool,
        roster: Roster,
        host: PoolHost,
        errands: Errands,
        plans: Plans,
        ports: Ports,
    ) -> None:
        self._plans = plans
        self._boot_times = BootTimes()
        self._account = PoolAccount(tracked, pool, roster, ports)
        self._tracked, self._pool, self._roster, self._host, self._errands = tracked, pool, roster, host, errands
        self._clock = ports.clock
        self.scaler, self._allotter = Scaler(pool.status, ports.pace), Allotter()
        self.seen: Observation | None = None
        self.target: Target | None = None
        self._stale: set[str] = set()

    async def balance(self, backend: Backend) -> Cause | None:
        """Returns what went wrong without ending the pass."""
        pool, host, tracked = self._pool, self._host, self._tracked
        pool.node = await backend.node_size()
        self._allot(backend)
        seen = self.seen = await backend.observe(list(host.offers()))
        if pool.traits.boots:
            pool.status.boot_seconds = (
                self._boot_times.note(seen.nodes, self._clock.steady()) or pool.status.boot_seconds
            )
        acts = not pool.deleting or (
            not tracked.gone and any(is_under_way(job, pool.name) for job in self._roster.live)
        )
        if not (pool.deleting or pool.only_watches):
            await tracked.claim()

        # Nothing is awaited from here until the claims are granted, so the offers are still true by then.
        self._allot(backend)
        self._account.update(seen)
        need = self._publish(seen)
        offers = list(host.offers())
        planned_slots = self._planned_slots()
        target = self.target = self.scaler.decide(pool, seen, offers, self._clock.now(), need)
        tracked.note_target(pool, seen, target)
        problem = host.credentials.missing or seen.problem or target.rule_error
        if not acts or host.credentials.missing:
            return problem
        claims = backend.plan(offers, target)
        for claim in claims:
            host.grant(claim)

        saved, unsaved_because = await self._save(claims) if claims else ([], None)
        applied = await backend.converge(list(host.offers()) if claims else offers, saved, target)
        tracked.note_applied(pool, applied.nodes, backend.conditions)
        if (applied.nodes or 0) <= target.nodes:
            # Slots that this pool has given up are now free for the others.
            for divider, slots in planned_slots:
                divider.record_applied(pool.name, slots)
        if applied.nodes is not None and pool.spec.scaling.mode == "Active":
            self.scaler.note_applied(applied.nodes)
        return problem or applied.problem or unsaved_because

    def _allot(self, backend: Backend) -> None:
        roster = self._roster
        # A backend can say what it supports only once it has looked at its pool.
        check = backend.check if self.seen else lambda _: None
        screening = self._allotter.screen(roster.live, self._pool, check, closing=self._tracked.gone)
        if screening.ranks_changed:
            roster.rank_again()
        for job, warnings in screening.warnings.items():
            for warning in warnings:
                self._host.event(warning, job.ref)
        stale = self._errands.stale
        for uid in stale | self._stale:
            if (tracked := roster.all.get(uid)) and tracked.job:
                seat = tracked.job.seats[roster.name]
                seat.stale, seat.offer = uid in stale, None
        self._stale = stale

    async def _save(self, claims: Sequence[Claim]) -> tuple[list[Claim], Cause | None]:
        """The claims that are in the cluster now, and why the others aren't."""
        failures: dict[str, Cause] = {}

        async def save(claim: Claim) -> None:
            try:
                await self._host.secure(claim.job)
            except Problem as problem:
                failures[claim.job.uid] = problem.cause

        await each(map(save, claims))
        cause = next((cause for cause in failures.values() if cause.reason is not Reason.DELETING), None)
        return [claim for claim in claims if claim.job.uid not in failures], cause

    def _publish(self, seen: Observation) -> NodeNeed:
        fallback = self.scaler.fallback
        capacity = PoolCapacity(
            pool=self._pool,
            seen=seen,
            fallback_nodes=fallback.dedicated,
            spot_short_for=fallback.short_for(self._clock.now()),
            has_unhealthy_nodes=self._tracked.holds(ConditionType.NODES_UNHEALTHY),
            nodes_by_job=self._account.nodes_by_job,
        )
        return self._plans.publish(self._roster, capacity)

    def _planned_slots(self) -> list[tuple[SlotDivider, int]]:
        """As the target is made from them. Another pool's pass may plan again before it has been applied."""
        roster = self._roster
        with_several = (job for job in roster.live if len(job.seats) > 1)
        dividers = ((roster.all[job.ref.uid].planner_memory().divider, job) for job in with_several)
        return [(divider, job.offer(self._pool).slots) for divider, job in dividers if divider]
