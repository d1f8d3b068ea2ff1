"""Kernels: the groups of statements that fusion makes, and where their values live."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from tc.diagnostics import Origin
from tc.ir import build, walk
from tc.ir.dtypes import DType
from tc.ir.expr import Expr, Load, Op, Tensor, Var, extent
from tc.ir.program import (
    Loop,
    Map,
    Program,
    Range,
    Reduce,
    Statement,
    Step,
    Update,
    bounds_of,
    domain,
    expressions,
    loops,
    reads,
    statements,
    writes,
)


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
    phases: tuple[Step, ...]
    stored: frozenset[Tensor]  # what has to reach memory; the rest lives only in the kernel
    boundary: str = ""  # why the next statement is not in it
    order: tuple[str, ...] = ()  # what keeps each loop in it, or around it, in order

    @property
    def points(self) -> int:
        return extent(self.outer)

    @property
    def statements(self) -> list[Statement]:
        return list(statements(self.phases))

    @property
    def reductions(self) -> list[Reduce]:
        return [s for s in self.statements if isinstance(s, Reduce)]

    @property
    def maps_and_updates(self) -> list[Map | Update]:
        return [s for s in self.statements if not isinstance(s, Reduce)]

    @property
    def has_loop(self) -> bool:
        return any(isinstance(phase, Loop) for phase in self.phases)

    @property
    def inputs(self) -> list[Tensor]:
        made = {t for phase in self.phases for t in writes(phase)}
        return list(dict.fromkeys(t for phase in self.phases for t in reads(phase) if t not in made))

    @property
    def scalars(self) -> list[Var]:
        """The variables that it does not bind: launch scalars, and those of the loops around it."""
        counted = [loop.range for loop in loops(self.phases)]
        bound = {r.index for r in (*counted, *(r for s in self.statements for r in domain(s)))}
        return [v for v in walk.variables(*expressions(self.statements), *bounds_of(counted)) if v not in bound]

    @property
    def needed(self) -> list[Expr]:
        """Conditions on the outer point. Where one is false, the kernel stores nothing and checks nothing."""
        if self.has_loop:
            return []
        acting = (s for s in self.statements if s.target in self.stored or walk.has_checks(*s.expressions))
        lists = [build.conjuncts(self.output(s).predicate) for s in acting]
        inner = {r.index for s in self.statements for r in domain(s)}.difference(self.outer)
        made = {s.target for s in self.statements}
        return [
            c
            for c in (lists[0] if lists else ())
            if all(c in takewhile(lambda other: not other.checked, own) for own in lists)
            if walk.is_harmless(c) and not walk.mentions(c, inner) and made.isdisjoint(walk.tensors(c))
        ]

    def inner(self, statement: Statement) -> tuple[Var, ...]:
        return tuple(a for a in statement.axes if a not in self.outer and a.extent != 1)

    def substituted(self) -> tuple[list[Reduce], list[Output]]:
        """The kernel with each `Map` written out where it is read. For kernels with no `Loop`.

        What is left reads only memory and the targets of earlier reductions.
        """
        maps: dict[Tensor, Map] = {}
        reductions, outputs = [], []
        for original in self.statements:
            phase = original.rewritten(written_out(maps))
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
        return Output(phase, ranges, subscripts, value, phase.needed)


@dataclass(frozen=True)
class Output:
    """A store that a kernel makes at each of its outer points, for each point of `ranges`."""

    statement: Statement
    ranges: tuple[Range, ...]
    subscripts: tuple[Expr, ...]
    value: Expr
    predicate: Expr = build.TRUE

    @classmethod
    def of(cls, tensor: Tensor, subscripts: Sequence[Expr], value: Expr, origin: Origin) -> Output:
        """One store to a tensor that a mapping has made up."""
        return cls(Map(tensor, (), value, origin), (), tuple(subscripts), value)

    @property
    def tensor(self) -> Tensor:
        return self.statement.target

    @property
    def written(self) -> Load:
        return Load(self.tensor, self.subscripts)

    @property
    def expressions(self) -> list[Expr]:
        return [self.value, self.predicate, *self.subscripts]

    def at(self, point: Mapping[Expr, Expr]) -> Output:
        """With the variables, or any other nodes, of `point` replaced."""
        return self.with_expressions(walk.rewrite_all(self.expressions, given=point))

    def reading(self, values: Mapping[Tensor, Expr]) -> Output:
        """With `values` for the loads of those tensors."""

        def rule(node: Expr) -> Expr | None:
            return values.get(node.tensor) if isinstance(node, Load) else None

        return self.with_expressions(walk.rewrite_all(self.expressions, rule))

    def with_expressions(self, expressions: Sequence[Expr]) -> Output:
        value, predicate, *subscripts = expressions
        return Output(self.statement, self.ranges, tuple(subscripts), value, predicate)


@dataclass(frozen=True)
class Split:
    """How a device would like a kernel's reductions cut into parts, which a second kernel merges."""

    parts: int
    order: tuple[int, ...]  # the positions of the ranges, the slowest in memory first
    unit: int = 1  # a part of the fastest range is a multiple of this
    fewest: int | None = None  # parts that will do as well, if they come out equal
    operands: DType | None = None  # that the whole may round its products' operands to, and so may the parts


def written_out(maps: Mapping[Tensor, Map]) -> walk.Rule:
    """A rule that computes an element of one of these tensors where it is read."""

    def expand(node: Expr) -> Expr | None:
        if not isinstance(node, Load) or node.tensor not in maps:
            return None
        maker = maps[node.tensor]
        return walk.substitute(maker.value, {a: s for a, s in zip(maker.axes, node.subscripts) if a is not s})

    return expand


@dataclass(frozen=True)
class Ruling:
    """What a device makes of a loop."""

    runs_inside: bool  # one kernel, rather than repeating its launches
    takes_starts: bool  # that kernel should also make the values that the loop starts from
    order: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Repeated:
    """A loop that repeats its launches."""

    range: Range
    body: tuple[Kernel | Repeated, ...]
    test: Kernel | None = None  # stores one `bool`: whether the loop's `Flag` is still true anywhere

    @property
    def period(self) -> int:
        """Only one iteration in so many has any effect."""
        members = [s for kernel in kernels(self.body) for s in kernel.statements]
        guards = [build.conjuncts(s.predicate) for s in members if isinstance(s, Update)]
        if not guards or walk.has_checks(*expressions(members)):
            return 1
        divisors = [build.known(e.args[1]) for e in walk.nodes(*guards[0]) if isinstance(e, Op) and e.name == "mod"]
        return next((n for n in divisors if n and n > 0 and all(self.range.every(n) in own for own in guards)), 1)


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
