"""Scatter-to-gather: inverts the subscripts of an adjoint term, so that each element fetches what is added to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tc.autodiff.addends import AdjointTerm, is_plain, pruned
from tc.ir import build, walk
from tc.ir.expr import Expr, Op, Var, axis, extent
from tc.ir.program import Range, volume
from tc.poly import inverse
from tc.poly.model import follows

_MOST_WASTE = 16  # points visited for each one that counts, past which a scatter is better


def gathered(addend: AdjointTerm, element: Sequence[Var]) -> AdjointTerm | None:
    """The same term with the axes `element` as its subscripts, or `None` if it has to be scattered."""
    if not all(r.constant for r in addend.ranges):
        return None
    positions = tuple(map(build.subscript, element))
    unknown = [r.index for r in addend.kept]
    solved = _read_off(addend.subscripts, positions, unknown)
    unknown = [index for index in unknown if index not in solved]
    equations = [build.eq(s, at) for s, at in zip(walk.rewrite_all(addend.subscripts, given=solved), positions)]
    steps: Sequence[Var] = ()
    if unknown:
        open_ = [equation for equation in equations if walk.mentions(equation, unknown)]
        if not (all(map(walk.is_harmless, open_)) and follows(open_, unknown)):
            return None
        found = inverse.preimage(unknown, open_)
        if found is None:
            return replace(addend, ranges=(), subscripts=positions, guards=(build.FALSE,))
        steps, solved = found.steps, solved | found.indices
        size = extent(element)
        if size * extent(steps) > _MOST_WASTE * (size + volume(addend.kept)):
            return None
    inside = [c for r in addend.kept for c in build.within(solved[r.index], r.lo, r.hi)]
    equations = list(map(_by_remainder, walk.rewrite_all(equations, given={i: solved[i] for i in unknown})))
    # An equation that reads data is tested last, as the read was, under the statement's own guards.
    late = [equation for equation in equations if not walk.is_harmless(equation) or walk.loads(equation)]
    early = [equation for equation in equations if equation not in late]
    moved = addend.changed(solved, [*element, *steps])
    guards = (part for guard in (*inside, *early, *moved.guards, *late) for part in build.conjuncts(guard))
    turned = replace(moved, subscripts=positions, guards=tuple(dict.fromkeys(guards)))
    return pruned(turned) if turned.guards else turned


def is_injective(addend: AdjointTerm, shape: Sequence[int], steps: Var) -> bool:
    """Whether no element is met twice, over all the iterations of a loop whose variable is the axis `steps`."""
    whole = replace(addend, ranges=(Range.of(steps), *addend.ranges))
    turned = gathered(whole, [axis("e", extent) for extent in shape]) if all(map(is_plain, addend.subscripts)) else None
    return turned is not None and not turned.summed


def _by_remainder(equation: Expr) -> Expr:
    """`i / 2 * 2 == i` as `i % 2 == 0`."""
    if isinstance(equation, Op) and equation.name == "eq":
        difference = build.linear(build.sub(*equation.args))
        for term, factor in difference.terms.items():
            if isinstance(term, Op) and term.name == "div" and build.known(term.args[1]) == factor:
                rest = (difference - build.Linear({term: factor})).expr()
                if build.known(build.add(rest, term.args[0])) == 0:
                    return build.eq(build.mod(*term.args), 0)
    return equation


def _read_off(subscripts: Sequence[Expr], positions: Sequence[Expr], unknown: Sequence[Var]) -> dict[Expr, Expr]:
    """Solves the subscripts that are one unknown index plus or minus what is known, which most are."""
    solved: dict[Expr, Expr] = {}
    pending = sorted(zip(subscripts, positions), key=lambda pair: bool(pair[0].children))
    for subscript, position in pending * 2:
        left = [index for index in walk.variables(subscript) if index in unknown and index not in solved]
        factor = build.linear(subscript).terms.get(left[0], 0) if len(left) == 1 else 0
        if abs(factor) == 1:
            rest = build.sub(subscript, build.mul(left[0], factor))
            known = walk.substitute(rest, solved)
            if left[0] not in walk.variables(rest) and walk.is_harmless(known):
                solved[left[0]] = build.mul(build.sub(position, known), factor)
    return solved
