"""Runs a command in a pod, as `kubectl exec` does."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from http import HTTPStatus
from urllib.parse import urlencode

import aiohttp

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.kube.connection import Connection, authorization_of

# In this WebSocket protocol, each message starts with the number of its stream.
_PROTOCOL = "v4.channel.k8s.io"
_STDIN, _STDOUT, _STDERR, _STATUS = (bytes([number]) for number in range(4))
_HEARTBEAT = 60.0


class CommandFailed(Exception):
    """The command in the pod did not succeed. `said` is its stderr, or else the API server's message."""

    def __init__(self, said: str) -> None:
        super().__init__(said)
        self.said = said


async def run_in_pod(
    connection: Connection, pod_path: str, container: str, command: Sequence[str], stdin: AsyncIterable[bytes] | None
) -> AsyncGenerator[bytes]:
    """Yields the command's stdout. The protocol can't close stdin, so the command must know how much to read."""
    streams = {"container": container, "stdin": str(stdin is not None).lower(), "stdout": "true", "stderr": "true"}
    query = urlencode([*streams.items(), *(("command", word) for word in command)])
    configuration = connection.api.configuration
    authorization = await authorization_of(configuration)
    session = connection.api.rest_client.pool_manager
    assert session, "the client makes it with its first call, and one has made or read the pod"
    try:
        async with session.ws_connect(
            f"{configuration.host}{pod_path}/exec?{query}",
            protocols=[_PROTOCOL],
            headers={"Authorization": authorization} if authorization else {},
            heartbeat=_HEARTBEAT,
            proxy=configuration.proxy,
            server_hostname=configuration.tls_server_name,
        ) as socket:
            sending = asyncio.create_task(_send(socket, stdin))
            try:
                async for content in _receive(socket, sending):
                    yield content
            finally:
                sending.cancel()
                await asyncio.gather(sending, return_exceptions=True)
    except aiohttp.WSServerHandshakeError as error:
        message = f"the Kubernetes API answered {error.status} to a command in a pod"
        if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise Problem(Reason.INVALID_CREDENTIALS, f"{message}; you need the right to create pods/exec") from None
        raise Problem(Reason.KUBERNETES_UNAVAILABLE, f"{message}; check that the pod runs, and try again") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Problem(Reason.KUBERNETES_UNAVAILABLE, f"a command in a pod was cut off: {error}") from None


async def _send(socket: aiohttp.ClientWebSocketResponse, stdin: AsyncIterable[bytes] | None) -> None:
    try:
        if stdin:
            async for content in stdin:
                await socket.send_bytes(_STDIN + content)
    except Problem:
        # Otherwise the command would wait for the rest of its input for ever.
        await socket.close()
        raise


async def _receive(socket: aiohttp.ClientWebSocketResponse, sending: asyncio.Task[None]) -> AsyncGenerator[bytes]:
    received = {_STDERR: b"", _STATUS: b""}
    async for message in socket:
        if message.type is not aiohttp.WSMsgType.BINARY:
            break
        stream = message.data[:1]
        content = message.data[1:]
        if stream in received:
            received[stream] += content
        elif stream == _STDOUT and content:
            yield content
    if not received[_STATUS]:
        await sending
        raise aiohttp.ClientConnectionError("the connection was closed")
    if (status := json.loads(received[_STATUS]))["status"] != "Success":
        raise CommandFailed(received[_STDERR].decode(errors="replace").strip() or status.get("message", ""))
