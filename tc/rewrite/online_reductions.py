"""Finds the sums that need not wait for an earlier reduction: the online softmax, and Welford's variance.

Every exponential is read in one normal form, `exp` of a sum of scaled terms, so the base, the place of a temperature,
and a logarithm in place of a division make no difference. The sums are marked, and a mapping that wants one pass uses
the marks.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tc.analysis import bounds
from tc.ir import build, walk
from tc.ir.expr import Cast, Const, Expr, Op, Select, Tensor
from tc.ir.factors import Factor, factors_of, is_positive, product_of, unrounded
from tc.ir.kernel import Kernel
from tc.ir.program import Centred, Range, Reduce, Rescaled, reads
from tc.rewrite.device import Device

_BASES = {"exp": math.e, "exp2": 2.0, "exp10": 10.0, "log": math.e, "log2": 2.0, "log10": 10.0}
_MOST_NODES = 400  # also bounds the recursion over a term


def online_reductions(kernel: Kernel, device: Device) -> list[Kernel]:
    if kernel.has_loop or len(kernel.reductions) < 2:
        return [kernel]
    reductions = kernel.substituted()[0]
    found = {r.target: _online(kernel, r, reductions[:n]) for n, r in enumerate(reductions)}
    phases = (replace(s, online=found[s.target]) if isinstance(s, Reduce) else s for s in kernel.statements)
    return [replace(kernel, phases=tuple(phases))]


def _online(kernel: Kernel, total: Reduce, earlier: Sequence[Reduce]) -> Rescaled | Centred | None:
    if total.op != "add" or not total.target.dtype.is_float or not bounds.are_independent(total.ranges):
        return None
    if walk.count(total.value) > _MOST_NODES:
        return None
    for n, top in enumerate(earlier):
        if top.op == "max" and top.target.dtype is total.target.dtype and not kernel.inner(top):
            waiting = {top.target}
            waiting.update(r.target for r in earlier[n:] if not waiting.isdisjoint(reads(r)))
            if rescaled := _Softmax(kernel, top, total, waiting).match():
                return rescaled
    return _centred(total, [r for r in earlier if not kernel.inner(r)])


@dataclass(frozen=True)
class _Term:
    """Of an exponent."""

    base: Expr
    sign: int
    factors: frozenset[tuple[Factor, int]]  # and how often each occurs


def _terms(e: Expr, is_fixed: Callable[[Expr], bool], sign: int = 1, scale: Sequence[Factor] = ()) -> Iterator[_Term]:
    """`e` as a sum, with the factors that are fixed along the row distributed over it."""
    match e:
        case Op("add" | "sub" as name, (a, b)):
            yield from _terms(a, is_fixed, sign, scale)
            yield from _terms(b, is_fixed, sign if name == "add" else -sign, scale)
        case Op("neg", (a,)):
            yield from _terms(a, is_fixed, -sign, scale)
        case Op("mul" | "div" as name, (a, b)) if is_fixed(b):
            yield from _terms(a, is_fixed, sign, [*scale, (name, b)])
        case Op("mul", (a, b)) if is_fixed(a):
            yield from _terms(b, is_fixed, sign, [*scale, ("mul", a)])
        case _:
            yield _Term(e, sign, frozenset(Counter(scale).items()))


def _exponent(e: Expr) -> tuple[Expr, float] | None:
    """With the base."""
    match e:
        case Op("exp" | "exp2" | "exp10" as name, (exponent,)):
            return exponent, _BASES[name]
        case Op("pow", (Const(base), exponent)) if 1 < base < math.inf:
            return exponent, base
    return None


class _Softmax:
    def __init__(self, kernel: Kernel, top: Reduce, total: Reduce, waiting: set[Tensor]) -> None:
        self.kernel, self.top, self.total, self.waiting = kernel, top, total, waiting
        self.indices = [r.index for r in total.ranges]
        self.guards: list[Expr] = []

    def _waits(self, e: Expr) -> bool:
        return not self.waiting.isdisjoint(walk.tensors(e))

    def _is_fixed(self, e: Expr) -> bool:
        moves = walk.mentions(e, (*self.indices, *self.kernel.inner(self.total)))
        return not moves and not self._waits(e) and walk.is_harmless(e)

    def _factors(self, e: Expr) -> Iterator[Factor]:
        """Looks for the weight under guards and roundings: a sum's terms may keep more precision."""
        guards, e = bounds.guarded(unrounded(e), build.const(0, e.dtype))
        self.guards += guards
        for name, factor in factors_of(unrounded(e)):
            has_weight = name == "mul" and self._waits(factor) and walk.mentions(factor, self.indices)
            wrapped = unrounded(factor) is not factor or bounds.guarded(factor, build.const(0, e.dtype))[0]
            yield from self._factors(factor) if has_weight and wrapped else [(name, factor)]

    def match(self) -> Rescaled | None:
        top, total = self.top, self.total
        if len(top.ranges) != len(total.ranges) or top.target not in walk.tensors(total.value):
            return None
        factors = list(self._factors(total.value))
        moving = [f for f in factors if walk.mentions(f[1], self.indices)]
        fixed = [f for f in factors if f not in moving]
        weights = [f for f in moving if self._waits(f[1])]
        if len(weights) != 1 or weights[0][0] != "mul" or any(map(self._waits, self.guards)):
            return None
        if not walk.is_harmless(*(e for _, e in fixed)):
            return None
        given = [c for r in total.ranges for c in _limits(r, r.index)] + self.guards
        covering = [c for r, own in zip(top.ranges, self.indices) for c in _limits(r, own)]
        if not all(bounds.implies(tuple(given), c) for c in covering):
            return None
        x = walk.substitute(top.value, {r.index: own for r, own in zip(top.ranges, self.indices)})
        x, weight = (bounds.assuming(given, e) for e in (x, weights[0][1]))
        found = self._rate(x, weight)
        if found is None:
            return None
        rate, logarithms = found
        if not (is_positive(rate) or walk.variables(rate) or walk.loads(rate)):
            return None  # the weights would grow as the maximum does
        factor = product_of([f for f in moving if f is not weights[0]], x)
        scale = build.select(bounds.has_terms(total.ranges), product_of([*fixed, *logarithms], x), 0)
        return Rescaled(top.target, x, rate, build.both(*self.guards), factor, scale)

    def _rate(self, x: Expr, weight: Expr) -> tuple[Expr, list[Factor]] | None:
        """The rate and the fixed factors for which the weight is `exp((x - top) * rate)` times those."""
        if (power := _exponent(weight)) is None:
            return None
        exponent, base = power
        terms = list(_terms(walk.rewrite(self._exact(exponent, x), self._as_if_finite), self._is_fixed))
        tops = [term for term in terms if term.base is self.top.element and term.sign < 0]
        if len(tops) != 1:
            return None
        scale = list(Counter(dict(tops[0].factors)).elements())
        scale.sort(key=lambda factor: (factor[0] != "mul", factor[1].serial))
        rest = Counter(terms)
        rest.subtract([tops[0], *_terms(x, self._is_fixed, 1, scale)])
        logarithms: list[Factor] = []
        for term, count in (item for item in rest.items() if item[1]):
            log = term.base
            if not isinstance(log, Op) or not log.name.startswith("log") or _BASES.get(log.name) != base:
                return None
            if count != 1 or term.factors or walk.mentions(log, self.indices) or not walk.is_harmless(log):
                return None
            logarithms.append(("mul" if term.sign > 0 else "div", log.args[0]))
        return product_of([*scale, ("mul", build.const(math.log(base), x.dtype))], x), logarithms

    def _as_if_finite(self, node: Expr) -> Expr | None:
        """A log-sum-exp passes an infinite maximum through, and its weights are NaN with or without that test."""
        match node:
            case Select(Op("isinf", (top,)), then, Op("add", parts) as total) if then is top is self.top.element:
                return total if top in parts else None
        return None

    def _exact(self, exponent: Expr, x: Expr) -> Expr:
        """Without the roundings of the maximum that lose nothing, or that a product's scores need not have."""
        narrow = x.value.dtype if isinstance(x, Cast) else None
        in_registers = any(map(self.kernel.inner, self.kernel.reductions))

        def rule(node: Expr) -> Expr | None:
            exact = unrounded(node)
            is_lossless = exact is self.top.element and node.children and node.children[0].dtype is narrow
            return exact if is_lossless or (in_registers and self._waits(node)) else None

        return walk.rewrite(exponent, rule)


