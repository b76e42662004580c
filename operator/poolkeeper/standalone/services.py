"""The command lines of the four programs that `poolkeeper up` runs.

Only the API server has a port. The others use sockets in the private folder, since any user of the machine can reach
a port on loopback. A socket's path may be only about 100 bytes long, so each is relative to that folder.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from poolkeeper.home import Home
from poolkeeper.sandbox.control_plane import api_server_command
from poolkeeper.sandbox.service import Service
from poolkeeper.standalone import files

OPERATOR_SOCKET = "operator.socket"
# etcd wants a host and a port even here, and names the socket's file after both.
ETCD_SOCKETS = ("etcd-client:0", "etcd-peer:0")
_ETCD_URL = f"unix://{ETCD_SOCKETS[0]}"
_ETCD_PEER_URL = f"unix://{ETCD_SOCKETS[1]}"
_MOST_STORE_BYTES = 8 * 2**30
# These would make the operator serve only a part of the user's pools, or change the programs' flags.
_VARIABLES_LEFT_OUT = (
    "ETCD_",
    "KUBERNETES_SERVICE_",
    "POOLKEEPER_LEASE",
    "POOLKEEPER_LOCAL_NAMESPACES",
    "POOLKEEPER_NAMESPACES",
)


class Services(NamedTuple):
    """The programs of one user's control plane, in the order in which they start."""

    etcd: Service
    api_server: Service
    # Kubernetes' own garbage collector deletes what a deleted job owned.
    controller_manager: Service
    operator: Service


def services_of(home: Home, programs: Path, port: int) -> Services:
    env = {name: value for name, value in os.environ.items() if not name.startswith(_VARIABLES_LEFT_OUT)}
    env["KUBECONFIG"] = str(home.kubeconfig)
    etcd: Sequence[str | Path] = [
        programs / "etcd",
        "--data-dir=etcd",
        f"--listen-client-urls={_ETCD_URL}",
        f"--advertise-client-urls={_ETCD_URL}",
        f"--listen-peer-urls={_ETCD_PEER_URL}",
        f"--initial-advertise-peer-urls={_ETCD_PEER_URL}",
        f"--initial-cluster=default={_ETCD_PEER_URL}",
        f"--quota-backend-bytes={_MOST_STORE_BYTES}",
        "--snapshot-count=2000",
        "--max-snapshots=2",
        "--max-wals=2",
    ]
    api_server = [
        *api_server_command(programs, _ETCD_URL, port, files.certificate_of(home), files.token_file_of(home)),
        "--anonymous-auth=false",
    ]
    controller_manager: Sequence[str | Path] = [
        programs / "kube-controller-manager",
        f"--kubeconfig={home.kubeconfig}",
        "--controllers=garbage-collector-controller,namespace-controller",
        "--leader-elect=false",
        "--secure-port=0",
    ]
    operator = [
        *(sys.executable, "-P", "-m", "poolkeeper", "run"),
        "--allow-local",
        "--own-login",
        f"--state-dir={home.state_dir}",
        f"--metrics-socket={OPERATOR_SOCKET}",
    ]
    return Services(
        Service(etcd, home.logs / "etcd.log", env),
        Service(api_server, home.logs / "kube-apiserver.log", env),
        Service(controller_manager, home.logs / "kube-controller-manager.log", env),
        Service(operator, home.logs / "operator.log", env),
    )
