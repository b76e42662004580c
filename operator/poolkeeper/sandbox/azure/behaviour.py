"""What can be changed about the emulated service while it runs."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt

Rate = Annotated[float, Field(ge=0, le=1)]


class AzureBehaviour(BaseModel):
    """Durations are the service's, and are divided by the speedup, unless they say otherwise."""

    model_config = ConfigDict(validate_assignment=True, extra="forbid")

    spot_capacity: NonNegativeInt | None = None  # live spot nodes a pool
    restores_preempted: bool = False
    spot_core_quota: NonNegativeInt = 100_000
    dedicated_core_quota: NonNegativeInt = 100_000
    pool_quota: NonNegativeInt = 100
    active_job_quota: NonNegativeInt = 300
    allows_max_parallel_tasks: bool = False  # Microsoft support has to enable it
    start_task_fails: bool = False  # in pools that have one
    page_size: Annotated[int, Field(ge=1, le=1000)] = 1000

    boot_seconds: NonNegativeFloat = 240
    transition_seconds: NonNegativeFloat = 15  # the least time spent deleting, disabling, leaving and the like
    sample_lag_seconds: NonNegativeFloat = 60
    counts_lag_seconds: NonNegativeFloat = 0
    clock_offset_seconds: float = 0  # real; added to a formula's time()

    missing_sample_rate: Rate = 0
    throttle_rate: Rate = 0
    error_rate: Rate = 0
    hang_rate: Rate = 0
    lose_reply_rate: Rate = 0
    task_add_error_rate: Rate = 0  # single items of a bulk add that come back as ServerError

    run_commands: bool = True
    task_seconds: NonNegativeFloat = 0  # real; how long a task takes when commands are not run

    # Azure doesn't document these, so a client has to work with every setting.
    capitalises_enums: bool = True
    resets_history: Literal["never", "when_switched_on", "on_every_enable"] = "when_switched_on"
    evaluates_during_resize: bool = False
    filters_by_transition_time: bool = True
    filters_by_result: bool = True
    preempted_hold_quota: bool = True
    preempts_through_unusable: bool = False
    scale_in_takes_first: Literal["healthy", "dead"] = "healthy"
    preemption_counts_as_requeue: bool = True
    preemption_spends_retry: bool = False
    remove_nodes_needs_autoscale_off: bool = True
    samples_stopped_jobs: bool = False  # whether $ActiveTasks counts the queues of disabled and completed jobs
    spot_quota_code: Literal["AccountSpotCoreQuotaReached", "AccountLowPriorityCoreQuotaReached"] = (
        "AccountSpotCoreQuotaReached"
    )
