"""The Batch pool behind one ElasticPool: created or adopted, kept as specified, and given back."""

import functools
import time

from azure.batch import models
from azure.core import MatchConditions

from poolkeeper.api.azure import AzureSpec
from poolkeeper.api.conditions import Cause, ConditionType, Problem, Reason
from poolkeeper.api.pool import AzureStatus, OriginalScaling, PoolNodes
from poolkeeper.backends.azure import pool_body, pool_state, provisioning
from poolkeeper.backends.azure.account import Api, Json, Snapshot
from poolkeeper.backends.azure.pool_body import OWNER, OWNER_NAME, Secrets
from poolkeeper.backends.azure.steering import Steering
from poolkeeper.backends.protocol import Host
from poolkeeper.formula import FormulaError, check
from poolkeeper.formula.generate import SIGNATURE, generate
from poolkeeper.scaling.autoscale import Adviser, DeadNodes, Proposal
from poolkeeper.scaling.pace import Pace
from poolkeeper.scaling.policy import Target
from poolkeeper.scheduling.pool import Pool

_NOT_EMPTY = Cause(
    Reason.POOL_NOT_EMPTY,
    "Azure changes VM size, image, slots, network and mounts only on a pool without nodes; they apply when it is empty",
)


@functools.lru_cache(maxsize=1024)
def _formula_fault(formula: str) -> str | None:
    try:
        check(formula)
    except FormulaError as error:
        return f"spec.scaling.formula: {error}"
    return None


