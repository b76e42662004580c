import asyncio
import os
import random
import shutil

import pytest

from poolkeeper.api.conditions import Problem
from poolkeeper.client import CopyTotals
from poolkeeper.client.copying import CopyRequest
from tests.support.stores import ODD_NAMES, files_in, lay

LARGE = random.Random(0).randbytes(9 * 2**20)


def on(*backends):
    return pytest.mark.parametrize("storage", backends, indirect=True)


def edit_keeping_size_and_time(file):
    before, content = file.stat(), file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("./a:b", "p:", CopyRequest("p", "", "./a:b", is_upload=True)),
        ("my.pool:a:b", "Run_1:x", CopyRequest("my.pool", "a:b", "Run_1:x", is_upload=False)),
        ("../up", "p:/x", CopyRequest("p", "/x", "../up", is_upload=True)),
    ],
)
def test_a_colon_names_a_pool_as_it_names_a_host_for_scp(source, target, expected):
    assert CopyRequest.of(source, target) == expected


@pytest.mark.parametrize(
    ("source", "target", "complaint"),
    [
        ("a", "b", "one local path"),
        ("a:b", "p:", "write ./ before"),
        ("", "p:", "one local path"),
        ("a", "p:x/../../y", "may not hold"),
        ("p:..", "a", "may not hold"),
        ("a", "gs://bucket", "is a URL"),
    ],
)
def test_unclear_requests_are_refused(source, target, complaint):
    with pytest.raises(Problem, match=complaint):
        CopyRequest.of(source, target)


async def test_a_folder_goes_there_and_back(storage, here, cp):
    files = {name: name.encode() for name in ODD_NAMES} | {"empty": b"", "a/b/large": LARGE}
    lay(here / "in", files)
    totals = await cp("in", "p:x/y")
    assert (totals.copied_files, totals.copied_bytes) == (len(files), sum(map(len, files.values())))
    assert files_in(storage.folder / "x/y") == files
    (storage.folder / "x/y/hollow").mkdir()
    await cp("p:x/y/", "new/out")
    assert files_in(here / "new/out") == files
    assert (await cp("p:x/y/hollow", "out")).copied_files == 0


async def test_a_file_takes_the_target_s_name_unless_that_is_a_folder(storage, here, cp):
    lay(here, {"f": b"1"})
    for target in ("p:", "p:renamed", "p:new/", "p:/other/g", "p:other", "p:dot/."):
        await cp("f", target)
    assert set(files_in(storage.folder)) == {"f", "renamed", "new/f", "other/g", "other/f", "dot/f"}
    for target in (".", "h", "new/", "other/i", "other"):
        await cp("p:other/g", target)
    assert set(files_in(here)) == {"f", "g", "h", "new/g", "other/i", "other/g"}


async def test_mistaken_paths_are_named(storage, here, cp):
    lay(here, {"d/f": b"1"})
    lay(storage.folder, {"d/f": b"1"})
    os.mkfifo(here / "pipe")
    for source, target, complaint in [
        ("none", "p:", "none does not exist"),
        ("p:none", ".", "none does not exist"),
        ("d/f/", "p:", "is a file, not a folder"),
        ("d", "p:d/f", "is a file, not a folder"),
        ("d/f", "p:d/f/", "is a file, not a folder"),
        ("p:d", "d/f", "is a file, not a folder"),
        ("pipe", "p:", "neither a file nor a folder"),
        ("p:d/f", "pipe", "is not a file"),
    ]:
        with pytest.raises(Problem, match=complaint):
            await cp(source, target)


async def test_only_what_differs_is_copied_again(storage, here, cp, tmp_path):
    lay(here, {"same": b"1", "small": b"2", "large": LARGE})
    await cp(".", "p:")
    for source, target, folder in ((".", "p:", here), ("p:", ".", storage.folder)):
        for forgets in (False, True):
            if forgets:
                shutil.rmtree(tmp_path / "cache")
            assert (await cp(source, target)).skipped_files == 3
            for name in ("small", "large"):
                edit_keeping_size_and_time(folder / name)
            if forgets:
                shutil.rmtree(tmp_path / "cache")
            totals = await cp(source, target)
            assert (totals.copied_files, totals.skipped_files) == (2, 1)
            assert files_in(here) == files_in(storage.folder)


@on("azure", "google")
async def test_an_object_that_was_copied_is_skipped_unread(here, cp, store, monkeypatch):
    lay(here, {"small": b"1", "large": LARGE})
    await cp(".", "p:")
    monkeypatch.setattr(store, "read", lambda *_, **__: pytest.fail("it was read"))
    assert (await cp(".", "p:")).skipped_files == (await cp("p:", ".")).skipped_files == 2


