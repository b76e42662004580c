"""Which task starts on which slice of a local or pod pool.

Jobs are visited by rank, and one that doesn't fit keeps later ones out of its way. See `reservations.py`.
Tasks beyond a job's fair slots get only the room that is left after that.
"""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from pyroaring import BitMap

from poolkeeper.api.units import Resources
from poolkeeper.jobs.snapshot import Assignment, JobRef, JobSnapshot
from poolkeeper.planning.reservations import SliceAvailability, expected_seconds, reserve
from poolkeeper.planning.slices import Booking, Slice


class LimitedSlices(NamedTuple):
    """Slices on which each job may start only so many tasks."""

    slices: Container[Slice]
    # Each booking on those slices lowers its job's number.
    tasks_left: dict[JobRef, float]


def place(
    snapshots: Iterable[JobSnapshot], slices: Sequence[Slice], now: float, limits: LimitedSlices | None = None
) -> Iterator[tuple[Assignment, list[Booking]]]:
    """Book what may start now, job by job. `snapshots` are in rank order, and `slices` are those open for admission."""
    available = {candidate: SliceAvailability(free) for candidate in slices if (free := candidate.free).cpu > 0}
    # Requests that found no room, each with the shortest run time for which it was tried.
    blocked: dict[Resources, float] = {}
    if not available:
        return
    # The jobs that could use more than their fair slots, each with what it has booked within them.
    limited: list[tuple[JobSnapshot, list[Booking]]] = []
    for snapshot in snapshots:
        # A retry asks for no less, so nothing of a job fits if its first try doesn't.
        if blocked.get(snapshot.task.base_request) != 0 and snapshot.free_slots:
            tasks = int(max(0, min(snapshot.free_slots, snapshot.fair_slots - len(snapshot.submitted))))
            bookings = _place_job(snapshot, range(tasks), available, blocked, limits, now)
            if len(bookings) == tasks < snapshot.free_slots:
                limited.append((snapshot, bookings))
            elif bookings:
                yield _assignment(snapshot, bookings), bookings
            if not available:
                break
    for snapshot, bookings in limited:
        if available:
            turns = range(len(bookings), snapshot.free_slots)
            bookings += _place_job(snapshot, turns, available, blocked, limits, now)
        if bookings:
            yield _assignment(snapshot, bookings), bookings


def _assignment(snapshot: JobSnapshot, bookings: list[Booking]) -> Assignment:
    return Assignment(snapshot.job, BitMap([booking.index for booking in bookings]))


def _place_job(
    snapshot: JobSnapshot,
    turns: range,
    available: dict[Slice, SliceAvailability],
    blocked: dict[Resources, float],
    limits: LimitedSlices | None,
    now: float,
) -> list[Booking]:
    """Book as many as fit of the tasks that have these turns. The lowest index goes first, which puts retries ahead."""
    bookings: list[Booking] = []
    if not turns:
        return bookings
    seconds = expected_seconds(snapshot)
    if blocked.get(snapshot.task.base_request, math.nan) <= seconds:
        return bookings
    size = next(iter(available)).size
    ends = now + seconds
    for index in islice(snapshot.in_turn(), turns.start, turns.stop):
        attempt = snapshot.attempt(index)
        request = snapshot.request(index, size)
        open_to_job = available
        if limits and limits.tasks_left[snapshot.job] < 1:
            open_to_job = {candidate: room for candidate, room in available.items() if candidate not in limits.slices}
        chosen = _first_that_admits(open_to_job, request, ends)
        if chosen is None:
            if request not in blocked:
                reserve(snapshot, len(turns) - len(bookings), request, open_to_job, now)
            if open_to_job is available:
                may_fit_if_shorter = any(request.fits(availability.spare) for availability in available.values())
                blocked[request] = seconds if may_fit_if_shorter else 0
            break
        if limits and chosen in limits.slices:
            limits.tasks_left[snapshot.job] -= 1
        available[chosen].take(request, ends)
        bookings.append(chosen.book(snapshot, index, attempt, request, ends))
        if available[chosen].spare.cpu <= 0:
            del available[chosen]
    return bookings


def _first_that_admits(available: dict[Slice, SliceAvailability], request: Resources, ends: float) -> Slice | None:
    for candidate, availability in available.items():
        if availability.admits(request, ends):
            return candidate
    return None


def is_fragmented(snapshots: Iterable[JobSnapshot], slices: Sequence[Slice]) -> bool:
    """Whether one more slice would help: a waiting task fits in none of these, though it may fit in their sum.

    That holds at `maxNodes` too, or the pool would shrink there, and grow again in the next pass.
    """
    if not slices:
        return False
    requests = {snapshot.task.base_request for snapshot in snapshots if snapshot.free_slots}
    return any(not any(request.fits(candidate.free) for candidate in slices) for request in requests)
