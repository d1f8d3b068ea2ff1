"""Asks isl's scheduler for the outermost bands: the directions in which a nest can be cut into tiles."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import islpy as isl

from tc.ir import build, walk
from tc.ir.kernel import Kernel
from tc.ir.program import expressions, loops
from tc.poly.budget import TooHard, bounded
from tc.poly.region import Piece
from tc.poly.scop import Scop, carries, maps_of, row, union
from tc.poly.sizes import Sizes
from tc.poly.solver import solve

_MOST_PIECES = 12  # the scheduler's time grows steeply with them
_NEAR = 8  # the longest distance of a dependence that counts as uniform
NODE: Any = isl.schedule_node_type  # islpy's stubs have `get_type` return a plain integer


@dataclass(frozen=True)
class Member:
    """One dimension of a permutable band. No dependence runs backwards along it."""

    row: isl.UnionPwAff
    length: int | None  # `None` if a launch scalar sets it
    is_parallel: bool
    is_skewed: bool


@dataclass(frozen=True)
class Stage:
    """Pieces that run together, after the stages before them."""

    pieces: tuple[Piece, ...]
    members: tuple[Member, ...]
    dependences: isl.UnionMap  # between its own points
    has_inner_band: bool  # below the members there are loops that could be tiled or run in parallel
    obstacle: str = ""  # why the source order is kept, if it is

    @functools.cached_property
    def distant(self) -> isl.UnionMap:
        """The dependences whose distance grows with the nest, as that on a pivot's row does."""
        if not self.members:
            return union([])
        band, found = relation_of(*(member.row for member in self.members)), []
        for part in (part for relation in maps_of(self.dependences) for part in relation.get_basic_maps()):
            pairs = isl.UnionMap.from_basic_map(part)
            if not (distances := pairs.apply_domain(band).apply_range(band).deltas()).is_empty():
                ends = map(isl.Set.from_union_set(distances).dim_max_val, range(len(self.members)))
                found += [] if all(end.is_int() and end.get_d() <= _NEAR for end in ends) else [pairs]
        return union(found)

    @property
    def is_uniform(self) -> bool:
        return bool(self.distant.is_empty())


def stages(scop: Scop) -> list[Stage]:
    dependences = scop.dependences
    if len(scop.names) > _MOST_PIECES:
        return [_as_written(scop, f"there are more than {_MOST_PIECES} statements")]
    if _steps_a_stencil(scop.region.kernel):
        return [_as_written(scop, "")]
    try:
        with bounded():
            return _scheduled(scop, dependences)
    except TooHard as reason:
        return [_as_written(scop, str(reason))]


def _steps_a_stencil(kernel: Kernel) -> bool:
    """Overlapped tiles serve such a loop, and a skewed band in three axes and time can take the scheduler minutes."""
    counters = [loop.range.index for loop in loops(kernel.phases)]
    loads = [load for load in walk.loads(*expressions(kernel.statements)) if load.tensor not in kernel.inputs]
    shifted = any(build.linear(s).constant and walk.variables(s) for load in loads for s in load.subscripts)
    return len(counters) == 1 and shifted and not any(walk.mentions(load, counters) for load in loads)


def _scheduled(scop: Scop, dependences: isl.UnionMap) -> list[Stage]:
    sizes = Sizes()
    points = functools.reduce(isl.UnionSet.union, map(sizes.domain, scop.domains.values()))
    general = sizes.relation(dependences)
    problem = isl.ScheduleConstraints.on_domain(points).set_context(sizes.context)
    problem = problem.set_validity(general).set_proximity(general).set_coincidence(general)
    root = solve(problem, sum(len(piece.indices) for piece in scop.names)).get_root()
    return [stage for stage in _stages(scop, root.child(0), sizes) if stage.pieces]


