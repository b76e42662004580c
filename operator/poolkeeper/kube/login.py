"""Chooses the cluster that a command or the operator talks to, and loads the credentials for it."""

import contextlib
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

import yaml
from kubernetes.aio import client, config

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.home import CONTEXT, Home

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_USUAL_KUBECONFIG = "~/.kube/config"
# The library raises TypeError for YAML that is no mapping.
_LOAD_ERRORS = (config.ConfigException, OSError, TypeError, yaml.YAMLError)


@dataclass(frozen=True)
class KubeLogin:
    """Says which credentials to use, as kubectl's `--context` and `--kubeconfig` do.

    With neither, it uses the pod's service account in a cluster, and else the current context.
    """

    context: str | None = None
    kubeconfig: str | None = None

    @classmethod
    def for_user(cls, context: str | None = None, kubeconfig: str | None = None) -> "KubeLogin":
        """As kubectl would choose, but with no other cluster it takes the one of `poolkeeper up`.

        With both, the user must choose. Otherwise a job could go to the wrong one after a reboot or a new login.
        """
        stated = cls(context, kubeconfig)
        own = Home.current().kubeconfig
        if stated._file or stated._is_in_cluster or not own.exists():
            return stated
        if not _usual_kubeconfig_has_a_cluster():
            return cls(context, str(own))
        if context:
            return cls(context, str(own)) if context == CONTEXT else stated
        message = (
            f"there are two clusters to choose from. For that of `poolkeeper up`, run: export KUBECONFIG="
            f"{shlex.quote(str(own))}\nFor the other, run: export KUBECONFIG={_USUAL_KUBECONFIG}"
        )
        raise Problem(Reason.KUBERNETES_UNAVAILABLE, message)

    @property
    def home(self) -> Home | None:
        """The user's own folder, if this login is for the cluster that `poolkeeper up` runs there."""
        home = Home.current()
        is_own = self._file is not None and os.path.realpath(self._file) == os.path.realpath(home.kubeconfig)
        return home if is_own else None

    @property
    def _file(self) -> str | None:
        return self.kubeconfig or os.environ.get("KUBECONFIG")

    @property
    def _is_in_cluster(self) -> bool:
        return "KUBERNETES_SERVICE_HOST" in os.environ and not (self._file or self.context)

    @property
    def kubectl_flags(self) -> list[str]:
        return [f"--{name}={value}" for name, value in vars(self).items() if value]

    async def load(self) -> client.Configuration:
        configuration = client.Configuration()
        try:
            if self._is_in_cluster:
                config.load_incluster_config(configuration)
            else:
                await config.load_kube_config(self._file, self.context, client_configuration=configuration)
        except _LOAD_ERRORS as error:
            message = f"no usable kubeconfig: {error}"
            if not (self._file or self.context):
                message += "\nTo work without a cluster, run: poolkeeper up"
            raise Problem(Reason.KUBERNETES_UNAVAILABLE, message) from None
        # Ignore the environment, as kopf does. Looking for proxies and .netrc would also cost a thread on every
        # request.
        configuration.client_session_kwargs = {"trust_env": False}
        return configuration

    def default_namespace(self) -> str:
        with contextlib.suppress(config.ConfigException, OSError):
            if self._is_in_cluster:
                return _POD_NAMESPACE.read_text().strip()
            contexts, current = config.list_kube_config_contexts(self._file)
            chosen = next((context for context in contexts if context["name"] == self.context), current)
            return str(chosen["context"].get("namespace", "default"))
        return "default"


def _usual_kubeconfig_has_a_cluster() -> bool:
    """Tools such as Docker Desktop leave a kubeconfig with no context, which kubectl can't use either."""
    try:
        content = yaml.safe_load(Path(_USUAL_KUBECONFIG).expanduser().read_bytes())
    except FileNotFoundError:
        return False
    except _LOAD_ERRORS:
        return True
    return isinstance(content, dict) and bool(content.get("contexts"))
