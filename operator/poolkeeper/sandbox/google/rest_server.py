"""Serves the reads of Compute Engine, Cloud Logging and the Billing Catalog over HTTPS."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import web

from poolkeeper.sandbox.certificates import LOOPBACK, Certificate
from poolkeeper.sandbox.google import billing
from poolkeeper.sandbox.google.behaviour import EmulatorState
from poolkeeper.sandbox.google.compute import ComputeService, Json, Parameters
from poolkeeper.sandbox.google.gate import LOG_READ, PRICE_READ, RequestGate
from poolkeeper.sandbox.google.log_service import LogService
from poolkeeper.sandbox.google.wire import RpcError

HTTP_STATUS = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "RESOURCE_EXHAUSTED": 429,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
}


def compute_routes(service: ComputeService, gate: RequestGate) -> list[web.RouteDef]:
    async def handle(rpc: str, read: Callable[[Parameters], Json], request: web.Request) -> web.Response:
        parameters = {**request.query, **request.match_info}
        return await _answer(gate, rpc, request, "", lambda: read(parameters))

    reads = (
        ("", "GetProject", service.get_project),
        ("/regions/{region}", "GetRegion", service.get_region),
        ("/aggregated/machineTypes", "ListMachineTypes", service.list_machine_types),
        ("/aggregated/instances", "ListInstances", service.list_instances),
    )
    return [web.get("/compute/v1/projects/{project}" + path, partial(handle, rpc, read)) for path, rpc, read in reads]


def logging_routes(service: LogService, gate: RequestGate) -> list[web.RouteDef]:
    async def handle(request: web.Request) -> web.Response:
        body = await request.json()
        project = next(iter(body.get("resourceNames", [])), "")
        return await _answer(gate, LOG_READ, request, project, lambda: service.list_entries(body))

    return [web.post("/v2/entries:list", handle)]


def billing_routes(emulator_state: EmulatorState, gate: RequestGate) -> list[web.RouteDef]:
    async def handle(request: web.Request) -> web.Response:
        read = partial(billing.list_skus, emulator_state, request.query.get("pageToken", ""))
        return await _answer(gate, PRICE_READ, request, "", read)

    return [web.get("/v1/services/6F81-5844-456A/skus", handle)]


async def _answer(
    gate: RequestGate, rpc: str, request: web.Request, resource: str, read: Callable[[], Json]
) -> web.Response:
    try:
        answer = await gate.admit(rpc, request.headers.get("Authorization", ""), resource, read)
    except RpcError as error:
        status = HTTP_STATUS[error.code.name]
        body = {"code": status, "message": str(error), "status": error.code.name}
        return web.json_response({"error": body}, status=status)
    fields = request.query["fields"].split(",") if "fields" in request.query else answer
    return web.json_response({field: answer[field] for field in fields if field in answer})


@asynccontextmanager
async def serve_rest(routes: list[web.RouteDef], certificate: Certificate) -> AsyncIterator[str]:
    app = web.Application()
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, LOOPBACK, 0, ssl_context=certificate.server_context()).start()
        [(_, port)] = runner.addresses
        yield f"https://{LOOPBACK}:{port}"
    finally:
        await runner.cleanup()
