"""Gives a run the BatchQuota that its budget tag asks for."""

from poolkeeper.api import names
from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.kube_api import CONFLICT, FORBIDDEN, ApiError, read_if_there
from poolkeeper.client import Client
from poolkeeper.kube.cluster import collection_path
from poolkeeper.tes.job_template import digest, name_stem
from poolkeeper.tes.request import BUDGET_TAG, TaskRefused


def quota_name(run: str) -> str:
    stem = name_stem(run)
    return f"tes-{stem}" if stem == run else f"tes-{stem}.{digest(run)}"


async def ensure_quota(client: Client, run: str, amount: float) -> None:
    """Creates the run's quota. One that exists is left as it is, so no task can undo what an admin has set.

    Raises `Problem` until the operator has seen the quota, since a job that came first would run without it.
    """
    name = quota_name(run)
    collection = collection_path(names.QUOTA_KIND, client.namespace)
    connection = client.access.connection
    selector = {"matchLabels": {names.RUN_LABEL: run}}
    quota = await read_if_there(connection, f"{collection}/{name}")
    if quota is None:
        spec = {"selector": selector, "budget": {"amount": amount, "period": "Total"}}
        body = {"apiVersion": names.API_VERSION, "kind": names.QUOTA_KIND, "metadata": {"name": name}, "spec": spec}
        try:
            await connection.request("POST", collection, body)
        except ApiError as error:
            if error.status == FORBIDDEN:
                advice = (
                    f"have an admin create BatchQuota {name}, with a budget and the selector {names.RUN_LABEL}: {run}"
                )
                raise TaskRefused(f"the server may not create the BatchQuota for {BUDGET_TAG}; {advice}") from None
            if error.status != CONFLICT:
                raise
    elif quota["spec"].get("selector") != selector or "budget" not in quota["spec"]:
        raise TaskRefused(f"BatchQuota {name} exists, but is no budget for run {run}; give the run another name")
    elif quota.get("status", {}).get("observedGeneration"):
        return
    raise Problem(Reason.USAGE_UNREADABLE, f"the operator has yet to see BatchQuota {name}")
