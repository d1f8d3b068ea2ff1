import errno
import os
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tc.diagnostics import BackendError, TCWarning
from tc.runtime import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Builder:
    def __init__(self, content=b"content" * 100):
        self.content, self.runs = content, 0

    def __call__(self, path):
        self.runs += 1
        path.write_bytes(self.content)


def test_an_entry_is_built_once_and_is_private(folder):
    build = Builder()
    first, second = (cache.file(["a", b"b"], ".so", build) for _ in range(2))
    assert (first, first.suffix, first.read_bytes(), build.runs) == (second, ".so", build.content, 1)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (first, first.parent, first.parents[1])] == [
        0o600,
        0o700,
        0o700,
    ]


def test_keys_are_not_run_together():
    assert cache.data(["ab", "c"], "", lambda: b"1") == b"1"
    assert cache.data(["a", "bc"], "", lambda: b"2") == b"2"


def test_threads_share_one_build():
    build = Builder()

    def slowly(path):
        time.sleep(0.05)
        build(path)

    with ThreadPoolExecutor(8) as pool:
        paths = set(pool.map(lambda _: cache.file(["key"], ".so", slowly), range(8)))
    assert (len(paths), build.runs) == (1, 1)


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b"X" + b[1:]])
def test_a_damaged_entry_is_rebuilt(damage):
    build = Builder()
    path = cache.file(["key"], ".so", build)
    path.write_bytes(damage(build.content))
    assert (cache.file(["key"], ".so", build).read_bytes(), build.runs) == (build.content, 2)


def test_a_failed_build_leaves_nothing(folder):
    def fail(path):
        path.write_bytes(b"half")
        raise BackendError("no")

    with pytest.raises(BackendError):
        cache.file(["key"], ".so", fail)
    assert cache.file(["key"], ".so", Builder(b"whole")).read_bytes() == b"whole"


def test_a_kill_in_mid_write_is_harmless(folder):
    script = """if True:
        import os
        from tc.runtime import cache
        os.replace = lambda partial, path: (os.truncate(partial, 3), os.kill(os.getpid(), 9))
        cache.data(["key"], "", lambda: b"killed")"""
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).returncode == -9
    assert [path.read_bytes() for path in folder.rglob("partial-*")] == [b"kil"]
    assert cache.data(["key"], "", lambda: b"whole") == b"whole"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_still_serves_and_warns_once(code, folder, monkeypatch):
    old = cache.file(["old"], ".so", Builder(b"old"))
    replace = os.replace

    def refusing(source, target):
        if folder in Path(target).parents:
            raise OSError(code, os.strerror(code))
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)
    build = Builder()
    with pytest.warns(TCWarning, match="TC_CACHE_DIR") as caught:
        paths = [cache.file([name, str(code)], ".so", build) for name in ("a", "b", "a")]
    assert ([path.read_bytes() for path in paths], build.runs, len(caught)) == ([build.content] * 3, 2, 1)
    assert cache.file(["old"], ".so", build) == old
    assert not list(folder.rglob("partial-*"))


def test_a_cache_that_others_can_write_is_not_trusted(folder):
    cache.data(["shared"], "", lambda: b"planted")
    (folder / cache.COMPILED).chmod(0o777)
    with pytest.warns(TCWarning, match="another user"):
        assert cache.data(["shared"], "", lambda: b"ours") == b"ours"


def test_a_file_in_the_place_of_the_folder(folder):
    folder.write_text("the user's")
    with pytest.warns(TCWarning, match="TC_CACHE_DIR"):
        assert cache.file(["blocked"], ".so", Builder(b"x")).read_bytes() == b"x"
    assert folder.read_text() == "the user's"


def test_the_size_is_bounded_and_what_is_in_use_stays(folder, monkeypatch):
    monkeypatch.setenv("TC_CACHE_MB", "1")
    favourite = Builder()
    cache.file(["favourite"], ".so", favourite)
    (folder / "notes.txt").write_text("not ours")
    for n in range(200):
        path = cache.file([str(n)], ".so", Builder(bytes(30_000)))
        os.utime(path.parent, (n, n))
        cache.file(["favourite"], ".so", favourite)
    assert 500_000 < sum(path.stat().st_size for path in folder.rglob("*.so")) < 1.2 * 2**20
    assert (favourite.runs, (folder / "notes.txt").exists()) == (1, True)


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("TC_CACHE_MB", "lots")
    with pytest.raises(BackendError, match="TC_CACHE_MB"):
        cache.data(["key"], "", lambda: b"")
