"""Creates a Batch pool, and keeps its settings as the spec has them."""

from collections.abc import Mapping

from poolkeeper.api.azure import AzureSpec
from poolkeeper.backends.azure import pool_body
from poolkeeper.backends.azure.account import Api
from poolkeeper.backends.azure.marks import LIVE_DIGEST, NODE_DIGEST
from poolkeeper.backends.azure.pool_body import EVALUATION_INTERVAL
from poolkeeper.backends.azure.wire import Json, metadata, metadata_items


async def create(api: Api, azure: AzureSpec, wanted: Json, formula: str, installation: Mapping[str, str]) -> bool:
    """False if Azure says that it exists. `installation` holds the marks that say who made it."""
    marks = {**metadata(wanted), **installation}
    if azure.identity:
        # Resource Manager makes an empty pool. Without digests, the rest follows as for any change of settings.
        marks = {name: value for name, value in marks.items() if name not in (LIVE_DIGEST, NODE_DIGEST)}
        return await api.client.create_pool_with_identity(azure, wanted | {"metadata": metadata_items(marks)})
    return await api.client.create_pool(wanted | autoscale_fields(formula) | {"metadata": metadata_items(marks)})


def autoscale_fields(formula: str) -> Json:
    return {"enableAutoScale": True, "autoScaleFormula": formula, "autoScaleEvaluationInterval": EVALUATION_INTERVAL}


def live_settings_differ(wanted: Json, actual: Json) -> bool:
    def texts(body: Json) -> set[tuple[str | None, str]]:
        start_command = (body.get("startTask") or {}).get("commandLine", "")
        # Azure may trim what it stores.
        pairs = [(None, start_command), *metadata(body).items()]
        return {(name, str(text).strip()) for name, text in pairs if name != NODE_DIGEST}

    return not texts(wanted) <= texts(actual)


def node_settings_differ(wanted: Json, actual: Json) -> bool:
    return (
        metadata(wanted)[NODE_DIGEST] != metadata(actual).get(NODE_DIGEST)
        or wanted["vmSize"].lower() != actual.get("vmSize", "").lower()
        or wanted["taskSlotsPerNode"] != actual.get("taskSlotsPerNode", 1)
    )


async def update_live_settings(api: Api, wanted: Json, actual: Json) -> None:
    marks = metadata(actual) | {name: value for name, value in metadata(wanted).items() if name != NODE_DIGEST}
    body: Json = {"applicationPackageReferences": []}
    body |= {key: wanted[key] for key in pool_body.LIVE_FIELDS if key in wanted}
    await api.client.replace_pool_properties(wanted["id"], body | {"metadata": metadata_items(marks)})


async def update_node_settings(api: Api, wanted: Json, actual: Json) -> None:
    marks = metadata(actual) | {NODE_DIGEST: metadata(wanted)[NODE_DIGEST]}
    # A field that is left out stays as it is, so what the spec no longer has must be sent empty.
    body: Json = {key: type(actual[key])() for key in ("mountConfiguration", "networkConfiguration") if actual.get(key)}
    body |= {key: wanted[key] for key in pool_body.NODE_FIELDS if key in wanted}
    await api.client.update_pool(wanted["id"], body | {"metadata": metadata_items(marks)})
