"""Checks shared-key signatures, and issues and checks bearer tokens."""

import base64
import hmac
import secrets
import time
import uuid
from email.utils import parsedate_to_datetime

from aiohttp import web

from poolkeeper.sandbox.azure.wire import ServiceError

BATCH_AUDIENCE = "https://batch.core.windows.net"
MANAGEMENT_AUDIENCE = "https://management.azure.com"
STORAGE_AUDIENCE = "https://storage.azure.com"

_TOKEN_SECONDS = 3600
_CLOCK_SKEW_SECONDS = 15 * 60
_SIGNED_HEADERS = (
    *("Content-Encoding", "Content-Language", "Content-Length", "Content-MD5", "Content-Type", "Date"),
    *("If-Modified-Since", "If-Match", "If-None-Match", "If-Unmodified-Since", "Range"),
)


class Logins:
    """The credentials that the emulator accepts. Assign to any of them at any time to rotate it."""

    def __init__(self) -> None:
        self.account_name = "sandbox"
        self.account_key = base64.b64encode(secrets.token_bytes(64)).decode()
        self.tenant_id = str(uuid.uuid4())
        self.client_id = str(uuid.uuid4())
        self.client_secret = secrets.token_urlsafe()
        self.federated_token = secrets.token_urlsafe()


class Authenticator:
    """Stands in for Microsoft Entra's token endpoint, and checks each request's signature or token."""

    def __init__(self, credentials: Logins) -> None:
        self._credentials = credentials
        self._tokens: dict[str, tuple[str, float]] = {}

    async def issue_token(self, request: web.Request) -> web.Response:
        form = await request.post()
        known = self._credentials
        audience = str(form.get("scope")).removesuffix("/.default").rstrip("/")
        if request.match_info["tenant"] != known.tenant_id or form.get("grant_type") != "client_credentials":
            return _oauth_error(400, "invalid_request", "AADSTS90002: There is no such tenant or grant.")
        if form.get("client_id") != known.client_id:
            return _oauth_error(400, "unauthorized_client", "AADSTS700016: The tenant has no such application.")
        if form.get("client_secret") != known.client_secret and form.get("client_assertion") != known.federated_token:
            return _oauth_error(401, "invalid_client", "AADSTS7000215: The secret or assertion is wrong.")
        if audience not in (BATCH_AUDIENCE, MANAGEMENT_AUDIENCE, STORAGE_AUDIENCE):
            return _oauth_error(400, "invalid_scope", "AADSTS70011: There is no such scope.")
        token = secrets.token_urlsafe()
        self._tokens[token] = audience, time.time() + _TOKEN_SECONDS
        return web.json_response({"token_type": "Bearer", "access_token": token, "expires_in": _TOKEN_SECONDS})

    def check(self, request: web.Request, audience: str) -> None:
        scheme, _, credential = request.headers.get("Authorization", "").partition(" ")
        if scheme == "SharedKey" and audience == BATCH_AUDIENCE:
            if not _is_recent(request) or not self._is_signed(request, credential):
                raise ServiceError(403, "AuthenticationFailed", "The signature is wrong or too old.")
            return
        if scheme != "Bearer" or not self.accepts(credential, audience):
            raise ServiceError(401, "InvalidAuthenticationInfo", f"The request has no valid token for {audience}.")

    def accepts(self, token: str, audience: str) -> bool:
        issued_for, expiry = self._tokens.get(token, ("", 0))
        return issued_for == audience and expiry >= time.time()

    def _is_signed(self, request: web.Request, credential: str) -> bool:
        return hmac.compare_digest(credential.encode(), self._signature(request).encode())

    def _signature(self, request: web.Request) -> str:
        name = self._credentials.account_name
        key = base64.b64decode(self._credentials.account_key)
        implied = {} if request.method in ("GET", "HEAD") else {"Content-Length": "0"}
        headers = sorted((header.lower(), value) for header, value in request.headers.items())
        lines = [
            request.method,
            *(request.headers.get(header, implied.get(header, "")) for header in _SIGNED_HEADERS),
            *(f"{header}:{value}" for header, value in headers if header.startswith("ocp-")),
            f"/{name}{request.rel_url.raw_path}",
            *(f"{parameter}:{value}" for parameter, value in sorted(request.query.items()) if value),
        ]
        digest = hmac.digest(key, "\n".join(lines).encode(), "sha256")
        return f"{name}:{base64.b64encode(digest).decode()}"


def _is_recent(request: web.Request) -> bool:
    try:
        sent = parsedate_to_datetime(request.headers.get("ocp-date", request.headers.get("Date", "")))
    except ValueError:
        return False
    return abs(sent.timestamp() - time.time()) <= _CLOCK_SKEW_SECONDS


def _oauth_error(status: int, error: str, description: str) -> web.Response:
    return web.json_response({"error": error, "error_description": description}, status=status)
