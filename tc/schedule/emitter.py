"""Builds the loop IR: every mapping lowers its kernel through an `Emitter`.

A mapping decides which points a thread takes, substitutes their coordinates into the kernel's expressions, and hands
over all of them at once. The emitter computes what they share once, issues independent loads together, and turns
aligned neighbours into vector accesses.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tc.analysis import bounds
from tc.ir import build
from tc.ir.build import Operand
from tc.ir.dtypes import I64
from tc.ir.expr import Const, Expr, Var
from tc.ir.kernel import Output
from tc.ir.program import Update
from tc.loops import Array, For, If, Store
from tc.schedule.builder import Builder
from tc.schedule.evaluation import Evaluation, Known

Point = dict[Expr, Expr]  # what stands for each axis, or for any other node


class Emitter(Builder):
    @contextmanager
    def loop(
        self, name: str, lo: Operand, hi: Operand, step: int = 1, unroll: int | None = None, going: Expr | None = None
    ) -> Iterator[Expr]:
        """Yields the index, which is a constant if there is just one iteration. For `going`, see `For`."""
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
            self.emit(For(index, first, end, step, tuple(body), unroll, going=going))

    @contextmanager
    def when(self, condition: Expr, known: Known | None = None) -> Iterator[None]:
        condition = self.value(condition, known)
        with self.block() as body:
            yield
        if condition is build.TRUE:
            self.emit(*body)
        elif condition is not build.FALSE and body:
            self.emit(If(condition, tuple(body)))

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

    def store(self, outputs: Sequence[Output], known: Known | None = None) -> None:
        """Makes stores whose coordinates have all been substituted. Their loads all come first."""
        guarded: dict[Expr, list[Output]] = defaultdict(list)
        for output in outputs:
            guarded[output.predicate].append(output)
        known = dict(known or {})
        plain = not any(isinstance(o.statement, Update) and o.statement.op for o in outputs)
        if len(guarded) < 2 or self._vector == 1 or not plain or not all(map(bounds.is_positional, guarded)):
            self._store_each(guarded, known)
            return
        # Only at the edge of a range do the lanes of a vector differ.
        every = self.value(build.both(*guarded), known)
        with self.block() as together:
            self._store(outputs, known)
        with self.block() as apart:
            self._store_each(guarded, known)
        self.emit(If(every, tuple(together), tuple(apart)))

    def _store_each(self, guarded: Mapping[Expr, list[Output]], known: Known) -> None:
        outputs = [output for group in guarded.values() for output in group]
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
