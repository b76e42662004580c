"""One ElasticPool, between the cluster and the deciding code."""

from collections.abc import Mapping

from pydantic import ValidationError

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, ConditionType, Notice, Reason, timestamp
from poolkeeper.api.model import explain
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.pool_status import NodeSize, PoolStatus
from poolkeeper.api.units import Resources
from poolkeeper.backends.registry import Providers
from poolkeeper.controller import restores
from poolkeeper.controller.cluster import Body
from poolkeeper.controller.tracked import Surroundings, Tracked
from poolkeeper.jobs import notices
from poolkeeper.jobs.pool import Pool
from poolkeeper.planning.autoscaling import Target
from poolkeeper.planning.observation import Observation

_BACKEND_CONDITIONS = (
    ConditionType.QUOTA_BLOCKED,
    ConditionType.CAPACITY_SHORT,
    ConditionType.FORMULA_FAILING,
    ConditionType.NODES_UNHEALTHY,
    ConditionType.UPDATE_PENDING,
    ConditionType.OVERBOOKED,
    ConditionType.AUTOSCALE_STALLED,
    ConditionType.UNRUNNABLE_TASKS,
)
_STALLED = Cause(
    Reason.NO_RULE_GROWS_POOL,
    "work is queued, but no rule raises demand from a supply of 0; "
    "add one such as {when: queuedCores > 0, demand: 1} to a band with fromSupply: 0",
)
# Spend moves all the time, so by itself it earns a write only this often.
_COST_SPACING = 60.0


