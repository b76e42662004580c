"""What can be changed about the emulated service while it runs."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt

from poolkeeper.sandbox.unverified import UNVERIFIED

Rate = Annotated[float, Field(ge=0, le=1)]


class AzureBehaviour(BaseModel):
    """The quotas, delays, fault rates and undocumented choices of the emulated Azure Batch.

    Durations are in the service's time, and are divided by the speedup, unless they are marked as real time.
    """

    model_config = ConfigDict(validate_assignment=True, extra="forbid")

    spot_capacity: NonNegativeInt | None = None  # the most live spot nodes that each pool can have
    restores_preempted: bool = False
    spot_core_quota: NonNegativeInt = 100_000
    dedicated_core_quota: NonNegativeInt = 100_000
    pool_quota: NonNegativeInt = 100
    active_job_quota: NonNegativeInt = 300
    allows_max_parallel_tasks: bool = False  # Microsoft support has to enable this for an account
    start_task_fails: bool = False  # only affects pools that have a start task
    disk_holds_tasks: NonNegativeInt | None = None  # how many ended tasks' containers or files fit on a node
    page_size: Annotated[int, Field(ge=1, le=1000)] = 1000

    boot_seconds: NonNegativeFloat = 240
    transition_seconds: NonNegativeFloat = 15  # the least time spent deleting, disabling, leaving and the like
    sample_lag_seconds: NonNegativeFloat = 60
    counts_lag_seconds: NonNegativeFloat = 0
    clock_offset_seconds: float = 0  # real time; added to a formula's time()

    missing_sample_rate: Rate = 0
    throttle_rate: Rate = 0
    error_rate: Rate = 0
    hang_rate: Rate = 0
    lose_reply_rate: Rate = 0
    task_add_error_rate: Rate = 0  # single items of a bulk add that come back as ServerError

    # The rows of Retail Prices, in place of the made-up ones.
    retail_prices: list[dict[str, Any]] | None = None

    run_commands: bool = True
    mounts_are_empty: bool = False  # a folder of the node stands where each bucket should be
    real_mounts: bool = False  # see sandbox/bucket_mounts.py
    task_seconds: NonNegativeFloat = 0  # real time; how long a task takes when commands are not run

    # Azure doesn't document the behaviours below, so a client has to work with every value of each.
    capitalises_enums: Annotated[bool, UNVERIFIED] = True
    trims_formula: Annotated[bool, UNVERIFIED] = True
    resets_history: Annotated[Literal["never", "when_switched_on", "on_every_enable"], UNVERIFIED] = "when_switched_on"
    # What max() and the like do in a formula when they have no samples.
    empty_vector_gives: Annotated[Literal["error", "zero"], UNVERIFIED] = "error"
    evaluates_during_resize: Annotated[bool, UNVERIFIED] = False
    empty_resize_clears_errors: Annotated[bool, UNVERIFIED] = True
    remove_nodes_needs_autoscale_off: Annotated[bool, UNVERIFIED] = True
    filters_by_transition_time: Annotated[bool, UNVERIFIED] = True
    filters_by_result: Annotated[bool, UNVERIFIED] = True
    # Whether $ActiveTasks counts the queues of disabled and completed jobs.
    samples_stopped_jobs: Annotated[bool, UNVERIFIED] = False

    preempted_hold_quota: Annotated[bool, UNVERIFIED] = True
    preempts_through_unusable: Annotated[bool, UNVERIFIED] = False
    scale_in_takes_first: Annotated[Literal["healthy", "dead"], UNVERIFIED] = "healthy"
    preemption_counts_as_requeue: Annotated[bool, UNVERIFIED] = True
    preemption_spends_retry: Annotated[bool, UNVERIFIED] = False
    spot_quota_code: Annotated[
        Literal["AccountSpotCoreQuotaReached", "AccountLowPriorityCoreQuotaReached"], UNVERIFIED
    ] = "AccountSpotCoreQuotaReached"
    # Whether a quota error stops the formula from running, until autoscale is switched off and on again.
    stalls_after_quota_error: Annotated[bool, UNVERIFIED] = False

    timeout_failure_code: Annotated[Literal["FailureExitCode", "TaskEnded"], UNVERIFIED] = "FailureExitCode"
    # Whether $NAME in a variable's value is replaced on the node.
    expands_variables: Annotated[bool, UNVERIFIED] = True
    # Whether run options may be written --name=value.
    reads_joined_options: Annotated[bool, UNVERIFIED] = True
    # The user in the container of a task with admin elevation. Microsoft's page on containers says root.
    admin_containers_run_as: Annotated[Literal["image", "root"], UNVERIFIED] = "root"
    # Whether run options can use the variable of a folder that is not attached. The container itself lacks it.
    options_see_unattached_folders: Annotated[bool, UNVERIFIED] = False
    # Whether a job's variables are limited to 32,768 characters, as a start task's variables are.
    limits_job_variables: Annotated[bool, UNVERIFIED] = False
    # Whether a task gets SIGTERM at its time limit, before it is killed.
    warns_at_time_limit: Annotated[bool, UNVERIFIED] = False
