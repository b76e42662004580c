"""Reconciles the Batch pool behind one ElasticPool."""

import math

from poolkeeper.api.azure import AzureSpec
from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.api.pool_status import AzureStatus, PoolNodes
from poolkeeper.api.units import Resources
from poolkeeper.backends.azure import ownership, pool_body, pool_state, provisioning, sizing, storage
from poolkeeper.backends.azure.account import Api
from poolkeeper.backends.azure.autoscale import DeadNodes, DesiredFormula, FormulaBuilder, formula_fault
from poolkeeper.backends.azure.boot_failures import BootFailures
from poolkeeper.backends.azure.capacities import Capacities
from poolkeeper.backends.azure.health import Health
from poolkeeper.backends.azure.pool_body import Secrets
from poolkeeper.backends.azure.provisioning import PoolProvisioner
from poolkeeper.backends.azure.quarantine import Quarantine
from poolkeeper.backends.azure.queue import Queue
from poolkeeper.backends.azure.scaler import PoolScaler
from poolkeeper.backends.azure.watchdog import Watchdog
from poolkeeper.backends.azure.wire import Json
from poolkeeper.backends.protocol import Host
from poolkeeper.backends.provider import Context
from poolkeeper.formula.generate import SIGNATURE
from poolkeeper.jobs.pool import Pool
from poolkeeper.planning.autoscaling import Target


