"""What a job that doesn't fit keeps back from the jobs behind it.

Where run times are known, this is EASY backfill: the first job that waits for a slice is promised the moment at which
it should fit, and others start only if they should end by then, or leave it enough. A task that is overdue counts as
ending now, so estimates that are too low stop the overtaking, and can't starve the job.

Otherwise the job reserves a slice as soon as only lower-ranked tasks stand in its way there; until then, anything may
fill the gaps. So it waits for at most one generation of the tasks that overtook it.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter

from poolkeeper.api.units import Resources
from poolkeeper.jobs.snapshot import JobSnapshot
from poolkeeper.planning.run_times import typical_seconds
from poolkeeper.planning.slices import Slice

_MAX_SUMS = 512


def expected_seconds(snapshot: JobSnapshot) -> float:
    """Return how long the job's slower tasks take, or infinity if nothing is known."""
    seconds = typical_seconds(snapshot, deviations=2)
    return min(snapshot.task.timeout or math.inf, math.inf if seconds is None else seconds)


@dataclass(slots=True)
class SliceAvailability:
    """What may still be booked on one slice during a round of placement, given the reservations on it."""

    spare: Resources
    # When the first job that waits here should fit, and how much it leaves for tasks that end later.
    promised_at: float | None = None
    left_over: Resources = field(default_factory=Resources)

    def admits(self, request: Resources, ends: float) -> bool:
        ends_in_time = self.promised_at is None or ends < self.promised_at
        return request.fits(self.spare) and (ends_in_time or request.fits(self.left_over))

    def take(self, request: Resources, ends: float) -> None:
        self.spare = self.spare.minus(request)
        if self.promised_at is not None and ends >= self.promised_at:
            self.left_over = self.left_over.minus(request)


def reserve(
    snapshot: JobSnapshot, tasks: int, request: Resources, available: dict[Slice, SliceAvailability], now: float
) -> None:
    """Reserve slices for `tasks` tasks of this size that found no room.

    A slice with nothing left to hand out is removed from `available`.
    """
    has_estimate = math.isfinite(expected_seconds(snapshot))
    unpromised = (candidate for candidate, availability in available.items() if availability.promised_at is None)
    first_fits = {candidate: found for candidate in unpromised if (found := _first_fit(candidate, request, now))}
    for chosen in sorted(first_fits, key=lambda candidate: first_fits[candidate][0])[:tasks]:
        available[chosen].promised_at, available[chosen].left_over = first_fits[chosen]
    # Behind another job's promise, a job with an estimate waits for its own turn to get one.
    untimed = [
        candidate
        for candidate, availability in available.items()
        if not (has_estimate and availability.promised_at is not None)
    ]
    overtaken = [candidate for candidate in untimed if _only_overtakers_in_the_way(snapshot, request, candidate)]
    for chosen in sorted(overtaken, key=lambda candidate: _shortfall(request, candidate))[:tasks]:
        availability = available[chosen]
        running = zip(*(booking.request for booking in chosen.bookings), Resources(), strict=True)
        harmless = map(_harmless_amount, request, chosen.free, running)
        availability.spare = Resources(*map(min, availability.spare, harmless))
        if availability.spare.cpu <= 0:
            del available[chosen]


def _first_fit(candidate: Slice, request: Resources, now: float) -> tuple[float, Resources] | None:
    """Return when the request should fit, and what would be free beside it. None if an unknown run time decides."""
    fits_at = now
    free = candidate.free
    for booking in sorted(candidate.bookings, key=attrgetter("ends")):
        if booking.ends > fits_at and request.fits(free):
            break
        if math.isinf(booking.ends):
            return None
        fits_at = max(fits_at, booking.ends)
        free = free.plus(booking.request)
    # Room that is there already was kept by a job further ahead, whose own reservation serves.
    is_blocked_here = not request.fits(candidate.free)
    if is_blocked_here and request.fits(free):
        return fits_at, free.minus(request)
    return None


def _only_overtakers_in_the_way(snapshot: JobSnapshot, request: Resources, candidate: Slice) -> bool:
    left = candidate.size
    for booking in candidate.bookings:
        if booking.snapshot.rank <= snapshot.rank:
            left = left.minus(booking.request)
    return request.fits(left)


def _shortfall(request: Resources, candidate: Slice) -> float:
    return max((need - free) / need for need, free in zip(request, candidate.free, strict=True) if need)


def _harmless_amount(need: int, free: int, running: tuple[int, ...]) -> int:
    """How much of one resource can go without delaying a task that needs `need`, whichever tasks end first."""
    short = need - free
    if short <= 0:
        return -short
    # Over the subsets of running tasks: the sums that free too little, and the smallest sum that frees enough.
    too_little = {0}
    least_enough = sum(running)
    for size, count in Counter(running).items():
        sums = {base + size * ended for base in too_little for ended in range(count + 1)}
        least_enough = min([least_enough, *(freed for freed in sums if freed >= short)])
        too_little = {freed for freed in sums if freed < short}
        if len(too_little) > _MAX_SUMS:
            return 0
    return max(0, least_enough - short)
