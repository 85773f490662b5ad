"""What is blanked, and what must stay readable. No engine runs here."""

import subprocess
import sys

import pytest

from runners.privacy.private import delete_abandoned, keep, private_folder
from runners.privacy.secrets.declared import DeclaredValues, set_declared


@pytest.fixture(autouse=True)
def nothing_declared():
    set_declared(DeclaredValues())
    yield
    set_declared(DeclaredValues())


def test_a_private_folder_lasts_while_it_is_held_or_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # any run deletes abandoned folders
    killed = "with private_folder() as folder: print(folder, flush=True); import os; os.kill(os.getpid(), 9)"
    command = sys.executable, "-c", f"from runners.privacy.private import private_folder\n{killed}"
    abandoned = tmp_path / subprocess.run(command, capture_output=True, text=True).stdout.strip()
    assert abandoned.exists()
    assert abandoned.parent.stat().st_mode & 0o077 == 0
    with private_folder() as kept:
        keep(kept, tmp_path / "out")
    with private_folder() as held:
        delete_abandoned()
        assert [folder.exists() for folder in (abandoned, kept, held)] == [False, True, True]
    (tmp_path / "out").rename(tmp_path / "moved")
    delete_abandoned()
    assert [kept.exists(), held.exists()] == [False, False]
