"""Takes our finalizer off task pods across namespaces, when no pool's loop is left to do that."""

from collections.abc import Callable, Collection, Sequence

from poolkeeper.api import names
from poolkeeper.backends.accounts import run_concurrently
from poolkeeper.backends.kube_api import METADATA_LIST, KubeApi, pages
from poolkeeper.backends.kubernetes.calls import PodCalls
from poolkeeper.backends.kubernetes.pods import TASK_POD_SELECTOR, pods_path


async def remove_unowned_pods(
    api: KubeApi, namespaces: Sequence[str], owned_uids: Callable[[], Collection[str]]
) -> None:
    """Removes the task pods whose job is not among `owned_uids`.

    Empty `namespaces` means all namespaces. A namespace that fails holds up no other.
    """

    async def remove_from(namespace: str) -> None:
        async for page in pages(api, pods_path(namespace), {"labelSelector": TASK_POD_SELECTOR}, METADATA_LIST):
            pods = [item["metadata"] for item in page["items"] or ()]
            owned = owned_uids() if pods else ()
            await run_concurrently(
                PodCalls(api, meta["namespace"]).remove(meta["name"], meta["uid"])
                for meta in pods
                if meta["labels"][names.JOB_UID_LABEL] not in owned
                and names.TRY_ANNOTATION in meta.get("annotations", {})
            )

    await run_concurrently(map(remove_from, namespaces or [""]))


async def remove_finalizers(api: KubeApi, namespaces: Sequence[str]) -> None:
    """Takes our finalizer off all task pods at an uninstall, so that they can't hold up a drain.

    The pods stay, so that a new install finds their results.
    """

    async def remove_from(namespace: str) -> None:
        async for page in pages(api, pods_path(namespace), {"labelSelector": TASK_POD_SELECTOR}, METADATA_LIST):
            pods = [item["metadata"] for item in page["items"] or ()]
            await run_concurrently(
                PodCalls(api, meta["namespace"]).remove_finalizer(meta["name"], meta["uid"])
                for meta in pods
                if names.FINALIZER in meta.get("finalizers", ())
            )

    await run_concurrently(map(remove_from, namespaces or [""]))
