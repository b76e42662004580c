"""The names that the service defines."""

from collections.abc import Iterable

from poolkeeper.formula.errors import Fault, did_you_mean
from poolkeeper.formula.syntax import AssignmentStatement, Name, Term
from poolkeeper.formula.values import TICKS_PER_MICROSECOND, TICKS_PER_SECOND, Interval, Value

DEDICATED_TARGET = "$TargetDedicatedNodes"
SPOT_TARGET = "$TargetLowPriorityNodes"
DEALLOCATION = "$NodeDeallocationOption"
TARGETS = (DEDICATED_TARGET, SPOT_TARGET)
WRITABLE: dict[str, type] = {DEDICATED_TARGET: float, SPOT_TARGET: float, DEALLOCATION: str}
MAX_TARGET = 2**31 - 1

DEALLOCATION_OPTIONS = ("requeue", "terminate", "taskcompletion", "retaineddata")
DEFAULT_DEALLOCATION = "requeue"

ALIASES = {
    "$TargetDedicated": DEDICATED_TARGET,
    "$TargetLowPriority": SPOT_TARGET,
    "$CurrentDedicated": "$CurrentDedicatedNodes",
}

# The service's plain numbers, each with the field of PoolState that gives its first value.
POOL_NUMBERS = {
    DEDICATED_TARGET: "target_dedicated",
    SPOT_TARGET: "target_low_priority",
    "$CurrentDedicatedNodes": "current_dedicated",
    "$CurrentLowPriorityNodes": "current_low_priority",
    "$TaskSlotsPerNode": "task_slots_per_node",
}

RETIRED_METRICS = frozenset(
    {
        "$WallClockSeconds",
        "$MemoryBytes",
        "$DiskBytes",
        "$DiskReadBytes",
        "$DiskWriteBytes",
        "$DiskReadOps",
        "$DiskWriteOps",
        "$NetworkInBytes",
        "$NetworkOutBytes",
        "$SampleNodeCount",
    }
)
METRICS = RETIRED_METRICS | {
    "$ActiveTasks",
    "$RunningTasks",
    "$PendingTasks",
    "$SucceededTasks",
    "$FailedTasks",
    "$PreemptedNodeCount",
    "$UsableNodeCount",
    "$CPUPercent",
}
FRACTIONAL_METRICS = frozenset({"$CPUPercent", "$WallClockSeconds"})

_TICKS_PER_DAY = 86_400 * TICKS_PER_SECOND
CONSTANTS: dict[str, Value] = {
    "TimeInterval_Zero": Interval(0),
    "TimeInterval_100ns": Interval(1),
    "TimeInterval_Microsecond": Interval(TICKS_PER_MICROSECOND),
    "TimeInterval_Millisecond": Interval(1000 * TICKS_PER_MICROSECOND),
    "TimeInterval_Second": Interval(TICKS_PER_SECOND),
    "TimeInterval_Minute": Interval(60 * TICKS_PER_SECOND),
    "TimeInterval_Hour": Interval(3600 * TICKS_PER_SECOND),
    "TimeInterval_Day": Interval(_TICKS_PER_DAY),
    "TimeInterval_Week": Interval(7 * _TICKS_PER_DAY),
    "TimeInterval_Year": Interval(365 * _TICKS_PER_DAY),
    **{option: option for option in DEALLOCATION_OPTIONS},
}

SERVICE_NAMES = frozenset({*WRITABLE, *ALIASES, *POOL_NUMBERS, *METRICS, *CONSTANTS})


def undefined_symbol(name: str, known: Iterable[str] = ()) -> Fault:
    return Fault(f"Undefined symbol: {name}{did_you_mean(name, known)}")


def assigned_variable(written: str) -> str:
    """The full name of the variable that an assignment writes. Raises Fault if the variable is read-only."""
    name = ALIASES.get(written, written)
    if name in SERVICE_NAMES and name not in WRITABLE:
        raise Fault(f"{written} is read-only")
    return name


def is_outranked(assignment: AssignmentStatement, earlier: AssignmentStatement | None) -> bool:
    """Whether the assignment is ignored: once a target is set by its full name, setting its alias changes nothing."""
    return assignment.name in ALIASES and earlier is not None and earlier.name not in ALIASES


def sampled_metric(owner: Term, method: str) -> str:
    """The metric that a sample method is called on."""
    if not isinstance(owner, Name):
        raise Fault(f"{method}() needs a sampled variable, such as $PendingTasks, before the dot")
    if owner.name not in METRICS:
        raise Fault(f"{owner.name} is not a sampled variable{did_you_mean(owner.name, METRICS)}")
    return owner.name


def require_deallocation_option(value: Value) -> None:
    if value not in DEALLOCATION_OPTIONS:
        raise Fault(f"{DEALLOCATION} must be one of {', '.join(DEALLOCATION_OPTIONS)}")


def node_count(name: str, target: float) -> int:
    if target >= MAX_TARGET + 1:
        raise Fault(f"Overflow: {name} is {target:g}")
    return max(0, int(target))
