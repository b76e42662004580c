"""How many tasks a backend fits on one node."""

import functools
import math
from typing import NamedTuple

from poolkeeper.api.units import Resources

# These results are cached, because they are needed for every job on every pass, for a handful of distinct requests.
_times_in = functools.lru_cache(maxsize=4096)(Resources.times_in)


@functools.lru_cache(maxsize=4096)
def _slots_for(request: Resources, node: Resources, slots: int) -> int:
    return max(-(-need * slots // have) for need, have in zip(request, node, strict=True) if have)


def average_per_node(per_node: int, slots: float) -> float:
    """Return how many tasks a node runs at once, on average, if `slots` may leave the last node partly empty."""
    return slots / math.ceil(slots / per_node) if 1 <= slots < math.inf else per_node


class Packing(NamedTuple):
    """The size of a pool's nodes, with the backend's rules for fitting tasks on them."""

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
        return _slots_for(request, self.node, self.slots)

    def per_node(self, request: Resources) -> int:
        fitting = self.slots // self.slots_for(request) if self.slots else _times_in(request, self.node)
        return max(1, min(fitting, self.max_tasks or fitting))

    def nodes_for(self, request: Resources, tasks: int) -> float:
        nodes = tasks / self.per_node(request)
        return nodes if self.jobs_share_nodes else math.ceil(nodes)
