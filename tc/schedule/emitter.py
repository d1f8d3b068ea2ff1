"""Builds the loop IR: every mapping lowers its kernel through an `Emitter`.

A mapping decides which points a thread takes, substitutes their coordinates into the kernel's expressions, and hands
over all of them at once. The emitter computes what they share once, issues independent loads together, and turns
aligned neighbours into vector accesses.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tc.diagnostics import Origin
from tc.ir import build
from tc.ir.build import Linear, Operand
from tc.ir.dtypes import I64, DType
from tc.ir.expr import Const, Expr, Load, Tensor, Var
from tc.ir.kernel import Output
from tc.ir.program import Update
from tc.loops import Array, Comment, Copy, Declare, Element, For, If, Instruction, Let, Store
from tc.schedule.evaluation import Evaluation, Known
from tc.schedule.memory import Memory, Placement, aligned

Point = dict[Expr, Expr]  # what stands for each axis, or for any other node

_LONGEST_COMMENT = 160


def _variable(name: str, value: Expr) -> Var:
    """A variable that can hold `value`."""
    least, most = value.bounds
    return Var(name, value.dtype, (least, most + 1) if value.dtype.is_integer else None)


def element(array: Array, offset: Operand = 0) -> Element:
    return Element(array, build.as_expr(offset))


class Emitter:
    def __init__(self, memory: Memory, vector: int | None = None) -> None:
        """`vector` is the most elements in one access, which is 16 bytes at most in any case."""
        self.memory = memory
        self.local: dict[Tensor, Placement] = {}  # tensors that the mapping keeps in registers or shared memory
        self.unrolled: set[Var] = set()  # indices that the compiler will turn into constants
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

    @contextmanager
    def loop(self, name: str, lo: Operand, hi: Operand, step: int = 1, unroll: int | None = None) -> Iterator[Expr]:
        """Yields the index, which is a constant if there is just one iteration."""
        first, end = self.values([build.as_expr(lo), build.as_expr(hi)])
        if isinstance(first, Const) and isinstance(end, Const) and 0 < end.value - first.value <= step:
            yield first
            return
        end = self.let(end, f"{name}_end")
        index = Var(name, I64, (first.bounds[0], end.bounds[1]))
        if unroll == 0:
            self.unrolled.add(index)
        with self.block() as body:
            yield index
        if first.bounds[0] < end.bounds[1]:
            self.emit(For(index, first, end, step, tuple(body), unroll))

    @contextmanager
    def when(self, condition: Expr, known: Known | None = None) -> Iterator[None]:
        condition = self.value(condition, known)
        with self.block() as body:
            yield
        if condition is build.TRUE:
            self.emit(*body)
        elif condition is not build.FALSE and body:
            self.emit(If(condition, tuple(body)))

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

    # Values

    def value(self, root: Expr, known: Known | None = None) -> Expr:
        return self.values([root], known)[0]

    def values(self, roots: Sequence[Expr], known: Known | None = None, keep: Iterable[Expr] = ()) -> list[Expr]:
        """Evaluates `roots`, and returns for each an expression with no `Load`, to be used at once.

        Nodes in `known` are not evaluated again, and those in `keep` are added to it. So it serves only within the
        block where it was filled, and until something that it read is written.
        """
        known = {} if known is None else known
        keep = set(keep)
        done = Evaluation(self, roots, known, keep).run()
        known.update({node: done[node] for node in keep if node in done})
        return [done[root] for root in roots]

    def may_speculate(self, load: Load) -> bool:
        """Whether the load is harmless even where its guard is false."""
        inside = build.in_bounds(load.subscripts, load.tensor.shape)
        return inside and load.tensor not in self.local and not self.memory.is_updated(load.tensor)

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

    def store(self, outputs: Sequence[Output], known: Known | None = None) -> None:
        """Makes stores whose coordinates have all been substituted. Their loads all come first."""
        guarded: dict[Expr, list[Output]] = defaultdict(list)
        for output in outputs:
            guarded[output.predicate].append(output)
        known = dict(known or {})
        if len(guarded) > 1 and any(isinstance(output.statement, Update) for output in outputs):
            # One group's store could change what another has yet to load.
            early = [build.select(o.predicate, e, 0) for o in outputs for e in (o.value, *o.subscripts)]
            self.values([*guarded, *early], known, keep=[*guarded, *early])
            for predicate, group in guarded.items():
                group[:] = [o.with_expressions([build.select(predicate, e, 0) for e in o.expressions]) for o in group]
        for predicate, group in guarded.items():
            with self.when(predicate, known):
                self._store(group, known)

    def _store(self, outputs: Sequence[Output], known: Known) -> None:
        forms = [self.place(o.tensor).offset(o.subscripts) for o in outputs]
        roots = [*(o.value for o in outputs), *dict.fromkeys(term for form in forms for term in form.terms)]
        in_place = any(isinstance(o.statement, Update) for o in outputs)
        done = dict(zip(roots, self.values(roots, dict(known), keep=roots if in_place else ())))
        offsets = self.evaluate_offsets(forms, done)
        plain: dict[Array, list[int]] = defaultdict(list)
        for n, output in enumerate(outputs):
            array = self.place(output.tensor).array
            if isinstance(output.statement, Update) and output.statement.op:
                self.emit(Store(array, offsets[n].expr(), done[output.value], output.statement.op))
            else:
                plain[array].append(n)
        for array, positions in plain.items():
            self.write(array, [offsets[n] for n in positions], [done[outputs[n].value] for n in positions])
