"""A user's pool and jobs as they are simulated: what bears on scaling stays, and what needs a real account goes."""

from collections.abc import Collection

from poolkeeper.api.azure import AzureSpec
from poolkeeper.api.job import JobSpec
from poolkeeper.api.pool import Node, PoolSpec
from poolkeeper.backends.registry import PROVIDERS
from poolkeeper.simulation.scenario import Workload

SECRET = "credentials"
# This VM size marks the Azure pool that stands in for a local or kubernetes pool.
OWN_MACHINES = "own-machines"


def pool(spec: PoolSpec, number: int) -> PoolSpec:
    """Return the spec to simulate for a pool. `number` gives each pool an account or a project of its own."""
    size = PROVIDERS[spec.backend].node_size_from_spec(spec)
    node = Node.model_construct(cpu=size.cpu, memory=size.memory, gpu=size.gpu)
    changes: dict[str, object] = {"node": node, "max_nodes": spec.node_limit, "storage": None}
    if google := spec.google:
        changes["google"] = google.model_copy(update={"credentials_secret": SECRET, "project": f"project-{number}"})
    else:
        # An adopted pool is made anew, and may not have said what its VMs are.
        azure = spec.azure
        endpoint = f"https://account{number}.region.batch.azure.com"
        vm_size = OWN_MACHINES
        if azure:
            vm_size = azure.vm_size or "unknown"
        stand_in = AzureSpec(endpoint=endpoint, vm_size=vm_size, credentials_secret=SECRET)
        slots = {name: getattr(azure, name, None) for name in ("task_slots_per_node", "assumed_slots_per_task")}
        changes |= {"azure": stand_in.model_copy(update=slots), "local": None, "kubernetes": None}
        changes["capacity"] = "Spot" if spec.on_spot else "Dedicated"
    return spec.model_copy(update=changes)


def job(workload: Workload, pool_names: Collection[str]) -> JobSpec:
    """Return the spec to simulate for a job. A job that names none of the pools runs in them all."""
    names = [name for name in workload.spec.pool_names if name in pool_names] or list(pool_names)
    tasks = {"count": len(workload.task_seconds), "items": None, "items_from": None, "matrix": None}
    plain: dict[str, object] = {"image": None, "env": [], "volumes": [], "task_timeout": None}
    plain |= {"files": None, "outputs": None, "ttl_seconds_after_finished": None}
    # A job that was saved from a cluster runs whole, as if it were new.
    plain |= {"suspend": False, "cancel": None, "cancel_indexes": None, "rerun": 0, "rerun_options": None}
    return workload.spec.model_copy(update={"pool": None, "pools": names} | tasks | plain)
