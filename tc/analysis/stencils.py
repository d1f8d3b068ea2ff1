"""Recognises statements as a pipeline of stencils, and finds how much of each stage one tile of the results needs.

B(y, x) = I(y, x) + I(y, x + 1)            a tile of O, rows a:b, needs rows a:b + 2 of B,
O(y, x) = B(y, x) + B(y + 2, x)            which the next tile down computes again in part
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tc.diagnostics import Origin
from tc.ir import build, walk
from tc.ir.dtypes import I64
from tc.ir.expr import COMPARISONS, Expr, Op, Tensor, Var, axis
from tc.ir.factors import accumulate
from tc.ir.kernel import Output
from tc.ir.program import Map, Reduce, Statement, Step, Update, domain, origins, reads, volume
from tc.poly import halos

Interval = tuple[int, int]

_LARGEST_WINDOW = 128  # terms of a reduction, which are written out
_WIDEST_REACH = 128  # of one read from its own point
_MOST_NODES = 6000
_EDGE_OPS = COMPARISONS | {"min", "max", "mod", "abs"}


@dataclass(frozen=True)
class Side:
    """One axis of a stage. A tile `a:b` of its `dimension` needs it from `a + halo[0]` to `b + halo[1]`.

    Within `interior` no guard or clamp of this axis has any effect. On a periodic axis, the coordinates run on past
    both ends. Swept in order, it runs `halo[1]` ahead of the results, and its last `window` slices are still needed.
    """

    index: Var
    dimension: int
    halo: Interval
    interior: Interval
    window: int


@dataclass(frozen=True)
class Stage:
    """Either later stages read it, and it is `kept` in a tile's own memory, or it is stored."""

    sides: tuple[Side, ...]
    output: Output
    kept: bool
    origins: tuple[Origin, ...]

    @functools.cached_property
    def inner_indices(self) -> tuple[Var, ...]:
        return tuple(Var(side.index.name, I64, side.interior) for side in self.sides)

    @functools.cached_property
    def inner_output(self) -> Output:
        """Over `inner_indices`, which fold its guards and clamps away."""
        given = {side.index: build.subscript(index) for side, index in zip(self.sides, self.inner_indices)}
        return self.output.with_expressions(walk.rewrite_all(self.output.expressions, _without_abs, given))


@dataclass(frozen=True)
class Pipeline:
    stages: tuple[Stage, ...]
    extents: tuple[int, ...]  # of each dimension, over the stages that are stored
    whole: frozenset[int]  # the dimensions that cannot be cut


def is_stage(step: Step) -> bool:
    """Whether it may be computed more than once, a box at a time, and has no better mapping of its own."""
    if not isinstance(step, Statement) or not all(r.constant for r in domain(step)):
        return False
    if isinstance(step, Reduce):
        own = {a for a in step.axes if a.extent > 1}
        window = any(own <= set(walk.variables(load)) for load in walk.loads(step.value))
        if step.gives_position or volume(step.ranges) > _LARGEST_WINDOW or not window:
            return False
    return not walk.has_checks(*step.expressions) and not (isinstance(step, Update) and step.op)


def reads_neighbours(statement: Statement, tensors: Collection[Tensor]) -> bool:
    """A quick test that leaves out most of what is no stencil."""
    loads = [load for load in walk.loads(*statement.expressions) if load.tensor in tensors]
    return any(not isinstance(s, Var) and walk.mentions(s, statement.axes) for load in loads for s in load.subscripts)


def recognise(members: Sequence[Statement], stored: Collection[Tensor]) -> Pipeline | None:
    made = {s.target for s in members}
    if not any(reads_neighbours(s, made) for s in members) or not all(map(is_stage, members)):
        return None
    updated = {t for s in members if isinstance(s, Update) for t in (s.base, s.target)}
    if not updated.isdisjoint(walk.tensors(*(e for s in members for e in s.expressions))):
        return None
    members = _with_copies([_written_out(s) if isinstance(s, Reduce) else s for s in members], stored)
    footprints = _Footprints(members)
    if not footprints.overlap:
        return None
    stages = _inlined([footprints.stage(s) for s in members])
    if sum(walk.count(stage.output.value) for stage in stages) > _MOST_NODES:
        return None
    extents = [1] * len(footprints.numbers)
    for side in (side for stage in stages if not stage.kept for side in stage.sides):
        extents[side.dimension] = max(extents[side.dimension], side.index.extent)
    whole = frozenset(footprints.numbers[d] for d in footprints.whole)
    return Pipeline(tuple(map(_with_interior, stages)), tuple(extents), whole)


