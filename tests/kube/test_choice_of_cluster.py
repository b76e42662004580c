import pytest
import yaml

from poolkeeper.api.conditions import Problem
from poolkeeper.kube.login import KubeLogin


def kubeconfig(name):
    return yaml.safe_dump({"contexts": [{"name": name, "context": {"cluster": name}}], "current-context": name})


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("KUBECONFIG", "POOLKEEPER_HOME", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    own, usual = tmp_path / ".poolkeeper/kubeconfig", tmp_path / ".kube/config"
    own.parent.mkdir()
    usual.parent.mkdir()
    return own, usual


def test_the_only_cluster_is_used(files):
    own, usual = files
    usual.write_text(kubeconfig("lab"))
    assert KubeLogin.for_user() == KubeLogin()
    own.write_text(kubeconfig("poolkeeper"))
    usual.write_text("apiVersion: v1\nkind: Config\ncontexts: null\ncurrent-context: ''\n")
    assert KubeLogin.for_user().home
    usual.unlink()
    assert KubeLogin.for_user().home


def test_with_two_clusters_the_user_must_choose(files, monkeypatch):
    own, usual = files
    own.write_text(kubeconfig("poolkeeper"))
    usual.write_text(kubeconfig("lab"))
    with pytest.raises(Problem, match=f"two clusters.* export KUBECONFIG={own}"):
        KubeLogin.for_user()
    assert KubeLogin.for_user("poolkeeper").home
    assert not KubeLogin.for_user("lab").home
    monkeypatch.setenv("KUBECONFIG", str(own))
    assert KubeLogin.for_user().home
    monkeypatch.setenv("KUBECONFIG", str(usual))
    assert not KubeLogin.for_user().home


def test_an_operator_that_is_run_by_hand_never_takes_the_cluster_of_up(files):
    files[0].write_text(kubeconfig("poolkeeper"))
    assert not KubeLogin().home
