"""Lays out arrays whose lengths are passed at launch.

Mappings see constant strides, as for any array, but with wide gaps after each axis whose real stride is not constant.
`packing.py` then turns each such offset into the real one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tc.diagnostics import NeedsExactSizes
from tc.ir import build
from tc.ir.dtypes import I64
from tc.ir.expr import Expr, Var
from tc.loops import Packing, Segment
from tc.plan import stride_name

_GAP = 4  # so that an offset's interval may overshoot a segment, and still show which one it lies in
_LEAST_STEP = 64  # keeps any vector aligned
_LARGEST = 1 << 60
_ZERO = build.const(0)


@dataclass(frozen=True)
class Ragged:
    """A tensor's real lengths. One that is not dense and aligned also has strides, and the `order` of its axes."""

    lengths: tuple[Expr, ...]
    strides: tuple[Expr | None, ...] | None = None  # `None` for an axis that goes on where the one before it ends
    order: tuple[int, ...] = ()  # the fastest first
    misalignment: Expr = _ZERO

    @property
    def scalars(self) -> list[Var]:
        """Those that say how it lies."""
        return [e for e in (*(self.strides or ()), self.misalignment) if isinstance(e, Var)]


def strided(name: str, lengths: tuple[Expr, ...], order: tuple[int, ...], limits: Sequence[int | None]) -> Ragged:
    """For an argument with strides up to these limits."""
    strides = [
        None if most is None else Var(stride_name(name, n), I64, (-most, most + 1)) if most else build.const(0)
        for n, most in enumerate(limits)
    ]
    return Ragged(lengths, tuple(strides), order, Var(stride_name(name, "start"), I64, (0, 16)))


def product(a: Expr, b: Expr) -> Expr:
    """With the constant factors in view, for alignment."""
    if build.known(a) is not None or build.known(b) is not None:
        return build.mul(a, b)
    units = [math.gcd(form.constant, *form.terms.values()) for form in map(build.linear, (a, b))]
    return build.mul(build.mul(build.div(a, units[0]), build.div(b, units[1])), math.prod(units))


def lay_out(shape: Sequence[int], ragged: Ragged) -> tuple[tuple[int, ...], Packing]:
    """The strides that mappings see, and how to get from them to the real ones."""
    seen = [0] * len(shape)
    segments = [Segment(1, build.const(1))]
    count = 1  # steps in the last segment, at its capacity
    for n in ragged.order if ragged.strides else range(len(shape))[::-1]:
        last, stride = segments[-1], ragged.strides[n] if ragged.strides else None
        if stride is build.const(0):
            continue
        if stride is None and last.length is not None:
            stride = product(product(last.stride, last.length), build.const(last.unit))
        if stride is not None:
            segments.append(Segment(max(_LEAST_STEP, 1 << (_GAP * last.step * count - 1).bit_length()), stride))
            count = 1
        seen[n] = segments[-1].step * count
        if build.known(ragged.lengths[n]) is None:
            segments[-1] = replace(segments[-1], unit=count, length=ragged.lengths[n])
        count *= max(1, shape[n])
    if segments[-1].step * count > _LARGEST:
        raise NeedsExactSizes("its offsets would not fit 64 bits")
    return tuple(seen), Packing(tuple(segments[::-1]), ragged.lengths, ragged.misalignment)