def _limits(over: Range, position: Expr) -> list[Expr]:
    return walk.rewrite_all(bounds.limits(position, over), walk.unchecked)


def _centred(total: Reduce, earlier: Sequence[Reduce]) -> Centred | None:
    """Welford's method makes NaN of an infinite term. So do squares about a mean, but not about another centre."""
    indices = [r.index for r in total.ranges]
    factors = factors_of(unrounded(total.value))
    fixed = [f for f in factors if not walk.mentions(f[1], indices)]
    moving = [unrounded(e) if name == "mul" else None for name, e in factors if (name, e) not in fixed]
    match moving:
        case [Op("pow", (difference, Const(2)))]:
            pass
        case [Op("mul", (difference, other))] | [Expr() as difference, other] if difference is other:
            pass
        case _:
            return None
    if not isinstance(difference, Op) or difference.name != "sub":
        return None
    x, centre = sorted(difference.args, key=lambda e: not walk.mentions(e, indices))
    results = {r.target for r in earlier}
    sums = {r.target for r in earlier if r.op == "add" and set(walk.tensors(x)) <= set(reads(r))}
    if walk.mentions(centre, indices) or sums.isdisjoint(walk.tensors(centre)):
        return None
    if not results.isdisjoint(walk.tensors(x)) or not walk.is_harmless(centre, *(e for _, e in fixed)):
        return None
    return Centred(x, centre, product_of(fixed, x))
