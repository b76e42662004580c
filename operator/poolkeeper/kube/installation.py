"""The id that marks an installation's cloud objects: the uid of the ElasticPool CRD.

Restarts and upgrades keep it. Another cluster has another, even if it was restored from a backup of this one.
"""

import asyncio
import logging
from http import HTTPStatus

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem
from poolkeeper.backends.kube_api import ApiError
from poolkeeper.kube.connection import Connection

log = logging.getLogger(__name__)

CRD = f"{names.PLURALS[names.POOL_KIND]}.{names.GROUP}"
_RETRY_AFTER = 2.0


async def read_installation(connection: Connection) -> str | None:
    """The installation's id, or None if reading the CRD is forbidden."""
    try:
        definition = await connection.request("GET", f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{CRD}")
    except ApiError as error:
        if error.status == HTTPStatus.FORBIDDEN:
            return None
        raise
    return str(definition["metadata"]["uid"])


async def resolve_installation_id(connection: Connection, stated: str | None) -> str:
    """The id that the operator marks cloud objects with, or an empty string if it has none.

    Retries until the API server answers, since an orphan that was made without the mark is never found.
    """
    while True:
        try:
            from_crd = await read_installation(connection)
            break
        except Problem as problem:
            log.warning("can't read the CRD %s: %s", CRD, problem)
            await asyncio.sleep(_RETRY_AFTER)
    if from_crd and stated not in (None, from_crd):
        log.warning("--installation is ignored: this cluster's is %s", from_crd)
    if not (from_crd or stated):
        log.warning("orphans can't be found: allow the operator to get the CRD %s, or set --installation", CRD)
    return from_crd or stated or ""
