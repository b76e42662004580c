import asyncio
import contextlib

import pytest

from poolkeeper.client import CopyTotals, copying, pod_store
from poolkeeper.kube.commands import CommandFailed
from tests.support.stores import serve


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(params=["azure", "google", "local"])
async def storage(request, tmp_path, certificate, monkeypatch):
    """With "pod", a pod's shell commands run on this machine. The cluster tests run them in a container."""
    async with serve(request.param.replace("pod", "local"), tmp_path, certificate) as served:
        if request.param == "pod":
            monkeypatch.setattr(pod_store, "run_in_pod", run_here)
            store = pod_store.PodStore(None, "pod", "container", str(served.folder), "claim")
            served.open = lambda: contextlib.nullcontext(store)
        yield served


async def run_here(_connection, _pod_path, _container, command, stdin):
    content = b"".join([chunk async for chunk in stdin]) if stdin else b""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(*command, **pipes)
    output, errors = await process.communicate(content)
    for start in range(0, len(output), 2**20):
        yield output[start : start + 2**20]
    if process.returncode:
        raise CommandFailed(errors.decode().strip())


@pytest.fixture
async def store(storage):
    async with storage.open() as opened:
        yield opened


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "here"


@pytest.fixture
def cp(store, here):
    async def run(source, target, totals=None):
        totals = totals or CopyTotals()
        await copying.copy(copying.CopyRequest.of(source, target), store, totals)
        return totals

    return run
