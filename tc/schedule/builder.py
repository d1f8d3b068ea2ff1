"""Collects the instructions of one nest: its blocks, variables and arrays, and accesses by vectors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tc.diagnostics import Origin
from tc.ir import build
from tc.ir.build import Linear, Operand
from tc.ir.dtypes import I64, DType
from tc.ir.expr import Const, Expr, Load, Tensor, Var
from tc.loops import Array, Comment, Copy, Declare, Element, Instruction, Let, Store
from tc.schedule.memory import Memory, Placement, aligned

_LONGEST_COMMENT = 160


def _variable(name: str, value: Expr) -> Var:
    """A variable that can hold `value`."""
    least, most = value.bounds
    return Var(name, value.dtype, (least, most + 1) if value.dtype.is_integer else None)


def element(array: Array, offset: Operand = 0) -> Element:
    return Element(array, build.as_expr(offset))


class Builder:
    def __init__(self, memory: Memory, vector: int | None = None) -> None:
        """`vector` is the most elements in one access, which is 16 bytes at most in any case."""
        self.memory = memory
        self.local: dict[Tensor, Placement] = {}  # tensors that the mapping keeps in registers or shared memory
        self.unrolled: set[Var] = set()  # indices that the compiler will turn into constants
        self.stages: set[Expr] = set()  # variables that say which stage of a pipeline a step uses
        self._vector = vector or 16
        self._blocks: list[list[Instruction]] = [[]]

    # Structure

    def emit(self, *instructions: Instruction) -> None:
        self._blocks[-1] += instructions

    def finish(self) -> tuple[Instruction, ...]:
        return tuple(self._blocks.pop())

    @contextmanager
    def block(self) -> Iterator[list[Instruction]]:
        """Collects what is emitted inside, rather than adding it to the body."""
        self._blocks.append([])
        yield self._blocks[-1]
        self._blocks.pop()

    def comment(self, origins: Iterable[Origin]) -> None:
        """Puts the authors' statements above the code that they became."""
        for text in dict.fromkeys(" ".join(origin.span.text.split()) for origin in origins):
            self.emit(Comment(text if len(text) <= _LONGEST_COMMENT else text[:_LONGEST_COMMENT] + " ..."))

    # Variables and arrays

    def let(self, value: Expr, name: str = "t") -> Expr:
        """Names an expression that has no `Load`. A name hides what its value is a multiple of: see `coordinate`."""
        if isinstance(value, Const | Var):
            return value
        var = _variable(name, value)
        self.emit(Let(var, value))
        return var

    def coordinate(self, value: Expr, name: str) -> Expr:
        """Names the terms of an index expression, and keeps its factors and constant in view for alignment."""
        form = build.linear(value)
        named = [Linear({self.let(term, name): factor}) for term, factor in form.terms.items()]
        return sum(named, Linear({}, form.constant)).expr()

    def narrowed(self, name: str, value: Expr, end: int) -> Expr:
        """Names a value that the enclosing guard has shown to lie in `0:end`, so that later folding knows it."""
        index = Var(name, I64, (max(0, value.bounds[0]), min(end, value.bounds[1] + 1)))
        if index.bounds[0] == index.bounds[1]:
            return build.const(index.bounds[0])
        self.emit(Let(index, value))
        return index

    def registers(self, name: str, dtype: DType, size: int = 1) -> Array:
        return self._declare(Array(name, dtype, size, "register"))

    def shared(self, name: str, dtype: DType, size: int, alignment: int = 16) -> Array:
        return self._declare(Array(name, dtype, size, "shared", alignment))

    def _declare(self, array: Array) -> Array:
        self.emit(Declare(array))
        return array

    def mutable(self, name: str, initial: Expr) -> Element:
        cell = element(self.registers(name, initial.dtype))
        self.assign(cell, initial)
        return cell

    def assign(self, target: Element, value: Expr) -> None:
        self.emit(Store(target.array, target.offset, value))

    def place(self, tensor: Tensor) -> Placement:
        return self.local.get(tensor) or self.memory.place(tensor)

    # Memory

    def may_speculate(self, load: Load) -> bool:
        """Whether the load is harmless even where its guard is false."""
        inside = build.in_bounds(load.subscripts, load.tensor.shape)
        settled = not self.memory.is_updated(load.tensor) and not self.memory.is_partial(load.tensor)
        return inside and settled and load.tensor not in self.local

    def runs(self, array: Array, offsets: Sequence[Linear]) -> Iterator[list[int]]:
        """Partitions the positions of `offsets` into those that one access can serve, in order of address."""
        groups: dict[object, dict[int, int]] = defaultdict(dict)
        for position, offset in enumerate(offsets):
            if groups[frozenset(offset.terms.items())].setdefault(offset.constant, position) != position:
                yield [position]
        widest = 1 if array.space == "register" else min(self._vector, 16 // array.dtype.bytes)
        counts = [n for n in (16, 8, 4, 2) if n <= widest and n * array.dtype.bytes >= 4]
        for group in groups.values():
            for start in sorted(group):
                if start in group:
                    fits = (n for n in counts if all(start + k in group for k in range(n)))
                    count = next((n for n in fits if aligned(array, offsets[group[start]], n)), 1)
                    yield [group.pop(start + k) for k in range(count)]

    def read(self, array: Array, offsets: Sequence[Linear], name: str | None = None) -> list[Expr]:
        """Loads elements, by vectors where it can. The offsets have no `Load`."""
        found: dict[int, Expr] = {}
        for run in self.runs(array, offsets):
            start = offsets[run[0]].expr()
            if len(run) == 1:
                found[run[0]] = self.let(Element(array, start), name or f"{array.name}_at")
            else:
                lanes = self.registers(name or f"{array.name}_at", array.dtype, len(run))
                self.emit(Copy(lanes, build.const(0), array, start, len(run)))
                found.update({position: element(lanes, lane) for lane, position in enumerate(run)})
        return [found[position] for position in range(len(offsets))]

    def write(self, array: Array, offsets: Sequence[Linear], values: Sequence[Expr]) -> None:
        """Stores elements, by vectors where it can. Neither offsets nor values have a `Load`."""
        for run in self.runs(array, offsets):
            start = offsets[run[0]].expr()
            if len(run) == 1:
                self.emit(Store(array, start, values[run[0]]))
                continue
            lanes = self.registers(f"{array.name}_new", array.dtype, len(run))
            for lane, position in enumerate(run):
                self.assign(element(lanes, lane), values[position])
            self.emit(Copy(array, start, lanes, build.const(0), len(run)))

    def evaluate_offsets(self, forms: Sequence[Linear], done: Mapping[Expr, Expr]) -> list[Linear]:
        """The forms over what stands for their terms."""
        return [sum((Linear({done[t]: f}) for t, f in form.terms.items()), Linear({}, form.constant)) for form in forms]
