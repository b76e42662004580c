"""Says which tasks can share an ArrayJob, and what that job looks like."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from poolkeeper.api import names
from poolkeeper.tes import script
from poolkeeper.tes.locations import StorageNames
from poolkeeper.tes.request import BUDGET_TAG, OUR_TAGS, POOLS_TAG, TaskRefused, TesResources, TesTask

# The run of tasks that name none.
DEFAULT_RUN = "tes"
# Cromwell's tag for the whole run, which its subworkflows share.
_CROMWELL_RUN_TAG = "root_workflow_id"
# A job outlives its end by this long, for its logs. The server keeps each task's result for good.
_JOB_TTL_SECONDS = 7 * 86400


@dataclass(frozen=True)
class ServedPools:
    """The pools that the server may use, and the storage that they share."""

    names: tuple[str, ...]
    storage: StorageNames
    # The pools for tasks that say `preemptible: false`. Without any, that field is ignored.
    dedicated: tuple[str, ...] = ()


@dataclass(frozen=True)
class JobTemplate:
    """Holds all that the tasks of one ArrayJob have in common. Tasks with equal templates are gathered."""

    image: str
    cores: int
    memory_mib: int
    disk_mib: int
    scratch_folders: tuple[str, ...]
    pools: tuple[str, ...]
    run: str
    budget: float | None

    def to_json(self) -> str:
        return _CODEC.dump_json(self).decode()

    @staticmethod
    def from_json(text: str) -> "JobTemplate":
        return _CODEC.validate_json(text)

    def job_spec(self, count: int, folder: str, expected_seconds: float | None) -> dict[str, Any]:
        """`folder` holds the tasks' scripts, on the storage."""
        sizes = {"memory": self.memory_mib, "disk": self.disk_mib}
        spec: dict[str, Any] = {"pools": list(self.pools)} if len(self.pools) > 1 else {"pool": self.pools[0]}
        spec |= {
            "count": count,
            "image": self.image,
            "command": ["/bin/sh", "-c", f'exec /bin/sh "$TASK_STORAGE/{folder}/$TASK_INDEX.sh"'],
            "resources": {"cpu": self.cores} | {name: f"{size}Mi" for name, size in sizes.items() if size},
            "volumes": [{"scratch": {}, "mountPath": path} for path in self.scratch_folders],
            "ttlSecondsAfterFinished": _JOB_TTL_SECONDS,
        }
        if expected_seconds:
            spec["expectedTaskDuration"] = f"{math.ceil(expected_seconds)}s"
        return spec


_CODEC = TypeAdapter(JobTemplate)


def template_of(task: TesTask, served: ServedPools) -> JobTemplate:
    """Raises `TaskRefused` if a tag or a path is wrong."""
    resources = task.resources or TesResources()
    settings = task.settings
    _refuse_misspelled_tags([*settings, *resources.unknown_parameters])
    run = settings.get(names.RUN_LABEL) or settings.get(_CROMWELL_RUN_TAG)
    return JobTemplate(
        image=task.executors[0].image,
        cores=resources.cpu_cores or 1,
        memory_mib=math.ceil((resources.ram_gb or 0) * 1024),
        disk_mib=math.ceil((resources.disk_gb or 0) * 1024),
        scratch_folders=script.scratch_folders(task, served.storage),
        pools=_pools(settings.get(POOLS_TAG), resources, served),
        run=run_label(run) if run else DEFAULT_RUN,
        budget=_budget(settings.get(BUDGET_TAG), run),
    )


def _refuse_misspelled_tags(keys: Sequence[str]) -> None:
    """If a mistyped budget were ignored, the run would have no limit."""
    for key in keys:
        if key.lower().startswith(f"{names.GROUP}/") and key not in OUR_TAGS:
            raise TaskRefused(f"there is no tag {key[:100]!r}; use {', '.join(OUR_TAGS)}")


def _pools(tag: str | None, resources: TesResources, served: ServedPools) -> tuple[str, ...]:
    chosen = served.names if tag is None else _pools_of_tag(tag, served)
    if resources.preemptible is False and served.dedicated:
        return tuple(name for name in chosen if name in served.dedicated) or served.dedicated
    return chosen


def _pools_of_tag(tag: str, served: ServedPools) -> tuple[str, ...]:
    chosen = tuple(dict.fromkeys(tag.replace(",", " ").split()))
    allowed: Sequence[str] = (*served.names, *served.dedicated)
    if not chosen or not set(chosen) <= set(allowed):
        raise TaskRefused(f"the tag {POOLS_TAG} is {tag[:100]!r}, but this server uses only {', '.join(allowed)}")
    return chosen


def _budget(tag: str | None, run: str | None) -> float | None:
    if tag is None:
        return None
    if not re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", tag.strip()):
        raise TaskRefused(f"the tag {BUDGET_TAG} takes a number such as 25 or 0.5, unlike {tag[:100]!r}")
    if run is None:
        raise TaskRefused(f"a budget is for one run, so name the run in the tag {names.RUN_LABEL} too")
    return float(tag)


def run_label(run: str) -> str:
    """A name that no label can hold gets a digest, so that it stays apart from similar names."""
    if re.fullmatch(names.LABEL_VALUE, run):
        return run
    return f"{name_stem(run) or 'run'}-{digest(run)}"


def name_stem(text: str) -> str:
    """What the name of a Kubernetes object can hold of the text."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:40].rstrip("-")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
