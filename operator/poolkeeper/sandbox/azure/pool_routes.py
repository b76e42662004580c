"""The routes for pools and their nodes."""

from aiohttp import web

from poolkeeper.sandbox.azure import autoscale, execution, nodes, pools, resizing, validation, views
from poolkeeper.sandbox.azure.calls import RestCall, Routes, changed
from poolkeeper.sandbox.azure.filters import Filterable, ordered
from poolkeeper.sandbox.azure.model import NodeRecord, PoolRecord
from poolkeeper.sandbox.azure.wire import ServiceError, invalid, wrong_state

routes = Routes()


def _active_pool(call: RestCall) -> PoolRecord:
    pool = call.pool()
    pools.require_active(pool)
    return pool


def _node(pool: PoolRecord, node_id: str) -> NodeRecord:
    if node_id not in pool.nodes:
        raise ServiceError(404, "NodeNotFound", "The node does not exist.")
    return pool.nodes[node_id]


def _require_login_for_network(call: RestCall) -> None:
    has_subnet = call.body.get("networkConfiguration", {}).get("subnetId")
    if has_subnet and call.request.headers["Authorization"].startswith("SharedKey"):
        message = "A pool in a virtual network can be made only with a Microsoft Entra login."
        raise ServiceError(403, "AuthenticationFailed", message)


@routes.on("POST", "/pools")
async def create_pool(call: RestCall) -> web.Response:
    _require_login_for_network(call)
    if "identity" in call.body:
        raise invalid("identity", "Only the management plane can give a pool an identity.")
    return changed(pools.create(call.account, call.body), 201)


@routes.on("GET", "/pools")
async def list_pools(call: RestCall) -> web.Response:
    filterable = {
        "id": Filterable(lambda pool: pool.id, "eq startswith"),
        "state": Filterable(lambda pool: pool.state),
        "allocationState": Filterable(lambda pool: pool.allocation_state),
    }
    return call.page(call.account.pools, views.pool_view, filterable)


@routes.on("GET", "/pools/{pool}")
async def get_pool(call: RestCall) -> web.Response:
    return call.show(views.pool_view(call.account, call.pool()))


@routes.on("HEAD", "/pools/{pool}")
async def pool_exists(call: RestCall) -> web.Response:
    return web.Response(headers={"ETag": call.pool().etag})


@routes.on("PATCH", "/pools/{pool}")
async def update_pool(call: RestCall) -> web.Response:
    _require_login_for_network(call)
    pool = _active_pool(call)
    pools.update(pool, call.body)
    return changed(pool)


@routes.on("POST", "/pools/{pool}/updateproperties")
async def replace_pool_properties(call: RestCall) -> web.Response:
    pool = _active_pool(call)
    validation.required(call.body, "metadata", list)
    validation.required(call.body, "applicationPackageReferences", list)
    pools.update(pool, call.body)
    if "startTask" not in call.body:
        pool.body.pop("startTask", None)
    return changed(pool, 204)


@routes.on("DELETE", "/pools/{pool}")
async def delete_pool(call: RestCall) -> web.Response:
    pool = _active_pool(call)
    pools.delete(pool)
    return changed(pool, 202)


@routes.on("POST", "/pools/{pool}/resize")
async def resize_pool(call: RestCall) -> web.Response:
    pool = _active_pool(call)
    pools.resize(call.account, pool, call.body)
    return changed(pool, 202)


@routes.on("POST", "/pools/{pool}/stopresize")
async def stop_pool_resize(call: RestCall) -> web.Response:
    pool = _active_pool(call)
    if pool.allocation_state != "resizing":
        raise wrong_state(f"The pool is {pool.allocation_state}.")
    resizing.stop(call.account, pool)
    return changed(pool, 202)


@routes.on("POST", "/pools/{pool}/enableautoscale")
async def enable_pool_auto_scale(call: RestCall) -> web.Response:
    pool = _active_pool(call)
    autoscale.enable(call.account, pool, call.body)
    return changed(pool)


