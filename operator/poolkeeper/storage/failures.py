"""Turns obstore's errors into `Problem`s.

An error's text holds URLs with SAS tokens, so only known parts of it are passed on.
"""

import contextlib
import os
import re
from collections.abc import Iterator

from obstore import exceptions

from poolkeeper.api.conditions import Problem, Reason
from poolkeeper.storage.store import changed_meanwhile, no_such_file

_STATUS = re.compile(r"status code: (\d{3})\b")
_CODE = re.compile(r"<Code>(\w{1,64})</Code>")
_REFUSED_NAME = re.compile(r'path: (".*")')
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")
_UNKNOWN_NETWORK_CAUSE = "the request to the storage service failed; check the network, and try again"
_NETWORK_CAUSES = {
    "certificate": "its certificate is not trusted",
    "dns error": "its host name is not known",
    "connection refused": "the connection was refused",
    "timed out": "it did not answer in time",
}


class PastTheEnd(Problem):
    """A read began at or after the end of the file."""


def _first_group(pattern: re.Pattern[str], text: str) -> str:
    found = pattern.search(text)
    return found[1] if found else ""


def explain(error: Exception, verb: str, url: str) -> Problem:
    text = str(error)
    failed = f"can't {verb} {url}"
    status = int(_first_group(_STATUS, text) or 0)
    code = _first_group(_CODE, text)
    answer = f"{status} {code}".strip()
    if code in _NO_BUCKET or (status == 404 and verb != "read"):
        return Problem(Reason.STORAGE_UNUSABLE, f"{failed}: its bucket or container does not exist ({answer})")
    if isinstance(error, FileNotFoundError):
        return no_such_file(url)
    if isinstance(error, exceptions.PreconditionError):
        return changed_meanwhile(url)
    if status in (401, 403):
        message = f"{failed}: the credentials were refused ({answer}); check them, and that they may {verb} there"
        return Problem(Reason.INVALID_CREDENTIALS, message)
    if status == 416:
        return PastTheEnd(Reason.STORAGE_UNUSABLE, f"{failed} past its end")
    if status:
        is_transient = status >= 500 or status in (408, 429)
        reason = Reason.CLOUD_UNAVAILABLE if is_transient else Reason.CLOUD_REJECTED
        return Problem(reason, f"{failed}: the service answered {answer}")
    if isinstance(error, exceptions.InvalidPathError):
        refused_name = _first_group(_REFUSED_NAME, text)
        name = f" ({refused_name})" if refused_name else ""
        message = f"{failed}: an object's name has an empty part, . or .., or a control character{name}; rename it"
        return Problem(Reason.STORAGE_UNUSABLE, message)
    clues = "timed out" if isinstance(error, TimeoutError) else text.lower()
    causes = (cause for clue, cause in _NETWORK_CAUSES.items() if clue in clues)
    return Problem(Reason.CLOUD_UNAVAILABLE, f"{failed}: {next(causes, _UNKNOWN_NETWORK_CAUSE)}")


@contextlib.contextmanager
def blame_environment_variables(prefix: str) -> Iterator[None]:
    """Turns obstore's failure to start into a `Problem` that names the environment variables with this prefix.

    obstore parses its cloud's variables even when it is handed all that it needs.
    """
    try:
        yield
    except exceptions.BaseError:
        names = ", ".join(sorted(name for name in os.environ if name.startswith(prefix))) or f"{prefix}*"
        message = f"the storage library can't start with the variables {names} as they are; unset them"
        raise Problem(Reason.STORAGE_UNUSABLE, message) from None
