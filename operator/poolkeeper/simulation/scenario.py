"""What is simulated, and what comes of it."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from poolkeeper.api.job import JobSpec
from poolkeeper.api.pool import PoolSpec
from poolkeeper.simulation.trace import Trace

# A Monday at midnight UTC, for formulas that read the time.
START = 1_799_020_800.0


@dataclass(frozen=True)
class Assumptions:
    """Seconds."""

    boot: float = 240
    sample_lag: float = 60
    # Azure: the least time that a preempted node stays dead.
    restore_delay: float = 1800
    # To write a checkpoint, and to resume from one.
    checkpoint_write: float = 30
    checkpoint_read: float = 120


@dataclass(frozen=True)
class Workload:
    name: str
    spec: JobSpec
    # By index. The policy never sees these.
    task_seconds: Sequence[float]
    arrival: float = 0.0


class Site(NamedTuple):
    pool: PoolSpec
    trace: Trace


@dataclass(frozen=True)
class Scenario:
    # By the pool's name. A job that names none of them runs in them all.
    sites: Mapping[str, Site]
    jobs: Sequence[Workload]
    assumptions: Assumptions = Assumptions()
    # Azure: this formula scales the one pool, with no operator to look after it.
    formula: str | None = None


class Moment(NamedTuple):
    seconds: float
    supply: float
    demand: float
    spot: int
    dedicated: int
    preempted: int
    available: int


_SUMS = (
    "spot_seconds",
    "dedicated_seconds",
    "boots",
    "preemptions",
    "lost_task_seconds",
    "formula_failures",
    "succeeded",
)


@dataclass
class Report:
    # Seconds from the start by job, or None if it never finished.
    finishes: dict[str, float | None] = field(default_factory=dict)
    deadlines: dict[str, float] = field(default_factory=dict)
    spot_seconds: float = 0.0
    dedicated_seconds: float = 0.0
    boots: int = 0
    preemptions: int = 0
    lost_task_seconds: float = 0.0
    formula_failures: int = 0
    last_formula_error: str | None = None
    history: list[Moment] = field(default_factory=list)
    # Each pool's part of the figures above, by name, and how many tasks succeeded there.
    pools: dict[str, "Report"] = field(default_factory=dict)
    succeeded: int = 0

    def add_up_pools(self) -> None:
        for name in _SUMS:
            setattr(self, name, sum(getattr(part, name) for part in self.pools.values()))
        self.last_formula_error = next((part.last_formula_error for part in self.pools.values()), None)
        for moments in zip(*(part.history for part in self.pools.values()), strict=True):
            seconds, *figures = zip(*moments, strict=True)
            self.history.append(Moment(seconds[0], *map(sum, figures)))

    @property
    def finish(self) -> float | None:
        ends = [math.inf if end is None else end for end in self.finishes.values()]
        return max(ends) if math.isfinite(max(ends)) else None

    @property
    def deadlines_met(self) -> int:
        return sum((self.finishes[name] or math.inf) <= deadline for name, deadline in self.deadlines.items())

    def cost(self, spot_price: float, dedicated_price: float) -> float:
        return (self.spot_seconds * spot_price + self.dedicated_seconds * dedicated_price) / 3600


def task_times(count: int, mean: float, spread: float, seed: object) -> list[float]:
    """Log-normal, with `spread` as the standard deviation over the mean."""
    chance, sigma = random.Random(str(seed)), math.sqrt(math.log1p(spread**2))
    return [mean * chance.lognormvariate(-(sigma**2) / 2, sigma) for _ in range(count)]
