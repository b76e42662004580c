"""The backend that runs pools and jobs on Azure Batch."""
