"""Secrets and rows that a log has in another form than the one in which matrix knows them."""

import base64

import pytest

from runners.privacy.redactor import redact_message

SECRET = "Zq7c1e0b9d44aa0193"


@pytest.mark.parametrize("user", ["", "a:", "me:", "you:"])
def test_a_value_is_blanked_in_base64(monkeypatch, user):
    monkeypatch.setenv("WEATHER", SECRET)
    encoded = base64.b64encode(f"{user}{SECRET}\n".encode()).decode()
    before, after = redact_message(encoded).split("[redacted]")
    assert len(base64.b64decode(before)) <= len(user) + 2
    assert len(after) <= 4


def test_a_short_password_is_blanked_as_a_word_of_its_own(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "q7zx")
    monkeypatch.setenv("DOOR_KEY", "4815")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True")
    blanked = redact_message("with q7zx and 4815. True: 0.4815, 48150")
    assert blanked == "with [redacted] and [redacted]. True: 0.4815, 48150"
