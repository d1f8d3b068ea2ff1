"""Tensor Comprehensions: tensor maths in index notation, compiled to fused CUDA and C kernels."""

from typing import TYPE_CHECKING, Any

from tc import forks
from tc.diagnostics import ArgumentError, BackendError, BoundsError, CompileError, Error, InternalError, TCWarning
from tc.options import Options

if TYPE_CHECKING:
    from tc.api import Executable, Function, LoadedExecutable, Program, Spec, define, load, load_executable

    stdlib: Program

__all__ = [
    "ArgumentError",
    "BackendError",
    "BoundsError",
    "CompileError",
    "Error",
    "Executable",
    "Function",
    "InternalError",
    "LoadedExecutable",
    "Options",
    "Program",
    "Spec",
    "TCWarning",
    "define",
    "load",
    "load_executable",
    "stdlib",
]


def __getattr__(name: str) -> Any:
    """The compiler is imported when it is first used."""
    if name not in __all__:
        raise AttributeError(f"module 'tc' has no attribute {name!r}")
    api = forks.imported("tc.api")
    value = globals()[name] = api.standard_library() if name == "stdlib" else getattr(api, name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
