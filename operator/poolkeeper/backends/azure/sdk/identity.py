"""Creates a pool through Resource Manager, which alone can give it a managed identity."""

import asyncio
import importlib

from poolkeeper.api.azure import AzureSpec
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.azure.sdk.connection import SdkCalls
from poolkeeper.backends.azure.wire import Json


async def create_pool(calls: SdkCalls, azure: AzureSpec, wanted: Json) -> bool:
    connection = calls.connection
    identity = azure.identity
    assert identity
    if (credential := connection.token_credential) is None:
        message = "a pool with an identity needs a service principal or workload identity, not a shared key"
        raise Problem(Reason.INVALID_CREDENTIALS, message)
    await asyncio.to_thread(importlib.import_module, "azure.mgmt.batch.aio")
    from azure.mgmt.batch.aio import BatchManagementClient

    _, _, subscription, _, group, *_, name = identity.batch_account_id.split("/")
    machine = wanted["virtualMachineConfiguration"]
    body = {
        "identity": {"type": "UserAssigned", "userAssignedIdentities": {identity.resource_id: {}}},
        "properties": {
            "vmSize": wanted["vmSize"],
            "deploymentConfiguration": {
                "virtualMachineConfiguration": {
                    "imageReference": {"id": azure.image.id} if azure.image.id else machine["imageReference"],
                    "nodeAgentSkuId": machine["nodeAgentSKUId"],
                }
            },
            "scaleSettings": {"fixedScale": {"targetDedicatedNodes": 0, "targetLowPriorityNodes": 0}},
            "metadata": wanted["metadata"],
        },
    }
    endpoint = connection.settings.azure_management_endpoint
    async with BatchManagementClient(credential, subscription, base_url=endpoint, **connection.options) as management:
        # An identity grant names the endpoint, so the id mustn't lead to any other account.
        found = await calls.read("arm_get_account", management.batch_account.get(group, name)) or {}
        if found.get("properties", {}).get("accountEndpoint", "").split(".")[:2] != azure.host.split(".")[:2]:
            raise Problem(Reason.INVALID_SPEC, f"identity.batchAccountId is not the account at {azure.host}")
        request = management.pool.create(group, name, wanted["id"], body, headers={"If-None-Match": "*"})
        return await calls.write("arm_create_pool", request, unless=(412,))
