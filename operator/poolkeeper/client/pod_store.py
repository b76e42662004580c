"""Reads and writes files in a pod, through shell commands that run there."""

import posixpath
import re
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.kube.commands import CommandFailed, run_in_pod
from poolkeeper.kube.connection import Connection
from poolkeeper.storage.modes import PLAIN_MODE
from poolkeeper.storage.store import (
    DRAFT_PREFIX,
    Children,
    Entry,
    Store,
    changed_meanwhile,
    no_such_file,
    normal_path,
    raise_problem,
)

# Paths reach the scripts as arguments, never as shell text. No path holds two slashes in a row, so // ends an entry.
_END = b"//\n"
_PRELUDE = r"""
cd "$1" || exit; shift; umask 002
format='%s|%Y|%a|%i %y|%n//'
version() { stat -L -c '%s %i %y' "$1"; }
refuse() { echo "$1" >&2; exit 1; }
root=$(pwd -P) existing=$1
until [ -e "$existing" ] || [ "$existing" = . ]; do existing=${existing%/*}; done
case "$(readlink -f "$existing")/" in "${root%/}"/*) ;; *) refuse "it leads through a link out of the storage" ;; esac
"""
_ENTRY = '[ ! -f "$1" ] || stat -L -c "$format" "$1"'
_REMOVE = 'rm -f "$1"'
_IS_FOLDER = '[ ! -d "$1" ] || echo yes'
# The listing's last line, "end", shows that no output was lost.
_LIST = rf"""
[ ! -d "$1" ] || find -L "$1" \( -path "$2" -o -name '{DRAFT_PREFIX}*' \) -prune \
  -o -type f -exec stat -L -c "$format" {{}} + -o ! -type d -exec printf 'other|%s//\n' {{}} \; || exit
printf end
"""
_CHILDREN = rf"""
find -L "$1" -mindepth 1 -maxdepth 1 -name '{DRAFT_PREFIX}*' -prune -o -type d -exec stat -L -c 'folder|%n//' {{}} + \
  -o -type f -exec stat -L -c "$format" {{}} + -o -exec printf 'other|%s//\n' {{}} \; || exit
printf end
"""
_CHECK_VERSION = """
is_wanted() { [ -z "$2" ] || [ "$(version "$1")" = "$2" ] || refuse changed; }
[ -f "$1" ] || refuse absent
is_wanted "$@"
"""
_READ = _CHECK_VERSION + 'tail -c "+$3" "$1" && is_wanted "$@"'
_CHECKSUM = _CHECK_VERSION + 'sha256sum <"$1" && is_wanted "$@"'
_CHANGE_MODE = '! chmod "$2" "$1" 2>/dev/null || stat -L -c "$format" "$1"'
_WRITE = f"""
[ ! -d "$1" ] || refuse "a folder has that name"
mkdir -p "${{1%/*}}" && draft=$(mktemp "${{1%/*}}/{DRAFT_PREFIX}XXXXXX") || exit
trap 'rm -f "$draft"' EXIT
head -c "$2" >"$draft" && [ "$(stat -c %s "$draft")" = "$2" ] || refuse "not all of it arrived"
chmod "$3" "$draft" 2>/dev/null; mv -f "$draft" "$1" && version "$1"
"""


