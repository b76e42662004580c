"""Reads the resources that profiles for Snakemake's Slurm executor set. No I/O."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

# These resources are counts for each core, GPU or task. Snakemake adds them up over a group's jobs, which makes
# no sense.
RATIOS = ("mem_mb_per_cpu", "cpus_per_gpu", "tasks", "ntasks", "tasks_per_node", "tasks_per_gpu", "nodes")
_COUNTS = (*RATIOS, "cpus_per_task")
_GPU_NAMES = ("gpu", "gpus", "nvidia_gpu")
# The options of sbatch that `slurm_extra` may hold, and the resource that each stands for.
_OPTIONS = {
    "--cpus-per-task": "cpus_per_task",
    "-c": "cpus_per_task",
    "--cpus-per-gpu": "cpus_per_gpu",
    "--ntasks": "tasks",
    "-n": "tasks",
    "--ntasks-per-node": "tasks_per_node",
    "--mem": "mem_mb",
    "--mem-per-cpu": "mem_mb_per_cpu",
    "--gres": "gres",
    "--gpus": "gpus",
    "--gpus-per-node": "gpus",
    "-G": "gpus",
}
_MB_IN = {"K": 2**10 / 10**6, "M": 2**20 / 10**6, "G": 2**30 / 10**6, "T": 2**40 / 10**6}


@dataclass
class Request:
    """What a job's Slurm resources ask for. 0 stands for no request."""

    cpus_per_task: int = 0
    tasks: int = 1
    gpus: int = 0
    mem_mb: int = 0
    mem_mb_per_cpu: int = 0
    # The resources that an ArrayJob has no field for.
    unmapped: set[str] = field(default_factory=set)


def read(resources: Mapping[str, Any]) -> Request:
    """Raises ValueError for a value that makes no sense."""
    request = Request()
    resources = dict(resources)
    for option, value in _options(str(resources.pop("slurm_extra", ""))):
        if option not in _OPTIONS:
            request.unmapped.add(f"slurm_extra {option}")
        elif option.startswith("--mem"):
            resources[_OPTIONS[option]] = _megabytes(option, value)
        else:
            resources[_OPTIONS[option]] = value
    counts = {name: _count(name, resources.pop(name, 0)) for name in (*_COUNTS, "mem_mb")}
    for name in _GPU_NAMES:
        request.gpus = max(request.gpus, _gpus(name, str(resources.pop(name, 0)), request))
    request.gpus = max(request.gpus, _gres_gpus(str(resources.pop("gres", "")), request))
    gpu_tasks = counts["tasks_per_gpu"] * request.gpus
    request.tasks = max(1, counts["tasks"], counts["ntasks"], counts["tasks_per_node"], gpu_tasks)
    request.cpus_per_task = math.ceil(counts["cpus_per_gpu"] * request.gpus / request.tasks) or counts["cpus_per_task"]
    request.mem_mb = counts["mem_mb"]
    request.mem_mb_per_cpu = counts["mem_mb_per_cpu"]
    if counts["nodes"] > 1:
        request.unmapped.add("nodes")
    request.unmapped.update(resources)
    return request


def _unquoted(text: str) -> str:
    """Removes the second pair of quotes, which profiles add so that Snakemake doesn't take a text for Python."""
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _options(text: str) -> Iterator[tuple[str, str]]:
    try:
        words = shlex.split(_unquoted(text))
    except ValueError as error:
        raise ValueError(f"slurm_extra can't be read: {error}") from None
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            option, _, value = word.partition("=")
            yield option, value or following
        elif word.startswith("-"):
            yield word[:2], word[2:] or following


def _count(name: str, value: Any) -> int:
    """Reads a whole number. A negative number gives 0, since the Slurm executor takes it for no request."""
    text = _unquoted(str(value or 0))
    if not re.fullmatch(r"-?[0-9]+", text):
        raise ValueError(f"{name} must be a whole number, unlike {value!r}")
    return max(int(text), 0)


def _megabytes(option: str, size: str) -> int:
    if not (match := re.fullmatch(r"([0-9]+)([KMGT]?)B?", size.upper())):
        raise ValueError(f"{option} in slurm_extra must be a size such as 4G, unlike {size!r}")
    return math.ceil(int(match[1]) * _MB_IN[match[2] or "M"])


def _gpus(name: str, text: str, request: Request) -> int:
    """The number of GPUs in a text such as `2` or `a100:2`."""
    model, _, count = _unquoted(text).rpartition(":")
    if model:
        request.unmapped.add(f"the GPU model {model}")
    return _count(name, count)


def _gres_gpus(text: str, request: Request) -> int:
    """The number of GPUs in a list such as `gpu:a100:2,scratch:100G`. The model and the count are optional."""
    total = 0
    for entry in filter(None, _unquoted(text).split(",")):
        name, *details = re.split("[:=]", entry.strip().removeprefix("gres:").removeprefix("gres/"))
        if name != "gpu":
            request.unmapped.add(f"gres {name}")
        elif len(details) > 1 or (details and details[0].isdecimal()):
            total += _gpus("the count in gres", ":".join(details), request)
        else:
            total += _gpus("gres", ":".join([*details, "1"]), request)
    return total
