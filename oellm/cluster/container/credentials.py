"""Keeps the tokens and passwords of the environment out of the scripts, images and logs that others may read."""

from __future__ import annotations

import os
import re

from oellm.errors import UserError

_SECRET_ENDINGS = ("TOKEN", "KEY", "SECRET", "PASSWORD")  # Of a variable's name.
_SHORTEST_SECRET = 8  # A shorter value would be found in any text by chance.
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")


def _secrets() -> dict[str, str]:
    """Map each secret in the environment to the variable that holds it."""
    found: dict[str, str] = {}
    for name, value in os.environ.items():
        if name.upper().endswith(_SECRET_ENDINGS) and not value.startswith("/"):  # The path of a key is no secret.
            secrets = [value]
        else:
            secrets = [login.partition(":")[2] for login in _URL_LOGIN.findall(value)]
        found |= {secret: name for secret in secrets if len(secret) >= _SHORTEST_SECRET}
    return found


def redact(text: str) -> str:
    """Hide the secrets in the output of another program."""
    for secret in sorted(_secrets(), key=len, reverse=True):
        text = text.replace(secret, "****")
    return _URL_LOGIN.sub("****", text)


def require_no_secret(script: str) -> str:
    for secret, name in _secrets().items():
        if secret in script:
            raise UserError(
                f"The batch script would hold the secret in {name}, for others to read. "
                "Leave it out of the options: a job inherits your environment."
            )
    return script


def has_login(url: str) -> bool:
    return bool(_URL_LOGIN.search(url))
