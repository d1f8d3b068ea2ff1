"""The disk cache of compiled things.

An entry is a folder named by its key, holding a file named by its own digest. The file appears by one rename and is
checked before each use, so processes need no locks, and a kill or a damaged file costs only a rebuild.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import os
import re
import secrets
import shutil
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs

from tc import forks
from tc.diagnostics import BackendError, TCWarning

COMPILED = "compiled"
REMEDY = "Set TC_CACHE_DIR to a folder of your own that has room."
DEFAULT_MEGABYTES = 1024
_ENTRY_OVERHEAD = 8192  # a folder, and a file's last block
_GRACE_SECONDS = 60  # an entry used this recently may be about to be loaded
_DIGEST_LENGTH = 40

Key = Iterable[str | bytes]

_turns: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()


def digest(parts: Key) -> str:
    total = hashlib.sha256()
    for part in parts:
        content = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        total.update(len(content).to_bytes(8, "little") + content)
    return total.hexdigest()[:_DIGEST_LENGTH]


def folder_digest(folder: Path, pattern: str = "*") -> str:
    """Of the names and contents of the matching files, at any depth."""
    files = sorted(path for path in folder.rglob(pattern) if path.is_file() and "__pycache__" not in path.parts)
    return digest(part for path in files for part in (path.relative_to(folder).as_posix(), path.read_bytes()))


def root() -> Path:
    """`$TC_CACHE_DIR`, or the platform's folder. It need not exist."""
    return Path(
        os.path.abspath(os.path.expanduser(os.environ.get("TC_CACHE_DIR") or platformdirs.user_cache_dir("tc")))
    )


def private_folder(name: str) -> Path:
    """A folder of the cache that nobody else can write, since what it holds gets run. Raises `OSError`."""
    folder = root() / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"another user can write to {folder}")
    return folder


def file(key: Key, suffix: str, build: Callable[[Path], object]) -> Path:
    """The file that `build` writes to the path it is given, which lies alone in a temporary folder.

    The key must hold all that the content depends on. If the cache is not writable, the file lasts for this process.
    """
    name = digest([*key, suffix])
    with _turn(name):
        found = _find(name)
        if found is not None:
            return found[0]
        try:
            with tempfile.TemporaryDirectory(prefix="tc-build-", ignore_cleanup_errors=True) as workspace:
                target = Path(workspace, f"output{suffix}")
                build(target)
                content = target.read_bytes()
            return _store(name, suffix, content)
        except OSError as error:
            raise BackendError(f"cannot write compiled code: {error}. Free some space, or set TMPDIR.") from None


def data(key: Key, suffix: str, build: Callable[[], bytes]) -> bytes:
    """As `file`, for content that is wanted in memory. It needs no writable disk at all."""
    name = digest([*key, suffix])
    with _turn(name):
        found = _find(name)
        if found is not None:
            return found[1]
        content = build()
        with contextlib.suppress(OSError):
            _store(name, suffix, content)
        return content


def find(key: Key, suffix: str) -> bytes | None:
    """What `data` has kept, if anything."""
    found = _find(digest([*key, suffix]))
    return None if found is None else found[1]


@contextlib.contextmanager
def _turn(name: str) -> Iterator[None]:
    """So that threads which want the same entry build it once.

    A fork waits for a build. Compilers and `tempfile` have locks, and a child would keep a compiler's pipes open.
    """
    with forks.postponed(), _turns.setdefault(name, threading.Lock()):
        yield


def _find(name: str) -> tuple[Path, bytes] | None:
    entries = [_fallback() / name] if _fallback.cache_info().currsize else []
    with contextlib.suppress(OSError):
        entries.append(private_folder(COMPILED) / name)
    for entry in entries:
        with contextlib.suppress(OSError):
            for path in entry.iterdir():
                content = path.read_bytes()
                if path.name.startswith(digest([content])):
                    with contextlib.suppress(OSError):  # a read-only cache still serves
                        os.utime(entry)
                    return path, content
    return None


def _store(name: str, suffix: str, content: bytes) -> Path:
    limit = _limit()
    try:
        path = _publish(private_folder(COMPILED) / name, suffix, content)
    except OSError as error:
        _warn_once(root(), error.strerror or str(error))
        return _publish(_fallback() / name, suffix, content)
    # A trim reads the whole cache, so it is drawn by lot, once for each sixteenth of the limit that is written.
    if int(name[:8], 16) / 16**8 * limit < 16 * (len(content) + _ENTRY_OVERHEAD):
        _trim(path.parent.parent, limit)
    return path


def _publish(entry: Path, suffix: str, content: bytes) -> Path:
    entry.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = entry / f"{digest([content])}{suffix}"
    write_atomically(path, content)
    return path


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path, 0o600) as stream:
        stream.write(content)


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """What is written appears at `path` whole, or not at all."""
    partial = path.with_name(f"partial-{secrets.token_hex(8)}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as stream:
            yield stream
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _limit() -> float:
    text = os.environ.get("TC_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not re.fullmatch(r"\d+(\.\d*)?", text):
        raise BackendError(f"TC_CACHE_MB is a number of megabytes, such as {DEFAULT_MEGABYTES}, not {text!r}")
    return float(text) * 2**20


def _trim(folder: Path, limit: float) -> None:
    """Removes the entries that were used longest ago."""
    entries = []
    for entry in folder.glob("[0-9a-f]" * _DIGEST_LENGTH):
        with contextlib.suppress(OSError):  # another process is trimming too
            size = _ENTRY_OVERHEAD + sum(path.stat().st_size for path in entry.iterdir())
            entries.append((entry.stat().st_mtime, size, entry))
    excess = sum(size for _, size, _ in entries) - limit
    for used, size, entry in sorted(entries):
        if excess <= 0 or time.time() - used < _GRACE_SECONDS:
            break
        shutil.rmtree(entry, ignore_errors=True)
        excess -= size


@functools.cache
def _warn_once(folder: Path, reason: str) -> None:
    message = f"cannot use the cache in {folder} ({reason}), so every process compiles afresh"
    warnings.warn(f"{message}. {REMEDY}", TCWarning, stacklevel=2)


@functools.cache
def _fallback() -> Path:
    folder, owner = Path(tempfile.mkdtemp(prefix="tc-cache-")), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return folder
