"""Pools' Secrets, read again every so often so that a rotated one is picked up."""

import asyncio

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.backends.kube_api import FORBIDDEN, ApiError
from poolkeeper.controller.cluster import Cluster, Data
from poolkeeper.controller.inputs import require_task_label


class Secrets:
    """A cache of Secrets. One read serves every pool that names the Secret, and is dropped after `max_age` seconds."""

    def __init__(self, cluster: Cluster, max_age: float) -> None:
        self._cluster = cluster
        self._max_age = max_age
        self._reads: dict[tuple[str, str], asyncio.Task[Data | None]] = {}

    async def read(self, namespace: str, name: str, for_tasks: bool = False) -> dict[str, str]:
        key = (namespace, name)

        def drop_later(read: asyncio.Task[Data | None]) -> None:
            # Marks a failure as seen, in case every caller has been cancelled.
            if not read.cancelled():
                read.exception()
            asyncio.get_running_loop().call_later(self._max_age, self._reads.pop, key)

        if key not in self._reads:
            self._reads[key] = asyncio.create_task(self._cluster.read_secret(namespace, name))
            self._reads[key].add_done_callback(drop_later)
        secret = await asyncio.shield(self._reads[key])
        if secret is None:
            raise Problem(Reason.SECRET_NOT_FOUND, f"Secret {name} does not exist in this namespace; create it")
        if for_tasks:
            require_task_label(name, secret)
        # A Secret made from a file often ends in a line break, or starts with a byte order mark.
        return {key: value.decode("utf-8-sig", "replace").strip() for key, value in secret.values.items()}


class Credentials:
    """Reads one pool's credentials, and keeps the last good ones for its clean-up.

    Deleting a namespace removes its Secrets and the operator's Role there.
    """

    def __init__(self, secrets: Secrets, namespace: str) -> None:
        self._secrets = secrets
        self._namespace = namespace
        self._last_good: dict[str, dict[str, str]] = {}
        # Set while the Secret is gone and the kept credentials serve. Nothing new may be started with them.
        self.missing: Cause | None = None

    async def read(self, name: str, for_cleanup: bool) -> dict[str, str]:
        try:
            values = await self._secrets.read(self._namespace, name)
        except Problem as problem:
            is_forbidden = isinstance(problem, ApiError) and problem.status == FORBIDDEN
            is_lost = is_forbidden or problem.cause.reason is Reason.SECRET_NOT_FOUND
            if not (is_lost and for_cleanup and name in self._last_good):
                raise
            self.missing = problem.cause
            return self._last_good[name]
        self._last_good = {name: values}
        self.missing = None
        return values
