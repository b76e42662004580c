"""Measures the peak memory of a try's processes."""

import contextlib
import glob
import resource
import sys
from collections.abc import Iterator

# A child's peak counts as its own only above this multiple of the operator's. The kernel's counters are approximate, so
# an inherited figure can be a little above the operator's own.
_CLEARLY_MORE = 1.5
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


def peak_at_exit(usage: resource.struct_rusage) -> int:
    """Returns the peak of the try's largest process in bytes, or 0 if that is unknown.

    A child starts with the operator's own figure, so only a higher figure is the child's.
    """
    inherited = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if usage.ru_maxrss > inherited * _CLEARLY_MORE:
        return usage.ru_maxrss * _MAXRSS_UNIT
    return 0


def sample(pid: int) -> int:
    """Returns the bytes that a process and its descendants hold now, or the peak of one of them if that is more."""
    resident_kib = 0
    peak_kib = 0
    for member in _process_tree(pid):
        with contextlib.suppress(OSError), open(f"/proc/{member}/status", "rb") as status:
            for line in status:
                match line.split():
                    case [b"VmRSS:", kib, _]:
                        resident_kib += int(kib)
                    case [b"VmHWM:", kib, _]:
                        peak_kib = max(peak_kib, int(kib))
    return max(resident_kib, peak_kib) * 1024


def _process_tree(pid: int) -> Iterator[int]:
    waiting = [pid]
    while waiting:
        member = waiting.pop()
        yield member
        for path in glob.glob(f"/proc/{member}/task/*/children"):
            with contextlib.suppress(OSError), open(path, "rb") as children:
                waiting += map(int, children.read().split())
