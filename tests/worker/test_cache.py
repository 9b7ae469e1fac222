import functools
import hashlib
import os
import shutil
from types import SimpleNamespace

import pytest

from gpud.checkpoint.extent import copy_checked
from gpud.errors import BadCheckpoint, Unavailable
from gpud.worker.weights.cache import WeightCache


def digest(key):
    return hashlib.sha256(key.encode() * 100).hexdigest()


def use(cache, key, fetched):
    def fetch(into):
        fetched.append(key)
        copy_checked(key, [key.encode() * 50] * 2, digest(key), into)

    return cache.use(digest(key), 100, fetch)


def read(cache, keys):
    """Returns the keys that had to be fetched."""
    fetched = []
    for key in keys:
        with use(cache, key, fetched) as file:
            assert file.read_text() == key * 100
    return "".join(fetched)


def files(folder):
    keys = {digest(key): key for key in "abcde"}
    return sorted(keys.get(path.name, path.name) for path in folder.iterdir())


def test_the_least_recently_used_goes_first(tmp_path):
    assert read(WeightCache(tmp_path, 250), "abacab") == "abcb"
    assert files(tmp_path) == ["a", "b"]


def test_it_leaves_a_small_disk_room_and_makes_way_for_other_files(tmp_path, monkeypatch):
    def usage(_):
        return SimpleNamespace(total=2000, free=450 - sum(path.stat().st_size for path in tmp_path.iterdir()))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    read(cache := WeightCache(tmp_path, 10**9), "abcde")
    assert files(tmp_path) == ["c", "d", "e"]
    assert (cache.make_room(200), files(tmp_path)) == (250, ["e"])
    assert (cache.make_room(1000), files(tmp_path)) == (350, [])


def test_the_copies_that_0_1_0_kept_for_each_deploy_become_one(tmp_path):
    for model in range(3):
        (tmp_path / f"fingerprint-{model}-expert.0@{digest('a')}").write_text("a" * 100)
    assert (read(WeightCache(tmp_path, 200), "ab"), files(tmp_path)) == ("b", ["a", "b"])


def test_a_file_in_use_outlasts_the_limit(tmp_path):
    cache = WeightCache(tmp_path, 0)
    with use(cache, "a", []):
        assert (read(cache, "bab"), files(tmp_path)) == ("bb", ["a"])
    assert files(tmp_path) == []


def test_a_restart_keeps_the_newest_files_within_the_limit_and_removes_only_its_own_drafts(tmp_path):
    read(WeightCache(tmp_path, 300), "abc")
    os.utime(tmp_path / digest("b"), (0, 0))
    (tmp_path / "draft-1").write_text("half")
    (tmp_path / "lost+found").mkdir()
    cache = WeightCache(tmp_path, 200)
    assert files(tmp_path) == ["a", "c", "lost+found"]
    assert read(cache, "acb") == "b"


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("content", [b"a" * 99 + b"b", b"a" * 10, None])
def test_a_damaged_file_is_fetched_again(tmp_path, content, restart):
    read(cache := WeightCache(tmp_path, 200), "ab")
    path = tmp_path / digest("a")
    path.write_bytes(content) if content else path.unlink()
    assert read(WeightCache(tmp_path, 200) if restart else cache, "baba") == "a"


def cut_short():
    yield b"a"
    raise Unavailable("the connection was closed")


@pytest.mark.parametrize(("chunks", "error"), [(lambda: [b"b" * 100], BadCheckpoint), (cut_short, Unavailable)])
def test_a_bad_download_leaves_nothing(tmp_path, chunks, error):
    cache = WeightCache(tmp_path, 200)
    fetch = functools.partial(copy_checked, "a", chunks(), digest("a"))
    with pytest.raises(error), cache.use(digest("a"), 100, fetch):
        pass
    assert (files(tmp_path), read(cache, "a")) == ([], "a")
