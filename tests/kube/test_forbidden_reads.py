"""What a user is told whom RBAC doesn't let read."""

import pytest

from poolkeeper.api.conditions import Cause, Problem, Reason
from poolkeeper.backends.kube_api import ApiError
from poolkeeper.backends.kubernetes.output import PodOutputReader
from poolkeeper.client.session import Session
from poolkeeper.jobs.snapshot import JobRef
from poolkeeper.kube.login import KubeLogin


def read_job(connection):
    return Session(connection, KubeLogin(), "lab").job("align")


def read_output(connection):
    return PodOutputReader(connection).find(JobRef("lab", "align", "uid", 0), 0, None)


@pytest.mark.parametrize(
    ("read", "what", "resources"),
    [(read_job, "ArrayJob align", "arrayjobs"), (read_output, "this output", "pods, pods/log and configmaps")],
)
async def test_a_forbidden_read_names_the_missing_rights(connect_to_server, read, what, resources):
    with pytest.raises(Problem) as raised:
        await read(await connect_to_server(403))
    message = f"you may not read {what}; you need the RBAC verb get on {resources} in namespace lab"
    assert raised.value.cause == Cause(Reason.INVALID_CREDENTIALS, message)


@pytest.mark.parametrize("read", [read_job, read_output])
async def test_another_error_is_not_blamed_on_rights(connect_to_server, read):
    with pytest.raises(ApiError, match="500"):
        await read(await connect_to_server(500))
