"""The spec of an ArrayJob."""

import math
import re
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from poolkeeper.api.azure import MountName
from poolkeeper.api.matrix import MAX_ITEM_LENGTH, MAX_TASKS, Matrix
from poolkeeper.api.model import (
    Argument,
    Image,
    Model,
    ObjectName,
    Rule,
    Text,
    Word,
    exactly_one_of,
    immutable,
    unchanged,
)
from poolkeeper.api.storage import OWN_FOLDER
from poolkeeper.api.units import Bytes, Millicores, PositiveSeconds, Resources, written

MAX_ITEMS = 100_000
MAX_RETRIES = 100
MAX_POOLS = 16
MAX_INDEXES_LENGTH = 32768
ITEM_PLACEHOLDER = "{item}"
INDEX_PLACEHOLDER = "{index}"
_IN_ORDER = ("InOrder", "IN_ORDER", "in-order")
_RESERVED_VARIABLES = r"^TASK_(INDEX|COUNT|ATTEMPT|CPU|MEMORY|ITEM|ITEM_.*)$"
_CHANGE_WITH_RERUN = (
    "image",
    "command",
    "env",
    "volumes",
    "files",
    "outputs",
    "checkpointEvery",
    "maxFailedTasks",
    "noRetryExitCodes",
    "retryMemoryFactor",
    "rerunOptions",
)
_RANGE = "[0-9]{1,7}(-[0-9]{1,7})?"
INDEXES_PATTERN = f"^{_RANGE}(,{_RANGE})*$"
_FORBIDDEN_OUTPUTS = f"^/|(^|/)[.][.](/|$)|^([.]/+)*{OWN_FOLDER.replace('.', '[.]')}(/|$)"

SheetFormat = Literal["Lines", "CSV", "TSV"]
_Path = Annotated[str, Field(max_length=1024, pattern=r"^/[^\x00-\x1f:,]*$")]


class KeyRef(Model):
    """Selects one key of a ConfigMap or a Secret."""

    name: ObjectName
    """The name of the ConfigMap or Secret, in the job's namespace."""
    key: Annotated[str, Field(max_length=253, pattern=r"^[-._a-zA-Z0-9]+$")]
    """The key to read."""


class OptionalKeyRef(KeyRef):
    """Selects one key of a ConfigMap or a Secret, which may be allowed to be missing."""

    optional: bool = False
    """Leave the variable unset if the object or key is missing."""


class ItemsFrom(Model):
    """Says where a job's sample sheet is, and how to read it."""

    rules: ClassVar = [
        Rule(
            "!(has(self.header) && self.header && has(self.format) && self.format == 'Lines')",
            "format Lines has no header; choose CSV or TSV",
            "header",
            lambda source: not (source.header and source.format == "Lines"),
        )
    ]

    config_map_key_ref: KeyRef
    """The ConfigMap and key that hold the sheet."""
    format: SheetFormat | None = None
    """The sheet's format. `CSV` and `TSV` start with a header row, and a column `read_1` becomes TASK_ITEM_READ_1.
    Default: chosen by the key's file extension, or else `Lines`."""
    header: bool | None = None
    """Whether the first row is a header. With false, it is a task too, and the columns are TASK_ITEM_1, TASK_ITEM_2 and
    so on. With true, it is the header even if it looks like data."""
    keep_all_rows: bool | None = None
    """For `CSV` and `TSV`: don't skip rows that look like comments, titles or sections. The first row is then the
    header, and all other rows are tasks."""


class ValueFrom(Model):
    """The source of an environment variable's value."""

    rules: ClassVar = [exactly_one_of("secret_key_ref", "config_map_key_ref", "secret_manager")]

    secret_key_ref: OptionalKeyRef | None = None
    """A key of a Secret labelled `poolkeeper.dev/task-env: "true"`."""
    config_map_key_ref: OptionalKeyRef | None = None
    """A key of a ConfigMap."""
    secret_manager: (
        Annotated[str, Field(max_length=512, pattern=r"^projects/[^/]+/secrets/[^/]+/versions/[^/]+$")] | None
    ) = None
    """Google: a Secret Manager version, which the VM reads itself."""


