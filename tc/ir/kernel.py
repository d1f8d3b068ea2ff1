"""Kernels: the groups of statements that fusion makes, and where their values live."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Tensor, Var
from tc.ir.program import Loop, Map, Program, Range, Reduce, Statement, Update, reads, statements, writes

Phase = Statement | Loop


@dataclass(frozen=True, eq=False)
class Kernel:
    """Phases that run in order for each point of `outer`. The points are independent of each other.

    Every statement has each of the `outer` variables among its axes, and its other axes are *inner*. A phase reads
    what another made only at its own outer point, with the bare variables as those subscripts. Axes of length 1
    are neither outer nor inner, and appear in no expression. No axis has length 0, though a range may be empty.

    An `Update` is in place. Outside a kernel with a `Loop`, no phase reads its target, and a phase reads its base
    only where no other point writes; then no phase has inner axes, and a point stores only after all its loads.
    """

    outer: tuple[Var, ...]
    phases: tuple[Phase, ...]
    stored: frozenset[Tensor]  # what has to reach memory; the rest lives only in the kernel
    boundary: str = ""  # why the next statement is not in it

    @property
    def points(self) -> int:
        return math.prod(a.extent for a in self.outer)

    @property
    def statements(self) -> list[Statement]:
        return list(statements(self.phases))

    @property
    def reductions(self) -> list[Reduce]:
        return [s for s in self.statements if isinstance(s, Reduce)]

    @property
    def has_loop(self) -> bool:
        return any(isinstance(phase, Loop) for phase in self.phases)

    @property
    def inputs(self) -> list[Tensor]:
        made = {t for phase in self.phases for t in writes(phase)}
        return list(dict.fromkeys(t for phase in self.phases for t in reads(phase) if t not in made))

    def inner(self, statement: Statement) -> tuple[Var, ...]:
        return tuple(a for a in statement.axes if a not in self.outer and a.extent != 1)

    def substituted(self) -> tuple[list[Reduce], list[Output]]:
        """The kernel with each `Map` written out where it is read. For kernels with no `Loop`.

        What is left reads only memory and the targets of earlier reductions.
        """
        maps: dict[Tensor, Map] = {}

        def expand(node: Expr) -> Expr | None:
            return (
                value_at(maps[node.tensor], node.subscripts) if isinstance(node, Load) and node.tensor in maps else None
            )

        reductions, outputs = [], []
        for original in self.statements:
            phase = original.rewritten(lambda roots: walk.rewrite_all(roots, expand))
            if isinstance(phase, Map):
                maps[phase.target] = phase
            elif isinstance(phase, Reduce):
                reductions.append(phase)
            if phase.target in self.stored:
                outputs.append(self.output(phase))
        return reductions, outputs

    def output(self, phase: Statement) -> Output:
        ranges = tuple(map(Range.of, self.inner(phase)))
        if isinstance(phase, Update):
            ranges += tuple(r for r in phase.ranges if not r.constant)
            return Output(phase, ranges, phase.subscripts, phase.value, phase.predicate)
        subscripts = tuple(map(build.subscript, phase.axes))
        value = phase.value if isinstance(phase, Map) else build.load(phase.target, subscripts)
        return Output(phase, ranges, subscripts, value)


@dataclass(frozen=True)
class Output:
    """A store that a kernel makes at each of its outer points, for each point of `ranges`."""

    statement: Statement
    ranges: tuple[Range, ...]
    subscripts: tuple[Expr, ...]
    value: Expr
    predicate: Expr = build.TRUE

    @property
    def tensor(self) -> Tensor:
        return self.statement.target

    @property
    def expressions(self) -> list[Expr]:
        return [self.value, self.predicate, *self.subscripts]

    def at(self, point: Mapping[Expr, Expr]) -> Output:
        """With the variables, or any other nodes, of `point` replaced."""
        return self.with_expressions(walk.rewrite_all(self.expressions, given=point))

    def with_expressions(self, expressions: Sequence[Expr]) -> Output:
        value, predicate, *subscripts = expressions
        return Output(self.statement, self.ranges, tuple(subscripts), value, predicate)


def value_at(statement: Map, subscripts: Sequence[Expr]) -> Expr:
    return walk.substitute(statement.value, {a: s for a, s in zip(statement.axes, subscripts) if a is not s})


@dataclass(frozen=True, eq=False)
class Repeated:
    """A loop that repeats its launches."""

    range: Range
    body: tuple[Kernel | Repeated, ...]


@dataclass(frozen=True, eq=False)
class Fused:
    """`storage` gives, for a tensor that shares memory with others, the one that stands for them all.

    That is the parameter or the result, if one is among them. `program.results` are distinct, and none is a parameter.
    """

    program: Program
    body: tuple[Kernel | Repeated, ...]
    storage: Mapping[Tensor, Tensor]


def kernels(body: Sequence[Kernel | Repeated]) -> Iterator[Kernel]:
    for step in body:
        yield from kernels(step.body) if isinstance(step, Repeated) else (step,)
