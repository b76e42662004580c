"""Serves Compute Engine's regions.get, the lightest way to read quotas."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from poolkeeper.sandbox.certificates import LOOPBACK, Certificate
from poolkeeper.sandbox.google.behaviour import GoogleBehaviour, World
from poolkeeper.sandbox.google.gate import Gate
from poolkeeper.sandbox.google.names import Location, project_number
from poolkeeper.sandbox.google.quotas import Quotas
from poolkeeper.sandbox.google.wire import Refusal

HTTP_STATUS = {"UNAUTHENTICATED": 401, "PERMISSION_DENIED": 403, "RESOURCE_EXHAUSTED": 429, "UNAVAILABLE": 503}
# Enforced, but not among the metrics that a region can report.
NEVER_LISTED = {"CPUS_PER_VM_FAMILY", "GPUS_PER_GPU_FAMILY", "CPUS_ALL_REGIONS", "GPUS_ALL_REGIONS"}


@asynccontextmanager
async def serve_compute(world: World, quotas: Quotas, gate: Gate, certificate: Certificate) -> AsyncIterator[str]:
    async def get_region(request: web.Request) -> web.Response:
        location = Location(project_number(request.match_info["project"]), request.match_info["region"])
        authorization = request.headers.get("Authorization", "")
        try:
            region = await gate.admit(
                "GetRegion", authorization, "", lambda: _region(world.behaviour, quotas, location)
            )
        except Refusal as refusal:
            status = HTTP_STATUS[refusal.code.name]
            error = {"code": status, "message": str(refusal), "status": refusal.code.name}
            return web.json_response({"error": error}, status=status)
        fields = request.query["fields"].split(",") if "fields" in request.query else region
        return web.json_response({field: region[field] for field in fields if field in region})

    app = web.Application()
    app.router.add_get("/compute/v1/projects/{project}/regions/{region}", get_region)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, LOOPBACK, 0, ssl_context=certificate.server_context()).start()
        yield f"https://{LOOPBACK}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def _region(behaviour: GoogleBehaviour, quotas: Quotas, location: Location) -> dict[str, object]:
    if not behaviour.compute_readable:
        raise Refusal("PERMISSION_DENIED", f"Required 'compute.regions.get' permission for '{location.region}'")
    listed = [
        {"metric": metric, "limit": float(limit), "usage": float(quotas.usage(location, metric))}
        for metric, limit in behaviour.quotas.items()
        if metric not in NEVER_LISTED and metric not in behaviour.hidden_quotas
    ]
    region: dict[str, object] = {"kind": "compute#region", "name": location.region, "status": "UP"}
    if listed:  # Google's JSON leaves empty lists out
        region["quotas"] = listed
    if behaviour.hidden_quotas:
        region["quotaStatusWarning"] = {"code": "QUOTA_INFO_UNAVAILABLE", "message": "Some quotas could not be read."}
    return region
