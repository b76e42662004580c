"""What becomes of a Batch pool when its ElasticPool is deleted."""

from poolkeeper.api.pool_status import OriginalScaling
from poolkeeper.backends.azure import marks, ownership
from poolkeeper.backends.azure.account import Api
from poolkeeper.backends.azure.autoscale import formula_fault
from poolkeeper.backends.azure.managed_pool import ManagedPool
from poolkeeper.backends.azure.wire import metadata
from poolkeeper.formula.generate import generate
from poolkeeper.jobs.pool import Pool


async def release(api: Api, pool: Pool, managed: ManagedPool) -> bool:
    """Take one step towards deleting the Batch pool or handing it back. True once that is done."""
    spec = pool.spec
    is_adopted = bool(managed.azure.pool_id)
    actual = await managed.fetch(api)
    owner = ownership.owner(actual)
    # A pool that we made is ours by its id, even if someone took the mark off.
    if actual is None or not (owner == pool.uid or (owner is None and not is_adopted)):
        return True
    default_policy = "Retain" if is_adopted else "Delete"
    if (spec.deletion_policy or default_policy) == "Delete":
        if actual["state"].lower() != "deleting":
            await api.client.delete_pool(managed.id)
        return False
    await managed.quarantine.lift(api)
    if metadata(actual).keys().isdisjoint(marks.OF_OWNERSHIP):
        return True
    # A pool that we made keeps a formula that needs no operator.
    formula = spec.scaling.formula
    if not formula or formula_fault(formula):
        formula = generate(spec, managed.slots)
    original = managed.status.original or OriginalScaling(formula=formula)
    if await managed.scaler.restore(api, actual, original) and (actual := await managed.fetch(api)):
        await managed.provisioner.mark(api, actual, {})
    return False
