"""Prepares a loop whose iterations run side by side: finds what differs between them, and gives each register a copy.

for lane in 0:16, in vectors of 8          for lane in 0:8
    t = 16 * i + lane                 =>       a_0 = X[16 * i + lane]
    a = X[t]                                   a_1 = X[16 * i + lane + 8]
    b = Y[i]                                   b = Y[i]
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

from tc.ir import build, walk
from tc.ir.dtypes import BOOL, I64
from tc.ir.expr import Const, Expr, Select, Var, axis
from tc.loops import (
    EXCHANGE,
    Address,
    Array,
    Declare,
    Element,
    For,
    If,
    Instruction,
    Intrinsic,
    Invoke,
    Let,
    Store,
    operands,
)

Symbol = Var | Array  # an array varies if it is declared in the loop, and the lanes may hold different values in it


def varies(varying: Container[Symbol], *roots: Expr) -> bool:
    """An exchange between lanes has no scalar form, even of a value that they all share."""
    return any(
        (n.array if isinstance(n, Element | Address) else n) in varying
        or (isinstance(n, Intrinsic) and n.primitive == EXCHANGE)
        for n in walk.nodes(*roots)
    )


def lane_stride(e: Expr, lane: Var, varying: Container[Symbol]) -> int | None:
    """What an `int64` grows by from one lane to the next, if that is constant."""
    terms = build.linear(e).terms
    return None if varies(varying, *(term for term in terms if term is not lane)) else terms.get(lane, 0)


def _varying(loop: For) -> set[Symbol]:
    found: set[Symbol] = {loop.var}
    declared: dict[Array, int] = {}  # under how many branches that the lanes may take differently

    def visit(body: Iterable[Instruction], branches: int) -> None:
        for instruction in body:
            differs = varies(found, *operands(instruction))
            match instruction:
                case Let(var) if differs:
                    found.add(var)
                case Declare(array):
                    declared[array] = branches
                case Store(array) if array in declared and (differs or branches > declared[array]):
                    found.add(array)
                case If(_, then, otherwise):
                    visit((*then, *otherwise), branches + differs)
                case For(var, body=inner):
                    found.update([var] * differs)
                    visit(inner, branches + differs)

    size = 0
    while size < len(found):
        size = len(found)
        visit(loop.body, 0)
    return found


class _Register:
    """The copy of a loop's symbols for one register's worth of lanes."""

    def __init__(self, loop: For, lane: Expr) -> None:
        self.values: dict[Expr, Expr] = {loop.var: lane}
        self.arrays: dict[Array, Array] = {}

    def of(self, e: Expr) -> Expr:
        def moved(node: Expr) -> Expr | None:
            if isinstance(node, Element) and node.array in self.arrays:
                return Element(self.arrays[node.array], node.offset)
            return None

        return walk.rewrite_all([e], moved, {v: self.values[v] for v in walk.variables(e) if v in self.values})[0]


class Lanes:
    """`body` is the loop's, over a `lane` that fills one register. `varying` has its symbols that are vectors."""

    def __init__(self, loop: For) -> None:
        self.lane = axis(loop.var.name, loop.lanes)
        self.varying: set[Symbol] = {self.lane}
        self._original = _varying(loop)
        registers = [_Register(loop, build.add(self.lane, first)) for first in range(0, loop.var.extent, loop.lanes)]
        self.body = self._copies(loop.body, registers)

    def _copies(self, body: Iterable[Instruction], registers: Sequence[_Register]) -> tuple[Instruction, ...]:
        return tuple(copy for instruction in body for copy in self._copy(instruction, registers))

    def _copy(self, instruction: Instruction, registers: Sequence[_Register]) -> Iterator[Instruction]:
        match instruction:
            case Let(var, value) if var in self._original:
                if isinstance(value, Select) and len(registers) > 1 and not varies(self._original, value.condition):
                    condition = Var("chosen", BOOL)
                    yield Let(condition, value.condition)
                    value = Select(condition, value.then, value.otherwise)
                for register in registers:
                    yield from self._let(var, register.of(value), register)
            case Declare(array) if array in self._original:
                for register in registers:
                    copy = register.arrays[array] = replace(array)
                    self.varying.add(copy)
                    yield Declare(copy)
            case Store(array, offset, value, op) if varies(self._original, *operands(instruction)):
                yield from (Store(r.arrays.get(array, array), r.of(offset), r.of(value), op) for r in registers)
            case Invoke(primitive, args) if varies(self._original, *args):
                yield from (Invoke(primitive, tuple(map(r.of, args))) for r in registers)
            case For(var, lo, hi, body=body) if var in self._original:
                for r in registers:
                    yield replace(instruction, lo=r.of(lo), hi=r.of(hi), body=self._copies(body, [r]))
            case For(body=body):
                yield replace(instruction, body=self._copies(body, registers))
            case If():
                yield from self._branches(instruction, registers)
            case _:
                yield instruction

    def _let(self, var: Var, value: Expr, register: _Register) -> Iterator[Instruction]:
        """An index keeps its stride in view, so that the accesses that use it can be whole vectors."""
        if isinstance(value, Const):  # as a guard is, for the registers that lie inside it
            register.values[var] = value
            return
        stride = (
            lane_stride(value, self.lane, self.varying) if var.dtype is I64 and not walk.has_checks(value) else None
        )
        if stride is None:
            copy = register.values[var] = Var(var.name, var.dtype, var.within)
            self.varying.add(copy)
            yield Let(copy, value)
            return
        steps = build.mul(self.lane, stride)
        first = build.sub(value, steps)
        named = Var(var.name, I64, (first.bounds[0], first.bounds[1] + 1))
        register.values[var] = build.add(named, steps)
        yield Let(named, first)

    def _branches(self, branch: If, registers: Sequence[_Register]) -> Iterator[Instruction]:
        groups: dict[Expr, list[_Register]] = defaultdict(list)
        for register in registers:
            groups[register.of(branch.condition)].append(register)
        for condition, group in groups.items():
            if condition is build.TRUE or condition is build.FALSE:
                yield from self._copies(branch.then if condition is build.TRUE else branch.otherwise, group)
            else:
                yield If(condition, self._copies(branch.then, group), self._copies(branch.otherwise, group))
