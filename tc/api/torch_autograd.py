"""A call as a node of PyTorch's autograd graph. Imported once a tensor that requires a gradient has been seen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tc.api.binding import Binding, label
from tc.api.training import Derived, Training
from tc.diagnostics import ArgumentError
from tc.pipeline.front import Unit
from tc.runtime.launch import Runner
from tc.runtime.places import TorchPlace

Run = Callable[[Derived, Sequence[Any], bool], Sequence[Any]]  # a unit's results, for values and `unchecked`


class TcFunction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: tuple[Training, Run, bool], *values: Any) -> tuple[Any, ...]:
        training, run, unchecked = call
        made = run(training.forward, values, unchecked)
        everything, results = (*values, *made), made[: training.result_count]
        ctx.save_for_backward(*[everything[n] for n in training.kept_tensors])
        ctx.call = training, run, {n: values[n] for n in training.kept_scalars}
        ctx.set_materialize_grads(False)
        if len(training.differentiable) < len(results):
            ctx.mark_non_differentiable(*(r for n, r in enumerate(results) if n not in training.differentiable))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        training, run, scalars = ctx.call
        kept = dict(zip(training.kept_tensors, ctx.saved_tensors)) | scalars
        gradients = {}
        if seeded := tuple(n for n in training.differentiable if cotangents[n] is not None):
            unit, inputs = training.backward(seeded, afresh=torch.is_grad_enabled())
            values = [*(kept[n] for n in inputs), *(cotangents[n] for n in seeded)]
            gradients = dict(zip(training.wrt, run(unit, values, False)))  # it has no checks to wait for
        return None, *map(gradients.get, range(len(training.arguments)))


def apply(training: Training, run: Run, values: Sequence[Any], unchecked: bool) -> list[Any]:
    return list(TcFunction.apply((training, run, unchecked), *[values[n] for n in training.arguments]))


def require_no_writes(unit: Unit, tracked: Sequence[int], count: int) -> None:
    """Refuses a call with `count` values that writes to an array, when those at `tracked` require gradients."""
    written = [f"updates its inout parameter {p.name}" for p in unit.parameters if p.inout]
    if count > len(unit.parameters):
        written.append("writes to outputs=")
    if written:
        cause = f"{label(unit, tracked[0])} requires a gradient, but a call that {written[0]} cannot be differentiated"
        raise ArgumentError(f"{unit.name}: {cause}; detach it, or call under torch.no_grad()")


def runner(binding: Binding, values: Sequence[Any], run: Run) -> tuple[Runner, frozenset[str]]:
    """A runner that records the call for autograd, and the names of the constants that it was made for."""
    unit, arrays = binding.unit, binding.arrays
    tracked = [n for n, array in arrays.items() if array.needs_gradient]
    require_no_writes(unit, tracked, len(values))
    training = Training(unit, binding.signature(values), [unit.parameters[n].name for n in tracked])
    home = arrays[tracked[0]].place
    strangers = {n: array.place for n, array in arrays.items() if not isinstance(array.place, TorchPlace)}

    def differentiable(values: Sequence[Any], words: list[Any], unchecked: bool) -> list[Any]:
        values = [*values]
        for n, place in strangers.items():  # a copy, since nothing counts the versions of another library's array
            values[n] = home.fetch(place.plain_copy(values[n]), place)
        return apply(training, run, values, unchecked)

    return differentiable, training.constants
