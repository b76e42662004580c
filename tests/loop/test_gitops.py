"""A TTL deletes no job that Argo CD or Flux would create again."""

import asyncio

import pytest

from tests.support.rig import Rig, on_virtual_time

TRACKING = "argocd.argoproj.io/tracking-id"
INSTANCE = {"app.kubernetes.io/instance": "lab"}
OWN_ID = {TRACKING: "lab:poolkeeper.dev/ArrayJob:default/job"}
SYNCED = {
    "Argo CD's annotation": {"annotations": OWN_ID},
    "Argo CD's label": {"labels": INSTANCE, "managedFields": [{"manager": "argocd-controller"}]},
    "Argo CD's own label": {"labels": {"argocd.argoproj.io/instance": "lab"}},
    "Flux's Kustomization": {"labels": {"kustomize.toolkit.fluxcd.io/name": "lab"}},
    "Flux's Kustomization of a rendered hook": {
        "labels": {"kustomize.toolkit.fluxcd.io/name": "lab"},
        "annotations": {"helm.sh/hook": "post-install"},
    },
    "Flux's HelmRelease": {"labels": {"helm.toolkit.fluxcd.io/name": "lab"}},
}
NOT_SYNCED = {
    "a common label": {"labels": INSTANCE, "managedFields": [{"manager": "kubectl-create"}]},
    "a copied annotation": {"annotations": {TRACKING: "lab:batch/CronJob:default/nightly"}},
    "Argo CD's hook": {"annotations": OWN_ID | {"argocd.argoproj.io/hook": "PostSync"}},
}


async def finished_job(rig, metadata):
    rig.pool()
    job = rig.job(ttlSecondsAfterFinished=60)
    rig.set_metadata(job, **metadata)
    await rig.succeeded(job)
    await asyncio.sleep(600)
    return job


@on_virtual_time
@pytest.mark.parametrize("mark", SYNCED)
async def test_a_synced_job_outlives_its_ttl_until_it_is_no_longer_synced(mark):
    async with Rig("google") as rig:
        job = await finished_job(rig, SYNCED[mark])
        assert rig.exists(job)
        (notice,) = rig.status(job)["notices"]
        assert notice["reason"] == "FieldIgnored" and mark.partition("'")[0] in notice["message"]
        rig.set_metadata(job, labels={}, annotations={})
        await rig.gone(job)


@on_virtual_time
@pytest.mark.parametrize("mark", NOT_SYNCED)
async def test_any_other_job_is_deleted(mark):
    async with Rig("google") as rig:
        assert not rig.exists(await finished_job(rig, NOT_SYNCED[mark]))
