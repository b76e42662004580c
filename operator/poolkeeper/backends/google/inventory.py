"""The Batch jobs that an installation has running in one region."""

from poolkeeper.backends.google import names
from poolkeeper.backends.google.client import GoogleClient
from poolkeeper.backends.google.states import ENDED
from poolkeeper.backends.provider import CloudObject, PoolName


class GoogleInventory:
    """The `Inventory` of one project and region: lists and cancels the Batch jobs with this installation's label."""

    def __init__(self, client: GoogleClient, project: str, region: str, installation: str) -> None:
        self._client = client
        self._installation = installation
        self.account = f"google/{project}/{region}"

    async def cloud_objects(self) -> list[CloudObject]:
        """The Batch jobs that have not ended. An ended Batch job costs nothing."""
        if not self._installation:
            return []
        jobs = await self._client.list_jobs(names.installation_label(self._installation), 0)
        return [
            CloudObject("Google Batch job", job_id, job.namespace, job.job_uid, job.pool)
            for job_id, job in jobs.items()
            if job.state not in ENDED and job.job_uid
        ]

    def pool_marks(self, pool: PoolName) -> tuple[str, ...]:
        return names.pool_marks(pool.name)

    async def remove(self, cloud_object: CloudObject) -> None:
        await self._client.cancel_job(cloud_object.id)

    async def close(self) -> None:
        await self._client.close()
