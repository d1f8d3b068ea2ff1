"""Builds the loop IR: every mapping lowers its kernel through an `Emitter`.

A mapping decides which points a thread takes, substitutes their coordinates into the kernel's expressions, and hands
over all of them at once. The emitter computes what they share once, issues independent loads together, and turns
aligned neighbours into vector accesses.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tc.diagnostics import Origin
from tc.ir import build, walk
from tc.ir.build import Linear, Operand
from tc.ir.dtypes import I64, DType
from tc.ir.expr import Check, Const, Expr, Load, Select, Tensor, Var
from tc.ir.kernel import Output
from tc.ir.program import Update
from tc.loops import Array, Comment, Copy, Declare, Element, For, If, Instruction, Let, Store
from tc.schedule.memory import Memory, Placement, aligned

Known = dict[Expr, Expr]  # what stands for each node that has been evaluated

_DEEPEST = 6  # an expression nested deeper than this is given a name
_LARGEST_TERNARY = 24  # nodes in the sides of a guarded read that is written as ?: rather than as an if
_LONGEST_COMMENT = 160


def variable(name: str, value: Expr) -> Var:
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
        var = variable(name, value)
        self.emit(Let(var, value))
        return var

    def coordinate(self, value: Expr, name: str) -> Expr:
        """Names the terms of an index expression, and keeps its factors and constant in view for alignment."""
        form = build.linear(value)
        named = [Linear({self.let(term, name): factor}) for term, factor in form.terms.items()]
        return sum(named, Linear({}, form.constant)).expr()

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
        done = _Evaluation(self, roots, known, keep).run()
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


class _Evaluation:
    """One call of `Emitter.values`. Loads and guarded reads go out in waves, each as early as it can."""

    def __init__(self, emitter: Emitter, roots: Sequence[Expr], known: Known, keep: set[Expr]) -> None:
        self.emitter, self.roots, self.keep = emitter, roots, keep
        self.done = dict(known)
        self.offsets: dict[Expr, Linear] = {}
        self.depth: dict[Expr, int] = {}
        self.lazy = self._lazy_selects()
        self.order = list(walk.nodes(*roots, stop=known, children=self._needs))
        self.uses = Counter([*roots, *(child for node in self.order for child in self._needs(node))])

    def _lazy_selects(self) -> set[Expr]:
        """Those with a side that must not be evaluated unless it is taken."""
        risky: set[Expr] = set()
        lazy: set[Expr] = set()
        certain = set(walk.nodes(*self.roots, stop=self.done, children=walk.always_evaluated))
        for node in walk.nodes(*self.roots, stop=self.done):
            if isinstance(node, Select) and not risky.isdisjoint((node.then, node.otherwise)):
                lazy.add(node)
            unsafe = isinstance(node, Check) or (isinstance(node, Load) and not self.emitter.may_speculate(node))
            if node not in certain and (unsafe or not risky.isdisjoint(node.children)):
                risky.add(node)
        return lazy

    def _offset(self, load: Load) -> Linear:
        if load not in self.offsets:
            self.offsets[load] = self.emitter.place(load.tensor).offset(load.subscripts)
        return self.offsets[load]

    def _needs(self, node: Expr) -> Sequence[Expr]:
        if isinstance(node, Load):
            return list(self._offset(node).terms)
        return node.children[:1] if node in self.lazy else node.children

    def run(self) -> Known:
        wave: dict[Expr, int] = {}
        waves: dict[int, list[Expr]] = defaultdict(list)
        for node in self.order:
            waits = isinstance(node, Load) or node in self.lazy
            wave[node] = max((wave.get(child, 0) for child in self._needs(node)), default=0) + waits
            if waits:
                waves[wave[node]].append(node)
        for _, nodes in sorted(waves.items()):
            self._compute([child for node in nodes for child in self._needs(node)])
            self._load([node for node in nodes if isinstance(node, Load)])
            self._branch([node for node in nodes if isinstance(node, Select)])
        self._compute(self.roots)
        return self.done

    def _compute(self, roots: Sequence[Expr]) -> None:
        for node in list(walk.nodes(*roots, stop=self.done)):
            value = node.rebuilt([self.done[child] for child in node.children])
            self.depth[node] = 1 + max((self.depth.get(child, 0) for child in node.children), default=0)
            self._record(node, value)

    def _record(self, node: Expr, value: Expr) -> None:
        shared = self.uses[node] > 1 and not (isinstance(value, Element) and value.array.space == "register")
        if shared or node in self.keep or self.depth.get(node, 0) > _DEEPEST:
            value, self.depth[node] = self.emitter.let(value), 0
        self.done[node] = value

    def _load(self, loads: Sequence[Load]) -> None:
        by_array: dict[Array, list[Load]] = defaultdict(list)
        for load in loads:
            by_array[self.emitter.place(load.tensor).array].append(load)
        for array, group in by_array.items():
            offsets = self.emitter.evaluate_offsets([self.offsets[load] for load in group], self.done)
            self.done.update(zip(group, self.emitter.read(array, offsets)))

    def _branch(self, selects: Sequence[Select]) -> None:
        by_condition: dict[Expr, list[Select]] = defaultdict(list)
        for select in selects:
            by_condition[select.condition].append(select)
        for condition, group in by_condition.items():
            if len(group) == 1 and (sides := self._as_trees(group[0].children[1:])):
                self.done[group[0]] = self.emitter.let(Select(self.done[condition], *sides))
                continue
            cells = [element(self.emitter.registers("chosen", select.dtype)) for select in group]
            sides_code = []
            for side in ([s.then for s in group], [s.otherwise for s in group]):
                with self.emitter.block() as code:
                    for cell, value in zip(cells, self.emitter.values(side, self._named())):
                        self.emitter.assign(cell, value)
                sides_code.append(tuple(code))
            self.emitter.emit(If(self.done[condition], *sides_code))
            self.done.update(zip(group, cells))

    def _named(self) -> Known:
        """What has been evaluated and is cheap to mention again."""
        return {node: value for node, value in self.done.items() if isinstance(value, Var | Element)}

    def _as_trees(self, sides: Sequence[Expr]) -> list[Expr] | None:
        """The sides with their loads in place, if they are small enough to write out with no names."""
        trees: Known = {}
        sizes: dict[Expr, int] = {}

        def parts(node: Expr) -> Sequence[Expr]:
            if isinstance(self.done.get(node), Var | Element):
                return ()
            return list(self._offset(node).terms) if isinstance(node, Load) else node.children

        for node in walk.nodes(*sides, children=parts):
            sizes[node] = 1 + sum(sizes[part] for part in parts(node))
            if sizes[node] > _LARGEST_TERNARY:
                return None
            if isinstance(self.done.get(node), Var | Element):
                trees[node] = self.done[node]
            elif isinstance(node, Load):
                (offset,) = self.emitter.evaluate_offsets([self.offsets[node]], trees)
                trees[node] = Element(self.emitter.place(node.tensor).array, offset.expr())
            else:
                trees[node] = node.rebuilt([trees[child] for child in node.children])
        return [trees[side] for side in sides]
