"""What a cloud holds for one pool, by the cloud's own account and not the operator's."""

from google.cloud.batch_v1 import JobStatus

from poolkeeper.api.azure import AzureSpec
from poolkeeper.backends.azure.sdk.connection import BatchConnection
from poolkeeper.backends.google.sdk.project import Project
from poolkeeper.google_key import key_credentials
from poolkeeper.planning.pace import Pace

# Google keeps the record of an ended job, which has no VMs.
_ENDED = (JobStatus.State.SUCCEEDED, JobStatus.State.FAILED, JobStatus.State.CANCELLED)


async def inventory(account, pool_name, settings):
    return await (_azure if account.backend == "azure" else _google)(account, pool_name, settings)


async def _azure(account, pool_name, settings):
    host, prefix = AzureSpec.model_validate(account.settings).host, f"pk-{pool_name}-"
    batch = BatchConnection(host, account.secret, settings, Pace())
    try:
        pools = [f"pool {pool.id}" async for pool in batch.client.list_pools() if pool.id.startswith(prefix)]
        jobs = batch.client.list_jobs(select=["id", "poolInfo"])
        return pools + [f"job {job.id}" async for job in jobs if (job.pool_info.pool_id or "").startswith(prefix)]
    finally:
        await batch.close()


async def _google(account, pool_name, settings):
    credentials = key_credentials(account.secret["key.json"])
    project = Project(account.settings["project"], account.settings["region"], credentials, settings, Pace())
    try:
        request = {"parent": project.parent, "filter": f'labels."poolkeeper-pool" = "{pool_name}"', "page_size": 500}
        return [
            f"job {job.name}" async for job in await project.client.list_jobs(request) if job.status.state not in _ENDED
        ]
    finally:
        await project.close()
