"""Where tensors lie, and the address of an element."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tc.ir import build, walk
from tc.ir.build import Linear
from tc.ir.expr import Const, Expr, Load, Op, Tensor, Var
from tc.ir.kernel import Fused
from tc.ir.program import Layout, Update, dense_strides, statements
from tc.loops import Array
from tc.schedule.ragged import Ragged, lay_out


@dataclass(frozen=True)
class Placement:
    array: Array
    strides: tuple[int, ...]  # in elements

    def offset(self, subscripts: Sequence[Expr]) -> Linear:
        """Coordinates that were cut from one flat position join up again, if the strides allow."""
        gaps = [segment.step for segment in self.array.packing.segments[:-1]] if self.array.packing else []
        near, far = Linear({}), Linear({})  # nothing joins across the gaps of a ragged array
        for subscript, stride in zip(subscripts, self.strides):
            if gaps and stride >= gaps[-1]:
                far += build.linear(subscript) * stride
            else:
                near += build.linear(subscript) * stride
        joined = _without_remainders(near)
        joined = joined if _divisions(joined) < _divisions(near) else near
        return far + joined if gaps else joined

    def stride(self, subscripts: Sequence[Expr], index: Var) -> int | None:
        form = self.offset(subscripts)
        if any(term is not index and index in walk.variables(term) for term in form.terms):
            return None
        return form.terms.get(index, 0)


def _without_remainders(form: Linear) -> Linear:
    result = Linear({}, form.constant)
    for term, factor in form.terms.items():
        match term:
            case Op("mod", (value, Const(divisor))) if divisor > 0:
                result += (build.linear(value) - build.linear(build.div(value, divisor)) * int(divisor)) * factor
            case _:
                result += Linear({term: factor})
    return result


def _divisions(form: Linear) -> int:
    return sum(isinstance(term, Op) and term.name in ("div", "mod") for term in form.terms)


def aligned(array: Array, offset: Linear, count: int) -> bool:
    """Whether `count` elements at `offset` always start at a multiple of their size."""
    size = array.dtype.bytes
    steps = [array.alignment, array.misalignment + offset.constant * size, *(f * size for f in offset.terms.values())]
    return math.gcd(*steps) % (count * size) == 0


class Memory:
    """Gives each tensor its global array. One that is no parameter or result gets scratch when first asked for."""

    def __init__(
        self, fused: Fused, layouts: Mapping[str, Layout], ragged: Mapping[Tensor, Ragged] | None = None
    ) -> None:
        program = fused.program
        self._ragged = ragged or {}
        self._storage = fused.storage
        self._shared = set(fused.storage.values())
        self._partial = {
            s.target for s in statements(program.body) if not isinstance(s, Update) and s.needed is not build.TRUE
        }
        self._placements: dict[Tensor, Placement] = {}
        for parameter in program.parameters:
            if isinstance(parameter, Tensor):
                self._add(parameter, parameter.name, layouts.get(parameter.name))
        for name, tensor in program.results:
            self._add(self.root(tensor), name)

    def _add(self, tensor: Tensor, buffer: str | None, layout: Layout | None = None) -> None:
        layout = layout or Layout(dense_strides(tensor.shape))
        size = 1 + sum(abs(s) * (n - 1) for s, n in zip(layout.strides, tensor.shape)) if tensor.size else 0
        ragged = self._ragged.get(tensor)
        strides, packing = lay_out(tensor.shape, ragged) if ragged else (layout.strides, None)
        array = Array(buffer or tensor.name, tensor.dtype, size, "global", 16, layout.misalignment, buffer, packing)
        self._placements[tensor] = Placement(array, strides)

    def keep(self, tensor: Tensor, placement: Placement) -> None:
        """Places a tensor that a mapping has made up."""
        self._placements[tensor] = placement

    def root(self, tensor: Tensor) -> Tensor:
        return self._storage.get(tensor, tensor)

    def place(self, tensor: Tensor) -> Placement:
        root = self.root(tensor)
        if root not in self._placements:
            self._add(root, None)
        return self._placements[root]

    def facts(self, tensor: Tensor) -> list[object]:
        """The tensor's entry in each table here. With its root's, that is all that a mapping can learn about it."""
        self.place(tensor)
        tables = [table for table in vars(self).values() if isinstance(table, Collection)]
        return [table.get(tensor) if isinstance(table, Mapping) else tensor in table for table in tables]

    def is_updated(self, tensor: Tensor) -> bool:
        """Whether its memory holds other values at other times."""
        return self.root(tensor) in self._shared

    def is_partial(self, tensor: Tensor) -> bool:
        """Whether only the elements that are needed have been written."""
        return tensor in self._partial

    def stride(self, access: Load, index: Var) -> int | None:
        """Elements that the access moves when `index` grows by 1; `None` if that is not constant."""
        return self.place(access.tensor).stride(access.subscripts, index)
