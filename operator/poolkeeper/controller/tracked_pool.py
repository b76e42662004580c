"""The operator's copy of one ElasticPool, which connects the object in the cluster to the planning logic."""

from collections.abc import Mapping

from pydantic import ValidationError

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, ConditionType, Notice, Reason, timestamp
from poolkeeper.api.model import explain
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.pool_status import ListPrices, NodeSize, PoolStatus
from poolkeeper.api.units import Resources
from poolkeeper.backends.registry import Providers
from poolkeeper.controller import restores
from poolkeeper.controller.cluster import Body
from poolkeeper.controller.tracked import Tracked, TrackingContext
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
# Spend changes all the time, so a change of spend alone is written only this often.
_COST_SPACING = 60.0


class TrackedPool(Tracked):
    """Holds one ElasticPool's spec and its `Pool`, and writes its conditions and status."""

    def __init__(self, body: Body, tracking: TrackingContext) -> None:
        self._spec: PoolSpec | None = None
        self._spec_error: Cause | None = None
        super().__init__(names.POOL_KIND, body, tracking)
        self._status_error: Cause | None = None
        try:
            self.status = PoolStatus.model_validate(self.stored | {"conditions": []}, extra="ignore")
        except ValidationError as error:
            advice = "correct or remove that field with kubectl edit --subresource=status"
            self.status = PoolStatus()
            self._status_error = Cause(Reason.STATUS_UNREADABLE, f"{explain(error, 'status')}; {advice}")
        self.original_uid = restores.original_pool_uid(body["spec"], self.stored, self.ref.uid)
        self.pool: Pool | None = None
        self._cost_written = 0.0
        # What the `Pool`'s spec was made from.
        self._priced_spec: PoolSpec | None = None
        self._priced_with: ListPrices | None = None
        # What the figures in the status were last worked out from.
        self._recorded_target: Target | None = None
        self._recorded_node: Resources | None = None

    def _edit(self, body: Body) -> None:
        self._written_spec: Body = body["spec"]
        # The fields that the backend has said it ignores, since the last edit.
        self._ignored: dict[Cause, None] = {}
        try:
            self._spec = PoolSpec.model_validate(body["spec"])
            self._spec_error = None
        except ValidationError as error:
            self._spec_error = Cause(Reason.INVALID_SPEC, explain(error))

    def _is_superseded_by(self, status: Body) -> bool:
        """Whether the status is another pool's. While the operator has no usable status, any different one wins."""
        if self._status_error or self.status.original_uid is None:
            return status | {"conditions": []} != self.stored | {"conditions": []}
        return restores.original_pool_uid(self._written_spec, status, self.original_uid) != self.original_uid

    @property
    def error(self) -> Cause | None:
        return self._status_error or self._spec_error

    def branch_off(self) -> None:
        """Start afresh, as a copy of a pool that still exists. The original keeps its cloud objects."""
        self.original_uid = self.ref.uid
        self.status = PoolStatus()
        self._recorded_target = None
        self._recorded_node = None

    def apply_edits(self, providers: Providers) -> None:
        """Call this only between passes, so that one pass sees one spec."""
        spec = self._spec
        ref = self.ref
        if spec and self.pool is None and not self._status_error:
            traits = providers[spec.backend].traits(spec)
            self.pool = Pool(ref.namespace, ref.name, self.original_uid, spec, Resources(), self.status, traits)
        if spec and self.pool:
            self.apply_prices()
            self.pool.traits = providers[spec.backend].traits(spec)
            self.pool.deleting = self.leaving
            self.status.backend = spec.backend
        self.status.observed_generation = self.generation
        self.status.original_uid = self.original_uid

    @property
    def states_prices(self) -> bool:
        return bool(self._spec and self._spec.prices)

    def apply_prices(self) -> None:
        """Gives the `Pool` the latest spec, with the list prices in place of any that it leaves out."""
        assert self._spec and self.pool
        listed = self.status.prices
        # Backends take another spec object for an edit, so the same one is kept while nothing changes.
        if self._priced_spec is not self._spec or self._priced_with != listed:
            self._priced_spec = self._spec
            self._priced_with = listed
            self.pool.spec = self._spec.with_list_prices(listed.spot, listed.dedicated) if listed else self._spec

    def _price_notices(self) -> list[Cause]:
        if not (self.pool and self.pool.price_error):
            return []
        listed = self.status.prices
        if listed and self.pool.spec.prices:
            effect = f"the prices of {listed.time} stay in use"
        else:
            effect = "no cost is counted, and jobs with a cap or a budget wait, unless you set spec.prices"
        return [Cause(Reason.PRICES_UNAVAILABLE, f"{effect}. The look-up failed: {self.pool.price_error}")]

    def event(self, cause: Cause, warning: bool) -> None:
        if cause.reason is Reason.FIELD_IGNORED:
            self._ignored[cause] = None
        super().event(cause, warning)

    def record_target(self, pool: Pool, seen: Observation, target: Target) -> None:
        status = self.status
        load = target.load
        self.set_error_condition(ConditionType.STALLED, _STALLED if target.stalled else None)
        if pool.spec.on_spot and target.dedicated != status.target_dedicated_nodes:
            message = (
                f"the spot fallback now asks for {target.dedicated} dedicated nodes, "
                f"instead of {status.target_dedicated_nodes}"
            )
            self.event(Cause(Reason.DEDICATED_NODES_CHANGED, message), warning=False)
        surplus_since = timestamp(target.surplus_since) if target.surplus_since and pool.traits.boots else None
        if surplus_since != status.surplus_since:
            status.surplus_since = surplus_since
            self.save_soon(urgent=surplus_since is not None)
        status.demand = round(target.demand, 6)
        status.nodes = seen.nodes
        if target == self._recorded_target and pool.node == self._recorded_node:
            return
        if pool.node != self._recorded_node:
            status.node = NodeSize.of(pool.node)
        self._recorded_target = target
        self._recorded_node = pool.node
        status.supply = round(load.supply, 3)
        status.queued_cores = round(load.queued_cores, 3)
        status.allocation = round(load.allocation, 3)
        status.utilisation = round(load.utilisation, 3)
        status.target_nodes = target.nodes
        status.target_dedicated_nodes = target.dedicated

    def record_applied(self, pool: Pool, nodes: int | None, conditions: Mapping[ConditionType, Cause]) -> None:
        if nodes is not None:
            self.status.applied_demand = round(nodes * pool.node.cores, 3)
        if pool.spec.scaling.formula and not pool.only_watches:
            # The policy is the user's formula, and only the cloud knows what that wants.
            self.status.demand = self.status.applied_demand
        for kind in _BACKEND_CONDITIONS:
            if kind in conditions or kind in self.conditions:
                self.set_error_condition(kind, conditions.get(kind))

    @property
    def _cost_spacing(self) -> float:
        """Once nothing is being charged, the last figure is written at once."""
        cost = self.status.cost
        if cost and (cost.recent_jobs or cost.spot_nodes or cost.dedicated_nodes):
            return _COST_SPACING
        return 0.0

    def report(self, problem: Cause | None) -> None:
        if self.status.observed_generation != self.generation:
            # The pass began before the latest edit, so its outcome says nothing about that edit.
            return
        if problem:
            self.set_condition(ConditionType.READY, False, problem, warn=problem.reason is not Reason.DELETING)
        elif self.pool and self.pool.spec.scaling.mode == "Observe":
            self.set_condition(ConditionType.READY, True, Cause(Reason.OBSERVING, "scaling is shown, not applied"))
        else:
            self.set_condition(ConditionType.READY, True, Cause(Reason.READY, "the pool takes jobs"), warn=False)
        if self.save_pending:
            return
        status = self._status()
        now = self.clock.now()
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
        causes = (*notices.of_pool(self._spec), *self._ignored, *self._price_notices()) if self._spec else ()
        self.status.notices = [Notice(reason=cause.reason, message=cause.message) for cause in causes] or None
        status = self.status.wire()
        if self._status_error:
            return self.stored | {name: status[name] for name in ("conditions", "observedGeneration") if name in status}
        if cost := status.get("cost"):
            cost |= {name: round(cost[name], 6) for name in ("spend", "saving", "own", "ownSaving") if name in cost}
        return status

    async def _render(self) -> Body:
        self._cost_written = self.clock.now()
        return self._status()
