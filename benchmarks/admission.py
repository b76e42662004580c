"""Replays a job log in Standard Workload Format on one node, under several admission rules."""

import gzip
import heapq
import random
import statistics
import sys
from bisect import insort
from dataclasses import dataclass, replace

from benchmarks.report import print_table
from poolkeeper.api.units import Resources
from poolkeeper.planning.placement import place
from poolkeeper.planning.slices import Slice
from tests.support.builders import make_job, snapshots

CPUS = 128
OFFERED_LOAD = 0.9
NARROW = 8


@dataclass(frozen=True)
class Entry:
    arrival: float
    seconds: float
    cpus: int
    user: int


def read_log(path):
    with gzip.open(path, "rt") as lines:
        rows = [line.split() for line in lines if line.strip() and not line.startswith(";")]
    entries = [Entry(float(row[1]), float(row[3]), int(row[4]), int(row[11])) for row in rows if float(row[3]) >= 0]
    span = sum(entry.seconds * entry.cpus for entry in entries) / (CPUS * OFFERED_LOAD)
    return [replace(entry, arrival=entry.arrival / entries[-1].arrival * span) for entry in entries]


class Policy:
    def advance(self, now):
        """Called before each arrival or end."""


class FirstFit(Policy):
    overtakes = True

    def __init__(self):
        self.queue, self.free = [], CPUS

    def arrive(self, number, entry):
        self.queue.append((number, entry.cpus))

    def leave(self, number, entry):
        self.free += entry.cpus

    def start(self, now):
        started = []
        for number, cpus in self.queue:
            if cpus <= self.free:
                self.free -= cpus
                started.append((number, cpus))
            elif not self.overtakes or not self.free:
                break
        for each in started:
            self.queue.remove(each)
        return [number for number, _ in started]


class StrictFifo(FirstFit):
    overtakes = False


class Poolkeeper(Policy):
    """The operator's own placement. `estimate` makes a job's `expectedTaskDuration` from its true time."""

    def __init__(self, estimate=lambda seconds: None):
        self.estimate = estimate
        self.node, self.queue, self.numbers, self.bookings = Slice(0, Resources(CPUS * 1000)), [], {}, {}

    def arrive(self, number, entry):
        seconds = self.estimate(max(1, entry.seconds))
        (snapshot,) = snapshots(make_job(cpu=entry.cpus, expectedTaskDuration=seconds and f"{seconds:.3f}s"))
        self.numbers[snapshot.job] = number
        insort(self.queue, snapshot, key=lambda snapshot: snapshot.rank)

    def leave(self, number, entry):
        self.node.release(self.bookings.pop(number))

    def start(self, now):
        started = {
            self.numbers[assignment.job]: booking for assignment, (booking,) in place(self.queue, [self.node], now)
        }
        for booking in started.values():
            self.queue.remove(booking.snapshot)
        self.bookings |= started
        return started


def replay(entries, policy):
    """How long each entry waited."""
    events = [(entry.arrival, 1, number) for number, entry in enumerate(entries)]
    waits = {}
    while events:
        now, arriving, number = heapq.heappop(events)
        policy.advance(now)
        (policy.arrive if arriving else policy.leave)(number, entries[number])
        for started in policy.start(now):
            waits[started] = now - entries[started].arrival
            heapq.heappush(events, (now + entries[started].seconds, 0, started))
    return [waits[number] for number in range(len(entries))]


def summarise(entries, waits):
    """Hours: the longest wait of the widest jobs, the mean wait of narrow ones, and the mean of all."""
    pairs = list(zip(entries, waits, strict=True))
    widest = max(wait for entry, wait in pairs if entry.cpus == CPUS)
    narrow = statistics.mean(wait for entry, wait in pairs if entry.cpus <= NARROW)
    return widest / 3600, narrow / 3600, statistics.mean(waits) / 3600


def rules():
    chance = random.Random(0)
    return {
        "First fit": FirstFit(),
        "Strict FIFO": StrictFifo(),
        "poolkeeper, no estimates": Poolkeeper(),
        "poolkeeper, estimates of twice the true time": Poolkeeper(lambda seconds: 2 * seconds),
        "poolkeeper, estimates of a tenth of it": Poolkeeper(lambda seconds: seconds / 10),
        "poolkeeper, twice the time for a random half": Poolkeeper(lambda seconds: chance.choice([None, 2 * seconds])),
    }


if __name__ == "__main__":
    log = read_log(sys.argv[1])
    print_table(
        ["Rule", f"Longest wait, {CPUS} CPUs", f"Mean wait, up to {NARROW} CPUs", "Mean wait, all"],
        (
            [name, *(f"{hours:.1f} h" for hours in summarise(log, replay(log, policy)))]
            for name, policy in rules().items()
        ),
    )
