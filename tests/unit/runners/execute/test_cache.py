import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from runners.execute.caching.cache import Cache, open_cache
from runners.launch.overlays import overlay


@pytest.fixture
def builds():
    return []


@pytest.fixture
def read(builds):
    def read_entry(cache, key):
        def build(folder):
            builds.append(key)
            (folder / "value").write_text(key * 1000)

        with cache.entry("test", key, build) as folder:
            assert (folder / "value").read_text() == key * 1000
            return folder

    return read_entry


def test_runs_at_once_build_an_entry_once(tmp_path, read, builds):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: read(Cache(tmp_path, 10**6), "a"), range(8)))
    assert builds == ["a"]


def test_a_damaged_entry_is_built_again_with_a_message(tmp_path, read, builds, caplog):
    (read(Cache(tmp_path, 10**6), "a") / "value").write_text("b" * 1000)
    read(Cache(tmp_path, 10**6), "a")
    assert builds == ["a", "a"]
    assert "damaged" in caplog.text


def test_a_failed_build_leaves_nothing(tmp_path, read, builds):
    def fail(folder):
        (folder / "value").write_text("half")
        raise OSError("no space")

    cache = Cache(tmp_path, 10**6)
    with pytest.raises(OSError, match="no space"), cache.entry("test", "a", fail):
        pass
    read(cache, "a")
    assert builds == ["a"]


def test_trim_evicts_the_oldest_entry_that_is_not_in_use(tmp_path, read):
    cache = Cache(tmp_path, 2500)
    folders = [read(cache, key) for key in "abc"]
    with cache.entry("test", "a", None):
        for age, folder in enumerate(folders):
            os.utime(folder, (age, age))
        cache.trim()
    assert [folder.exists() for folder in folders] == [True, False, True]


def test_trim_deletes_only_what_the_cache_made(tmp_path, read, write):
    cache = Cache(tmp_path / "cache", 0, overlays=tmp_path / "pip")
    entry = read(cache, "a")
    names = ".git", "runners", f"notes-{'a' * 24}-0", "a" * 24
    theirs = [write(f"{root}/{name}/file", "theirs") for root in ("cache", "pip") for name in names]
    cache.trim()
    assert not entry.exists()
    assert [file.read_text() for file in theirs] == ["theirs"] * 8
    assert {path.suffix for path in tmp_path.glob("*/*") if path.is_file()} == {".use", ".build"}


def test_trim_evicts_a_folder_of_pip_once_no_run_holds_it(tmp_path, monkeypatch, wheel_index):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with ExitStack() as holds:
        folder = overlay(Path(sys.executable), ["knob==1.0"], "", wheel_index({"1.0": "A = 1"}), holds)
        open_cache(0).trim()
        assert (folder / "knob.py").exists()
    open_cache(1).trim()
    assert (folder / "knob.py").exists()
    open_cache(0).trim()
    assert not folder.exists()
