"""A summed term as guards and factors, in a form that may be evaluated anywhere in a box of indices."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tc.ir import build, walk
from tc.ir.expr import Cast, Check, Const, Expr, Load, Op, Select
from tc.ir.factors import Factor, factors_of, product_of


@dataclass(frozen=True)
class Product:
    """The product of `factors` where all of `guards` hold. Elsewhere it adds nothing, whatever the factors are."""

    guards: tuple[Expr, ...]
    factors: tuple[Factor, ...]

    @classmethod
    def of(cls, value: Expr) -> Product:
        """A factor that is a guarded product is opened, since a term that such a guard makes 0 may be skipped."""
        found = cls((), ())
        for how, factor in factors_of(value):
            part = cls((), ((how, factor),))
            if how == "mul" and (guarded := _guarded(factor)):
                part = cls(tuple(build.conjuncts(guarded[0])), ()) * cls.of(guarded[1])
            elif how == "mul" and isinstance(factor, Cast) and _widens_arithmetic(factor):
                inner = cls.of(factor.value)
                part = cls(inner.guards, tuple((h, build.cast(f, factor.dtype)) for h, f in inner.factors))
            found *= part
        return found

    def __mul__(self, other: Product) -> Product:
        return Product(tuple(dict.fromkeys((*self.guards, *other.guards))), self.factors + other.factors)

    def expr(self, like: Expr) -> Expr:
        return build.select(build.both(*self.guards), product_of(self.factors, like), 0)


def _is_zero(e: Expr) -> bool:
    return isinstance(e, Const) and e.value == 0


def _guarded(e: Expr) -> tuple[Expr, Expr] | None:
    """The condition and the value, if `e` is arithmetic under a guard and otherwise 0."""
    if not isinstance(e, Select) or not (_is_zero(e.then) or _is_zero(e.otherwise)):
        return None
    if _is_zero(e.otherwise):
        condition, value = e.condition, e.then
    else:
        condition, value = build.op("not", e.condition), e.otherwise
        match build.conjuncts(e.condition):
            # Where a factor is 0 the product is 0 or NaN. Gradients drop that NaN, which is to guard the product.
            case [Op("eq", (factor, zero)), Op("isnan", (tested,))] if tested is value and _is_zero(zero):
                if ("mul", factor) in factors_of(value):
                    condition = build.op("ne", factor, 0)
    is_arithmetic = len(factors_of(value)) > 1 or is_sum(value) or _guarded(value)
    return (condition, value) if is_arithmetic else None


def _widens_arithmetic(cast: Cast) -> bool:
    """Whether it may be applied to each factor instead: integers must not have wrapped."""
    source = cast.value
    if source.dtype.bits < 32 or cast.dtype.bits <= source.dtype.bits or cast.dtype.is_float != source.dtype.is_float:
        return False
    return source.dtype.is_float or not any(node.wraps for node in walk.nodes(source, children=walk.outside_subscripts))


def is_sum(e: Expr) -> bool:
    return isinstance(e, Op) and e.name in ("add", "sub")


def terms_of(e: Expr, differences: bool) -> Iterator[Expr]:
    """What adds up to `e`. Without `differences`, a difference is one term."""
    match e:
        case Op("add", (a, b)):
            yield from (*terms_of(a, differences), *terms_of(b, differences))
        case Op("sub", (a, b)) if differences:
            yield from (*terms_of(a, differences), *(build.op("neg", term) for term in terms_of(b, differences)))
        case _:
            yield e


def has_guards(value: Expr) -> bool:
    """Whether taking `value` apart may bring a guard to light."""

    def arithmetic(node: Expr) -> Sequence[Expr]:
        is_open = isinstance(node, Cast) or (isinstance(node, Op) and node.name in ("add", "sub", "mul", "div", "neg"))
        return node.children if is_open else ()

    return any(map(_guarded, walk.nodes(value, children=arithmetic)))


def harmless(value: Expr) -> Expr:
    """`value` wherever that is in bounds. Elsewhere it reads nothing and reports nothing."""

    def rule(node: Expr) -> Expr | None:
        if isinstance(node, Load):
            ends = [end for s, n in zip(node.subscripts, node.tensor.shape) for end in build.within(s, 0, n)]
            return build.select(build.both(*ends), node, 0)
        return walk.unchecked(node)

    return walk.rewrite(value, rule)


def checks_of(value: Expr) -> Expr:
    """A condition that makes just the bounds checks that `value` does, and reads only what they need."""
    made: dict[Expr, list[Expr]] = {}

    def together(tests: Sequence[Expr]) -> Expr:
        return functools.reduce(functools.partial(build.op, "and"), tests) if tests else build.TRUE

    for node in walk.nodes(value):
        tests = [test for child in walk.always_evaluated(node) for test in made[child]]
        if isinstance(node, Check):
            tests = [node]
        elif isinstance(node, Select) and (made[node.then] or made[node.otherwise]):
            tests = [build.select(node.condition, together(made[node.then]), together(made[node.otherwise]))]
        made[node] = list(dict.fromkeys(tests))
    return together(made[value])
