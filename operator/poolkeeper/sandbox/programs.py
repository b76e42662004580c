"""Downloads etcd, kube-apiserver and the other programs that we run from conda-forge into the user's cache, once."""

import asyncio
import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import rattler
from rattler import exceptions

from poolkeeper.api.conditions import Problem, Reason

CONTROL_PLANE = ("kubernetes-server 1.34.*", "kubernetes-client 1.34.*", "etcd 3.*", "kubernetes-helm 4.*")
PROMETHEUS = ("prometheus",)
_DOWNLOAD_TIMEOUT = 1800


class SandboxError(Problem):
    """The sandbox or `poolkeeper up` could not download, start or set up one of its parts."""

    def __init__(self, message: str) -> None:
        super().__init__(Reason.INTERNAL_ERROR, message)


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "poolkeeper"


async def install(
    packages: Sequence[str], announce: Callable[[str], None] = lambda _: None, platform: str | None = None
) -> Path:
    """Download the packages unless they are cached, and return the folder that holds their programs."""
    subdir = rattler.Subdir(platform) if platform else rattler.Subdir.current()
    digest = hashlib.sha256(" ".join(packages).encode()).hexdigest()[:12]
    prefix = cache_dir() / f"{subdir}-{digest}"
    complete = prefix / ".complete"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock:
        await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
        if not complete.exists():
            announce(f"Downloading {', '.join(package.split()[0] for package in packages)} from conda-forge, once")
            shutil.rmtree(prefix, ignore_errors=True)
            await _download(packages, subdir, prefix)
            complete.touch()
    return prefix / "bin"


async def _download(packages: Sequence[str], subdir: rattler.Subdir, prefix: Path) -> None:
    try:
        async with asyncio.timeout(_DOWNLOAD_TIMEOUT):
            records = await rattler.solve(
                ["conda-forge"],
                packages,
                gateway=rattler.Gateway(cache_dir=cache_dir() / "index"),
                platforms=[subdir, "noarch"],
                virtual_packages=rattler.VirtualPackage.detect(),
            )
            await rattler.install(records, prefix, cache_dir=cache_dir() / "packages", show_progress=False)
    except exceptions.SolverError as error:
        raise SandboxError(
            f"conda-forge has no build for {subdir} of one of {', '.join(packages)}, so no API server can run here; "
            f"use a linux-64 machine, or run the operator against a cluster of your own ({error})"
        ) from None
    except (exceptions.GatewayError, exceptions.InstallerError, TimeoutError) as error:
        advice = f"check the network, any proxy and the room in {cache_dir()}, and run the command again"
        raise SandboxError(f"can't download from conda-forge: {error}; {advice}") from None
