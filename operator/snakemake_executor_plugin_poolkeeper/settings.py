"""The flags. Snakemake puts `--poolkeeper-` before each name."""

from dataclasses import dataclass, field

from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from snakemake_executor_plugin_poolkeeper import variable_reads

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=True,
    # Environment variables go in a Secret, and not on the command line.
    pass_envvar_declarations_to_cmd=False,
    # Deploying the storage provider would run pip in every task.
    auto_deploy_default_storage_provider=False,
)


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    """The values of the `--poolkeeper-*` flags."""

    pool: str | None = field(
        default=None, metadata={"help": "The ElasticPool to run in.", "type": str, "metavar": "NAME", "required": True}
    )
    namespace: str | None = field(default=None, metadata={"help": "As for kubectl.", "type": str})
    context: str | None = field(default=None, metadata={"help": "As for kubectl.", "type": str})
    kubeconfig: str | None = field(default=None, metadata={"help": "As for kubectl.", "type": str})
    mount: str | None = field(
        default=None,
        metadata={
            "help": "Where this machine has the pool's storage, if that is the shared file system.",
            "type": str,
            "metavar": "FOLDER",
        },
    )
    only_declared_env: bool = field(
        default=False,
        metadata={"help": "Pass tasks no variables but those of envvars, and those that the Snakefile sets."},
    )
    ttl: int = field(
        default=3600, metadata={"help": "Delete each ArrayJob this long after it ends.", "metavar": "SECONDS"}
    )
    gather: float | None = field(
        default=None,
        metadata={
            "help": "How long a job waits for others of its rule. Default: 0.2 on a local pool, 5 on a cloud.",
            "type": float,
            "metavar": "SECONDS",
        },
    )

    def __post_init__(self) -> None:
        # Snakemake makes these settings only for the chosen executor, and before it reads the Snakefile.
        variable_reads.start_recording()
