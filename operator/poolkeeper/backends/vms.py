"""How much of a cloud's VM its tasks may use."""

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.units import UNLIMITED, Resources
from poolkeeper.jobs.pool import stated_node

# A VM's system and the cloud's agent keep a sixteenth of its memory, and at least this much.
_LEAST_RESERVE = 2**30


def needs_machine(spec: PoolSpec) -> bool:
    """Whether the size of a pool's node depends on its machine type."""
    return spec.node is None or spec.node.cpu is None


def node_size(spec: PoolSpec, machine: Resources | None = None) -> Resources:
    """The resources of one node that tasks may use. `machine` is the whole VM, if its size is known."""
    if not needs_machine(spec):
        return stated_node(spec, Resources(0, UNLIMITED, 0))
    if machine is None:
        raise Problem(Reason.INVALID_SPEC, "can't tell the size of this machine type; set node.cpu and node.memory")
    reserve = min(max(machine.memory // 16, _LEAST_RESERVE), machine.memory // 2)
    return stated_node(spec, machine._replace(memory=machine.memory - reserve))


def overbooking(node: Resources, machine: Resources | None, machine_name: str) -> Cause | None:
    """Warn if `node` is larger than the VM. That is no error, since tasks that mostly wait can share cores."""
    booked = node._replace(memory=0) if node.memory == UNLIMITED else node
    if machine is None or booked.fits(machine):
        return None
    excess = booked.excess_over(machine, "in spec.node", f"on {machine_name}")
    return Cause(Reason.NODE_EXCEEDS_MACHINE, f"tasks will book more than a VM has: {excess}; lower or omit spec.node")
