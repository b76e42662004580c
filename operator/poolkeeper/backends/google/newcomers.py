"""Lets another owner's job into a full pool soon, although a wave's queue can't be shortened. No I/O.

One VM at a time gets a short wave, so that some VM is always about to come free.
"""

import math
from collections.abc import Sequence

from poolkeeper.backends.google.job_waves import JobWaves
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning import tuning
from poolkeeper.planning.run_times import typical_seconds

# However short the tasks, the short wave spends at most a third of its time on its boot.
_SHORTEST_WAVE_BOOTS = 2
# While only one owner is known, the short wave's boots may take about this share of the pool's time.
_MOST_LOST_WHILE_ALONE = 0.05
# Where no job names an owner, a wave that is sized by a guess takes at most this many tasks for each slot.
MOST_ROUNDS_ON_A_GUESS = 12


def short_wave_seconds(boot: float, nodes: int, is_shared: bool) -> float:
    shortest = _SHORTEST_WAVE_BOOTS * boot
    if is_shared:
        return shortest
    return max(shortest, boot / (_MOST_LOST_WHILE_ALONE * max(1, nodes)) - boot)


def is_guessed(snapshot: JobSnapshot) -> bool:
    """Whether too few tasks have finished to say how long they take.

    A wave can't be taken back, so one that is sized by far too low a guess would hold its VMs for days.
    """
    return snapshot.run_times.finished.tasks < tuning.GUESS_WEIGHT


def has_short_wave(jobs: Sequence[JobWaves], seconds: float) -> bool:
    """Whether some wave is in its last round, or has no more than `seconds` of tasks left."""
    for job in jobs:
        if job.has_waves:
            rounds = 1.0
            if not is_guessed(job.snapshot):
                rounds = max(1, seconds // (typical_seconds(job.snapshot) or seconds))
            if any(len(wave.unreported) <= rounds * wave.parallelism for wave in job.open_and_planned):
                return True
    return False


def is_behind_newcomer(job: JobWaves, jobs: Sequence[JobWaves]) -> bool:
    """Whether a job of another owner goes first, and has a spot wave but has yet to start a task.

    Google gives scarce VMs to any wave that asks, so the later job must not ask until then.
    """
    for other in jobs:
        if other.snapshot.rank >= job.snapshot.rank:
            break
        is_new = not other.has_started and other.snapshot.owner != job.snapshot.owner
        if is_new and any(not (wave.dedicated or wave.cancelled) for wave in other.open_and_planned):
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
