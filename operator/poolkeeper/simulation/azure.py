"""Azure Batch in memory, with the real backend connected to it."""

import contextlib

from poolkeeper.backends.azure.provider import AzureProvider
from poolkeeper.backends.provider import Provider
from poolkeeper.backends.storage_files import write_nowhere
from poolkeeper.clock import Clock
from poolkeeper.simulation.azure_client import MemoryAzureClient
from poolkeeper.simulation.azure_service import AzureService
from poolkeeper.simulation.cloud import Script
from poolkeeper.simulation.scenario import Assumptions, Report
from poolkeeper.simulation.trace import Trace


class AzureCloud(AzureService):
    """An in-memory Azure Batch account, with the client and the provider through which the backend reaches it."""

    def __init__(self, clock: Clock, script: Script, trace: Trace, assumptions: Assumptions, report: Report) -> None:
        super().__init__(clock, script, trace, assumptions, report)
        self.client = MemoryAzureClient(self)

    def provider(self) -> Provider:
        return AzureProvider(connect=lambda login, context: contextlib.nullcontext(self.client), write=write_nowhere)
