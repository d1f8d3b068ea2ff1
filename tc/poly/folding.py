"""Finds a smaller array for a table of which only a front is live at any time.

A fold sends several elements to one place. It is valid if every read still finds the value that it found before, and it
is harmless if the dependences that it adds run forwards along the bands that isl found without it. For a table that
needs its left, upper and upper left neighbours, that leaves one place for each diagonal, under any order of the tiles.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import islpy as isl

from tc.ir import build, walk
from tc.ir.expr import Expr, Tensor, Var, axes_for
from tc.poly import scheduler
from tc.poly.model import Model
from tc.poly.scop import Access, Scop, carries, union
from tc.poly.translation import expression

_MOST_ROWS = 4
_LEAST_GAIN = 4


@dataclass(frozen=True)
class Fold:
    """Keeps `axis` modulo `rows`, or with `across`, only the difference of the two.

    The even differences are kept apart from the odd ones, so that a wavefront's points are neighbours.
    """

    shape: tuple[int, ...]  # of the table
    axis: int
    rows: int = 1
    across: int | None = None

    def at(self, subscripts: Sequence[Expr]) -> list[Expr]:
        folded = list(subscripts)
        if self.across is None:
            folded[self.axis] = build.mod(subscripts[self.axis], self.rows)
        else:
            diagonal = build.add(build.sub(subscripts[self.axis], subscripts[self.across]), self.shape[self.across] - 1)
            folded[self.axis], folded[self.across] = build.mod(diagonal, 2), build.div(diagonal, 2)
        return folded

    @property
    def folded_shape(self) -> tuple[int, ...]:
        return tuple(subscript.bounds[1] + 1 for subscript in self.at(axes_for(self.shape)))

    @functools.cached_property
    def relation(self) -> isl.Map:
        """From an element to a name for its place."""
        model, old, new = Model(), axes_for(self.shape), [Var("place") for _ in self.shape]
        place = self.at(old)
        if self.across is not None:
            place[self.axis], place[self.across] = build.const(0), build.sub(old[self.axis], old[self.across])
        pairs = isl.Map.from_range(model.as_set(model.where((), map(build.eq, place, new)), [*old, *new], "A"))
        pairs = pairs.move_dims(isl.dim_type.in_, 0, isl.dim_type.out, 0, len(old))
        return pairs.set_tuple_name(isl.dim_type.in_, "A").set_tuple_name(isl.dim_type.out, "A")


@dataclass(frozen=True)
class Folded:
    """The place `axes` starts out as the table's element `start`, where `needed` holds."""

    fold: Fold
    axes: tuple[Var, ...]
    start: tuple[Expr, ...]
    needed: Expr


def find(nest: Scop, whole: Scop, table: Tensor) -> Folded | None:
    """`nest` is the loop that fills the table, and `whole` also has all that reads it afterwards."""
    writes = whole.touching(table, True)
    if len(writes) != 1 or writes[0].ranges or not whole.relation(writes[0])[1] or not nest.touching(table, False):
        return None
    life = _Life(whole, writes[0])
    for fold in sorted(_candidates(writes[0]), key=lambda fold: math.prod(fold.folded_shape)):
        gains = _LEAST_GAIN * math.prod(fold.folded_shape) <= table.size
        if gains and life.survives(fold) and _is_harmless(nest, table, fold):
            return _folded(fold, life.starting)
    return None


def _candidates(write: Access) -> Iterator[Fold]:
    shape, counters = write.element.tensor.shape, [r.index for r in write.piece.loops]
    moving = [n for n, subscript in enumerate(write.element.subscripts) if walk.mentions(subscript, counters)]
    yield from (Fold(shape, a, across=b) for a, b in itertools.combinations(moving, 2))
    yield from (Fold(shape, axis, rows) for axis in moving for rows in range(1, _MOST_ROWS + 1))


