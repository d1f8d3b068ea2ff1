"""The public classes, and the path from a Python call to a launch."""

from tc.api.executable import Executable
from tc.api.function import Function
from tc.api.loaded import LoadedExecutable, load_executable
from tc.api.program import Program, define, load, standard_library
from tc.api.values import Spec

__all__ = [
    "Executable",
    "Function",
    "LoadedExecutable",
    "Program",
    "Spec",
    "define",
    "load",
    "load_executable",
    "standard_library",
]
