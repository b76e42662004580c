"""Opens a container of Azure Blob Storage."""

import base64
import contextlib
import os
import re
from collections.abc import AsyncIterator, Mapping
from datetime import UTC, datetime
from typing import Any
from urllib.parse import parse_qs

from azure.core.credentials import AccessToken
from azure.core.credentials_async import AsyncTokenCredential
from azure.core.exceptions import AzureError, ClientAuthenticationError
from azure.identity import CredentialUnavailableError
from azure.identity.aio import AzureCliCredential, ClientSecretCredential, WorkloadIdentityCredential
from obstore.store import AzureStore

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.storage import StorageAddress
from poolkeeper.settings import Settings
from poolkeeper.storage import failures
from poolkeeper.storage.bucket import BucketStore, Token, Tokens, library_options, refuse_own_login_on_loopback

_SCOPE = "https://storage.azure.com/.default"
_WORKLOAD_VARIABLES = ("AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_FEDERATED_TOKEN_FILE")


@contextlib.asynccontextmanager
async def connect(
    address: StorageAddress, secret: Mapping[str, str] | None, settings: Settings
) -> AsyncIterator[BucketStore]:
    endpoint = f"https://{address.account}.blob.core.windows.net"
    if settings.azure_storage_endpoint:
        endpoint = f"{settings.azure_storage_endpoint.rstrip('/')}/{address.account}"
    async with contextlib.AsyncExitStack() as stack:
        if secret and (secret.get("accountKey") or secret.get("sasToken")):
            tokens = _static_tokens(secret)
        else:
            credential = await stack.enter_async_context(_token_credential(secret, endpoint, settings))
            tokens = Tokens(lambda: _fetch_token(credential))
        # Without a credential provider, obstore would look for credentials itself, as far as the metadata server.
        with failures.blame_environment_variables("AZURE_"):
            objects = AzureStore(
                address.bucket,
                account_name=address.account,
                endpoint=endpoint,
                use_emulator=False,
                skip_signature=False,
                credential_provider=tokens.latest,
                **await library_options(endpoint, settings),
            )
        yield BucketStore(objects, address, tokens)


def _static_tokens(secret: Mapping[str, str]) -> Tokens:
    if key := secret.get("accountKey"):
        try:
            base64.b64decode(key, validate=True)
        except ValueError:
            raise Problem(
                Reason.INVALID_CREDENTIALS,
                "accountKey is not as the Azure portal shows it; copy it into the storage's Secret again",
            ) from None
        credential = {"access_key": key}
    else:
        token = secret["sasToken"].removeprefix("?")
        if "sig" not in parse_qs(token) or not re.fullmatch(r"\w+=[^&\s]*(&\w+=[^&\s]*)*", token):
            raise Problem(Reason.INVALID_CREDENTIALS, "sasToken must be the query of a SAS URL, such as sv=...&sig=...")
        credential = {"sas_token": token}

    async def fetch() -> Token:
        return {**credential, "expires_at": None}

    return Tokens(fetch)


def _token_credential(secret: Mapping[str, str] | None, endpoint: str, settings: Settings) -> AsyncTokenCredential:
    options: dict[str, Any] = {"authority": settings.azure_authority, "retry_total": 2, "retry_backoff_factor": 0.2}
    if settings.cloud_ca_file:
        options["connection_verify"] = str(settings.cloud_ca_file)
    if secret is None and settings.own_login:
        return AzureCliCredential()
    if secret is None:
        if all(map(os.environ.get, _WORKLOAD_VARIABLES)):
            return WorkloadIdentityCredential(**options)
        refuse_own_login_on_loopback(endpoint)
        return AzureCliCredential()
    tenant, client, password = (secret.get(key) for key in ("tenantId", "clientId", "clientSecret"))
    if not (tenant and client and password):
        needs = "accountKey, sasToken, or tenantId, clientId and clientSecret"
        raise Problem(Reason.INVALID_CREDENTIALS, f"the storage's Secret needs {needs}")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]*", tenant):
        raise Problem(Reason.INVALID_CREDENTIALS, "tenantId is neither an id nor a domain")
    return ClientSecretCredential(tenant, client, password, **options)


async def _fetch_token(credential: AsyncTokenCredential) -> Token:
    try:
        issued: AccessToken = await credential.get_token(_SCOPE)
    except CredentialUnavailableError:
        message = "there is no Azure login here; run `az login`, or set storage.credentialsSecret"
        raise Problem(Reason.INVALID_CREDENTIALS, message) from None
    except ClientAuthenticationError as error:
        found = re.search(r"AADSTS\d+", str(error))
        code = f" ({found[0]})" if found else ""
        message = f"Azure gave no token for storage{code}; check the credentials"
        raise Problem(Reason.INVALID_CREDENTIALS, message) from None
    except AzureError as error:
        raise Problem(Reason.CLOUD_UNAVAILABLE, f"Azure's login gave no answer ({type(error).__name__})") from None
    return {"token": issued.token, "expires_at": datetime.fromtimestamp(issued.expires_on, UTC)}
