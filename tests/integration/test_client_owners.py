"""The owner that our clients give to jobs, and how the commands show it. No job has to run."""

import asyncio
import json
import uuid

import pytest
import yaml

from poolkeeper.api import names
from poolkeeper.client import Problem, connect, session
from tests.support.cluster import JOB, Namespace
from tests.support.users import add_user, allow

SPEC = {"pool": "pool", "count": 1, "command": ["true"]}


@pytest.fixture
async def kube(sandbox):
    namespace = await Namespace(sandbox, f"owners-{uuid.uuid4().hex[:8]}").open()
    yield namespace
    await namespace.empty()


async def test_the_commands_set_and_show_the_owner(kube, tmp_path):
    user = await add_user(kube, "user-a", tmp_path)
    await allow(kube, user, ["create", "get", "list"], JOB)
    login = ("--kubeconfig", user.kubeconfig)
    await kube.job("applied")
    async with kube.client() as client:
        admin = (await client.submit("admins", SPEC)).owner
    assert admin == await kube.kubectl("auth", "whoami", "-o", "jsonpath={.status.userInfo.username}")
    flags = (*login, "--pool", "pool", "--", "true")
    env = {"XDG_CACHE_HOME": str(tmp_path)}
    (code, said), (_, manifest) = await asyncio.gather(
        kube.poolkeeper("submit", "own", "--timeout=0.01", *flags, env=env),
        kube.poolkeeper("submit", "dry", "--dry-run", "--after-each", "applied", *flags, env=env),
    )
    assert code == 124 and f"\nOwner: {user.name}\n" in said
    assert "kind: ArrayJob" in manifest and names.OWNER_ANNOTATION not in manifest
    (_, everyones), (_, own) = await asyncio.gather(
        kube.poolkeeper("list", "--json", *login), kube.poolkeeper("list", "--mine", *login)
    )
    owners = {job["name"]: job["owner"] for job in json.loads(everyones)}
    assert owners == {"applied": None, "admins": admin, "own": user.name}
    header, row = map(str.split, own.splitlines())
    assert (row[0], row[header.index("OWNER")]) == ("own", user.name)


async def test_an_owners_name_cannot_steer_the_terminal(kube):
    await kube.job("plain")
    metadata = {"name": "odd", "annotations": {names.OWNER_ANNOTATION: "user-a\n\x1b[2J"}}
    body = {"apiVersion": names.API_VERSION, "kind": names.JOB_KIND, "metadata": metadata, "spec": SPEC}
    await kube.request("POST", JOB, body=body)
    (_, table), (_, status) = await asyncio.gather(kube.poolkeeper("list"), kube.poolkeeper("status", "odd"))
    owners = {line.split()[0]: line.split()[6] for line in table.splitlines()}
    assert owners == {"NAME": "OWNER", "plain": "(none)", "odd": r"user-a\n\x1b[2J"}
    assert r"Owner: user-a\n\x1b[2J" in status.splitlines()


async def test_concurrent_submits_ask_for_the_name_once(kube, monkeypatch):
    async with kube.client() as client:
        paths = []
        request = client.access.connection.request

        def noting_request(method, path, *arguments, **options):
            paths.append(path)
            return request(method, path, *arguments, **options)

        monkeypatch.setattr(client.access.connection, "request", noting_request)
        jobs = await asyncio.gather(
            client.submit("plain", SPEC),
            client.submit("files", SPEC, files={"a.sh": "true"}, labels={"team": "a"}),
            client.submit("secret", SPEC, secret_env={"TOKEN": "hush"}),
        )
        assert {job.owner for job in jobs} == {await client.user_name()}
    assert sum(path.endswith("/selfsubjectreviews") for path in paths) == 1


@pytest.mark.parametrize("extras", [{}, {"files": {"a.sh": "true"}}, {"secret_env": {"TOKEN": "hush"}}])
async def test_nothing_is_created_if_the_review_fails(kube, monkeypatch, extras):
    async def contents():
        return [await kube.list(plural) for plural in (JOB, "configmaps", "secrets")]

    before = await contents()
    async with kube.client() as client:
        with monkeypatch.context() as patch:
            patch.setattr(session, "_REVIEW_PATH", "/apis/authentication.k8s.io/v0/selfsubjectreviews")
            with pytest.raises(Problem, match=r"can't learn your user name.*404"):
                await client.submit("job", SPEC, **extras)
        assert await contents() == before
        assert (await client.submit("job", SPEC, **extras)).owner


async def test_a_user_who_is_not_signed_in_is_told_so(kube, tmp_path):
    kube.sandbox.control_plane.write_kubeconfig(tmp_path / "config", "")
    config = yaml.safe_load((tmp_path / "config").read_text())
    config["users"][0]["user"] = {}
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    async with connect(kube.name, kubeconfig=str(tmp_path / "config")) as client:
        with pytest.raises(Problem, match=r"can't learn your user name.*(signed in|401)"):
            await client.submit("job", SPEC)
