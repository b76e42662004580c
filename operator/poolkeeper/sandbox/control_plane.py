"""etcd and kube-apiserver on free loopback ports. There is no kubelet, so pods never start."""

import asyncio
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
        self._server = Service(
            [
                programs / "kube-apiserver",
                f"--etcd-servers={etcd_url}",
                f"--bind-address={LOOPBACK}",
                f"--advertise-address={LOOPBACK}",
                f"--secure-port={api_port}",
                "--endpoint-reconciler-type=none",
                "--authorization-mode=RBAC",
                f"--token-auth-file={folder / 'tokens.csv'}",
                f"--tls-cert-file={certificate.cert_file}",
                f"--tls-private-key-file={certificate.key_file}",
                f"--service-account-issuer={self.url}",
                f"--service-account-key-file={certificate.key_file}",
                f"--service-account-signing-key-file={certificate.key_file}",
                "--service-cluster-ip-range=10.0.0.0/24",
                *flags,
            ],
            folder / "kube-apiserver.log",
        )
        self.services = [self._etcd, self._server]

    async def __aenter__(self) -> Self:
        # The emulators start empty, so a cluster that remembered their pools and jobs would be wrong.
        shutil.rmtree(self._folder / "etcd", ignore_errors=True)
        _write_private(self._folder / "tokens.csv", f"{self._token},admin,admin,system:masters\n")
        self.write_kubeconfig(self.kubeconfig, self._token)
        self.session = aiohttp.ClientSession(
            self.url,
            headers={"Authorization": f"Bearer {self._token}"},
            connector=aiohttp.TCPConnector(ssl=self._certificate.client_context()),
            timeout=aiohttp.ClientTimeout(total=60),
        )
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
        cluster = {"server": url or self.url, "certificate-authority": str(self._certificate.cert_file)}
        context = {"cluster": "sandbox", "user": "sandbox", "namespace": "default"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": "sandbox", "user": {"token": token}}],
            "contexts": [{"name": "sandbox", "context": context}],
            "current-context": "sandbox",
        }
        _write_private(path, yaml.safe_dump(config))

    async def create(self, path: str, body: dict[str, Any]) -> None:
        async with self.session.post(path, json=body) as response:
            if not response.ok:
                raise SandboxError(f"can't create {body['metadata']['name']}: {(await response.json())['message']}")

    async def install_crds(self) -> None:
        for definition in crd.definitions():
            await self.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        for plural in names.PLURALS.values():
            await self._server.wait_for(self.session, f"/apis/{names.API_VERSION}/{plural}")
        # kubectl and kopf find kinds through discovery, which follows a moment later.
        async with asyncio.timeout(30):
            while not await self._discoverable():
                await asyncio.sleep(0.05)

    async def _discoverable(self) -> bool:
        async with self.session.get(f"/apis/{names.API_VERSION}") as response:
            text = await response.text()
        async with self.session.get("/apis") as response:
            return all(plural in text for plural in names.PLURALS.values()) and names.GROUP in await response.text()


def _write_private(path: Path, text: str) -> None:
    path.touch(mode=0o600)
    path.write_text(text)
