"""What can be known about the image, and `make kind-up`, without a container engine. tests/cluster runs the image."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# Imports what an operator can come to need, while the modules named as arguments seem not to be installed.
IMPORT_WITHOUT = """\
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import poolkeeper.backends
for module in pkgutil.walk_packages(poolkeeper.backends.__path__, "poolkeeper.backends."):
    importlib.import_module(module.name)
from poolkeeper.cli.main import main
main(["run", "--help"])
"""


def instructions(keyword):
    return re.findall(rf"^{keyword} (.*)", DOCKERFILE, re.M)


def installed_without_extras():
    seen, waiting = set(), [Requirement(text) for text in PROJECT["dependencies"]]
    while waiting:
        requirement = waiting.pop()
        for extra in ("", *requirement.extras):
            if (key := (canonicalize_name(requirement.name), extra)) not in seen:
                seen.add(key)
                needs = map(Requirement, metadata.requires(requirement.name) or [])
                waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def test_the_build_context_holds_what_is_copied_and_nothing_else():
    copied = {source for line in instructions("COPY") if "--from" not in line for source in line.split()[:-1]}
    patterns = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in patterns
    assert copied == {pattern[1:] for pattern in patterns if pattern.startswith("!")}
    assert {"pyproject.toml", "constraints.txt", PROJECT["readme"]} <= copied
    assert all((ROOT / source).exists() for source in copied)


def test_every_package_in_the_image_is_pinned():
    pins = re.findall(r"^(\S+)==", (ROOT / "constraints.txt").read_text(), re.M)
    assert installed_without_extras() <= set(map(canonicalize_name, pins))
    assert "--constraint constraints.txt --requirement requirements.txt\n" in DOCKERFILE


def test_the_operator_needs_no_extra():
    present = installed_without_extras() | {PROJECT["name"]}
    providers = metadata.packages_distributions()
    absent = [module for module, names in providers.items() if present.isdisjoint(map(canonicalize_name, names))]
    assert "matplotlib" in absent
    result = subprocess.run([sys.executable, "-P", "-c", IMPORT_WITHOUT, *absent], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_image_and_the_chart_agree():
    chart = ROOT / "charts/poolkeeper"
    ids = yaml.safe_load((chart / "values.yaml").read_text())["podSecurityContext"]
    assert instructions("USER") == [f"{ids['runAsUser']}:{ids['runAsGroup']}"]
    assert yaml.safe_load((chart / "Chart.yaml").read_text())["appVersion"] == PROJECT["version"]
    init, *_, program = json.loads(instructions("ENTRYPOINT")[-1])
    assert re.search(rf"apt-get install .* {init}\b", DOCKERFILE)
    assert program in PROJECT["scripts"]


def kind_up(folder, **stand_ins):
    """Runs it with nothing on the PATH but these scripts. Returns its result, and the commands that they were given."""
    calls = folder / "calls"
    calls.touch()
    for name in ("dirname", "cut", "grep"):
        (folder / name).symlink_to(shutil.which(name))
    for name, script in stand_ins.items():
        (folder / name).write_text(f'#!/bin/sh\necho "{name} $*" >> {calls}\n{script}\n')
        (folder / name).chmod(0o755)
    result = subprocess.run([ROOT / "tools/kind-up.sh"], env={"PATH": str(folder)}, capture_output=True, text=True)
    return result, calls.read_text()


@pytest.mark.parametrize(
    ("stand_ins", "complaint"),
    [
        ({"helm": ""}, "Not on the PATH: docker kind."),
        ({"docker": "", "kind": ""}, "Not on the PATH: helm."),
        ({"docker": "exit 1", "kind": "", "helm": ""}, "its engine doesn't answer"),
    ],
)
def test_kind_up_says_what_is_missing(tmp_path, stand_ins, complaint):
    result, calls = kind_up(tmp_path, **stand_ins)
    assert result.returncode == 1
    assert complaint in result.stderr
    assert "build" not in calls


@pytest.mark.parametrize("exists", [False, True])
def test_kind_up_installs_the_image_it_built_in_its_own_cluster(tmp_path, exists):
    cluster = yaml.safe_load((ROOT / "kind-config.yaml").read_text())["name"]
    clusters = f"echo {cluster if exists else 'other'}"
    result, calls = kind_up(tmp_path, docker="echo sha256:0123456789abcdef", kind=clusters, helm="")
    assert result.returncode == 0, result.stderr
    assert ("kind create cluster" in calls) is not exists
    assert f"kind load docker-image poolkeeper:dev-0123456789ab --name {cluster}" in calls
    assert re.search(rf"^helm .*--kube-context kind-{cluster} .*image.tag=dev-0123456789ab ", calls, re.M)
