"""Other users of the sandbox, who sign in with real ServiceAccount tokens."""

from pathlib import Path
from typing import NamedTuple

from poolkeeper.api import names
from tests.support.cluster import eventually

RBAC = "rbac.authorization.k8s.io"


class SandboxUser(NamedTuple):
    name: str
    kubeconfig: Path


async def _post(kube, path, body):
    async with kube.sandbox.control_plane.session.post(path, json=body) as response:
        assert response.ok, await response.text()
        return await response.json()


async def add_user(kube, account, folder):
    """The user has no rights yet. Their kubeconfig has one context, for the namespace `default`."""
    await kube.request("POST", "serviceaccounts", body={"metadata": {"name": account}})
    token = (await kube.request("POST", "serviceaccounts", f"{account}/token", {"spec": {}}))["status"]["token"]
    kube.sandbox.control_plane.write_kubeconfig(folder / account, token)
    return SandboxUser(f"system:serviceaccount:{kube.name}:{account}", folder / account)


async def allow(kube, user, verbs, resource, group=names.GROUP, cluster_wide=False):
    """Returns once the right holds."""
    kind = "ClusterRole" if cluster_wide else "Role"
    scope = "" if cluster_wide else f"/namespaces/{kube.name}"
    roles = f"/apis/{RBAC}/v1{scope}/{kind.lower()}"
    metadata = {"name": f"{user.name}:{resource}"}
    rule = {"apiGroups": [group], "resources": [resource], "verbs": verbs}
    await _post(kube, f"{roles}s", {"metadata": metadata, "rules": [rule]})
    binding = {"roleRef": {"kind": kind} | metadata, "subjects": [{"kind": "User", "name": user.name}]}
    await _post(kube, f"{roles}bindings", {"metadata": metadata} | binding)
    action = {"namespace": kube.name, "group": group, "resource": resource, "verb": verbs[0]}

    async def is_allowed():
        review = {"spec": {"user": user.name, "resourceAttributes": action}}
        return (await _post(kube, "/apis/authorization.k8s.io/v1/subjectaccessreviews", review))["status"]["allowed"]

    await eventually(is_allowed)
