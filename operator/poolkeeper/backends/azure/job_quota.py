"""What is known of an account's limit on active Batch jobs. Only a refusal shows it. No I/O."""

import math

from poolkeeper.planning.pace import Pace

# A job that waits for the quota keeps trying. After the time of this many tries without a refusal, none is waiting.
_FORGET_AFTER_TRIES = 5


class JobQuota:
    def __init__(self, pace: Pace) -> None:
        self._spacing = max(pace.reaction, pace.poll)
        self._refused_at = self._next_try = -math.inf

    def is_full(self, now: float) -> bool:
        return now - self._refused_at < _FORGET_AFTER_TRIES * self._spacing

    def may_try(self, now: float) -> bool:
        """Other clients' jobs end unseen, so it is worth a try now and then."""
        return now >= self._next_try

    def refused(self, now: float) -> None:
        self._refused_at, self._next_try = now, now + self._spacing

    def freed(self) -> None:
        self._next_try = -math.inf

    def took_all(self) -> None:
        self._refused_at = -math.inf