class _Life:
    """Which write each read of the table sees."""

    def __init__(self, scop: Scop, write: Access) -> None:
        self.scop, self.write = scop, write
        self.written = isl.UnionMap.from_map(scop.relation(write)[0])
        reads = scop.touching(write.element.tensor, False)
        self.reads = [
            a for a in reads if not (self._follows(a) and a.element is write.element and not write.is_guarded)
        ]
        self.flows = [self._flow(scop.relation(read)[0], self.written) for read in self.reads]
        found = union(flow.get_must_no_source() for flow in self.flows).range()
        self.starting = found.project_out_all_params().coalesce()  # the elements that are read before any write

    def _follows(self, read: Access) -> bool:
        return read.piece is self.write.piece and read.position > self.write.position

    def _flow(self, read: isl.Map | isl.UnionMap, written: isl.UnionMap) -> isl.UnionFlow:
        problem = isl.UnionAccessInfo.from_sink(union([read])).set_must_source(written)
        return problem.set_schedule_map(self.scop.order).compute_flow()

    def survives(self, fold: Fold) -> bool:
        place = isl.UnionMap.from_map(fold.relation)
        if not place.intersect_domain(self.starting).is_injective():
            return False
        written = self.written.apply_range(place)
        together = self.scop.order.apply_range(self.scop.order.reverse())
        itself = self.written.domain().identity()
        if not written.apply_range(written.reverse()).intersect(together).is_subset(itself):
            return False
        for read, flow in zip(self.reads, self.flows):
            seen = union([self.scop.relation(read)[0]]).apply_range(place)
            at_once = seen.apply_range(written.reverse()).intersect(together)
            if not (at_once.is_empty() if self._follows(read) else at_once.is_subset(itself)):
                return False
            if not _triples(self._flow(seen, written)).is_equal(_triples(flow, place)):
                return False
            if (
                not flow.get_must_no_source()
                .apply_range(place)
                .is_equal(self._flow(seen, written).get_must_no_source())
            ):
                return False
        return True


def _triples(flow: isl.UnionFlow, place: isl.UnionMap | None = None) -> isl.UnionMap:
    """From a write and a read that sees it, to the place."""
    found = flow.get_full_must_dependence().uncurry()
    return found if place is None else found.apply_range(place)


def _is_harmless(nest: Scop, table: Tensor, fold: Fold) -> bool:
    place = isl.UnionMap.from_map(fold.relation)
    (write,) = nest.touching(table, True)
    written = union([nest.relation(write)[0]]).apply_range(place)
    used = union(nest.relation(a)[0] for a in nest.touching(table, False)).apply_range(place).union(written)
    added = used.apply_range(written.reverse()).intersect(nest.order.lex_lt_union_map(nest.order))
    stage, *others = scheduler.stages(nest)
    for member in stage.members:
        backwards = added.lex_gt_at_multi_union_pw_aff(isl.MultiUnionPwAff.from_union_pw_aff(member.row))
        if (
            carries(added, member.row)
            if member.is_parallel
            else len(write.piece.loops) > 1 and not backwards.is_empty()
        ):
            return False
    return not others or len(write.piece.loops) == 1


def _folded(fold: Fold, starting: isl.UnionSet) -> Folded:
    model, axes, element = Model(), axes_for(fold.folded_shape), axes_for(fold.shape)
    if starting.is_empty():
        return Folded(fold, axes, (build.const(0),) * len(axes), build.FALSE)
    for a in axes:
        model.value(a)
    given = model.context
    points = model.as_set(model.where((), map(build.eq, fold.at(element), axes)), element, "A")
    points = points.intersect(isl.Set.from_union_set(starting))
    solution, needed = points.lexmin_pw_multi_aff().coalesce(), points.params().coalesce()
    start = tuple(expression(model, solution.get_at(n), needed) for n in range(len(axes)))
    return Folded(fold, axes, start, expression(model, needed.gist(given), given))
