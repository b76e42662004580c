"""A task as a client sends it, in the fields of TES 1.1. Fields that TES doesn't have are dropped."""

from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, PrivateAttr, field_validator, model_validator

from poolkeeper.api import names

POOLS_TAG = f"{names.GROUP}/pools"
BUDGET_TAG = f"{names.GROUP}/budget"
# A client that can't send tags may send these as backend parameters.
OUR_TAGS = (names.RUN_LABEL, POOLS_TAG, BUDGET_TAG)

# No program can be given a null character.
_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_Gibibytes = Annotated[float, Field(ge=0, le=1e7, allow_inf_nan=False)]
_FileType = Literal["FILE", "DIRECTORY"]


class TesState(StrEnum):
    """The states that this server reports. Engines wait for ever on some of the others, or take them for the end."""

    QUEUED = "QUEUED"
    RUNNING = "RUNNING"
    COMPLETE = "COMPLETE"
    EXECUTOR_ERROR = "EXECUTOR_ERROR"
    SYSTEM_ERROR = "SYSTEM_ERROR"
    CANCELED = "CANCELED"


class TesInput(BaseModel):
    """A file or folder that is put at `path` before the task's commands run."""

    name: _Text | None = None
    description: _Text | None = None
    url: _Text | None = None
    path: _Text
    type: _FileType | None = None
    content: _Text | None = None
    streamable: bool | None = None

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not self.url and self.content is None:
            raise ValueError("an input needs url or content")
        return self


class TesOutput(BaseModel):
    """A file, folder or pattern that is copied to `url` after the task's commands have run."""

    name: _Text | None = None
    description: _Text | None = None
    url: _Text
    path: _Text
    path_prefix: _Text | None = None
    type: _FileType | None = None


class TesResources(BaseModel):
    """What a task needs of a node."""

    cpu_cores: Annotated[int, Field(ge=0, le=100_000)] | None = None
    preemptible: bool | None = None
    ram_gb: _Gibibytes | None = None
    disk_gb: _Gibibytes | None = None
    zones: list[_Text] | None = None
    backend_parameters: dict[str, str | None] | None = None
    backend_parameters_strict: bool | None = None
    _unknown_parameters: set[str] = PrivateAttr(default_factory=set)

    @property
    def unknown_parameters(self) -> set[str]:
        return self._unknown_parameters

    @model_validator(mode="after")
    def _keep_known_parameters(self) -> Self:
        """TES says that the keys have no case, and that a server must not store those that it doesn't know."""
        if self.backend_parameters is None:
            return self
        given = {key.lower(): value for key, value in self.backend_parameters.items() if value is not None}
        unknown = given.keys() - set(OUR_TAGS)
        self._unknown_parameters = {key[:100] for key in unknown}
        if self.backend_parameters_strict and unknown:
            raise ValueError(f"there is no backend parameter {min(unknown)[:100]!r}; use {', '.join(OUR_TAGS)}")
        self.backend_parameters = {key: value for key, value in given.items() if key in OUR_TAGS}
        return self


class TesExecutor(BaseModel):
    """One of a task's commands. They run in order."""

    image: Annotated[_Text, Field(min_length=1)]
    command: Annotated[list[_Text], Field(min_length=1)]
    workdir: _Text | None = None
    stdin: _Text | None = None
    stdout: _Text | None = None
    stderr: _Text | None = None
    env: dict[Annotated[str, Field(pattern=r"^[^\x00=]+$")], _Text] | None = None
    ignore_error: bool | None = None


class TesTask(BaseModel):
    """The body of a request that creates a task."""

    name: _Text | None = None
    description: _Text | None = None
    inputs: list[TesInput] | None = None
    outputs: list[TesOutput] | None = None
    resources: TesResources | None = None
    executors: Annotated[list[TesExecutor], Field(min_length=1)]
    volumes: list[_Text] | None = None
    tags: dict[str, str | None] | None = None

    @field_validator("tags")
    @classmethod
    def _drop_null_tags(cls, tags: dict[str, str | None] | None) -> dict[str, str | None] | None:
        return tags and {key: value for key, value in tags.items() if value is not None}

    @field_validator("executors")
    @classmethod
    def _share_one_image(cls, executors: list[TesExecutor]) -> list[TesExecutor]:
        if len({executor.image for executor in executors}) > 1:
            raise ValueError("a task runs in one container, so its executors need the same image; split the task")
        return executors

    @property
    def settings(self) -> dict[str, str]:
        """The task's tags and backend parameters, without those that are empty."""
        parameters = self.resources.backend_parameters if self.resources else None
        both = (parameters or {}) | (self.tags or {})
        return {key: value for key, value in both.items() if value}


class TaskRefused(Exception):
    """A well-formed task can't run here. It gets an id all the same, and ends with SYSTEM_ERROR and this reason."""
