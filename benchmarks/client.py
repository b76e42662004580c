"""A bare client of the API server."""

import asyncio
import contextlib
import json
import time

from poolkeeper.api import names
from tests.support.cluster import JOB

WRITERS = 8


def path(kube):
    return f"/apis/{names.API_VERSION}/namespaces/{kube.name}/{JOB}"


async def in_parallel(step, items):
    remaining = iter(items)

    async def work():
        for item in remaining:
            await step(item)

    await asyncio.gather(*(work() for _ in range(WRITERS)))


async def write_status(kube, name, phase):
    await kube.patch(JOB, f"{name}/status", {"status": {"phase": phase}})


@contextlib.asynccontextmanager
async def watch(kube):
    """Yields the jobs that change from now on."""
    session = kube.sandbox.control_plane.session
    async with session.get(path(kube), params={"limit": 1}) as response:
        version = (await response.json())["metadata"]["resourceVersion"]

    async def changes(version):
        # The server drops a watch that falls behind in a burst.
        while True:
            query = {"watch": "true", "resourceVersion": version}
            async with session.get(path(kube), params=query, timeout=3600) as response:
                async for line in response.content:
                    event = json.loads(line)
                    assert event["type"] != "ERROR", event
                    version = event["object"]["metadata"]["resourceVersion"]
                    yield event["object"]

    async with contextlib.aclosing(changes(version)) as stream:
        yield stream


async def until_all(changes, count, holds):
    """The time at which `count` jobs have had a status that holds."""
    seen = set()
    async for body in changes:
        if holds(body.get("status", {})):
            seen.add(body["metadata"]["uid"])
            if len(seen) == count:
                break
    return time.monotonic()


async def api_writes(kube):
    """By anyone, to our two kinds, Events and ConfigMaps."""
    async with kube.sandbox.control_plane.session.get("/metrics") as response:
        lines = (await response.text()).splitlines()
    kinds = [f'resource="{plural}"' for plural in (*names.PLURALS.values(), "events", "configmaps")]
    verbs = [f'verb="{verb}"' for verb in ("POST", "PUT", "PATCH", "DELETE")]
    return sum(
        int(line.rpartition(" ")[2])
        for line in lines
        if line.startswith("apiserver_request_total")
        and any(map(line.__contains__, kinds))
        and any(map(line.__contains__, verbs))
    )