class PodStore(Store):
    """A `Store` for a folder in a running pod. `unlistable` is called for each file that a listing has to leave out."""

    def __init__(
        self,
        connection: Connection,
        pod_path: str,
        container: str,
        folder: str,
        label: str,
        *,
        unlistable: Callable[[Problem], None] = raise_problem,
    ) -> None:
        self._connection = connection
        self._pod_path = pod_path
        self._container = container
        self._folder = folder
        self._label = label
        self._unlistable = unlistable

    def url(self, path: str) -> str:
        return posixpath.join(self._label, path)

    async def _run(
        self, script: str, path: str, *arguments: str, stdin: AsyncIterable[bytes] | None = None
    ) -> AsyncGenerator[bytes]:
        # A surrogate stands for a byte that isn't UTF-8.
        if re.search("[\ud800-\udfff]", path):
            raise Problem(Reason.INVALID_SPEC, f"a name that is copied through a pod must be UTF-8: {path!r}")
        command = ["/bin/sh", "-c", _PRELUDE + script, "poolkeeper", self._folder, _relative(path), *arguments]
        try:
            async for content in run_in_pod(self._connection, self._pod_path, self._container, command, stdin):
                yield content
        except CommandFailed as failure:
            url = self.url(path)
            if failure.said == "absent":
                raise no_such_file(url) from None
            if failure.said == "changed":
                raise changed_meanwhile(url) from None
            raise Problem(Reason.STORAGE_UNUSABLE, f"{url}: {failure.said}") from None

    async def list(self, prefix: str = "", *, without: str | None = None) -> AsyncGenerator[Entry]:
        async for line in self._listing(_LIST, prefix, _relative(without) if without else ""):
            yield _entry(line)

    async def remove(self, path: str) -> None:
        async for _ in self._run(_REMOVE, path):
            pass

    async def children(self, folder: str) -> Children:
        children = Children()
        async for line in self._listing(_CHILDREN, folder):
            if line.startswith(b"folder|"):
                children.folders.add(line.removeprefix(b"folder|./").decode(errors="surrogateescape"))
            else:
                children.files.append(_entry(line))
        return children

    async def _listing(self, script: str, prefix: str, *arguments: str) -> AsyncGenerator[bytes]:
        pending = b""
        async for content in self._run(script, prefix, *arguments):
            *lines, pending = (pending + content).split(_END)
            for line in lines:
                if line.startswith(b"other|"):
                    url = self.url(line.removeprefix(b"other|./").decode(errors="replace"))
                    self._unlistable(Problem(Reason.STORAGE_UNUSABLE, f"{url} is a broken link, or is not a file"))
                else:
                    yield line
        if pending != b"end":
            raise Problem(Reason.STORAGE_UNUSABLE, f"the listing of {self.url(prefix)} was cut short")

    async def entry(self, path: str) -> Entry | None:
        line = await _read_all(self._run(_ENTRY, path))
        return _entry(line.removesuffix(_END)) if line else None

    async def is_folder(self, path: str) -> bool:
        return bool(await _read_all(self._run(_IS_FOLDER, path)))

    def read(self, path: str, start: int = 0, *, version: str | None = None) -> AsyncGenerator[bytes]:
        return self._run(_READ, path, version or "", str(start + 1))

    async def checksum(self, entry: Entry) -> str:
        """The file's SHA-256, computed in the pod so that the file need not cross the network."""
        line = await _read_all(self._run(_CHECKSUM, entry.path, entry.version))
        return line.decode().partition(" ")[0]

    async def change_mode(self, path: str, mode: int) -> Entry | None:
        line = await _read_all(self._run(_CHANGE_MODE, path, f"{mode:o}"))
        return _entry(line.removesuffix(_END)) if line else None

    async def write(
        self, path: str, content: bytes | AsyncIterable[bytes], *, size: int = 0, mode: int = PLAIN_MODE
    ) -> str:
        if isinstance(content, bytes):
            size = len(content)
            content = _as_stream(content)
        version = await _read_all(self._run(_WRITE, path, str(size), f"{mode & 0o775:o}", stdin=content))
        return version.decode().strip()


def _relative(path: str) -> str:
    """The path with ./ in front, so that no name is taken for an option."""
    return f"./{normal_path(path)}".removesuffix("/")


def _entry(line: bytes) -> Entry:
    size, modified, mode, stamp, name = line.decode(errors="surrogateescape").split("|", 4)
    return Entry(name.removeprefix("./"), int(size), float(modified), f"{size} {stamp}", int(mode, 8) & 0o777)


async def _as_stream(content: bytes) -> AsyncIterator[bytes]:
    yield content


async def _read_all(chunks: AsyncIterable[bytes]) -> bytes:
    return b"".join([content async for content in chunks])
