"""Where nodes upload the output of tries, so that the output outlives the nodes."""

import base64
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import parse_qs, quote_plus

from poolkeeper.api.azure import AzureSpec
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.storage import OWN_FOLDER, StorageAddress
from poolkeeper.backends.azure import pool_body, sas
from poolkeeper.backends.azure.pool_body import Secrets
from poolkeeper.backends.azure.storage import NodeStorage
from poolkeeper.backends.azure.wire import Json
from poolkeeper.backends.output import TryAddress
from poolkeeper.jobs.snapshot import JobRef

STDOUT, STDERR = STREAMS = ("stdout.txt", "stderr.txt")


class Archive(NamedTuple):
    """A place in Blob Storage that keeps output."""

    # The field of the pool's spec that names this archive.
    field: str
    address: StorageAddress
    credentials_secret: str | None
    run_folder: Callable[[JobRef], str]

    @property
    def container_url(self) -> str:
        return f"https://{self.address.account}.blob.core.windows.net/{self.address.bucket}"

    def task_folder(self, job: JobRef, task: int) -> str:
        return f"{self.run_folder(job)}/{task}"

    def path(self, tried: TryAddress, stream: str) -> str:
        return f"{self.task_folder(tried.job, tried.task)}/{tried.attempt}/{stream}"


def _on_storage(job: JobRef) -> str:
    return f"{logs_folder(job.namespace, job.name, job.uid)}/{job.rerun}"


def logs_folder(namespace: str, job_name: str, job_uid: str) -> str:
    """The job's folder of logs on the storage. Each run has a folder in it."""
    return f"{OWN_FOLDER}/logs/{namespace}/{job_name}-{job_uid}"


def _in_outputs(job: JobRef) -> str:
    folder = f"{job.namespace}/{job.name}-{job.uid[:8]}"
    return f"{folder}/rerun-{job.rerun}" if job.rerun else folder


def archives(spec: PoolSpec) -> list[Archive]:
    found = []
    if storage := spec.storage:
        found.append(Archive("spec.storage", storage.address, storage.credentials_secret, _on_storage))
    if outputs := spec.azure and spec.azure.outputs:
        address = StorageAddress.of(outputs.container_url)
        found.append(Archive("spec.azure.outputs", address, outputs.credentials_secret, _in_outputs))
    return found


class Upload(NamedTuple):
    """An archive, and the credentials with which nodes write to it."""

    archive: Archive
    # Either a container URL with a SAS, or a plain URL and a managed identity.
    access: Json

    def output_files(self, tried: TryAddress) -> list[Json]:
        archive = self.archive
        return [
            {
                "filePattern": f"../{stream}",
                "destination": {"container": self.access | {"path": archive.address.key(archive.path(tried, stream))}},
                "uploadOptions": {"uploadCondition": "taskcompletion"},
            }
            for stream in STREAMS
        ]

    @property
    def signatures(self) -> list[str]:
        """The secret part of the upload's SAS, in each form in which Azure might quote it."""
        _, _, token = self.access["containerUrl"].partition("?")
        return [form for signature in parse_qs(token).get("sig", ()) for form in (signature, quote_plus(signature))]


def prepare(spec: PoolSpec, storage: NodeStorage | None, secrets: Secrets, now: float) -> list[Upload]:
    assert spec.azure
    # A node may stop at the first upload that fails, and `outputs` is the one that the user asked for by name.
    return [
        Upload(archive, _access(archive, spec.azure, storage, secrets, now)) for archive in reversed(archives(spec))
    ]


def _access(archive: Archive, azure: AzureSpec, storage: NodeStorage | None, secrets: Secrets, now: float) -> Json:
    url = archive.container_url
    name = archive.credentials_secret
    if name:
        return {"containerUrl": f"{url}?{_token(archive.address, secrets, name, now)}"}
    if storage and storage.address == archive.address and (identity := storage.mount.get("identityReference")):
        return {"containerUrl": url, "identityReference": identity}
    return {"containerUrl": url, **pool_body.identity_reference(azure, archive.field)}


def _token(address: StorageAddress, secrets: Secrets, name: str, now: float) -> str:
    if token := secrets[name].get("sasToken"):
        return token.removeprefix("?")
    try:
        key = base64.b64decode(pool_body.account_key(secrets, name).strip(), validate=True)
    except ValueError:
        message = f"accountKey in Secret {name} is not as the Azure portal shows it"
        raise Problem(Reason.INVALID_CREDENTIALS, message) from None
    return sas.for_uploads(address, key, now)
