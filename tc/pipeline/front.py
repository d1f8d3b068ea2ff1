"""From source to one flat program."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tc import sema
from tc.diagnostics import ArgumentError
from tc.ir.arguments import ArrayArgument, NumberArgument
from tc.ir.program import Program
from tc.pipeline.guards import running, verify
from tc.runtime import cache


class Script:
    """Source that has been defined. It pickles as its text."""

    def __init__(self, module: sema.Module, key: str, content_key: str, recipe: tuple[Any, ...]) -> None:
        self.module = module
        self.key = key  # changes with anything that its defs can see, the standard library apart
        self.content_key = content_key  # the same, but whatever its files are called
        self.warned: set[str] = set()
        self.unread: dict[str, list[Any]] = {}  # each def's latest calls at exact sizes, for `classes.py`
        self.samples: dict[str, dict[str, Sequence[int | float]]] = {}  # and the numbers seen in each template
        self._recipe = recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe

    @property
    def recipe(self) -> list[Any] | None:
        """Its source and that of its imports, as plain data for `script_of`."""
        if not self._recipe[1]:
            return None
        text, filename, imports = self._recipe[1]
        return [text, filename, [script.recipe for script in imports]]


def script_of(recipe: Sequence[Any] | None) -> Script:
    return _unpickle(recipe[0], recipe[1], tuple(map(script_of, recipe[2]))) if recipe else standard_library()


def define(text: str, filename: str, imports: Sequence[Script] = ()) -> Script:
    with running("sema", filename):
        module = sema.define(text, filename, [script.module for script in imports])
    key = cache.digest([text, filename, *(script.key for script in imports)])
    content_key = cache.digest([text, *(script.content_key for script in imports)])
    return Script(module, key, content_key, (_unpickle, (text, filename, tuple(imports))))


@functools.lru_cache(maxsize=64)  # a pool of workers unpickles the same program for each task
def _unpickle(text: str, filename: str, imports: tuple[Script, ...]) -> Script:
    return define(text, filename, imports)


@functools.cache
def standard_library() -> Script:
    with running("sema", "the standard library"):
        return Script(sema.standard_library(), "stdlib", "stdlib", (standard_library, ()))


@dataclass(frozen=True)
class Slot:
    """A parameter that no source declares. Whether a cotangent is wanted is known only from its result's type."""

    name: str
    is_cotangent: bool = False
    inout = is_def = is_scalar = False

    @property
    def has_default(self) -> bool:
        return self.is_cotangent


Parameter = sema.Parameter | Slot


class Unit(Protocol):
    """What a `Function` compiles: a def, or a transformation of another unit. It is hashable, and pickles."""

    @property
    def name(self) -> str: ...

    @property
    def doc(self) -> str: ...

    @property
    def parameters(self) -> Sequence[Parameter]: ...

    @property
    def results(self) -> tuple[str, ...]: ...

    @property
    def script(self) -> Script: ...

    @property
    def key(self) -> str:
        """Equal, in any process, only for units that mean the same."""

    def check(self, arguments: Mapping[str, Argument]) -> sema.Checked:
        """As `sema.check`. The program may still have calls."""


@dataclass(frozen=True)
class Def:
    script: Script
    name: str

    @property
    def definition(self) -> sema.Definition:
        return self.script.module.definitions[self.name]

    @property
    def doc(self) -> str:
        return self.definition.doc

    @property
    def parameters(self) -> Sequence[sema.Parameter]:
        return self.definition.parameters

    @property
    def results(self) -> tuple[str, ...]:
        return self.definition.results

    @property
    def key(self) -> str:
        return f"{self.script.key}.{self.name}"

    def check(self, arguments: Mapping[str, Argument]) -> sema.Checked:
        given = {name: value.definition if isinstance(value, Def) else value for name, value in arguments.items()}
        with running("sema", self.name):
            checked = sema.check(self.definition, given)
            verify(checked.program)
        for name, tensor in checked.program.results:
            if tensor.nbytes >= 1 << 63:
                size = f"of shape {tensor.shape}, would take {tensor.nbytes:,} bytes"
                raise ArgumentError(f"{self.name}: the result {name}, {size}, which is more than can be addressed")
        return checked


Argument = ArrayArgument | NumberArgument | Def | str


def flatten(program: Program) -> Program:
    with running("inline", program.name):
        from tc.inline import inline  # not needed by a warm start

        flat = inline(program)
        verify(flat)
    return flat


def inlined_source(program: Program) -> str:
    flat = flatten(program)
    with running("the printer", program.name):
        from tc.ir.printer import to_source

        return to_source(flat)