@routes.on("POST", "/pools/{pool}/disableautoscale")
async def disable_pool_auto_scale(call: RestCall) -> web.Response:
    pool = _active_pool(call)
    pool.formula = None
    pool.stalled = False
    return changed(pool)


@routes.on("POST", "/pools/{pool}/evaluateautoscale")
async def evaluate_pool_auto_scale(call: RestCall) -> web.Response:
    pool = _active_pool(call)
    formula = validation.required(call.body, "autoScaleFormula")
    if pool.formula is None:
        raise wrong_state("Autoscale is off.")
    _, report = autoscale.run(call.account, pool, formula)
    return web.json_response(report)


@routes.on("GET", "/nodecounts")
async def list_pool_node_counts(call: RestCall) -> web.Response:
    return call.page(call.account.pools, views.node_counts_view, {"poolId": Filterable(lambda pool: pool.id)}, most=10)


@routes.on("GET", "/pools/{pool}/nodes")
async def list_nodes(call: RestCall) -> web.Response:
    filterable = {
        "state": Filterable(lambda node: node.state, "eq ne"),
        "stateTransitionTime": ordered(lambda node: node.state_changed_at),
    }
    return call.page(call.pool().nodes, views.node_view, filterable)


@routes.on("GET", "/pools/{pool}/nodes/{node}")
async def get_node(call: RestCall) -> web.Response:
    return call.show(views.node_view(call.account, _node(call.pool(), call.request.match_info["node"])))


def _switch_scheduling(call: RestCall, takes_tasks: bool) -> NodeRecord:
    node = _node(_active_pool(call), call.request.match_info["node"])
    if not node.usable or node.takes_tasks == takes_tasks:
        raise wrong_state(f"The node is {node.state}, with scheduling {'on' if node.takes_tasks else 'off'}.")
    node.takes_tasks = takes_tasks
    call.account.may_schedule.set()
    return node


@routes.on("POST", "/pools/{pool}/nodes/{node}/disablescheduling")
async def disable_node_scheduling(call: RestCall) -> web.Response:
    option = str(call.body.get("nodeDisableSchedulingOption", "requeue")).lower()
    if option not in ("requeue", "terminate", "taskcompletion"):
        raise invalid("nodeDisableSchedulingOption", "It is none of requeue, terminate and taskcompletion.")
    node = _switch_scheduling(call, takes_tasks=False)
    if option != "taskcompletion":
        execution.stop(node.tasks, "terminate" if option == "terminate" else "requeue")
    return changed(node.pool)


@routes.on("POST", "/pools/{pool}/nodes/{node}/enablescheduling")
async def enable_node_scheduling(call: RestCall) -> web.Response:
    return changed(_switch_scheduling(call, takes_tasks=True).pool)


@routes.on("POST", "/pools/{pool}/removenodes")
async def remove_nodes(call: RestCall) -> web.Response:
    pool = _active_pool(call)
    node_ids = validation.required(call.body, "nodeList", list)
    deallocation = validation.deallocation_option(call.body)
    timeout = validation.resize_timeout(call.body)
    if not 1 <= len(node_ids) <= 100:
        raise invalid("nodeList", "It takes from 1 to 100 nodes.")
    if pool.formula is not None and call.account.behaviour.remove_nodes_needs_autoscale_off:
        raise wrong_state("Nodes can't be removed from a pool with autoscale.")
    resizing.require_steady(pool)
    for node in [_node(pool, node_id) for node_id in node_ids]:
        nodes.mark_deleting(node, deallocation)
    staying = [node for node in pool.nodes.values() if not node.leaving_since]
    dedicated = sum(node.dedicated for node in staying)
    pool.resize_timeout = timeout
    resizing.start(call.account, pool, dedicated, len(staying) - dedicated, deallocation)
    return changed(pool, 202)
