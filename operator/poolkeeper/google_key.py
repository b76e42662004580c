"""Loads Google credentials from a service-account key or a user's own login, without a network call."""

import json
import os
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from google.auth import crypt, jwt
from google.auth.credentials import Credentials
from google.oauth2 import credentials as user_credentials

SCOPE = "https://www.googleapis.com/auth/cloud-platform"
TOKEN_LIFETIME = timedelta(hours=1)
# A pattern, since URL parsers disagree about where the host of an odd URL ends.
GOOGLE_URL = re.compile(r"https://([a-z0-9-]+\.)+googleapis\.com(/[\w./-]*)?", re.ASCII)
OTHER_TYPES = (
    "authorized_user",
    "external_account",
    "external_account_authorized_user",
    "gdch_service_account",
    "impersonated_service_account",
)


class SelfSignedCredentials(Credentials):
    """Credentials that sign their own JWT, with no network call.

    google-auth's JWT credentials won't do, because they look up a regional access boundary in the background.
    """

    def __init__(self, signer: crypt.Signer, email: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._signer = signer
        self.service_account_email = email

    def refresh(self, request: object) -> None:
        now = datetime.now(UTC).replace(microsecond=0)
        expiry = now + TOKEN_LIFETIME
        claims = {
            "iss": self.service_account_email,
            "sub": self.service_account_email,
            "scope": SCOPE,
            "iat": int(now.timestamp()),
            "exp": int(expiry.timestamp()),
        }
        self.token = jwt.encode(self._signer, claims).decode()
        self.expiry = expiry.replace(tzinfo=None)  # google-auth compares it with naive UTC


def key_credentials(key_json: str) -> Credentials:
    """Raise ValueError for an unusable key. Messages end up in status and logs, so none quotes the key."""
    key = _parse(key_json)
    if key.get("type") in OTHER_TYPES:
        raise ValueError(f"credentials of type {key['type']} are not supported: use a service_account key")
    if key.get("type") != "service_account":
        raise ValueError("the key's type must be service_account")
    for field in ("client_email", "private_key", "private_key_id"):
        if not isinstance(key.get(field), str) or not key[field]:
            raise ValueError(f"the key has no {field}")
    if "token_uri" in key and not GOOGLE_URL.fullmatch(str(key["token_uri"])):
        raise ValueError("the key's token_uri must be an https URL under googleapis.com")
    if key.get("universe_domain", "googleapis.com") != "googleapis.com":
        raise ValueError("the key's universe_domain must be googleapis.com")
    try:
        signer = crypt.RSASigner.from_string(key["private_key"], key["private_key_id"])
        signer.sign(b"")  # other kinds of key load, and fail only here
    except Exception:  # the type depends on the crypto backend, and the text may quote the key
        raise ValueError("the key's private_key is not an unencrypted RSA key in PEM form") from None
    return SelfSignedCredentials(signer, key["client_email"])


def own_credentials() -> Credentials:
    """The login that gcloud has stored, or the key that the usual variable names. Raises ValueError without one.

    `google.auth.default` reads the same files, but without them it goes on to probe for a metadata server.
    """
    gcloud_folder = Path(os.environ.get("CLOUDSDK_CONFIG") or "~/.config/gcloud").expanduser()
    file = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or gcloud_folder / "application_default_credentials.json"
    try:
        text = Path(file).read_text()
    except OSError:
        raise ValueError(f"there is no Google login in {file}; run: gcloud auth application-default login") from None
    login = _parse(text)
    if login.get("type") == "authorized_user":
        credentials: Credentials = user_credentials.Credentials.from_authorized_user_info(login)
        return credentials
    return key_credentials(text)


def _parse(key_json: str) -> dict[str, Any]:
    try:
        key = json.loads(key_json)
    except (ValueError, RecursionError):
        raise ValueError("the key is not valid JSON") from None
    if not isinstance(key, dict):
        raise ValueError("the key must be a JSON object")
    return key
