"""Which failures make a retry book more memory, in a job that has `retryMemoryFactor`."""

from collections import defaultdict

from pyroaring import BitMap

from poolkeeper.jobs.indexes import NO_COUNTS, Counts, frozen
from poolkeeper.jobs.ledger import Ledger
from poolkeeper.jobs.task_events import Ended, Outcome

# SIGKILL, which the kernel sends when memory runs out, and SIGABRT, with which C++ and Rust end if they get none.
KILLED = 137
ABORTED = 134
# A try that used this much of what it booked may have met a limit of its own, such as Java's -Xmx.
_NEARLY_ALL = 0.9


def memory_could_explain(ended: Ended, booked: int) -> bool:
    if ended.outcome is Outcome.OOM_KILLED or ended.brought_down_node:
        return True
    if ended.outcome is not Outcome.ERROR:
        return False
    return ended.exit_code in (KILLED, ABORTED) or (ended.peak_memory or 0) > booked * _NEARLY_ALL


def memory_failures_of(ledger: Ledger, index: int) -> int:
    failures = ledger.failures.get(index)
    return failures - ledger.other_failures.get(index) if failures else 0


def memory_failures(ledger: Ledger) -> Counts:
    """The result of `memory_failures_of` for all tasks at once."""
    others = ledger.other_failures
    by_count: defaultdict[int, BitMap] = defaultdict(BitMap)
    for failures, indexes in ledger.failures.by_count.items():
        for other in (0, *others.by_count):
            if other < failures and (found := others.having(other, indexes)):
                by_count[failures - other] |= found
    if not by_count:
        return NO_COUNTS
    return Counts({count: frozen(indexes) for count, indexes in by_count.items()})
