"""Checks which Secrets, ServiceAccounts and PersistentVolumeClaims a pool's pods may use.

The checks run as pods are created, since a pod holds only references, which the kubelet follows later.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.api.kubernetes import KubernetesSpec
from poolkeeper.api.pool import PoolSpec
from poolkeeper.backends.accounts import SharedRead
from poolkeeper.backends.kube_api import METADATA, Json, KubeApi, read_if_there
from poolkeeper.backends.protocol import Host
from poolkeeper.jobs.pool import Pool
from poolkeeper.jobs.task import TaskSpec

# For pools that name no ServiceAccount. `default` often has pull Secrets, and a cloud identity that we can't see.
TASK_ACCOUNT = "poolkeeper-task"
_OUR_LABELS = {"app.kubernetes.io/managed-by": "poolkeeper"}
# Labels and annotations that name a cloud identity (kube2iam and kiam; AAD Pod Identity), or any volume (Istio).
_GRANTING_KEYS = ("iam.amazonaws.com/role", "aadpodidbinding", "sidecar.istio.io/userVolume")
# The fields of a pod's spec that hold a Secret's `name`. A projected volume's is `secret`.
_SECRET_REFERENCES = ("secretKeyRef", "secretRef", "nodePublishSecretRef", "imagePullSecrets", "secret")


class Reference(NamedTuple):
    """Names a Secret or ServiceAccount that a pod's spec refers to, perhaps because a webhook added it."""

    kind: Literal["Secret", "ServiceAccount"]
    name: str


def references_of(pod: Json) -> frozenset[Reference]:
    secrets = {Reference("Secret", name) for name in _secret_names(pod["spec"], "spec")}
    return frozenset({*secrets, Reference("ServiceAccount", pod["spec"]["serviceAccountName"])})


def _secret_names(value: object, field: str) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _secret_names(item, field)
    elif isinstance(value, dict):
        if field in _SECRET_REFERENCES and "name" in value:
            yield value["name"]
        for key, item in value.items():
            yield from _secret_names(item, key)
    elif field == "secretName" and isinstance(value, str):
        yield value


def _require_granted(settings: KubernetesSpec, account: Json) -> None:
    """Allows a key of `_GRANTING_KEYS` only if the ServiceAccount, whose metadata is `account`, has it with that value.

    Whoever may label a ServiceAccount for tasks may also say what else the tasks get.
    """
    granted = account.get("labels", {}) | account.get("annotations", {})
    for asked in (settings.labels, settings.annotations_on(spot=True), settings.annotations_on(spot=False)):
        for key in _GRANTING_KEYS:
            if key in asked and asked[key] != granted.get(key):
                advice = "remove it, or name a ServiceAccount that is annotated with the same key and value"
                raise Problem(Reason.IDENTITY_NOT_ALLOWED, f"{key} would give tasks an identity or a volume; {advice}")


class AccessChecker:
    """Checks that one pool's pods use only the Secrets and identities that are labelled for tasks."""

    def __init__(self, pool: Pool, host: Host, api: KubeApi, max_age: float) -> None:
        self._pool = pool
        self._host = host
        self._api = api
        self._max_age = max_age
        self._checked: PoolSpec | None = None
        self._check: SharedRead[None] = SharedRead()

    async def pool_problem(self) -> Cause | None:
        """Returns why the pool may create no pods, or None. The answer is cached for `max_age`, or until an edit."""
        if self._pool.spec is not self._checked:
            self._checked = self._pool.spec
            self._check = SharedRead()
        try:
            await self._check.get(self._check_pool, self._max_age)
        except Problem as problem:
            return problem.cause
        return None

    async def _check_pool(self) -> None:
        spec = self._pool.spec
        root = f"/api/v1/namespaces/{self._pool.namespace}"
        assert spec.kubernetes
        if name := spec.kubernetes.service_account_name:
            _require_granted(spec.kubernetes, await self._labelled_account(name))
        else:
            _require_granted(spec.kubernetes, {})
            await self._provide_task_account()
        for secret in spec.kubernetes.image_pull_secrets:
            await self._host.secret(secret.name, for_tasks=True)
        claim = spec.storage.persistent_volume_claim if spec.storage else None
        if claim and not await read_if_there(self._api, f"{root}/persistentvolumeclaims/{claim}", METADATA):
            advice = "create it, or change storage.persistentVolumeClaim"
            raise Problem(Reason.CLAIM_NOT_FOUND, f"this namespace has no PersistentVolumeClaim {claim}; {advice}")

    def _account_path(self, name: str) -> str:
        return f"/api/v1/namespaces/{self._pool.namespace}/serviceaccounts/{name}"

    async def _labelled_account(self, name: str) -> Json:
        """Returns the ServiceAccount's metadata. Raises `Problem` unless it is labelled for tasks."""
        account = await read_if_there(self._api, self._account_path(name), METADATA)
        if not account or account["metadata"].get("labels", {}).get(names.TASK_ENV_LABEL) != "true":
            label = f"allow it with: kubectl label serviceaccount {name} {names.TASK_ENV_LABEL}=true"
            why = f"tasks may not act as ServiceAccount {name}"
            if not account:
                why += ", which does not exist yet"
            raise Problem(Reason.SERVICE_ACCOUNT_NOT_ALLOWED, f"{why}; {label}")
        metadata: Json = account["metadata"]
        return metadata

    async def _provide_task_account(self) -> None:
        path = self._account_path(TASK_ACCOUNT)
        account = await read_if_there(self._api, path, METADATA)
        if account is None:
            metadata = {"name": TASK_ACCOUNT, "labels": _OUR_LABELS}
            body = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}
            # Server-side apply, since RBAC can't restrict a POST to one name.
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
        """What a webhook adds for the pool needs the same label as a Secret or account that the pool names."""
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
        """Returns the secret values that a pod would get now. Raises `Problem` if tasks may no longer see one."""
        keys = task.inputs.secret_keys.values() if task.inputs else ()
        values = [(await self._read_secret(key.name, key.optional)).get(key.key) for key in keys]
        return tuple(filter(None, values))

    async def _read_secret(self, name: str, optional: bool) -> dict[str, str]:
        try:
            return await self._host.secret(name, for_tasks=True)
        except Problem as problem:
            if optional and problem.cause.reason is Reason.SECRET_NOT_FOUND:
                return {}
            raise
