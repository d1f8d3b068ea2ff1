"""Kernels see a complex array as pairs of reals. This translates its layout for them, and their plan back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tc.ir.expr import Tensor
from tc.ir.program import Layout, Program
from tc.plan import Buffer, Plan


def _complex_arrays(flat: Program) -> dict[str, Tensor]:
    arrays = [*((p.name, p) for p in flat.parameters if isinstance(p, Tensor)), *flat.results]
    return {name: tensor for name, tensor in arrays if tensor.dtype.is_complex}


def layouts_of_pairs(flat: Program, layouts: Mapping[str, Layout]) -> Mapping[str, Layout]:
    arrays = _complex_arrays(flat)
    return {
        name: replace(layout, strides=(*(2 * n for n in layout.strides), 1)) if name in arrays else layout
        for name, layout in layouts.items()
    }


def with_complex_buffers(plan: Plan, flat: Program) -> Plan:
    arrays = _complex_arrays(flat)

    def restored(buffer: Buffer) -> Buffer:
        strides = buffer.strides and tuple(n // 2 for n in buffer.strides[:-1])
        return replace(buffer, dtype=arrays[buffer.name].dtype.value, shape=buffer.shape[:-1], strides=strides)

    return replace(plan, buffers=tuple(restored(b) if b.name in arrays else b for b in plan.buffers))
