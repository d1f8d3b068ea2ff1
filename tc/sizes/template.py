"""Takes a flat program apart into its numbers and all the rest, which programs for other sizes may share."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from typing import Any, Literal

from tc.diagnostics import Origin
from tc.ir import walk
from tc.ir.dtypes import BOOL, I64, DType
from tc.ir.expr import Check, Const, Expr, Op, Site, Tensor, Var
from tc.ir.program import Map, Program, Reduce, Update

Number = int | float
Role = Literal["length", "number"]
Entry = tuple[Any, ...]  # a kind, and then what that kind needs; mostly the positions of earlier entries

HOLE, KEPT = "hole", "kept"
_LARGEST = 1 << 44


class Template:
    """`entries` define the program from its leaves up. Each hole among them stands for the next of `numbers`.

    Two programs with one `digest` differ only in those numbers. Lengths of 0 and 1, and whatever multiplies or divides
    an index, are no holes: mappings depend on them too much.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.entries: list[Entry] = []
        self.numbers: list[Number] = []
        self.holes: list[tuple[Role, DType]] = []
        self.kept: dict[int, object] = {}  # what an entry stands for as it is
        self.checks: list[Check] = []
        self._symbols: dict[object, int] = {}
        self._nodes: dict[Expr, int] = {}
        self.shapes: dict[str, tuple[int | None, ...]] = {}  # of the parameters: the hole of each length
        for tensor in (p for p in program.parameters if isinstance(p, Tensor)):
            holes = iter(range(len(self.holes), len(self.holes) + len(tensor.shape)))
            self._add(tensor)
            self.shapes[tensor.name] = tuple(next(holes) if _varies(n) else None for n in tensor.shape)
        self._add(program)

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.entries).encode(errors="backslashreplace")).hexdigest()

    def _entry(self, *entry: object) -> int:
        self.entries.append(entry)
        return len(self.entries) - 1

    def _keep(self, thing: object, *described: object) -> int:
        self.kept[len(self.entries)] = thing
        return self._entry(KEPT, *described)

    def _hole(self, value: Number, role: Role, dtype: DType = I64) -> int:
        self.numbers.append(value)
        self.holes.append((role, dtype))
        return self._entry(HOLE, role, dtype.value)

    def _length(self, value: int) -> int:
        return self._hole(value, "length") if _varies(value) else self._keep(Const(value, I64), value)

    def _number(self, value: Number, dtype: DType = I64, fixed: bool = False) -> int:
        if fixed or dtype is BOOL or (not dtype.is_float and abs(value) > _LARGEST):
            return self._keep(Const(value, dtype), value, dtype.value)
        return self._hole(value, "number", dtype)

    def _add(self, thing: Any) -> int:
        if isinstance(thing, Const):  # not remembered: one size may happen to equal another
            return self._number(thing.value, thing.dtype)
        if isinstance(thing, Tensor | Var | Site):
            if thing not in self._symbols:
                self._symbols[thing] = self._symbol(thing)
            return self._symbols[thing]
        if isinstance(thing, Expr):
            for node in walk.nodes(thing, stop=self._nodes):
                if not isinstance(node, Const | Var):
                    self._nodes[node] = self._node(node)
            return self._nodes[thing]
        if isinstance(thing, Origin):
            return self._keep(thing, thing.span.start, thing.span.end, *(call.span.start for call in thing.calls))
        if isinstance(thing, Map | Reduce | Update):
            self._nodes = {}
        if type(thing) is tuple:
            return self._entry(tuple, *map(self._add, thing))
        if dataclasses.is_dataclass(thing):
            return self._entry(type(thing), *(self._add(getattr(thing, f.name)) for f in dataclasses.fields(thing)))
        return self._keep(thing, thing)

    def _symbol(self, symbol: Tensor | Var | Site) -> int:
        if isinstance(symbol, Site):
            return self._keep(symbol, symbol.message(0), symbol.start)
        head = self._add(symbol.name), self._add(symbol.dtype)
        if isinstance(symbol, Tensor):
            return self._entry(Tensor, *head, *map(self._length, symbol.shape))
        if symbol.within is None:
            return self._entry(Var, *head)
        lo, hi = symbol.within
        return self._entry(Var, *head, self._number(lo), self._number(hi) if lo else self._length(hi))

    def _node(self, node: Any) -> int:
        match node:
            case Op("mul" | "div" | "mod" as name, (a, Const(value))) if a.dtype is I64:
                operands = self._entry(tuple, self._add(a), self._number(value, fixed=True))
                return self._entry(Op, self._add(name), operands)
            case Check(value, extent, site):
                self.checks.append(node)
                return self._entry(Check, self._add(value), self._length(extent), self._add(site))
        return self._entry(type(node), *(self._add(getattr(node, f.name)) for f in dataclasses.fields(node)))


def _varies(length: int) -> bool:
    return 1 < length <= _LARGEST
