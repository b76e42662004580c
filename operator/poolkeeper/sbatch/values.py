"""Parses the values of sbatch's options, in the forms that its manual gives. Each function raises ValueError."""

import math
import re
from typing import NamedTuple

import durationpy

from poolkeeper.api import spellings
from poolkeeper.api.job import MAX_ITEMS

MIB = 2**20
_UNITS = {"K": 2**10, "M": MIB, "G": 2**30, "T": 2**40}
_RANGE = re.compile(r"(?P<first>[0-9]{1,9})(-(?P<last>[0-9]{1,9})(:(?P<step>[0-9]{1,9}))?)?")
_WHEN = {"afterok": "Succeeded", "afterany": "Ended", "aftercorr": "EachTask"}


class TaskIds(NamedTuple):
    """The task ids of a job array, in rising order."""

    ids: list[int]
    # The most tasks that may run at once.
    limit: int | None

    @property
    def step(self) -> int:
        steps = {later - earlier for earlier, later in zip(self.ids, self.ids[1:], strict=False)}
        return steps.pop() if len(steps) == 1 else 1


def array(text: str) -> TaskIds:
    ranges, percent, limit = text.partition("%")
    if percent and not re.fullmatch("[0-9]{1,7}", limit):
        raise ValueError("write the most tasks at once after the %, as in 1-100%10")
    ids: set[int] = set()
    for part in ranges.removeprefix("[").removesuffix("]").split(","):
        if not (found := _RANGE.fullmatch(part)):
            raise ValueError("write it like 0-15, 0,6,16-32 or 1-99:2%10; a variable is not filled in here")
        first = int(found["first"])
        last = int(found["last"] or first)
        step = int(found["step"] or 1)
        if last < first or step == 0:
            raise ValueError(f"the range {part} must rise")
        span = range(first, last + 1, step)
        ids.update(span[: MAX_ITEMS + 1])
        if len(ids) > MAX_ITEMS:
            raise ValueError(f"an array has at most {MAX_ITEMS:,} tasks")
    # Slurm takes %0 for no limit.
    return TaskIds(sorted(ids), int(limit or 0) or None)


def time_limit(text: str) -> str:
    """Slurm rounds a limit up to whole minutes."""
    if not re.fullmatch(r"([0-9]+-)?[0-9]+(:[0-9]+){0,2}|-1|unlimited|infinite", text, re.IGNORECASE):
        raise ValueError("write it like 90, 01:30:00 or 2-12:00:00")
    seconds = durationpy.from_str(spellings.time_limit(text)).total_seconds()
    return f"{math.ceil(seconds / 60)}m" if seconds else spellings.NO_TIME_LIMIT


def size(text: str) -> int:
    """In bytes. A bare number is in MiB."""
    if not (found := re.fullmatch(r"(?P<number>[0-9]+(\.[0-9]+)?)((?P<unit>[KMGT])i?B?)?", text, re.IGNORECASE)):
        raise ValueError("write it like 4000, 500M or 4G")
    return math.ceil(float(found["number"]) * _UNITS[(found["unit"] or "M").upper()])


def count(text: str) -> int:
    if not re.fullmatch("0*[1-9][0-9]{0,5}", text):
        raise ValueError("it takes a whole number from 1")
    return int(text)


def fewest_nodes(text: str) -> int:
    return count(text.partition("-")[0])


class Gpus(NamedTuple):
    """A request for GPUs."""

    number: int
    # A pool has only one type of GPU, so these choose nothing.
    types: list[str]


def gpus(text: str) -> Gpus:
    """Reads the value of --gpus and its like: a list of [TYPE:]NUMBER."""
    parts = [part.rpartition(":") for part in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,4}", number) for _, _, number in parts):
        raise ValueError("write it like 2 or a100:2")
    return Gpus(sum(int(number) for _, _, number in parts), [kind for kind, _, _ in parts if kind])


def gres(text: str) -> Gpus:
    """Reads a list of NAME[:TYPE][:NUMBER], in which every name must be gpu."""
    if text.lower() == "none":
        return Gpus(0, [])
    requests = []
    for part in text.split(","):
        name, *rest = re.sub("^gres[:/]", "", part).split(":")
        if name != "gpu":
            raise ValueError(f"a pool has GPUs, but no {name}; for scratch space use --tmp")
        if not rest or not rest[-1].isdecimal():
            rest.append("1")
        requests.append(":".join(rest))
    return gpus(",".join(requests))


def dependencies(text: str) -> list[tuple[str, str]]:
    """Each job that is waited for, with the `when` of an ArrayJob's `after`."""
    if "?" in text:
        raise ValueError("a job waits for all the jobs that it names, and not for any one of them")
    found = []
    for part in text.split(","):
        kind, *jobs = part.split(":")
        if kind.isdecimal() and not jobs:
            kind, jobs = "afterany", [kind]
        if kind not in _WHEN:
            raise ValueError("only afterok, afterany and aftercorr are supported")
        if not jobs or not all(re.fullmatch(r"[\w.-]+", job) for job in jobs):
            raise ValueError(f"name jobs, as in {kind}:trim:align; a variable is not filled in here")
        if any(re.fullmatch("[0-9]+_[0-9]+", job) for job in jobs):
            raise ValueError("a job waits for whole jobs, and not for one task of an array")
        found += [(job, _WHEN[kind]) for job in jobs]
    return found
