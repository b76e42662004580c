"""Gives kopf the operator's credentials for the Kubernetes API."""

from typing import Any

import kopf

from poolkeeper.kube.connection import authorization_of
from poolkeeper.kube.login import KubeLogin


async def kopf_login(**_: Any) -> kopf.ConnectionInfo:
    """kopf calls this again whenever its token is refused."""
    configuration = await KubeLogin().load()
    scheme, _space, token = (await authorization_of(configuration)).partition(" ")
    return kopf.ConnectionInfo(
        server=configuration.host,
        ca_path=configuration.ssl_ca_cert,
        insecure=not configuration.verify_ssl,
        scheme=scheme or None,
        token=token or None,
        certificate_path=configuration.cert_file,
        private_key_path=configuration.key_file,
        proxy_url=configuration.proxy,
    )
