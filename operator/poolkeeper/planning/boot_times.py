"""Learns how long a pool's nodes take to start, from their counts alone."""

import statistics
from collections import deque

from poolkeeper.api.pool_status import PoolNodes

_REMEMBERED = 9


class BootTimes:
    def __init__(self) -> None:
        # When each node that boots was first seen to, the oldest first.
        self._since: deque[float] = deque()
        self._times: deque[float] = deque(maxlen=_REMEMBERED)
        self._usable: int | None = None
        # So many were booting at the first look, since who knows when.
        self._untimed = 0

    def record(self, nodes: PoolNodes, now: float) -> float | None:
        """The median of the latest boots. Nodes that stop booting while none becomes usable were lost."""
        if self._usable is None:
            self._untimed, self._usable = nodes.booting, nodes.usable
        has_arrivals, self._usable = nodes.usable > self._usable, nodes.usable
        ended = [now - self._since.popleft() for _ in range(len(self._since) - nodes.booting)]
        timed, self._untimed = ended[self._untimed :], max(0, self._untimed - len(ended))
        if has_arrivals and timed:
            self._times.append(statistics.median(timed))
        self._since.extend([now] * (nodes.booting - len(self._since)))
        return round(statistics.median_high(self._times), 1) if self._times else None
