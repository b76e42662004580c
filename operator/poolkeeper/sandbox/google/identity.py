"""The one service account that the emulator knows."""

import json
import secrets
import time

from cryptography.hazmat.primitives import serialization
from google.auth import jwt

from poolkeeper.sandbox.certificates import key_pem, new_key

EMAIL = "poolkeeper@sandbox.iam.gserviceaccount.com"
SCOPE = "https://www.googleapis.com/auth/cloud-platform"
MAX_TOKEN_SECONDS = 3600


class ServiceAccount:
    """A service account with a fresh key, which verifies the JWTs that clients sign with that key."""

    def __init__(self) -> None:
        key = new_key()
        key_id = secrets.token_hex(20)
        pem = key.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
        self._public_keys = {key_id: pem}
        self._expiries: dict[tuple[str, str], float] = {}
        self.key_json = json.dumps(
            {
                "type": "service_account",
                "project_id": "sandbox",
                "private_key_id": key_id,
                "private_key": key_pem(key).decode(),
                "client_email": EMAIL,
                "token_uri": "https://oauth2.googleapis.com/token",
                "universe_domain": "googleapis.com",
            }
        )

    def accepts(self, authorization: str, api: str) -> bool:
        if (authorization, api) not in self._expiries:
            self._expiries[authorization, api] = self._verified_expiry(authorization, api)
        return time.time() < self._expiries[authorization, api]

    def _verified_expiry(self, authorization: str, api: str) -> float:
        scheme, _, token = authorization.partition(" ")
        try:
            claims = jwt.decode(token, certs=self._public_keys)
        except (ValueError, TypeError):
            return 0
        for_api = SCOPE in str(claims.get("scope")).split() or claims.get("aud") == f"https://{api}.googleapis.com/"
        is_ours = claims.get("iss") == claims.get("sub") == EMAIL
        is_short_lived = claims["exp"] - claims["iat"] <= MAX_TOKEN_SECONDS
        if scheme == "Bearer" and for_api and is_ours and is_short_lived:
            return float(claims["exp"])
        return 0
