"""Makes the large constants of a scheduling problem parameters.

The scheduler's integer programs take Gomory cuts, whose numbers explode when a size is among the coefficients, and
then each of the operations that bound its work can take seconds. A schedule for all sizes is one for the real sizes.
"""

from __future__ import annotations

import functools

import islpy as isl

from tc.poly.scop import maps_of

_SMALL = 12  # constants up to this stay, and so do differences from a size
_PARAM = isl.dim_type.param


def _has_small_coefficients(constraint: isl.Constraint) -> bool:
    space = constraint.get_space()
    positions = ((kind, n) for kind in (_PARAM, isl.dim_type.set) for n in range(space.dim(kind)))
    return all(abs(constraint.get_coefficient_val(kind, n).get_d()) <= _SMALL for kind, n in positions)


class Sizes:
    def __init__(self) -> None:
        self.values: list[int] = []

    def relation(self, relation: isl.UnionMap) -> isl.UnionMap:
        parts = (self._general(part.wrap()).unwrap() for each in maps_of(relation) for part in each.get_basic_maps())
        return functools.reduce(isl.UnionMap.union, map(isl.UnionMap.from_basic_map, parts), isl.UnionMap("{ }"))

    def domain(self, points: isl.Set) -> isl.UnionSet:
        parts = (isl.UnionSet.from_basic_set(self._general(part)) for part in points.get_basic_sets())
        return functools.reduce(isl.UnionSet.union, parts, isl.UnionSet("{ }"))

    @property
    def context(self) -> isl.Set:
        """For the parameters so far."""
        names = [f"size{n}" for n in range(len(self.values))]
        return isl.Set(f"[{', '.join(names)}] -> {{ : {' and '.join(f'{name} > {_SMALL}' for name in names)} }}")

    def actual(self, function: isl.Aff) -> isl.Aff:
        """At the real sizes."""
        for n, value in enumerate(self.values):
            if (at := function.get_space().find_dim_by_name(_PARAM, f"size{n}")) >= 0:
                shift = function.get_coefficient_val(_PARAM, at).mul(isl.Val(str(value)))
                function = function.add_constant_val(shift).drop_dims(_PARAM, at, 1)
        return function

    def _general(self, points: isl.BasicSet) -> isl.BasicSet:
        """Leaving out strides, and constraints with large coefficients, only adds points."""
        constraints = list(filter(_has_small_coefficients, points.remove_divs().get_constraints()))
        constants = [int(constraint.get_constant_val().to_str()) for constraint in constraints]
        terms = [self._term(constant) if abs(constant) > _SMALL else None for constant in constants]
        space = points.get_space().align_params(self.context.get_space())
        general = isl.BasicSet.universe(space)
        for constraint, constant, term in zip(constraints, constants, terms):
            function = constraint.get_aff().align_params(space)
            if term:
                number, factor = term
                function = function.set_constant_val(constant - factor * self.values[number])
                function = function.set_coefficient_val(_PARAM, space.find_dim_by_name(_PARAM, f"size{number}"), factor)
            make = isl.Constraint.equality_from_aff if constraint.is_equality() else isl.Constraint.inequality_from_aff
            general = general.add_constraint(make(function))
        return general

    def _term(self, constant: int) -> tuple[int, int]:
        """The size that the constant is near a multiple of, and that multiple."""
        sign = 1 if constant > 0 else -1
        for factor in (1, 2, 3):
            for number, value in enumerate(self.values):
                if abs(abs(constant) - factor * value) <= _SMALL:
                    return number, sign * factor
        self.values.append(abs(constant))
        return len(self.values) - 1, sign
