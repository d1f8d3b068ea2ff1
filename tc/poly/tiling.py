"""Tiles a band, and orders the points of a tile. The result is an isl schedule tree with a named mark on each band.

wavefront   tiles with the same sum of coordinates are independent; each sum is a launch
tiles       in parallel: blocks or tasks
steps       in order, with a barrier after each
points      in parallel: threads or lanes. Neighbours in the last dimension are neighbours in memory, if they can be
serial      in order, inside one point

Gauss-Seidel, `for i { for j { A(i, j) = A(i - 1, j) + A(i, j - 1) } }`, becomes

wavefront   floor(i / 64) + floor(j / 64)
  tiles       floor(i / 64), floor(j / 64)
    steps       i + j
      points      i
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

import islpy as isl
import numpy as np

from tc.ir import build, walk
from tc.ir.expr import Expr, Load
from tc.ir.program import dense_strides
from tc.poly.region import Body, Level, Piece, pieces, touched
from tc.poly.scheduler import Member, Stage, coefficients, image, pieces_in, relation_of
from tc.poly.scop import Scop, carries, maps_of, row, tied
from tc.poly.tree import Role

Rows = Sequence[isl.UnionPwAff]

_NEIGHBOURS: dict[float | None, float] = {0: 0.5, 1: 1.0, -1: 1.5}  # what an access costs, by its stride between lanes
_SCATTERED = 8.0


@dataclass(frozen=True)
class Shape:
    """How a device wants a band to be cut."""

    sizes: tuple[int | None, ...]  # of a tile along each member; `None` leaves it whole
    skewed_members: int  # at most so many members, the last ones, add up to a step of the wavefront inside a tile
    whole_points: bool = False  # a parallel point does its boxes by itself, since they are small


def tile(scop: Scop, stage: Stage, shape: Shape) -> isl.Schedule:
    points = scop.domain(stage.pieces)
    cuts = [
        (member, member.row.scale_down_val(size).floor())
        for member, size in zip(stage.members, shape.sizes)
        if size and size < (member.length or math.inf)
    ]
    coordinates = [coordinate for _, coordinate in cuts]
    wide = [member for member, size in zip(stage.members, shape.sizes) if size != 1]
    inside = _Tile(scop, stage, wide, shape, coordinates)
    dependences = tied(stage.dependences, *coordinates)
    regular = inside.regular(points, dependences) if any(not member.is_parallel for member, _ in cuts) else None
    if regular is None:
        schedule = inside.order(points, dependences)
    else:
        kinds = (regular, points.subtract(regular).coalesce())
        schedule = isl.Schedule.set(*(inside.order(kind, _among(dependences, kind)) for kind in kinds))
    schedule = _band("tiles", coordinates, schedule)
    ordered = [coordinate for member, coordinate in cuts if not member.is_parallel]
    return _band("wavefront", [_sum(ordered)], schedule) if ordered else schedule


def _band(role: Role, rows: Rows, inner: isl.Schedule) -> isl.Schedule:
    if rows:
        together = functools.reduce(
            isl.MultiUnionPwAff.flat_range_product, map(isl.MultiUnionPwAff.from_union_pw_aff, rows)
        )
        inner = inner.insert_partial_schedule(together)
    elif role not in ("tiles", "points"):  # these also say where the blocks and the threads begin
        return inner
    below = inner.get_root().child(0)
    return below.insert_mark(isl.Id(role if rows else f"{role}: one")).get_schedule()


def _sum(rows: Rows) -> isl.UnionPwAff:
    return functools.reduce(isl.UnionPwAff.add, rows)


def _among(dependences: isl.UnionMap, points: isl.UnionSet) -> isl.UnionMap:
    return dependences.intersect_domain(points).intersect_range(points)


def heaviest(members: Sequence[Piece]) -> Piece:
    return max(members, key=lambda piece: (len(piece.indices) + bool(piece.reductions), len(touched(piece.actions))))


class _Tile:
    """Chooses among three orders for a tile's points, by the dependences that lie inside it."""

    def __init__(self, scop: Scop, stage: Stage, members: Sequence[Member], shape: Shape, coordinates: Rows) -> None:
        self.scop, self.stage, self.members, self.shape, self.coordinates = scop, stage, members, shape, coordinates
        self.fixed = [member.row for member, size in zip(stage.members, shape.sizes) if size == 1]

    def order(self, points: isl.UnionSet, dependences: isl.UnionMap) -> isl.Schedule:
        own = pieces_in(self.scop, points)
        main = heaviest(own)
        free = [m.row for m in self.members if not carries(dependences, m.row)]
        ordered = [m.row for m in self.members if all(m.row is not other for other in free)]
        found: dict[Piece, list[int]] = {}
        stepped = self._stepped(self.scop.region.body, own, points, dependences, (), found)
        spread = {piece: self._rank(piece, [_unit(piece, n) for n in found[piece]]) for piece in own}
        enough = self._rank(main, [_vector(self.scop, main, r) for r in free])
        if len(ordered) > 1 and self.shape.skewed_members > 1 and spread[main] <= enough and not enough:
            pivoted = (self._pivoted(own, points, dependences, step) for step in ordered)
            return next(filter(None, pivoted), None) or self._skewed(main, points, dependences, free, ordered)
        if free and (self.shape.whole_points or max(spread.values()) <= enough):  # each point runs to its end
            lanes = min(reversed(free), key=lambda r: self._cost(main, r, [x for x in (*free, *ordered) if x is not r]))
            return _band("points", [*(r for r in free if r is not lanes), lanes], self._serial(own, points))
        return stepped

    def regular(self, points: isl.UnionSet, dependences: isl.UnionMap) -> isl.UnionSet | None:
        """The points of the tiles away from the diagonals, if those have parallel dimensions that the others lack."""
        depth = max(len(piece.indices) for piece in self.stage.pieces)
        odd = self.scop.domain(piece for piece in self.stage.pieces if len(piece.indices) < depth)
        odd = odd.union(tied(self.stage.distant, *self.coordinates).domain())
        if odd.is_empty():
            return None
        tiles = relation_of(*self.coordinates)
        others = image(points, *self.coordinates).subtract(image(odd, *self.coordinates)).coalesce()
        regular = tiles.intersect_range(others).intersect_domain(points).domain().coalesce()
        if others.is_empty():
            return None
        inside = _among(dependences, regular)
        gains = any(carries(dependences, m.row) and not carries(inside, m.row) for m in self.members)
        return regular if gains else None

    # The source order, with its parallel loops moved inwards

    def _stepped(
        self,
        body: Body,
        own: Sequence[Piece],
        points: isl.UnionSet,
        dependences: isl.UnionMap,
        parallel: tuple[int, ...],
        found: dict[Piece, list[int]],
        depth: int = 0,
    ) -> isl.Schedule:
        """`parallel` has the depths of the loops around that carry no dependence. Each piece's go in `found`."""
        parts = []
        for node in body:
            inside = [piece for piece in pieces([node]) if piece in own]
            if not inside:
                continue
            here = points.intersect(self.scop.domain(inside))
            if isinstance(node, Piece):
                found[node] = [*parallel, *range(len(node.loops), len(node.indices))]
                parts.append(self._box(node, found[node], points))
                continue
            counter, among = self.scop.counter(node), _among(dependences, here)
            if carries(among, counter):
                inner = self._stepped(node.body, own, here, tied(among, counter), parallel, found, depth + 1)
                parts.append(_band("steps", [counter], inner))
            else:
                parts.append(self._stepped(node.body, own, here, among, (*parallel, depth), found, depth + 1))
        return functools.reduce(isl.Schedule.sequence, parts)

    def _serial(self, own: Sequence[Piece], points: isl.UnionSet, body: Body | None = None) -> isl.Schedule:
        parts = []
        for node in self.scop.region.body if body is None else body:
            if inside := [piece for piece in pieces([node]) if piece in own]:
                here = points.intersect(self.scop.domain(inside))
                if isinstance(node, Level):
                    parts.append(_band("serial", [self.scop.counter(node)], self._serial(own, here, node.body)))
                else:
                    rows = [row([self.scop.coordinate(node, n)]) for n in range(len(node.loops), len(node.indices))]
                    parts.append(_band("serial", rows, isl.Schedule.from_domain(here)))
        return functools.reduce(isl.Schedule.sequence, parts)

    # The band's order

    def _pivoted(
        self, own: Sequence[Piece], points: isl.UnionSet, dependences: isl.UnionMap, step: isl.UnionPwAff
    ) -> isl.Schedule | None:
        """One member as the steps, if each piece is then a box. That turns a left-looking factorisation around."""
        in_turn = self._in_turn(own, tied(dependences, step))
        if in_turn is None:
            return None
        boxes = (self._box(piece, range(len(piece.indices)), points) for piece in in_turn)
        return _band("steps", [step], functools.reduce(isl.Schedule.sequence, boxes))

    def _in_turn(self, own: Sequence[Piece], dependences: isl.UnionMap) -> list[Piece] | None:
        """An order in which each piece can run whole before the next, with no dependence among its own points."""
        named = {self.scop.names[piece]: piece for piece in own}
        sorter: TopologicalSorter[Piece] = TopologicalSorter(dict.fromkeys(own, ()))
        for relation in maps_of(dependences):
            sorter.add(*(named[str(relation.get_tuple_name(side))] for side in (isl.dim_type.out, isl.dim_type.in_)))
        try:
            return list(sorter.static_order())
        except CycleError:
            return None

    def _box(self, piece: Piece, positions: Iterable[int], points: isl.UnionSet) -> isl.Schedule:
        order = sorted(positions, key=lambda n: -_access_cost(piece, _unit(piece, n)))
        here = points.intersect(self.scop.domain([piece]))
        return _band("points", [row([self.scop.coordinate(piece, n)]) for n in order], isl.Schedule.from_domain(here))

    def _skewed(
        self, main: Piece, points: isl.UnionSet, dependences: isl.UnionMap, free: Rows, ordered: Rows
    ) -> isl.Schedule:
        """Every dependence moves forwards along some member, and so along their sum, or stays within a point."""
        outer, summed = ordered[: -self.shape.skewed_members], ordered[-self.shape.skewed_members :]
        steps = [*outer, _sum(summed)]
        choices = ([*free, *rows] for rows in itertools.permutations(summed, len(summed) - 1))
        rows = min(choices, key=lambda rows: self._cost(main, rows[-1], [*steps, *rows[:-1]]))
        own = pieces_in(self.scop, points)
        in_turn = self._in_turn(own, tied(dependences, *steps)) if any(piece.reductions for piece in own) else None
        if in_turn is None:
            return _band("steps", steps, _band("points", rows, self._serial(own, points)))
        # One piece at a time, so that a team of threads can share each point's reduction.
        parts = (self._serial([piece], points.intersect(self.scop.domain([piece]))) for piece in in_turn)
        return _band("steps", steps, functools.reduce(isl.Schedule.sequence, (_band("points", rows, p) for p in parts)))

    def _rank(self, piece: Piece, vectors: Sequence[Sequence[float]]) -> int:
        """How many of the dimensions move inside a tile."""
        fixed = [_vector(self.scop, piece, r) for r in self.fixed]
        return _rank([*fixed, *vectors]) - _rank(fixed)

    def _cost(self, piece: Piece, lanes: isl.UnionPwAff, others: Rows) -> float:
        return _cost(self.scop, piece, lanes, [*others, *self.fixed])


