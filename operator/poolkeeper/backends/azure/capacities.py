"""Tells whether a try's node was spot or dedicated. Azure's record of a task doesn't say."""

import asyncio
import contextlib
import math
from collections.abc import Iterable
from typing import Literal

from poolkeeper.api.conditions import Problem
from poolkeeper.backends.azure.account import Api
from poolkeeper.backends.azure.task_state import TaskState
from poolkeeper.backends.azure.wire import Json
from poolkeeper.planning.pace import Pace

Capacity = Literal["Spot", "Dedicated"]

_AZURES_NAMES: dict[Capacity, str] = {"Spot": "LowPriority", "Dedicated": "Dedicated"}
_MOST_DEPARTED_NODES = 2000


class Capacities:
    """Remembers which nodes are spot. Nodes are listed only if a try ran while the pool may have had both types."""

    def __init__(self, pool_id: str, pace: Pace) -> None:
        self._pool_id = pool_id
        self._longest_gap = pace.boot
        # For each capacity type, the time since which the pool has had no such node.
        self._none_since = dict.fromkeys(_AZURES_NAMES, math.inf)
        self._looked_at = -math.inf
        # The value is None for a node that had gone before it was listed.
        self._by_node: dict[str, Capacity | None] = {}
        self._listing = asyncio.Lock()

    def record_pool(self, actual: Json, now: float) -> None:
        may_have_missed_nodes = now - self._looked_at > self._longest_gap
        self._looked_at = now
        for capacity, name in _AZURES_NAMES.items():
            if actual.get(f"current{name}Nodes") or actual.get(f"target{name}Nodes"):
                self._none_since[capacity] = math.inf
            elif may_have_missed_nodes or self._none_since[capacity] == math.inf:
                self._none_since[capacity] = now

    def of(self, task: TaskState) -> Capacity | None:
        if task.node is None:
            return None
        if listed := self._by_node.get(task.node):
            return listed
        was_there_at = task.ended or task.started or 0.0
        no_spot = self._none_since["Spot"] < was_there_at
        no_dedicated = self._none_since["Dedicated"] < was_there_at
        if no_spot == no_dedicated:
            return None
        return "Spot" if no_dedicated else "Dedicated"

    async def learn(self, api: Api, tasks: Iterable[TaskState]) -> None:
        """List the nodes if a task's is unknown. A failure only leaves a gap in the records, and delays no result."""
        unknown = {task.node for task in tasks if task.node and task.node not in self._by_node and not self.of(task)}
        if unknown:
            async with self._listing:
                if unknown := unknown - self._by_node.keys():
                    with contextlib.suppress(Problem):
                        self._record_nodes(unknown, await api.client.list_nodes(self._pool_id, ()))

    def _record_nodes(self, wanted: set[str], nodes: list[Json]) -> None:
        listed: dict[str, Capacity | None] = dict.fromkeys(wanted)
        for node in nodes:
            if "isDedicated" in node:
                listed[node["id"]] = "Dedicated" if node["isDedicated"] else "Spot"
        departed = [(node, capacity) for node, capacity in self._by_node.items() if node not in listed]
        self._by_node = dict(departed[-_MOST_DEPARTED_NODES:]) | listed
