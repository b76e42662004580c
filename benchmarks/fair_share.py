"""Replays a job log with its real users, oldest first and by fair share. See docs/benchmarks.md."""

import statistics
import sys
from collections import defaultdict

from benchmarks.admission import CPUS, Poolkeeper, read_log, replay
from benchmarks.report import print_table
from poolkeeper.api.units import Resources
from poolkeeper.jobs.snapshot import Standing
from poolkeeper.planning.fair_share import RecentUse, SlotClaim, fair_slots
from poolkeeper.planning.packing import Packing
from poolkeeper.planning.placement import place

# A shorter job counts as this long, as is usual for slowdowns.
SHORTEST_SECONDS = 10
PACKING = Packing(Resources(CPUS * 1000))


class FairShare(Poolkeeper):
    """The operator's own standings, fair slots and placement."""

    def __init__(self, estimate):
        super().__init__(estimate)
        self.users, self.use, self.now = {}, defaultdict(RecentUse), 0.0
        # By user, oldest first: the claims of jobs that wait or run.
        self.claims, self.waiting = defaultdict(dict), {}

    def arrive(self, number, entry):
        super().arrive(number, entry)
        snapshot = self.queue.pop()
        self.users[number] = entry.user
        self.waiting[number] = snapshot
        self.claims[entry.user][number] = SlotClaim.of(snapshot, PACKING, 1)._replace(owner=entry.user)

    def advance(self, now):
        for number, booking in self.bookings.items():
            user = self.users[number]
            self.use[user] = self.use[user].plus(booking.request.cores * (now - self.now), now)
        self.now = now

    def leave(self, number, entry):
        super().leave(number, entry)
        del self.claims[entry.user][number]

    def start(self, now):
        if not self.node.free.cpu:
            return {}
        standings = sorted(Standing(self.use[user].level(now), user) for user, claims in self.claims.items() if claims)
        claims = [claim for standing in standings for claim in self.claims[standing.owner].values()]
        slots = fair_slots(claims, 1, CPUS, {user: use.value(now) for user, use in self.use.items()})

        def queue():
            for standing in standings:
                for number in self.claims[standing.owner]:
                    if snapshot := self.waiting.get(number):
                        rank = snapshot.rank._replace(urgency=snapshot.rank.urgency._replace(standing=standing))
                        yield snapshot._replace(rank=rank, fair_slots=slots.get(snapshot.job.uid, snapshot.fair_slots))

        started = {self.numbers[assignment.job]: booking for assignment, (booking,) in place(queue(), [self.node], now)}
        for number in started:
            del self.waiting[number]
        self.bookings |= started
        return started


def slowdowns(entries, waits):
    """Each user's mean slowdown: time in the system, over run time."""
    by_user = defaultdict(list)
    for entry, wait in zip(entries, waits, strict=True):
        by_user[entry.user].append(max(1, (wait + entry.seconds) / max(entry.seconds, SHORTEST_SECONDS)))
    return {user: statistics.mean(values) for user, values in by_user.items()}


def utilisation(entries, waits):
    last_end = max(entry.arrival + wait + entry.seconds for entry, wait in zip(entries, waits, strict=True))
    return sum(entry.cpus * entry.seconds for entry in entries) / (CPUS * last_end)


if __name__ == "__main__":
    log = read_log(sys.argv[1])
    rows = []
    for estimates, estimate in {"twice the true time": lambda seconds: 2 * seconds, "none": lambda _: None}.items():
        for order, policy in {"Oldest first": Poolkeeper, "Fair share": FairShare}.items():
            waits = replay(log, policy(estimate))
            by_user = slowdowns(log, waits).values()
            figures = (f"{statistics.median(by_user):.0f}", f"{max(by_user):.0f}", f"{utilisation(log, waits):.2f}")
            rows.append([order, estimates, len(by_user), *figures])
    print_table(["Order", "Estimates", "Users", "Median slowdown", "Worst", "Utilisation"], rows)