class TrackedPool(Tracked):
    def __init__(self, body: Body, surroundings: Surroundings) -> None:
        self._spec: PoolSpec | None = None
        self._spec_error: Cause | None = None
        super().__init__(names.POOL_KIND, body, surroundings)
        self._status_error: Cause | None = None
        try:
            self.status = PoolStatus.model_validate(self.stored | {"conditions": []}, extra="ignore")
        except ValidationError as error:
            advice = "mend or remove that with kubectl edit --subresource=status"
            self.status = PoolStatus()
            self._status_error = Cause(Reason.STATUS_UNREADABLE, f"{explain(error, 'status')}; {advice}")
        self.original_uid = restores.original_pool_uid(body["spec"], self.stored, self.ref.uid)
        self.pool: Pool | None = None
        self._cost_written = 0.0
        # What the figures in the status were last worked out from.
        self._noted_target: Target | None = None
        self._noted_node: Resources | None = None

    def _edit(self, body: Body) -> None:
        self._written_spec: Body = body["spec"]
        # The fields that the backend has said it ignores, since the last edit.
        self._ignored: dict[Cause, None] = {}
        try:
            self._spec, self._spec_error = PoolSpec.model_validate(body["spec"]), None
        except ValidationError as error:
            self._spec_error = Cause(Reason.INVALID_SPEC, explain(error))

    def _is_superseded_by(self, status: Body) -> bool:
        """By the status of another pool, or by any status while we have none that can be used."""
        if self._status_error or self.status.original_uid is None:
            return status | {"conditions": []} != self.stored | {"conditions": []}
        return restores.original_pool_uid(self._written_spec, status, self.original_uid) != self.original_uid

    @property
    def error(self) -> Cause | None:
        return self._status_error or self._spec_error

    def branch_off(self) -> None:
        """For a copy of a pool that still exists. It leaves the original its cloud objects."""
        self.original_uid, self.status = self.ref.uid, PoolStatus()
        self._noted_target = self._noted_node = None

    def apply_edits(self, providers: Providers) -> None:
        """Between passes only, so that one pass sees one spec."""
        spec, ref = self._spec, self.ref
        if spec and self.pool is None and not self._status_error:
            traits = providers[spec.backend].traits(spec)
            self.pool = Pool(ref.namespace, ref.name, self.original_uid, spec, Resources(), self.status, traits)
        if spec and self.pool:
            self.pool.spec, self.pool.traits = spec, providers[spec.backend].traits(spec)
            self.pool.deleting, self.status.backend = self.leaving, spec.backend
        self.status.observed_generation, self.status.original_uid = self.generation, self.original_uid

    def event(self, cause: Cause, warning: bool) -> None:
        if cause.reason is Reason.FIELD_IGNORED:
            self._ignored[cause] = None
        super().event(cause, warning)

    def record_target(self, pool: Pool, seen: Observation, target: Target) -> None:
        status, load = self.status, target.load
        self.set_trouble(ConditionType.STALLED, _STALLED if target.stalled else None)
        if pool.spec.on_spot and target.dedicated != status.target_dedicated_nodes:
            message = f"{target.dedicated} dedicated nodes stand in for spot, where {status.target_dedicated_nodes} did"
            self.event(Cause(Reason.DEDICATED_NODES_CHANGED, message), warning=False)
        surplus_since = timestamp(target.surplus_since) if target.surplus_since and pool.traits.boots else None
        if surplus_since != status.surplus_since:
            status.surplus_since = surplus_since
            self.save_soon(news=surplus_since is not None)
        status.demand, status.nodes = round(target.demand, 6), seen.nodes
        if target == self._noted_target and pool.node == self._noted_node:
            return
        if pool.node != self._noted_node:
            status.node = NodeSize.of(pool.node)
        self._noted_target, self._noted_node = target, pool.node
        status.supply = round(load.supply, 3)
        status.queued_cores = round(load.queued_cores, 3)
        status.allocation, status.utilisation = round(load.allocation, 3), round(load.utilisation, 3)
        status.target_nodes, status.target_dedicated_nodes = target.nodes, target.dedicated

    def record_applied(self, pool: Pool, nodes: int | None, conditions: Mapping[ConditionType, Cause]) -> None:
        if nodes is not None:
            self.status.applied_demand = round(nodes * pool.node.cores, 3)
        if pool.spec.scaling.formula and not pool.only_watches:
            # The policy is the user's formula, and only the cloud knows what that wants.
            self.status.demand = self.status.applied_demand
        for kind in _BACKEND_CONDITIONS:
            if kind in conditions or kind in self.conditions:
                self.set_trouble(kind, conditions.get(kind))

    @property
    def _cost_spacing(self) -> float:
        """Once nothing is being charged, the last figure is written at once."""
        cost = self.status.cost
        return _COST_SPACING if cost and (cost.recent_jobs or cost.spot_nodes or cost.dedicated_nodes) else 0.0

    def report(self, problem: Cause | None) -> None:
        if self.status.observed_generation != self.generation:
            # The pass began before the latest edit, and says nothing of it.
            return
        if problem:
            self.set_condition(ConditionType.READY, False, problem, warn=problem.reason is not Reason.DELETING)
        elif self.pool and self.pool.spec.scaling.mode == "Observe":
            self.set_condition(ConditionType.READY, True, Cause(Reason.OBSERVING, "scaling is shown, not applied"))
        else:
            self.set_condition(ConditionType.READY, True, Cause(Reason.READY, "the pool takes jobs"), warn=False)
        if self.save_pending:
            return
        status, now = self._status(), self.clock.now()
        if now - self._cost_written < self._cost_spacing and "cost" in self.stored:
            status["cost"] = self.stored["cost"]
        if status != self.stored:
            self.save_soon()

    async def flush(self) -> None:
        if self.status.cost:
            self.save_soon()
        await super().flush()

    def _status(self) -> Body:
        self.status.conditions = sorted(self.conditions.values(), key=lambda item: item.type != ConditionType.READY)
        causes = (*notices.of_pool(self._spec), *self._ignored) if self._spec else ()
        self.status.notices = [Notice(reason=cause.reason, message=cause.message) for cause in causes] or None
        status = self.status.wire()
        if self._status_error:
            return self.stored | {name: status[name] for name in ("conditions", "observedGeneration") if name in status}
        if cost := status.get("cost"):
            cost |= {name: round(cost[name], 6) for name in ("spend", "saving", "own") if name in cost}
        return status

    async def _render(self) -> Body:
        self._cost_written = self.clock.now()
        return self._status()
