"""The Batch pool that an ElasticPool describes."""

import hashlib
import ipaddress
import json
import math
import re
import shlex
from collections.abc import Mapping

from poolkeeper.api.azure import OWNED_POOL_FIELDS, AzureSpec, Mount, NodeImage, Registry
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.backends.azure import marks, sizes, storage
from poolkeeper.backends.azure.wire import Json, metadata, metadata_items
from poolkeeper.backends.extras import owned, plain, with_extras
from poolkeeper.jobs.pool import Pool

Secrets = Mapping[str, Mapping[str, str]]

# Azure changes LIVE_FIELDS at any time, and NODE_FIELDS only on a pool without nodes.
LIVE_FIELDS = ("startTask", "applicationPackageReferences", "metadata")
NODE_FIELDS = (
    "displayName",
    "vmSize",
    "vmSkuProfile",
    "virtualMachineConfiguration",
    "taskSlotsPerNode",
    "taskSchedulingPolicy",
    "enableInterNodeCommunication",
    "networkConfiguration",
    "mountConfiguration",
    "userAccounts",
    "upgradePolicy",
)
EVALUATION_INTERVAL = "PT5M"
_MAX_SLOTS = 256
_MAX_MOUNTS = 10


def pool_id(pool: Pool, azure: AzureSpec) -> str:
    return azure.pool_id or f"pk-{re.sub(r'[^a-z0-9]', '-', pool.name)[:24]}-{pool.uid}"


def slots_per_node(azure: AzureSpec, node_cores: float) -> int:
    return azure.task_slots_per_node or min(_MAX_SLOTS, max(1, math.floor(node_cores)))


def secret_names(spec: PoolSpec) -> set[str]:
    azure = spec.azure
    assert azure
    mounted = [mount.blob or mount.file_share for mount in azure.mounts]
    users = [*azure.containers.registries, *mounted, azure.outputs, spec.storage]
    return {user.credentials_secret for user in users if user and user.credentials_secret}


def secret_value(secrets: Secrets, name: str, key: str) -> str:
    if not secrets[name].get(key):
        raise Problem(Reason.INVALID_CREDENTIALS, f"Secret {name} has no key {key}")
    return secrets[name][key]


def account_key(secrets: Secrets, name: str) -> str:
    """Return the account key from a Secret for Blob Storage that has no sasToken."""
    if not secrets[name].get("accountKey"):
        raise Problem(Reason.INVALID_CREDENTIALS, f"Secret {name} has no key accountKey or sasToken")
    return secrets[name]["accountKey"]


def identity_reference(azure: AzureSpec, user: str) -> Json:
    if azure.identity is None:
        raise Problem(Reason.INVALID_SPEC, f"{user} needs a credentialsSecret, or the pool needs spec.azure.identity")
    return {"identityReference": {"resourceId": azure.identity.resource_id}}


def build(pool: Pool, azure: AzureSpec, secrets: Secrets) -> Json:
    """Return the request body that creates the pool, without its autoscale settings."""
    body: Json = {
        "id": pool_id(pool, azure),
        "vmSize": azure.vm_size,
        "taskSlotsPerNode": slots_per_node(azure, (pool.next_node or pool.node).cores),
        "virtualMachineConfiguration": _machine(azure, secrets),
    }
    if azure.start_task:
        user = {"scope": "pool", "elevationLevel": "admin" if azure.start_task.elevated else "nonadmin"}
        command = shlex.join(azure.start_task.command)
        body["startTask"] = {"commandLine": command, "waitForSuccess": True, "userIdentity": {"autoUser": user}}
    if azure.subnet_id:
        body["networkConfiguration"] = {"subnetId": azure.subnet_id}
    mounts = list(azure.mounts)
    if pool.spec.storage:
        mounts.append(storage.as_mount(pool.spec.storage))
    if mounts:
        body["mountConfiguration"] = [_mount(azure, mount, secrets) for mount in mounts]
    body = _with_extra_fields(body, azure.extra_pool_fields or {})
    if pool.spec.storage and len(body["mountConfiguration"]) > _MAX_MOUNTS:
        message = f"Azure allows a pool {_MAX_MOUNTS} mounts, and spec.storage takes one; remove one of the others"
        raise Problem(Reason.INVALID_SPEC, message)
    _refuse_what_cannot_boot(azure, body)
    # Full nodes leave others empty, and only an empty node can go without waiting.
    body.setdefault("taskSchedulingPolicy", {"nodeFillType": "pack"})
    digests = {marks.LIVE_DIGEST: _digest(body, LIVE_FIELDS), marks.NODE_DIGEST: _digest(body, NODE_FIELDS)}
    return body | {"metadata": metadata_items(metadata(body) | marks.of_owner(pool) | digests)}


