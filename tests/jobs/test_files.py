import io
import tarfile

import pytest

from poolkeeper.api.conditions import Problem
from poolkeeper.jobs.files import ARCHIVE_KEY, MAX_FILES, MAX_FILES_BYTES, read_files


def archive(files, kind=tarfile.REGTYPE):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.type = len(content), kind
            tar.addfile(member, io.BytesIO(content))
    return {ARCHIVE_KEY: packed.getvalue()}


def test_keys_and_an_archive_make_one_tree():
    keys = {"run.sh": b"a", "lib..__init__.py": b"", "data.tar.gz": b"\0\xff"}
    packed = archive({"./lib/deep/é x.bin": b"\0\r\n", "./lib/._junk": b"attributes"})
    expected = {"run.sh": b"a", "lib/__init__.py": b"", "data.tar.gz": b"\0\xff", "lib/deep/é x.bin": b"\0\r\n"}
    assert read_files(keys | packed) == expected


@pytest.mark.parametrize(
    ("name", "saved", "laid"),
    [
        ("run", b"\xef\xbb\xbf#!/bin/sh\r\necho\r\n", b"#!/bin/sh\necho\n"),
        ("run.sh", b"echo\r\necho\r\n", b"echo\necho\n"),
        ("run.sh", b"#!/bin/sh\ncat <<E\nkept\r\nE\n", b"#!/bin/sh\ncat <<E\nkept\r\nE\n"),
        ("table.csv", b"\xef\xbb\xbfa\r\n", b"\xef\xbb\xbfa\r\n"),
        ("installer.sh", b"#!/bin/sh\r\n\0\r\n", b"#!/bin/sh\r\n\0\r\n"),
    ],
)
def test_only_a_script_from_windows_is_rewritten(name, saved, laid):
    assert read_files({name: saved}) == {name: laid}


def test_the_limit_itself_is_allowed():
    size = MAX_FILES_BYTES // MAX_FILES
    assert len(read_files(archive({f"folder/{number}": b"x" * size for number in range(MAX_FILES)}))) == MAX_FILES


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (archive({"../up": b""}), "outside the working directory"),
        (archive({"/etc/passwd": b""}), "outside the working directory"),
        (archive({"a\nb": b""}), "must be printable"),
        (archive({"link": b""}, tarfile.SYMTYPE), "is a link"),
        (archive({"bomb": bytes(50 << 20)}), "512 KiB unpacked"),
        ({"big": bytes(MAX_FILES_BYTES + 1)}, "512 KiB unpacked"),
        ({str(number): b"" for number in range(MAX_FILES + 1)}, "1 to 256"),
        ({}, "0 files"),
        ({"a": b"", "a..b": b""}, "a is both a file and a folder"),
        (archive({"a": b""}) | {"a": b""}, "there twice"),
        ({ARCHIVE_KEY: b"PK\3\4"}, "not a gzipped tar archive"),
        ({ARCHIVE_KEY: archive({"a": b"a"})[ARCHIVE_KEY][:-20]}, "not a gzipped tar archive"),
    ],
)
def test_what_cannot_be_laid_is_refused(values, message):
    with pytest.raises(Problem, match=message):
        read_files(values)
