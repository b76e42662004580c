"""Works out what a list of sbatch's options asks for."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from poolkeeper.sbatch import values
from poolkeeper.sbatch.options import SKIPPED, Option

T = TypeVar("T")
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
# Of each group, the last option that is given replaces the others.
_RIVALS = (
    _MEMORY_OPTIONS,
    ("gres", "gpus", "gpus-per-node", "gpus-per-task"),
    ("cpus-per-task", "cpus-per-gpu"),
    ("requeue", "no-requeue"),
)


class Directives:
    """The checked options of one submission. A later option overrides an earlier one."""

    def __init__(self, options: Sequence[Option]) -> None:
        self._options: dict[str, Option] = {}
        for option in options:
            for rival in next((group for group in _RIVALS if option.name in group), ()):
                self._options.pop(rival, None)
            self._options[option.name] = option
        if (self.parsed("nodes", values.fewest_nodes) or 1) > 1:
            raise self._options["nodes"].refused("a task runs on one node")
        if no_requeue := self.option("no-requeue"):
            advice = "if the script can start twice, add --sbatch=--requeue"
            raise no_requeue.refused(f"a task that is preempted or stopped always starts again; {advice}")
        self.array = self.parsed("array", values.array)
        # Slurm starts the script once, with cores for this many processes.
        self.processes = self.parsed("ntasks", values.count) or self.parsed("ntasks-per-node", values.count) or 1
        self._gpus = self._read_gpus()
        self.time_limit = self.parsed("time", values.time_limit)
        self.dependencies = self.parsed("dependency", values.dependencies) or []
        self.disk = self.parsed("tmp", values.size)
        self._memory = {name: self.parsed(name, values.size) for name in _MEMORY_OPTIONS}
        self.appends = self.parsed("open-mode", _appends) or False

    def option(self, name: str) -> Option | None:
        return self._options.get(name)

    def text(self, name: str) -> str | None:
        return self.parsed(name, str)

    def parsed(self, name: str, parse: Callable[[str], T]) -> T | None:
        option = self.option(name)
        try:
            return None if option is None else parse(option.value)
        except ValueError as error:
            raise self._options[name].refused(error) from None

    def _read_gpus(self) -> values.Gpus:
        if each := self.parsed("gpus-per-task", values.gpus):
            return each._replace(number=each.number * self.processes)
        stated = self.parsed("gpus", values.gpus) or self.parsed("gpus-per-node", values.gpus)
        return stated or self.parsed("gres", values.gres) or values.Gpus(0, [])

    @property
    def gpus(self) -> int:
        return self._gpus.number

    def cores(self, gpus: int) -> int:
        if for_each_gpu := self.parsed("cpus-per-gpu", values.count):
            return max(1, for_each_gpu * gpus)
        return (self.parsed("cpus-per-task", values.count) or 1) * self.processes

    def memory(self, cores: float, gpus: int) -> int | None:
        """In bytes. 0 means all of a node's memory, as in Slurm."""
        for name, times in (("mem", 1), ("mem-per-cpu", cores), ("mem-per-gpu", max(gpus, 1))):
            if (size := self._memory[name]) is not None:
                return math.ceil(size * times)
        return None

    @property
    def skipped(self) -> list[str]:
        names = [f"--{name}" for name in self._options if name in SKIPPED]
        return [*names, *(f"the GPU type {kind}" for kind in self._gpus.types)]


def _appends(open_mode: str) -> bool:
    if open_mode not in ("append", "truncate"):
        raise ValueError("it is append or truncate")
    return open_mode == "append"
