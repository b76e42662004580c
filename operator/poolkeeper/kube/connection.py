"""A login to the Kubernetes API, and plain JSON requests."""

import asyncio
import contextlib
import json
import sys
from collections.abc import AsyncIterator, Iterator
from http import HTTPStatus
from typing import Any
from urllib.parse import urlencode

import aiohttp
from kubernetes.aio import client

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.kube_api import JSON, ApiError, Json
from poolkeeper.kube.login import KubeLogin

_TIMEOUT = 10.0
_CONNECTIONS = 24
# Requests leave this many connections free, so that the Lease is never renewed behind a queue of writes.
_KEPT_FREE = 4
# A call waits this long in all for its turn, and for a server that throttles.
_THROTTLING_TIMEOUT = 30.0
_SHORTEST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0
# A watch that has gone silent is noticed once it should have ended.
_WATCH_SECONDS = 20


class ApiTimeout(Problem):
    """The API server gave no answer in time."""


class _Throttled(ApiError):
    """The API server did not take the call, and said when to try again."""


async def authorization_of(configuration: client.Configuration) -> str:
    header: str | None = await configuration.get_api_key_with_prefix("BearerToken", alias="authorization")
    return (header or "").strip()


class _Client(client.ApiClient):
    """Signs every call, the Lease's too, and logs in again when a token has been rotated."""

    login = KubeLogin()

    async def call_api(self, method: str, url: str, header_params: Any = None, *rest: Any, **options: Any) -> Any:
        headers = dict(header_params or {})
        response = await super().call_api(method, url, await self._signed(headers), *rest, **options)
        if response.status != 401:
            return response
        await response.read()
        # Replace the whole configuration: the in-cluster loader leaves a hook in it, which puts its own token back.
        self.configuration = await self.login.load()
        return await super().call_api(method, url, await self._signed(headers), *rest, **options)

    async def _signed(self, headers: dict[str, str]) -> dict[str, str]:
        signed = {name: value for name, value in headers.items() if name.lower() != "authorization"}
        if authorization := await authorization_of(self.configuration):
            signed["Authorization"] = authorization
        return signed


class Connection:
    """Sends JSON requests and watches to the API server, and waits when the server throttles."""

    def __init__(self, api: client.ApiClient, login: KubeLogin, sockets: int = _CONNECTIONS) -> None:
        self.api = api
        self._login = login
        self._turns = asyncio.Semaphore(sockets - _KEPT_FREE if sockets else sys.maxsize)
        # Set from Retry-After. The pause holds for every call but the Lease's, since the server throttles by user.
        self._paused_until = 0.0

    @classmethod
    async def open(cls, login: KubeLogin | None = None, sockets: int = _CONNECTIONS) -> "Connection":
        """`sockets` limits the open connections. 0 means no limit."""
        login = login or KubeLogin()
        configuration = await login.load()
        configuration.connection_pool_maxsize = sockets
        api = _Client(configuration)
        api.login = login
        return cls(api, login, sockets)

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: dict[str, str] | None = None,
        content_type: str = JSON,
        accept: str = JSON,
    ) -> Any:
        answer = await self._exchange(method, path, query, body, content_type, accept)
        try:
            return json.loads(answer)
        except ValueError:
            message = "the answer is not the API server's; check the kubeconfig's server, and any proxy"
            raise Problem(Reason.KUBERNETES_UNAVAILABLE, message) from None

    async def read_bytes(self, path: str, query: dict[str, str]) -> bytes:
        return await self._exchange("GET", path, query, None, JSON, "*/*")

    async def watch(self, path: str, query: dict[str, str]) -> AsyncIterator[Json]:
        query = query | {"watch": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
        await self._wait_out_pause(asyncio.get_running_loop().time() + _THROTTLING_TIMEOUT)
        until = asyncio.get_running_loop().time() + _WATCH_SECONDS + _TIMEOUT
        with self._connection_errors_as_problems():
            async with asyncio.timeout(_TIMEOUT):
                response = (await self._send("GET", path, query, None, JSON, JSON)).response
            async with response:
                pending = b""
                while True:
                    async with asyncio.timeout_at(until):
                        if not (content := await response.content.readany()):
                            return
                    *lines, pending = (pending + content).split(b"\n")
                    for line in lines:
                        yield json.loads(line)

    async def _exchange(
        self, method: str, path: str, query: dict[str, str] | None, body: object, content_type: str, accept: str
    ) -> bytes:
        deadline = asyncio.get_running_loop().time() + _THROTTLING_TIMEOUT
        while True:
            await self._wait_out_pause(deadline)
            with contextlib.suppress(_Throttled), self._connection_errors_as_problems():
                async with self._turn(deadline), asyncio.timeout(_TIMEOUT):
                    response = await self._send(method, path, query, body, content_type, accept)
                    answer: bytes = await response.read()
                return answer

    @contextlib.asynccontextmanager
    async def _turn(self, deadline: float) -> AsyncIterator[None]:
        """The wait is no part of a request's timeout, or a long queue would cut off requests that were just sent."""
        async with asyncio.timeout_at(deadline):
            await self._turns.acquire()
        try:
            yield
        finally:
            self._turns.release()

    async def _wait_out_pause(self, deadline: float) -> None:
        while (wait := self._paused_until - asyncio.get_running_loop().time()) > 0:
            if self._paused_until > deadline:
                raise ApiError(HTTPStatus.TOO_MANY_REQUESTS, "it is busy, and has asked for a pause")
            await asyncio.sleep(wait)

    def _pause(self, retry_after: str) -> None:
        seconds = float(retry_after) if retry_after.isdecimal() else 0.0
        until = asyncio.get_running_loop().time() + min(max(seconds, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._paused_until = max(self._paused_until, until)

    async def _send(
        self, method: str, path: str, query: dict[str, str] | None, body: object, content_type: str, accept: str
    ) -> Any:
        url = self.api.configuration.host + path + (f"?{urlencode(query)}" if query else "")
        headers = {"Accept": accept, "Content-Type": content_type, "User-Agent": "poolkeeper"}
        response = await self.api.call_api(method, url, headers, body)
        if response.status >= 400:
            answer = await response.read()
            message = _error_message(answer)
            is_busy = response.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
            if is_busy and "Retry-After" in response.headers:
                self._pause(response.headers["Retry-After"])
                raise _Throttled(response.status, message)
            raise ApiError(response.status, message)
        return response

    @contextlib.contextmanager
    def _connection_errors_as_problems(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError) as error:
            message = f"can't reach the Kubernetes API at {self.api.configuration.host}: {type(error).__name__}"
            if home := self._login.home:
                message = home.why_unreachable()
            failure = ApiTimeout if isinstance(error, TimeoutError) else Problem
            raise failure(Reason.KUBERNETES_UNAVAILABLE, message) from None

    async def aclose(self) -> None:
        await self.api.close()


def _error_message(answer: bytes) -> str:
    """The API server answers with a Status, but a proxy in front of it may answer with any page."""
    try:
        return str(json.loads(answer)["message"])
    except (ValueError, KeyError, TypeError):
        return answer[:200].decode(errors="replace")
