"""Run times as a log-normal distribution, which is what stands in for the tasks that have not been seen to end."""

import functools
import math
from statistics import NormalDist
from typing import NamedTuple

_NORMAL = NormalDist()
_MIN_SIGMA = 0.01
# Beyond this many deviations, the distribution is taken to be wrong and not the task to be rare.
_MAX_DEVIATIONS = 4.0


def _share_above(z: float) -> float:
    return math.erfc(z / math.sqrt(2)) / 2


class LogNormal(NamedTuple):
    """A log-normal distribution of run times, given by its mean and its coefficient of variation."""

    mean: float
    # The standard deviation over the mean.
    variation: float

    @property
    def sigma(self) -> float:
        return max(_MIN_SIGMA, math.sqrt(math.log1p(self.variation**2)))

    def _deviations(self, seconds: float) -> float:
        sigma = self.sigma
        return min(_MAX_DEVIATIONS, math.log(max(seconds / self.mean, 1e-9)) / sigma + sigma / 2)

    def exceeded_by(self, share: float, at_least: float = 0.0) -> float:
        """The time that this share of the tasks run past, among those that have run `at_least` so long."""
        z = self._deviations(at_least)
        beyond = -_NORMAL.inv_cdf(min(share * _share_above(z), 1 - 1e-9))
        return self._at(z, at_least) * math.exp(self.sigma * (beyond - z))

    def _at(self, z: float, seconds: float) -> float:
        return max(seconds, self.mean * math.exp(self.sigma * (z - self.sigma / 2)))

    def moments_beyond(self, seconds: float) -> tuple[float, float]:
        """The mean time, and the mean of its square, of the tasks that run at least so long."""
        z = self._deviations(seconds)
        sigma = self.sigma
        mean = self.mean if z < _MAX_DEVIATIONS else seconds * math.exp(sigma * (sigma / 2 - z))
        share = _share_above(z)
        first_moment = mean * _share_above(z - sigma) / share
        second_moment = mean**2 * math.exp(sigma**2) * _share_above(z - 2 * sigma) / share
        return first_moment, second_moment

    def overhang(self, slots: int, risk: float) -> float:
        """Return how long after the queue has run dry all slots are done, in all but the share `risk` of runs."""
        return self.mean * _overhang(round(self.variation, 2), slots, risk)


@functools.lru_cache(maxsize=4096)
def _overhang(variation: float, slots: int, risk: float) -> float:
    """Return the overhang as a multiple of the mean run time, by bisection.

    The slots that are still busy after a time are in proportion to the work that lies beyond that time.
    """
    times = LogNormal(1.0, variation)
    low = times.exceeded_by(risk)
    high = 1000.0
    sigma = times.sigma
    for _ in range(16):
        middle = math.sqrt(low * high)
        z = math.log(middle) / sigma + sigma / 2
        busy_slots = slots * (_share_above(z - sigma) - middle * _share_above(z))
        if busy_slots > risk:
            low = middle
        else:
            high = middle
    return high
