"""Makes the private files of $POOLKEEPER_HOME. Each appears whole or not at all, so a full disk spoils none."""

import csv
import getpass
import io
import os
import secrets
import shutil
import stat
import tempfile
from pathlib import Path

from poolkeeper.home import Home
from poolkeeper.sandbox.certificates import Certificate, create_certificate
from poolkeeper.sandbox.programs import SandboxError

_CERTIFICATE_DAYS = 20 * 365
_OTHERS_MAY_ENTER = stat.S_IRWXG | stat.S_IRWXO


def make_private(home: Home) -> None:
    """Whoever can read the folder can run anything as its owner, so it must be closed to all others."""
    home.path.mkdir(0o700, parents=True, exist_ok=True)
    found = home.path.stat()
    advice = "set POOLKEEPER_HOME to a new folder"
    if found.st_uid != os.getuid():
        raise SandboxError(f"{home.path} belongs to another user; {advice}")
    if any(home.path.iterdir()) and not home.control_plane.exists():
        raise SandboxError(f"{home.path} holds other files; {advice}")
    if found.st_mode & _OTHERS_MAY_ENTER:
        home.path.chmod(0o700)
    for folder in (home.control_plane, home.logs):
        folder.mkdir(0o700, exist_ok=True)


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.draft")
    draft.touch(mode=0o600)
    with draft.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def link_kubectl(home: Home, programs: Path) -> None:
    """For manifests, and for whatever else has no command of ours."""
    link = home.path / "bin/kubectl"
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(programs / "kubectl")


def certificate_of(home: Home) -> Certificate:
    """The certificate is kept, so that a program which waits for a job can go on after `down` and `up`."""
    folder = home.control_plane / "tls"
    if not folder.exists():
        draft = tempfile.mkdtemp(dir=home.control_plane)
        try:
            create_certificate(Path(draft), days=_CERTIFICATE_DAYS)
            os.rename(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return Certificate.in_folder(folder)


def token_file_of(home: Home) -> Path:
    """The API server's list of tokens. Its one row makes this user, by their login name, the admin."""
    file = home.control_plane / "tokens.csv"
    if not file.exists():
        row = io.StringIO()
        csv.writer(row).writerow([secrets.token_urlsafe(), getpass.getuser(), os.getuid(), "system:masters"])
        write_whole(file, row.getvalue())
    return file


def token_of(home: Home) -> str:
    return token_file_of(home).read_text().partition(",")[0]
