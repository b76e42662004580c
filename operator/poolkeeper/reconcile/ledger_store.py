"""A small ledger lives in its job's status. A large one lives in a ConfigMap, which the status names."""

import base64

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.reconcile.cluster import Cluster, Ref
from poolkeeper.scheduling.ledger import Ledger, decode, encode

_INLINE_LIMIT = 32 * 1024
_POINTER = "configmap:"
_KEY = "ledger"


def config_map_name(stored: str) -> str | None:
    return stored.removeprefix(_POINTER) if stored.startswith(_POINTER) else None


async def load(cluster: Cluster, namespace: str, stored: str) -> Ledger:
    name = config_map_name(stored)
    try:
        if name is None:
            return decode(base64.b64decode(stored))
        data = await cluster.read_config_map(namespace, name)
        return decode(data.values.get(_KEY, b"") if data else b"")
    except ValueError:
        where = f"ConfigMap {name}" if name else "status.ledger"
        message = f"{where} is missing, damaged or from a later release; restore it, or create the job anew"
        raise Problem(Reason.LEDGER_UNREADABLE, message) from None


async def store(cluster: Cluster, ref: Ref, ledger: Ledger, previous: str) -> str:
    """Returns what the status should hold."""
    encoded = encode(ledger)
    if len(encoded) <= _INLINE_LIMIT and not config_map_name(previous):
        return base64.b64encode(encoded).decode()
    name = f"poolkeeper-{ref.uid}-ledger"
    await cluster.write_config_map(ref, name, {_KEY: encoded})
    return _POINTER + name
