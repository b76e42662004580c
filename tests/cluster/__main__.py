"""`make test-cluster`: prepares a node, or takes a cluster that the user names, and hands over to pytest."""

import argparse
import fcntl
import getpass
import ipaddress
import os
import re
import shlex
import shutil
import subprocess
import sys

from poolkeeper.sandbox.programs import SandboxError
from tests.cluster import images, programs

_PYTEST = [sys.executable, "-m", "pytest", "--confcutdir=tests/cluster", "-o", "testpaths=tests/cluster"]
_PACKAGES = {"newuidmap": "uidmap", "mmdebstrap": "mmdebstrap", "ip": "iproute2", "apt-get": "apt"}
_UNSHARE = "unshare --user --map-auto --map-root-user --mount --pid --fork --kill-child --mount-proc --uts --ipc"


def unshared(argv, *more_namespaces):
    """As root of new namespaces, which end with it. The shell stays, to reap orphans."""
    script = f'mount -t tmpfs tmpfs {shlex.quote(str(programs.RUNTIME))} && "$@"; exit'
    return [*_UNSHARE.split(), *more_namespaces, "sh", "-c", script, "sh", *argv]


def check_host():
    if os.geteuid() == 0:
        sys.exit("The node must not run as root. `make test-cluster` switches to an account of its own.")
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    if missing := [package for program, package in _PACKAGES.items() if not shutil.which(program, path=path)]:
        sys.exit(f"The test node needs Linux with Debian's packages. Install: {' '.join(missing)}")
    trial = subprocess.run([*_UNSHARE.split(), "--net", "true"], capture_output=True, text=True)
    if trial.returncode:
        sys.exit(
            f"The test node needs user namespaces, and 65536 ids for {getpass.getuser()} in /etc/subuid and "
            f"/etc/subgid. {trial.stderr.strip()}"
        )


def on_own_node(pytest_arguments):
    check_host()
    programs.CACHE.mkdir(parents=True, exist_ok=True)
    # Runs share the cache, so one waits for another. pytest inherits the lock.
    os.set_inheritable(lock := os.open(programs.CACHE, os.O_RDONLY), True)
    fcntl.flock(lock, fcntl.LOCK_EX)
    os.environ.update(programs.install(with_cromwell="--cromwell" in pytest_arguments))
    # Only the builds have a network, for their packages.
    subprocess.run(unshared([sys.executable, "-m", images.__name__]), check=True)
    argv = unshared([*_PYTEST, f"--basetemp={programs.CACHE / 'run'}", "--own-node", *pytest_arguments], "--net")
    os.execvp(argv[0], argv)


def on_named_cluster(options, pytest_arguments):
    try:
        ipaddress.IPv4Address(options.address)
    except ValueError:
        sys.exit("Set ADDRESS to an IPv4 address of this machine that the cluster's pods can reach.")
    is_built_here = not options.image and options.context.startswith("kind-")
    if not is_built_here and not re.fullmatch(r"[^@]+:[\w.-]+", options.image):
        sys.exit("Set IMAGE to a build of the Dockerfile that the cluster can pull, as REPOSITORY:TAG.")
    os.environ["PATH"] += os.pathsep + str(programs.control_plane())
    load = [images.REPOSITORY / "tools/kind-load.sh", options.context.removeprefix("kind-")]
    image = options.image or subprocess.run(load, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    named = [f"--context={options.context}", f"--address={options.address}", f"--image={image}"]
    os.execv(sys.executable, [*_PYTEST, *named, *pytest_arguments])


def main():
    sys.stdout.reconfigure(line_buffering=True)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--context", "--address", "--image"):
        parser.add_argument(name, default="")
    options, pytest_arguments = parser.parse_known_args()
    if not options.context and (options.address or options.image):
        sys.exit("ADDRESS and IMAGE go with CONTEXT, which names a cluster in your kubeconfig.")
    try:
        if options.context:
            on_named_cluster(options, pytest_arguments)
        else:
            on_own_node(pytest_arguments)
    except (SandboxError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
