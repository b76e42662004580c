"""The metadata that poolkeeper puts on Batch pools and jobs."""

from collections.abc import Mapping

from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.snapshot import JobRef

OWNER = "poolkeeper-owner"
OWNER_NAME = "poolkeeper-owner-name"
# INSTALLATION and NAMESPACE are only on what we created, so never on an adopted pool.
INSTALLATION = "poolkeeper-installation"
NAMESPACE = "poolkeeper-namespace"
LIVE_DIGEST = "poolkeeper-settings"
NODE_DIGEST = "poolkeeper-node-settings"
# On a Batch job: when its run began. Its id has only the run's number, which a restore can use again.
RUN_BEGAN = "poolkeeper-run-began"
# The marks that are removed from a pool when it is handed back.
OF_OWNERSHIP = (OWNER, OWNER_NAME, INSTALLATION, NAMESPACE)


def of_owner(pool: Pool) -> dict[str, str]:
    return {OWNER: pool.uid, OWNER_NAME: f"{pool.namespace}/{pool.name}"}


def of_installation(installation: str, namespace: str) -> dict[str, str]:
    return {INSTALLATION: installation, NAMESPACE: namespace} if installation else {}


def of_run(job: JobRef) -> dict[str, str]:
    return {RUN_BEGAN: str(job.began)} if job.began else {}


def run_began(metadata: Mapping[str, str]) -> int:
    stated = metadata.get(RUN_BEGAN, "")
    return int(stated) if stated.isdecimal() else 0