def _as_written(scop: Scop, obstacle: str) -> Stage:
    """The source order, under the axes that all of the pieces share."""
    own, members = tuple(scop.names), []
    for shared in scop.region.kernel.outer:
        if all(shared in piece.indices for piece in own):
            dimension = row(scop.coordinate(piece, piece.indices.index(shared)) for piece in own)
            if not carries(scop.dependences, dimension):
                members.append(Member(dimension, shared.extent, is_parallel=True, is_skewed=False))
    return Stage(own, tuple(members), scop.dependences, has_inner_band=False, obstacle=obstacle)


def pieces_in(scop: Scop, points: isl.UnionSet) -> tuple[Piece, ...]:
    """In source order."""
    sets = points.get_set_list()
    found = {each.get_tuple_name() for each in map(sets.get_at, range(sets.n_set())) if not each.is_empty()}
    return tuple(piece for piece, name in scop.names.items() if name in found)


def _stages(scop: Scop, node: isl.ScheduleNode, sizes: Sizes) -> Iterator[Stage]:
    if node.get_type() in (NODE.sequence, NODE.set):
        for n in range(node.n_children()):
            yield from _stages(scop, node.child(n).child(0), sizes)
        return
    own = pieces_in(scop, node.get_domain())
    points = scop.domain(own)
    dependences = scop.dependences.intersect_domain(points).intersect_range(points)
    general = rows_of(node) if node.get_type() == NODE.band else []
    rows = [row(map(sizes.actual, functions_of(dimension).values())) for dimension in general]
    members = [Member(r, length_of(points, r), not carries(dependences, r), _is_skewed(r)) for r in rows]
    moving = tuple(sorted((m for m in members if m.length != 1), key=lambda member: not member.is_parallel))
    yield Stage(own, moving, dependences, bool(rows) and _has_band(node.child(0)))


def rows_of(band: isl.ScheduleNode) -> list[isl.UnionPwAff]:
    schedule = band.band_get_partial_schedule()
    return [schedule.get_at(n) for n in range(band.band_n_member())]


def _has_band(node: isl.ScheduleNode) -> bool:
    if node.get_type() == NODE.band and (node.band_n_member() > 1 or node.band_member_get_coincident(0)):
        return True
    return any(_has_band(node.child(n)) for n in range(node.n_children()))


def relation_of(*rows: isl.UnionPwAff) -> isl.UnionMap:
    return functools.reduce(isl.UnionMap.flat_range_product, map(isl.UnionMap.from_union_pw_aff, rows))


def image(points: isl.UnionSet, *rows: isl.UnionPwAff) -> isl.Set:
    """The values that the dimensions take together."""
    values = points.apply(relation_of(*rows))
    return values.extract_set(values.get_space().set_from_params().add_dims(isl.dim_type.set, len(rows))).coalesce()


def width_of(values: isl.Set) -> int | None:
    """The most that a line can span, whatever the parameters."""
    if values.is_empty():
        return 0
    most = isl.Map.from_domain_and_range(values, values).deltas().dim_max_val(0)
    return int(most.to_str()) + 1 if most.is_int() else None


def length_of(points: isl.UnionSet, dimension: isl.UnionPwAff) -> int | None:
    return width_of(image(points, dimension))


def functions_of(dimension: isl.UnionPwAff) -> dict[str, isl.Aff]:
    """For each piece, by its name."""
    functions = dimension.get_pw_aff_list()
    parts = (part for n in range(functions.n_pw_aff()) for part in functions.get_at(n).get_pieces())
    return {domain.get_tuple_name(): function for domain, function in parts}


def coefficients(dimension: isl.UnionPwAff) -> dict[str, list[float]]:
    """Of each piece's indices, by its name."""
    return {
        name: [f.get_coefficient_val(isl.dim_type.in_, n).get_d() for n in range(f.dim(isl.dim_type.in_))]
        for name, f in functions_of(dimension).items()
    }


def _is_skewed(dimension: isl.UnionPwAff) -> bool:
    return any(sum(map(abs, factors)) > 1 for factors in coefficients(dimension).values())


def describe(schedule: isl.Schedule) -> str:
    """The tree, in isl's own notation."""
    lines = schedule.get_root().to_str().splitlines()
    return "\n".join(line for line in lines if "YOU ARE HERE" not in line)
