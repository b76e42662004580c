"""/metrics and /healthz, served from the operator's own event loop so that a blocked loop fails the probe."""

import contextlib
from collections.abc import AsyncIterator, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.settings import Settings


@contextlib.asynccontextmanager
async def serve(
    settings: Settings, refresh: Callable[[], None], health_error: Callable[[], str | None]
) -> AsyncIterator[None]:
    """`refresh` is called before each scrape. `health_error` returns why the operator is unhealthy, or None."""

    async def metrics(_: web.Request) -> web.Response:
        refresh()
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def health(_: web.Request) -> web.Response:
        if message := health_error():
            return web.Response(status=503, text=f"{message}\n")
        return web.Response(status=200, text="ok\n")

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/healthz", health)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        if settings.metrics_socket:
            await web.UnixSite(runner, settings.metrics_socket).start()
        else:
            await web.TCPSite(runner, settings.metrics_host, settings.metrics_port).start()
    except OSError as error:
        kind = "socket" if settings.metrics_socket else "port"
        where = settings.metrics_socket or settings.metrics_port
        message = f"can't serve metrics on {kind} {where}: {error.strerror}; choose another --metrics-{kind}"
        raise Problem(Reason.INTERNAL_ERROR, message) from None
    try:
        yield
    finally:
        await runner.cleanup()
