"""How much each term of a reduction or a scatter weighs in its tangent."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tc.autodiff.addends import AdjointTerm
from tc.autodiff.adjoint import Writer
from tc.autodiff.derivatives import reaches
from tc.ir.build import add, const, div, eq, load, mul, select, sub
from tc.ir.expr import Expr, Tensor, axes_for
from tc.ir.program import Combiner, Reduce, Update

Place = Sequence[Expr]
Weighting = Callable[[Expr, Place, Expr], Expr]  # from a term, the element that it goes to, and the term's tangent

_MOST_ZEROS = 4  # among the other factors of a product; more matter only from the sixth derivative on


def weighting(writer: Writer, statement: Reduce | Update, tie_counts: dict[Tensor, Tensor]) -> Weighting:
    if statement.op == "mul":
        return _among_factors(writer, statement)
    if statement.op in ("min", "max"):
        counts = tie_count(writer, statement, tie_counts)
        return lambda term, place, t: select(_attains(statement, term, place), div(t, load(counts, place)), 0)
    return lambda term, place, t: t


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


def _among_factors(writer: Writer, statement: Reduce | Update) -> Weighting:
    """A factor weighs the product of the others, which is found without dividing by 0.

    Higher derivatives need the zeros among the others to stand as themselves, not as literals. Newton's identities give
    their product from the sums of their powers, out of which a factor can take its own part.
    """

    def power(n: int, term: Expr, _: Place = ()) -> Expr:
        return select(eq(term, 0), functools.reduce(mul, [term] * n), 0)

    rest = _again(writer, statement, "nonzero", "mul", lambda term, _: select(eq(term, 0), 1, term))
    zeros = _again(writer, statement, "zeros", "add", lambda term, _: _count(eq(term, 0), term))
    orders = range(1, _MOST_ZEROS + 1)
    sums = [_again(writer, statement, f"zero{n}", "add", functools.partial(power, n)) for n in orders]

    def weighted(term: Expr, place: Place, t: Expr) -> Expr:
        is_zero, product = eq(term, 0), load(rest, place)
        other_zeros = sub(load(zeros, place), _count(is_zero, term))
        powers = [sub(load(total, place), power(n, term)) for n, total in zip(orders, sums)]
        products: list[Expr] = [const(1, term.dtype)]  # of the zeros, if there are that many
        for n in orders:
            products.append(div(add(*(mul(mul(powers[k], products[n - 1 - k]), (-1) ** k) for k in range(n))), n))
        others = select(is_zero, product, div(product, term))
        weight: Expr = const(0, term.dtype)
        for n in reversed(range(len(products))):
            weight = select(eq(other_zeros, n), mul(others, products[n]), weight)
        return mul(t, weight)

    return weighted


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