class ManagedPool:
    """Reads a Batch pool in each pass, and chooses the one change that the pool needs next."""

    def __init__(self, pool: Pool, host: Host, context: Context) -> None:
        pace = context.pace
        self._pool = pool
        self._host = host
        self._pace = pace
        self._clock = context.clock
        self.id = pool_body.pool_id(pool, self.azure)
        self.status = pool.status.azure = pool.status.azure or AzureStatus()
        self.scaler = PoolScaler(self.id, self.status, host, context)
        self.provisioner = PoolProvisioner(pool, self.status, self.scaler, host, context)
        self.quarantine = Quarantine(pool, self.id, self.status, host, context)
        self.capacities = Capacities(self.id, pace)
        self._adviser = FormulaBuilder(pace)
        self._dead = DeadNodes(pace)
        self._has_sent_formula = False
        # In Observe mode, the last formula that Azure evaluated without applying it.
        self._previewed = ""
        self._previewed_at = float("-inf")
        # The Batch pool as it was last read. None if it doesn't exist.
        self.actual: Json | None = None
        self._read_at = 0.0
        self.nodes = PoolNodes()
        self.health = Health(self.status, context)
        self._watchdog = Watchdog(self.scaler, self.health, host, pace)
        self._boot_failures = BootFailures(pace)
        # True while the pool is being emptied to change its nodes' settings, which is done only if no node is of use.
        self.is_emptying = False
        # The most nodes that a pool of dedicated nodes may have, while namespaces contend for the account's quota.
        self.quota_share: int | None = None

    @property
    def azure(self) -> AzureSpec:
        assert self._pool.spec.azure
        return self._pool.spec.azure

    @property
    def conditions(self) -> dict[ConditionType, Cause]:
        if cause := self.quarantine.cause:
            return {ConditionType.NODES_UNHEALTHY: cause} | self.health.conditions
        return self.health.conditions

    @property
    def node(self) -> Resources:
        return self._pool.node

    @property
    def lacks_storage(self) -> bool:
        spec = self._pool.spec
        return bool(spec.storage and self.actual and not storage.on_nodes(spec, self.actual))

    @property
    def slots(self) -> int:
        if self.actual:
            return int(self.actual.get("taskSlotsPerNode", 1))
        return pool_body.slots_per_node(self.azure, self._pool.node.cores)

    @property
    def takes_tasks(self) -> bool:
        return self.is_set_up and not self.is_emptying

    @property
    def is_set_up(self) -> bool:
        """A pool from Resource Manager lacks its settings at first, and has autoscale off until it has them."""
        return bool(self.actual and ownership.owner(self.actual) == self._pool.uid and self.status.formula)

    @property
    def steady_since(self) -> float:
        """A pool that is being resized, or has gone, may have changed at any time."""
        if self.actual and pool_state.is_steady(self.actual):
            return pool_state.allocation_changed_at(self.actual)
        return math.inf

    @property
    def spot_missing(self) -> int:
        return self._adviser.spot_missing(self._pool.spec, self.nodes)

    @property
    def asked_nodes(self) -> int:
        mode = self._pool.spec.scaling.mode
        if mode == "Observe":
            return 0
        if (advice := self._adviser.applied) and mode == "Active":
            return advice.asked_nodes
        return max(0, pool_state.target_nodes(self.actual or {}) - self.nodes.spot.preempted)

    async def fetch(self, api: Api) -> Json | None:
        self.actual = await api.client.get_pool(self.id)
        return self.actual

    async def observe(self, api: Api) -> None:
        listing = await api.pools()
        actual = self.actual = listing.snapshot.pools.get(self.id.lower())
        self._read_at = listing.asked_at_time
        if actual is None or listing.asked_at <= self.scaler.changed_at:
            actual = await self.fetch(api)
        counts = listing.snapshot.nodes.get(self.id.lower()) if actual else None
        self.nodes = counts or PoolNodes()
        self.capacities.record_pool(actual or {}, self._clock.now())
        if actual is None:
            self.health.forget_pool()
            self.quarantine.forget_nodes()
            if self.azure.pool_id:
                raise Problem(
                    Reason.CLOUD_POOL_NOT_FOUND,
                    f"the account has no pool {self.id}; "
                    "adopted pools are never created, so create it or correct azure.poolId",
                )
        sizing.record_vm_size(self._pool, self.status, actual["vmSize"] if actual else None)
        self.health.set(ConditionType.OVERBOOKED, sizing.why_overbooked(self._pool, self.status))
        if actual is None:
            return
        watching = self._pool.spec.scaling.mode == "Observe"
        now = self._clock.now()
        if not watching:
            ownership.refuse_if_taken(actual, self._pool)
        if actual["state"].lower() == "deleting" and not self._pool.deleting:
            raise Problem(Reason.CLOUD_UNAVAILABLE, f"someone is deleting Batch pool {self.id}")
        self.status.pool_id = self.id
        self.health.record_resize(actual)
        if actual.get("autoScaleRun") and not watching:
            self.health.record_evaluation(actual["autoScaleRun"])
        self._boot_failures.record(self._pool.spec, self.nodes, now)
        held_back = self._boot_failures.most_nodes(now) is not None
        await self.health.record_nodes(api, self.id, self.nodes, self._pool.status.target_nodes, held_back)
        await self.quarantine.observe(api, self.nodes, pool_state.is_steady(actual))

    async def scale(self, api: Api, secrets: Secrets, target: Target, queue: Queue) -> None:
        spec = self._pool.spec
        status = self.status
        actual = self.actual
        now = self._clock.now()
        if spec.scaling.mode == "Active" and actual and self._has_sent_formula:
            await self._watchdog.watch(api, actual, queue, self._read_at)
        else:
            self.health.set(ConditionType.AUTOSCALE_STALLED, None)
            self.health.set(ConditionType.UNRUNNABLE_TASKS, None)
        wanted = self.provisioner.wanted(secrets)
        # No job starts without the storage, so nodes that lack it would idle for ever under minNodes.
        is_of_use = queue.running or ((self.nodes.usable or self.nodes.booting) and not self.lacks_storage)
        self.is_emptying = bool(wanted and actual and not is_of_use and self._nodes_differ(wanted, actual))
        self._adviser.unrunnable_tasks = max(queue.too_large, self._watchdog.miscounted_tasks)
        limits = (0 if self.is_emptying else None, self._boot_failures.most_nodes(now), self.quota_share)
        self._adviser.most_nodes = min((limit for limit in limits if limit is not None), default=None)
        desired = self._adviser.propose(spec, self.slots, target, queue.slots_per_task, now)
        fault = formula_fault(desired.formula) if spec.scaling.formula else None
        if actual and status.removing_nodes and status.formula and (fault or spec.scaling.mode == "Observe"):
            # Autoscale was switched off to remove nodes, and no new formula will switch it on, so resend the last one.
            await self.scaler.send(api, actual, status.formula)
        elif fault:
            raise Problem(Reason.INVALID_FORMULA, fault)
        elif spec.scaling.mode == "Observe":
            await self._preview(api, desired)
        elif actual is None:
            await self._create(api, wanted, desired)
        elif await self._reconcile_settings(api, actual, wanted, queue):
            must_wait = await self._repair(api, actual, desired, queue)
            if not must_wait:
                await self._send_formula(api, actual, desired)
                await self.provisioner.mark_installation(api, actual)

    def _nodes_differ(self, wanted: Json, actual: Json) -> bool:
        return provisioning.node_settings_differ(wanted, actual) or self.lacks_storage

    async def _preview(self, api: Api, desired: DesiredFormula) -> None:
        self.status.formula = desired.formula
        self._adviser.applied = desired.advice
        interval = self._pace.boot if self._previewed == desired.formula else self._pace.formula_spacing
        if self._clock.steady() - self._previewed_at > interval and self.actual and self.actual.get("enableAutoScale"):
            self._previewed = desired.formula
            self._previewed_at = self._clock.steady()
            if run := await api.client.evaluate_autoscale(self.id, desired.formula):
                self.health.record_evaluation(run)

    async def _create(self, api: Api, wanted: Json, desired: DesiredFormula) -> None:
        await self.provisioner.create(api, wanted, desired.formula)
        if not self.azure.identity:
            self.status.formula = desired.formula
            self._adviser.applied = desired.advice

    async def _reconcile_settings(self, api: Api, actual: Json, wanted: Json, queue: Queue) -> bool:
        """Adopt the Batch pool, or update its settings. False if that changed the pool, which must be read again."""
        if self.azure.pool_id:
            if ownership.owner(actual):
                return True
            await self.provisioner.adopt(api, actual)
            return False
        nodes_differ = self._nodes_differ(wanted, actual)
        # Our queued tasks were sized for the present slots, so they must be gone too.
        empty = pool_state.is_empty(actual) and not queue.ours
        self.health.record_update_pending(nodes_differ and not empty)
        if nodes_differ and empty:
            self.is_emptying = True
            await self.provisioner.update_node_settings(api, wanted, actual)
        elif provisioning.live_settings_differ(wanted, actual) and not self.status.removing_nodes:
            await self.provisioner.update_live_settings(api, wanted, actual)
        else:
            return True
        return False

    async def _repair(self, api: Api, actual: Json, desired: DesiredFormula, queue: Queue) -> bool:
        """Remove dead and sick nodes, or restart autoscale. True if the formula has to wait for that."""
        spec = self._pool.spec
        now = self._clock.now()
        in_force = pool_state.formula(actual)
        formula_waits = not pool_state.same_formula(in_force, desired.formula)
        at_quota = ConditionType.QUOTA_BLOCKED in self.health.conditions
        dead_due = self._dead.are_due(self.nodes, now, formula_waits, at_quota)
        if spec.scaling.mode != "Active":
            return False
        if in_force is None:
            # A user's formula can't be told to buy nothing, so autoscale stays off while the pool has no nodes.
            return bool(spec.scaling.formula) and self._boot_failures.most_nodes(now) == 0
        if not dead_due and (sick := self.quarantine.removable):
            if await self.scaler.remove_sick_nodes(api, actual, sick):
                self.quarantine.record_removed(sick)
            return True
        if not dead_due:
            return self._has_sent_formula and await self._watchdog.repair(api, actual, queue, now)
        if (states := await self.scaler.remove_dead_nodes(api, actual)) is not None:
            self._dead.removed()
            self._adviser.nodes_removed(now)
            if states - {"preempted"}:
                self._boot_failures.removed(now)
        return True

    async def _send_formula(self, api: Api, actual: Json, desired: DesiredFormula) -> None:
        status = self.status
        in_force = pool_state.formula(actual)
        sent = (status.formula, desired.formula)
        was_sent = any(pool_state.same_formula(in_force, formula) for formula in sent)
        ours = was_sent or (in_force or "").startswith(SIGNATURE)
        drifted = self._has_sent_formula and not ours and not status.removing_nodes
        if await self.scaler.send(api, actual, desired.formula):
            status.formula = desired.formula
            self._adviser.applied = desired.advice
            self._has_sent_formula = True
            if drifted:
                self._host.event(
                    Cause(
                        Reason.DRIFT_REPAIRED,
                        "someone changed the pool's autoscaling in Azure, and the operator restored it; "
                        "edit the ElasticPool instead",
                    )
                )
