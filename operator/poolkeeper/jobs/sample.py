"""The tasks that go first in a job whose deadline is planned for.

Tasks are often sorted by size, so the first few say little of the rest. The sample is spaced evenly from first to last.
"""

import functools

from pyroaring import FrozenBitMap

# Pairs of a least number of tasks, and the number of gaps that the sample cuts such a job's range into.
_GAPS = ((128, 32), (48, 16), (18, 8))


@functools.lru_cache(maxsize=256)
def sample_rounds(total: int) -> tuple[FrozenBitMap, ...]:
    """Each round spans the range more finely than the one before, and includes it."""
    gaps = next((gaps for least, gaps in _GAPS if total >= least), 0)
    counts = sorted({min(count, gaps) for count in (4, 16, 32)} - {0})
    return tuple(FrozenBitMap([step * (total - 1) // count for step in range(count + 1)]) for count in counts)
