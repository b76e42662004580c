"""How many tasks a backend fits on one node."""

import math
from dataclasses import dataclass

from poolkeeper.api.units import Resources


@dataclass(frozen=True)
class Packing:
    node: Resources
    # Azure books a node in equal slots.
    slots: int | None = None
    # Google runs a limited number of tasks on a VM, all of one job.
    max_tasks: int | None = None

    @property
    def jobs_share_nodes(self) -> bool:
        return self.max_tasks is None

    def slots_for(self, request: Resources) -> int:
        assert self.slots
        return max(-(-need * self.slots // have) for need, have in zip(request, self.node, strict=True) if have)

    def per_node(self, request: Resources) -> int:
        fitting = self.slots // self.slots_for(request) if self.slots else request.times_in(self.node)
        return int(max(1, min(fitting, self.max_tasks or math.inf)))

    def nodes_for(self, request: Resources, tasks: int) -> float:
        nodes = tasks / self.per_node(request)
        return nodes if self.jobs_share_nodes else math.ceil(nodes)
