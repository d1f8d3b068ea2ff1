"""A region's iteration domains, access relations and source order, and the dependences that follow from them.

What isl cannot follow may have any value: a subscript from data may touch its whole axis, and a write under a
condition on data may not happen.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import islpy as isl

from tc.diagnostics import Origin
from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Op, Select, Tensor, Var, axis
from tc.ir.program import Loop, Range, Reduce, Update, bounds_of
from tc.poly.budget import TooHard
from tc.poly.model import Model, is_affine
from tc.poly.region import Action, Body, Level, Piece, Region, actions_of, pieces

_MOST_INDICES = 8
_MOST_GUARDED = 400  # visits to an expression's nodes, past which its reads count as unguarded

Kind = Literal["flow", "false"]  # a read after a write; a write after a read or a write


@dataclass(frozen=True, eq=False)
class Access:
    piece: Piece
    element: Load
    is_write: bool
    ranges: tuple[Range, ...]  # inside the piece
    conditions: tuple[Expr, ...]
    origin: Origin
    position: int  # of its action in the piece

    @property
    def is_guarded(self) -> bool:
        return any(condition is not build.TRUE for condition in self.conditions)


def _guarded_loads(roots: Sequence[Expr], assumed: tuple[Expr, ...]) -> list[tuple[Load, tuple[Expr, ...]]]:
    seen: dict[tuple[Expr, tuple[Expr, ...]], None] = {}
    pending = [(root, assumed) for root in roots]
    while pending:
        node, conditions = item = pending.pop()
        if len(seen) > _MOST_GUARDED:
            return [(load, assumed) for load in walk.loads(*roots)]
        if item in seen or not walk.loads(node):
            continue
        seen[item] = None
        if isinstance(node, Select):
            holds = tuple(c for c in build.conjuncts(node.condition) if is_affine(c))
            fails = (build.op("not", node.condition),) if is_affine(node.condition) else ()
            pending += zip(node.children, (conditions, conditions + holds, conditions + fails))
        else:
            pending += [(child, conditions) for child in node.children]
    return [(node, conditions) for node, conditions in seen if isinstance(node, Load)]


def _leaves(
    actions: Iterable[Action], around: tuple[Range, ...]
) -> Iterator[tuple[Update | Reduce, tuple[Range, ...]]]:
    for action in actions:
        yield from (
            _leaves(actions_of(action), (*around, action.range)) if isinstance(action, Loop) else [(action, around)]
        )


def _accesses(piece: Piece, region: Region) -> Iterator[Access]:
    for position, (action, around) in enumerate(_leaves(piece.actions, ())):
        ranges = (*around, *action.ranges)
        for load in walk.loads(*bounds_of(action.ranges)):
            yield Access(piece, load, False, around, (), action.origin, position)
        roots = action.expressions
        if isinstance(action, Update):
            element = Load(action.target, action.subscripts)
            yield Access(piece, element, True, ranges, (action.predicate,), action.origin, position)
            if any(action.target in region.unsure.get(over, ()) for over in piece.loops):  # the old value may last
                yield Access(piece, element, False, ranges, (action.predicate,), action.origin, position)
            roots = [Select(action.predicate, e, build.const(0, e.dtype)) for e in (action.value, *action.subscripts)]
        for load, conditions in _guarded_loads(roots, ()):
            yield Access(piece, load, False, ranges, conditions, action.origin, position)


def union(parts: Iterable[isl.Map | isl.UnionMap]) -> isl.UnionMap:
    return functools.reduce(isl.UnionMap.union, parts, isl.UnionMap("{ }"))


def maps_of(relation: isl.UnionMap) -> list[isl.Map]:
    """In an order that does not depend on addresses."""
    found = relation.get_map_list()
    return sorted(
        (m for m in map(found.get_at, range(found.n_map())) if not m.is_empty()), key=lambda m: str(m.get_space())
    )


def row(functions: Iterable[isl.Aff]) -> isl.UnionPwAff:
    """One dimension of a schedule, from its function for each piece."""
    return functools.reduce(isl.UnionPwAff.union_add, map(isl.UnionPwAff.from_aff, functions))


def tied(relation: isl.UnionMap, *rows: isl.UnionPwAff) -> isl.UnionMap:
    """The pairs that these dimensions do not tell apart."""
    for each in rows:
        relation = relation.eq_at_multi_union_pw_aff(isl.MultiUnionPwAff.from_union_pw_aff(each))
    return relation


def carries(relation: isl.UnionMap, dimension: isl.UnionPwAff) -> bool:
    at = isl.MultiUnionPwAff.from_union_pw_aff(dimension)
    return not (
        relation.lex_lt_at_multi_union_pw_aff(at).is_empty() and relation.lex_gt_at_multi_union_pw_aff(at).is_empty()
    )


class Scop:
    """Launch scalars and the variables of outer loops are isl's parameters. Each fact is found when first asked."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.names = {piece: f"S{n}" for n, piece in enumerate(region.pieces)}
        self.scalars = [v for v in region.kernel.scalars if not v.dtype.is_float]
        self.accesses = [a for p in region.pieces for a in _accesses(p, region) if a.element.tensor not in p.private]
        self.relation = functools.cache(self._relation)
        self.dependences_on = functools.cache(self._dependences_on)

    def model(self) -> Model:
        """A new one, in which the scalars have the names that they have in every other."""
        model = Model()
        for scalar in self.scalars:
            model.value(scalar)
        return model

    @functools.cached_property
    def context(self) -> isl.Set:
        """What is known of the outer loops' variables. The limits of a type would only make isl's numbers long."""
        model = self.model()
        return self._set(model, model.context, (), "none").params()

    def _set(self, model: Model, points: isl.Set, dims: Sequence[Var], name: str) -> isl.Set:
        points = model.as_set(points, dims, name)
        kept = {model.symbols[scalar] for scalar in self.scalars}
        for position in reversed(range(points.dim(isl.dim_type.param))):
            if points.get_dim_name(isl.dim_type.param, position) not in kept:
                points = points.project_out(isl.dim_type.param, position, 1)
        limits = Model()
        for scalar in self.scalars:
            limits.value(scalar if scalar.within is None else Var(scalar.name))
        return points.gist_params(limits.context).coalesce()

    @functools.cached_property
    def domains(self) -> dict[Piece, isl.Set]:
        found = {}
        for piece, name in self.names.items():
            if len(piece.indices) > _MOST_INDICES:
                raise TooHard(f"a statement has more than {_MOST_INDICES} indices")
            model = self.model()
            points = self._set(model, model.where(piece.ranges, piece.guard), piece.indices, name)
            if model.opaque:
                raise TooHard("a statement's bounds or guard have too many cases")
            for n, index in enumerate(piece.indices):
                points = points.set_dim_name(isl.dim_type.set, n, index.name)
            found[piece] = points
        return found

    def domain(self, members: Iterable[Piece]) -> isl.UnionSet:
        return functools.reduce(isl.UnionSet.union, (self.domains[p] for p in members), isl.UnionSet("{ }"))

    def _relation(self, access: Access) -> tuple[isl.Map, bool]:
        """From the piece's points to the elements, and whether it is exact."""
        piece, tensor, model = access.piece, access.element.tensor, self.model()
        element = [axis("e", n) for n in tensor.shape]
        meeting = [model.value(e).eq_set(model.value(s)) for e, s in zip(element, access.element.subscripts)]
        points = functools.reduce(isl.Set.intersect, meeting, model.where(access.ranges, access.conditions))
        pairs = isl.Map.from_range(self._set(model, points, [*piece.indices, *element], "pair"))
        relation = pairs.move_dims(isl.dim_type.in_, 0, isl.dim_type.out, 0, len(piece.indices))
        relation = relation.set_tuple_name(isl.dim_type.in_, self.names[piece]).set_tuple_name(isl.dim_type.out, "A")
        return relation.intersect_domain(self.domains[piece]), not model.opaque

    def coordinate(self, piece: Piece, position: int) -> isl.Aff:
        space = isl.LocalSpace.from_space(self.domains[piece].get_space())
        return isl.Aff.var_on_domain(space, isl.dim_type.set, position)

    def counter(self, level: Level) -> isl.UnionPwAff:
        """The loop's variable, for the pieces inside it."""
        return row(self.coordinate(p, p.loops.index(level.range)) for p in pieces(level.body))

    @functools.cached_property
    def order(self) -> isl.UnionMap:
        """The source order. The points of one execution of a piece have the same time."""
        length = 2 * max(len(piece.loops) for piece in self.names) + 1

        def times(body: Body, outer: tuple[str, ...]) -> Iterator[str]:
            for position, node in enumerate(body):
                if isinstance(node, Level):
                    yield from times(node.body, (*outer, str(position), f"i{len(outer) // 2}"))
                else:
                    time = (*outer, str(position), *["0"] * length)[:length]
                    indices = (f"i{n}" for n in range(len(node.indices)))
                    yield f"{self.names[node]}[{', '.join(indices)}] -> [{', '.join(time)}]"

        return isl.UnionMap(f"{{ {'; '.join(times(self.region.body, ()))} }}")

    def touching(self, tensor: Tensor, is_write: bool) -> list[Access]:
        return [a for a in self.accesses if a.element.tensor is tensor and a.is_write == is_write]

    def _dependences_on(self, tensor: Tensor, kind: Kind) -> isl.UnionMap:
        """Each runs back only as far as the last write that is sure to happen; the rest follow from these."""
        reads = union(map(self._undivided, self.touching(tensor, False))).coalesce()
        writes = [(self._undivided(a), self.relation(a)[1]) for a in self.touching(tensor, True)]
        certain, possible = (union(w for w, exact in writes if exact == wanted) for wanted in (True, False))
        sinks, sources = (reads, possible) if kind == "flow" else (certain.union(possible), possible.union(reads))
        problem = isl.UnionAccessInfo.from_sink(sinks).set_must_source(certain).set_may_source(sources)
        return problem.set_schedule_map(self.order).compute_flow().get_may_dependence().coalesce()

    def _undivided(self, access: Access) -> isl.Map:
        """Where the tensor is written at `(x % 2, x / 2)`, its elements are named by `x`, which has no division."""
        relation, tensor = self.relation(access)[0], access.element.tensor
        written = self.touching(tensor, True)[0].element.subscripts
        ops = [{term.name for term in build.linear(s).terms if isinstance(term, Op)} for s in written]
        if {"mod"} not in ops or {"div"} not in ops:
            return relation
        low, high, names = ops.index({"mod"}), ops.index({"div"}), [f"e{n}" for n in range(len(written))]
        joined = [
            f"{name} * {tensor.shape[low]} + e{low}" if n == high else name for n, name in enumerate(names) if n != low
        ]
        relation = relation.apply_range(isl.Map(f"{{ A[{', '.join(names)}] -> A[{', '.join(joined)}] }}"))
        return relation.detect_equalities().remove_redundancies()

    def dependences_through(self, tensor: Tensor) -> isl.UnionMap:
        return self.dependences_on(tensor, "flow").union(self.dependences_on(tensor, "false"))

    @functools.cached_property
    def dependences(self) -> isl.UnionMap:
        return union(map(self.dependences_through, self.region.written)).coalesce()

    def carried(self, level: Level, tensors: Iterable[Tensor] | None = None) -> str | None:
        """Describes a dependence between two iterations of the loop, if there is one through these tensors."""
        inside = list(pieces(level.body))
        if not inside:
            return None
        depth, points = inside[0].loops.index(level.range), self.domain(inside)
        counters = [row(self.coordinate(piece, n) for piece in inside) for n in range(depth + 1)]
        chosen = list(self.region.written if tensors is None else tensors)
        kinds: tuple[Kind, ...] = ("flow", "false")
        for kind in kinds:
            for tensor in sorted(chosen, key=lambda t: t in self.region.fresh):
                pairs = tied(
                    self.dependences_on(tensor, kind).intersect_domain(points).intersect_range(points), *counters[:-1]
                )
                for relation in maps_of(pairs.subtract(tied(pairs, counters[-1]))):
                    return self._described(relation, tensor, kind)
        return None

    def _described(self, relation: isl.Map, tensor: Tensor, kind: Kind) -> str:
        by_name = {name: piece for piece, name in self.names.items()}
        source, sink = (by_name[relation.get_tuple_name(side)] for side in (isl.dim_type.in_, isl.dim_type.out))
        first = _quoted(self._access_by(source, tensor, True).origin)
        second = _quoted(self._access_by(sink, tensor, kind == "false").origin)
        first = "it" if first == second else first
        what = f"{second} reads what {first} wrote" if kind == "flow" else f"{second} overwrites what {first} used"
        common = [a.index.name for a, b in zip(source.loops, sink.loops) if a == b]
        for side, piece in ((isl.dim_type.in_, source), (isl.dim_type.out, sink)):
            relation = relation.project_out(side, len(common), len(piece.indices) - len(common)).reset_tuple_id(side)
        distances = relation.deltas().project_out(isl.dim_type.param, 0, relation.dim(isl.dim_type.param))
        nearest = distances.sample_point() if not distances.is_bounded() else distances.lexmin().sample_point()
        steps = [nearest.get_coordinate_val(isl.dim_type.set, n).to_str() for n in range(len(common))]
        several = "" if distances.is_singleton() else ", among others"
        return f"{what} at distance ({', '.join(steps)}) in ({', '.join(common)}){several}"

    def _access_by(self, piece: Piece, tensor: Tensor, is_write: bool) -> Access:
        own = (a for a in self.accesses if a.piece is piece and a.element.tensor is tensor)
        return min(own, key=lambda access: access.is_write != is_write)


def _quoted(origin: Origin) -> str:
    text = " ".join(origin.span.text.split())
    return f"`{text if len(text) <= 48 else text[:44] + ' ...'}`"
