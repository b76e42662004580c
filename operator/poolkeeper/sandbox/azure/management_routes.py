"""The routes of Azure Resource Manager, which is the only API that can give a pool a managed identity."""

from aiohttp import web

from poolkeeper.sandbox.azure import autoscale, pools, validation
from poolkeeper.sandbox.azure.account import Account
from poolkeeper.sandbox.azure.calls import RestCall, Routes
from poolkeeper.sandbox.azure.model import PoolRecord
from poolkeeper.sandbox.azure.wire import Json, ServiceError, without_nulls

routes = Routes()

_ACCOUNT = "/subscriptions/{subscription}/resourceGroups/{group}/providers/Microsoft.Batch/batchAccounts/{account}"
_REGION = "westeurope"
_RENAMED = {"nodeAgentSkuId": "nodeAgentSKUId"}


def _require_account(call: RestCall) -> None:
    if call.request.match_info["account"] != call.account.name:
        raise ServiceError(404, "ResourceNotFound", "The Batch account does not exist.")


@routes.on("GET", _ACCOUNT)
async def arm_get_account(call: RestCall) -> web.Response:
    _require_account(call)
    name = call.account.name
    properties = {"accountEndpoint": f"{name}.{_REGION}.batch.azure.com"}
    return web.json_response({"id": call.request.path, "name": name, "location": _REGION, "properties": properties})


@routes.on("PUT", _ACCOUNT + "/pools/{pool}")
async def arm_create_pool(call: RestCall) -> web.Response:
    account = call.account
    request = call.request
    _require_account(call)
    properties = validation.required(call.body, "properties", dict)
    settings = _settings(properties)
    scale = _scale(properties.get("scaleSettings", {}))
    if request.match_info["pool"] in account.pools:
        if request.headers.get("If-None-Match") == "*":
            raise ServiceError(412, "ConditionNotMet", "The pool already exists.")
        pool = call.pool()
        _update(account, pool, settings, scale)
    else:
        pool = pools.create(account, {"id": request.match_info["pool"]} | settings | scale)
    pool.identities = list(call.body.get("identity", {}).get("userAssignedIdentities", {}))
    pool.arm_body = call.body
    pool.touch()
    etag = f'W/"{pool.etag}"'
    shown = {"id": request.path, "name": pool.id, "type": "Microsoft.Batch/batchAccounts/pools", "etag": etag}
    shown["properties"] = properties | {"provisioningState": "Succeeded"}
    return web.json_response(call.body | shown, headers={"ETag": etag})


def _update(account: Account, pool: PoolRecord, settings: Json, scale: Json) -> None:
    pools.require_active(pool)
    pools.update(pool, {name: value for name, value in settings.items() if pool.body.get(name) != value})
    if scale.get("enableAutoScale"):
        if scale["autoScaleFormula"] != pool.formula:
            autoscale.enable(account, pool, scale)
    elif scale:
        pool.formula = None
        targets = scale.get("targetDedicatedNodes", 0), scale.get("targetLowPriorityNodes", 0)
        if targets != (pool.target_dedicated, pool.target_low_priority):
            pools.resize(account, pool, scale)


def _settings(properties: Json) -> Json:
    """Translate Resource Manager's pool properties to those of the Batch API."""
    settings = {name: value for name, value in properties.items() if name in pools.UPDATABLE}
    machine = properties.get("deploymentConfiguration", {}).get("virtualMachineConfiguration", {})
    settings["virtualMachineConfiguration"] = {_RENAMED.get(name, name): value for name, value in machine.items()}
    if "interNodeCommunication" in properties:
        settings["enableInterNodeCommunication"] = properties["interNodeCommunication"] == "Enabled"
    return settings


def _scale(scale_settings: Json) -> Json:
    """Translate Resource Manager's scaleSettings to the properties of the Batch API."""
    scale: Json = dict(scale_settings.get("fixedScale", {}))
    if auto := scale_settings.get("autoScale"):
        scale["enableAutoScale"] = True
        scale["autoScaleFormula"] = validation.required(auto, "formula")
        scale["autoScaleEvaluationInterval"] = auto.get("evaluationInterval")
    return without_nulls(scale)