def _with_copies(members: Sequence[Statement], stored: Collection[Tensor]) -> list[Statement]:
    """What is both read and stored is kept, and a stage of its own stores it."""
    needed = {t for s in members for t in reads(s)}
    kept = {s.target: replace(s.target) for s in members if s.target in needed and s.target in stored}
    result: list[Statement] = []
    for s in members:
        result.append(replace(s.rewritten(walk.loading(kept)), target=kept.get(s.target, s.target)))
        if s.target in kept:
            result.append(Map(s.target, s.axes, build.load(kept[s.target], s.axes), s.origin))
    return result


Axis = tuple[Statement, Var]


class _Footprints:
    """Ties each stage's axes to those that it reads along, which makes the dimensions, and adds up the reaches."""

    def __init__(self, members: Sequence[Statement]) -> None:
        self.makers = {s.target: s for s in members}
        self.kept = {t for s in members for t in reads(s) if t in self.makers}
        self._classes: dict[Axis, Axis] = {(s, a): (s, a) for s in members for a in s.axes}
        ties, uncut = [], []
        for s in members:
            for load in (load for load in walk.loads(*s.expressions) if load.tensor in self.makers):
                maker = self.makers[load.tensor]
                for subscript, theirs in zip(load.subscripts, maker.axes):
                    mine = [a for a in s.axes if walk.mentions(subscript, [a])]
                    if len(mine) == 1:
                        self._classes[self.dimension((s, mine[0]))] = self.dimension((maker, theirs))
                        ties.append(((s, mine[0]), (maker, theirs), subscript))
                    else:
                        uncut.append((maker, theirs))
        self.numbers = {d: n for n, d in enumerate(dict.fromkeys(map(self.dimension, self._classes)))}
        self.whole = set(map(self.dimension, uncut))
        for s in members:
            own = [self.dimension((s, a)) for a in s.axes]
            self.whole.update(
                d for d in self.numbers if own.count(d) > 1 or (d not in own and s.target not in self.kept)
            )
        self.periodic: set[Axis] = set()
        self.halos: dict[Axis, Interval] = {}
        self.oldest: dict[Axis, int] = {}  # the slice furthest behind that is read, where each stage runs ahead
        self.overlap = False
        for d in (d for d in self.numbers if d not in self.whole):
            self._add_up(d, [tie for tie in ties if self.dimension(tie[0]) == d])

    def dimension(self, item: Axis) -> Axis:
        while self._classes[item] != item:
            self._classes[item] = item = self._classes[self._classes[item]]
        return item

    def _add_up(self, dimension: Axis, ties: Sequence[tuple[Axis, Axis, Expr]]) -> None:
        length = dimension[1].extent
        widest = min(_WIDEST_REACH, length // 4)
        reaches = [halos.reach(subscript, index) for (_, index), _, subscript in ties]
        if not all(r and max(map(abs, r)) <= widest for r in reaches):
            reaches = [halos.reach(subscript, index, length) for (_, index), _, subscript in ties]
            alike = all(mine[1].extent == theirs[1].extent == length for mine, theirs, _ in ties)
            if not (alike and all(r and r[0] == r[1] and abs(r[0]) <= widest for r in reaches)):
                self.whole.add(dimension)
                return
            self.periodic.add(dimension)
        for (mine, theirs, _), reach in reversed(list(zip(ties, filter(None, reaches)))):
            lo, hi = (own + more for own, more in zip(self.halos.get(mine, (0, 0)), reach))
            before = self.halos.get(theirs, (lo, hi))
            self.halos[theirs] = min(lo, before[0]), max(hi, before[1])
            behind = hi - reach[1] + reach[0]
            self.oldest[theirs] = min(behind, self.oldest.get(theirs, behind))
            self.overlap |= self.halos[theirs] != (0, 0)

    def stage(self, s: Statement) -> Stage:
        sides = []
        wrapped: dict[Expr, Expr] = {}
        for a in s.axes:
            d, halo, index = self.dimension((s, a)), self.halos.get((s, a), (0, 0)), a
            if d in self.periodic and halo != (0, 0):
                index = Var(a.name, I64, (halo[0], a.extent + halo[1]))
                wrapped[a] = build.mod(index, a.extent)
            sides.append(Side(index, self.numbers[d], halo, (0, a.extent), halo[1] - self.oldest.get((s, a), 0) + 1))
        indices = tuple(side.index for side in sides)
        if isinstance(s, Update):
            output = Output(s, (), s.subscripts, s.value, s.predicate)
        else:
            output = Output.of(s.target, tuple(map(build.subscript, indices)), s.value, s.origin)
        along = {self.dimension((s, a)): (a, index) for a, index in zip(s.axes, indices)}
        for load in (load for load in walk.loads(*output.expressions) if self.periodic and load.tensor in self.kept):
            maker, subscripts = self.makers[load.tensor], []
            for subscript, theirs in zip(load.subscripts, maker.axes):
                if (d := self.dimension((maker, theirs))) in self.periodic:
                    reach = halos.reach(subscript, along[d][0], theirs.extent)
                    assert reach is not None
                    subscripts.append(build.add(along[d][1], reach[0]))
                else:
                    subscripts.append(walk.substitute(subscript, wrapped))
            wrapped[load] = build.load(load.tensor, subscripts)
        return Stage(tuple(sides), output.at(wrapped), s.target in self.kept, tuple(origins([s])))


def _written_out(s: Reduce) -> Map:
    indices = [r.index for r in s.ranges]
    points = itertools.product(*(map(build.const, range(index.extent)) for index in indices))
    terms = (walk.substitute(s.value, dict(zip(indices, point))) for point in points)
    return Map(s.target, s.axes, functools.reduce(functools.partial(accumulate, s.op), terms), s.origin, s.absorbed)


def _inlined(stages: list[Stage]) -> list[Stage]:
    """A stage that is read only once, at a fixed distance, needs no memory."""
    for stage in [stage for stage in stages if stage.kept]:
        (stage,) = (s for s in stages if s.output.tensor is stage.output.tensor)
        uses = [(s, e) for s in stages for e in walk.loads(*s.output.expressions) if e.tensor is stage.output.tensor]
        if len(uses) == 1 and len(uses[0][0].sides) == len(stage.sides):
            reader, load = uses[0]
            if all(isinstance(term, Var) for s in load.subscripts for term in build.linear(s).terms):
                value = walk.substitute(
                    stage.output.value, {s.index: at for s, at in zip(stage.sides, load.subscripts)}
                )
                joined = replace(reader, output=reader.output.at({load: value}), origins=stage.origins + reader.origins)
                stages = [joined if s is reader else s for s in stages if s is not stage]
    return stages


def _without_abs(e: Expr) -> Expr | None:
    if isinstance(e, Op) and e.name == "abs" and e.dtype.is_integer:
        least, most = e.args[0].bounds
        return e.args[0] if least >= 0 else build.op("neg", e.args[0]) if most <= 0 else None
    return None


def edges(*roots: Expr) -> list[Expr]:
    """The guards and clamps."""
    nodes = (e for e in walk.nodes(*roots) if isinstance(e, Op) and e.name in _EDGE_OPS)
    return [e for e in nodes if e.args[0].dtype.is_integer and not walk.loads(e)]


def _with_interior(stage: Stage) -> Stage:
    found = edges(*stage.output.expressions)

    def narrowed(side: Side) -> Side:
        own = tuple(e for e in found if walk.variables(e) == [side.index])
        margin, length = _margin(own, side.index, side.interior[1]), side.interior[1]
        return replace(side, interior=(max(margin, side.index.bounds[0]), min(length - margin, side.index.extent)))

    return replace(stage, sides=tuple(map(narrowed, stage.sides)))


@functools.lru_cache(64)  # the steps of a time tile have the same edges
def _margin(own: tuple[Expr, ...], index: Var, length: int) -> int:
    """How far from the ends the most edges have folded away."""

    def left(margin: int) -> int:
        inner = build.add(axis(index.name, length - 2 * margin), margin)
        return len(edges(*walk.rewrite_all(own, _without_abs, {index: inner})))

    margins = [n for n in (0, 1, 2, 3, 4, 8, 16, 32, 64, _WIDEST_REACH) if 8 * n <= length]
    return min(margins, key=left) if own else 0
