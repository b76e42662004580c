"""etcd and kube-apiserver on free loopback ports. There is no kubelet, so pods never start."""

import asyncio
import json
import secrets
import shutil
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import aiohttp
import yaml

from poolkeeper.api import crd, names
from poolkeeper.sandbox.certificates import LOOPBACK, Certificate
from poolkeeper.sandbox.programs import SandboxError
from poolkeeper.sandbox.service import Service, free_ports


class ControlPlane:
    """A real etcd and kube-apiserver, with an admin's kubeconfig and HTTP session."""

    def __init__(
        self, folder: Path, programs: Path, certificate: Certificate, port: int = 0, flags: Sequence[str] = ()
    ) -> None:
        """`flags` are passed to kube-apiserver last, so they override the flags given here."""
        self._folder = folder
        self._certificate = certificate
        client_port, peer_port, free_port = free_ports(3)
        api_port = port or free_port
        self.url = f"https://{LOOPBACK}:{api_port}"
        self.kubeconfig = folder / "kubeconfig"
        self._token = secrets.token_urlsafe()
        etcd_url = f"http://{LOOPBACK}:{client_port}"
        peer_url = f"http://{LOOPBACK}:{peer_port}"
        self._etcd = Service(
            [
                programs / "etcd",
                f"--data-dir={folder / 'etcd'}",
                f"--listen-client-urls={etcd_url}",
                f"--advertise-client-urls={etcd_url}",
                f"--listen-peer-urls={peer_url}",
                f"--initial-advertise-peer-urls={peer_url}",
                f"--initial-cluster=default={peer_url}",
                "--unsafe-no-fsync",
            ],
            folder / "etcd.log",
        )
        server_command = api_server_command(programs, etcd_url, api_port, certificate, folder / "tokens.csv")
        self._server = Service([*server_command, *flags], folder / "kube-apiserver.log")
        self.services = [self._etcd, self._server]

    async def __aenter__(self) -> Self:
        # The emulators start empty, so a cluster that remembered their pools and jobs would be wrong.
        shutil.rmtree(self._folder / "etcd", ignore_errors=True)
        _write_private(self._folder / "tokens.csv", f"{self._token},admin,admin,system:masters\n")
        self.write_kubeconfig(self.kubeconfig, self._token)
        self.session = admin_session(self.url, self._token, self._certificate)
        try:
            self._etcd.start()
            await self.start_server()
            await self._server.wait_for(self.session, "/api/v1/namespaces/default")
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()
        await self.kill_server()
        await self._etcd.stop(signal.SIGKILL)

    async def start_server(self) -> None:
        self._server.start()
        await self._server.wait_for(self.session, "/readyz")

    async def kill_server(self) -> None:
        await self._server.stop(signal.SIGKILL)

    def write_kubeconfig(self, path: Path, token: str, url: str | None = None) -> None:
        _write_private(path, kubeconfig_text("sandbox", url or self.url, self._certificate, token))

    async def create(self, path: str, body: dict[str, Any]) -> None:
        async with self.session.post(path, json=body) as response:
            if not response.ok:
                raise SandboxError(f"can't create {body['metadata']['name']}: {(await response.json())['message']}")

    async def install_crds(self) -> None:
        await apply_crds(self.session, self._server)


def api_server_command(
    programs: Path, etcd_url: str, port: int, certificate: Certificate, token_file: Path
) -> list[str | Path]:
    return [
        programs / "kube-apiserver",
        f"--etcd-servers={etcd_url}",
        f"--bind-address={LOOPBACK}",
        f"--advertise-address={LOOPBACK}",
        f"--secure-port={port}",
        "--endpoint-reconciler-type=none",
        "--authorization-mode=RBAC",
        f"--token-auth-file={token_file}",
        f"--tls-cert-file={certificate.cert_file}",
        f"--tls-private-key-file={certificate.key_file}",
        f"--service-account-issuer=https://{LOOPBACK}:{port}",
        f"--service-account-key-file={certificate.key_file}",
        f"--service-account-signing-key-file={certificate.key_file}",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]


def admin_session(url: str, token: str, certificate: Certificate) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        url,
        headers={"Authorization": f"Bearer {token}"},
        connector=aiohttp.TCPConnector(ssl=certificate.client_context()),
        timeout=aiohttp.ClientTimeout(total=60),
    )


def kubeconfig_text(name: str, url: str, certificate: Certificate, token: str) -> str:
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": {"server": url, "certificate-authority": str(certificate.cert_file)}}],
        "users": [{"name": name, "user": {"token": token}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": "default"}}],
        "current-context": name,
    }
    return yaml.safe_dump(config)


async def apply_crds(session: aiohttp.ClientSession, server: Service) -> None:
    """Creates the CRDs or upgrades them, and waits until they are served."""
    for definition in crd.definitions():
        name = definition["metadata"]["name"]
        async with session.patch(
            f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}",
            params={"fieldManager": "poolkeeper", "force": "true"},
            headers={"Content-Type": "application/apply-patch+yaml"},
            data=json.dumps(definition),
        ) as response:
            if not response.ok:
                raise SandboxError(f"can't apply the CRD {name}: {(await response.json())['message']}")
    for plural in names.PLURALS.values():
        await server.wait_for(session, f"/apis/{names.API_VERSION}/{plural}?limit=1")
    # kubectl and kopf find kinds through discovery, which follows a moment later.
    async with asyncio.timeout(30):
        while not await _are_discoverable(session):
            await asyncio.sleep(0.05)


async def _are_discoverable(session: aiohttp.ClientSession) -> bool:
    async with session.get(f"/apis/{names.API_VERSION}") as response:
        text = await response.text()
    async with session.get("/apis") as response:
        return all(plural in text for plural in names.PLURALS.values()) and names.GROUP in await response.text()


def _write_private(path: Path, text: str) -> None:
    path.touch(mode=0o600)
    path.write_text(text)
