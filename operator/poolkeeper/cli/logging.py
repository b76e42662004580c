"""Sets up the operator's logs: plain or JSON, one line a record, with the object that the record is about."""

import logging

from pythonjsonlogger.json import JsonFormatter

from poolkeeper.cli.text import printable
from poolkeeper.settings import Settings

# Below these levels the libraries log whole requests, variables and all, or every watch event.
_LIBRARY_LEVELS = {
    "azure": logging.ERROR,
    "google": logging.WARNING,
    "grpc": logging.WARNING,
    "kopf": logging.WARNING,
    "kubernetes": logging.CRITICAL,
    "urllib3": logging.WARNING,
}


class _OneLineFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def configure(settings: Settings, subject: str = "operator") -> None:
    """`subject` stands in the records that are about no object."""
    defaults = {"object": subject}
    handler = logging.StreamHandler()
    fields = "%(asctime)s %(levelname)s %(object)s %(message)s"
    if settings.log_format == "json":
        renamed = {"asctime": "time", "levelname": "level"}
        handler.setFormatter(JsonFormatter(fields, rename_fields=renamed, defaults=defaults))
    else:
        handler.setFormatter(_OneLineFormatter(fields, defaults=defaults))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("poolkeeper").setLevel(settings.log_level.upper())
    for name, level in _LIBRARY_LEVELS.items():
        logging.getLogger(name).setLevel(level)
