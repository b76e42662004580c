"""The nodes of a local or pod pool, which exist only in the operator's accounting."""

import math
from dataclasses import dataclass, field

from poolkeeper.api.units import Resources
from poolkeeper.jobs.snapshot import JobSnapshot


@dataclass(eq=False, slots=True)
class Booking:
    """The resources that one try holds on a slice."""

    # The job's latest snapshot.
    snapshot: JobSnapshot
    index: int
    attempt: int
    request: Resources
    slice: "Slice"
    # Positions among the slice's GPUs.
    gpus: tuple[int, ...]
    # When the try was expected to end, at the time of booking. Infinity if nothing was known.
    ends: float


@dataclass(eq=False, slots=True)
class Slice:
    """A node-sized part of a local or pod pool's resources, on which tries are booked."""

    number: int
    size: Resources
    booked: Resources = field(default_factory=Resources)
    bookings: set[Booking] = field(default_factory=set)

    @property
    def free(self) -> Resources:
        return self.size.minus(self.booked)

    def book(
        self, snapshot: JobSnapshot, index: int, attempt: int, request: Resources, ends: float = math.inf
    ) -> Booking:
        gpus: tuple[int, ...] = ()
        if request.gpu:
            taken = {gpu for booking in self.bookings for gpu in booking.gpus}
            gpus = tuple(gpu for gpu in range(self.size.gpu) if gpu not in taken)[: request.gpu]
        booking = Booking(snapshot, index, attempt, request, self, gpus, ends)
        self.bookings.add(booking)
        self.booked = self.booked.plus(request)
        return booking

    def release(self, booking: Booking) -> None:
        """Safe to repeat: what was booked comes back exactly once."""
        if booking in self.bookings:
            self.bookings.remove(booking)
            self.booked = self.booked.minus(booking.request)
