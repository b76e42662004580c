"""Tells from an object's metadata whether a GitOps tool would create it again if it were deleted."""

from poolkeeper.api import names
from poolkeeper.api.conditions import Cause, Reason
from poolkeeper.controller.cluster import Body


def tool_that_syncs(job_metadata: Body) -> str | None:
    annotations = job_metadata.get("annotations", {})
    labels = job_metadata.get("labels", {})
    # Hooks run once per sync, and self-heal doesn't create them again. A Flux Kustomization has no hooks.
    is_helm_hook = "helm.sh/hook" in annotations
    if "kustomize.toolkit.fluxcd.io/name" in labels:
        return "Flux"
    if "helm.toolkit.fluxcd.io/name" in labels and not is_helm_hook:
        return "Flux"
    is_argo_hook = is_helm_hook or "argocd.argoproj.io/hook" in annotations
    if _is_tracked_by_argo(job_metadata) and not is_argo_hook:
        return "Argo CD"
    return None


def _is_tracked_by_argo(metadata: Body) -> bool:
    # Argo CD ignores an id that was copied from another object.
    tracking_id = metadata.get("annotations", {}).get("argocd.argoproj.io/tracking-id", "")
    if f":{names.GROUP}/{names.JOB_KIND}:" in tracking_id and tracking_id.endswith(f"/{metadata['name']}"):
        return True
    labels = metadata.get("labels", {})
    if "argocd.argoproj.io/instance" in labels:
        return True
    # Argo CD 2 tracks by this label, but many other tools set it too.
    managers = (entry.get("manager", "") for entry in metadata.get("managedFields", ()))
    return "app.kubernetes.io/instance" in labels and any(manager.startswith("argocd") for manager in managers)


def ttl_ignored(tool: str) -> Cause:
    why = f"{tool} would create the job again, and every task would run again"
    return Cause(Reason.FIELD_IGNORED, f"ttlSecondsAfterFinished is ignored: {why}; remove the job from Git instead")
