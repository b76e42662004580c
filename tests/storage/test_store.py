import asyncio
import json
import random
from urllib.parse import parse_qs

import obstore
import pytest

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.sandbox.google.identity import ServiceAccount
from poolkeeper.sandbox.service import free_ports
from poolkeeper.storage import bucket
from tests.support.stores import ODD_NAMES, files_in, lay, listed, read, stream

LARGE = random.Random(0).randbytes(17 * 2**20)


def on(*backends):
    return pytest.mark.parametrize("storage", backends, indirect=True)


async def refusal(call):
    with pytest.raises(Problem) as raised:
        await call
    return raised.value.cause


async def test_files_have_the_names_that_tasks_see(storage, store):
    files = {name: name.encode() for name in ODD_NAMES} | {"empty": b""}
    for name, content in files.items():
        await store.write(name, content)
    assert files_in(storage.folder) == files
    assert await listed(store) == {name: len(content) for name, content in files.items()}
    assert {name: await read(store, name) for name in files} == files


async def test_a_listing_has_the_files_of_one_folder_and_no_markers(storage, store):
    assert await listed(store) == {}
    lay(storage.folder, {"a/b/c": b"1", "a/b/d/empty": b"", "a/bc": b"2", "../database": b"3"})
    (storage.folder / "a/b/hollow").mkdir()
    assert await listed(store, "a/b/") == {"a/b/c": 1, "a/b/d/empty": 0}
    assert len(await listed(store)) == 3
    assert [await store.size(path) for path in ("a/bc", "a/b", "a/none", "")] == [1, None, None, None]
    assert [await store.is_folder(path) for path in ("a/bc", "a/b", "a/none", "")] == [False, True, False, True]


@on("azure", "google", "local", "pod")
async def test_one_folder_is_listed_without_what_lies_deeper(storage, store):
    lay(storage.folder, {"a/b/c": b"1", "a/b/d/e": b"", "a/b c": b"22", "a/empty": b"", "ab": b"3"})
    (storage.folder / "a/hollow").mkdir()
    for folder, files, folders in [("a", {"a/b c": 2, "a/empty": 0}, {"a/b", "a/hollow"}), ("", {"ab": 1}, {"a"})]:
        children = await store.children(folder)
        assert ({file.path: file.size for file in children.files}, children.folders) == (files, folders)


@on("azure", "google")
async def test_a_listing_goes_on_over_pages(storage, store):
    files = {f"{number % 3}/{number}": b"x" for number in range(5100)}
    lay(storage.folder, files)
    assert sorted([entry.path async for entry in store.list()]) == sorted(files)
    assert (await store.children("")).folders == {"0", "1", "2"}
    assert len((await store.children("1")).files) == 1700


async def test_reads_start_anywhere(store):
    version = await store.write("large", stream(LARGE), size=len(LARGE))
    assert [entry.version async for entry in store.list()] == [version]
    assert await read(store, "large", 5, version=version) == LARGE[5:]
    assert await read(store, "large", len(LARGE)) == await read(store, "large", 2 * len(LARGE)) == b""
    assert (await refusal(read(store, "none"))).reason == Reason.INPUT_NOT_FOUND
    await store.write("large", b"other")
    assert "changed while" in (await refusal(read(store, "large", version=version))).message


async def test_paths_stay_in_the_folder(storage, store):
    lay(storage.folder, {"../secret": b"x"})
    for call in (read(store, "../secret"), store.size("a/../../secret"), store.write("..", b""), listed(store, "..")):
        assert "may not hold .." in (await refusal(call)).message


@pytest.mark.parametrize("ending", [Problem, asyncio.CancelledError])
async def test_an_unfinished_write_leaves_nothing(storage, store, ending):
    async def content():
        yield LARGE
        if ending is Problem:
            raise Problem(Reason.STORAGE_UNUSABLE, "the disk broke")
        writing.cancel()
        await asyncio.sleep(0.01)
        yield b"more"

    writing = asyncio.create_task(store.write("large", content()))
    with pytest.raises(ending):
        await writing
    assert files_in(storage.folder) == {}
    assert not getattr(storage.server, "open_uploads", None)


@on("azure", "google")
async def test_a_container_of_another_uid_can_write_what_the_server_made(storage, store):
    await store.write("a/b", b"x")
    made = [storage.folder / "a/b", storage.folder / "a", storage.folder, storage.folder.parent.parent]
    assert {path.stat().st_mode & 0o777 for path in made} == {0o777}


async def test_a_backslash_is_kept_or_refused(storage, store):
    if storage.url.startswith("https"):
        assert "turn the backslash into a slash" in (await refusal(store.write("..\\a", b"x"))).message
    else:
        await store.write("..\\a", b"x")
        assert files_in(storage.folder) == {"..\\a": b"x"}


