"""Names a VM's network and subnetwork as Batch wants them."""

import re
from typing import Any

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.api.google import GoogleSpec

Message = Any

_PROJECT = re.compile(r"(?:^|/)projects/([^/]+)/")
_NAME = r"[a-z]([a-z0-9-]*[a-z0-9])?"
# Google makes the default network with a subnetwork of the same name in every region.
_DEFAULT = "default"


def complete(interface: Message, google: GoogleSpec) -> None:
    """Expand the interface's network and subnetwork to full paths.

    A network and its subnetwork are in one project, which for a shared network is not the pool's project.
    """
    stated = _PROJECT.search(interface.network) or _PROJECT.search(interface.subnetwork)
    project = stated[1] if stated else google.project
    if interface.no_external_ip_address and not interface.subnetwork:
        interface.network = interface.network or _DEFAULT
        if interface.network.rpartition("/")[2] != _DEFAULT:
            advice = f"set network.subnetwork to one in {google.region}"
            raise Problem(Reason.INVALID_SPEC, f"Google wants a subnetwork for VMs with no external address; {advice}")
        interface.subnetwork = _DEFAULT
    for field, collection in (("network", "global/networks"), ("subnetwork", f"regions/{google.region}/subnetworks")):
        given = getattr(interface, field)
        if re.fullmatch(_NAME, given):
            setattr(interface, field, f"projects/{project}/{collection}/{given}")
        elif given and not re.fullmatch(f"((.*/)?projects/[^/]+/)?{collection}/{_NAME}", given):
            raise Problem(Reason.INVALID_SPEC, f"network.{field} must be a name, or projects/P/{collection}/NAME")
