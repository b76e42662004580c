import contextlib
import tempfile
from pathlib import Path

import psutil

from poolkeeper.sandbox.sandbox import open_sandbox
from tests.support.cluster import Namespace


@contextlib.asynccontextmanager
async def cluster(**options):
    """A namespace in a fresh sandbox."""
    with tempfile.TemporaryDirectory(prefix="poolkeeper-bench-") as folder:
        async with open_sandbox(Path(folder), **options) as sandbox:
            yield await Namespace(sandbox, "bench").open()


@contextlib.asynccontextmanager
async def operator(kube):
    service = kube.sandbox.operator()
    try:
        await kube.sandbox.start_operator(service)
        yield psutil.Process(service.process.pid)
    finally:
        await service.stop()


def cpu_seconds(process):
    times = process.cpu_times()
    return times.user + times.system
