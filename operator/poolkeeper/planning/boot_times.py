"""Learns how long a pool's nodes take to start, from their counts alone."""

import statistics
from collections import deque

from poolkeeper.api.pool_status import PoolNodes

_BOOTS_KEPT = 9


class BootTimes:
    """Times a pool's boots by watching its counts of booting and usable nodes."""

    def __init__(self) -> None:
        # When each booting node was first seen, the oldest first.
        self._booting_since: deque[float] = deque()
        self._times: deque[float] = deque(maxlen=_BOOTS_KEPT)
        self._usable: int | None = None
        # How many nodes were already booting at the first observation. Their boots can't be timed.
        self._untimed = 0

    def record(self, nodes: PoolNodes, now: float) -> float | None:
        """Take the latest counts, and return the median of the recent boot times in seconds.

        Nodes that stop booting while none becomes usable were lost, and don't count.
        """
        if self._usable is None:
            self._untimed = nodes.booting
            self._usable = nodes.usable
        has_arrivals = nodes.usable > self._usable
        self._usable = nodes.usable
        ended = [now - self._booting_since.popleft() for _ in range(len(self._booting_since) - nodes.booting)]
        timed = ended[self._untimed :]
        self._untimed = max(0, self._untimed - len(ended))
        if has_arrivals and timed:
            self._times.append(statistics.median(timed))
        self._booting_since.extend([now] * (nodes.booting - len(self._booting_since)))
        return round(statistics.median_high(self._times), 1) if self._times else None
