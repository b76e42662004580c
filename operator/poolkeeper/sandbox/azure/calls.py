"""What all route handlers share: registering a route, finding its resource, and building a reply."""

import bisect
import itertools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from aiohttp import web

from poolkeeper.sandbox.azure.account import Account
from poolkeeper.sandbox.azure.filters import Filterable, invalid_query, parse_filter
from poolkeeper.sandbox.azure.model import JobRecord, PoolRecord, Resource, TaskRecord
from poolkeeper.sandbox.azure.wire import Json, ServiceError, without_nulls

Item = TypeVar("Item")
AnyResource = TypeVar("AnyResource", bound=Resource)


@dataclass
class RestCall:
    """One authenticated request with its parsed body, as a route's handler receives it."""

    account: Account
    request: web.Request
    body: Json

    def pool(self) -> PoolRecord:
        return self._find("Pool", self.account.pools)

    def job(self) -> JobRecord:
        return self._find("Job", self.account.jobs)

    def task(self) -> TaskRecord:
        return self._find("Task", self.job().tasks)

    def show(self, view: Json) -> web.Response:
        return web.json_response(self._select(view), headers={"ETag": view["eTag"]} if "eTag" in view else None)

    def page(
        self,
        items: Mapping[str, Item],
        view: Callable[[Account, Item], Json],
        filterable: Mapping[str, Filterable],
        most: int = 1000,
    ) -> web.Response:
        query = self.request.query
        size = query.get("maxresults", str(most))
        if not size.isdecimal() or not 1 <= int(size) <= most:
            raise invalid_query("maxresults", f"It must be from 1 to {most}.")
        limit = min(int(size), self.account.behaviour.page_size)
        # Resuming after an id, not at an offset, keeps pages whole while items come and go.
        ids = sorted(items, key=str.lower)
        ids = ids[bisect.bisect(ids, query.get("$skiptoken", ""), key=str.lower) :]
        matching: Iterable[str] = ids
        if "$filter" in query:
            matches = parse_filter(query["$filter"], filterable)
            matching = (name for name in ids if matches(items[name]))
        # One item beyond the limit shows whether there is another page.
        found = list(itertools.islice(matching, limit + 1))
        reply: Json = {"value": [self._select(view(self.account, items[name])) for name in found[:limit]]}
        if len(found) > limit:
            next_query = urlencode({**query, "$skiptoken": found[limit - 1].lower()}, safe="$", quote_via=quote)
            reply["odata.nextLink"] = f"https://{self.request.host}{self.request.rel_url.raw_path}?{next_query}"
        return web.json_response(reply)

    def _select(self, view: Json) -> Json:
        if "$select" not in self.request.query:
            return without_nulls(view)
        try:
            return without_nulls(
                {name: view[name] for name in map(str.strip, self.request.query["$select"].split(","))}
            )
        except KeyError as error:
            raise invalid_query("$select", f"There is no property {error}.") from None

    def _find(self, noun: str, resources: Mapping[str, AnyResource]) -> AnyResource:
        resource = resources.get(self.request.match_info[noun.lower()])
        if resource is None:
            raise ServiceError(404, f"{noun}NotFound", f"The {noun.lower()} does not exist.")
        # If-Match applies only to the last resource in the path, such as the task and not its job.
        is_subject = list(self.request.match_info)[-1] == noun.lower()
        if is_subject and self.request.headers.get("If-Match", "*").strip('"') not in ("*", resource.etag):
            raise ServiceError(412, "ConditionNotMet", f"The {noun.lower()} has another eTag.")
        return resource


Handler = Callable[[RestCall], Awaitable[web.Response]]


class Route(NamedTuple):
    """An HTTP method and path, with the handler that serves them."""

    method: str
    path: str
    handler: Handler


class Routes(list[Route]):
    """Collects a module's routes. Each handler is named as the SDK names the operation."""

    def on(self, method: str, path: str) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self.append(Route(method, path, handler))
            return handler

        return register


def changed(resource: Resource, status: int = 200) -> web.Response:
    """Give the resource a new ETag, and return an empty reply that carries it."""
    resource.touch()
    return web.Response(status=status, headers={"ETag": resource.etag})
