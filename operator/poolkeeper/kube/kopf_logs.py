"""Filters out two kinds of log record that kopf causes, and that nobody can act on."""

import logging
import traceback
from pathlib import Path

import kopf

_KOPF_WATCHES = str(Path(kopf.__file__).parent / "_cogs/clients/watching.py")


def drop_noise() -> None:
    logging.getLogger("asyncio").addFilter(_is_not_about_an_open_watch)
    logging.getLogger("kopf._cogs.clients.watching").addFilter(_is_not_a_refused_watch)


def _is_not_about_an_open_watch(record: logging.LogRecord) -> bool:
    """A watcher that is cancelled between two events leaves two nested generators open, which kopf never closes.

    Python closes both at once as it exits, and the outer one fails if the inner one goes first.
    """
    error = record.exc_info[1] if record.exc_info else None
    if not isinstance(error, RuntimeError) or "generator" not in str(error):
        return True
    return all(frame.f_code.co_filename != _KOPF_WATCHES for frame, _ in traceback.walk_tb(error.__traceback__))


def _is_not_a_refused_watch(record: logging.LogRecord) -> bool:
    """kopf would log every retry. The sweep says once which namespace may not be read."""
    return "APIForbiddenError" not in record.getMessage()
