"""What the test node is made of, fetched once into the user's cache."""

import asyncio
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from poolkeeper.sandbox import programs

CACHE = programs.cache_dir() / "cluster"
# The kubelet, the scheduler and the controller manager come with the sandbox's control plane.
_FROM_CONDA_FORGE = ("podman 5.8.*", "buildah 1.43.*", "runc 1.*", "cni-plugins 1.*", "docker-cli 29.*")
_FROM_DEBIAN = ("containerd", "busybox-static")
_SPROCKET = ("sprocket 0.17.*",)
_CROMWELL = ("cromwell 89.*",)
DEBIAN = CACHE / "debian"
# The engine reads its settings from a home, and the user's own are left alone.
_HOME = CACHE / "home"
# Emptied by a mount of its own in each run, so that the engine forgets the processes of the last.
RUNTIME = CACHE / "runtime"


def control_plane():
    return asyncio.run(programs.install(programs.CONTROL_PLANE, print))


def install(with_cromwell):
    """Returns the variables with which they are found, and keep to the cache."""
    RUNTIME.mkdir(parents=True, exist_ok=True)
    engine = asyncio.run(programs.install(_FROM_CONDA_FORGE, print))
    _unpack_debian_packages()
    path = [control_plane(), engine, DEBIAN / "usr/bin", os.environ["PATH"], "/usr/sbin", "/sbin"]
    variables = {"PATH": os.pathsep.join(map(str, path))}
    variables["SPROCKET"] = str(asyncio.run(programs.install(_SPROCKET, print)) / "sprocket")
    if with_cromwell:
        variables["CROMWELL"] = str(asyncio.run(programs.install(_CROMWELL, print)) / "cromwell")
    return _configure_engine(engine.parent) | variables


def cni_plugins():
    return Path(shutil.which("podman")).parents[1] / "lib/cni"


def _unpack_debian_packages():
    """Installed, containerd would run as a service of the host."""
    if DEBIAN.exists():
        return
    print(f"Downloading {', '.join(_FROM_DEBIAN)} with apt-get, once")
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        subprocess.run(["apt-get", "download", "--quiet=2", *_FROM_DEBIAN], cwd=scratch, check=True)
        for package in Path(scratch).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, "root"], cwd=scratch, check=True)
        Path(scratch, "root").rename(DEBIAN)


def _configure_engine(prefix):
    settings = _HOME / ".config/containers"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "policy.json").write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
    (settings / "registries.conf").write_text("unqualified-search-registries = []\n")
    (settings / "storage.conf").write_text(f"""\
[storage]
driver = "overlay"
graphroot = "{CACHE}/storage"
runroot = "{RUNTIME}/storage"
""")
    (settings / "containers.conf").write_text(f"""\
[containers]
default_ulimits = []
default_sysctls = []
log_driver = "k8s-file"
[engine]
# crun refuses a host that has both versions of cgroups.
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
tmp_dir = "{RUNTIME}/libpod"
conmon_path = ["{prefix}/bin/conmon"]
helper_binaries_dir = ["{prefix}/bin", "{prefix}/lib/podman", "{prefix}/libexec/podman"]
[network]
network_config_dir = "{RUNTIME}/networks"
""")
    return {
        "HOME": str(_HOME),
        "XDG_CACHE_HOME": str(programs.cache_dir().parent),
        "XDG_CONFIG_HOME": str(settings.parent),
        "XDG_RUNTIME_DIR": str(RUNTIME),
        "CONTAINERS_CONF": str(settings / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(settings / "storage.conf"),
        "CONTAINERS_REGISTRIES_CONF": str(settings / "registries.conf"),
        # As under `podman unshare`. Or podman would take the namespace's root for the host's, and ask for cgroups.
        "_CONTAINERS_USERNS_CONFIGURED": "done",
        "_CONTAINERS_ROOTLESS_UID": str(os.getuid()),
        "_CONTAINERS_ROOTLESS_GID": str(os.getgid()),
    }
