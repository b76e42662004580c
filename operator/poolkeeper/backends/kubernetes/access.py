"""What a pool's pods may use. Checked as pods are made, since they hold references that the kubelet follows later."""

from collections.abc import Iterable

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.api.kubernetes import KubernetesSpec
from poolkeeper.api.pool import PoolSpec
from poolkeeper.backends.accounts import SharedRead
from poolkeeper.backends.kube_api import METADATA, Json, KubeApi, read_if_there
from poolkeeper.backends.kubernetes.injection import Reference
from poolkeeper.backends.protocol import Host
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.task import TaskSpec

# For pools that name no ServiceAccount. `default` often has pull Secrets, and a cloud identity that we can't see.
TASK_ACCOUNT = "poolkeeper-task"
_OUR_LABELS = {"app.kubernetes.io/managed-by": "poolkeeper"}
# Labels and annotations that name a cloud identity (kube2iam and kiam; AAD Pod Identity), or any volume (Istio).
_GRANTING_KEYS = ("iam.amazonaws.com/role", "aadpodidbinding", "sidecar.istio.io/userVolume")


def _require_granted(settings: KubernetesSpec, account: Json) -> None:
    """Whoever may label an account for tasks may also say what else they get."""
    granted = account.get("labels", {}) | account.get("annotations", {})
    for asked in (settings.labels, settings.annotations_on(spot=True), settings.annotations_on(spot=False)):
        for key in _GRANTING_KEYS:
            if key in asked and asked[key] != granted.get(key):
                advice = "remove it, or name a ServiceAccount that is annotated with the same key and value"
                raise Problem(Reason.IDENTITY_NOT_ALLOWED, f"{key} would give tasks an identity or a volume; {advice}")


class Permits:
    def __init__(self, pool: Pool, host: Host, api: KubeApi, max_age: float) -> None:
        self._pool, self._host, self._api, self._max_age = pool, host, api, max_age
        self._checked: PoolSpec | None = None
        self._check: SharedRead[None] = SharedRead()

    async def pool_problem(self) -> Cause | None:
        if self._pool.spec is not self._checked:
            self._checked, self._check = self._pool.spec, SharedRead()
        try:
            await self._check.get(self._check_pool, self._max_age)
        except Problem as problem:
            return problem.cause
        return None

    async def _check_pool(self) -> None:
        spec, root = self._pool.spec, f"/api/v1/namespaces/{self._pool.namespace}"
        assert spec.kubernetes
        if name := spec.kubernetes.service_account_name:
            _require_granted(spec.kubernetes, await self._labelled_account(name))
        else:
            _require_granted(spec.kubernetes, {})
            await self._provide_task_account()
        for secret in spec.kubernetes.image_pull_secrets:
            await self._host.secret(secret.name, for_tasks=True)
        claim = spec.storage and spec.storage.persistent_volume_claim
        if claim and not await read_if_there(self._api, f"{root}/persistentvolumeclaims/{claim}", METADATA):
            advice = "create it, or change storage.persistentVolumeClaim"
            raise Problem(Reason.CLAIM_NOT_FOUND, f"this namespace has no PersistentVolumeClaim {claim}; {advice}")

    def _account_path(self, name: str) -> str:
        return f"/api/v1/namespaces/{self._pool.namespace}/serviceaccounts/{name}"

    async def _labelled_account(self, name: str) -> Json:
        """Returns its metadata."""
        account = await read_if_there(self._api, self._account_path(name), METADATA)
        if not account or account["metadata"].get("labels", {}).get(names.TASK_ENV_LABEL) != "true":
            label = f"allow it with: kubectl label serviceaccount {name} {names.TASK_ENV_LABEL}=true"
            why = f"tasks may not act as ServiceAccount {name}" + ("" if account else ", which does not exist yet")
            raise Problem(Reason.SERVICE_ACCOUNT_NOT_ALLOWED, f"{why}; {label}")
        metadata: Json = account["metadata"]
        return metadata

    async def _provide_task_account(self) -> None:
        path = self._account_path(TASK_ACCOUNT)
        account = await read_if_there(self._api, path, METADATA)
        if account is None:
            metadata = {"name": TASK_ACCOUNT, "labels": _OUR_LABELS}
            body = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}
            # Applied, since RBAC can't hold a POST to one name.
            await self._api.request(
                "PATCH",
                path,
                body | {"automountServiceAccountToken": False},
                query={"fieldManager": "poolkeeper"},
                content_type="application/apply-patch+yaml",
            )
        elif not _OUR_LABELS.items() <= account["metadata"].get("labels", {}).items():
            await self._labelled_account(TASK_ACCOUNT)

    async def require_injected(self, references: Iterable[Reference]) -> None:
        """What a webhook adds at the pool's request needs the same label as what the pool names."""
        try:
            for kind, name in sorted(references):
                if kind == "Secret":
                    await self._host.secret(name, for_tasks=True)
                else:
                    await self._labelled_account(name)
        except Problem as problem:
            if problem.cause.reason is Reason.KUBERNETES_UNAVAILABLE:
                raise
            why = f"for the pool's labels or annotations, a webhook gives pods {kind} {name}"
            raise Problem(problem.cause.reason, f"{why}: {problem.cause.message}") from None

    async def secret_values(self, task: TaskSpec) -> tuple[str, ...]:
        """As a pod that starts now gets them. Raises `Problem` if tasks may no longer see one."""
        keys = task.inputs.secret_keys.values() if task.inputs else ()
        values = [(await self._read(key.name, key.optional)).get(key.key) for key in keys]
        return tuple(filter(None, values))

    async def _read(self, name: str, optional: bool) -> dict[str, str]:
        try:
            return await self._host.secret(name, for_tasks=True)
        except Problem as problem:
            if optional and problem.cause.reason is Reason.SECRET_NOT_FOUND:
                return {}
            raise
