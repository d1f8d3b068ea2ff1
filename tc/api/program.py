"""Source in, functions out."""

from __future__ import annotations

import difflib
import functools
import os
from collections.abc import Iterable, Iterator

from tc.api import notices
from tc.api.function import Function
from tc.diagnostics import ArgumentError
from tc.pipeline import front
from tc.syntax import read_source


class Program:
    """The defs of one source, as `program.name` or `program["name"]`. Iterating gives their names."""

    def __init__(self, script: front.Script) -> None:
        functions = {name: Function(front.Def(script, name)) for name in script.module.definitions}
        vars(self).update({name: function for name, function in functions.items() if not name.startswith("_")})
        self._script = script
        self._functions = functions

    def __getitem__(self, name: str) -> Function:
        if name not in self._functions:
            raise KeyError(self._missing(name))
        return self._functions[name]

    def __getattr__(self, name: str) -> Function:
        if name not in self._functions:
            raise AttributeError(self._missing(name))
        return self._functions[name]

    def _missing(self, name: str) -> str:
        close = difflib.get_close_matches(str(name), self._functions, 1)
        hint = f"did you mean {close[0]}?" if close else f"it has {', '.join(self) or 'none'}"
        return f"the program has no def named {name}; {hint}"

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)

    def __repr__(self) -> str:
        return f"<tc.Program: {', '.join(self)}>"

    def __reduce__(self) -> tuple[object, ...]:
        return Program, (self._script,)


def define(source: str, imports: Iterable[Program] = (), *, filename: str = "<string>") -> Program:
    """Checks all that needs no shapes. The defs of `imports` can be called, the first program's first."""
    if not isinstance(source, str):
        raise ArgumentError(f"define takes TC source as a str, not {type(source).__name__}; tc.load reads a file")
    if not isinstance(filename, str):
        raise ArgumentError(f"filename is a str, not {type(filename).__name__}")
    programs = [imports] if isinstance(imports, Program) or not isinstance(imports, Iterable) else list(imports)
    if not all(isinstance(program, Program) for program in programs):
        raise ArgumentError("imports is a list of programs, as tc.define and tc.load return")
    script = front.define(source, filename, [program._script for program in programs])
    notices.warn_once(script.module.warnings, script.warned)
    return Program(script)


def load(path: str | os.PathLike[str], imports: Iterable[Program] = ()) -> Program:
    """`define`, for the text of a file."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"load takes the path of a file, not {type(path).__name__}; tc.define takes source")
    return define(read_source(path), imports, filename=os.fspath(path))


@functools.cache
def standard_library() -> Program:
    return Program(front.standard_library())
