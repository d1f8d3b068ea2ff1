"""Finds the host's C and C++ compilers, and builds shared libraries with them through the cache."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tc.diagnostics import BackendError
from tc.runtime import cache

Language = Literal["c", "c++"]

_VARIABLES = {"c": "CC", "c++": "CXX"}
_USUAL = {"c": ("cc", "gcc", "clang"), "c++": ("c++", "g++", "clang++")}
_SUFFIXES = {"c": ".c", "c++": ".cpp"}
_EXTENSION = re.compile(r"sss?e\w*|avx\w*|fma4?|f16c|bmi\d|abm|popcnt|movbe|gfni|asimd\w*|sve\w*|fphp|bf16|atomics")
_LOG_LIMIT = 4000


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    identity: str  # changes when the compiler does, and is found without running it


def find(language: Language) -> Compiler:
    """The one that `$CC` or `$CXX` names, or the first of the usual ones. Raises `BackendError` with the remedy."""
    variable = _VARIABLES[language]
    chosen = os.environ.get(variable, "").strip()
    for name, *arguments in [_words(chosen)] if chosen else [[name] for name in _USUAL[language]]:
        if program := shutil.which(name):
            # With a wrapper such as ccache, the compiler is among the arguments.
            programs = [Path(path).resolve() for word in (program, *arguments) if (path := shutil.which(word))]
            stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in programs]
            return Compiler((os.path.abspath(program), *arguments), repr((name, arguments, stamps)))
    if chosen:
        raise BackendError(f"{variable} is {chosen!r}, which is not a program. Name a compiler there, or unset it.")
    install = "xcode-select --install" if platform.system() == "Darwin" else "sudo apt install build-essential"
    raise BackendError(f"no {language.upper()} compiler was found. Install one (`{install}`), or set {variable}.")


def _words(command: str) -> list[str]:
    try:
        return [command] if shutil.which(command) else shlex.split(command)
    except ValueError:
        return [command]


def build_library(source: str, language: Language, flags: Sequence[str] = (), include: Sequence[Path] = ()) -> Path:
    """A shared library. `flags` follow the source, so `-lm` works; the files under `include` are part of the key."""
    compiler = find(language)
    machine = processor() if any("=native" in flag for flag in flags) else platform.machine()
    headers = [cache.folder_digest(folder) for folder in include]

    def build(target: Path) -> None:
        unit = target.with_name(f"kernels{_SUFFIXES[language]}")
        unit.write_text(source, encoding="utf-8")
        searched = [f"-I{os.path.abspath(folder)}" for folder in include]
        _run([*compiler.command, "-shared", "-fPIC", *searched, unit.name, "-o", target.name, *flags], target)

    return cache.file([compiler.identity, machine, *headers, repr(list(flags)), source], ".so", build)


def load_library(
    source: str,
    language: Language,
    flags: Sequence[str] = (),
    include: Sequence[Path] = (),
    loader: type[ctypes.CDLL] = ctypes.CDLL,
) -> ctypes.CDLL:
    """`build_library`, loaded."""
    return _loaded(build_library(source, language, flags, include), loader)


def load_image(image: bytes, loader: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    """A shared library that was built elsewhere."""
    return _loaded(cache.file([image.hex()], ".so", lambda target: target.write_bytes(image)), loader)


def _loaded(path: Path, loader: type[ctypes.CDLL]) -> ctypes.CDLL:
    try:
        return loader(str(path))
    except OSError as error:
        remedy = "If that disk does not allow programs to run, set TC_CACHE_DIR to a folder on one that does."
        raise BackendError(f"cannot load compiled code: {error}. {remedy}") from None


def unload_with(owner: object, library: ctypes.CDLL) -> None:
    """Unloads a library when the one object that calls it is gone, so that endless new shapes do not fill memory."""
    if os.name == "posix":
        close = ctypes.CDLL(None).dlclose
        weakref.finalize(owner, close, ctypes.c_void_p(library._handle)).atexit = False


def _run(command: Sequence[str], target: Path) -> None:
    try:
        done = subprocess.run(
            command, cwd=target.parent, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise BackendError(f"cannot run the compiler {command[0]}: {error}. Set CC or CXX to one that runs.") from None
    if done.returncode != 0 or not target.exists():
        log = (done.stderr + done.stdout).strip()[:_LOG_LIMIT]
        raise BackendError(
            f"`{shlex.join(command)}` failed with status {done.returncode}. "
            f"`tc doctor` tests the compiler, and CC and CXX choose another.\n{log}"
        )


@functools.cache
def processor() -> str:
    """What `-march=native` depends on: a cache may be shared between machines."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as stream:
            first = stream.read(1 << 14).partition("\n\n")[0]
    except OSError:
        return f"{platform.machine()} {platform.node()}"
    wanted = ("vendor_id", "model", "flags", "Features", "CPU implementer", "CPU part", "isa")
    return "\n".join([platform.machine(), *(line for line in first.splitlines() if line.startswith(wanted))])


def extensions() -> list[str]:
    """Of the instruction set: those that this processor has, and that a compiler might use unasked."""
    return sorted(word for word in processor().split() if _EXTENSION.fullmatch(word))
