"""Opens a bucket of Google Cloud Storage."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from datetime import UTC

import google.auth
from google.auth.credentials import Credentials
from google.auth.exceptions import GoogleAuthError, TransportError
from google.auth.transport.requests import Request
from obstore.store import GCSStore

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.storage import StorageAddress
from poolkeeper.google_key import SCOPE, key_credentials, own_credentials
from poolkeeper.settings import Settings
from poolkeeper.storage import failures
from poolkeeper.storage.bucket import BucketStore, Token, Tokens, library_options, refuse_own_login_on_loopback

_ADVICE = "run `gcloud auth application-default login`, or set storage.credentialsSecret"


@contextlib.asynccontextmanager
async def connect(
    address: StorageAddress, secret: Mapping[str, str] | None, settings: Settings
) -> AsyncIterator[BucketStore]:
    endpoint = settings.google_storage_endpoint.rstrip("/")
    credentials = await asyncio.to_thread(_credentials, secret, endpoint, settings.own_login)
    tokens = Tokens(lambda: asyncio.to_thread(_fetch_token, credentials))
    # Without a credential provider, obstore would look for credentials itself, as far as the metadata server.
    with failures.blame_environment_variables("GOOGLE_"):
        objects = GCSStore(
            address.bucket,
            base_url=endpoint,
            skip_signature=False,
            credential_provider=tokens.latest,
            **await library_options(endpoint, settings),
        )
    yield BucketStore(objects, address, tokens)


def _credentials(secret: Mapping[str, str] | None, endpoint: str, own_login: bool) -> Credentials:
    if secret is None and not own_login:
        refuse_own_login_on_loopback(endpoint)
        try:
            credentials, _ = google.auth.default(scopes=[SCOPE])
        except GoogleAuthError:
            raise Problem(Reason.INVALID_CREDENTIALS, f"there is no Google login here; {_ADVICE}") from None
        return credentials
    if secret is not None and "key.json" not in secret:
        raise Problem(Reason.INVALID_CREDENTIALS, "the storage's Secret needs the key key.json")
    try:
        return own_credentials() if secret is None else key_credentials(secret["key.json"])
    except ValueError as error:
        raise Problem(Reason.INVALID_CREDENTIALS, str(error)) from None


def _fetch_token(credentials: Credentials) -> Token:
    try:
        credentials.refresh(Request())
    except TransportError:
        raise Problem(Reason.CLOUD_UNAVAILABLE, "Google's login gave no answer") from None
    except GoogleAuthError:
        raise Problem(Reason.INVALID_CREDENTIALS, f"Google gave no token for storage; {_ADVICE}") from None
    expiry = credentials.expiry
    return {"token": credentials.token, "expires_at": expiry.replace(tzinfo=UTC) if expiry else None}
