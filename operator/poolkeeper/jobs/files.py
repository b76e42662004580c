"""Reads a job's `files` from the keys of a ConfigMap."""

import codecs
import gzip
import hashlib
import io
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from poolkeeper.api.conditions import Problem, Reason

# The files travel in a cloud's definition of the job, which holds 1 MB.
MAX_FILES_BYTES = 512 * 1024
MAX_FILES = 256
ARCHIVE_KEY = "files.tar.gz"
_MAX_PATH_BYTES = 255
# The files, and room for the headers of an archive that also lists its folders.
_MAX_ARCHIVE_BYTES = MAX_FILES_BYTES + MAX_FILES * 8192
_TOO_LARGE = f"files may come to {MAX_FILES_BYTES // 1024} KiB unpacked; put data on the storage with poolkeeper cp"


def digest_of(values: Mapping[str, bytes]) -> str:
    digest = hashlib.sha256()
    for key, content in sorted(values.items()):
        digest.update(f"{key}\0{len(content)}\0".encode() + content)
    return digest.hexdigest()[:32]


def read_files(values: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns the files' contents by path, from a ConfigMap's keys and values. Raises `Problem`."""
    files: dict[str, bytes] = {}
    for key, value in sorted(values.items()):
        for name, content in _files_in(key, value):
            if (path := _checked_path(name)) in files:
                raise _invalid(f"file {path} is there twice")
            files[path] = _as_unix_script(path, content)
    folders = {str(folder) for path in files for folder in PurePosixPath(path).parents}
    if both := folders & files.keys():
        raise _invalid(f"{min(both)} is both a file and a folder")
    if not 0 < len(files) <= MAX_FILES:
        raise _invalid(f"there are {len(files)} files; a job takes 1 to {MAX_FILES}")
    if sum(map(len, files.values())) > MAX_FILES_BYTES:
        raise _invalid(_TOO_LARGE)
    return files


def _files_in(key: str, value: bytes) -> Iterator[tuple[str, bytes]]:
    if key == ARCHIVE_KEY:
        yield from _unpack(value)
    else:
        # A ConfigMap's key can't hold a slash, so two dots stand for one.
        yield key.replace("..", "/"), value


def _invalid(message: str) -> Problem:
    return Problem(Reason.INVALID_FILES, message)


def _unpack(packed: bytes) -> Iterator[tuple[str, bytes]]:
    try:
        plain = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(_MAX_ARCHIVE_BYTES + 1)
        if len(plain) > _MAX_ARCHIVE_BYTES:
            raise _invalid(_TOO_LARGE)
        with tarfile.open(fileobj=io.BytesIO(plain), mode="r:") as archive:
            members = [member for member in archive if not member.isdir()]
            # A sparse file is larger than its archive.
            if sum(member.size for member in members) > _MAX_ARCHIVE_BYTES:
                raise _invalid(_TOO_LARGE)
            for member in members:
                if not member.isfile():
                    advice = "pack it with tar --dereference --hard-dereference"
                    raise _invalid(f"{member.name!r} in {ARCHIVE_KEY} is a link or a device; {advice}")
                # For each real file, macOS adds a file of attributes whose name starts with "._".
                if not PurePosixPath(member.name).name.startswith("._") and (file := archive.extractfile(member)):
                    yield member.name, file.read()
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        raise _invalid(f"{ARCHIVE_KEY} is not a gzipped tar archive: {error}") from None


def _checked_path(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise _invalid(f"file {name!r} would lie outside the working directory")
    if not name.isprintable() or len(str(path).encode()) > _MAX_PATH_BYTES:
        raise _invalid(f"the path {name[:60]!r} must be printable, and at most {_MAX_PATH_BYTES} bytes")
    return str(path)


def _as_unix_script(path: str, content: bytes) -> bytes:
    """Removes the byte order mark and CRLF line ends with which a script can't run. Other files stay as they are."""
    text = content.removeprefix(codecs.BOM_UTF8)
    is_script = text.startswith(b"#!") or path.endswith((".sh", ".bash"))
    if not is_script or b"\0" in text:
        return content
    first_line, _, _ = text.partition(b"\n")
    if first_line.endswith(b"\r"):
        return text.replace(b"\r\n", b"\n")
    return text
