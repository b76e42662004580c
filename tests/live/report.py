"""What a run found, short enough for a bug report, and without the account's names."""

import importlib.metadata
import platform
import textwrap

from poolkeeper.api.storage import StorageAddress
from poolkeeper.jobs.task import redact

_LONGEST_LINE = 300
_PUBLIC_SETTINGS = ("vmSize", "machineType", "region")


class Report:
    def __init__(self):
        self.failures = []
        self._sections = []

    def section_for(self, account, is_emulated):
        section = Section(account, is_emulated, self.failures)
        self._sections.append(section)
        return section

    def __str__(self):
        heading = f"poolkeeper {importlib.metadata.version('poolkeeper')}, Python {platform.python_version()}"
        return "\n".join([heading, *(line for section in self._sections for line in section.lines)])


class Section:
    """One account's results. Each is also printed whole as it comes."""

    def __init__(self, account, is_emulated, failures):
        self._backend = account.backend
        self._failures = failures
        self._private = _private_names(account)
        public = [value for name, value in account.settings.items() if name in _PUBLIC_SETTINGS]
        self.lines = [", ".join([account.backend, "emulated" if is_emulated else "live", *public, account.capacity])]

    def note(self, message):
        print(f"{self._backend}: {message}", flush=True)
        self.lines.append("  " + textwrap.shorten(redact(message, self._private), _LONGEST_LINE))

    def fail(self, message):
        self._failures.append(message)
        self.note(message)


def _private_names(account):
    names = [value for name, value in account.settings.items() if name not in _PUBLIC_SETTINGS]
    names += [*account.secret.values(), *(account.storage_secret or {}).values()]
    if account.storage_url:
        address = StorageAddress.of(account.storage_url)
        names += [account.storage_url, address.account, address.bucket]
    return tuple(names)
