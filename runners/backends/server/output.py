"""Reads a server's output: copies it to the rank's log, and keeps what a report should say of it."""

import re
from collections.abc import Collection, Iterable

from runners.backends.server.client import excerpt, without_secrets
from runners.backends.server.on_cpu.witness import ANNOUNCEMENT
from runners.backends.server.on_cpu.wrong_dtypes import INTERPRETED_BF16
from runners.privacy.secrets.patterns import BLANK

# It follows what the server puts before each line, such as the name of the process.
_EXCEPTION = re.compile(r"(?:^|\] |\) )((?:\w+\.)*\w*(?:Error|Exception)(?::.*)?)$")
# These only say that another process has gone, or is not up yet: SGLang calls its own port before it is open.
_OF_A_CONNECTION = re.compile(r"[\w.]*(Connection\w*|MaxRetry)Error\b")


class Output:
    def __init__(self, secrets: Collection[str] = ()) -> None:
        self._secrets = secrets
        self._last_line = ""
        self._is_in_traceback = False
        self.exceptions: list[str] = []
        self.stand_ins: dict[str, None] = {}
        self.has_interpreted_bf16 = False

    def follow(self, lines: Iterable[str]) -> None:
        """Servers print their settings as they start, a key among them."""
        for line in lines:
            for secret in self._secrets:
                line = line.replace(secret, BLANK)
            line = without_secrets(line).rstrip()
            print(f"server: {line}", flush=True)
            self._read(line)

    def _read(self, line: str) -> None:
        self._last_line = line.strip() or self._last_line
        self.has_interpreted_bf16 |= INTERPRETED_BF16 in line
        if announced := ANNOUNCEMENT.search(line):
            self.stand_ins[announced[1]] = None
        elif "Traceback (most recent call last)" in line:
            self._is_in_traceback = "WARNING" not in line  # it has got over that one
        elif self._is_in_traceback and (exception := _EXCEPTION.search(line)):
            if not _OF_A_CONNECTION.match(exception[1]):
                self.exceptions.append(exception[1])
            self._is_in_traceback = False

    @property
    def raised(self) -> str:
        """The first is a worker's own, and the later ones mostly say that the worker has gone."""
        if not self.exceptions:
            return ""
        return f"It raised {excerpt(self.exceptions[0]).rstrip('.')}"

    @property
    def last_words(self) -> str:
        return self.raised or (self._last_line and f"Its last line: {excerpt(self._last_line)}")
