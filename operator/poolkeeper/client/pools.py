"""Reads a pool and its Secrets with the user's own rights, for a backend's output reader or a storage client."""

from functools import partial

from poolkeeper.api import names
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.pool_status import PoolStatus
from poolkeeper.api.units import Resources
from poolkeeper.backends.provider import SecretReader
from poolkeeper.backends.registry import PROVIDERS
from poolkeeper.client.session import Session
from poolkeeper.controller import restores
from poolkeeper.controller.cluster import Body
from poolkeeper.controller.secrets import Secrets
from poolkeeper.jobs.pool import Pool


async def read_pool(session: Session, name: str) -> Pool:
    return pool_of(await session.read(names.POOL_KIND, name))


def pool_of(body: Body) -> Pool:
    meta = body["metadata"]
    stored = body.get("status", {})
    spec = PoolSpec.model_validate(body["spec"], extra="ignore")
    status = PoolStatus.model_validate(stored, extra="ignore")
    if status.prices:
        spec = spec.with_list_prices(status.prices.spot, status.prices.dedicated)
    node = status.node.resources if status.node else Resources()
    uid = restores.original_pool_uid(body["spec"], stored, meta["uid"])
    return Pool(meta["namespace"], meta["name"], uid, spec, node, status, PROVIDERS[spec.backend].traits(spec))


def secret_reader(session: Session) -> SecretReader:
    return partial(Secrets(session.cluster, 0).read, session.namespace)