@on("azure")
async def test_azure_takes_a_sas_or_a_service_principal(storage):
    logins = storage.logins
    principal = {"tenantId": logins.tenant_id, "clientId": logins.client_id, "clientSecret": logins.client_secret}
    for secret in ({"sasToken": "?" + storage.server.sas_token("work")}, principal):
        async with storage.open(secret=secret) as store:
            await store.write("a", b"x")
            assert await listed(store) == {"a": 1}
    async with storage.open(secret=principal | {"clientSecret": "wrong"}) as store:
        assert "AADSTS7000215" in (await refusal(listed(store))).message


@on("azure")
async def test_failures_name_their_cause_and_not_the_sas(storage):
    token = storage.server.sas_token("work", "r")
    nowhere = {"azure_storage_endpoint": f"https://127.0.0.1:{free_ports(1)[0]}"}
    for change, cause in [
        ({}, "403 AuthorizationPermissionMismatch"),
        (nowhere, "connection was refused"),
        ({"cloud_ca_file": None}, "certificate is not trusted"),
    ]:
        async with storage.open(
            secret={"sasToken": token}, settings=storage.settings.model_copy(update=change)
        ) as store:
            message = (await refusal(store.write("a", b"x"))).message
        assert cause in message
        assert "sig=" not in message and parse_qs(token)["sig"][0] not in message


@on("azure", "google")
async def test_wrong_credentials_are_refused(storage):
    async with storage.open(secret={"accountKey": "d3Jvbmc=", "key.json": ServiceAccount().key_json}) as store:
        for call in (
            listed(store),
            store.size("a"),
            read(store, "a"),
            store.write("a", b""),
            store.write("a", stream(LARGE)),
        ):
            assert (await refusal(call)).reason == Reason.INVALID_CREDENTIALS


@pytest.mark.parametrize(
    ("storage", "secret", "complaint"),
    [
        ("azure", {}, "needs accountKey"),
        ("azure", {"accountKey": "no key"}, "accountKey is not"),
        ("azure", {"sasToken": "token"}, "sasToken must"),
        ("azure", None, "never sent to"),
        ("google", {}, "needs the key key.json"),
        ("google", {"key.json": json.dumps({"type": "external_account"})}, "not supported"),
        ("google", None, "never sent to"),
    ],
    indirect=["storage"],
)
async def test_unusable_credentials_are_refused_before_any_call(storage, secret, complaint):
    with pytest.raises(Problem, match=complaint):
        async with storage.open(secret=secret):
            pass
    assert not storage.server.calls


@on("azure", "google")
async def test_a_silent_service_is_given_up(storage, store, monkeypatch):
    monkeypatch.setattr(bucket, "_CALL_SECONDS", 0.05)
    monkeypatch.setattr(storage.server, "_serve", lambda _: asyncio.Event().wait())
    assert "did not answer in time" in (await refusal(store.size("a"))).message


@on("azure", "google")
@pytest.mark.parametrize("login", [None, '{"type": "external_account"}'])
async def test_the_user_s_other_cloud_settings_are_ignored(storage, tmp_path, monkeypatch, login):
    if login:
        (tmp_path / "login.json").write_text(login)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "login.json"))
    for name, value in {"ACCOUNT_NAME": "other", "ACCOUNT_KEY": "no key", "ENDPOINT": "http://127.0.0.1:9"}.items():
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
    async with storage.open() as store:
        await store.write("a", b"x")
    assert files_in(storage.folder) == {"a": b"x"}


@on("azure", "google")
async def test_an_endpoint_must_be_a_url(storage):
    endpoints = dict.fromkeys(("azure_storage_endpoint", "google_storage_endpoint"), "127.0.0.1:9")
    with pytest.raises(Problem, match="is not an http"):
        async with storage.open(settings=storage.settings.model_copy(update=endpoints)):
            pass


@on("google")
async def test_a_variable_that_the_library_trips_over_is_explained(storage, monkeypatch):
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT", "someone@example.com")
    with pytest.raises(Problem, match="unset them"):
        async with storage.open():
            pass


@on("azure", "google")
@pytest.mark.parametrize("name", ["folder", "missing"])
async def test_the_emulators_find_nothing_to_delete_at_a_folder_or_a_missing_name(storage, store, name):
    await store.write("folder/file", b"1")
    with pytest.raises(FileNotFoundError):
        await obstore.delete_async(store._objects, f"my/data/{name}")
    assert files_in(storage.folder) == {"folder/file": b"1"}
    await obstore.delete_async(store._objects, "my/data/folder/file")
    assert files_in(storage.folder) == {}
