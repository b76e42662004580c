"""Turns a URL or POOL:path in `outputs` into the folder of the pool's storage that it names."""

import re
from collections.abc import Mapping
from typing import Any

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.storage import ON_POOL
from poolkeeper.client.session import Session
from poolkeeper.jobs.mistakes import is_an_address


def _pools_of(spec: Mapping[str, Any]) -> list[Any]:
    pools = spec.get("pools") or [spec.get("pool")]
    return pools if isinstance(pools, list) else [pools]


def _as_pool_path(outputs: str) -> re.Match[str] | None:
    """Split POOL:path. A URL such as gs://bucket has that shape too, and is not one."""
    on_pool = ON_POOL.fullmatch(outputs)
    return on_pool if on_pool and not on_pool["path"].startswith("//") else None


def _as_folder(path: str) -> str:
    """A leading ./ keeps a folder such as a:b from being read as POOL:path."""
    folder = path.strip("/") or "."
    return f"./{folder}" if is_an_address(folder) else folder


def strip_own_pool_prefix(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Strips POOL: from `outputs` if it names one of the job's own pools. This needs no cluster."""
    on_pool = _as_pool_path(str(spec.get("outputs")))
    if on_pool and on_pool["pool"] in _pools_of(spec):
        return {**spec, "outputs": _as_folder(on_pool["path"])}
    return dict(spec)


def needs_the_pool(spec: Mapping[str, Any]) -> bool:
    """Whether `outputs` can be resolved only by reading a pool's storage URL from the cluster."""
    outputs = strip_own_pool_prefix(spec).get("outputs")
    return isinstance(outputs, str) and (is_an_address(outputs) or outputs.startswith("/"))


async def resolved(session: Session, spec: Mapping[str, Any]) -> dict[str, Any]:
    """The spec, with `outputs` as a folder of the pool's storage. Raises `Problem` if it lies outside that."""
    if not needs_the_pool(spec):
        return strip_own_pool_prefix(spec)
    outputs = spec["outputs"]
    pool = _pools_of(spec)[0]
    storage = await _storage_url(session, pool)
    url = f"file://{outputs}" if outputs.startswith("/") else outputs
    if on_pool := _as_pool_path(outputs):
        url = f"{await _storage_url(session, on_pool['pool'])}/{on_pool['path'].lstrip('/')}"
    if storage and f"{url}/".startswith(f"{storage}/"):
        return {**spec, "outputs": _as_folder(url.removeprefix(storage))}
    cause = f"outputs is {outputs!r}, which is not inside the storage of pool {pool}"
    if storage:
        cause += f", {storage}"
    advice = "name a folder there, such as results, and fetch it afterwards with poolkeeper cp"
    raise Problem(Reason.INVALID_SPEC, f"{cause}; {advice}")


async def _storage_url(session: Session, pool: object) -> str:
    """The URL of a pool's storage. Empty if the pool has no storage URL, or doesn't exist."""
    body = await session.cluster.read(names.POOL_KIND, session.namespace, str(pool)) or {}
    url: str = body.get("spec", {}).get("storage", {}).get("url", "")
    return url.rstrip("/")
