"""A connection to Google Batch in one project and region, shared by the pools that use the same credentials."""

import asyncio
import ssl

import aiohttp
import google.auth
import grpc
from aiolimiter import AsyncLimiter
from google.auth.credentials import Credentials
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import Request
from google.cloud import batch_v1
from google.cloud.batch_v1.services.batch_service.transports import BatchServiceGrpcAsyncIOTransport

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.google_key import SCOPE, key_credentials, own_credentials
from poolkeeper.planning.pace import Pace
from poolkeeper.settings import Settings

# Calls a second: four fifths of what Google allows a project in a region.
_READS_A_SECOND = 200
_MUTATIONS_A_SECOND = 80
# The id of Compute Engine in the Billing Catalog.
_COMPUTE_ENGINE_SERVICE = "6F81-5844-456A"


async def load_credentials(secret: dict[str, str] | None, settings: Settings) -> Credentials:
    try:
        if secret is None and settings.own_login:
            return await asyncio.to_thread(own_credentials)
        if secret is None:
            credentials: Credentials
            credentials, _ = await asyncio.to_thread(google.auth.default, scopes=[SCOPE])
            return credentials
        if "key.json" not in secret:
            raise ValueError("the credentials Secret needs the key key.json")
        return key_credentials(secret["key.json"])
    except ValueError as error:
        raise Problem(Reason.INVALID_CREDENTIALS, str(error)) from None
    except GoogleAuthError:
        raise Problem(
            Reason.INVALID_CREDENTIALS, "the operator has no workload identity; set credentialsSecret"
        ) from None


class Project:
    """The gRPC client, HTTP session and rate limiters for one project and region, with one set of credentials."""

    def __init__(self, project: str, region: str, credentials: Credentials, settings: Settings, pace: Pace) -> None:
        self.parent = f"projects/{project}/locations/{region}"
        self.pace = pace
        self.credentials = credentials
        self.region = region
        self.compute_url = f"{settings.google_compute_endpoint}/compute/v1/projects/{project}"
        self.id = project
        self.logging_url = f"{settings.google_logging_endpoint}/v2/entries:list"
        self.skus_url = f"{settings.google_billing_endpoint}/v1/services/{_COMPUTE_ENGINE_SERVICE}/skus"
        ca_file = settings.cloud_ca_file
        transport = BatchServiceGrpcAsyncIOTransport(
            host=settings.google_batch_endpoint,
            credentials=credentials,
            ssl_channel_credentials=grpc.ssl_channel_credentials(ca_file.read_bytes()) if ca_file else None,
        )
        self.client = batch_v1.BatchServiceAsyncClient(transport=transport)
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=ca_file)), trust_env=True
        )
        self.reads = AsyncLimiter(_READS_A_SECOND, 1)
        self.mutations = AsyncLimiter(_MUTATIONS_A_SECOND, 1)

    async def sign(self, method: str, url: str) -> dict[str, str]:
        """The headers that authorise a request made without the SDK."""
        headers: dict[str, str] = {}
        await asyncio.to_thread(self.credentials.before_request, Request(), method, url, headers)
        return headers

    async def close(self) -> None:
        await self.session.close()
        await self.client.transport.close()
