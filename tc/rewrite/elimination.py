"""Variable elimination: sums a product one index at a time, each over just the factors that mention it.

    y(i) +=! A(i,j) * B(j,k) * x(k)      =>      T(j) +=! B(j,k) * x(k)
                                                 y(i) +=! A(i,j) * T(j)

opt_einsum finds a path of pairs, and only the order in which it sums the indices is taken. So a scale or a mask is
never multiplied into a tensor of its own.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tc.ir import build, walk
from tc.ir.dtypes import BOOL
from tc.ir.expr import Expr, Tensor, Var, extent, extents
from tc.ir.program import Combiner, Range, Reduce
from tc.rewrite.products import Product, harmless

_SEARCHED_FULLY = range(5, 11)  # operands; `auto` is exact for fewer, and the search takes 3^n steps at worst


@dataclass(frozen=True)
class Sum:
    """`product` summed over `indices`, once `before` have run."""

    before: tuple[Reduce, ...]
    indices: tuple[Var, ...]
    product: Product


@dataclass(frozen=True)
class Elimination:
    statement: Reduce  # its ranges are constant, and every guard and factor may be evaluated anywhere in them
    largest: int  # elements in an intermediate

    @property
    def summed(self) -> tuple[Var, ...]:
        return tuple(r.index for r in self.statement.ranges)

    def indices_of(self, *roots: Expr) -> list[Var]:
        return [v for v in walk.variables(*roots) if v in self.statement.axes or v in self.summed]

    def candidates(self, product: Product) -> Iterator[Sum]:
        for order in self._orders(product):
            total = Sum((), self.summed, product)
            for index in order:
                total = self._without(total, index) if index in total.indices else total
            yield total

    def _orders(self, product: Product) -> Iterator[list[Var]]:
        every = dict.fromkeys(
            frozenset(self.indices_of(e)) for e in (*product.guards, *(f for _, f in product.factors))
        )
        operands = [own for own in every if not any(own < other for other in every)]
        private = [index for index in self.summed if sum(index in own for own in operands) < 2]
        shared = [index for index in self.summed if index not in private]
        if len({tuple(index in own for own in operands) for index in shared}) < 2:
            yield private + shared
            return
        from opt_einsum import paths

        names = {index: chr(ord("a") + n) for n, index in enumerate((*self.statement.axes, *shared))}
        inputs = [frozenset(names[index] for index in own if index in names) for own in operands]
        output = frozenset(names[a] for a in self.statement.axes) & frozenset().union(*inputs)
        sizes = {name: index.extent for index, name in names.items()}
        found = [paths.auto(inputs, output, sizes, self.largest)]
        if len(inputs) in _SEARCHED_FULLY:
            found.append(paths.DynamicProgramming(cost_cap=False)(inputs, output, sizes))
        for path in found:
            yield private + list(_summed_along(path, operands, shared))

    def _without(self, total: Sum, index: Var) -> Sum:
        """Sums over `index` first, and over whatever else only the same factors have; unless that is all there is."""
        product, statement = total.product, self.statement
        inside = [factor for factor in product.factors if walk.mentions(factor[1], [index])]
        outside = [factor for factor in product.factors if factor not in inside]
        operands = sorted((f for _, f in inside), key=lambda f: -extent(self.indices_of(f)))
        reached = self.indices_of(*operands, *(g for g in product.guards if walk.mentions(g, [index])), index)
        guards = [guard for guard in product.guards if set(self.indices_of(guard)) <= set(reached)]
        needed = self.indices_of(*(f for _, f in outside), *(g for g in product.guards if g not in guards))
        summed = [k for k in total.indices if k in reached and k not in needed]
        kept = _laid_out(reached, summed, self.indices_of(*operands[:1]))
        if (len(summed) == len(total.indices) and extent(kept) == statement.target.size) or extent(kept) > self.largest:
            return total

        spent = [guard for guard in guards if walk.mentions(guard, summed)]
        before, remaining = list(total.before), [guard for guard in product.guards if guard not in spent]
        if spent:  # where every term is left out, the other factors must not meet the 0
            live, made = self._liveness(spent, summed)
            before, remaining = before + made, remaining + build.conjuncts(live)
        if inside or spent:
            before.append(
                self._reduce(kept, "add", summed, Product(tuple(guards), tuple(inside)).expr(statement.value))
            )
            partial = before[-1].element
        else:
            partial = build.const(extent(summed), statement.value.dtype)
        rest = Product(tuple(remaining), (("mul", partial), *outside))
        return Sum(tuple(before), tuple(k for k in total.indices if k not in summed), rest)

    def _liveness(self, guards: Sequence[Expr], summed: Sequence[Var]) -> tuple[Expr, list[Reduce]]:
        """Whether the guards hold for any values of `summed`, and the statements that it takes to know."""
        from tc.poly import inverse, model

        tested = self.indices_of(*guards)
        over = [index for index in summed if index in tested]
        if model.follows(guards, over):
            return harmless(inverse.somewhere(over, guards)), []
        found = self._reduce([index for index in tested if index not in over], "max", over, build.both(*guards))
        return found.element, [found]

    def _reduce(self, axes: Sequence[Var], op: Combiner, over: Sequence[Var], value: Expr) -> Reduce:
        name = f"{self.statement.target.name}_{'live' if value.dtype is BOOL else 'over'}_{over[0].name}"
        target, ranges = Tensor(name, value.dtype, extents(axes)), tuple(map(Range.of, over))
        return replace(self.statement, target=target, axes=tuple(axes), op=op, ranges=ranges, value=value)


def _summed_along(path: Iterable[Sequence[int]], operands: Sequence[frozenset[Var]], over: list[Var]) -> Iterator[Var]:
    """The indices in the order that the path finishes with them."""
    pending = list(operands)
    for step in path:
        joined = frozenset().union(*(pending.pop(n) for n in sorted(step, reverse=True)))
        yield from (index for index in over if index in joined and not any(index in other for other in pending))
        pending.append(joined)


def _laid_out(reached: Sequence[Var], summed: Sequence[Var], largest: Sequence[Var]) -> list[Var]:
    """The axes of an intermediate: those of its largest operand, with the new ones in the place of a summed one."""
    place = next((n for n, index in enumerate(largest) if index in summed), 0)
    new = [index for index in reached if index not in largest]
    return [index for index in (*largest[:place], *new, *largest[place:]) if index not in summed]
