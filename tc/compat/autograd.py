"""A forward function with a backward function of the user's own. This imports PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tc.compat.entry import detached, listed
from tc.diagnostics import ArgumentError


class Paired(torch.autograd.Function):  # type: ignore[misc]
    """The backward function takes the inputs, and then a gradient for each result."""

    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Any], backward: Callable[..., Any] | None, *inputs: Any) -> Any:
        ctx.backward_function = backward
        ctx.numbers = {n: value for n, value in enumerate(inputs) if not isinstance(value, torch.Tensor)}
        ctx.save_for_backward(*(None if n in ctx.numbers else value for n, value in enumerate(inputs)))
        results = forward(*detached(inputs))
        return tuple(results) if isinstance(results, list) else results

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        if ctx.backward_function is None:
            raise ArgumentError("make_autograd was given no backward function")
        inputs = [ctx.numbers.get(n, value) for n, value in enumerate(ctx.saved_tensors)]
        gradients = listed(ctx.backward_function(*detached(inputs), *(c.contiguous() for c in cotangents)))
        missing = len(inputs) - len(gradients)
        if missing < 0 or any(ctx.needs_input_grad[2 + len(gradients) :]):
            given = f"{len(gradients)} gradients for {len(inputs)} inputs"
            raise ArgumentError(f"the backward function gives {given}; it needs one for each, in their order")
        return None, None, *gradients, *[None] * missing
