"""Calls to an API server that throttles or is slow, on virtual time."""

import asyncio
import json
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest

from poolkeeper.api import names
from poolkeeper.backends.kube_api import ApiError
from poolkeeper.kube.connection import ApiTimeout, Connection
from poolkeeper.kube.listing import list_objects
from poolkeeper.kube.login import KubeLogin
from poolkeeper.kube.sweep import seconds_between_lists
from tests.support.rig import on_virtual_time


class Server:
    """In place of the Kubernetes client. `answer` gives a request's status, headers and body."""

    configuration = SimpleNamespace(host="https://api")

    def __init__(self, answer):
        self._answer, self._began = answer, asyncio.get_running_loop().time()
        self.asked_at = []

    async def call_api(self, _method, url, *_):
        self.asked_at.append(round(asyncio.get_running_loop().time() - self._began))
        status, headers, body = await self._answer(self, parse_qs(urlsplit(url).query))

        async def read():
            return json.dumps(body).encode()

        return SimpleNamespace(status=status, headers=headers, read=read)


def throttling(times, retry_after):
    async def answer(server, _):
        is_throttled = len(server.asked_at) <= times
        return (429, {"Retry-After": retry_after}, {"message": "later"}) if is_throttled else (200, {}, {"ok": True})

    return Server(answer)


@on_virtual_time
async def test_a_throttled_call_goes_again_when_the_server_says():
    server = throttling(2, "4")
    assert await Connection(server, KubeLogin()).request("GET", "/") == {"ok": True}
    assert server.asked_at == [0, 4, 8]


@on_virtual_time
async def test_a_long_pause_fails_the_call_and_holds_back_the_next():
    server = throttling(1, "45")
    connection = Connection(server, KubeLogin())
    for _ in range(2):
        with pytest.raises(ApiError, match="429"):
            await connection.request("GET", "/")
        await asyncio.sleep(10)
    await connection.request("GET", "/")
    assert server.asked_at == [0, 45]


@on_virtual_time
@pytest.mark.parametrize("retry_after", ["0", "1", "soon", "-1"])
async def test_a_server_that_always_throttles_gets_a_call_a_second_at_most(retry_after):
    server = throttling(1000, retry_after)
    with pytest.raises(ApiError, match="429"):
        await Connection(server, KubeLogin()).request("GET", "/")
    assert len(server.asked_at) == len(set(server.asked_at))


@on_virtual_time
async def test_a_burst_of_requests_waits_its_turn_and_leaves_connections_for_the_lease():
    sockets = asyncio.Semaphore(24)
    was_full = []

    async def answer(*_):
        async with sockets:
            was_full.append(sockets.locked())
            await asyncio.sleep(1)
        return 200, {}, {}

    connection = Connection(Server(answer), KubeLogin(), sockets=24)
    # These take 20 s in all, which is twice the timeout of one.
    assert await asyncio.gather(*(connection.request("GET", "/") for _ in range(400))) == [{}] * 400
    assert not any(was_full)


@on_virtual_time
async def test_behind_a_server_that_hangs_no_request_waits_long():
    connection = Connection(Server(lambda *_: asyncio.sleep(3600)), KubeLogin())
    async with asyncio.timeout(41):
        errors = await asyncio.gather(*(connection.request("GET", "/") for _ in range(400)), return_exceptions=True)
    assert {type(error) for error in errors} == {ApiTimeout}


@pytest.mark.parametrize(("objects", "seconds"), [(0, 30), (3000, 30), (9000, 90), (100_000, 150)])
def test_many_objects_are_listed_less_often(objects, seconds):
    assert seconds_between_lists(objects) == seconds


@on_virtual_time
async def test_a_list_that_times_out_goes_on_in_smaller_pages():
    async def answer(_, query):
        start = int(query.get("continue", [0])[0])
        end = min(start + int(query["limit"][0]), 200)
        await asyncio.sleep(end - start)
        return 200, {}, {"items": list(range(start, end)), "metadata": {"continue": str(end) if end < 200 else ""}}

    listed = list_objects(Connection(Server(answer), KubeLogin()), names.JOB_KIND, None)
    assert [item async for item in listed] == list(range(200))
