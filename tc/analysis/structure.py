"""The structure of a piece of IR, apart from which symbols it uses. All of it goes by the dataclasses' fields."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

from tc.diagnostics import Origin
from tc.ir import walk
from tc.ir.dtypes import DType
from tc.ir.expr import Expr, Site, Tensor, Var
from tc.loops import Array, Symbol

T = TypeVar("T")
_PLAIN = frozenset({int, str, DType})


def _fields(thing: object) -> Iterable[str]:
    """Empty, unless it is a dataclass."""
    return _fields_of(cast(Hashable, type(thing)))


@functools.cache
def _fields_of(kind: Any) -> tuple[str, ...]:
    return tuple(f.name for f in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else ()


class Structure:
    """Two of these have one `key` only if their `symbols`, paired in order, turn what one was given into the other.

    The key leaves out only what a person reads: origins, the sites of checks, and the names of data and of scalars.
    """

    def __init__(self, *things: object) -> None:
        self.symbols: list[Symbol | Tensor] = []
        self._numbers: dict[Any, int] = {}
        self._definitions: list[object] = []
        self._things: list[object] = []
        self.add(*things)

    def add(self, *things: object) -> None:
        self._things += map(self._encoded, things)

    @property
    def key(self) -> Hashable:
        return tuple(self._definitions), tuple(self._things)

    def _encoded(self, thing: Any) -> object:
        kind = type(thing)
        if kind is tuple or kind is list:
            return tuple([self._encoded(item) for item in thing if type(item) is not Origin])
        if kind in _PLAIN:
            return kind, thing
        if isinstance(thing, (Expr, Tensor, Array, Site)):
            if thing not in self._numbers:
                for part in walk.nodes(thing, stop=self._numbers) if isinstance(thing, Expr) else (thing,):
                    self._define(part)
            return self._numbers[thing]
        if kind is Origin:
            return None
        if _fields(thing):
            return self._record(thing)
        if isinstance(thing, (set, frozenset)):
            return frozenset(map(self._encoded, thing))
        if isinstance(thing, Mapping):
            return kind, self._encoded(list(thing.items()))
        return kind, thing.hex() if kind is float else thing

    def _record(self, thing: object, without: tuple[str, ...] = ()) -> object:
        return type(thing), *[self._encoded(getattr(thing, name)) for name in _fields(thing) if name not in without]

    def _define(self, part: Expr | Tensor | Array | Site) -> None:
        definition: object
        if isinstance(part, Site):
            definition = Site
        elif isinstance(part, Array):
            definition = self._record(part, ("name", "buffer")), part.buffer is None
        elif isinstance(part, Tensor) or (isinstance(part, Var) and part.within is None):
            definition = self._record(part, ("name",))
        else:
            definition = self._record(part)  # an axis keeps its name, which the description of a mapping cites
        self._numbers[part] = len(self._definitions)
        self._definitions.append(definition)
        if isinstance(part, (Var, Tensor, Array, Site)):
            self.symbols.append(part)


class Structures:
    """Keys for many overlapping lists of things, which take each thing apart only once."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, int] = {}
        self._known: dict[Hashable, tuple[int, list[Symbol | Tensor]]] = {}

    def key(self, things: Sequence[Hashable], marked: Container[Tensor]) -> Hashable:
        """As `Structure.key`; it also tells which of their tensors are `marked`."""
        for thing in things:
            if thing not in self._known:
                structure = Structure(thing)
                self._known[thing] = self._kinds.setdefault(structure.key, len(self._kinds)), structure.symbols
        numbers: dict[object, int] = {}
        uses = [numbers.setdefault(symbol, len(numbers)) for thing in things for symbol in self._known[thing][1]]
        return tuple([self._known[t][0] for t in things]), tuple(uses), tuple([symbol in marked for symbol in numbers])


def renamed(original: T, given: Mapping[Symbol, Symbol]) -> T:
    """A copy, unfolded, with the `given` symbols replaced, and with new variables and arrays for all the others."""
    done: dict[Any, Any] = dict(given.items())

    def rebuilt(thing: Any) -> Any:
        parts = {name: copy(getattr(thing, name)) for name in _fields(thing)}
        return type(thing)(*parts.values()) if getattr(thing, "interned", False) else type(thing)(**parts)

    def copy(thing: Any) -> Any:
        if type(thing) is tuple:
            return tuple(map(copy, thing))
        if isinstance(thing, (Expr, Array)):
            if thing not in done:
                for part in walk.nodes(thing, stop=done) if isinstance(thing, Expr) else (thing,):
                    done[part] = rebuilt(part)
            return done[thing]
        if isinstance(thing, Site):
            return done.get(thing, thing)
        return rebuilt(thing) if _fields(thing) else thing

    result: T = copy(original)
    return result
