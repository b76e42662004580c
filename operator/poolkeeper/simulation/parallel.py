"""Runs several scenarios side by side, in a process for each core."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

from poolkeeper.simulation.run import simulate
from poolkeeper.simulation.scenario import Report, Scenario

# A run keeps a record of every task, so frequent collections find little to free.
_GC_THRESHOLD = 50_000


def simulate_all(scenarios: Sequence[Scenario]) -> Iterator[Report]:
    """Yield a report for each scenario, in the order of the scenarios."""
    processes = min(len(scenarios), _usable_cores())
    if processes < 2:
        yield from map(simulate, scenarios)
        return
    with ProcessPoolExecutor(processes, initializer=prepare_worker) as workers:
        yield from workers.map(simulate, scenarios)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def prepare_worker() -> None:
    # Ctrl-C ends a worker at once, with no traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # What is loaded by now stays to the end, so the garbage collector need not go through it.
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)


def _end_with_parent() -> None:
    """A worker whose parent was killed would otherwise wait for work for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
