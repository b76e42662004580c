"""Everything about the emulated service that a caller can change."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from poolkeeper.sandbox.bucket_mounts import BucketMounts
from poolkeeper.sandbox.containers import Engine
from poolkeeper.sandbox.google.machines import CPU_METRICS, GPU_METRICS
from poolkeeper.sandbox.unverified import UNVERIFIED

DAY = 86_400
Rate = Annotated[float, Field(ge=0, le=1)]


def generous_quotas() -> dict[str, float]:
    return {
        **dict.fromkeys([*CPU_METRICS.values(), "CPUS_ALL_REGIONS"], 100_000),
        **dict.fromkeys([*GPU_METRICS.values(), "GPUS_ALL_REGIONS"], 1_000),
        **{f"PREEMPTIBLE_{metric}": 0 for metric in GPU_METRICS.values() if metric.startswith("NVIDIA")},
        **dict.fromkeys(["PREEMPTIBLE_CPUS", "PREEMPTIBLE_LOCAL_SSD_GB"], 0),
        **dict.fromkeys(["IN_USE_ADDRESSES", "INSTANCES", "REGIONAL_INSTANCE_GROUP_MANAGERS"], 10_000),
        **dict.fromkeys(["SSD_TOTAL_GB", "DISKS_TOTAL_GB", "HDB_TOTAL_GB", "LOCAL_SSD_TOTAL_GB"], 10_000_000),
    }


class GoogleBehaviour(BaseModel):
    """The quotas, delays, fault rates and undocumented choices of the emulated Google Cloud services."""

    model_config = ConfigDict(validate_assignment=True, extra="forbid")

    # A metric left out of `quotas` has no limit.
    quotas: dict[str, NonNegativeFloat] = Field(default_factory=generous_quotas)
    other_usage: dict[str, NonNegativeFloat] = {}
    hidden_quotas: set[str] = set()
    compute_readable: bool = True
    logs_readable: bool = True
    billing_api_enabled: bool = True
    # The rows of the Billing Catalog, in place of the made-up ones.
    skus: list[dict[str, object]] | None = None
    empty_log_pages: NonNegativeInt = 0  # how many pages that hold only a token come first in a search of the logs
    quota_check: Literal["Queued", "CreatingVms"] = "Queued"
    spot_capacity: NonNegativeInt | None = None
    instance_templates: dict[str, str] = {}  # name -> machine type
    reject_jobs: str | None = None
    agents_report: bool = True  # if False, the VMs act as if they lacked a role or a route to Batch

    # The settings below are in the service's time, so durations are divided by the speedup.
    queue_seconds: NonNegativeFloat = 10
    boot_seconds: NonNegativeFloat = 120
    assigned_seconds: NonNegativeFloat = 0
    image_pull_seconds: NonNegativeFloat = 0
    # A lap is how long a job without VMs stays SCHEDULED, and how often a shortage is reported.
    lap_seconds: NonNegativeFloat = 1200
    vm_removal_seconds: NonNegativeFloat = 30
    tasks_listed_after_seconds: NonNegativeFloat = 30
    max_queued_seconds: NonNegativeFloat = 2 * DAY
    retention_seconds: NonNegativeFloat = 60 * DAY
    log_lag_seconds: NonNegativeFloat = 3
    log_reads_per_minute: NonNegativeInt = 60

    # The settings below are in real time, which is what the tasks and the client run on.
    run_commands: bool = True
    mounts_are_empty: bool = False  # a folder of the node stands where each bucket should be
    real_mounts: bool = False  # see sandbox/bucket_mounts.py
    task_seconds: NonNegativeFloat = 0
    max_running_seconds: NonNegativeFloat = 14 * DAY
    reads_per_minute: NonNegativeInt = 15_000
    mutations_per_minute: NonNegativeInt = 6_000

    unknown_enums: bool = False  # SCHEDULED and ASSIGNED are sent as a number the SDK doesn't know
    max_page_size: PositiveInt = 500

    throttle_rate: Rate = 0
    error_rate: Rate = 0
    hang_rate: Rate = 0
    lose_reply_rate: Rate = 0

    # Google documents none of the behaviours below, so a client has to cope with every value of each.
    failure_stops_siblings: Annotated[bool, UNVERIFIED] = False
    in_order_continues_after_failure: Annotated[bool, UNVERIFIED] = True
    in_order_retries_first: Annotated[bool, UNVERIFIED] = True
    in_order_needs_parallelism: Annotated[bool, UNVERIFIED] = True
    failed_between_attempts: Annotated[bool, UNVERIFIED] = False
    replayed_request: Annotated[Literal["Original", "Current", "AlreadyExists"], UNVERIFIED] = "Original"
    # Failed: running tasks fail and the rest are unexecuted. Unchanged: all keep their last state.
    tasks_after_cancel: Annotated[Literal["Failed", "Unexecuted", "Unchanged"], UNVERIFIED] = "Failed"
    cancel_finished_fails: Annotated[bool, UNVERIFIED] = True
    idle_vms_removed: Annotated[bool, UNVERIFIED] = False
    shuffle_events: Annotated[bool, UNVERIFIED] = False
    shuffle_tasks: Annotated[bool, UNVERIFIED] = False
    # Whether the project's number replaces its id in the names of groups and tasks, in events and in errors.
    use_project_number: Annotated[bool, UNVERIFIED] = True
    # Whether a list's filter may say createTime for create_time.
    filter_takes_camel_case: Annotated[bool, UNVERIFIED] = True
    # Whether a task gets SIGTERM at its time limit, before it is killed.
    warns_at_time_limit: Annotated[bool, UNVERIFIED] = False


@dataclass
class EmulatorState:
    """The state that all parts of the emulator share. They read it at each use, since a caller may change it."""

    folder: Path
    speedup: float
    engine: Engine | None = None
    behaviour: GoogleBehaviour = field(default_factory=GoogleBehaviour)
    secrets: dict[str, str] = field(default_factory=dict)
    mounts: BucketMounts = field(default_factory=BucketMounts)

    def real_seconds(self, service_seconds: float) -> float:
        return service_seconds / self.speedup
