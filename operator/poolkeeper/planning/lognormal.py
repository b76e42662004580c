"""Run times as a log-normal distribution, which is what stands in for the tasks that have not been seen to end."""

import functools
import math
from statistics import NormalDist
from typing import NamedTuple

_NORMAL = NormalDist()
_ROOT_OF_TWO = math.sqrt(2)
_MIN_SIGMA = 0.01
# Beyond this many deviations, the distribution is taken to be wrong and not the task to be rare.
_MAX_DEVIATIONS = 4.0


def _share_above(z: float) -> float:
    return math.erfc(z / _ROOT_OF_TWO) / 2


def _deviations(times_the_mean: float, sigma: float) -> float:
    return min(_MAX_DEVIATIONS, math.log(max(times_the_mean, 1e-9)) / sigma + sigma / 2)


class LogNormal(NamedTuple):
    """A log-normal distribution of run times, given by its mean and its coefficient of variation."""

    mean: float
    # The standard deviation over the mean.
    variation: float

    @property
    def sigma(self) -> float:
        return max(_MIN_SIGMA, math.sqrt(math.log1p(self.variation**2)))

    def exceeded_by(self, share: float, at_least: float = 0.0) -> float:
        """The time that this share of the tasks run past, among those that have run `at_least` so long."""
        sigma = self.sigma
        z = _deviations(at_least / self.mean, sigma)
        beyond = -_NORMAL.inv_cdf(min(share * _share_above(z), 1 - 1e-9))
        return max(at_least, self.mean * math.exp(sigma * (z - sigma / 2))) * math.exp(sigma * (beyond - z))

    def moments_beyond(self, *bounds: float) -> tuple[float, float]:
        """Return the expected sum of the run times, and of their squares, of tasks that run at least `bounds`."""
        sigma = self.sigma
        square_factor = math.exp(sigma**2)
        means = squares = 0.0
        for seconds in bounds:
            z = _deviations(seconds / self.mean, sigma)
            mean = self.mean if z < _MAX_DEVIATIONS else seconds * math.exp(sigma * (sigma / 2 - z))
            share = _share_above(z)
            means += mean * _share_above(z - sigma) / share
            squares += mean**2 * square_factor * _share_above(z - 2 * sigma) / share
        return means, squares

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