@on("local")
async def test_a_broken_cache_only_costs_time(here, cp, tmp_path):
    lay(tmp_path, {"cache/poolkeeper/cp.sqlite": b"no database" * 100, "here/f": b"1"})
    assert [(await cp("f", "p:")).copied_files for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("changes", [False, True])
async def test_an_interrupted_download_goes_on_in_mid_file(storage, store, here, cp, monkeypatch, changes):
    lay(storage.folder, {"large": LARGE})
    read = store.read

    async def read_until_interrupted(*arguments, **options):
        yield await anext(read(*arguments, **options))
        download.cancel()
        await asyncio.Event().wait()

    with monkeypatch.context() as patch, pytest.raises(asyncio.CancelledError):
        patch.setattr(store, "read", read_until_interrupted)
        await (download := asyncio.create_task(cp("p:", ".")))
    [(name, kept)] = files_in(here).items()
    assert name != "large" and kept
    if changes:
        lay(storage.folder, {"large": LARGE[::-1]})
    assert (await cp("p:", ".")).copied_bytes == len(LARGE) - (0 if changes else len(kept))
    assert files_in(here) == files_in(storage.folder)


async def test_the_storage_s_own_folder_is_copied_only_by_name(storage, here, cp):
    lay(storage.folder, {".poolkeeper/logs/0": b"1", "a/.poolkeeper/b": b"2"})
    await cp("p:", "all")
    await cp("p:.poolkeeper", "own")
    assert set(files_in(here)) == {"all/a/.poolkeeper/b", "own/logs/0"}
    lay(here, {"up/.poolkeeper/logs/0": b"other"})
    assert (await cp("up", "p:")).copied_files == 0


async def test_links_are_followed_and_bad_ones_are_named(storage, here, cp):
    lay(here, {"in/f": b"1", "elsewhere/g": b"2"})
    for name, target in {"file": "../elsewhere/g", "folder": "../elsewhere", "loop": ".", "dangling": "none"}.items():
        (here / "in" / name).symlink_to(target)
    with pytest.raises(Problem) as raised:
        await cp("in", "p:")
    assert "loop is a link to a folder" in str(raised.value) and "dangling does not exist" in str(raised.value)
    await cp("in/file", "p:named/")
    assert files_in(storage.folder) == {"f": b"1", "file": b"2", "folder/g": b"2", "named/file": b"2"}


async def test_no_name_leads_out_of_a_local_target(storage, here, cp):
    lay(storage.folder, {"link/f": b"1", "fine": b"2"})
    lay(here, {"elsewhere/kept": b"", "out/kept": b""})
    (here / "out/link").symlink_to("../elsewhere")
    with pytest.raises(Problem, match="through a link out of"):
        await cp("p:", "out")
    assert os.listdir(here / "elsewhere") == ["kept"] and (here / "out/fine").exists()


@on("azure", "google")
async def test_an_object_named_with_dots_is_refused(storage, here, cp, monkeypatch):
    lay(storage.folder, {"f": b"1"})
    buckets = storage.server._buckets
    stored = buckets.find("work", "my/data/f")
    monkeypatch.setattr(buckets, "page", lambda *_: [type(stored)("my/data/../escaped", stored.file, stored.status)])
    with pytest.raises(Problem, match=r"my/data/\.\./escaped.*rename it"):
        await cp("p:", "out")
    assert not files_in(here)


@on("azure", "google")
async def test_a_name_that_no_bucket_takes_fails_alone(storage, here, cp):
    lay(here, {"fine": b"1", "two\nlines": b"2", os.fsdecode(b"\xff"): b"3"})
    totals = CopyTotals()
    with pytest.raises(Problem, match="must be UTF-8 without control"):
        await cp(".", "p:", totals)
    assert totals.failed_files == 2 and set(files_in(storage.folder)) == {"fine"}


@on("local")
async def test_a_local_pool_keeps_modes_and_its_bounds(storage, here, cp):
    lay(here, {"run.sh": b"1"})
    (here / "run.sh").chmod(0o755)
    await cp("run.sh", "p:")
    assert os.access(storage.folder / "run.sh", os.X_OK)
    (storage.folder / "link").symlink_to(here)
    for source, target in (("p:link/run.sh", "out"), ("run.sh", "p:link/new")):
        with pytest.raises(Problem, match="through a link out of"):
            await cp(source, target)
    with pytest.raises(Problem, match="into itself"):
        await cp(str(storage.folder.parent), "p:x")
