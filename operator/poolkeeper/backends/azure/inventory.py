"""The Batch pools and jobs that one installation has made in an account."""

from collections.abc import Mapping

from poolkeeper.backends.azure import ids, marks
from poolkeeper.backends.azure.account import AccountAccess
from poolkeeper.backends.azure.wire import metadata
from poolkeeper.backends.provider import CloudObject, PoolName

_POOL, _JOB = "Azure Batch pool", "Azure Batch job"


class AzureInventory:
    def __init__(self, host: str, access: AccountAccess, installation: str) -> None:
        # A private endpoint leads to the same account.
        self.account = host.replace(".privatelink.", ".")
        self._access, self._installation = access, installation

    def _namespace(self, found: Mapping[str, str]) -> str | None:
        """None unless this installation marked it."""
        return found.get(marks.NAMESPACE) if found.get(marks.INSTALLATION) == self._installation else None

    async def cloud_objects(self) -> list[CloudObject]:
        client, cloud_objects = (await self._access.api()).client, []
        for pool in (await client.snapshot()).pools.values():
            found = metadata(pool)
            namespace, owner = self._namespace(found), found.get(marks.OWNER)
            # Only a pool that we made has its owner's uid in its id.
            if namespace and owner and pool["id"].endswith(f"-{owner}") and pool["state"].lower() != "deleting":
                cloud_objects.append(CloudObject(_POOL, pool["id"], namespace, owner))
        for job in (await client.list_live_jobs()).values():
            namespace, owner = self._namespace(job.metadata), ids.job_uid(job.id)
            if namespace and owner and job.state not in ("terminating", "deleting"):
                cloud_objects.append(CloudObject(_JOB, job.id, namespace, owner, ids.pool_part(job.id)))
        return cloud_objects

    def pool_marks(self, pool: PoolName) -> tuple[str, ...]:
        return (pool.uid[: ids.POOL_CHARACTERS],)

    async def remove(self, cloud_object: CloudObject) -> None:
        client = (await self._access.api()).client
        await (
            client.delete_pool(cloud_object.id) if cloud_object.what == _POOL else client.delete_job(cloud_object.id)
        )

    async def close(self) -> None:
        await self._access.close()
