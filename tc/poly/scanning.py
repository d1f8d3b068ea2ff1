"""Turns a marked schedule tree into loops. Each dimension is scanned in turn, and is a parameter of all below it.

So the bounds and guards above a band of points are the same for every thread, and a barrier may stand anywhere there.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import islpy as isl

from tc.ir import build, walk
from tc.ir.build import Linear
from tc.ir.dtypes import I64
from tc.ir.expr import Expr, Tensor, Var
from tc.ir.program import Range, Update
from tc.loops import Waves
from tc.poly import footprints
from tc.poly.budget import TooHard
from tc.poly.footprints import Footprint, Wishes
from tc.poly.region import Piece, Window, moved, written
from tc.poly.scheduler import NODE, coefficients, describe, functions_of, image, pieces_in, rows_of, width_of
from tc.poly.scop import Access, Scop
from tc.poly.tiling import heaviest
from tc.poly.translation import expression
from tc.poly.tree import Band, Launch, Line, Local, Role, Run, Tree, When

_PARAM, _SET = isl.dim_type.param, isl.dim_type.set


@dataclass(frozen=True)
class _Place:
    """Somewhere in the loops."""

    points: isl.UnionSet  # that run here
    known: isl.Set  # of the parameters
    windows: Mapping[Access, Window]


def launch(scop: Scop, schedule: isl.Schedule, wishes: Wishes) -> Launch:
    scanner = _Scanner(scop, wishes)
    body = tuple(scanner.node(schedule.get_root().child(0), _Place(schedule.get_domain(), scop.context, {})))
    return Launch(body, scanner.waves, tuple(scop.region.written), describe(schedule))


class _Scanner:
    def __init__(self, scop: Scop, wishes: Wishes) -> None:
        self.scop, self.wishes, self.model = scop, wishes, scop.model()
        self.limits = self.model.context
        self.waves: Waves | None = None

    def node(self, node: isl.ScheduleNode, at: _Place) -> Iterator[Tree]:
        kind = node.get_type()
        if at.points.is_empty():
            return
        if kind == NODE.leaf:
            yield from (self._run(piece, at) for piece in pieces_in(self.scop, at.points))
        elif kind == NODE.mark:
            role, _, single = node.mark_get_id().get_name().partition(":")
            below = node.child(0)
            yield from self._band(
                cast(Role, role), [] if single else rows_of(below), below if single else below.child(0), at
            )
        else:
            for child in (node.child(n) for n in range(node.n_children())):
                own = child.filter_get_filter()
                inside = replace(at, points=at.points.intersect(own.universe()))
                yield from (
                    self._case(child.child(0), own, inside) if kind == NODE.set else self.node(child.child(0), inside)
                )

    def _case(self, node: isl.ScheduleNode, points: isl.UnionSet, at: _Place) -> Iterator[Tree]:
        """The tiles that `points` make up."""
        chosen = at.points.intersect(points).params().intersect(at.known).detect_equalities().coalesce()
        inside = replace(at, known=at.known.intersect(chosen.remove_divs().simple_hull()))
        yield When(self._condition(chosen, at.known), tuple(self._staged("tiles", node, inside)))

    def _band(self, role: Role, rows: Sequence[isl.UnionPwAff], below: isl.ScheduleNode, at: _Place) -> Iterator[Tree]:
        if role == "serial" and self._is_one_point(at):
            yield from self.node(below, at)
            return
        lines, flag = [], self._flag(rows, at) if role in ("steps", "serial") else None
        if role == "points":  # a dimension that the others decide must not be taken for that of the lanes
            rows = sorted(rows, key=lambda r: width_of(image(at.points, r).intersect_params(at.known)) != 1)
        for dimension in rows:
            line, at = self._line(role, dimension, at)
            lines.append(line)
        owns = role == "tiles" and below.get_type() != NODE.set
        owns |= role == "points" and below.get_type() != NODE.leaf and not self._is_one_point(at)
        yield Band(role, tuple(lines), tuple(self._staged(role, below, at) if owns else self.node(below, at)), flag)

    def _flag(self, rows: Sequence[isl.UnionPwAff], at: _Place) -> Tensor | None:
        """The flag of the loop that the band is, if it has one and every step here writes that."""
        own = pieces_in(self.scop, at.points)
        for over, flag in self.scop.region.flags.items():
            if len(rows) == 1 and all(over in piece.loops for piece in own):
                factors = coefficients(rows[0])
                counts = all(factors[self.scop.names[p]] == [r == over for r in p.ranges] for p in own)
                writers = [(p, a) for p in own for a in p.actions if isinstance(a, Update) and a.target is flag]
                if counts and writers and all(not p.guard and a.predicate is build.TRUE for p, a in writers):
                    return flag
        return None

    def _is_one_point(self, at: _Place) -> bool:
        own = pieces_in(self.scop, at.points)
        return len(own) == 1 and bool(_is_function(self._points(own[0], at)))

    def _points(self, piece: Piece, at: _Place) -> isl.Set:
        return at.points.extract_set(self.scop.domains[piece].get_space())

    def _run(self, piece: Piece, at: _Place) -> Run:
        points = self._points(piece, at).intersect_params(at.known)
        solution, given = points.lexmin_pw_multi_aff().coalesce(), points.params().coalesce()
        point: dict[Expr, Expr] = {
            index: expression(self.model, solution.get_at(n), given) for n, index in enumerate(piece.indices)
        }
        windows = {access.element: window for access, window in at.windows.items() if access.piece is piece}
        actions = tuple(moved(action, windows) for action in piece.actions)
        flags = tuple(
            (old.target, written([new])[0])
            for old, new in zip(piece.actions, actions)
            if isinstance(old, Update) and old.target in self.scop.region.flags.values()
        )
        return Run(actions, piece.private, point, self._condition(given, at.known), flags=flags)

    # Bounds

    def _condition(self, holds: isl.Set, known: isl.Set) -> Expr:
        return build.TRUE if known.is_subset(holds) else expression(self.model, holds.gist(known).coalesce(), known)

    def _line(self, role: Role, dimension: isl.UnionPwAff, at: _Place) -> tuple[Line, _Place]:
        values = image(at.points, dimension).intersect_params(at.known)
        line, known = self._scan(self._name(role, dimension), values, at.known)
        if role == "wavefront":
            self.waves = self._waves(values)
        name = self.model.symbols[line.index]
        here = isl.UnionMap.from_union_pw_aff(dimension).intersect_range(isl.Set(f"[{name}] -> {{ [{name}] }}"))
        points = here.intersect_domain(at.points).domain().detect_equalities().coalesce()
        return line, replace(at, points=points, known=known)

    def _name(self, role: Role, dimension: isl.UnionPwAff) -> str:
        """After the index that the dimension is, if it is one."""
        functions = functions_of(dimension)
        piece = heaviest([piece for piece, name in self.scop.names.items() if name in functions])
        function = functions[self.scop.names[piece]]
        used = [i.name for n, i in enumerate(piece.indices) if function.involves_dims(isl.dim_type.in_, n, 1)]
        name = "_".join(used) or "step"
        return f"{name}_tile" if role == "tiles" else name

    def _scan(self, name: str, values: isl.Set, known: isl.Set) -> tuple[Line, isl.Set]:
        """A loop over the hull of a line of values, and what is known inside it."""
        hull = values.remove_divs().coalesce().simple_hull()
        if not hull.is_bounded():
            hull = values.remove_divs().polyhedral_hull()
        if not hull.is_bounded():
            raise TooHard("a loop of the schedule has no affine bound")
        constraints = (
            isl.Set.from_basic_set(hull).gist_params(known.remove_divs().simple_hull()).remove_divs().simple_hull()
        )
        lows, highs, guards = [], [], []
        for constraint in constraints.get_constraints():
            factor, rest = constraint.get_coefficient_val(_SET, 0).to_python(), self._linear(constraint.get_aff())
            for sign in (1, -1) if constraint.is_equality() else (1,):
                if sign * factor > 0:
                    lows.append(build.div_up((rest * -sign).expr(), sign * factor))
                elif sign * factor < 0:
                    highs.append(build.div((rest * sign).expr(), -sign * factor))
                else:
                    guards.append(build.le(0, (rest * sign).expr()))
        lo, last = (
            functools.reduce(functools.partial(build.op, op), ends) for op, ends in (("max", lows), ("min", highs))
        )
        whole = isl.Set.from_basic_set(hull).intersect_params(known)
        ends = [f(whole.intersect_params(self.limits), 0) for f in (isl.Set.dim_min_val, isl.Set.dim_max_val)]
        least, most = (int(end.to_str()) if end.is_int() else 0 for end in ends)
        index = Var(name, I64, (max(least, I64.limits[0]), min(most, I64.limits[1]) + 1))
        self.model.value(index)
        named = whole.set_dim_name(_SET, 0, self.model.symbols[index])
        inside = named.move_dims(_PARAM, named.dim(_PARAM), _SET, 0, 1).params()
        return Line(index, lo, build.add(last, 1), build.both(*guards), width_of(whole)), inside

    def _linear(self, function: isl.Aff) -> Linear:
        """Its terms in the parameters, and its constant."""
        symbols = {name: build.cast(symbol, I64) for symbol, name in self.model.symbols.items()}
        terms = {
            symbols[str(function.get_dim_name(_PARAM, n))]: int(function.get_coefficient_val(_PARAM, n).to_str())
            for n in range(function.dim(_PARAM))
        }
        return Linear({term: f for term, f in terms.items() if f}, int(function.get_constant_val().to_str()))

    def _waves(self, values: isl.Set) -> Waves:
        """A host cannot divide a bound, so it counts in fractions of a wavefront.

        A number of sweeps is rounded up instead: beside a sweep, an empty launch costs nothing.
        """
        ranges = (r for piece in self.scop.names for r in piece.ranges)
        given = [r.index for r in ranges if any(walk.mentions(end, self.scop.scalars) for end in (r.lo, r.hi))]
        are_lengths = any(walk.mentions(access.element, given) for access in self.scop.accesses)
        first, _ = self._linear_end(values, -1, may_divide=False)
        last, period = self._linear_end(values, 1, may_divide=are_lengths)
        ticks = Range.between("wave", build.const(0), build.add(build.sub(last, build.mul(first, period)), 1))
        return Waves(ticks, period, first)

    def _linear_end(self, values: isl.Set, sign: int, may_divide: bool) -> tuple[Expr, int]:
        """A bound above the values, or below them, as a linear function and its divisor."""
        value = isl.Aff.var_on_domain(isl.LocalSpace.from_space(values.get_space()), _SET, 0)
        slopes = [(value.scale_val(0), 1)]
        for constraint in values.remove_divs().simple_hull().get_constraints():
            if (factor := -sign * constraint.get_coefficient_val(_SET, 0).to_python()) > 0:
                slope, divisor = slopes[0][0], factor if may_divide else 1
                for n in range(constraint.get_space().dim(_PARAM)):
                    own = constraint.get_coefficient_val(_PARAM, n).to_python()
                    rounded = -(-abs(own) * divisor // factor)
                    slope = slope.set_coefficient_val(_PARAM, n, rounded if own > 0 else -rounded)
                slopes.append((slope, divisor))
        for slope, divisor in slopes:
            if (most := values.max_val(value.scale_val(sign * divisor).sub(slope))).is_int():
                return ((self._linear(slope) + Linear({}, int(most.to_str()))) * sign).expr(), divisor
        raise TooHard("the number of wavefronts is not linear in the scalars")

    # Footprints

    def _staged(self, owner: Role, node: isl.ScheduleNode, at: _Place) -> Iterator[Tree]:
        """The subtree, between the copies of what its owner keeps to itself."""
        points = at.points.intersect_params(at.known)
        kept = footprints.choose(self.scop, points, at.windows, self.wishes, owner)
        windows, before, after = dict(at.windows), [], []
        for footprint in kept:
            window = Window(footprint.local, tuple(self._offset(start) for start in footprint.start))
            windows.update(dict.fromkeys(footprint.accesses, window))
            before += self._copy(owner, footprint, window, footprint.read, at, inwards=True)
            after += self._copy(owner, footprint, window, footprint.written, at, inwards=False)
        body = tuple(self.node(node, replace(at, windows=windows)))
        yield from (Local(owner, tuple(f.local for f in kept), (*before, *body, *after)),) if kept else body

    def _offset(self, start: isl.Aff) -> Expr:
        return expression(self.model, isl.PwAff.from_aff(start), isl.Set("{ : }"))

    def _copy(
        self, owner: Role, footprint: Footprint, window: Window, elements: isl.Set, at: _Place, inwards: bool
    ) -> list[Tree]:
        if elements.is_empty():
            return []
        lines, coordinates, known = [], [], at.known
        elements = elements.reset_tuple_id()
        for _ in footprint.local.shape:
            line, known = self._scan(
                "e", elements.project_out(_SET, 1, elements.dim(_SET) - 1).intersect_params(known), known
            )
            named = elements.set_dim_name(_SET, 0, self.model.symbols[line.index])
            elements = named.move_dims(_PARAM, named.dim(_PARAM), _SET, 0, 1)
            lines.append(line)
            coordinates.append(line.index)
        first = footprint.accesses[0]
        home = (at.windows.get(first) or Window(first.element.tensor, (build.const(0),) * len(coordinates))).at(
            coordinates
        )
        target, source = (window.at(coordinates), home) if inwards else (home, window.at(coordinates))
        copy = Update(target.tensor, target.tensor, (), target.subscripts, source, first.origin)
        run = Run((copy,), (), {}, self._condition(elements.params().coalesce(), known), is_copy=True)
        return [Band("points" if owner == "tiles" else "serial", tuple(lines), (run,))]


def _is_function(points: isl.Set) -> bool:
    """Whether the parameters leave one point at most."""
    return bool(isl.Map.from_range(points).is_single_valued())
