"""What the tasks of a job are, in terms that hold on every backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from poolkeeper.api.job import JobSpec, OptionalKeyRef, Volume
from poolkeeper.api.units import Resources
from poolkeeper.jobs.items import Items


@dataclass(frozen=True, slots=True)
class Inputs:
    """Holds what a job has read from other objects: variables, items and files."""

    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    items: Items | None = None
    # Values that must not be shown.
    hidden: tuple[str, ...] = field(default=(), repr=False)
    # The hidden values that come from Secrets, and so are masked in the tasks' own output too.
    secrets: tuple[str, ...] = field(default=(), repr=False)
    # Where the variables that come from Secrets were found, by name.
    secret_keys: Mapping[str, OptionalKeyRef] = field(default_factory=dict)
    # The job's `files`, by path.
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    # When the inputs were read, in milliseconds. The launcher tells by this which of two tries is the later.
    read_at: int = 0


class RunInfo(NamedTuple):
    """Holds what the launcher must know of the job's present run."""

    job_name: str = ""
    # When the run began, in milliseconds, or 0 for the first run.
    began: int = 0
    # The tasks that had not succeeded when the run began, such as 0-5,9.
    tasks: str = ""
    # When tasks last gave up their checkpoints, such as "1700000000000:0-5 1700000900000:9".
    fresh_checkpoints: str = ""
    # Task 0 deletes the results of removed rows up to this index. 0 if there are none to delete.
    clears_up_to: int = 0
    namespace: str = ""


NO_RUN_INFO = RunInfo()


def redact(text: str, secrets: tuple[str, ...]) -> str:
    """Masks each of `secrets` in the text. Clouds quote the request, with its variables, in their errors."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "[hidden]")
    return text


def paths_overlap(one: str, other: str) -> bool:
    """Whether two mount paths are the same, or one lies below the other."""
    first = PurePosixPath(one)
    second = PurePosixPath(other)
    return first.is_relative_to(second) or second.is_relative_to(first)


def _uses_storage_in_shell(spec: JobSpec) -> bool:
    """Whether a shell command uses TASK_STORAGE. Only then is there surely a shell to check the mount with."""
    if not any("TASK_STORAGE" in word for word in spec.command):
        return False
    has_shell = any(word.rpartition("/")[2] in ("sh", "bash") for word in spec.command)
    return has_shell and all(variable.name != "TASK_STORAGE" for variable in spec.env)


@dataclass(frozen=True, slots=True, eq=False)
class TaskSpec:
    """Describes what every task of a job runs and requests, in terms that hold on every backend."""

    count: int
    image: str | None
    command: Sequence[str]
    # None until the inputs have been read. No task starts before that.
    inputs: Inputs | None
    # Every variable that the job sets itself, and the Secret Manager paths of those that a VM must fetch.
    variable_names: Sequence[str]
    secret_paths: Mapping[str, str]
    base_request: Resources
    retry_memory_factor: float
    disk: int | None
    volumes: Sequence[Volume]
    timeout: float | None
    has_files: bool = False
    outputs: str | None = None
    checkpoints: bool = False
    run: RunInfo = NO_RUN_INFO
    uses_storage_in_shell: bool = False

    @classmethod
    def of(cls, spec: JobSpec, count: int, inputs: Inputs | None, run: RunInfo = NO_RUN_INFO) -> "TaskSpec":
        paths = {
            variable.name: variable.value_from.secret_manager
            for variable in spec.env
            if variable.value_from and variable.value_from.secret_manager
        }
        return cls(
            count=count,
            image=spec.image,
            command=spec.command,
            inputs=inputs,
            variable_names=tuple(variable.name for variable in spec.env),
            secret_paths=paths,
            base_request=spec.resources.request,
            retry_memory_factor=spec.retry_memory_factor,
            disk=spec.resources.disk,
            volumes=spec.volumes,
            timeout=spec.task_timeout,
            has_files=spec.files is not None,
            outputs=spec.outputs,
            checkpoints=spec.checkpoint_every is not None,
            run=run,
            uses_storage_in_shell=_uses_storage_in_shell(spec),
        )

    @property
    def scratch_paths(self) -> list[str]:
        return [volume.mount_path for volume in self.volumes if volume.scratch]

    @property
    def shared_volumes(self) -> list[Volume]:
        """The volumes that show files which exist outside the task."""
        return [volume for volume in self.volumes if not volume.scratch]

    @property
    def needs_storage(self) -> bool:
        return self.checkpoints or self.outputs is not None

    @property
    def needs_launcher(self) -> bool:
        return self.has_files or self.needs_storage or self.uses_storage_in_shell

    def request(self, memory_failures: int, node: Resources) -> Resources:
        """What a try books, after this many failures of its task that lack of memory could explain."""
        if not memory_failures:
            return self.base_request
        grown = self.base_request.memory * self.retry_memory_factor**memory_failures
        return self.base_request._replace(memory=max(self.base_request.memory, int(min(grown, node.memory))))

    def shared_variables(self, attempt: int, request: Resources) -> dict[str, str]:
        variables = {"TASK_COUNT": str(self.count), "TASK_ATTEMPT": str(attempt), "TASK_CPU": f"{request.cores:g}"}
        if request.memory:
            variables["TASK_MEMORY"] = str(request.memory)
        return variables

    def own_variables(self, index: int) -> dict[str, str]:
        variables = {"TASK_INDEX": str(index)}
        if self.inputs and self.inputs.items:
            variables |= self.inputs.items.variables(index)
        return variables

    def redact(self, text: str) -> str:
        """Masks the job's hidden values. Use it on whatever a cloud says about these tasks."""
        return redact(text, self.inputs.hidden) if self.inputs else text
