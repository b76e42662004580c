"""The main part of a pass, which matches tasks to nodes: observe, charge, plan, assign, save, converge."""

from collections.abc import Sequence

from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.backends.accounts import run_concurrently
from poolkeeper.backends.protocol import Backend
from poolkeeper.controller.host import PoolHost
from poolkeeper.controller.loop_context import LoopContext
from poolkeeper.controller.pool_account import PoolAccount
from poolkeeper.controller.pool_queue import PoolQueue
from poolkeeper.controller.price_watch import PriceWatch
from poolkeeper.controller.tracked_pool import TrackedPool
from poolkeeper.controller.work_queue import WorkQueue
from poolkeeper.jobs.admission import Admission, is_under_way
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import Assignment
from poolkeeper.planning.autoscaling import Scaler, Target
from poolkeeper.planning.boot_times import BootTimes
from poolkeeper.planning.observation import Observation
from poolkeeper.planning.slot_divider import SlotDivider
from poolkeeper.planning.snapshot import NodeNeed, PoolCapacity


class PoolReconciler:
    """Decides in each pass how many nodes one pool needs and which tasks it runs, and has the backend apply that."""

    def __init__(
        self,
        tracked: TrackedPool,
        pool: Pool,
        pool_queue: PoolQueue,
        host: PoolHost,
        work_queue: WorkQueue,
        prices: PriceWatch,
        shared: LoopContext,
    ) -> None:
        context = shared.context
        self._plans = shared.plans
        self._sharing = shared.sharing.of(pool.namespace)
        self._boot_times = BootTimes()
        self._account = PoolAccount(tracked, pool, pool_queue, self._sharing.meter, context)
        self._tracked = tracked
        self._pool = pool
        self._pool_queue = pool_queue
        self._host = host
        self._work_queue = work_queue
        self._prices = prices
        self._clock = context.clock
        self.scaler = Scaler(pool.status, context.pace)
        self._admission = Admission()
        self.seen: Observation | None = None
        self.target: Target | None = None
        self._stale: set[str] = set()

    async def reconcile(self, backend: Backend) -> Cause | None:
        """Returns the cause of any error that did not end the pass."""
        pool = self._pool
        host = self._host
        tracked = self._tracked
        pool.node = await backend.node_size()
        self._admit(backend)
        seen = await backend.observe(list(host.snapshots()))
        self.seen = seen
        # Only now may an adopted pool's size be known, or a new size be in force.
        self._prices.update()
        if pool.traits.boots:
            boot_seconds = self._boot_times.record(seen.nodes, self._clock.steady())
            if boot_seconds:
                pool.status.boot_seconds = boot_seconds
        may_act = not pool.deleting or (
            not tracked.gone and any(is_under_way(job, pool.name) for job in self._pool_queue.live)
        )
        if not (pool.deleting or pool.only_watches):
            await tracked.add_finalizer()

        # Nothing is awaited from here until the tasks are assigned, so the jobs' snapshots still hold then.
        self._admit(backend)
        self._account.update(seen)
        self._sharing.publish(self._pool_queue, pool, seen)
        need = self._publish(seen)
        snapshots = list(host.snapshots())
        planned_slots = self._planned_slots()
        target = self.scaler.decide(pool, seen, snapshots, self._clock.now(), need)
        self.target = target
        tracked.record_target(pool, seen, target)
        problem = host.credentials.missing or seen.problem or target.rule_error
        if not may_act or host.credentials.missing:
            return problem
        if self._sharing.has_several_owners or pool.traits.has_shared_queue:
            self._sharing.set_fair_slots(self._pool_queue, pool, seen, self._nodes_to_share(seen, target))
            snapshots = list(host.snapshots())
        assignments = backend.plan(snapshots, target)
        for assignment in assignments:
            host.assign(assignment)

        saved: list[Assignment] = []
        save_error = None
        if assignments:
            saved, save_error = await self._save(assignments)
            snapshots = list(host.snapshots())
        applied = await backend.converge(snapshots, saved, target)
        tracked.record_applied(pool, applied.nodes, backend.conditions)
        if (applied.nodes or 0) <= target.nodes:
            # Slots that this pool has given up are now free for the others.
            for divider, slots in planned_slots:
                divider.record_applied(pool.name, slots)
        if applied.nodes is not None and pool.spec.scaling.mode == "Active":
            self.scaler.record_applied(applied.nodes)
        return problem or applied.problem or save_error

    def _nodes_to_share(self, seen: Observation, target: Target) -> float:
        """While the cloud holds nodes back, only the next one is counted on."""
        nodes = max(1, target.nodes)
        if self._pool.spec.scaling.formula:
            # A user's formula sizes the pool by its queue, which fair slots must not keep short.
            nodes = self._pool.spec.node_limit
        elif seen.nodes.usable and (seen.spot_missing or self._tracked.holds(ConditionType.QUOTA_BLOCKED)):
            nodes = min(nodes, seen.nodes.usable + seen.nodes.booting + 1)
        return max(1.0, nodes - seen.foreign_nodes)

    def _admit(self, backend: Backend) -> None:
        pool_queue = self._pool_queue
        # A backend can say what it supports only once it has looked at its pool.
        check = backend.check if self.seen and not self._prices.is_awaited else lambda _: None
        screening = self._admission.screen(pool_queue.live, self._pool, check, closing=self._tracked.gone)
        if screening.ranks_changed:
            pool_queue.rank_again()
        for job, warnings in screening.warnings.items():
            for warning in warnings:
                self._host.event(warning, job.ref)
        self._mark_stale_jobs()

    def _mark_stale_jobs(self) -> None:
        """A job is stale while a call about it is running, or its tasks can't be read."""
        pool_queue = self._pool_queue
        stale = self._work_queue.stale
        for uid in stale | self._stale:
            if (tracked := pool_queue.all.get(uid)) and tracked.job:
                pool_state = tracked.job.pool_states[pool_queue.name]
                pool_state.stale = uid in stale
                pool_state.snapshot = None
        self._stale = stale

    async def _save(self, assignments: Sequence[Assignment]) -> tuple[list[Assignment], Cause | None]:
        """Returns the assignments that are now stored in the cluster, and why the others aren't."""
        failures: dict[str, Cause] = {}

        async def save(assignment: Assignment) -> None:
            try:
                await self._host.persist(assignment.job)
            except Problem as problem:
                failures[assignment.job.uid] = problem.cause

        await run_concurrently(map(save, assignments))
        cause = next((cause for cause in failures.values() if cause.reason is not Reason.DELETING), None)
        return [assignment for assignment in assignments if assignment.job.uid not in failures], cause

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
        return self._plans.publish(self._pool_queue, capacity)

    def _planned_slots(self) -> list[tuple[SlotDivider, int]]:
        """The slots that the target is based on. Another pool's pass may plan again before the target is applied."""
        pool_queue = self._pool_queue
        planned = []
        for job in pool_queue.live:
            if len(job.pool_states) > 1:
                divider = pool_queue.all[job.ref.uid].planner_memory().divider
                if divider:
                    planned.append((divider, job.snapshot(self._pool).slots))
        return planned
