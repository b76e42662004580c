"""A restore from backup makes each object anew, with a new uid, and writes its old status afterwards.

Cloud objects are named by the uid that the status records, so the restored object takes them back.
"""

import re
import uuid

from poolkeeper.api import names
from poolkeeper.controller.cluster import Body
from poolkeeper.jobs.ledger import UID_PATTERN

# How long a copy waits for its status before it starts afresh.
STATUS_WAIT = 10.0
_VELERO_LABEL = "velero.io/restore-name"


def lacks_its_status(body: Body) -> bool:
    """Whether the object is a restored copy whose status has yet to be written.

    A new object that already has our finalizer is a copy of one that had begun its work.
    """
    meta = body["metadata"]
    is_copy = names.FINALIZER in meta.get("finalizers", []) or _VELERO_LABEL in meta.get("labels", {})
    return is_copy and not body.get("status")


def original_job_uid(status: Body, own_uid: str) -> str:
    """The uid that names the job's cloud objects.

    A ledger of format 1 has no uid, but `status.logs` names a folder or a cloud object whose name has it.
    """
    if re.fullmatch(UID_PATTERN, status.get("originalUid", "")):
        return str(status["originalUid"])
    found = re.search(
        rf"(?:/jobs/|pk-)({UID_PATTERN})(?:$|-\w{{8}}-\d+$)|-([0-9a-f]{{32}})-\"$", status.get("logs", "")
    )
    return str(uuid.UUID(found.group(found.lastindex or 0))) if found else own_uid


def original_pool_uid(spec: Body, status: Body, own_uid: str) -> str:
    """The uid that names the pool's cloud objects.

    In a status without `originalUid`, that uid ends the id of the Azure Batch pool, unless the pool was adopted.
    """
    if re.fullmatch(UID_PATTERN, status.get("originalUid", "")):
        return str(status["originalUid"])
    found = re.search(f"{UID_PATTERN}$", status.get("azure", {}).get("poolId", ""))
    if found and "poolId" not in spec.get("azure", {}):
        return found.group()
    return own_uid
