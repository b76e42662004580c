"""`poolkeeper sandbox --containers`, run as a user runs it."""

import sys

from poolkeeper.sandbox.service import Service
from tests.cluster.commands import run
from tests.support.cluster import eventually

MANIFESTS = """\
apiVersion: poolkeeper.dev/v1alpha1
kind: ElasticPool
metadata: {{name: pool}}
spec:
  azure:
    endpoint: https://myaccount.westeurope.batch.azure.com
    credentialsSecret: azure-batch
    vmSize: Standard_D4ds_v5
  node: {{cpu: 4, memory: 8Gi}}
  maxNodes: 1
---
apiVersion: poolkeeper.dev/v1alpha1
kind: ArrayJob
metadata: {{name: job}}
spec:
  pool: pool
  count: 1
  image: {image}
  command: [sh, -c, 'echo "$(id -u) in $PWD"; sleep 3600']
"""


async def test_it_runs_tasks_in_their_images_and_takes_them_along_when_it_ends(engine, task_images, tmp_path):
    async def shell(script, stdin=""):
        return await run("sh", "-c", f'. "$1/env"; {script}', "sh", folder, stdin=stdin)

    def has_spoken():
        return any(file.read_text() for file in folder.glob("azure/**/stdout.txt") if file.exists())

    folder, before = tmp_path / "my sandbox", await engine.containers()
    command = [sys.executable, "-m", "poolkeeper", "sandbox", "--containers", "--dir", folder]
    sandbox = Service(command, tmp_path / "log")
    sandbox.start()
    try:
        await eventually((folder / "env").exists, sandbox.log.read_text)
        await shell("kubectl apply -f -", MANIFESTS.format(image=task_images["non-root"]))
        await eventually(has_spoken)
        assert "0 in /opt/app" in await shell("poolkeeper logs job 0")
        assert await engine.containers() > before
    finally:
        await sandbox.stop(grace_seconds=60)
    assert sandbox.process.returncode == 0, sandbox.log.read_text()
    assert await engine.containers() == before
