"""Which ElasticPool a Batch pool belongs to, as marked in its metadata."""

from collections.abc import Mapping

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.pool_status import OriginalScaling
from poolkeeper.backends.azure import marks, pool_state
from poolkeeper.backends.azure.account import Api
from poolkeeper.backends.azure.wire import Json, metadata, metadata_items
from poolkeeper.jobs.pool import Pool


def owner(actual: Json | None) -> str | None:
    return metadata(actual or {}).get(marks.OWNER)


def refuse_if_taken(actual: Json, pool: Pool) -> None:
    if owner(actual) not in (None, pool.uid):
        taken = f"Batch pool {actual['id']} belongs to ElasticPool {metadata(actual).get(marks.OWNER_NAME)}"
        advice = f"delete that one, or if it is gone, remove {marks.OWNER} from the pool's metadata"
        raise Problem(Reason.OWNED_BY_ANOTHER, f"{taken}; {advice}")


def original_scaling(actual: Json) -> OriginalScaling:
    return OriginalScaling(
        formula=pool_state.formula(actual),
        interval=actual.get("autoScaleEvaluationInterval"),
        dedicated_nodes=actual.get("targetDedicatedNodes", 0),
        spot_nodes=actual.get("targetLowPriorityNodes", 0),
    )


async def mark(api: Api, actual: Json, ours: Mapping[str, str]) -> bool:
    """Replace our ownership marks, if the pool is still as it was read. Of two adopters at once, one then loses."""
    kept = {name: value for name, value in metadata(actual).items() if name not in marks.OF_OWNERSHIP}
    return await api.client.update_pool(actual["id"], {"metadata": metadata_items({**kept, **ours})}, actual["eTag"])
