"""Reads quotas and machine types from Compute Engine. Its SDK would cost 150 MiB, so these are plain requests."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from google.auth.exceptions import GoogleAuthError

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.units import Resources
from poolkeeper.backends.accounts import measured
from poolkeeper.backends.google.costs import PROJECT_WIDE
from poolkeeper.backends.google.sdk.project import Project
from poolkeeper.backends.google.states import QuotaReading
from poolkeeper.jobs.pool import Pool

Json = dict[str, Any]


class Compute:
    """A small REST client for Compute Engine, whose calls are counted in one pool's metrics."""

    def __init__(self, project: Project, pool: Pool) -> None:
        self._project = project
        self._pool = pool

    async def _get(self, name: str, path: str, query: dict[str, str]) -> Json | None:
        """Get a path under the project. None if the permission is missing or the path is not found."""
        project = self._project
        url = project.compute_url + path
        with measured(self._pool, name):
            try:
                async with asyncio.timeout(project.pace.call_timeout):
                    headers = await project.sign("GET", url)
                    async with project.session.get(url, params=query, headers=headers) as response:
                        if response.status in (403, 404):
                            return None
                        if response.status == 401:
                            raise Problem(Reason.INVALID_CREDENTIALS, "Google refused the credentials; check the key")
                        response.raise_for_status()
                        answer: Json = await response.json()
                        return answer
            except (aiohttp.ClientError, TimeoutError, GoogleAuthError) as error:
                raise Problem(Reason.CLOUD_UNAVAILABLE, f"{name} failed ({type(error).__name__})") from None

    async def _quotas(self, name: str, path: str) -> dict[str, QuotaReading]:
        answer = await self._get(name, path, {"fields": "quotas"}) or {}
        quotas = answer.get("quotas", [])
        return {
            quota["metric"]: QuotaReading(quota["limit"], quota.get("usage", 0)) for quota in quotas if "limit" in quota
        }

    async def read_quotas(self) -> dict[str, QuotaReading]:
        regional = await self._quotas("get_region", f"/regions/{self._project.region}")
        # The project's other quotas are for global things, though some have the names of regional ones.
        of_project = await self._quotas("get_project", "")
        return regional | {metric: of_project[metric] for metric in PROJECT_WIDE if metric in of_project}

    async def machine(self, machine_type: str) -> Resources:
        """The size of a machine type. The size is the same in every zone, so the first answer will do."""
        async for found in self._machine_types(machine_type):
            gpus = sum(accelerator["guestAcceleratorCount"] for accelerator in found.get("accelerators", []))
            return Resources(found["guestCpus"] * 1000, found["memoryMb"] * 2**20, gpus)
        raise Problem(
            Reason.INVALID_SPEC,
            f"Compute lists no machine type {machine_type}; correct google.machineType, or set node.cpu",
        )

    async def _machine_types(self, name: str) -> AsyncIterator[Json]:
        query = {"filter": f'name = "{name}"', "returnPartialSuccess": "true"}
        while (page := await self._get("list_machine_types", "/aggregated/machineTypes", query)) is not None:
            for zone in page.get("items", {}).values():
                for machine_type in zone.get("machineTypes", []):
                    yield machine_type
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]
        advice = "set node.cpu and node.memory, or grant compute.machineTypes.list"
        raise Problem(Reason.INVALID_SPEC, f"can't read the size of {name}; {advice}")
