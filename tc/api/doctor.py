"""Finds out what works on this machine, by trying it."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tc.api.program import define
from tc.api.values import Spec
from tc.diagnostics import BackendError, Error
from tc.runtime import cache, cuda, nvrtc, toolchain

_PROBE = "def probe(float(R, C) X) -> (S) { S(r) +=! 2 * X(r, c) }"


@dataclass(frozen=True)
class Finding:
    subject: str
    works: bool
    detail: str  # what is used, or else the remedy


def findings() -> Iterator[Finding]:
    probe = define(_PROBE).probe
    x = np.arange(12, dtype=np.float32).reshape(3, 4)

    def run(backend: str, detail: str) -> str:
        if not np.array_equal(probe(x, backend=backend), 2 * x.sum(1)):
            raise BackendError(f"{detail} gave a wrong result. Please report it.")
        return detail

    def assemble() -> str:
        probe.compile(Spec(x.shape), backend="cuda", arch="sm_90").ptx  # noqa: B018
        return f"version {nvrtc.version()}; compiles CUDA with or without a GPU"

    trials: dict[str, Callable[[], str]] = {
        "reference": lambda: run("reference", f"NumPy {np.__version__}"),
        "cpu": lambda: run("cpu", shlex.join(toolchain.find("c").command)),
        "simulator": lambda: run("simulator", shlex.join(toolchain.find("c++").command)),
        "cuda": lambda: run("cuda", f"GPU {cuda.current_device()}, {cuda.target(None).arch}"),
        "NVRTC": assemble,
        "cache": _try_cache,
    }
    for subject, trial in trials.items():
        try:
            yield Finding(subject, True, trial())
        except Error as error:
            yield Finding(subject, False, str(error))


def _try_cache() -> str:
    try:
        cache.write_atomically(cache.private_folder(cache.COMPILED) / "writable", b"yes")
    except OSError as error:
        raise BackendError(f"{error}. {cache.REMEDY}") from None
    return str(cache.root())
