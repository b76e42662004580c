"""The operator's settings. Each is a flag of `poolkeeper run` and a POOLKEEPER_* variable."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict


def _split(value: object) -> object:
    if not isinstance(value, str):
        return value
    return [part.strip() for part in value.split(",") if part.strip()]


_Names = Annotated[list[Annotated[str, Field(pattern=r"^[a-z0-9-]+$")]], NoDecode, BeforeValidator(_split)]
_Grants = Annotated[
    list[Annotated[str, Field(pattern=r"^[a-z0-9-]+/(azure|google)/[a-z0-9.-]+$")]], NoDecode, BeforeValidator(_split)
]


class Settings(BaseSettings):
    """The operator's configuration. Each field's docstring is its flag's help, and its row in docs/reference.md."""

    model_config = SettingsConfigDict(env_prefix="POOLKEEPER_", use_attribute_docstrings=True, env_ignore_empty=True)

    allow_local: bool = False
    """Allow local pools. Their tasks run beside the operator's credentials, so this is admin access."""
    local_namespaces: _Names = []
    """Allow local pools only in these namespaces, comma-separated."""
    allow_kubernetes: bool = False
    """Allow kubernetes pools, whose tasks run as pods. The operator needs rights to pods for that."""
    kubernetes_namespaces: _Names = []
    """Allow kubernetes pools only in these namespaces, comma-separated."""
    copy_image: str = "busybox:1.37"
    """An image with a shell, with which `poolkeeper cp` reaches a claim. The chart gives the operator's own."""
    state_dir: Path = Path("~/.local/state/poolkeeper")
    """Where local pools keep results and task output."""
    namespaces: _Names = []
    """Serve only these namespaces, comma-separated. Default: all."""
    identity_grants: _Grants = []
    """Who may use the operator's own cloud identity: NAMESPACE/azure/ACCOUNT.REGION or NAMESPACE/google/PROJECT,
    comma-separated."""
    own_login: bool = False
    """Let every pool without a Secret use this user's `az` or `gcloud` login. Only for an operator with one user, as
    under `poolkeeper up`."""
    installation: Annotated[str, Field(pattern=r"^[a-z0-9-]{1,63}$")] | None = None
    """The uid of the ElasticPool CRD, for an operator that may not read it. It marks this installation's cloud
    objects, so that orphans can be found."""
    metrics_port: Annotated[int, Field(ge=0, le=65535)] = 9464
    """Port of /metrics and /healthz."""
    metrics_host: str = "127.0.0.1"
    """Address that the metrics port listens on."""
    metrics_socket: Path | None = None
    """Serve /metrics and /healthz on this Unix socket, in place of the port."""
    log_format: Literal["plain", "json"] = "plain"
    """How log lines look."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least that is logged."""
    lease: Annotated[str, Field(pattern=r"^[a-z0-9-]+/[a-z0-9.-]+$")] | None = None
    """NAMESPACE/NAME of a Lease. Replicas that share it take turns to lead."""
    cloud_speedup: Annotated[float, Field(ge=1)] = 1
    """Divide the waits that are tuned to the clouds' pace by this. Leave it at 1 for the real services."""
    cloud_ca_file: Path | None = None
    """Trust these certificates for cloud traffic, in place of the system's."""
    azure_batch_endpoint: str | None = None
    """Send Azure Batch traffic here, whatever a pool names."""
    azure_authority: str = "https://login.microsoftonline.com"
    """Where Azure tokens come from."""
    azure_management_endpoint: str = "https://management.azure.com"
    """Azure Resource Manager."""
    azure_prices_endpoint: str = "https://prices.azure.com"
    """Where Azure's list prices are read."""
    azure_storage_endpoint: str | None = None
    """Send Blob Storage traffic here, with the account as the first part of the path."""
    google_storage_endpoint: str = "https://storage.googleapis.com"
    """Cloud Storage."""
    google_batch_endpoint: str = "batch.googleapis.com:443"
    """Google Batch, as HOST:PORT."""
    google_compute_endpoint: str = "https://compute.googleapis.com"
    """Where Google quotas are read."""
    google_billing_endpoint: str = "https://cloudbilling.googleapis.com"
    """Where Google's list prices are read."""
    google_logging_endpoint: str = "https://logging.googleapis.com"
    """Where the output of Google tasks is read."""

    def grants(self, identity_grant: str) -> bool:
        """Whether a pool may use this process's own cloud identity."""
        return self.own_login or identity_grant in self.identity_grants
