"""Condition types and reasons."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from poolkeeper.api.model import Model


class ConditionType(StrEnum):
    """The `type` of each condition that a pool or a job can have."""

    READY = "Ready"
    ADMITTED = "Admitted"
    COMPLETE = "Complete"
    FAILED = "Failed"
    STALLED = "Stalled"
    QUOTA_BLOCKED = "QuotaBlocked"
    CAPACITY_SHORT = "CapacityShort"
    FORMULA_FAILING = "FormulaFailing"
    NODES_UNHEALTHY = "NodesUnhealthy"
    UPDATE_PENDING = "UpdatePending"
    OVERBOOKED = "Overbooked"
    AUTOSCALE_STALLED = "AutoscaleStalled"
    UNRUNNABLE_TASKS = "UnrunnableTasks"
    DEADLINE_AT_RISK = "DeadlineAtRisk"
    CLEANUP_BLOCKED = "CleanupBlocked"
    DEGRADED = "Degraded"
    SOURCE_CHANGED = "SourceChanged"
    RERUN_REFUSED = "RerunRefused"
    STALE = "Stale"


class Reason(StrEnum):
    """The `reason` of each condition, notice and Event."""

    # All is well.
    READY = "Ready"
    OBSERVING = "Observing"
    ADMITTED = "Admitted"
    ALL_TASKS_SUCCEEDED = "AllTasksSucceeded"
    RESOLVED = "Resolved"
    # A pool can't work.
    INVALID_SPEC = "InvalidSpec"
    INVALID_RULE = "InvalidRule"
    INVALID_FORMULA = "InvalidFormula"
    LOCAL_NOT_ALLOWED = "LocalNotAllowed"
    PODS_NOT_ALLOWED = "PodsNotAllowed"
    SERVICE_ACCOUNT_NOT_ALLOWED = "ServiceAccountNotAllowed"
    CLAIM_NOT_FOUND = "ClaimNotFound"
    IDENTITY_NOT_ALLOWED = "IdentityNotAllowed"
    SECRET_NOT_FOUND = "SecretNotFound"
    INVALID_CREDENTIALS = "InvalidCredentials"
    KUBERNETES_UNAVAILABLE = "KubernetesUnavailable"
    CLOUD_UNAVAILABLE = "CloudUnavailable"
    CLOUD_REJECTED = "CloudRejected"
    CLOUD_POOL_NOT_FOUND = "CloudPoolNotFound"
    OWNED_BY_ANOTHER = "OwnedByAnother"
    STATE_DIR_UNWRITABLE = "StateDirUnwritable"
    STORAGE_UNUSABLE = "StorageUnusable"
    STATUS_UNREADABLE = "StatusUnreadable"
    EARLIER_POOL_REMAINS = "EarlierPoolRemains"
    STATE_DIR_IN_USE = "StateDirInUse"
    WAITING_FOR_JOBS = "WaitingForJobs"
    DELETING = "Deleting"
    INTERNAL_ERROR = "InternalError"
    # A pool works, but badly.
    NO_RULE_GROWS_POOL = "NoRuleGrowsPool"
    QUOTA_EXCEEDED = "QuotaExceeded"
    ALLOCATION_FAILED = "AllocationFailed"
    EVALUATION_FAILED = "EvaluationFailed"
    START_TASK_FAILED = "StartTaskFailed"
    NODES_UNUSABLE = "NodesUnusable"
    NODES_FAIL_TASKS = "NodesFailTasks"
    NODES_OFFLINE = "NodesOffline"
    POOL_NOT_EMPTY = "PoolNotEmpty"
    NODE_EXCEEDS_MACHINE = "NodeExceedsMachine"
    EVALUATIONS_STOPPED = "EvaluationsStopped"
    SAMPLES_STOPPED = "SamplesStopped"
    TASK_EXCEEDS_SLOTS = "TaskExceedsSlots"
    QUEUE_MISCOUNTED = "QueueMiscounted"
    # A pod makes no progress.
    SCHEDULING_GATED = "SchedulingGated"
    UNSCHEDULABLE = "Unschedulable"
    IMAGE_NOT_PULLED = "ImageNotPulled"
    OUTSIDE_LIMIT_RANGE = "OutsideLimitRange"
    POD_SECURITY_REFUSED = "PodSecurityRefused"
    POD_REFUSED = "PodRefused"
    POD_NOT_STARTING = "PodNotStarting"
    NODE_LOST = "NodeLost"
    # A job waits.
    POOL_NOT_FOUND = "PoolNotFound"
    POOL_NOT_READY = "PoolNotReady"
    POOL_DELETING = "PoolDeleting"
    POOL_PAUSED = "PoolPaused"
    POOL_STALLED = "PoolStalled"
    POOL_UNHEALTHY = "PoolUnhealthy"
    POOL_UPDATE_PENDING = "PoolUpdatePending"
    POOL_BOOTING = "PoolBooting"
    POOL_FULL = "PoolFull"
    POOL_SHORT = "PoolShort"
    WAITING_FOR_QUOTA = "WaitingForQuota"
    EXCEEDS_QUOTA = "ExceedsQuota"
    INPUT_NOT_FOUND = "InputNotFound"
    SECRET_NOT_ALLOWED = "SecretNotAllowed"
    MAX_COST_REACHED = "MaxCostReached"
    MAX_CORES_REACHED = "MaxCoresReached"
    BUDGET_REACHED = "BudgetReached"
    INVALID_QUOTA = "InvalidQuota"
    USAGE_UNREADABLE = "UsageUnreadable"
    NO_CONTAINER_ENGINE = "NoContainerEngine"
    PRICES_MISSING = "PricesMissing"
    STORAGE_DIFFERS = "StorageDiffers"
    STORAGE_CHANGED = "StorageChanged"
    SUSPENDED = "Suspended"
    WAITING_FOR_UPSTREAM = "WaitingForUpstream"
    UPSTREAM_NOT_FOUND = "UpstreamNotFound"
    DEPENDENCY_CYCLE = "DependencyCycle"
    UNEQUAL_COUNTS = "UnequalCounts"
    LEDGER_UNREADABLE = "LedgerUnreadable"
    # A job fails.
    EXCEEDS_NODE_SIZE = "ExceedsNodeSize"
    EXCEEDS_MAX_CORES = "ExceedsMaxCores"
    INVALID_ITEMS = "InvalidItems"
    INVALID_ENV = "InvalidEnv"
    INVALID_FILES = "InvalidFiles"
    UNSUPPORTED_BY_BACKEND = "UnsupportedByBackend"
    CANCELLED = "Cancelled"
    UPSTREAM_FAILED = "UpstreamFailed"
    TASKS_FAILED = "TasksFailed"
    MAX_FAILED_TASKS_EXCEEDED = "MaxFailedTasksExceeded"
    ITEMS_OUT_OF_ORDER = "ItemsOutOfOrder"
    OUTPUT_CONFLICT = "OutputConflict"
    STORAGE_MISSING = "StorageMissing"
    NO_RESULTS = "NoResults"
    # A job's results are not those of its present inputs.
    UPSTREAM_CHANGED = "UpstreamChanged"
    UPSTREAM_REPLACED = "UpstreamReplaced"
    UPSTREAM_STALE = "UpstreamStale"
    ROWS_DIFFER = "RowsDiffer"
    COMMAND_CHANGED = "CommandChanged"
    RESULTS_OVERWRITTEN = "ResultsOverwritten"
    # A job's sheet or files have changed since they were pinned, or a rerun is refused.
    SHEET_CHANGED = "SheetChanged"
    FILES_CHANGED = "FilesChanged"
    SUCCEEDED_ROW_CHANGED = "SucceededRowChanged"
    NO_SUCH_TASK = "NoSuchTask"
    # A job is late.
    PROJECTED_LATE = "ProjectedLate"
    DEADLINE_MISSED = "DeadlineMissed"
    # Notices.
    FIELD_IGNORED = "FieldIgnored"
    PRICES_UNAVAILABLE = "PricesUnavailable"
    PRIORITY_LIMITED = "PriorityLimited"
    SIZE_IN_BYTES = "SizeInBytes"
    TABLE_READ_AS_LINES = "TableReadAsLines"
    ROWS_SKIPPED = "RowsSkipped"
    DOUBTFUL_ROWS = "DoubtfulRows"
    # Events only.
    RESTORED = "Restored"
    NODES_REMOVED = "NodesRemoved"
    DRIFT_REPAIRED = "DriftRepaired"
    RESIZE_ERRORS_REMAIN = "ResizeErrorsRemain"
    SLOTS_DIFFER_FROM_CORES = "SlotsDifferFromCores"
    DEDICATED_NODES_CHANGED = "DedicatedNodesChanged"


class Cause(NamedTuple):
    """A reason for programs, with a message for people."""

    reason: Reason
    message: str


class Problem(Exception):
    """An error whose cause is shown to the user, for example as a condition."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.cause = Cause(reason, message)

    def __reduce__(self) -> tuple[type["Problem"], tuple[Reason, str]]:
        """Makes a Problem picklable, so that a worker process can raise one."""
        return Problem, (self.cause.reason, self.cause.message)


Timestamp = Annotated[str, Field(json_schema_extra={"format": "date-time"})]


def timestamp(epoch: float) -> str:
    return datetime.fromtimestamp(epoch, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Condition(Model):
    """One aspect of the state of a pool or a job, in the standard form of Kubernetes."""

    type: str
    """What the condition is about."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause, as one word for programs."""
    message: str
    """The cause, and what to change."""
    last_transition_time: Timestamp
    """When `status` last changed."""
    observed_generation: int
    """The generation of the spec that the condition describes."""


class Notice(Model):
    """A warning about something that stops nothing, but may be a mistake."""

    reason: str
    """The kind of notice, as one word for programs."""
    message: str
    """What was noticed, and what to change if it is wrong."""


Conditions = Annotated[
    list[Condition],
    Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}),
]
