import functools
import hashlib
import os

import pytest

from gpud.checkpoint.layout import Weight, copy_checked
from gpud.checkpoint.shards import Span
from gpud.errors import BadCheckpoint, Unavailable
from gpud.worker.weights.cache import WeightCache

LIKE = Weight((Span("shard", 16, 100),), "F32", (25,))


def use(cache, key, fetched):
    def fetch(into):
        fetched.append(key)
        return copy_checked(key, [key.encode() * 50] * 2, hashlib.sha256(key.encode() * 100).hexdigest(), into)

    return cache.use(key, LIKE, fetch)


def read(cache, keys):
    """Returns the keys that had to be fetched."""
    fetched = []
    for key in keys:
        with use(cache, key, fetched) as weight:
            assert b"".join(weight.chunks()) == key.encode() * 100
    return "".join(fetched)


def files(folder):
    return sorted(path.name.partition("@")[0] for path in folder.iterdir())


def test_the_least_recently_used_goes_first(tmp_path):
    assert read(WeightCache(tmp_path, 250), "abacab") == "abcb"
    assert files(tmp_path) == ["a", "b"]


def test_a_file_in_use_outlasts_the_limit(tmp_path):
    cache = WeightCache(tmp_path, 0)
    with use(cache, "a", []):
        assert (read(cache, "bab"), files(tmp_path)) == ("bb", ["a"])
    assert files(tmp_path) == []


def test_a_restart_keeps_the_newest_files_within_the_limit_and_removes_only_its_own_drafts(tmp_path):
    read(WeightCache(tmp_path, 300), "abc")
    os.utime(next(tmp_path.glob("b@*")), (0, 0))
    (tmp_path / "draft-1").write_text("half")
    (tmp_path / "lost+found").mkdir()
    cache = WeightCache(tmp_path, 200)
    assert files(tmp_path) == ["a", "c", "lost+found"]
    assert read(cache, "acb") == "b"


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("content", [b"a" * 99 + b"b", b"a" * 10, None])
def test_a_damaged_file_is_fetched_again(tmp_path, content, restart):
    read(cache := WeightCache(tmp_path, 200), "ab")
    (path,) = tmp_path.glob("a@*")
    path.write_bytes(content) if content else path.unlink()
    assert read(WeightCache(tmp_path, 200) if restart else cache, "baba") == "a"


def cut_short():
    yield b"a"
    raise Unavailable("the connection was closed")


@pytest.mark.parametrize(("chunks", "error"), [(lambda: [b"b" * 100], BadCheckpoint), (cut_short, Unavailable)])
def test_a_bad_download_leaves_nothing(tmp_path, chunks, error):
    cache = WeightCache(tmp_path, 200)
    fetch = functools.partial(copy_checked, "a", chunks(), hashlib.sha256(b"a" * 100).hexdigest())
    with pytest.raises(error), cache.use("a", LIKE, fetch):
        pass
    assert (files(tmp_path), read(cache, "a")) == ([], "a")
