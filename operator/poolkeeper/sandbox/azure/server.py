"""What every request passes through: counting, faults, authentication and the shape of errors."""

import json
from collections import Counter
from functools import partial

from aiohttp import web

from poolkeeper.sandbox.azure import job_routes, management_routes, pool_routes, price_routes, task_routes
from poolkeeper.sandbox.azure.account import Account
from poolkeeper.sandbox.azure.authentication import BATCH_AUDIENCE, MANAGEMENT_AUDIENCE, Authenticator, Logins
from poolkeeper.sandbox.azure.calls import RestCall, Route
from poolkeeper.sandbox.azure.faults import Faults
from poolkeeper.sandbox.azure.wire import Json, ServiceError, without_nulls

_ROUTES = [*pool_routes.routes, *job_routes.routes, *task_routes.routes, *management_routes.routes]
ROUTE_NAMES = {"token", "list_prices", *(route.handler.__name__ for route in _ROUTES)}

_API_VERSIONS = ("2025-06-01", "2026-10-01")
_BODY_LIMIT = 1024 * 1024


class Server:
    """Builds the aiohttp application that serves the Batch API, Resource Manager, prices and tokens."""

    def __init__(self, account: Account, credentials: Logins) -> None:
        self._account = account
        self.authenticator = Authenticator(credentials)
        self.faults = Faults(account)
        self.calls: Counter[str] = Counter()

    def application(self) -> web.Application:
        # Oversized bodies are read whole, so that the client gets its 413 and not a broken pipe.
        application = web.Application(client_max_size=256 * _BODY_LIMIT)
        application.router.add_post("/{tenant}/oauth2/v2.0/token", self._issue_token)
        application.router.add_get("/api/retail/prices", self._list_prices)
        for route in _ROUTES:
            application.router.add_route(route.method, route.path, partial(self._handle, route))
        return application

    async def _issue_token(self, request: web.Request) -> web.Response:
        self.calls["token"] += 1
        try:
            return await self.faults.around("token", request, partial(self.authenticator.issue_token, request))
        except ServiceError as error:
            body = {"error": "temporarily_unavailable", "error_description": str(error)}
            return web.json_response(body, status=error.status, headers=error.headers)

    async def _list_prices(self, request: web.Request) -> web.Response:
        async def serve() -> web.Response:
            return price_routes.list_prices(self._account.behaviour, request)

        self.calls["list_prices"] += 1
        try:
            return await self.faults.around("list_prices", request, serve)
        except ServiceError as error:
            return web.json_response({"Error": {"Code": error.code}}, status=error.status, headers=error.headers)

    async def _handle(self, route: Route, request: web.Request) -> web.Response:
        name = route.handler.__name__
        is_management = route in management_routes.routes
        self.calls[name] += 1
        content = await request.read()

        async def serve() -> web.Response:
            self.authenticator.check(request, MANAGEMENT_AUDIENCE if is_management else BATCH_AUDIENCE)
            if request.query.get("api-version") not in _API_VERSIONS:
                raise ServiceError(400, "UnsupportedRequestVersion", "The api-version is not supported.")
            response = await route.handler(RestCall(self._account, request, _parse(content)))
            if request.method != "GET":
                self._account.may_schedule.set()
            return response

        try:
            return await self.faults.around(name, request, serve)
        except ServiceError as error:
            body = {"error": {"code": error.code, "message": str(error)}} if is_management else error.body()
            return web.json_response(body, status=error.status, headers=error.headers)


def _parse(content: bytes) -> Json:
    if len(content) >= _BODY_LIMIT:
        raise ServiceError(413, "RequestBodyTooLarge", "The body must be under 1 MB.")
    try:
        body = json.loads(content or b"{}", object_hook=without_nulls)
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise ServiceError(400, "InvalidRequestBody", "The body is not a JSON object.")
    return body
