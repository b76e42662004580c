"""When a job should end, where no deadline has the planner work that out."""

import math

from poolkeeper.jobs.offer import Offer
from poolkeeper.planning.run_times import begun_tasks, estimate
from poolkeeper.planning.work import LIKELY, Work


def seconds_left(offer: Offer, slots: int, now: float) -> float | None:
    """With so many tasks at once. None until a task has finished, unless the job gives a guess."""
    if not (slots and offer.unfinished and (offer.run_times.finished.tasks or offer.spec.expected_task_duration)):
        return None
    begun = begun_tasks(offer, now)
    duration = estimate(offer, now, begun)
    assert duration
    seconds = Work.of(offer._replace(slots=slots), duration, begun, 1, LIKELY).time_on(slots)
    return seconds if math.isfinite(seconds) else None


def finish_after_upstream(
    offer: Offer, slots: int, all_wait_until: float, last_waits_until: float, now: float
) -> float | None:
    """`offer` counts the tasks that wait as ready. No task starts before the first time, and the last at the second."""
    seconds = seconds_left(offer, slots, now)
    duration = estimate(offer, now)
    if seconds is None or duration is None:
        return None
    return max(max(now, all_wait_until) + seconds, last_waits_until + duration.mean)
