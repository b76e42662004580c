"""Runs the manual's tutorial, and checks the output that it shows."""

import re
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support.cluster import JOB, SANDBOX_BACKENDS, pool_spec
from tests.support.storage import storage_for

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
NEXT = "--- next command ---"


def steps():
    """Each command, with the lines that are shown after it."""
    text = "".join(re.findall(r"^```console\n(.*?)^```$", (ROOT / "docs/tutorial.md").read_text(), re.M | re.S))
    return {
        command: shown
        for command, *shown in (
            step.splitlines() for step in re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.M)[1:]
        )
    }


async def run_tutorial(kube, backend, storage, tmp_path, more_flags=""):
    folder = shutil.copytree(ROOT / "examples/reads", tmp_path / "reads")
    pool = yaml.safe_load((folder / "pool.yaml").read_text())
    (folder / "pool.yaml").write_text(yaml.safe_dump(pool | {"spec": pool_spec(backend, storage=storage.spec)}))
    config = yaml.safe_load(Path(kube.env["KUBECONFIG"]).read_text())
    config["contexts"][0]["context"]["namespace"] = kube.name
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    script = "".join(f'{command}\nlast=$?; echo "{NEXT}"; (exit $last)\n' for command in steps())
    script = script.replace("--pool lab", f"--pool lab {more_flags}").replace("poolkeeper up\n", "true\n")
    if backend != "local":
        script = script.replace("poolkeeper pool create lab --local", "kubectl apply -f pool.yaml")
    env = {"KUBECONFIG": str(tmp_path / "config"), "XDG_CACHE_HOME": str(tmp_path), "LC_ALL": "C"}
    _, output = await kube.run("sh", "-c", f'cd "$0"\n{script}', folder, env=env)
    assert "Error" not in output and "Warning" not in output, output
    for shown, printed in zip(steps().values(), output.split(NEXT), strict=False):
        for line in shown:
            assert re.search("^" + re.escape(line).replace("…", ".*") + "$", printed, re.M), output
    tries = {job["metadata"]["name"]: job["status"]["records"]["tries"] for job in await kube.list(JOB)}
    assert tries == {"trim": 5, "count": 4, "report": 1}


@pytest.mark.parametrize("backend", SANDBOX_BACKENDS)
async def test_the_tutorial(kube, backend, tmp_path):
    await run_tutorial(kube, backend, storage_for(backend, kube), tmp_path)
