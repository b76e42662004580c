"""Time, CPU and peak memory of `poolkeeper cp`, to and from the sandbox's storage. It needs 6 GB of free disk."""

import argparse
import asyncio
import json
import os
import shutil
import sys
import time
from typing import NamedTuple

from benchmarks.harness import cluster, operator
from benchmarks.report import print_row, print_table
from tests.support.storage import storage_for

KIB = 2**10
MIB = 2**20
# A process starts with its parent's peak memory, so a small one stands between the benchmark and the command.
MEASURED = """\
import json, resource, subprocess, sys
summary = subprocess.run(sys.argv[1:], check=True, stdout=subprocess.PIPE, text=True).stdout
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps({"summary": summary, "cpu": usage.ru_utime + usage.ru_stime, "peak": usage.ru_maxrss * 1024}))
"""


class Load(NamedTuple):
    """All in one folder, as an array job leaves its results."""

    name: str
    sizes: list[int]

    def write(self, folder):
        block = os.urandom(MIB)
        folder.mkdir()
        for number, size in enumerate(self.sizes):
            with (folder / str(number)).open("wb") as opened:
                opened.writelines(block[: size - start] for start in range(0, size, MIB))

    def is_in(self, folder):
        return {int(file.name): file.stat().st_size for file in folder.iterdir()} == dict(enumerate(self.sizes))


def many_files(count):
    """One in 50 is over 1 MiB, because such files are copied in another way."""
    return Load(f"{count:,} files", [KIB if number % 50 else MIB + KIB for number in range(count)])


LOADS = {"10000": many_files(10_000), "100000": many_files(100_000), "large": Load("One file of 2 GiB", [2048 * MIB])}


async def measured_copy(kube, source, target, copied):
    command = ["poolkeeper", "cp", source, target, "-n", kube.name]
    cache = {"XDG_CACHE_HOME": str(kube.sandbox.folder / "cache")}
    started = time.monotonic()
    code, output = await kube.run(sys.executable, "-c", MEASURED, *command, env=cache)
    assert code == 0, output
    result = json.loads(output)
    assert result["summary"].startswith(f"Copied {copied:,} file"), output
    return f"{time.monotonic() - started:.1f} s, {result['cpu']:.1f} CPU s, {result['peak'] / MIB:.0f} MiB"


async def copying(backend, loads):
    async with cluster() as kube:
        storage = storage_for(backend, kube)
        folder = kube.sandbox.folder / "files"
        async with operator(kube):
            await kube.pool(backend, storage=storage.spec)
            await kube.ready()
        for load in loads:
            load.write(folder)
            up = await measured_copy(kube, folder, "pool:load", len(load.sizes))
            up_again = await measured_copy(kube, folder, "pool:load", 0)
            shutil.rmtree(folder)
            down = await measured_copy(kube, "pool:load", folder, len(load.sizes))
            down_again = await measured_copy(kube, "pool:load", folder, 0)
            assert load.is_in(folder)
            print_row([backend, load.name, up, up_again, down, down_again])
            shutil.rmtree(folder)
            shutil.rmtree(storage.folder / "load")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["local", "azure", "google"])
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    arguments = parser.parse_args()
    print_table(["Pool", "Load", "Upload", "Again, all skipped", "Download", "Again, all skipped"], [])
    for backend in arguments.backends:
        await copying(backend, [LOADS[name] for name in arguments.loads])


if __name__ == "__main__":
    asyncio.run(main())
