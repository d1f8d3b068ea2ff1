"""The adjoint (gradient) of one tensor: collects its terms, and writes the statements that add them up."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tc.autodiff import addends
from tc.autodiff.addends import AdjointTerm
from tc.autodiff.derivatives import neg, plus
from tc.autodiff.gather import gathered, is_injective
from tc.diagnostics import Origin
from tc.ir import build, walk
from tc.ir.dtypes import DType
from tc.ir.expr import Expr, Load, Tensor, Var, axes_for, axis, extents
from tc.ir.factors import Factor, factors_of, product_of, scaled
from tc.ir.program import Combiner, Map, Node, Range, Reduce, Update, is_whole, volume


@dataclass
class Writer:
    """Appends statements to a region."""

    origin: Origin
    body: list[Node] = field(default_factory=list)

    def map(self, name: str, axes: Sequence[Var], value: Expr) -> Tensor:
        target = Tensor(name, value.dtype, extents(axes))
        self.body.append(Map(target, tuple(axes), value, self.origin))
        return target

    def zeros(self, name: str, dtype: DType, shape: Sequence[int]) -> Tensor:
        return self.map(name, axes_for(shape), build.const(0, dtype))

    def reduce(self, name: str, axes: Sequence[Var], op: Combiner, ranges: Sequence[Range], value: Expr) -> Tensor:
        target = Tensor(name, value.dtype, extents(axes))
        self.body.append(Reduce(target, tuple(axes), op, tuple(ranges), value, self.origin))
        return target

    def update(self, base: Tensor, addend: AdjointTerm, op: Combiner | None = None) -> Tensor:
        target, predicate = replace(base), build.both(*addend.guards)
        self.body.append(
            Update(target, base, addend.ranges, addend.subscripts, addend.value, self.origin, predicate, op)
        )
        return target


def _named_after(subscripts: Sequence[Expr], shape: Sequence[int]) -> tuple[Var, ...]:
    names = (next((index.name for index in walk.variables(s)), None) for s in subscripts)
    return tuple(
        axis(name or plain.name, plain.extent) for plain, name in itertools.zip_longest(axes_for(shape), names)
    )


@dataclass
class Adjoint:
    tensor: Tensor  # a tangent
    writer: Writer
    gathers: bool = True
    dense: bool = False  # every element is sure to have been read; otherwise a 0 may mean that one was not
    _wholes: list[Tensor] = field(default_factory=list)
    _addends: list[AdjointTerm] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.tensor.name

    def absorb(self, whole: Tensor, dense: bool = False) -> None:
        """Adds a whole tensor of the same shape to the adjoint."""
        self._wholes.append(whole)
        self.dense |= dense

    def add(self, addend: AdjointTerm) -> None:
        if not self.gathers:
            self._addends.append(addend)
            return
        for part in addends.separated(addend):
            self._addends += map(self._summed, addends.by_cases(self._summed(part)))

    @property
    def is_begun(self) -> bool:
        return bool(self._wholes)

    def written_once(self, zeros: Tensor, steps: Var) -> Tensor | None:
        """The adjoint, if it is one term on top of a carry that starts as `zeros`, and meets no element twice."""
        alone = self._wholes == [zeros] and len(self._addends) == 1
        if alone and self.gathers and is_injective(self._addends[0], self.tensor.shape, steps):
            return self.writer.update(zeros, self._inside(self._addends[0]))
        return None

    def total(self, dtype: DType, in_place: bool = False) -> Tensor:
        """Emits the sum. With `in_place`, as in a loop, a term for a small part costs no pass over the rest."""
        wide = self.tensor.dtype.wide
        axes = _named_after(self._addends[0].subscripts if self._addends else (), self.tensor.shape)
        terms = [build.cast(build.load(whole, axes), wide) for whole in self._wholes]
        updates: list[tuple[AdjointTerm, Combiner | None]] = []
        for addend in self._addends:
            turned = gathered(addend, axes) if self.gathers else None
            if turned is None:
                updates.append((self._inside(addend), "add"))
            elif in_place and self._wholes and not turned.summed and 2 * volume(addend.ranges) <= self.tensor.size:
                updates.append((self._inside(addend), None))
            elif build.FALSE not in turned.guards:
                terms.append(self._summed(turned).term)
        value = functools.reduce(plus, terms) if terms else build.const(0, wide)
        if updates:
            total = self._stored(axes, value)
            for addend, op in updates:
                added = addend.value if op else plus(build.load(total, addend.subscripts), addend.value)
                total = self.writer.update(total, replace(addend, value=added), op)
            value = build.load(total, axes)
        return self._stored(axes, build.cast(value, dtype))

    def _stored(self, axes: tuple[Var, ...], value: Expr) -> Tensor:
        if isinstance(value, Load) and is_whole(value.tensor.shape, axes, value.subscripts):
            return value.tensor
        return self.writer.map(self.name, axes, value)

    def _inside(self, addend: AdjointTerm) -> AdjointTerm:
        """A sum's guards went inside it, so a write of its result has to be kept in bounds afresh."""
        affine = [(s, n) for s, n in zip(addend.subscripts, self.tensor.shape) if addends.is_plain(s)]
        ends = [condition for s, n in affine for condition in build.within(s, 0, n) if condition is not build.TRUE]
        return (
            addend
            if walk.has_checks(*addend.guards)
            else addends.pruned(replace(addend, guards=(*ends, *addend.guards)))
        )

    def _summed(self, addend: AdjointTerm) -> AdjointTerm:
        """Reduces over the indices that the subscripts do not mention, where that can be done first."""
        kept, summed = addend.kept, addend.summed
        indices = [r.index for r in summed]
        if not summed or not all(r.constant for r in kept):
            return addend
        plain, fixed = all(map(addends.is_plain, addend.subscripts)), all(r.constant for r in summed)
        if not plain and not (fixed and set(indices).isdisjoint(walk.variables(*addend.guards))):
            return addend  # the subscripts may be read only at the points that the guards allow
        outside: list[Factor] = []
        negated = False
        if fixed and not addend.guards:
            factors = factors_of(addend.value)
            outside = [factor for factor in factors if not walk.mentions(factor[1], indices)]
            inside = [factor for factor in factors if factor not in outside]
            sign = ("mul", build.const(-1, addend.value.dtype))
            negated, outside = outside.count(sign) % 2 == 1, [factor for factor in outside if factor != sign]
            addend = replace(addend, value=product_of(inside, addend.value))
        place = {index: n for n, index in enumerate(walk.variables(*addend.subscripts))}
        axes = sorted((r.index for r in kept), key=place.__getitem__)
        total = build.load(self.writer.reduce(self.name, axes, "add", summed, addend.term), axes)
        total = scaled(total, outside)
        return AdjointTerm(kept, addend.subscripts, () if plain else addend.guards, neg(total) if negated else total)
