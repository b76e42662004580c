"""What is simulated, and what comes of it."""

import math
import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from poolkeeper.api.job import JobSpec
from poolkeeper.api.pool import PoolSpec
from poolkeeper.planning.pace import Pace
from poolkeeper.simulation.trace import Trace

# A Monday at midnight UTC, for formulas that read the time.
START = 1_799_020_800.0
# A cloud acts by itself this often: Azure samples and resizes, and Google makes and ends VMs.
TICK = 30.0
# After three minutes without a poll, the account would take the pause for an outage.
_QUIET_POLL = 120.0
# A slot can idle for a poll between two tasks. With tasks shorter than this, the length of a poll shows in the result.
_SHORT_TASK = 600.0


@dataclass(frozen=True)
class Assumptions:
    """The delays that a simulation assumes of the cloud and of checkpoints, all in seconds."""

    boot: float = 240
    sample_lag: float = 60
    # Azure: the least time that a preempted node stays dead.
    restore_delay: float = 1800
    # The time to write a checkpoint, and the time to resume from one.
    checkpoint_write: float = 30
    checkpoint_read: float = 120


@dataclass(frozen=True)
class Workload:
    """A job to simulate, with the true run times of its tasks and the time at which it is submitted."""

    name: str
    spec: JobSpec
    # The run times by index. The operator never sees these.
    task_seconds: Sequence[float]
    arrival: float = 0.0


class Site(NamedTuple):
    """A pool to simulate, with the trace of the spot nodes that it can get."""

    pool: PoolSpec
    trace: Trace


@dataclass(frozen=True)
class Scenario:
    """All the input of one simulation: pools, jobs and assumptions."""

    # The pools by name. A job that names none of them runs in them all.
    sites: Mapping[str, Site]
    jobs: Sequence[Workload]
    assumptions: Assumptions = Assumptions()
    # Azure: this formula scales the one pool, with no operator to look after it.
    formula: str | None = None
    # The seconds between the operator's polls. They are longer than a real operator's, since passes take most of a run.
    poll: float = TICK
    # If set, a pool whose nodes and slots stay as they are is polled only this often.
    quiet_poll: float = 0

    def with_fitting_polls(self) -> "Scenario":
        """Return a copy that polls as seldom as the jobs' run times allow."""
        if any(statistics.fmean(job.task_seconds) < _SHORT_TASK for job in self.jobs):
            return replace(self, poll=Pace.poll)
        return replace(self, quiet_poll=_QUIET_POLL)


class Moment(NamedTuple):
    """One point of a simulation's history. Supply and demand are in cores, and the other figures in nodes."""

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
    """The result of a simulation, for all its pools together or for one of them."""

    # By job: the seconds from the start until it finished, or None if it never did.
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
    # Each pool's own report, by name.
    pools: dict[str, "Report"] = field(default_factory=dict)
    # How many tasks succeeded.
    succeeded: int = 0

    def add_up_pools(self) -> None:
        for name in _SUMS:
            setattr(self, name, sum(getattr(pool, name) for pool in self.pools.values()))
        self.last_formula_error = next(filter(None, (pool.last_formula_error for pool in self.pools.values())), None)
        for moments in zip(*(pool.history for pool in self.pools.values()), strict=True):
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


def task_times(count: int, mean: float, variation: float, seed: object) -> list[float]:
    """Draw log-normal run times. `variation` is their coefficient of variation."""
    rand = random.Random(str(seed))
    sigma = math.sqrt(math.log1p(variation**2))
    return [mean * rand.lognormvariate(-(sigma**2) / 2, sigma) for _ in range(count)]
