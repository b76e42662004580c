"""Pools' Secrets, read again every so often so that a rotated one is picked up."""

from collections import defaultdict

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.accounts import SharedRead
from poolkeeper.reconcile.cluster import Cluster, Data
from poolkeeper.reconcile.inputs import require_task_label


class Secrets:
    def __init__(self, cluster: Cluster, max_age: float) -> None:
        self._cluster, self._max_age = cluster, max_age
        self._reads: dict[tuple[str, str], SharedRead[Data | None]] = defaultdict(SharedRead)

    async def read(self, namespace: str, name: str, for_tasks: bool) -> dict[str, str]:
        read = self._reads[namespace, name]
        secret = await read.get(lambda: self._cluster.read_secret(namespace, name), self._max_age)
        if secret is None:
            raise Problem(Reason.SECRET_NOT_FOUND, f"Secret {name} does not exist in this namespace; create it")
        if for_tasks:
            require_task_label(name, secret)
        # A Secret made from a file often ends in a line break, or starts with a byte order mark.
        return {key: value.decode("utf-8-sig", "replace").strip() for key, value in secret.values.items()}
