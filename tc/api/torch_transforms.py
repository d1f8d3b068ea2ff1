"""A call under `torch.func`, or with forward-mode tangents. Imported when one is first seen.

Each rule takes away one transform by calling a unit made from the def: its gradient, its tangent or a mapped call.
That call meets the next transform in turn, so they compose, and what runs in the end is one compiled program.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tc.api import tracers
from tc.api.gradients import Gradient, Tangent
from tc.api.variants import Mapped, Selected
from tc.diagnostics import ArgumentError
from tc.pipeline.front import Unit

Run = Callable[[Unit, Sequence[Any], bool], list[Any]]  # a unit's results, for values and `unchecked`


@dataclass(frozen=True)
class _Call:
    unit: Unit
    run: Run
    unchecked: bool
    template: Sequence[Any]  # the values, with `None` for each tensor

    def values(self, tensors: Sequence[Any]) -> list[Any]:
        remaining = iter(tensors)
        return [next(remaining) if value is None else value for value in self.template]

    def names(self, flags: Sequence[bool]) -> tuple[str, ...]:
        """The parameters of the tensors that are flagged."""
        names = (parameter.name for parameter, value in zip(self.unit.parameters, self.template) if value is None)
        return tuple(name for name, flag in zip(names, flags, strict=True) if flag)

    def mapped(self, tensors: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
        unit = Mapped(self.unit, self.names([axis is not None for axis in axes]))
        moved = [tensor.movedim(axis, 0) if axis else tensor for tensor, axis in zip(tensors, axes)]
        return self.run(unit, self.values(moved), self.unchecked)


class TcTransform(torch.autograd.Function):  # type: ignore[misc]
    """Its derivatives start again from the arguments, so that differentiating them misses no path.

    They do not wait for bounds checks, which the call itself has made.
    """

    @staticmethod
    def forward(call: _Call, *tensors: Any) -> tuple[Any, ...]:
        return tuple(call.run(call.unit, call.values(tensors), call.unchecked))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        ctx.call, *tensors = inputs
        ctx.floats = [result.is_floating_point() or result.is_complex() for result in results]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        call, wanted = ctx.call, ctx.needs_input_grad
        seeds = {n: cotangent for n, cotangent in enumerate(cotangents) if cotangent is not None}
        if not seeds:
            return (None,) * len(wanted)
        unit = Gradient.of(Selected(call.unit, tuple(seeds)), call.names(wanted[1:]))
        return _spread(call.run(unit, [*call.values(ctx.saved_tensors), *seeds.values()], True), wanted)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        call, seeds = ctx.call, [tangent for tangent in tangents if tangent is not None]
        if not (seeds and any(ctx.floats)):
            return (None,) * len(ctx.floats)
        unit = Tangent.of(call.unit, call.names([tangent is not None for tangent in tangents]))
        return _spread(call.run(unit, [*call.values(ctx.saved_tensors), *seeds], True), ctx.floats)

    @staticmethod
    def vmap(batch: Any, axes: Sequence[int | None], call: _Call, *tensors: Any) -> tuple[tuple[Any, ...], int]:
        return tuple(call.mapped(tensors, axes[1:])), 0


def _spread(values: Sequence[Any], flags: Sequence[bool]) -> tuple[Any, ...]:
    remaining = iter(values)
    return tuple(next(remaining) if flag else None for flag in flags)


def apply(unit: Unit, run: Run, values: Sequence[Any], unchecked: bool) -> list[Any]:
    """`values` has one for each parameter, and then any outputs."""
    tracers.require_tensors(unit, values)
    if len(values) > len(unit.parameters) or any(parameter.inout for parameter in unit.parameters):
        where = "under torch.vmap, torch.func or forward mode"
        raise ArgumentError(f"{unit.name} cannot write to an inout parameter or to outputs= {where}")
    if any(value is None for value in values):
        tracers.signature(unit, values)  # which refuses it
    tensors = [t.clone() if t._is_zerotensor() else t for t in values if isinstance(t, torch.Tensor)]
    call = _Call(unit, run, unchecked, [None if isinstance(value, torch.Tensor) else value for value in values])
    if any(map(tracers.is_legacy_batched, tensors)):
        return _under_legacy_vmap(call, tensors)
    return list(TcTransform.apply(call, *tensors))


def _under_legacy_vmap(call: _Call, tensors: Sequence[Any]) -> list[Any]:
    """The vmap behind `is_grads_batched`, `vectorize` and `gradcheck` has no rules, and does not tell its level."""

    def has(tensor: Any, level: int) -> bool:
        """Otherwise the tensor is expanded to the length that is asked for."""
        lengths = {len(torch._remove_batch_dim(tensor, level, length, 0)) for length in (0, 1)}
        return len(lengths) == 1

    batched = list(filter(tracers.is_legacy_batched, tensors))
    level = next(level for level in reversed(range(64)) if any(has(tensor, level) for tensor in batched))
    axes = [0 if has(tensor, level) else None for tensor in tensors]
    whole = [t if axis is None else torch._remove_batch_dim(t, level, 0, 0) for t, axis in zip(tensors, axes)]
    return [torch._add_batch_dim(result, 0, level) for result in call.mapped(whole, axes)]
