"""Finds the axes along which a group of statements is independent, and makes them a kernel's outer axes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from tc.analysis.ties import UnionFind
from tc.ir import walk
from tc.ir.expr import Expr, Tensor, Var, axis
from tc.ir.kernel import Kernel
from tc.ir.program import Loop, Range, Statement, Step, Update, loops, statements, steps

Siblings = Sequence[tuple[Statement, Statement]]  # of one shape, and to be run in step though neither reads the other


class _Ties(UnionFind):
    """Union-find over statements' axes `(statement, variable)` and tensors' axes `(tensor, position)`."""

    def __init__(self) -> None:
        super().__init__()
        self.crossed: list[Hashable] = []  # axes along which some point reads or writes another's element

    def access(self, statement: Statement, tensor: Tensor, subscripts: Sequence[Expr]) -> None:
        for position, (subscript, extent) in enumerate(zip(subscripts, tensor.shape)):
            if isinstance(subscript, Var) and subscript in statement.axes and subscript.extent == extent:
                self.tie((statement, subscript), (tensor, position))
            else:
                self.crossed.append((tensor, position))

    def same(self, *tensors: Tensor) -> None:
        for other in tensors[1:]:
            for position in range(len(other.shape)):
                self.tie((tensors[0], position), (other, position))


def shared_axes(phases: Sequence[Step], siblings: Siblings = ()) -> list[dict[Statement, Var]]:
    """For each axis that all the statements share, each one's own variable for it."""
    members, repeats, ties = list(statements(phases)), list(loops(phases)), _Ties()
    inside = {s.target for s in members if repeats or not isinstance(s, Update)}
    for carry in (carry for loop in repeats for carry in loop.carries):
        inside.update((carry.current, carry.final))
        ties.same(carry.initial, carry.current, carry.next, carry.final)
    for s in members:
        if not isinstance(s, Update):
            ties.access(s, s.target, s.axes)
        elif repeats:
            inside.add(s.base)
            ties.same(s.base, s.target)
            ties.access(s, s.target, s.subscripts)
    for s in members:
        for load in walk.loads(*s.expressions):
            if load.tensor in inside:
                ties.access(s, load.tensor, load.subscripts)
    for a, b in siblings:
        for mine, theirs in zip(a.axes, b.axes):
            ties.tie((a, mine), (b, theirs))

    classes: dict[Hashable, list[tuple[Statement, Var]]] = defaultdict(list)
    for s in reversed(members):
        for variable in s.axes:
            if variable.extent != 1:
                classes[ties.find((s, variable))].append((s, variable))
    crossed = set(map(ties.find, ties.crossed))
    held = Counter((ties.find((t, n)), t) for t in inside for n in range(len(t.shape)))
    return [
        dict(axes)
        for root, axes in classes.items()
        if root not in crossed
        and len(axes) == len(dict(axes)) == len(members)
        and all(held[root, tensor] == 1 for tensor in inside)
    ]


def kernel_of(phases: Sequence[Step], siblings: Siblings = ()) -> Kernel:
    """With nothing stored yet."""
    shared = shared_axes(phases, siblings)
    outer = tuple(axis(first.name, first.extent) for first in (next(iter(axes.values())) for axes in shared))

    def rename(step: Step) -> Step:
        if isinstance(step, Loop):
            return replace(step, body=tuple(map(rename, steps(step.body))))
        new = {axes[step]: variable for axes, variable in zip(shared, outer)}
        step = step.rewritten(given=new)
        if isinstance(step, Update):
            return replace(step, ranges=tuple(Range.of(new[r.index]) if r.index in new else r for r in step.ranges))
        return replace(step, axes=tuple(new.get(a, a) for a in step.axes))

    return Kernel(outer, tuple(map(rename, phases)), frozenset())
