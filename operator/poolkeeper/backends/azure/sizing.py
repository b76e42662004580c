"""How large a pool's nodes are. Azure changes the VM size only on an empty pool, so the size can trail the spec."""

from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.api.pool_status import AzureStatus, NodeSize
from poolkeeper.api.units import Resources
from poolkeeper.backends.azure import sizes
from poolkeeper.backends.vms import node_size, overbooking
from poolkeeper.jobs.pool import Pool


def size_nodes(pool: Pool, status: AzureStatus) -> None:
    """Set the pool's `node` and `next_node` from its spec, and from the VMs that it was last seen with."""
    wanted = _wanted_node(pool, status)
    if status.node and (status.vm_size or "").lower() != _wanted_vm_size(pool, status).lower():
        pool.node = status.node.resources
        pool.next_node = wanted
    else:
        pool.node = wanted
        pool.next_node = None


def record_vm_size(pool: Pool, status: AzureStatus, actual: str | None) -> None:
    """`actual` is None if there is no Batch pool."""
    known = status.vm_size
    status.vm_size = actual
    if actual is None:
        status.node = None
    elif actual.lower() == _wanted_vm_size(pool, status).lower():
        wanted = _wanted_node(pool, status)
        if status.node is None or status.node.resources != wanted:
            status.node = NodeSize.of(wanted)
    elif actual != known:
        # No record says how much of these VMs tasks were allowed to use, but it was no more than the VMs have.
        wanted = _wanted_node(pool, status)
        status.node = NodeSize.of(Resources(*map(min, wanted, sizes.named(actual) or wanted)))
    size_nodes(pool, status)


def why_overbooked(pool: Pool, status: AzureStatus) -> Cause | None:
    vm_size = _wanted_vm_size(pool, status)
    return overbooking(pool.next_node or pool.node, sizes.named(vm_size), vm_size)


def why_nextflow_refuses(vm_size: str, slots: int) -> Cause | None:
    machine = sizes.named(vm_size)
    if machine is None or slots == machine.cores:
        return None
    message = f"nodes have {slots} slots for {machine.cores:g} cores, so Nextflow would refuse this pool"
    return Cause(Reason.SLOTS_DIFFER_FROM_CORES, f"{message}; if it is to submit here, omit node.cpu")


def _wanted_vm_size(pool: Pool, status: AzureStatus) -> str:
    azure = pool.spec.azure
    assert azure
    if azure.pool_id and status.vm_size:
        return status.vm_size
    return azure.vm_size or ""


def _wanted_node(pool: Pool, status: AzureStatus) -> Resources:
    return node_size(pool.spec, sizes.named(_wanted_vm_size(pool, status)))
