"""The cache may lose anything, but it never gives a wrong value and never stops a run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nltsp import InputError
from nltsp.cache.entries import CacheFolder, users_cache
from nltsp.cache.keys import name_of
from tests.support.runs import ROOT, environment


def never():
    raise AssertionError("it was made again")


def test_a_value_is_made_once_for_each_key(cache):
    assert users_cache().kept(("a", 1), list) == [] == users_cache().kept(("a", 1), never)
    assert users_cache().kept(("a", 2), lambda: 5) == 5
    assert cache.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"right", b"wrong")),
        lambda path: shutil.copy(path.with_name(name_of("other")), path),
        lambda path: shutil.rmtree(path.parent),
    ],
)
def test_a_damaged_entry_is_made_again(cache, damage):
    users_cache().put("key", "right, as it was")
    users_cache().put("other", "wrong")
    damage(cache / name_of("key"))
    assert users_cache().kept("key", lambda: "anew") == "anew" == users_cache().kept("key", never)


def test_what_was_used_longest_ago_makes_room():
    cache, folder = CacheFolder(Path("cache"), 1 << 16), Path("cache")
    cache.put("favourite", bytes(1000))
    (folder / "notes.txt").write_text("a user's own")
    for number in range(300):
        cache.put(number, bytes(1000))
        os.utime(folder / name_of(number), (number, number))
        assert cache.get("favourite")
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 1 << 16
    assert cache.get(299) and cache.get(260) and not cache.get(200)
    cache.put("huge", bytes(1 << 16))
    assert not cache.get("huge") and (folder / "notes.txt").exists()


def test_a_folder_that_others_can_write_to_is_not_trusted(cache):
    users_cache().put("key", 1)
    cache.chmod(0o777)
    assert users_cache().kept("key", lambda: 2) == 2


def test_a_run_goes_on_where_there_can_be_no_folder(cache):
    cache.parent.parent.write_text("a file")
    assert users_cache().kept("key", lambda: 1) == 1


@pytest.mark.parametrize("size", ["1.5", "-1", "lots", "²", "9" * 5000])
def test_a_wrong_size_gets_the_remedy(size, monkeypatch):
    monkeypatch.setenv("NLTSP_CACHE_MIB", size)
    with pytest.raises(InputError, match="whole number of MiB, or 0"):
        users_cache()


def test_a_size_of_zero_keeps_nothing(cache, monkeypatch):
    monkeypatch.setenv("NLTSP_CACHE_MIB", "0")
    users_cache().put("key", 1)
    assert not cache.exists()


def test_processes_that_write_and_trim_at_once_read_only_right_values():
    source = """
import random
from pathlib import Path
from nltsp.cache.entries import CacheFolder
cache, found = CacheFolder(Path("cache"), 1 << 18), 0
for _ in range(1500):
    key = random.randrange(100)
    found += cache.get(key) is not None
    assert cache.kept(key, lambda: bytes([key]) * 5000) == bytes([key]) * 5000
assert found > 100
"""
    runs = [subprocess.Popen([sys.executable, "-c", source], env=environment()) for _ in range(3)]
    assert [run.wait(120) for run in runs] == [0, 0, 0]


def test_other_source_has_other_entries():
    shutil.copytree(ROOT / "nltsp", "nltsp", ignore=shutil.ignore_patterns("*.npz", "*.pyc"))
    words = [sys.executable, "-c", "from nltsp.cache.keys import name_of; print(name_of(1))"]
    before = subprocess.check_output(words)
    assert subprocess.check_output(words) == before
    with (header := Path("nltsp/runtime/cpu/runtime.h")).open("a") as file:
        file.write("\n")
    os.utime(header, (0, 0))
    assert subprocess.check_output(words) != before
