"""Exchanges JSON with a server. It follows no redirect and uses no proxy, so the key goes nowhere else."""

import copy
import http.client
import json
import os
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from runners.declared.commands import KEY_VARIABLE
from runners.errors import UsageError
from runners.privacy.secrets.patterns import BLANK


class Unreachable(UsageError):
    """The connection was refused, or it broke."""


class Refused(UsageError):
    """The server answered with an error."""


class Client:
    def __init__(self, url: str, timeout: float) -> None:
        self._url = urlsplit(url)
        self._timeout = timeout
        self._headers = {"Content-Type": "application/json"}
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise UsageError(f"{KEY_VARIABLE} has a character that HTTP cannot carry. Set it again.")
            self._headers["Authorization"] = f"Bearer {key}"

    def with_key(self, key: str) -> "Client":
        other = copy.copy(self)
        other._headers = self._headers | {"Authorization": f"Bearer {key}"}
        return other

    def is_ready(self) -> bool:
        """A server says 503 while it loads. Any other refusal is left for the first real request to show."""
        try:
            return self._exchange("/health", None, min(self._timeout, 30))[0] != 503
        except (OSError, http.client.HTTPException):
            return False

    def ask(self, path: str, body: dict[str, Any] | None = None, is_json: bool = True) -> Any:
        """A POST, or with no body a GET."""
        try:
            status, reply = self._exchange(path, body, self._timeout)
        except TimeoutError:
            raise UsageError(
                f"the server stalled: no answer to {path} in {self._timeout:g} s. "
                "If it is only slow, raise server_timeout in the backend file."
            ) from None
        except (OSError, http.client.HTTPException) as error:
            raise Unreachable(f"the connection to the server failed at {path}: {excerpt(error)}") from None
        if status in (401, 403):
            raise UsageError(f"the server refused {path} with HTTP {status}. Put its key in {KEY_VARIABLE}.")
        if status != 200:
            raise Refused(f"the server answered {path} with HTTP {status}: {excerpt(reply)}")
        try:
            return json.loads(reply or "null") if is_json else reply
        except ValueError:
            raise UsageError(f"the server's answer to {path} is not whole JSON: {excerpt(reply)}") from None

    def _exchange(self, path: str, body: dict[str, Any] | None, timeout: float) -> tuple[int, str]:
        kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        # An OpenAI client's base URL ends in /v1, and our paths start from the root.
        path = self._url.path.rstrip("/").removesuffix("/v1") + path
        with closing(kind(self._url.netloc, timeout=timeout)) as connection:
            payload = None if body is None else json.dumps(body).encode()
            connection.request("POST" if payload else "GET", path, payload, self._headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")


def without_secrets(text: str) -> str:
    """The driver blanks every other secret, but passes over a key that is short."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    return text.replace(key, BLANK) if key else text


def excerpt(said: object) -> str:
    """Secrets go before the cut, which could leave half of one."""
    return " ".join(without_secrets(str(said)).split())[:200]
