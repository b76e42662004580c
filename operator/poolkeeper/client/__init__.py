"""poolkeeper's Python client, which uses your own kubeconfig. The commands are built on this package."""

from poolkeeper.api.conditions import Problem
from poolkeeper.backends.output import Chunk
from poolkeeper.client.client import Client, connect
from poolkeeper.client.history import TaskTry, TryList
from poolkeeper.client.job_view import JobView
from poolkeeper.client.sheet_file import SheetFile
from poolkeeper.client.usage_sums import UsageReport, UsageSum
from poolkeeper.storage.transfer import CopyTotals

__all__ = [
    "Chunk",
    "Client",
    "CopyTotals",
    "JobView",
    "Problem",
    "SheetFile",
    "TaskTry",
    "TryList",
    "UsageReport",
    "UsageSum",
    "connect",
]
