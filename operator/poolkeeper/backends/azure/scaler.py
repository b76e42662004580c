"""The calls that change a Batch pool's formula, size and nodes."""

import contextlib
from collections.abc import Collection, Iterator

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.pool_status import AzureStatus, OriginalScaling
from poolkeeper.backends.azure import pool_state
from poolkeeper.backends.azure.account import Api
from poolkeeper.backends.azure.client import AzureApiError
from poolkeeper.backends.azure.pool_body import EVALUATION_INTERVAL
from poolkeeper.backends.azure.wire import Json
from poolkeeper.backends.protocol import Host
from poolkeeper.backends.provider import Context

NODES_A_REMOVAL = 100


class PoolScaler:
    """Sends formulas to a Batch pool and removes its nodes, within Azure's rules on when each may happen."""

    def __init__(self, pool_id: str, status: AzureStatus, host: Host, context: Context) -> None:
        self._id = pool_id
        self._status = status
        self._host = host
        self._pace = context.pace
        self._clock = context.clock
        # When a formula was last sent, by the steady clock.
        self.sent_at = float("-inf")
        # When the pool was last changed, by the steady clock. Anything read no later than this may be out of date.
        self.changed_at = float("-inf")

    @contextlib.contextmanager
    def changing(self, formula: bool = False) -> Iterator[None]:
        """Record the time of a change even if its call fails, since Azure may still have applied it."""
        try:
            yield
        finally:
            self.changed_at = self._clock.steady()
            if formula:
                self.sent_at = self.changed_at

    async def _steady(self, api: Api, actual: Json) -> bool:
        """Whether the pool is steady.

        A resize that waits for spot capacity, or for a long task, would block every change, so a long one is stopped.
        """
        if pool_state.is_steady(actual):
            return True
        lasted = self._clock.now() - pool_state.allocation_changed_at(actual)
        lasting = actual["allocationState"].lower() == "resizing" and lasted > self._pace.resize_patience
        if lasting and not self._status.removing_nodes:
            with self.changing():
                await api.client.stop_resize(self._id)
            # Until the next formula, nodes that were draining take tasks again.
            self._host.wake()
        return False

    async def send(self, api: Api, actual: Json, formula: str, interval: str = EVALUATION_INTERVAL) -> bool:
        """True once the pool has this formula."""
        if pool_state.scales_by(actual, formula, interval):
            self._status.removing_nodes = None
            return True
        if self._clock.steady() - self.sent_at < self._pace.formula_spacing or not await self._steady(api, actual):
            return False
        with self.changing(formula=True):
            sent = await api.client.enable_autoscale(self._id, formula, interval)
        if sent:
            self._status.removing_nodes = None
        return sent

    async def switch_off(self, api: Api) -> None:
        """Disable autoscale until the next formula. The status is saved first, so that a restart sends one too."""
        self._status.removing_nodes = True
        await self._host.save_pool()
        with self.changing():
            await api.client.disable_autoscale(self._id)
        self._host.wake()

    async def resize_to_nothing(self, api: Api) -> None:
        await self.switch_off(api)
        try:
            with self.changing():
                await api.client.resize_pool(self._id, {"targetDedicatedNodes": 0, "targetLowPriorityNodes": 0})
        except AzureApiError as refusal:
            # Azure may not take a resize that changes nothing.
            if refusal.status != 400:
                raise

    async def remove_dead_nodes(self, api: Api, actual: Json) -> set[str] | None:
        """Return the states of the removed nodes, or None if the pool isn't steady. Autoscale is left off."""
        if not await self._steady(api, actual):
            return None
        dead = (await api.client.list_nodes(self._id, ("preempted", *pool_state.BROKEN)))[:NODES_A_REMOVAL]
        if not dead:
            return set()
        await self._remove(api, [node["id"] for node in dead])
        states = {node["state"].lower() for node in dead}
        self._host.event(Cause(Reason.NODES_REMOVED, f"removed {len(dead)} dead nodes ({', '.join(sorted(states))})"))
        return states

    async def remove_sick_nodes(self, api: Api, actual: Json, node_ids: Collection[str]) -> bool:
        """Return False if the pool isn't steady. Autoscale is left off."""
        if not await self._steady(api, actual):
            return False
        # Autoscale may have removed some of the nodes, and Azure refuses the whole call for one that is gone.
        idle = await api.client.list_nodes(self._id, ("idle", "offline"))
        if sick := [node["id"] for node in idle if node["id"] in node_ids]:
            await self._remove(api, sick)
            message = f"removed nodes that fail tasks: {pool_state.name_nodes(sick)}"
            self._host.event(Cause(Reason.NODES_REMOVED, message))
        return True

    async def _remove(self, api: Api, node_ids: list[str]) -> None:
        await self.switch_off(api)
        with self.changing():
            await api.client.remove_nodes(self._id, node_ids)

    async def restore(self, api: Api, actual: Json, original: OriginalScaling) -> bool:
        """True once the pool scales as it did before it was adopted."""
        if original.formula is not None:
            return await self.send(api, actual, original.formula, original.interval or EVALUATION_INTERVAL)
        targets = {"targetDedicatedNodes": original.dedicated_nodes, "targetLowPriorityNodes": original.spot_nodes}
        with self.changing():
            if actual.get("enableAutoScale"):
                await api.client.disable_autoscale(self._id)
            elif all(actual.get(name, 0) == count for name, count in targets.items()):
                return True
            elif await self._steady(api, actual):
                await api.client.resize_pool(self._id, targets | {"nodeDeallocationOption": "taskcompletion"})
        return False
