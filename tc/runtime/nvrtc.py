"""Compiles a plan's CUDA with NVRTC, which needs no GPU."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tc import forks
from tc.diagnostics import BackendError, InternalError
from tc.plan import Plan
from tc.runtime import cache
from tc.runtime.builders import build_all

INSTALL = "pip install 'tensor-comprehensions[cuda13]' (or [cuda12], for a driver older than 580)"
_LOG_LIMIT = 4000


@dataclass(frozen=True)
class Usage:
    """What the assembler reports of a kernel."""

    registers: int
    spill_bytes: int
    shared_bytes: int  # static


@dataclass(frozen=True)
class Cubin:
    image: bytes
    usage: Usage


@functools.cache
@forks.postponed()
def _library() -> Any:
    try:
        library = forks.imported("cuda.bindings.nvrtc")
        library.nvrtcVersion()  # loads it
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendError(f"NVRTC, the CUDA compiler, cannot be loaded ({error}). Install it: {INSTALL}") from None
    return library


def available() -> bool:
    try:
        _library()
    except BackendError:
        return False
    return True


def version() -> str:
    _, major, minor = _library().nvrtcVersion()
    return f"{major}.{minor}"


def cubins(plan: Plan) -> dict[str, Cubin]:
    """One for each kernel. They are cached one by one, and the missing ones compile side by side."""
    options = [f"--gpu-architecture={plan.arch}", *plan.options]
    sources = [f"{plan.prelude}\n{text}" for _, text in plan.kernels]
    built = build_all(lambda source: _cubin(source, options), sources, os.cpu_count() or 1)
    return dict(zip((name for name, _ in plan.kernels), built))


def ptx(plan: Plan) -> str:
    options = [f"--gpu-architecture={plan.arch.replace('sm_', 'compute_')}", *plan.options]

    def build() -> bytes:
        with _compiled(plan.source, options) as program:
            return _output(program, "PTX").rstrip(b"\0")

    return cache.data([version(), *options, plan.source], ".ptx", build).decode()


def _cubin(source: str, options: Sequence[str]) -> Cubin:
    @functools.cache
    def assembled() -> tuple[bytes, str]:
        with _compiled(source, [*options, "--ptxas-options=-v"]) as program:
            return _output(program, "CUBIN"), _log(program)

    def report() -> bytes:
        patterns = (r"Used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes smem")
        return json.dumps([sum(map(int, re.findall(pattern, assembled()[1]))) for pattern in patterns]).encode()

    key = [version(), *options, source]
    image = cache.data(key, ".cubin", lambda: assembled()[0])
    return Cubin(image, Usage(*json.loads(cache.data(key, ".usage", report))))


@contextlib.contextmanager
def _compiled(source: str, options: Sequence[str]) -> Iterator[Any]:
    library = _library()
    # NVRTC's own cache would skip the assembler and so its report, and starts CUDA, which no fork survives.
    if tuple(map(int, version().split("."))) >= (12, 9):
        options = [*options, "--no-cache"]
    status, program = library.nvrtcCreateProgram(source.encode(errors="replace"), b"kernels.cu", 0, [], [])
    if status:
        raise BackendError(f"NVRTC cannot start: {status.name}")
    try:
        (status,) = library.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status == library.nvrtcResult.NVRTC_ERROR_COMPILATION:
            log = _log(program)[:_LOG_LIMIT]
            raise InternalError(f"a bug in tc: code generation made CUDA that NVRTC refuses. Please report it.\n{log}")
        if status:
            remedy = f"If it is too old or too new for this GPU, change it: {INSTALL}"
            failure = f"NVRTC {version()} failed on {' '.join(options)} with {status.name}"
            raise BackendError(f"{failure}. {remedy}\n{_log(program)[:_LOG_LIMIT]}")
        yield program
    finally:
        library.nvrtcDestroyProgram(program)


def _output(program: Any, kind: str) -> bytes:
    status, size = getattr(_library(), f"nvrtcGet{kind}Size")(program)
    content = bytearray(size or 0)
    if status or getattr(_library(), f"nvrtcGet{kind}")(program, content)[0]:
        raise BackendError(f"NVRTC did not hand over its {kind}")
    return bytes(content)


def _log(program: Any) -> str:
    return _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
