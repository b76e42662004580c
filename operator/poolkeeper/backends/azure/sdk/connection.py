"""The SDK's connection to one Batch account, and how a call goes over it."""

import asyncio
import base64
import os
import re
import ssl
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import aiohttp
from aiolimiter import AsyncLimiter
from azure.batch.aio import BatchClient
from azure.core.async_paging import AsyncItemPaged
from azure.core.credentials import AzureNamedKeyCredential
from azure.core.credentials_async import AsyncTokenCredential
from azure.core.exceptions import AzureError, ClientAuthenticationError, HttpResponseError
from azure.core.pipeline.transport import AioHttpTransport
from azure.identity.aio import AzureCliCredential, ClientSecretCredential, WorkloadIdentityCredential

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.accounts import measured
from poolkeeper.backends.azure.client import AzureApiError, Login
from poolkeeper.backends.azure.wire import Json, describe
from poolkeeper.planning.pace import Pace
from poolkeeper.settings import Settings

T = TypeVar("T")
# The HTTP statuses and error codes that a caller expects, and doesn't want raised.
Tolerated = tuple[int | str, ...]

# Azure publishes no rate limit. This keeps an account with many pools well below where throttling is reported.
_CALLS_A_SECOND = 100


def _credential(secret: Mapping[str, str] | None, settings: Settings, options: Json) -> Any:
    if secret is None and settings.own_login:
        return AzureCliCredential()
    if secret is None:
        if not all(map(os.environ.get, ("AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_FEDERATED_TOKEN_FILE"))):
            raise Problem(Reason.INVALID_CREDENTIALS, "the operator has no workload identity; set credentialsSecret")
        return WorkloadIdentityCredential(authority=settings.azure_authority, **options)
    if secret.get("accountName") and secret.get("accountKey"):
        if not re.fullmatch(r"[a-z0-9]+", secret["accountName"]) or not _is_base64(secret["accountKey"]):
            raise Problem(
                Reason.INVALID_CREDENTIALS,
                "accountName or accountKey is not as the Azure portal shows it; "
                "copy both into the credentials Secret again",
            )
        return AzureNamedKeyCredential(secret["accountName"], secret["accountKey"])
    tenant, client, password = (secret.get(key) for key in ("tenantId", "clientId", "clientSecret"))
    if not (tenant and client and password):
        needs = "accountName and accountKey, or tenantId, clientId and clientSecret"
        raise Problem(Reason.INVALID_CREDENTIALS, f"the credentials Secret needs the keys {needs}")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]*", tenant):
        raise Problem(
            Reason.INVALID_CREDENTIALS, "tenantId is neither an id nor a domain; correct it in the credentials Secret"
        )
    return ClientSecretCredential(tenant, client, password, authority=settings.azure_authority, **options)


def _is_base64(text: str) -> bool:
    try:
        return bool(base64.b64decode(text, validate=True))
    except ValueError:
        return False


def _explanation(error: Json) -> str:
    """Describe the error, but omit the details of a wrong signature: they quote the request, and change each time."""
    text = describe(error)
    return text.partition(" (")[0] if "signature" in text.lower() else text


def _transport(settings: Settings, pace: Pace) -> AioHttpTransport:
    """Given a CA file, the SDK makes a TLS context for each call, and so a connection that idles with its buffers."""
    trust = ssl.create_default_context(cafile=settings.cloud_ca_file) if settings.cloud_ca_file else True
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=trust),
        # These three are as in the SDK's own session.
        trust_env=True,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    )
    return AioHttpTransport(session=session, read_timeout=pace.call_timeout)


