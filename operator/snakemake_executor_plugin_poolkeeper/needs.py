"""A Snakemake job's resources and container, as fields of an ArrayJob."""

import math
from dataclasses import dataclass, field
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.settings import DeploymentMethod

from snakemake_executor_plugin_poolkeeper import slurm
from snakemake_executor_plugin_poolkeeper.internals import (
    default_image,
    has_builtin_default,
    is_stated,
    members,
    resource_limits,
    resources_of,
)
from snakemake_executor_plugin_poolkeeper.site import Site

# The resources that we map to an ArrayJob's fields, or that Snakemake acts on itself.
_STANDARD = {"mem", "mem_mb", "mem_mib", "disk", "disk_mb", "disk_mib", "runtime", "tmpdir", "shell_exec"}
_MB = 10**6
_MIB = 2**20
_GB = 10**9


@dataclass(frozen=True)
class Needs:
    """The resources, time limit and image that one task needs."""

    cores: float
    # Bytes, or 0 for no request.
    memory: int
    disk: int
    gpus: int
    minutes: int
    image: str | None
    # The resources that have no effect.
    unmapped: frozenset[str] = field(compare=False)
    host_folders: tuple[str, ...] = ()

    @property
    def spec(self) -> dict[str, Any]:
        sizes = {name: _written(size) for name, size in (("memory", self.memory), ("disk", self.disk)) if size}
        # Snakemake allows a job no threads at all.
        resources = {"cpu": self.cores or "100m", "gpu": self.gpus, **sizes}
        spec: dict[str, Any] = {"resources": resources}
        if self.minutes:
            spec["taskTimeout"] = f"{self.minutes}m"
        if self.image:
            spec["image"] = self.image
        if self.host_folders:
            spec["volumes"] = [{"hostPath": folder, "mountPath": folder} for folder in self.host_folders]
        return spec

    def excess_over(self, site: Site) -> str | None:
        """Says why no node of the pool can run the task. None if one can."""
        node = site.node
        if self.gpus > node.gpus:
            return f"needs {self.gpus} GPUs, and a node of pool {site.pool} has {node.gpus}"
        if node.memory is not None and self.memory > node.memory:
            return f"needs {self.memory // _MB} MB of memory, and a node of pool {site.pool} has {node.memory // _MB}"
        return None


def needs_of(job: Any, workflow: Any, site: Site) -> Needs:
    request = _slurm_request(job)
    cores = min((request.cpus_per_task or job.threads) * request.tasks, site.node.cores)
    unmapped = request.unmapped - resource_limits(workflow).keys()
    disk = _disk(job, workflow, site)
    if not disk and _size(job, "disk") and not _is_guessed(job, "disk", workflow):
        unmapped.add("disk")
    return Needs(
        cores=min(cores, site.node.cpu),
        memory=_memory(job, workflow, site, request, cores),
        disk=disk,
        gpus=request.gpus,
        minutes=_number(job, "runtime"),
        image=_image(job, workflow) if site.runs_containers else None,
        unmapped=frozenset(unmapped),
        host_folders=site.host_folders,
    )


def _slurm_request(job: Any) -> slurm.Request:
    resources = {name: value for name, value in resources_of(job).items() if name not in _STANDARD}
    if job.is_group():
        for name in resources.keys() & slurm.RATIOS:
            resources[name] = max(_number(member, name) for member in members(job))
    try:
        return slurm.read(resources)
    except ValueError as error:
        raise WorkflowError(f"in the resources of {job.name}, {error}") from None


def _memory(job: Any, workflow: Any, site: Site, request: slurm.Request, cores: int) -> int:
    for_slurm = max(request.mem_mb, request.mem_mb_per_cpu * max(cores, 1)) * _MB
    memory = _size(job, "mem")
    if not _is_guessed(job, "mem", workflow):
        return max(memory, for_slurm)
    if for_slurm:
        return for_slurm
    # Snakemake's guesses follow the size of the input. Left exact, they would give each job an ArrayJob of its own.
    guess = math.ceil(memory / _GB) * _GB
    if site.node.memory is None:
        return guess
    return min(guess, site.node.memory // _MB * _MB)


def _disk(job: Any, workflow: Any, site: Site) -> int:
    disk = _size(job, "disk") if site.books_disk else 0
    if not disk or not _is_guessed(job, "disk", workflow):
        return disk
    # The guess for a job with no input is 50 GB, which would keep a pod off most nodes.
    if not site.sizes_disk:
        return 0
    if not job.input:
        return disk
    gigabytes: int = 2 ** math.ceil(math.log2(max(disk / _GB, 1)))
    return gigabytes * _GB


def _written(size: int) -> str:
    return f"{size // _MB}M" if size % _MB == 0 else f"{size // _MIB}Mi"


def _number(job: Any, name: str) -> int:
    value = resources_of(job).get(name) or 0
    if not str(value).removeprefix("-").isdecimal():
        raise WorkflowError(f"resource {name} of {job.name} must be a whole number, unlike {value!r}")
    return max(int(value), 0)


def _size(job: Any, kind: str) -> int:
    # The figure in MB is always there, if only as a default. The one in MiB is derived from it, unless it is stated.
    if is_stated(job, f"{kind}_mib"):
        return _number(job, f"{kind}_mib") * _MIB
    return _number(job, f"{kind}_mb") * _MB


def _is_guessed(job: Any, kind: str, workflow: Any) -> bool:
    """Whether the job's `mem` or `disk` is Snakemake's default guess, and not something that the user set."""
    if is_stated(job, kind) or is_stated(job, f"{kind}_mib"):
        return False
    return all(has_builtin_default(member, f"{kind}_mb", workflow) for member in members(job))


def names_image(job: Any, workflow: Any) -> bool:
    """Snakemake's default image doesn't count, nor does one that Snakemake starts itself."""
    if workflow.remote_execution_settings.container_image != default_image():
        return True
    if DeploymentMethod.APPTAINER in workflow.deployment_settings.deployment_method:
        return False
    return any(member.container_img_url for member in members(job))


def _image(job: Any, workflow: Any) -> str:
    default: str = workflow.remote_execution_settings.container_image
    # Snakemake then starts the rule's container itself, inside the task's.
    if DeploymentMethod.APPTAINER in workflow.deployment_settings.deployment_method:
        return default.removeprefix("docker://")
    images = {str(member.container_img_url) for member in members(job) if member.container_img_url} or {default}
    if len(images) > 1:
        raise WorkflowError(f"group {job.name} runs as one task, but its rules name {' and '.join(sorted(images))}")
    image = images.pop().removeprefix("docker://")
    if "://" in image or image.endswith((".sif", ".simg")):
        raise WorkflowError(f"the container of {job.name} must be a docker:// image, unlike {image}")
    return image