def _vector(scop: Scop, piece: Piece, dimension: isl.UnionPwAff) -> list[float]:
    """The dimension's coefficients for the piece's indices."""
    return coefficients(dimension).get(scop.names[piece], [0] * len(piece.indices))


def _cost(scop: Scop, piece: Piece, lanes: isl.UnionPwAff, others: Rows) -> float:
    """Of the piece's accesses, when `lanes` grows by 1 and the other dimensions stay."""
    matrix = np.array([_vector(scop, piece, r) for r in (lanes, *others)], float)
    return _access_cost(piece, [round(x) for x in np.linalg.pinv(matrix)[:, 0]])


def _rank(vectors: Sequence[Sequence[float]]) -> int:
    return int(np.linalg.matrix_rank(np.array(vectors))) if any(map(any, vectors)) else 0


def _unit(piece: Piece, position: int) -> list[int]:
    return [int(n == position) for n in range(len(piece.indices))]


def stride(piece: Piece, access: Load, direction: Sequence[int]) -> float | None:
    """How far the access moves in a dense tensor for a step in that direction; `None` if data decides."""
    offset = build.add(*map(build.mul, access.subscripts, dense_strides(access.tensor.shape)))
    if not any(step and walk.mentions(offset, [index]) for index, step in zip(piece.indices, direction)):
        return 0
    start: dict[Expr, Expr] = {v: build.const(64, v.dtype) for v in walk.variables(offset)}
    end = start | {index: build.const(64 + 2 * step) for index, step in zip(piece.indices, direction)}
    moved = build.known(build.sub(walk.substitute(offset, end), walk.substitute(offset, start)))
    return None if moved is None else moved / 2


def _access_cost(piece: Piece, direction: Sequence[int]) -> float:
    strides = (stride(piece, a, direction) for a in touched(piece.actions) if a.tensor not in piece.private)
    return sum(_NEIGHBOURS.get(s, _SCATTERED) for s in strides)


def fastest_first(scop: Scop, stage: Stage) -> list[int]:
    """The positions of the parallel members, from the one along which memory is most nearly contiguous."""
    rows, main = [member.row for member in stage.members], heaviest(stage.pieces)
    parallel = [n for n, member in reversed(list(enumerate(stage.members))) if member.is_parallel]
    return sorted(parallel, key=lambda n: _cost(scop, main, rows[n], [*rows[:n], *rows[n + 1 :]]))