class EnvVar(Model):
    """An environment variable that every task gets."""

    rules: ClassVar = [
        Rule(
            "!(has(self.value) && has(self.valueFrom))",
            "set value or valueFrom, not both",
            holds=lambda variable: variable.value is None or variable.value_from is None,
        ),
        Rule(
            f"!self.name.matches('{_RESERVED_VARIABLES}')",
            "poolkeeper sets this variable itself; choose another name",
            "name",
            lambda variable: not re.search(_RESERVED_VARIABLES, variable.name),
        ),
    ]

    name: Annotated[str, Field(max_length=128, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
    """The variable's name, made of letters, digits and underscores."""
    value: Argument | None = None
    """The variable's value, which reaches the task unchanged."""
    value_from: ValueFrom | None = None
    """Read the value from a Secret, a ConfigMap or Secret Manager."""


class TaskResources(Model):
    """The CPU, memory, GPUs and disk that one task requests."""

    cpu: Millicores = written("1")
    """Cores for each task, such as 2, 0.5 or 500m."""
    memory: Bytes | None = None
    """Memory for each task, such as 4Gi."""
    gpu: Annotated[int, Field(ge=0, le=1024)] = 0
    """Whole GPUs for each task."""
    disk: Bytes | None = None
    """Scratch space: on Google's boot disk, or a pod's ephemeral storage."""

    @property
    def request(self) -> Resources:
        return Resources(self.cpu, self.memory or 0, self.gpu)


class Nfs(Model):
    """An NFS export that tasks mount."""

    server: Word
    """The NFS server's host name or address."""
    path: _Path
    """The exported path."""


class Scratch(Model):
    """An empty folder on the node's disk, which belongs to one try and goes with it."""


class Volume(Model):
    """A bucket, a file system or an empty folder that is mounted in every task."""

    rules: ClassVar = [
        exactly_one_of("gcs", "nfs", "pool_mount", "host_path", "scratch"),
        Rule(
            "!(has(self.scratch) && self.readOnly)",
            "a scratch volume starts empty, so it can't be read-only",
            "readOnly",
            lambda volume: not (volume.scratch and volume.read_only),
        ),
    ]

    mount_path: _Path
    """The path at which tasks see the volume."""
    read_only: bool = False
    """Mount the volume read-only."""
    gcs: Word | None = None
    """Google: a bucket or a folder in it, such as gs://bucket/dir."""
    nfs: Nfs | None = None
    """Google: an NFS export."""
    pool_mount: MountName | None = None
    """Azure: the name of one of the pool's `mounts`."""
    host_path: _Path | None = None
    """A local pool: a folder of the operator's machine."""
    scratch: Scratch | None = None
    """Any pool, for a task in a container: an empty folder that the task can write to. Write it as `{}`."""


class Files(Model):
    """Says where the scripts and small files that every task gets come from."""

    config_map: ObjectName
    """The name of a ConfigMap. Each key is a file, and `..` in a key stands for a slash. The key `files.tar.gz` is
    unpacked."""


class Dependency(Model):
    """An upstream job that this job waits for."""

    job: ObjectName
    """The name of the upstream ArrayJob, which is in the same namespace, in any pool."""
    when: Literal["Succeeded", "Ended", "EachTask"] = "Succeeded"
    """When this job starts. `Succeeded`: once the upstream job has succeeded. `Ended`: once it has succeeded or failed.
    `EachTask`: each task starts once the upstream task with the same index has succeeded."""


class RerunOptions(Model):
    """Changes which tasks one rerun runs, and with what inputs."""

    rules: ClassVar = [
        Rule(
            "!(has(self.indexes) && has(self.all) && self.all)",
            "set indexes or all, not both",
            holds=lambda options: not (options.indexes and options.all),
        )
    ]

    rerun: Annotated[int, Field(ge=1, le=10_000)]
    """The value of `spec.rerun` that these options are for. A later rerun ignores them."""
    reload: bool = False
    """Read the sheet and `files` again."""
    indexes: Annotated[str, Field(max_length=MAX_INDEXES_LENGTH, pattern=INDEXES_PATTERN)] | None = None
    """Run just these tasks, such as 6,18-20, even if they succeeded."""
    all: bool | None = None
    """Run every task, even those that succeeded."""
    fresh: bool | None = None
    """Drop the checkpoints of the tasks that run."""
    no_downstream: bool | None = None
    """Don't redo any task of the jobs that come after this one. Those jobs get the condition `Stale`."""


class JobSpec(Model):
    """Describes the tasks of an ArrayJob, and where and how they run."""

    rules: ClassVar = [
        exactly_one_of("pool", "pools"),
        Rule(
            "!has(self.pools) || self.pools.all(a, self.pools.exists_one(b, a == b))",
            "a pool is named twice",
            "pools",
            lambda job: len(set(job.pool_names)) == len(job.pool_names),
        ),
        exactly_one_of("count", "items", "items_from", "matrix"),
        Rule(
            f"!(self.schedulingPolicy in {list(_IN_ORDER)}) || !has(self.parallelism) || self.parallelism == 1",
            "InOrder runs one task at a time, so parallelism must be 1",
            "parallelism",
            lambda job: not job.in_order or job.parallelism in (None, 1),
        ),
        Rule("size(self.command) == 0 || self.command[0] != ''", "the program must not be empty", "command"),
        Rule(
            f"!has(self.outputs) || !self.outputs.matches('{_FORBIDDEN_OUTPUTS}')",
            f"outputs is a folder inside the pool's storage, so it can't start with / or {OWN_FOLDER}, or hold ..",
            "outputs",
            lambda job: not re.search(_FORBIDDEN_OUTPUTS, job.outputs or ""),
        ),
        Rule(
            f"!has(self.outputs) || !has(self.count) || !self.outputs.contains('{ITEM_PLACEHOLDER}')",
            f"a job with count has no items, so write {INDEX_PLACEHOLDER} in outputs",
            "outputs",
            lambda job: not (job.count and ITEM_PLACEHOLDER in (job.outputs or "")),
        ),
        Rule(
            f"!has(self.rerunOptions) || self.rerunOptions.rerun == self.rerun || ({unchanged('rerunOptions')})",
            "rerunOptions.rerun must be the new value of rerun",
            "rerunOptions",
        ),
        *immutable("pool", "pools", "count", "items", "itemsFrom", "matrix", "after"),
        Rule(
            f"(self.schedulingPolicy in {list(_IN_ORDER)}) == (oldSelf.schedulingPolicy in {list(_IN_ORDER)})",
            "schedulingPolicy is immutable; to change it, create a new job",
            "schedulingPolicy",
        ),
        Rule("self.rerun >= oldSelf.rerun", "rerun can only be raised", "rerun"),
        *(
            Rule(
                f"({unchanged(name)}) || self.rerun > oldSelf.rerun",
                f"{name} can change only with rerun; once the job has ended, raise rerun in the same edit",
                name,
            )
            for name in _CHANGE_WITH_RERUN
        ),
    ]

    pool: ObjectName | None = None
    """The ElasticPool to run in, in the same namespace."""
    pools: Annotated[list[ObjectName], Field(min_length=1, max_length=MAX_POOLS)] | None = None
    """Several ElasticPools to run in, in place of `pool`. Tasks go to the cheapest pool that has capacity now. Where
    prices tie or are missing, the order of this list decides."""
    count: Annotated[int, Field(ge=1, le=MAX_TASKS)] | None = None
    """The number of tasks. Each gets its index, from 0, as TASK_INDEX."""
    items: (
        Annotated[list[Annotated[Text, Field(max_length=MAX_ITEM_LENGTH)]], Field(min_length=1, max_length=MAX_ITEMS)]
        | None
    ) = None
    """One task runs for each item, and gets the item as TASK_ITEM."""
    items_from: ItemsFrom | None = None
    """One task runs for each row of a sample sheet. The sheet is pinned when the job starts."""
    matrix: Matrix | None = None
    """One task runs for each combination of values. For example, {lr: [0.1, 0.01], seed: [1, 2]} gives four tasks, each
    with TASK_ITEM_LR and TASK_ITEM_SEED. Names are sorted, and the last varies fastest."""
    after: Annotated[list[Dependency], Field(max_length=64)] = []
    """Jobs to wait for. When their tasks are redone, so are the tasks of this job that depend on them."""
    image: Image | None = None
    """A container image, which a kubernetes pool requires. A local pool needs podman or docker for it."""
    command: Annotated[list[Argument], Field(min_length=1, max_length=256)]
    """The command that each task runs, in place of the image's entrypoint. It is passed unchanged, with no shell or
    $(VAR) expansion."""
    env: Annotated[list[EnvVar], Field(max_length=128)] = []
    """Environment variables for every task."""
    resources: TaskResources = TaskResources()
    """The resources that one task needs."""
    volumes: Annotated[list[Volume], Field(max_length=16)] = []
    """Buckets, file systems and empty folders to mount in every task."""
    files: Files | None = None
    """Scripts and small files, which are put in each task's own working directory. They are pinned when the job
    starts."""
    outputs: Annotated[str, Field(max_length=512, pattern=r"^[^\x00-\x1f]+$")] | None = None
    """The folder of the pool's storage for results. When a task succeeds, what it left in TASK_OUTPUT is copied there.
    With `{item}` or `{index}` in the path, each task has a folder of its own."""
    scheduling_policy: Literal[
        "AsSoonAsPossible", "AS_SOON_AS_POSSIBLE", "as-soon-as-possible", "InOrder", "IN_ORDER", "in-order"
    ] = "AsSoonAsPossible"
    """`InOrder` runs one task at a time by rising index, retries included."""
    parallelism: Annotated[int, Field(ge=1, le=MAX_TASKS)] | None = None
    """The most tasks that may run at once, retries included. Default: as many as fit."""
    priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 0
    """Jobs with a higher priority go first. Among equals, owners get fair shares, and each owner's older job goes
    first. Running tasks are never evicted."""
    retries: Annotated[int, Field(ge=0, le=MAX_RETRIES)] = 0
    """More tries for each task after its own failures. Preemptions spend none of these retries."""
    max_failed_tasks: Annotated[int, Field(ge=0, le=MAX_TASKS)] | None = None
    """Stop the job once more than this many tasks have failed for good. Default: run all tasks, then fail if any
    did."""
    task_timeout: PositiveSeconds | None = None
    """End a try that runs longer than this. The try counts as a failure."""
    no_retry_exit_codes: Annotated[list[Annotated[int, Field(ge=1, le=255)]], Field(max_length=255)] = []
    """Exit codes that fail a task for good, with no retry."""
    retry_memory_factor: Annotated[float, Field(ge=1, le=16)] = 1
    """After a failure that a lack of memory could explain, the retry books this many times as much memory, up to a
    whole node."""
    suspend: bool = False
    """Start no more tasks. Running tasks finish."""
    cancel: bool | None = None
    """End the running tasks and fail the job. Its records and logs stay."""
    cancel_indexes: Annotated[str, Field(max_length=MAX_INDEXES_LENGTH, pattern=INDEXES_PATTERN)] | None = None
    """End just these tasks, such as 3,7-9. They count as failed, though not towards `maxFailedTasks`, and the other
    tasks go on."""
    rerun: Annotated[int, Field(ge=0, le=10_000)] = 0
    """Raise this number on a failed job to run the tasks that did not succeed, with fresh retries."""
    rerun_options: RerunOptions | None = None
    """Options for one rerun. With them, a job that succeeded can be rerun too."""
    ttl_seconds_after_finished: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    """Delete the job this long after it ends."""
    finish_within: PositiveSeconds | None = None
    """A deadline, counted from the job's creation, or from its rerun after it has ended. A pool with
    `spot.fallback: ForDeadlines` buys dedicated nodes to meet it."""
    expected_task_duration: PositiveSeconds | None = None
    """Your estimate of one task's run time, which is used until tasks have finished."""
    checkpoint_every: PositiveSeconds | None = None
    """Your promise that a task saves its state in TASK_CHECKPOINT this often, and resumes from there. The pool needs
    storage for this."""
    max_cost: Annotated[float, Field(gt=0, le=1e15, allow_inf_nan=False)] | None = None
    """A cap on the job's cost, in the currency of the pools' `prices`. No task starts that is expected to take the cost
    past the cap."""

    @property
    def pool_names(self) -> list[str]:
        if self.pools:
            return self.pools
        return [self.pool] if self.pool else []

    @property
    def has_several_pools(self) -> bool:
        """Whether the job has several pools."""
        return self.pools is not None and len(self.pools) > 1

    @property
    def in_order(self) -> bool:
        return self.scheduling_policy in _IN_ORDER

    @property
    def stated_count(self) -> int:
        """The number of tasks, or 0 if only the job's sheet can tell."""
        if self.matrix:
            return math.prod(map(len, self.matrix.values()))
        return self.count or len(self.items or ())

    @property
    def current_rerun_options(self) -> RerunOptions | None:
        """The options of the current rerun. None if there are none, or they were for an earlier rerun."""
        if self.rerun_options and self.rerun_options.rerun == self.rerun:
            return self.rerun_options
        return None


RERUN_NEEDS_FINISHED_JOB = Rule(
    "self.spec.rerun <= oldSelf.spec.rerun || (has(oldSelf.status) && has(oldSelf.status.phase) && "
    "(oldSelf.status.phase == 'Failed' || (oldSelf.status.phase == 'Succeeded' && "
    "has(self.spec.rerunOptions) && self.spec.rerunOptions.rerun == self.spec.rerun)))",
    "rerun can be raised only on a failed job, or with rerunOptions on one that succeeded",
    "spec.rerun",
)
