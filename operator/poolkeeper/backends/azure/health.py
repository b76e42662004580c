"""Turns what Azure says of a pool into conditions."""

from poolkeeper.api.conditions import Cause, ConditionType, Reason
from poolkeeper.api.pool_status import AzureStatus, PoolNodes
from poolkeeper.backends.azure import pool_state
from poolkeeper.backends.azure.account import Api
from poolkeeper.backends.azure.wire import Json
from poolkeeper.backends.provider import Context

_NOT_EMPTY = Cause(
    Reason.POOL_NOT_EMPTY,
    "Azure changes VM size, image, slots, network and mounts only on a pool without nodes; they apply when it is empty",
)


class Health:
    """Keeps a pool's conditions, such as QuotaBlocked, up to date from each reading of the Batch pool."""

    def __init__(self, status: AzureStatus, context: Context) -> None:
        self._status = status
        self._pace = context.pace
        self._clock = context.clock
        self._asked_why_at = float("-inf")
        self._last_run: Json | None = None
        self.conditions: dict[ConditionType, Cause] = {}

    def set(self, condition: ConditionType, cause: Cause | None) -> None:
        if cause:
            self.conditions[condition] = cause
        else:
            self.conditions.pop(condition, None)

    def forget_pool(self) -> None:
        self.conditions.clear()
        self._last_run = None

    def record_resize(self, actual: Json) -> None:
        # Azure clears resize errors with each new resize, though the shortage goes on.
        stopped = any(error.get("code", "").lower() == "resizestopped" for error in actual.get("resizeErrors") or [])
        # Azure also keeps the errors until the next resize, though the pool may want no nodes any more.
        wants_nothing = pool_state.is_empty(actual)
        if pool_state.is_steady(actual) and (wants_nothing or not stopped) and not self._status.removing_nodes:
            self.forget_resize()
        if not wants_nothing:
            self.conditions |= pool_state.resize_conditions(actual)

    def forget_resize(self) -> None:
        self.set(ConditionType.QUOTA_BLOCKED, None)
        self.set(ConditionType.CAPACITY_SHORT, None)

    async def record_nodes(self, api: Api, pool_id: str, nodes: PoolNodes, wanted: int, held_back: bool) -> None:
        if not nodes.unusable:
            # Until a replacement node works, whatever broke the last one may still be there.
            if not held_back and (nodes.usable or not wanted):
                self.set(ConditionType.NODES_UNHEALTHY, None)
        elif self._clock.steady() - self._asked_why_at > self._pace.reaction:
            self._asked_why_at = self._clock.steady()
            if broken := await api.client.list_nodes(pool_id, pool_state.BROKEN):
                reason, why = pool_state.why_broken(broken[0])
                message = f"{why} (on {pool_state.name_nodes([node['id'] for node in broken])})"
                self.set(ConditionType.NODES_UNHEALTHY, Cause(reason, api.login.redact(message)))

    def record_evaluation(self, run: Json) -> None:
        if run == self._last_run:
            return
        self._last_run = run
        new = pool_state.evaluation(run)
        old = self._status.evaluation
        # An evaluation with the same result as the last isn't worth a status write.
        if old is None or (new.results, new.error) != (old.results, old.error):
            self._status.evaluation = new
        self.set(ConditionType.FORMULA_FAILING, Cause(Reason.EVALUATION_FAILED, new.error) if new.error else None)

    def record_update_pending(self, pending: bool) -> None:
        self.set(ConditionType.UPDATE_PENDING, _NOT_EMPTY if pending else None)
