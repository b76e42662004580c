"""A pool as the deciding code and the backends see it."""

from dataclasses import dataclass

from poolkeeper.api.pool import Node, PoolSpec
from poolkeeper.api.pool_status import PoolStatus
from poolkeeper.api.units import UNLIMITED, Resources

_CLOUD_DEFAULTS = Resources(0, UNLIMITED, 0)


def node_size(spec: PoolSpec, defaults: Resources = _CLOUD_DEFAULTS) -> Resources:
    node = spec.node or Node()
    return Resources(
        node.cpu or defaults.cpu,
        defaults.memory if node.memory is None else node.memory,
        defaults.gpu if node.gpu is None else node.gpu,
    )


@dataclass
class Pool:
    namespace: str
    name: str
    uid: str
    spec: PoolSpec
    node: Resources
    # Also the pool's memory: it is read back after a restart.
    status: PoolStatus
    deleting: bool = False
