"""Keeps the environment's tokens out of results and reports."""

import os
import re
from collections.abc import Mapping

_SECRET_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASSW|CREDENTIAL|(^|_)(API_?)?KEY(_|$)|AUTH", re.IGNORECASE)
_SHORTEST_SECRET = 6  # shorter values, such as "true", would blank out ordinary words


def redact(text: str, more_variables: Mapping[str, str] | None = None) -> str:
    if not text:
        return text
    variables = [*os.environ.items(), *(more_variables or {}).items()]
    secrets = {
        value for name, value in variables if len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name)
    }
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "[redacted]")
    return text
