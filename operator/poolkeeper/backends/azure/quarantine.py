"""Keeps tasks off the nodes that `NodeJudge` finds suspect or sick, and reports every node that is closed to tasks."""

import math
from collections.abc import Collection

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.pool_status import AzureStatus, PoolNodes
from poolkeeper.backends.azure.account import Api
from poolkeeper.backends.azure.node_judge import NodeJudge
from poolkeeper.backends.azure.pool_state import name_nodes
from poolkeeper.backends.azure.scaler import NODES_A_REMOVAL
from poolkeeper.backends.protocol import Host
from poolkeeper.backends.provider import Context
from poolkeeper.jobs.pool import Pool


class Quarantine:
    """Closes (cordons) a pool's suspect and sick nodes, and opens them again once they are cleared."""

    def __init__(self, pool: Pool, pool_id: str, status: AzureStatus, host: Host, context: Context) -> None:
        self._pool = pool
        self._id = pool_id
        self._status = status
        self._host = host
        self._pace = context.pace
        self._clock = context.clock
        # The evidence against a suspect is lost in a restart, so such a node is opened and judged afresh.
        self.judge = NodeJudge(context.pace, status.sick_nodes or ())
        self._closed: set[str] = set()
        self._announced = set(self.judge.sick)
        # As of the last listing: the nodes that run no task, and those that someone else has closed.
        self._idle: set[str] = set()
        self._closed_by_others: set[str] = set()
        self._listed_at = -math.inf

    @property
    def _distrusted(self) -> set[str]:
        return self.judge.sick.union(self.judge.suspects)

    @property
    def removable(self) -> set[str]:
        """The sick nodes that are idle. A sick node may still run a task that started while the node was well."""
        return set(sorted(self.judge.sick & self._idle)[:NODES_A_REMOVAL])

    @property
    def cause(self) -> Cause | None:
        judge = self.judge
        mode = self._pool.spec.scaling.mode
        if judge.sick:
            action = (
                "they get no more tasks, and will be removed"
                if mode == "Active"
                else f"in {mode} mode they stay, so remove them yourself"
            )
            message = f"these nodes fail tasks that succeed on others: {name_nodes(judge.sick)}; {action}"
            return Cause(Reason.NODES_FAIL_TASKS, message)
        if judge.suspects:
            message = (
                f"these nodes keep failing tasks: {name_nodes(judge.suspects)}; those tasks are tried on other nodes"
            )
            return Cause(Reason.NODES_FAIL_TASKS, message)
        if self._closed_by_others:
            message = f"someone disabled scheduling on these nodes: {name_nodes(self._closed_by_others)}"
            return Cause(Reason.NODES_OFFLINE, f"{message}; they are billed until they are enabled or removed")
        return None

    def record_removed(self, nodes: Collection[str]) -> None:
        """The nodes stay on record until a listing lacks them, so that their last failures are given back too."""
        self._idle.difference_update(nodes)

    def forget_nodes(self) -> None:
        for node in self._distrusted:
            self.judge.forget(node)
        self._closed_by_others.clear()

    async def observe(self, api: Api, nodes: PoolNodes, is_steady: bool) -> None:
        distrusted = self._distrusted
        ours = self._status.closed_nodes or ()
        # Offline nodes are counted as draining, and in a steady pool no others are.
        if not distrusted and not (is_steady and (nodes.spot.draining or nodes.dedicated.draining)):
            self._closed_by_others.clear()
        elif self._clock.steady() - self._listed_at >= self._pace.reaction:
            listed = await api.client.list_nodes(self._id, ("idle", "running", "offline"))
            self._listed_at = self._clock.steady()
            states = {node["id"]: node["state"].lower() for node in listed}
            self._idle = {node for node, state in states.items() if state != "running"}
            self._closed_by_others = {node for node, state in states.items() if state == "offline"}.difference(ours)
            for node in distrusted - states.keys():
                self.judge.forget(node)
            if states.keys() <= distrusted and not nodes.booting:
                self._end_deadlock()

    def _end_deadlock(self) -> None:
        """No other node is left to try the suspects' tasks, and the suspects count towards the pool's target."""
        for node in list(self.judge.suspects):
            if self._pool.spec.scaling.mode == "Active":
                self.judge.condemn(node)
            else:
                self.judge.clear(node)

    async def enforce(self, api: Api) -> None:
        status = self._status
        sick = self.judge.sick
        if not (sick or self.judge.suspects or status.closed_nodes or status.sick_nodes):
            return
        if newly_sick := sick - self._announced:
            names = name_nodes(newly_sick)
            message = (
                f"these nodes failed tasks while others did not: {names}; those tasks run again, and spend no retry"
            )
            self._host.event(Cause(Reason.NODES_FAIL_TASKS, message))
        self._announced = set(sick)
        status.sick_nodes = sorted(sick) or None
        await self._close_only(api, set() if self._pool.only_watches else self._distrusted)

    async def lift(self, api: Api) -> None:
        await self._close_only(api, set())

    async def _close_only(self, api: Api, wanted: set[str]) -> None:
        status = self._status
        if closing := wanted - self._closed:
            # The status is saved first, so that no restart leaves a node closed for good.
            status.closed_nodes = sorted(closing.union(status.closed_nodes or ()))
            await self._host.save_pool()
        for node in sorted(closing):
            await api.client.close_node(self._id, node)
            self._closed.add(node)
        for node in sorted(set(status.closed_nodes or ()) - wanted):
            self._closed.discard(node)
            await api.client.open_node(self._id, node)
        status.closed_nodes = sorted(wanted) or None
