"""A pool as a backend's reader or a storage client needs it, read with the user's own rights."""

from functools import partial

from poolkeeper.api import names
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.pool_status import PoolStatus
from poolkeeper.api.units import Resources
from poolkeeper.backends.provider import SecretReader
from poolkeeper.backends.registry import PROVIDERS
from poolkeeper.client.access import Access
from poolkeeper.controller import restores
from poolkeeper.controller.secrets import Secrets
from poolkeeper.jobs.pool import Pool


async def read_pool(access: Access, name: str) -> Pool:
    body = await access.read(names.POOL_KIND, name)
    meta, stored = body["metadata"], body.get("status", {})
    spec, status = (
        PoolSpec.model_validate(body["spec"], extra="ignore"),
        PoolStatus.model_validate(stored, extra="ignore"),
    )
    uid = restores.original_pool_uid(body["spec"], stored, meta["uid"])
    return Pool(access.namespace, meta["name"], uid, spec, Resources(), status, PROVIDERS[spec.backend].traits(spec))


def secret_reader(access: Access) -> SecretReader:
    return partial(Secrets(access.cluster, 0).read, access.namespace)
