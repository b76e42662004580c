"""The Batch pools and jobs that one installation has made in an account."""

from collections.abc import Mapping

from poolkeeper.backends.azure import ids, marks
from poolkeeper.backends.azure.account import AccountAccess
from poolkeeper.backends.azure.wire import metadata
from poolkeeper.backends.provider import CloudObject, PoolName

_POOL = "Azure Batch pool"
_JOB = "Azure Batch job"


class AzureInventory:
    """Lists and deletes this installation's Batch pools and jobs, for the sweep that looks for orphans."""

    def __init__(self, host: str, access: AccountAccess, installation: str) -> None:
        # A private endpoint leads to the same account.
        self.account = host.replace(".privatelink.", ".")
        self._access = access
        self._installation = installation

    def _namespace(self, found: Mapping[str, str]) -> str | None:
        """Return the namespace in this metadata, or None unless this installation wrote it."""
        return found.get(marks.NAMESPACE) if found.get(marks.INSTALLATION) == self._installation else None

    async def cloud_objects(self) -> list[CloudObject]:
        api = await self._access.api()
        client = api.client
        cloud_objects = []
        for pool in (await client.snapshot()).pools.values():
            found = metadata(pool)
            namespace = self._namespace(found)
            owner = found.get(marks.OWNER)
            # Only a pool that we made has its owner's uid in its id.
            if namespace and owner and pool["id"].endswith(f"-{owner}") and pool["state"].lower() != "deleting":
                cloud_objects.append(CloudObject(_POOL, pool["id"], namespace, owner))
        for job in (await client.list_live_jobs()).values():
            namespace = self._namespace(job.metadata)
            owner = ids.job_uid(job.id)
            if namespace and owner and job.state not in ("terminating", "deleting"):
                cloud_objects.append(CloudObject(_JOB, job.id, namespace, owner, ids.pool_part(job.id)))
        return cloud_objects

    def pool_marks(self, pool: PoolName) -> tuple[str, ...]:
        return (pool.uid[: ids.POOL_CHARACTERS],)

    async def remove(self, cloud_object: CloudObject) -> None:
        api = await self._access.api()
        if cloud_object.what == _POOL:
            await api.client.delete_pool(cloud_object.id)
        else:
            await api.client.delete_job(cloud_object.id)

    async def close(self) -> None:
        await self._access.close()