class ManagedPool:
    def __init__(self, pool: Pool, host: Host, pace: Pace) -> None:
        self._pool, self._host, self._pace = pool, host, pace
        self.id = pool_body.pool_id(pool, self.azure)
        self._status = pool.status.azure = pool.status.azure or AzureStatus()
        self._steering = Steering(self.id, self._status, host, pace)
        self._adviser, self._dead = Adviser(pace), DeadNodes(pace)
        self._has_steered = False
        self._previewed = ("", float("-inf"))
        self._announced_cause_at = float("-inf")
        self.actual: Json | None = None
        self.nodes = PoolNodes()
        self.conditions: dict[ConditionType, Cause] = {}

    @property
    def azure(self) -> AzureSpec:
        assert self._pool.spec.azure
        return self._pool.spec.azure

    @property
    def slots(self) -> int:
        if self.actual:
            return int(self.actual.get("taskSlotsPerNode", 1))
        return pool_body.slots_per_node(self.azure, self._pool.node.cores)

    @property
    def takes_tasks(self) -> bool:
        """A pool from Resource Manager lacks its settings at first, and has autoscale off until it has them."""
        return bool(self.actual and self._owner == self._pool.uid and self._status.formula)

    @property
    def spot_missing(self) -> int:
        return self._adviser.spot_missing(self._pool.spec, self.nodes)

    @property
    def _owner(self) -> str | None:
        return pool_body.metadata(self.actual or {}).get(OWNER)

    async def _fetch(self, api: Api) -> Json | None:
        self.actual = await api.read("get_pool", api.client.get_pool(self.id))
        return self.actual

    async def observe(self, api: Api, snapshot: Snapshot) -> None:
        actual = self.actual = snapshot.pools.get(self.id.lower())
        if actual is None or api.account.snapshot.started < self._steering.changed_at:
            actual = await self._fetch(api)
        self.nodes = pool_state.nodes(snapshot.node_counts.get(self.id.lower(), {}) if actual else {})
        if actual is None:
            self.conditions.clear()
            if self.azure.pool_id:
                raise Problem(
                    Reason.CLOUD_POOL_NOT_FOUND, f"the account has no pool {self.id}; adopted pools are never created"
                )
            return
        if self._owner not in (None, self._pool.uid) and self._pool.spec.scaling.mode != "Observe":
            other = pool_body.metadata(actual).get(OWNER_NAME)
            advice = f"delete that one, or if it is gone, remove {OWNER} from the pool's metadata"
            raise Problem(Reason.OWNED_BY_ANOTHER, f"Batch pool {self.id} belongs to ElasticPool {other}; {advice}")
        if actual["state"].lower() == "deleting" and not self._pool.deleting:
            raise Problem(Reason.CLOUD_UNAVAILABLE, f"someone is deleting Batch pool {self.id}")
        self._status.pool_id = self.id
        await self._note_trouble(api, actual)

    async def _note_trouble(self, api: Api, actual: Json) -> None:
        conditions = self.conditions
        # Azure clears resize errors with each new try, though the shortage goes on.
        stopped = any(error.get("code", "").lower() == "resizestopped" for error in actual.get("resizeErrors") or [])
        if pool_state.is_steady(actual) and not stopped and not self._status.removing_nodes:
            conditions.pop(ConditionType.QUOTA_BLOCKED, None)
            conditions.pop(ConditionType.CAPACITY_SHORT, None)
        conditions |= pool_state.resize_trouble(actual)
        if self._pool.spec.scaling.mode != "Observe" and actual.get("autoScaleRun"):
            self._note_evaluation(actual["autoScaleRun"])
        if not self.nodes.spot.unusable + self.nodes.dedicated.unusable:
            if self.nodes.usable or not self._pool.status.target_nodes:
                conditions.pop(ConditionType.NODES_UNHEALTHY, None)
        elif time.monotonic() - self._announced_cause_at > self._pace.reaction:
            self._announced_cause_at = time.monotonic()
            for node in (await self._steering.dead_nodes(api, pool_state.BROKEN))[:1]:
                reason, message = pool_state.why_broken(node)
                conditions[ConditionType.NODES_UNHEALTHY] = Cause(reason, api.redact(message))

    def _note_evaluation(self, run: Json) -> None:
        new, old = pool_state.evaluation(run), self._status.evaluation
        # The same answer again isn't worth a write.
        if old is None or (new.results, new.error) != (old.results, old.error):
            self._status.evaluation = new
        self.conditions.pop(ConditionType.FORMULA_FAILING, None)
        if new.error:
            self.conditions[ConditionType.FORMULA_FAILING] = Cause(Reason.EVALUATION_FAILED, new.error)

    async def scale(self, api: Api, secrets: Secrets, target: Target, slots_per_task: float | None) -> int:
        spec, status, actual, now = self._pool.spec, self._status, self.actual, time.time()
        proposal = self._adviser.propose(spec, self.slots, target, slots_per_task, now)
        fault = _formula_fault(proposal.formula) if spec.scaling.formula else None
        if actual and status.removing_nodes and status.formula and (fault or spec.scaling.mode == "Observe"):
            await self._steering.send(api, actual, status.formula)
        elif fault:
            raise Problem(Reason.INVALID_FORMULA, fault)
        elif spec.scaling.mode == "Observe":
            await self._preview(api, proposal)
        elif actual is None:
            await self._create(api, secrets, proposal)
        elif await self._settle(api, actual, secrets):
            await self._steer(api, actual, proposal, now)
        if (advice := self._adviser.applied) and spec.scaling.mode == "Active":
            return advice.nodes
        return max(0, pool_state.target_nodes(actual or {}) - self.nodes.spot.preempted)

    async def _preview(self, api: Api, proposal: Proposal) -> None:
        self._status.formula, self._adviser.applied = proposal.formula, proposal.advice
        formula, at = self._previewed
        due = time.monotonic() - at > (self._pace.boot if formula == proposal.formula else self._pace.formula_spacing)
        # Azure evaluates without applying, but only for a pool that has autoscale on.
        if due and self.actual and self.actual.get("enableAutoScale"):
            self._previewed = (proposal.formula, time.monotonic())
            options = models.BatchPoolEvaluateAutoScaleOptions({"autoScaleFormula": proposal.formula})
            if run := await api.read("evaluate_pool_auto_scale", api.client.evaluate_pool_auto_scale(self.id, options)):
                self._note_evaluation(run)

    async def _create(self, api: Api, secrets: Secrets, proposal: Proposal) -> None:
        wanted = pool_body.build(self._pool, self.azure, secrets)
        try:
            await provisioning.create(api, self.azure, wanted, proposal.formula)
        finally:
            self._steering.note_change(formula_sent=True)
        if self._status.pool_id:
            self._host.event(Cause(Reason.DRIFT_REPAIRED, f"Batch pool {self.id} had been deleted; created it again"))
        self._status.pool_id, self._status.formula, self._status.removing_nodes = self.id, None, None
        if not self.azure.identity:
            self._status.formula, self._adviser.applied = proposal.formula, proposal.advice
        self._host.wake()

    async def _settle(self, api: Api, actual: Json, secrets: Secrets) -> bool:
        """Own the pool, and put its settings right. False if it was changed, and must be read again."""
        if self.azure.pool_id:
            if self._owner is None:
                await self._adopt(api, actual)
                return False
            return True
        wanted = pool_body.build(self._pool, self.azure, secrets)
        self.conditions.pop(ConditionType.UPDATE_PENDING, None)
        update = None
        if provisioning.node_settings_differ(wanted, actual):
            if provisioning.is_empty(actual):
                update = provisioning.update_node_settings
            else:
                self.conditions[ConditionType.UPDATE_PENDING] = _NOT_EMPTY
        if update is None and provisioning.live_settings_differ(wanted, actual) and not self._status.removing_nodes:
            update = provisioning.update_live_settings
        if update:
            try:
                await update(api, wanted, actual)
            finally:
                self._steering.note_change()
        return update is None

    async def _adopt(self, api: Api, actual: Json) -> None:
        self._status.original = self._status.original or OriginalScaling(
            formula=actual.get("autoScaleFormula") if actual.get("enableAutoScale") else None,
            interval=actual.get("autoScaleEvaluationInterval"),
            dedicated_nodes=actual.get("targetDedicatedNodes", 0),
            spot_nodes=actual.get("targetLowPriorityNodes", 0),
        )
        await self._host.save_pool()
        await self._mark(api, actual, pool_body.metadata(actual) | pool_body.owner_marks(self._pool))

    async def _mark(self, api: Api, actual: Json, marks: dict[str, str]) -> None:
        """Only if the pool is as it was read, so that of two claims one loses."""
        options = models.BatchPoolUpdateOptions({"metadata": pool_body.metadata_items(marks)})
        unchanged: Json = {"etag": actual["eTag"], "match_condition": MatchConditions.IfNotModified}
        try:
            await api.call("update_pool", api.client.update_pool(self.id, options, **unchanged), unless=(412,))
        finally:
            self._steering.note_change()
        self._host.wake()

    async def _steer(self, api: Api, actual: Json, proposal: Proposal, now: float) -> None:
        status = self._status
        in_force = actual.get("autoScaleFormula") if actual.get("enableAutoScale") else None
        dead_due = self._dead.are_due(self.nodes, now) and self._pool.spec.scaling.mode == "Active"
        if in_force == proposal.formula and dead_due and await self._steering.remove_dead_nodes(api, actual):
            self._dead.removed()
            self._adviser.nodes_removed(now)
            return
        ours = in_force in (status.formula, proposal.formula) or (in_force or "").startswith(SIGNATURE)
        drifted = self._has_steered and not ours and not status.removing_nodes
        if await self._steering.send(api, actual, proposal.formula):
            status.formula, self._adviser.applied = proposal.formula, proposal.advice
            self._has_steered = True
            if drifted:
                self._host.event(Cause(Reason.DRIFT_REPAIRED, "someone changed the pool's autoscaling; put it back"))

    async def release(self, api: Api) -> bool:
        actual = await self._fetch(api)
        if actual is None or (self._owner != self._pool.uid and (self.azure.pool_id or self._owner)):
            return True
        spec = self._pool.spec
        if (spec.deletion_policy or ("Retain" if self.azure.pool_id else "Delete")) == "Delete":
            if actual["state"].lower() != "deleting":
                await api.call("delete_pool", api.client.begin_delete_pool(self.id), unless=(404, 409))
            return False
        # A pool that we made keeps a formula that needs no operator.
        own_formula = (
            spec.scaling.formula if spec.scaling.formula and not _formula_fault(spec.scaling.formula) else None
        )
        original = self._status.original or OriginalScaling(formula=own_formula or generate(spec, self.slots))
        if self._owner is None:
            return True
        if await self._steering.restore(api, actual, original) and (actual := await self._fetch(api)):
            marks = {
                name: value for name, value in pool_body.metadata(actual).items() if name not in (OWNER, OWNER_NAME)
            }
            await self._mark(api, actual, marks)
        return False
