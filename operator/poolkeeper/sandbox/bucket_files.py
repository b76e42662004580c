"""The FUSE server of one bucket mount. It prints a line once it is serving, and exits when its stdin closes."""

import errno
import json
import os
import shutil
import stat
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

import mfusepy

from poolkeeper.sandbox.bucket_mounts import MountRules


class BucketFiles(mfusepy.Operations):  # type: ignore[misc]
    """A file system that shows a bucket's folder as blobfuse or gcsfuse would. It has no links.

    A file that is being written is a draft on the node's disk, and is uploaded to the bucket in one piece.
    """

    use_ns = True

    def __init__(self, bucket: Path, node_disk: Path, rules: MountRules) -> None:
        self._bucket = bucket
        self._node_disk = node_disk
        self._rules = rules
        self._drafts: dict[str, Path] = {}
        self._handles: Counter[Path] = Counter()
        self._draft_of_handle: dict[int, Path] = {}
        # The attribute cache: each file's last known status, and when that entry expires.
        self._stat_cache: dict[str, tuple[os.stat_result, float]] = {}

    def _in_bucket(self, path: str) -> Path:
        return self._bucket / path.lstrip("/")

    def _current(self, path: str) -> Path:
        return self._drafts.get(path) or self._in_bucket(path)

    def _stat(self, path: str) -> os.stat_result:
        if path in self._drafts:
            return self._drafts[path].stat()
        if path not in self._stat_cache or self._stat_cache[path][1] <= time.monotonic():
            self._stat_cache[path] = (self._in_bucket(path).stat(), time.monotonic() + self._rules.file_seconds)
        return self._stat_cache[path][0]

    def _invalidate(self, *paths: str) -> None:
        """Drop these paths and all below them from the cache, since a node sees its own changes at once."""
        below = tuple(f"{path}/" for path in paths)
        self._stat_cache = {path: entry for path, entry in self._stat_cache.items() if not f"{path}/".startswith(below)}

    def init(self, path: str) -> None:
        print("serving", flush=True)

    def getattr(self, path: str, handle: Any = None) -> dict[str, int]:
        found = self._stat(path)
        mode = stat.S_IFMT(found.st_mode) | 0o777
        times = dict.fromkeys(("st_atime", "st_mtime", "st_ctime"), found.st_mtime_ns)
        return {"st_mode": mode, "st_nlink": 1, "st_size": found.st_size, **times}

    def readdir(self, path: str, handle: Any) -> list[str]:
        drafts = {os.path.basename(draft) for draft in self._drafts if os.path.dirname(draft) == path}
        return [".", "..", *drafts.union(os.listdir(self._in_bucket(path)))]

    def mkdir(self, path: str, mode: int) -> None:
        self._in_bucket(path).mkdir()

    def rmdir(self, path: str) -> None:
        self._invalidate(path)
        self._in_bucket(path).rmdir()

    def unlink(self, path: str) -> None:
        self._invalidate(path)
        had_draft = self._drafts.pop(path, None) is not None
        self._in_bucket(path).unlink(missing_ok=had_draft)

    def rename(self, old: str, new: str) -> None:
        source = self._in_bucket(old)
        limit = self._rules.most_files_in_renamed_folder
        if limit is not None and source.is_dir() and sum(1 for _ in source.rglob("*")) > limit:
            raise OSError(errno.EMFILE, "too many files in the folder")
        if old in self._drafts:
            self._publish(old)
            self._drafts[new] = self._drafts.pop(old)
        self._invalidate(old, new)
        source.rename(self._in_bucket(new))

    def link(self, *paths: str) -> None:
        raise OSError(errno.ENOTSUP, "a bucket has no links")

    def chmod(self, path: str, mode: int) -> None:
        """A mount accepts and ignores a change of mode, as it does changes of owner and times."""

    def chown(self, path: str, user: int, group: int) -> None:
        pass

    def utimens(self, path: str, times: Any = None) -> None:
        pass

    def create(self, path: str, mode: int, info: Any) -> None:
        self.open(path, info, is_new=True)

    def open(self, path: str, info: Any, is_new: bool = False) -> None:
        if is_new or info.flags & (os.O_WRONLY | os.O_RDWR):
            draft = self._draft(path, is_empty=is_new or bool(info.flags & os.O_TRUNC))
            info.fh = os.open(draft, os.O_RDWR)
            self._handles[draft] += 1
            self._draft_of_handle[info.fh] = draft
        else:
            info.fh = os.open(self._current(path), os.O_RDONLY)
        info.keep_cache = self._rules.file_seconds > 0
        info.direct_io = self._rules.file_seconds == 0

    def _draft(self, path: str, is_empty: bool) -> Path:
        if path not in self._drafts:
            draft = Path(tempfile.mkdtemp(dir=self._node_disk), "draft")
            draft.write_bytes(b"" if is_empty else self._in_bucket(path).read_bytes())
            self._drafts[path] = draft
        elif is_empty:
            os.truncate(self._drafts[path], 0)
        return self._drafts[path]

    def read(self, path: str, size: int, offset: int, info: Any) -> bytes:
        return os.pread(info.fh, size, offset)

    def write(self, path: str, data: bytes, offset: int, info: Any) -> int:
        return os.pwrite(info.fh, data, offset)

    def truncate(self, path: str, length: int, info: Any = None) -> None:
        self._invalidate(path)
        os.truncate(self._current(path), length)

    def fsync(self, path: str, data_only: int, info: Any) -> None:
        if self._rules.fsync_publishes:
            self.flush(path, info)

    def flush(self, path: str, info: Any) -> None:
        if info.fh in self._draft_of_handle and path in self._drafts:
            self._publish(path)

    def _publish(self, path: str) -> None:
        self._invalidate(path)
        upload = self._drafts[path].with_name("upload")
        shutil.copyfile(self._drafts[path], upload)
        shutil.move(upload, self._in_bucket(path))

    def release(self, path: str, info: Any) -> None:
        os.close(info.fh)
        if draft := self._draft_of_handle.pop(info.fh, None):
            self._handles[draft] -= 1
            if not self._handles[draft] and self._drafts.get(path) == draft:
                del self._drafts[path]


def _exit_when_input_closes() -> None:
    sys.stdin.read()
    os._exit(0)


def main() -> None:
    bucket, folder = map(Path, sys.argv[1:3])
    rules = MountRules(*json.loads(sys.argv[3]))
    (folder / "mount").mkdir()
    threading.Thread(target=_exit_when_input_closes, daemon=True).start()
    mfusepy.FUSE(
        BucketFiles(bucket, folder, rules),
        str(folder / "mount"),
        raw_fi=True,
        foreground=True,
        nothreads=True,
        attr_timeout=rules.file_seconds,
        entry_timeout=rules.file_seconds,
        negative_timeout=rules.missing_seconds,
    )


if __name__ == "__main__":
    main()
