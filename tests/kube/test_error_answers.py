"""Errors from the API server, or from a proxy in front of it."""

import pytest

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.backends.kube_api import ApiError
from poolkeeper.kube.commands import run_in_pod


@pytest.mark.parametrize(
    ("page", "said"),
    [
        (b'{"kind": "Status", "message": "etcd is down"}', "etcd is down"),
        (b'{"error": "no upstream"}', '{"error": "no upstream"}'),
        (b"{not JSON", "{not JSON"),
        ("<h1>Accès refusé</h1>".encode("latin-1"), "<h1>Acc\ufffds refus\ufffd</h1>"),
        (("x" * 199 + "é").encode(), "x" * 199 + "\ufffd"),
    ],
    ids=["status", "other JSON", "broken JSON", "not UTF-8", "cut within a character"],
)
async def test_any_error_page_becomes_an_api_error(connect_to_server, page, said):
    connection = await connect_to_server(502, page)
    with pytest.raises(ApiError) as raised:
        await connection.request("GET", "/")
    assert (raised.value.status, raised.value.said) == (502, said)


@pytest.mark.parametrize(
    ("status", "reason", "advice"),
    [
        (401, Reason.INVALID_CREDENTIALS, "pods/exec"),
        (403, Reason.INVALID_CREDENTIALS, "pods/exec"),
        (404, Reason.KUBERNETES_UNAVAILABLE, "check that the pod runs"),
        (502, Reason.KUBERNETES_UNAVAILABLE, "check that the pod runs"),
    ],
)
async def test_a_failed_exec_handshake_blames_rights_only_if_they_are_missing(
    connect_to_server, status, reason, advice
):
    connection = await connect_to_server(status)
    pod = "/api/v1/namespaces/lab/pods/copy"
    # The client makes its HTTP session with its first call.
    with pytest.raises(ApiError):
        await connection.request("GET", pod)
    with pytest.raises(Problem, match=advice) as raised:
        await anext(run_in_pod(connection, pod, "task", ["true"], None))
    assert raised.value.cause.reason is reason
