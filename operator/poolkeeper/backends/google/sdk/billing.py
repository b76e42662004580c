"""Reads the SKUs of Compute Engine from the Billing Catalog, which has no filter and tens of thousands of rows."""

import asyncio
import json
from http import HTTPStatus

import aiohttp
from google.auth.exceptions import GoogleAuthError

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.google.sdk.project import Project
from poolkeeper.backends.google.skus import Sku


async def list_skus(project: Project) -> list[Sku]:
    """The SKUs of the project's region."""
    skus: list[Sku] = []
    token = ""
    while True:
        page = await asyncio.to_thread(json.loads, await _read_page(project, token))
        skus += filter(None, (Sku.of(row, project.region) for row in page.get("skus", [])))
        if not (token := page.get("nextPageToken")):
            return skus


async def _read_page(project: Project, token: str) -> bytes:
    query = {"currencyCode": "USD", "pageToken": token}
    try:
        async with asyncio.timeout(project.pace.call_timeout):
            headers = await project.sign("GET", project.skus_url)
            async with project.session.get(project.skus_url, params=query, headers=headers) as response:
                if response.status == HTTPStatus.OK:
                    return await response.read()
    except (aiohttp.ClientError, TimeoutError, GoogleAuthError) as error:
        raise Problem(Reason.PRICES_UNAVAILABLE, f"can't reach Google's price list ({type(error).__name__})") from None
    message = f"Google's price list answered with status {response.status}"
    if response.status == HTTPStatus.FORBIDDEN:
        message += f"; run: gcloud services enable cloudbilling.googleapis.com --project {project.id}"
    raise Problem(Reason.PRICES_UNAVAILABLE, message)
