import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from runners.execute.cache import Cache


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