class BatchConnection:
    """Holds the SDK's client, credential and rate limiter for all pools that use the same account and credentials."""

    def __init__(self, host: str, secret: Mapping[str, str] | None, settings: Settings, pace: Pace) -> None:
        self.settings = settings
        self.pace = pace
        self.options: Json = {"retry_total": 2, "retry_backoff_factor": 0.2, "read_timeout": pace.call_timeout}
        if settings.cloud_ca_file:
            self.options["connection_verify"] = str(settings.cloud_ca_file)
        self._credential = _credential(secret, settings, self.options)
        endpoint = settings.azure_batch_endpoint or f"https://{host}"
        transport = _transport(settings, pace)
        self.client = BatchClient(
            endpoint, self._credential, permit_redirects=False, transport=transport, **self.options
        )
        self.limiter = AsyncLimiter(_CALLS_A_SECOND * settings.cloud_speedup, 1)
        self.closed = False

    @property
    def token_credential(self) -> AsyncTokenCredential | None:
        return None if isinstance(self._credential, AzureNamedKeyCredential) else self._credential

    async def close(self) -> None:
        self.closed = True
        await self.client.close()
        if credential := self.token_credential:
            await credential.close()


class SdkCalls:
    """Sends one pool's calls with a rate limit and a timeout, and turns their errors into a `Problem` to show."""

    def __init__(self, connection: BatchConnection, login: Login) -> None:
        self.connection = connection
        self._login = login

    async def call(self, name: str, request: Awaitable[T], *, unless: Tolerated = ()) -> T | None:
        """Return None if the call fails with a status or code in `unless`."""
        await self.connection.limiter.acquire()
        with measured(self._login.pool, name):
            try:
                async with asyncio.timeout(self.connection.pace.call_timeout):
                    return await request
            except HttpResponseError as error:
                refusal = self._refusal(name, error)
                if refusal.status in unless or refusal.code in unless:
                    return None
                raise refusal from None
            except (AzureError, aiohttp.ClientError, TimeoutError) as error:
                raise Problem(
                    Reason.CLOUD_UNAVAILABLE, f"the Azure call {name} got no answer ({type(error).__name__})"
                ) from None
            except (ValueError, RuntimeError):
                # A job's slow step can outlive the connection, when the pool's credentials change.
                if self.connection.closed:
                    raise Problem(Reason.CLOUD_UNAVAILABLE, f"the Azure call {name} lost its connection") from None
                raise

    async def write(self, name: str, request: Awaitable[object], *, unless: Tolerated) -> bool:
        """Return False if the call fails with a status or code in `unless`."""

        async def done() -> bool:
            await request
            return True

        return bool(await self.call(name, done(), unless=unless))

    async def read(self, name: str, request: Awaitable[Any]) -> Json | None:
        """Return the object as it is on the wire, or None if it doesn't exist."""
        found = await self.call(name, request, unless=(404,))
        return None if found is None else dict(found.as_dict())

    async def list(self, name: str, items: AsyncItemPaged[Any], parse: Callable[[Json], T]) -> list[T]:
        """Each page is a call of its own, for the rate limit and the timeout."""
        pages: Any = items.by_page()

        async def next_page() -> list[T]:
            return [parse(item.as_dict()) async for item in await anext(pages)]

        found: list[T] = []
        while (page := await self.call(name, next_page(), unless=(404,))) is not None:
            found += page
            if not pages.continuation_token:
                break
        return found

    def _refusal(self, name: str, error: HttpResponseError) -> AzureApiError:
        status = error.status_code or 0
        code = (error.error and error.error.code) or ""
        model = getattr(error, "model", None)
        if status in (401, 403) or isinstance(error, ClientAuthenticationError):
            message = f"Azure refused the credentials for {name} ({code or 'no token'}); check them and their role"
            if not status and isinstance(self.connection.token_credential, AzureCliCredential):
                message = "the Azure CLI gave no token; install it if need be, and run: az login"
            if status == 403 and model:
                message += f". Azure says: {self._login.redact(_explanation(model.as_dict()))}"
            return AzureApiError(Reason.INVALID_CREDENTIALS, message, status, code)
        if "QuotaReached" in code:
            reason = Reason.QUOTA_EXCEEDED
        elif status in (400, 413):
            reason = Reason.CLOUD_REJECTED
        else:
            reason = Reason.CLOUD_UNAVAILABLE
        details = describe(model.as_dict()) if model else f"{code} {error.reason}"
        return AzureApiError(
            reason, self._login.redact(f"the Azure call {name} failed with {status} {details}"), status, code
        )
