"""When `cp` succeeds, the target has the source's bytes and run bits, on every kind of storage."""

import asyncio
import contextlib
import hashlib
import mmap
import os
import random
import shutil
import sqlite3

import pytest

from poolkeeper.api.conditions import Problem
from poolkeeper.client import CopyTotals, pod_store
from poolkeeper.storage import folder
from tests.support.stores import ODD_NAMES, files_in, lay

LARGE = random.Random(0).randbytes(2**20 + 1000)
SCRIPT = b"#!/bin/sh\necho hello\n"


def on(*backends):
    return pytest.mark.parametrize("storage", backends, indirect=True)


everywhere = on("azure", "google", "local", "pod")


@pytest.fixture(params=["upload", "download"])
def direction(request, storage, here, cp):
    """The source's folder, the target's, and a function that copies the one to the other."""
    if request.param == "upload":
        return here / "d", storage.folder / "d", lambda: cp("d", "p:d")
    return storage.folder / "d", here / "d", lambda: cp("p:d", "d")


@pytest.fixture
def one_tick(monkeypatch):
    """All happens within one tick of the file system's clock, and inodes tell nothing."""
    monkeypatch.setattr(folder, "_version", lambda status: str(status.st_size))
    monkeypatch.setattr(pod_store, "_PRELUDE", pod_store._PRELUDE.replace("%i %y", "tick"))


def executables_in(root):
    return {name for name in files_in(root) if (root / name).stat().st_mode & 0o100}


async def interrupt_download(store, cp, monkeypatch):
    read = store.read

    async def read_until_interrupted(*arguments, **options):
        yield (await anext(read(*arguments, **options)))[:100_000]
        download.cancel()
        await asyncio.Event().wait()

    with monkeypatch.context() as patch, pytest.raises(asyncio.CancelledError):
        patch.setattr(store, "read", read_until_interrupted)
        await (download := asyncio.create_task(cp("p:", ".")))


@everywhere
@pytest.mark.parametrize("changed_side", ["source", "target"])
async def test_folders_that_change_names_are_copied_again(direction, one_tick, changed_side):
    source, target, copy = direction
    lay(source, {"a/small": b"1", "b/small": b"2", "a/large": LARGE, "b/large": LARGE[::-1], "same": b"3"})
    await copy()
    root = source if changed_side == "source" else target
    for old, new in ("ac", "ba", "cb"):
        (root / old).rename(root / new)
    totals = await copy()
    assert files_in(target) == files_in(source)
    assert (totals.copied_files, totals.skipped_files) == (4, 1)


@everywhere
async def test_an_edit_that_moves_no_time_is_copied(storage, here, cp):
    """The kernel stamps a mapped file only at the first write to a page."""
    lay(here, {"array": b"0"})
    with (here / "array").open("r+b") as opened, mmap.mmap(opened.fileno(), 1) as mapped:
        for content in (b"1", b"2"):
            mapped[:] = content
            await cp(".", "p:")
            assert files_in(storage.folder) == {"array": content}


@on("local")
async def test_an_earlier_releases_copy_cache_skips_no_file(storage, here, cp, tmp_path):
    lay(here, {"f": b"new"})
    lay(storage.folder, {"f": b"old"})
    files = (here / "f", storage.folder / "f")
    times = [f"{file} 3-{file.stat().st_mtime_ns}-{file.stat().st_ctime_ns}" for file in files]
    row = [hashlib.sha256("\0".join(sorted(map(str, texts))).encode()).digest()[:16] for texts in (files, times)]
    (tmp_path / "cache/poolkeeper").mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(tmp_path / "cache/poolkeeper/copies.sqlite")) as database, database:
        database.execute("CREATE TABLE matches (files BLOB PRIMARY KEY, versions BLOB, noted TEXT)")
        database.execute("INSERT INTO matches VALUES (?, ?, date('now'))", row)
    await cp(".", "p:")
    assert files_in(storage.folder) == {"f": b"new"}


@everywhere
async def test_an_interrupted_download_is_not_joined_to_another_file(storage, store, here, cp, one_tick, monkeypatch):
    lay(storage.folder, {"large": LARGE})
    await interrupt_download(store, cp, monkeypatch)
    lay(storage.folder, {"large": LARGE[::-1]})
    totals = await cp("p:", ".")
    assert files_in(here) == {"large": LARGE[::-1]}
    assert totals.copied_bytes + totals.skipped_bytes == len(LARGE)


