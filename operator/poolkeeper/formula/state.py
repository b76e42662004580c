"""What a formula can see of its pool."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class PoolState:
    """A pool at the moment `now`, in epoch seconds.

    `samples` maps a metric's name without the dollar sign to (epoch seconds, value) pairs, oldest first. It holds
    only what is readable now; a missing key is an empty history.
    """

    now: float
    target_dedicated: int = 0
    target_low_priority: int = 0
    current_dedicated: int = 0
    current_low_priority: int = 0
    task_slots_per_node: int = 1
    samples: Mapping[str, Sequence[tuple[float, float]]] = field(default_factory=dict)
