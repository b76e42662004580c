"""How the watch of pods treats an API server that is in trouble. On virtual time."""

import asyncio
from itertools import pairwise

import pytest

from poolkeeper.backends.kube_api import ApiError
from poolkeeper.backends.kubernetes.watch import PodWatch
from poolkeeper.simulation.virtual_time import run_on_virtual_time


class TroubledServer:
    """It refuses requests with `refusal`, and each watch gives `events` after `watch_lasts` seconds."""

    def __init__(self, refusal=None, events=(), watch_lasts=0.001):
        self.refusal, self.events, self.watch_lasts = refusal, events, watch_lasts
        self.requests, self.watches = [], 0

    async def request(self, method, path, body=None, **_):
        self.requests.append(asyncio.get_running_loop().time())
        if self.refusal:
            raise self.refusal
        return {"metadata": {"resourceVersion": "1"}, "items": []}

    async def watch(self, path, query):
        self.watches += 1
        await asyncio.sleep(self.watch_lasts)
        for event in self.events:
            yield event


def watch_for(seconds, server):
    async def scenario():
        watch = PodWatch(server, "lab")
        await asyncio.sleep(seconds)
        await watch.close()

    run_on_virtual_time(scenario())
    return [later - earlier for earlier, later in pairwise(server.requests)]


def error(code, **more):
    return [{"type": "ERROR", "object": {"kind": "Status", "code": code, "message": "no", **more}}]


@pytest.mark.parametrize(
    "trouble",
    [{"refusal": ApiError(500, "no")}, {"events": error(500)}, {"events": error(410)}],
    ids=["refused", "error", "expired"],
)
def test_a_watch_that_keeps_failing_lists_ever_less_often(trouble):
    pauses = watch_for(120, TroubledServer(**trouble))
    assert pauses[0] < 1
    assert 30 <= pauses[-1] < 38
    assert len(pauses) < 10


def test_a_watch_that_has_lasted_lists_again_at_once():
    assert max(watch_for(300, TroubledServer(events=error(410), watch_lasts=20))) < 21


def test_a_watch_that_ends_at_once_is_not_reopened_at_once():
    server = TroubledServer()
    assert watch_for(10, server) == []
    assert server.watches <= 20


def test_a_watch_waits_as_long_as_the_server_asks():
    assert min(watch_for(120, TroubledServer(events=error(429, details={"retryAfterSeconds": 45})))) >= 45