def _refuse_what_cannot_boot(azure: AzureSpec, body: Json) -> None:
    if not (body.get("networkConfiguration") or {}).get("subnetId"):
        for mount in azure.mounts:
            if mount.nfs and _is_private_address(mount.nfs.partition(":")[0]):
                message = f"nodes reach the NFS server of mount {mount.name} only from its network; set azure.subnetId"
                raise Problem(Reason.INVALID_SPEC, message)
    if has_default_image(body) and (need := sizes.image_needed(azure.vm_size or "")):
        message = (
            f"the default image doesn't boot on {azure.vm_size}; choose another size, or set azure.image to {need}"
        )
        raise Problem(Reason.INVALID_SPEC, message)


def has_default_image(body: Json) -> bool:
    """This reads the request body and not the spec, since `extraPoolFields` can name an image too."""
    image = body["virtualMachineConfiguration"]["imageReference"]
    default = NodeImage()
    return all(image.get(key) == getattr(default, key) for key in ("publisher", "offer", "sku"))


def _is_private_address(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_private
    except ValueError:
        return False


def _with_extra_fields(body: Json, extras: Json) -> Json:
    path = "spec.azure.extraPoolFields"
    for key in extras:
        if plain(key) in map(plain, OWNED_POOL_FIELDS) or (plain(key) == "metadata" and key != "metadata"):
            raise owned(f"{path}.{key}")
    try:
        ours = next((name for name in metadata(extras) if name.lower().startswith("poolkeeper-")), None)
    except (TypeError, KeyError, AttributeError):
        raise Problem(Reason.INVALID_SPEC, f"{path}.metadata must be a list of name and value") from None
    if ours:
        raise owned(f"{path}.metadata {ours}")
    merged: Json = with_extras(body, extras, path, appendable=("mountConfiguration",))
    return merged


def _digest(body: Json, fields: tuple[str, ...]) -> str:
    """Azure hides secrets and respells values, so what was sent can't be compared with what it shows."""
    chosen = {field: body[field] for field in fields if field in body}
    return hashlib.sha256(json.dumps([body["id"], chosen], sort_keys=True).encode()).hexdigest()[:16]


def _machine(azure: AzureSpec, secrets: Secrets) -> Json:
    image = azure.image
    containers = azure.containers
    marketplace = {"publisher": image.publisher, "offer": image.offer, "sku": image.sku, "version": image.version}
    machine: Json = {
        "imageReference": {"virtualMachineImageId": image.id} if image.id else marketplace,
        "nodeAgentSKUId": image.node_agent_sku,
    }
    if containers.enabled:
        machine["containerConfiguration"] = {
            "type": "dockerCompatible",
            "containerImageNames": containers.prefetch,
            "containerRegistries": [_registry(azure, registry, secrets) for registry in containers.registries],
        }
    return machine


def _registry(azure: AzureSpec, registry: Registry, secrets: Secrets) -> Json:
    if name := registry.credentials_secret:
        login = {key: secret_value(secrets, name, key) for key in ("username", "password")}
        return {"registryServer": registry.server, **login}
    if not re.fullmatch(r"[a-z0-9.-]+\.azurecr\.io", registry.server):
        raise Problem(
            Reason.INVALID_SPEC, f"registry {registry.server} is not Azure's, so it needs a credentialsSecret"
        )
    return {"registryServer": registry.server, **identity_reference(azure, f"registry {registry.server}")}


def _mount_options(mount: Mount) -> str | None:
    """Root makes the mounts, and an image may run as any user, so the defaults let every user in."""
    if mount.blob:
        return storage.blobfuse_options(mount.options)
    if mount.options:
        return mount.options
    return "-o dir_mode=0777,file_mode=0777" if mount.file_share else None


def _mount(azure: AzureSpec, mount: Mount, secrets: Secrets) -> Json:
    common: Json = {"relativeMountPath": mount.name}
    if options := _mount_options(mount):
        common["blobfuseOptions" if mount.blob else "mountOptions"] = options
    if blob := mount.blob:
        if blob.credentials_secret is None:
            user = "spec.storage" if mount.name == storage.MOUNT_NAME else f"mount {mount.name}"
            access = identity_reference(azure, user)
        elif token := secrets[blob.credentials_secret].get("sasToken"):
            access = {"sasKey": token}
        else:
            access = {"accountKey": account_key(secrets, blob.credentials_secret)}
        where = {"accountName": blob.account, "containerName": blob.name}
        return {"azureBlobFileSystemConfiguration": where | common | access}
    if share := mount.file_share:
        if share.credentials_secret is None:
            raise Problem(Reason.INVALID_SPEC, f"mount {mount.name} is a file share, which needs a credentialsSecret")
        return {
            "azureFileShareConfiguration": {
                "accountName": share.account,
                "azureFileUrl": f"https://{share.account}.file.core.windows.net/{share.name}",
                "accountKey": secret_value(secrets, share.credentials_secret, "accountKey"),
                **common,
            }
        }
    return {"nfsMountConfiguration": {"source": mount.nfs, **common}}
