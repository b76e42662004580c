"""The job contract, in pods."""

import pytest

from tests.integration.test_job_contract import *  # noqa: F403


@pytest.fixture(autouse=True)
async def backend(kube):
    await kube.pool("kubernetes")


async def test_each_pod_has_an_empty_scratch_volume(kube):
    script = '[ -z "$(ls -A /work)" ] && touch /work/mine && ls -ld /work | grep -q "^drwxrw[sx]rwx"'
    await kube.job(script=script, count=2, volumes=[{"scratch": {}, "mountPath": "/work"}])
    await kube.succeeded()
