"""Slows down a job whose pods end before their task starts, as a Kubernetes Job does."""

from collections.abc import Callable
from dataclasses import dataclass

from poolkeeper.api.conditions import Cause
from poolkeeper.jobs.snapshot import JobRef

_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 300.0


@dataclass(frozen=True)
class _Pause:
    cause: Cause
    seconds: float
    until: float


class StartBackoff:
    """Pauses a job's new pods after one fails to start, for twice as long each time.

    All times are by the steady clock.
    """

    def __init__(self) -> None:
        self._pauses: dict[JobRef, _Pause] = {}

    def __bool__(self) -> bool:
        return bool(self._pauses)

    def record_failure(self, job: JobRef, cause: Cause, now: float) -> None:
        """Pods that fail together double the pause only once."""
        last = self._pauses.get(job)
        if last and now < last.until:
            return
        seconds = min(2 * last.seconds, _LONGEST_PAUSE) if last else _FIRST_PAUSE
        self._pauses[job] = _Pause(cause, seconds, now + seconds)

    def record_start(self, job: JobRef) -> None:
        self._pauses.pop(job, None)

    def keep_only(self, has_work: Callable[[JobRef], bool]) -> None:
        self._pauses = {job: pause for job, pause in self._pauses.items() if has_work(job)}

    def new_pods_allowed(self, job: JobRef, starting: int, now: float) -> int | None:
        """Returns None if there is no limit. After a pause, a single pod tests whether the cause has gone."""
        pause = self._pauses.get(job)
        if pause is None:
            return None
        if now < pause.until or starting:
            return 0
        return 1

    def cause_of(self, job: JobRef) -> Cause | None:
        """One failure is not worth a condition: a node that is shutting down rejects pods too."""
        pause = self._pauses.get(job)
        if pause and pause.seconds > _FIRST_PAUSE:
            return pause.cause
        return None
