"""Upper bounds on the length of a range, for running a simpler range under a guard in its place."""

from collections.abc import Callable, Container, Iterable

from tc.ir import build, walk
from tc.ir.build import Linear
from tc.ir.expr import Cast, Check, Const, Expr, Op, Select, Var

MOST_IDLE = 1 << 20  # the longest range worth running just because a type's limits allow no more


def is_linear(e: Expr, scalars: Callable[[Var], bool]) -> bool:
    """Whether `e` is a constant plus multiples of such scalars."""
    leaves = [t.value if isinstance(t, Cast) else t for t in build.linear(e).terms]
    return all(isinstance(leaf, Var) and not leaf.dtype.is_float and scalars(leaf) for leaf in leaves)


def linear_limit(length: Expr, scalars: Callable[[Var], bool], depth: int = 6) -> Expr | None:
    """A linear expression that is at least `length` wherever that is positive."""
    if is_linear(length, scalars):
        return length
    if length.bounds[1] <= MOST_IDLE:
        return build.const(max(0, length.bounds[1]))
    form = build.linear(length)
    term, factor = next(item for item in form.terms.items() if not is_linear(item[0], scalars))
    rest = form - Linear({term: factor})
    for looser in _loosened(term, factor, rest) if depth else ():
        if limit := linear_limit(looser.expr(), scalars, depth - 1):
            return limit
    return None


def _loosened(term: Expr, factor: int, rest: Linear) -> Iterable[Linear]:
    """Simpler sums that are at least `factor * term + rest` wherever that is positive."""
    end = term.bounds[factor > 0]
    if abs(end) <= MOST_IDLE:
        yield rest + Linear({}, factor * end)
    match term:
        case Op("div", (numerator, Const(divisor))) if divisor > 0:
            slack = Linear({}, 0 if factor > 0 else 1 - int(divisor))
            yield (build.linear(numerator) + slack) * factor + rest * int(divisor)
        case Op("min" | "max" as name, operands) if (name == "min") == (factor > 0):
            yield from (build.linear(operand) * factor + rest for operand in operands)
        case Op("min" | "max", (a, b)) | Select(_, a, b):
            for one, other in ((a, b), (b, a)):
                if (build.linear(other) * factor + rest).expr().bounds[1] <= 0:
                    yield build.linear(one) * factor + rest
        case Cast(Op("min" | "max" | "add" | "mul" | "div" as name, (a, b)) as narrow) if not narrow.dtype.is_float:
            if not narrow.wraps or (factor > 0 and not narrow.dtype.is_signed):  # unsigned wrapping only lowers it
                wide = build.op(name, build.cast(a, term.dtype), build.cast(b, term.dtype))
                yield build.linear(wide) * factor + rest


def checked_limit(
    index: Var, roots: Iterable[Expr], assumed: Container[Expr], fixed: Callable[[Expr], bool]
) -> int | None:
    """How many values `index` can run through before a check that each one meets must have failed.

    The conditions in `assumed` hold, and `fixed` says whether a term stays the same as `index` moves.
    """

    def holds(condition: Expr) -> bool:
        return all(part in assumed or isinstance(part, Check) for part in build.conjuncts(condition))

    def evaluated(node: Expr) -> tuple[Expr, ...]:
        return node.children[: 1 + holds(node.condition)] if isinstance(node, Select) else node.children

    limits = []
    for node in walk.nodes(*roots, children=evaluated):
        if isinstance(node, Check):
            terms = build.linear(node.value).terms
            if index in terms and all(term is index or fixed(term) for term in terms):
                limits.append(node.extent + 1)
    return min(limits, default=None)
