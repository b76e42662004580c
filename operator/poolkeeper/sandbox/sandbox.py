"""Starts the whole sandbox: a control plane with the CRDs, the emulators, and Secrets with their credentials."""

import contextlib
import fcntl
import os
import shlex
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp

from poolkeeper.api import names
from poolkeeper.sandbox import controls, programs
from poolkeeper.sandbox.azure import AzureEmulator
from poolkeeper.sandbox.azure.authentication import STORAGE_AUDIENCE
from poolkeeper.sandbox.certificates import LOOPBACK, Certificate, create_certificate
from poolkeeper.sandbox.containers import Engine
from poolkeeper.sandbox.control_plane import ControlPlane
from poolkeeper.sandbox.google import GoogleEmulator
from poolkeeper.sandbox.service import Service, free_ports
from poolkeeper.sandbox.storage import BlobStorage, CloudStorage

# Five minutes pass in a second.
SPEEDUP = 300


@dataclass
class Sandbox:
    """The running control plane and emulators, and the environment that points an operator at them."""

    folder: Path
    certificate: Certificate
    control_plane: ControlPlane
    azure: AzureEmulator
    google: GoogleEmulator
    blob_storage: BlobStorage
    cloud_storage: CloudStorage
    # The variables that a shell needs to use the sandbox, and that an operator needs to serve it.
    env: dict[str, str]

    @property
    def metrics_url(self) -> str:
        return f"http://{LOOPBACK}:{self.env['POOLKEEPER_METRICS_PORT']}/metrics"

    async def create_secrets(self, namespace: str) -> None:
        blobs = self.blob_storage
        task_env_labels = {names.TASK_ENV_LABEL: "true"}
        azure = self.azure
        principal = {"tenantId": azure.tenant_id, "clientId": azure.client_id, "clientSecret": azure.client_secret}
        for name, labels, values in (
            ("azure-storage", task_env_labels, {"accountName": blobs.account_name, "accountKey": blobs.account_key}),
            ("azure-batch", {}, {"accountName": self.azure.account_name, "accountKey": self.azure.account_key}),
            ("azure-principal", {}, principal),
            ("google-batch", {}, {"key.json": self.google.key_json}),
        ):
            secret = {"metadata": {"name": name, "labels": labels}, "stringData": values}
            await self.control_plane.create(f"/api/v1/namespaces/{namespace}/secrets", secret)

    def operator(self, env: Mapping[str, str] | None = None, log: str = "operator.log") -> Service:
        argv = [sys.executable, "-P", "-m", "poolkeeper", "run"]
        return Service(argv, self.folder / log, os.environ | self.env | dict(env or {}))

    async def start_operator(self, operator: Service, port: int | None = None) -> None:
        operator.start()
        async with aiohttp.ClientSession() as session:
            await operator.wait_for(session, f"http://{LOOPBACK}:{port or self.env['POOLKEEPER_METRICS_PORT']}/healthz")

    def write_env(self) -> Path:
        """Write the variables as a shell script. The file appears atomically, since scripts wait for it."""
        draft = self.folder / "env.draft"
        draft.write_text("".join(f"export {name}={shlex.quote(value)}\n" for name, value in self.env.items()))
        return draft.replace(self.folder / "env")


@contextlib.asynccontextmanager
async def open_storage(
    folder: Path, certificate: Certificate, azure: AzureEmulator, google: GoogleEmulator
) -> AsyncIterator[tuple[BlobStorage, CloudStorage]]:
    """Serve both clouds' storage from the folders that the Batch emulators mount, with the same credentials."""
    accepts_token = partial(azure.authenticator.accepts, audience=STORAGE_AUDIENCE)
    accepts_key = partial(google.account.accepts, api="storage")
    async with (
        BlobStorage(folder / "azure/blobs", certificate, accepts_token) as blobs,
        CloudStorage(folder / "google/buckets", certificate, accepts_key) as buckets,
    ):
        yield blobs, buckets


@contextlib.asynccontextmanager
async def open_sandbox(
    folder: Path,
    announce: Callable[[str], None] = lambda _: None,
    speedup: float = SPEEDUP,
    crds: bool = True,
    engine: Engine | None = None,
    control_plane: ControlPlane | None = None,
) -> AsyncIterator[Sandbox]:
    """Run a sandbox in `folder`. Pass `control_plane` to use one that is already running."""
    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    async with contextlib.AsyncExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context((folder / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise programs.SandboxError(f"another sandbox is running in {folder}") from None
        (folder / "env").unlink(missing_ok=True)
        stack.callback((folder / "env").unlink, missing_ok=True)
        binaries = await programs.install(programs.CONTROL_PLANE, announce)
        announce("Starting etcd, kube-apiserver and the cloud emulators")
        certificate = create_certificate(folder)
        if control_plane is None:
            control_plane = await stack.enter_async_context(ControlPlane(folder, binaries, certificate))
        if crds:
            await control_plane.install_crds()
        azure = await stack.enter_async_context(AzureEmulator(folder / "azure", certificate, speedup, engine=engine))
        google = await stack.enter_async_context(GoogleEmulator(folder / "google", certificate, speedup, engine=engine))
        blobs, buckets = await stack.enter_async_context(open_storage(folder, certificate, azure, google))
        env = {
            "KUBECONFIG": str(control_plane.kubeconfig),
            "PATH": os.pathsep.join([str(binaries), str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
            "POOLKEEPER_METRICS_PORT": str(free_ports(1)[0]),
            "POOLKEEPER_ALLOW_LOCAL": "true",
            "POOLKEEPER_ALLOW_KUBERNETES": "true",
            "POOLKEEPER_STATE_DIR": str(folder / "state"),
            "POOLKEEPER_CLOUD_SPEEDUP": f"{speedup:g}",
            "POOLKEEPER_CLOUD_CA_FILE": str(certificate.cert_file),
            "POOLKEEPER_AZURE_BATCH_ENDPOINT": azure.endpoint,
            "POOLKEEPER_AZURE_AUTHORITY": azure.endpoint,
            "POOLKEEPER_AZURE_MANAGEMENT_ENDPOINT": azure.endpoint,
            "POOLKEEPER_AZURE_PRICES_ENDPOINT": azure.endpoint,
            "POOLKEEPER_AZURE_STORAGE_ENDPOINT": blobs.endpoint,
            "POOLKEEPER_GOOGLE_STORAGE_ENDPOINT": buckets.endpoint,
            "POOLKEEPER_GOOGLE_BATCH_ENDPOINT": google.batch_endpoint,
            "POOLKEEPER_GOOGLE_COMPUTE_ENDPOINT": google.compute_endpoint,
            "POOLKEEPER_GOOGLE_LOGGING_ENDPOINT": google.logging_endpoint,
            "POOLKEEPER_GOOGLE_BILLING_ENDPOINT": google.billing_endpoint,
            "SANDBOX_CONTROLS": await stack.enter_async_context(controls.serve(azure, google)),
        }
        sandbox = Sandbox(folder, certificate, control_plane, azure, google, blobs, buckets, env)
        await sandbox.create_secrets("default")
        yield sandbox
