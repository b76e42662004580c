"""Lets a user make the emulators misbehave, over HTTP on loopback."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web
from pydantic import validate_call

from poolkeeper.sandbox.azure import AzureEmulator
from poolkeeper.sandbox.certificates import LOOPBACK
from poolkeeper.sandbox.google import GoogleEmulator


@contextlib.asynccontextmanager
async def serve(azure: AzureEmulator, google: GoogleEmulator) -> AsyncIterator[str]:
    """Serve the controls, and yield their URL."""
    clouds: dict[str, AzureEmulator | GoogleEmulator] = {"azure": azure, "google": google}

    async def show(request: web.Request) -> web.Response:
        cloud = clouds[request.match_info["cloud"]]
        return web.json_response({"behaviour": cloud.behaviour.model_dump(mode="json"), "calls": cloud.calls})

    async def act(request: web.Request) -> web.Response:
        cloud = clouds[request.match_info["cloud"]]
        action = request.match_info["action"]
        try:
            arguments: dict[str, Any] = dict(await request.json()) if request.can_read_body else {}
            if action != "behaviour":
                result = validate_call(getattr(cloud, action))(**arguments)
                return web.json_response({"result": result})
            for name, value in arguments.items():
                setattr(cloud.behaviour, name, value)
        except (ValueError, TypeError, KeyError) as error:
            raise web.HTTPBadRequest(text=f"{error}\n") from None
        return await show(request)

    app = web.Application()
    app.router.add_get("/{cloud:azure|google}", show)
    app.router.add_post("/{cloud:azure|google}/{action:behaviour|preempt|fail_next|reset}", act)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, LOOPBACK, 0).start()
        [(_, port)] = runner.addresses
        yield f"http://{LOOPBACK}:{port}"
    finally:
        await runner.cleanup()
