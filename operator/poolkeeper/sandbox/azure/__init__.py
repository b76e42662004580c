"""A wire-level emulator of Azure Batch, for the real SDK to talk to."""

from poolkeeper.sandbox.azure.behaviour import AzureBehaviour
from poolkeeper.sandbox.azure.emulator import AzureEmulator

__all__ = ["AzureBehaviour", "AzureEmulator"]
