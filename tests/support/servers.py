"""What the tests of the real servers share."""

import pytest

from tests.conftest import ROOT, SUPPORT

NEEDS_SERVERS = [
    pytest.mark.servers,
    pytest.mark.skipif(len(list(ROOT.glob(".engines/servers/*/installed"))) < 2, reason="run `make servers`"),
]


def planted(server, fault, **env):
    """A backend file. `fault` is a function of planted_servers/sitecustomize.py."""
    env["PYTHONPATH"] = str(SUPPORT / "planted_servers")
    return {"extends": server, "options": {"served_model_name": fault}, "env": env}