@on("azure", "local")
async def test_a_download_looks_at_each_name_in_the_target_once(storage, here, cp, monkeypatch):
    lay(storage.folder, {f"large-{number}": LARGE for number in range(20)})
    lay(here, {str(number): b"" for number in range(100)})
    scandir = os.scandir
    names_seen = []

    def counting_scandir(path):
        if path in (here, str(here)):
            names_seen.extend(os.listdir(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", counting_scandir)
    assert (await cp("p:", ".")).copied_files == 20
    assert len(names_seen) <= 120


@on("azure", "google")
async def test_a_file_costs_one_call_whether_it_is_copied_or_skipped(storage, here, cp):
    lay(here / "in", {str(number): b"x" for number in range(50)})
    for source, target in [("in", "p:d")] * 2 + [("p:d", "out")] * 2:
        storage.server.calls.clear()
        await cp(source, target)
        assert 50 <= storage.server.calls.total() <= 55


@everywhere
async def test_run_bits_go_there_and_back_also_when_nothing_else_changed(here, cp):
    files = {"script": SCRIPT, "no first line": b"echo", "data": b"1", "large": LARGE}
    lay(here / "in", files)
    for wanted in ({"script", "no first line", "large"}, {"data"}):
        for name in files:
            (here / "in" / name).chmod(0o755 if name in wanted else 0o644)
        for source, target in (("in", "p:d"), ("p:d", "out")):
            assert (await cp(source, target)).copied_files == 4
            assert (await cp(source, target)).skipped_files == 4
        assert executables_in(here / "out") == wanted


@on("azure", "google")
async def test_programs_that_came_through_a_mount_are_executable(storage, here, cp):
    lay(storage.folder, {"script": SCRIPT, "binary": b"\x7fELF" + LARGE, "table": b"# a comment", "empty": b""})
    lay(here / "earlier", files_in(storage.folder))
    for target in ("new", "earlier"):
        await cp("p:", target)
        assert executables_in(here / target) == {"script", "binary"}
    assert (await cp("new", "p:")).copied_files == 0
    # The storage says nothing about this bit, so the user's choice stands.
    (here / "new/table").chmod(0o755)
    assert (await cp("p:", "new")).copied_files == 0
    assert "table" in executables_in(here / "new")


@everywhere
async def test_files_that_have_left_the_storage_are_named_and_kept(storage, here, cp):
    lay(storage.folder, {"r/kept": b"1", "r/a/old": b"2", "r/deleted here too": b"3", "r2/f": b"4", "more/g": b"5"})
    lay(here, {"out/r/mine": b"6"})
    await cp("p:", "out")
    await cp("p:more", "out/r")
    shutil.rmtree(storage.folder / "r/a")
    for file in (storage.folder / "r/deleted here too", here / "out/r/deleted here too", storage.folder / "r2/f"):
        file.unlink()
    for _ in range(2):
        assert (await cp("p:r", "out/r")).no_longer_on_storage == ["out/r/a/old"]
    assert set(files_in(here / "out/r")) == {"kept", "a/old", "mine", "g"}
    lay(storage.folder, {"r/a/old": b"7"})
    assert (await cp("p:r", "out/r")).no_longer_on_storage == []


@everywhere
async def test_the_files_of_a_failed_try_are_fetched_by_name(storage, here, cp):
    files = {"1/core": b"1", "1/work/.hidden": b"2", "2/empty": b""}
    lay(storage.folder / ".poolkeeper/failed/job/3", files)
    lay(storage.folder / ".poolkeeper/failed/job/30", {"other": b"3"})
    await cp("p:.poolkeeper/failed/job/3", "try")
    assert files_in(here / "try") == files
    await cp("p:.poolkeeper", "all/.poolkeeper")
    assert (await cp("p:", "all")).no_longer_on_storage == []


@everywhere
@pytest.mark.parametrize("content", [b"small", LARGE], ids=["small", "large"])
async def test_a_download_that_ends_early_is_not_taken_for_whole(storage, store, here, cp, monkeypatch, content):
    lay(storage.folder, {"f": content})
    read = store.read

    async def read_short(*arguments, **options):
        yield (await anext(read(*arguments, **options)))[:3]

    async def read_small_short(entry):
        return entry, content[:3]

    monkeypatch.setattr(store, "read", read_short)
    monkeypatch.setattr(store, "read_whole", read_small_short, raising=False)
    with pytest.raises(Problem, match="bytes"):
        await cp("p:", ".")
    assert not (here / "f").exists()


@pytest.mark.parametrize(
    ("storage", "direction"), [("local", "upload"), ("google", "download"), ("pod", "download")], indirect=True
)
async def test_two_files_that_land_in_one_place_are_named(direction):
    """A link in the target does here what a disk that ignores case does to `A` and `a`."""
    source, target, copy = direction
    lay(source, {"a/differs": b"1", "b/differs": b"2", "a/same": b"3", "b/same": b"3"})
    (target / "a").mkdir(parents=True)
    (target / "b").symlink_to("a")
    with pytest.raises(Problem, match=r"differs.*one file") as raised:
        await copy()
    assert "/same" not in str(raised.value)


@everywhere
async def test_names_that_differ_in_case_are_fine_where_case_counts(direction):
    source, target, copy = direction
    lay(source, {"A": b"1", "a": b"2"})
    await copy()
    assert files_in(target) == files_in(source)


@on("pod")
async def test_a_pod_names_what_it_can_t_copy_and_copies_the_rest(storage, store, here, cp):
    files = {name: name.encode() for name in [*ODD_NAMES, "two\nlines", "back\\slash", "-n"]}
    lay(storage.folder, files)
    (storage.folder / "dangling").symlink_to("none")
    os.mkfifo(storage.folder / "pipe")
    totals = CopyTotals()
    store._unlistable = totals.fail
    with pytest.raises(Problem, match="dangling"):
        await cp("p:", ".", totals)
    assert totals.failed_files == 2 and files_in(here) == files
    for name in ("dangling", "pipe"):
        (storage.folder / name).unlink()
    assert (await cp("p:", ".")).skipped_files == len(files)


@on("pod")
async def test_a_pod_s_listing_that_is_cut_short_fails(storage, cp, monkeypatch):
    lay(storage.folder, {"a": b"1", "b": b"2"})
    run = pod_store.run_in_pod

    async def run_losing_output(*arguments):
        async for content in run(*arguments):
            yield b"".join(content.splitlines(keepends=True)[:1])

    monkeypatch.setattr(pod_store, "run_in_pod", run_losing_output)
    with pytest.raises(Problem, match="cut short"):
        await cp("p:", ".")


@on("local", "pod")
async def test_another_copy_s_unfinished_file_is_left_out(storage, here, cp):
    lay(storage.folder, {f"{folder.DRAFT_PREFIX}abcdef": b"half", "whole": b"1"})
    await cp("p:", ".")
    assert files_in(here) == {"whole": b"1"}
