"""Reads run times from what `poolkeeper tasks --csv` printed."""

import csv
import io
import math
import random
from typing import NamedTuple

from poolkeeper.jobs.task_events import Outcome

_DELIMITERS = ",;\t"


class TaskTimes(NamedTuple):
    """The run times of an earlier job's tasks, by index."""

    seconds: list[float]
    # How many of them timed out in their last try, and so need longer than `seconds` says.
    timed_out: int
    # How many tasks have no time here, since none of their tries succeeded or timed out.
    left_out: int


def read_task_times(text: str) -> TaskTimes:
    """Return each task's run time: that of its last try that succeeded or timed out.

    Only the column `seconds` is required. Raises ValueError.
    """
    delimiter = max(_DELIMITERS, key=text.lstrip().partition("\n")[0].count)
    try:
        rows = [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text), delimiter=delimiter)]
    except csv.Error as error:
        raise ValueError(str(error)) from None
    numbered = [(number, row) for number, row in enumerate(rows, 1) if any(row)]
    header = []
    if numbered:
        _, first_row = numbered.pop(0)
        header = [name.lower() for name in first_row]
    if "seconds" not in header:
        raise ValueError("it has no column named seconds; make it with: poolkeeper tasks JOB --csv")
    tries: dict[float, tuple[str, float]] = {}
    untimed: set[float] = set()
    for number, row in numbered:
        if any(row[len(header) :]):
            raise ValueError(f"row {number} has more cells than the header")
        cells = dict(zip(header, row, strict=False))
        outcome = cells.get("outcome", Outcome.SUCCEEDED)
        # Without a column `index`, the rows keep their order.
        index = _number(cells.get("index") or str(number), number)
        if outcome in (Outcome.SUCCEEDED, Outcome.TIMEOUT) and cells.get("seconds"):
            tries[index] = (outcome, _number(cells["seconds"], number))
        else:
            untimed.add(index)
    timed_out = sum(outcome == Outcome.TIMEOUT for outcome, _ in tries.values())
    if timed_out == len(tries):
        raise ValueError(
            "no row has the seconds of a try that succeeded; "
            "once a task has succeeded, make it with: poolkeeper tasks JOB --csv"
        )
    return TaskTimes([seconds for _, (_, seconds) in sorted(tries.items())], timed_out, len(untimed - tries.keys()))


def _number(cell: str, row: int) -> float:
    try:
        if 0 <= float(cell) < math.inf:
            return float(cell)
    except ValueError:
        pass
    raise ValueError(f"row {row} has {cell!r} where a number such as 12.5 belongs")


def resampled(times: list[float], count: int, seed: object) -> list[float]:
    """Return `count` run times. For a job of another size they are drawn from `times` at random, in their order."""
    if len(times) == count:
        return times
    positions = random.Random(str(seed)).choices(range(len(times)), k=count)
    return [times[position] for position in sorted(positions)]
