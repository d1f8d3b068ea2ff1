"""How the gradient of a reduction or a scatter is divided among its terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tc.autodiff.addends import AdjointTerm
from tc.autodiff.adjoint import Writer
from tc.autodiff.chain_rule import Guarded
from tc.autodiff.derivatives import reaches
from tc.ir.build import const, div, eq, load, mul, select, sub
from tc.ir.expr import Expr, Tensor, axes_for
from tc.ir.program import Combiner, Reduce, Update

Place = Sequence[Expr]
Division = Callable[[Expr, Place, Expr], Guarded]  # a term's gradient, from the term, its element and that's gradient


def division(writer: Writer, statement: Reduce | Update, tie_counts: dict[Tensor, Tensor]) -> Division:
    if statement.op == "mul":
        return _among_factors(writer, statement)
    if statement.op in ("min", "max"):
        counts = tie_count(writer, statement, tie_counts)
        return lambda term, place, g: Guarded((_attains(statement, term, place),), div(g, load(counts, place)))
    return lambda term, place, g: Guarded((), g)


def weighting(
    writer: Writer, statement: Reduce | Update, tie_counts: dict[Tensor, Tensor]
) -> Callable[[Expr, Place, Expr], Expr]:
    divide = division(writer, statement, tie_counts)
    return lambda term, place, tangent: divide(term, place, tangent).expr


def tie_count(writer: Writer, statement: Reduce | Update, known: dict[Tensor, Tensor]) -> Tensor:
    """How many terms attain each extreme."""
    if statement.target not in known:
        known[statement.target] = _again(
            writer, statement, "ties", "add", lambda term, place: _count(_attains(statement, term, place), term)
        )
    return known[statement.target]


def _attains(statement: Reduce | Update, term: Expr, place: Place) -> Expr:
    """Only the terms that are NaN attain an extreme that is."""
    return reaches(str(statement.op), term, load(statement.target, place))


def _count(condition: Expr, like: Expr) -> Expr:
    return select(condition, const(1, like.dtype), 0)


def _among_factors(writer: Writer, statement: Reduce | Update) -> Division:
    """A factor gets the product of the others, which is found without dividing by 0.

    A lone zero among the others stands as itself rather than as a literal, so second derivatives are right too.
    """
    rest = _again(writer, statement, "nonzero", "mul", lambda term, _: select(eq(term, 0), 1, term))
    zeros = _again(writer, statement, "zeros", "add", lambda term, _: _count(eq(term, 0), term))
    lone = _again(writer, statement, "zero", "add", lambda term, _: select(eq(term, 0), term, 0))

    def divide(term: Expr, place: Place, g: Expr) -> Guarded:
        is_zero, product = eq(term, 0), load(rest, place)
        other_zeros = sub(load(zeros, place), _count(is_zero, term))
        others = select(is_zero, product, div(product, term))
        the_zero = select(eq(other_zeros, 1), mul(others, sub(load(lone, place), select(is_zero, term, 0))), 0)
        return Guarded((), mul(g, select(eq(other_zeros, 0), others, the_zero)))

    return divide


def _again(
    writer: Writer, statement: Reduce | Update, suffix: str, combiner: Combiner, of: Callable[[Expr, Place], Expr]
) -> Tensor:
    """Another reduction, of a function of the same terms. The base of a scatter is one of them."""
    name = f"{statement.target.name}_{suffix}"
    if isinstance(statement, Reduce):
        return writer.reduce(name, statement.axes, combiner, statement.ranges, of(statement.value, statement.axes))
    axes = axes_for(statement.base.shape)
    first = writer.map(name, axes, of(load(statement.base, axes), axes))
    terms = of(statement.value, statement.subscripts)
    return writer.update(
        first, AdjointTerm(statement.ranges, statement.subscripts, (statement.predicate,), terms), combiner
    )
