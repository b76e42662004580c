"""Lets another owner's job into a full pool soon, although a wave's queue can't be shortened. No I/O.

One VM at a time gets a short wave, so that some VM is always about to come free.
"""

import math
from collections.abc import Sequence

from poolkeeper.backends.google.job_waves import JobWaves
from poolkeeper.planning.run_times import typical_seconds

# However short the tasks, the short wave spends at most a third of its time on its boot.
_SHORTEST_WAVE_BOOTS = 2
# While only one owner is known, the short wave's boots may take about this share of the pool's time.
_MOST_LOST_WHILE_ALONE = 0.05
# A wave is overdue once it has lasted this many times `waveDuration`, or has that much work queued.
_OVERDUE_FACTOR = 2


def short_wave_seconds(boot: float, nodes: int, is_shared: bool) -> float:
    shortest = _SHORTEST_WAVE_BOOTS * boot
    if is_shared:
        return shortest
    return max(shortest, boot / (_MOST_LOST_WHILE_ALONE * max(1, nodes)) - boot)


def has_short_wave(jobs: Sequence[JobWaves], seconds: float) -> bool:
    """Whether some wave is in its last round, or has no more than `seconds` of tasks left."""
    for job in jobs:
        if job.has_waves:
            rounds = max(1, seconds // (typical_seconds(job.snapshot) or seconds))
            if any(len(wave.unreported) <= rounds * wave.parallelism for wave in job.open_and_planned):
                return True
    return False


def make_room(jobs: Sequence[JobWaves]) -> None:
    """If a job has none of its fair slots, give up one wave of one VM that another owner has yet to start a task on."""
    waiting = (job for job in jobs if 1 <= job.snapshot.fair_slots < math.inf and not job.has_waves)
    newcomer = next((job for job in waiting if job.slots_wanted and not job.snapshot.has_started), None)
    if newcomer is None or any(state.wave.cancelled for job in jobs for state in job.states.values()):
        return
    for job in reversed(jobs):
        snapshot = job.snapshot
        if snapshot.rank <= newcomer.snapshot.rank:
            return
        if snapshot.owner == newcomer.snapshot.owner or snapshot.stale or not job.checked_since_restart:
            continue
        for state in job.states.values():
            wave = state.wave
            has_begun = state.busy_tasks or wave.has_reported
            if wave.nodes == 1 and not has_begun and job.slots_in_use > snapshot.fair_slots:
                job.give_up(state)
                return


def end_overdue_waves(jobs: Sequence[JobWaves], quota_is_awaited: bool, wave_seconds: float, now: float) -> None:
    """Give up the waves that were sized by far too low an estimate, if they keep others waiting.

    Their running tasks are lost. But otherwise a low `expectedTaskDuration` could hold the pool for days.
    """
    longest = _OVERDUE_FACTOR * wave_seconds
    for job in jobs:
        snapshot = job.snapshot
        if not job.states or snapshot.stale or not job.checked_since_restart or snapshot.spec.in_order:
            continue
        task_seconds = typical_seconds(snapshot) or 0.0
        overdue = []
        for state in job.states.values():
            wave = state.wave
            queued_rounds = (len(wave.unreported) - state.undecided_tasks) / wave.parallelism - 1
            is_too_long = queued_rounds * task_seconds > longest or now - wave.created > longest
            if is_too_long and queued_rounds >= 1 and state.busy_tasks and not wave.cancelled:
                overdue.append(state)
        if overdue and (quota_is_awaited or _keeps_others_waiting(job, jobs)):
            for state in overdue:
                job.give_up(state)


def _keeps_others_waiting(job: JobWaves, jobs: Sequence[JobWaves]) -> bool:
    snapshot = job.snapshot
    if snapshot.is_held_by_quota and job.slots_in_use > snapshot.slots:
        return True
    return any(
        other.slots_wanted and other.snapshot.owner != snapshot.owner and other.snapshot.rank < snapshot.rank
        for other in jobs
    )
