"""Makes Kubernetes pools known to the registry of backends."""

from collections.abc import Callable, Collection

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.pool import PoolSpec
from poolkeeper.api.units import Resources
from poolkeeper.backends.kubernetes.backend import LOGS_COMMAND_PREFIX, PodBackend, stated_node_size
from poolkeeper.backends.kubernetes.finalizers import remove_unowned_pods
from poolkeeper.backends.kubernetes.output import PodOutputReader
from poolkeeper.backends.kubernetes.watch import PodWatch
from poolkeeper.backends.output import ClusterAccess, OutputReader
from poolkeeper.backends.protocol import Backend, Host
from poolkeeper.backends.provider import Context, Provider, SecretReader
from poolkeeper.jobs.pool import Billing, Pool, Traits

_TRAITS = Traits(Billing.TRIES, polled=False, boots=False, keeps_output=True)


class KubernetesProvider(Provider):
    """Opens the backend of a pool that runs tasks as pods, and the reader of those pods' output."""

    def traits(self, spec: PoolSpec) -> Traits:
        return _TRAITS

    def node_size_from_spec(self, spec: PoolSpec) -> Resources:
        return stated_node_size(spec)

    async def open(self, pool: Pool, host: Host, context: Context) -> Backend:
        settings = context.settings
        api = context.api
        if not (settings.allow_kubernetes and api):
            advice = "set the chart's kubernetesPools.enabled, or start the operator with --allow-kubernetes"
            raise Problem(Reason.PODS_NOT_ALLOWED, f"kubernetes pools are off; {advice}")
        if settings.kubernetes_namespaces and pool.namespace not in settings.kubernetes_namespaces:
            raise Problem(Reason.PODS_NOT_ALLOWED, "this namespace is not in the chart's kubernetesPools.namespaces")
        watch = await context.accounts.use(pool.uid, (PodWatch, pool.namespace), lambda: PodWatch(api, pool.namespace))
        return PodBackend(pool, host, context, api, watch)

    async def open_output(self, pool: Pool, secret: SecretReader, context: Context) -> OutputReader:
        """Always raises: if a job has run here, its status says so and `open_kept_output` reads it without the pool."""
        raise Problem(Reason.INPUT_NOT_FOUND, f"no task of the job has run in pool {pool.name}")

    def open_kept_output(self, logs: str, access: ClusterAccess) -> OutputReader | None:
        return PodOutputReader(access.connection) if logs.startswith(LOGS_COMMAND_PREFIX) else None

    async def collect_garbage(self, owned_uids: Callable[[], Collection[str]], context: Context) -> None:
        """Removes the pods of jobs that were deleted without the operator seeing it.

        Our finalizer would otherwise keep those pods for good, and their namespace with them.
        """
        settings = context.settings
        api = context.api
        if not (settings.allow_kubernetes and api):
            return
        namespaces = list(settings.kubernetes_namespaces or settings.namespaces)
        await remove_unowned_pods(api, namespaces, owned_uids)
