"""The background process that `poolkeeper up` leaves. It starts the programs, and starts again any that ends.

`up` runs it in the control plane's folder, with the supervisor's lock already held.
"""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import sys
from http import HTTPStatus
from pathlib import Path

import aiohttp

from poolkeeper.api import names
from poolkeeper.home import CONTEXT, Home
from poolkeeper.sandbox import control_plane
from poolkeeper.sandbox.certificates import LOOPBACK
from poolkeeper.sandbox.programs import SandboxError
from poolkeeper.sandbox.service import Service, reserve_port
from poolkeeper.standalone import files
from poolkeeper.standalone.report import SUPERVISOR, SupervisorReport
from poolkeeper.standalone.services import ETCD_SOCKETS, OPERATOR_SOCKET, services_of

log = logging.getLogger(__name__)

LOCAL_POOL = "local"
MOST_LOG_BYTES = 4 * 2**20
_POOLS_PATH = f"/apis/{names.API_VERSION}/namespaces/default/{names.PLURALS[names.POOL_KIND]}"
_HEALTH_URL = "http://operator/healthz"
_CHECK_INTERVAL = 1.0
_PAUSE_AFTER_FAILURE = 5.0
# As a kubelet does, the supervisor restarts an operator that keeps failing its health check.
_MOST_UNHEALTHY_SECONDS = 120.0
_SECONDS_FOR_POOL = 20.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_START_ERRORS = (SandboxError, OSError, aiohttp.ClientError)


class Supervisor:
    """Keeps one user's etcd, API server, garbage collector and operator running, and keeps their logs short."""

    def __init__(self, home: Home, programs: Path) -> None:
        self._home = home
        self._report = SupervisorReport.read(home)
        port = reserve_port(self._report.port)
        url = f"https://{LOOPBACK}:{port}"
        certificate = files.certificate_of(home)
        token = files.token_of(home)
        files.write_whole(home.kubeconfig, control_plane.kubeconfig_text(CONTEXT, url, certificate, token))
        self._services = services_of(home, programs, port)
        self._api = control_plane.admin_session(url, token, certificate)
        self._operator_api = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(OPERATOR_SOCKET), timeout=aiohttp.ClientTimeout(total=10)
        )
        self._unhealthy_since: float | None = None

    async def run(self) -> None:
        """Runs until it is cancelled. It gives up only if the programs fail on their first start."""
        try:
            self._report.processes[SUPERVISOR] = os.getpid()
            self._save_report()
            await self._start_missing()
            await self._provide_local_pool()
            self._save_report(is_ready=True)
            while True:
                await asyncio.sleep(_CHECK_INTERVAL)
                await self._check()
        except _START_ERRORS as error:
            self._save_failure(error)
        finally:
            await self._stop_all()

    async def _check(self) -> None:
        self._shorten_logs()
        await self._stop_unhealthy_operator()
        stopped = [service.log.stem for service in self._services if not service.running]
        if not stopped and self._report.is_ready:
            return
        log.warning("starting again: %s", ", ".join(stopped))
        try:
            await self._start_missing()
            self._save_report(is_ready=True)
        except _START_ERRORS as error:
            self._save_failure(error)
            await asyncio.sleep(_PAUSE_AFTER_FAILURE)

    async def _start_missing(self) -> None:
        etcd, api_server, controller_manager, operator = self._services
        if not etcd.running:
            # Without etcd the API server leaves its clients hanging, and it can take minutes to connect again.
            await api_server.stop(signal.SIGKILL)
            # An etcd that was killed has left its sockets, and the next would refuse to start.
            for name in ETCD_SOCKETS:
                Path(name).unlink(missing_ok=True)
        self._start(etcd)
        self._start(api_server)
        await api_server.wait_for(self._api, "/readyz", also_running=etcd)
        await api_server.wait_for(self._api, "/api/v1/namespaces/default")
        await control_plane.apply_crds(self._api, api_server)
        self._start(operator)
        self._start(controller_manager)
        await operator.wait_for(self._operator_api, _HEALTH_URL)
        controller_manager.check()

    def _start(self, service: Service) -> None:
        if not service.running:
            service.start()
            assert service.process
            self._report.processes[service.log.stem] = service.process.pid
            self._save_report()

    async def _provide_local_pool(self) -> None:
        """Waits for a new pool's storage too, since the user's next command may copy to it."""
        pool = {
            "apiVersion": names.API_VERSION,
            "kind": names.POOL_KIND,
            "metadata": {"name": LOCAL_POOL},
            "spec": {"local": {}},
        }
        async with self._api.post(_POOLS_PATH, json=pool) as response:
            if response.status == HTTPStatus.CONFLICT:
                return
            response.raise_for_status()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_FOR_POOL):
                while not await self._has_local_storage():
                    await asyncio.sleep(0.1)

    async def _has_local_storage(self) -> bool:
        async with self._api.get(f"{_POOLS_PATH}/{LOCAL_POOL}") as response:
            return "localStorage" in (await response.json()).get("status", {})

    async def _stop_unhealthy_operator(self) -> None:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self._operator_api.get(_HEALTH_URL, raise_for_status=True):
                self._unhealthy_since = None
                return
        now = asyncio.get_running_loop().time()
        self._unhealthy_since = self._unhealthy_since or now
        if now - self._unhealthy_since > _MOST_UNHEALTHY_SECONDS:
            self._unhealthy_since = None
            await self._services.operator.stop()

    def _shorten_logs(self) -> None:
        """The programs keep their logs open for appending, so a long log is copied aside and emptied."""
        for file in self._home.logs.glob("*.log"):
            with contextlib.suppress(OSError):
                if file.stat().st_size > MOST_LOG_BYTES:
                    try:
                        shutil.copyfile(file, f"{file}.1")
                    finally:
                        os.truncate(file, 0)

    def _save_failure(self, error: Exception) -> None:
        problem = self._home.why_disk_is_full() or str(error) or type(error).__name__
        log.error("%s", problem)
        self._save_report(problem=problem)

    def _save_report(self, is_ready: bool = False, problem: str | None = None) -> None:
        self._report.is_ready = is_ready
        self._report.problem = problem
        # A full disk must not end the supervisor, which starts the programs again once there is room.
        with contextlib.suppress(OSError):
            self._report.write(self._home)

    async def _stop_all(self) -> None:
        etcd, api_server, controller_manager, operator = self._services
        await self._api.close()
        await self._operator_api.close()
        await operator.stop(grace_seconds=30)
        # These two keep nothing of their own, and the API server would wait a minute for its clients.
        await controller_manager.stop(signal.SIGKILL)
        await api_server.stop(signal.SIGKILL)
        await etcd.stop()


async def _supervise(programs: Path) -> None:
    work = asyncio.create_task(Supervisor(Home.current(), programs).run())

    loop = asyncio.get_running_loop()

    def cancel_once(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        loop.call_soon_threadsafe(work.cancel)

    for number in _STOP_SIGNALS:
        signal.signal(number, cancel_once)
    with contextlib.suppress(asyncio.CancelledError):
        await work


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    asyncio.run(_supervise(Path(sys.argv[1])))
