import subprocess
import sys

import pytest

# Raising the audit event alone shows that the guard is in place, and opens no socket.
RAISE_EVENT = "import sys; sys.audit('socket.connect', None, ('{}', 443))"


@pytest.mark.parametrize(("host", "refused"), [("example.invalid", True), ("127.0.0.1", False)])
def test_child_interpreters_are_guarded(guard_report, host, refused):
    child = subprocess.run([sys.executable, "-c", RAISE_EVENT.format(host)], capture_output=True, check=False)
    report = guard_report.read_text()
    guard_report.write_text("")
    assert (child.returncode != 0, host in report) == (refused, refused)
