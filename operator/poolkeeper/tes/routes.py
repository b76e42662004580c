"""The HTTP side of TES 1.1: the token, the five calls and their errors."""

import base64
import hmac
from http import HTTPStatus
from importlib import metadata
from itertools import zip_longest
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem
from poolkeeper.clock import Clock
from poolkeeper.tes.database import StoredTask, TaskDatabase, TaskFilter
from poolkeeper.tes.dispatcher import TaskDispatcher
from poolkeeper.tes.locations import StorageNames
from poolkeeper.tes.request import OUR_TAGS, TesState, TesTask
from poolkeeper.tes.views import VIEWS, task_in_view

MAX_BODY_BYTES = 8 * 2**20
_PREFIXES = ("/ga4gh/tes/v1", "/v1")
_DEFAULT_PAGE_SIZE = 256
_MAX_PAGE_SIZE = 2047
_MOST_TAG_FILTERS = 100
_STATES_NEVER_REPORTED = ("UNKNOWN", "INITIALIZING", "PAUSED", "CANCELING", "PREEMPTED")


class _HttpRefusal(Exception):
    """A request gets this status and message."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class TesRoutes:
    """Answers TES's calls. Reading a task needs only the database, so no poll waits for the cluster or a cloud."""

    def __init__(
        self, dispatcher: TaskDispatcher, database: TaskDatabase, storage: StorageNames, token: str, clock: Clock
    ) -> None:
        self._dispatcher = dispatcher
        self._database = database
        self._storage = storage
        self._token = token.encode()
        self._clock = clock

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY_BYTES)
        for prefix in _PREFIXES:
            application.router.add_get(f"{prefix}/service-info", self._service_info)
            application.router.add_post(f"{prefix}/tasks", self._create)
            application.router.add_get(f"{prefix}/tasks", self._list)
            application.router.add_post(f"{prefix}/tasks/{{id}}:cancel", self._cancel)
            application.router.add_get(f"{prefix}/tasks/{{id}}", self._get)
        return application

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not hmac.compare_digest(_token_of(request), self._token):
            message = "send the server's token, as a Bearer token or as the password of Basic"
            return _error(HTTPStatus.UNAUTHORIZED, message, {"WWW-Authenticate": 'Basic realm="poolkeeper"'})
        try:
            return await handler(request)
        except _HttpRefusal as refusal:
            return _error(refusal.status, str(refusal))
        except web.HTTPRequestEntityTooLarge:
            advice = "put large inputs on the storage, and give their URLs"
            return _error(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"a task takes {MAX_BODY_BYTES >> 20} MiB at most; {advice}"
            )
        except web.RequestPayloadError:
            return _error(HTTPStatus.BAD_REQUEST, "the body can't be read in the encoding that its headers state")
        except Problem as problem:
            return _error(HTTPStatus.SERVICE_UNAVAILABLE, str(problem))

    async def _service_info(self, request: web.Request) -> web.Response:
        info = {
            "id": "dev.poolkeeper.tes",
            "name": "poolkeeper",
            "version": metadata.version("poolkeeper"),
            "type": {"group": "org.ga4gh", "artifact": "tes", "version": "1.1.0"},
            "organization": {"name": names.GROUP, "url": str(request.url.origin())},
            "storage": self._storage.urls,
            "tesResources_backend_parameters": OUR_TAGS,
        }
        return web.json_response(info)

    async def _create(self, request: web.Request) -> web.Response:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        try:
            task = TesTask.model_validate_json(await request.read())
        except ValidationError as error:
            raise _HttpRefusal(HTTPStatus.BAD_REQUEST, _explain(error)) from None
        return web.json_response({"id": await self._dispatcher.accept(task)})

    async def _get(self, request: web.Request) -> web.Response:
        view = _view_of(request)
        return web.json_response(task_in_view(await self._stored(request, view != "MINIMAL"), view))

    async def _stored(self, request: web.Request, whole: bool) -> StoredTask:
        stored = await self._database.get(request.match_info["id"].encode(errors="replace").decode(), whole)
        if stored is None:
            raise _HttpRefusal(HTTPStatus.NOT_FOUND, "this server has no task with that id")
        return stored

    async def _list(self, request: web.Request) -> web.Response:
        view = _view_of(request)
        tasks, has_more = await self._database.page(_filter_of(request), view != "MINIMAL")
        answer: dict[str, Any] = {"tasks": [task_in_view(stored, view) for stored in tasks]}
        if has_more:
            answer["next_page_token"] = str(tasks[-1].number)
        return web.json_response(answer)

    async def _cancel(self, request: web.Request) -> web.Response:
        """The task shows CANCELED at once. Its job's follower then ends it."""
        await self._database.cancel((await self._stored(request, whole=False)).id, self._clock.now())
        return web.json_response({})


def _error(status: HTTPStatus, message: str, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response({"message": message}, status=status, headers=headers)


def _token_of(request: web.Request) -> bytes:
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    sent = credentials.strip().encode(errors="replace")
    if scheme.lower() == "bearer":
        return sent
    if scheme.lower() != "basic":
        return b""
    try:
        return base64.b64decode(sent).partition(b":")[2]
    except ValueError:
        return b""


def _explain(error: ValidationError) -> str:
    """Names the first fault, without the value, which may be a secret."""
    first = error.errors(include_input=False)[0]
    where = ".".join(str(part)[:100] for part in first["loc"]) or "the body"
    if first["type"] == "string_pattern_mismatch":
        return f"{where}: text can't hold a null character, and a variable's name can't be empty or hold ="
    return f"{where}: {first['msg'].removeprefix('Value error, ')}"


def _view_of(request: web.Request) -> str:
    view = request.query.get("view") or "MINIMAL"
    if view not in VIEWS:
        raise _HttpRefusal(HTTPStatus.BAD_REQUEST, f"view is one of {', '.join(VIEWS)}")
    return view


def _filter_of(request: web.Request) -> TaskFilter:
    query = request.query
    state = query.get("state") or None
    if state not in (None, *TesState, *_STATES_NEVER_REPORTED):
        raise _HttpRefusal(HTTPStatus.BAD_REQUEST, f"state is one of {', '.join(TesState)}")
    keys = query.getall("tag_key", [])
    values = query.getall("tag_value", [])
    if not len(values) <= len(keys) <= _MOST_TAG_FILTERS:
        raise _HttpRefusal(
            HTTPStatus.BAD_REQUEST, f"each tag_value needs a tag_key, of which {_MOST_TAG_FILTERS} are the most"
        )
    page_size = _number(request, "page_size", _DEFAULT_PAGE_SIZE)
    if not 0 < page_size <= _MAX_PAGE_SIZE:
        raise _HttpRefusal(HTTPStatus.BAD_REQUEST, f"page_size is from 1 to {_MAX_PAGE_SIZE}")
    tags = list(zip_longest(keys, values, fillvalue=""))
    return TaskFilter(query.get("name_prefix", ""), state, tags, _number(request, "page_token", 0), page_size)


def _number(request: web.Request, name: str, default: int) -> int:
    text = request.query.get(name) or str(default)
    if not (text.isascii() and text.isdigit() and len(text) < 18):
        raise _HttpRefusal(HTTPStatus.BAD_REQUEST, f"{name} is not valid")
    return int(text)
