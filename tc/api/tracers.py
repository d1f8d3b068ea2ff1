"""Notices that PyTorch is tracing or transforming a call. Imported once a tensor has been seen.

A kernel reads and writes memory behind a tracer's back, so a traced call must become an operator, or be refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _functorch, _is_tracing, _len_torch_dispatch_stack
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch

from tc.diagnostics import ArgumentError

_TRANSFORMS = {
    "Grad": "torch.func.grad, vjp or jacrev; use torch.autograd.grad, or the function's own .grad()",
    "Jvp": "torch.func.jvp, jacfwd or hessian; use torch.autograd.grad, or the function's own .grad()",
    "Functionalize": "torch.func.functionalize; torch.compile and torch.export both work",
}
_MODES = torch._C._TorchDispatchModeKey


def watching() -> object:
    """Whether anything may be. This is all that a warm call asks."""
    return (
        _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or _python_dispatch._is_in_torch_dispatch_mode  # which also tells of a mode before dispatch
    )


def any_fake(values: Sequence[Any]) -> bool:
    return any(type(value) is not torch.Tensor and fake_tensor.is_fake(value) for value in values)


def mapping() -> bool:
    return bool(_are_functorch_transforms_active())


def need_operator(name: str, values: Sequence[Any]) -> bool:
    """Raises for a tracer that the operator does not serve. A mode that only counts or logs needs none."""
    if not any(isinstance(value, torch.Tensor) for value in values):
        return False
    if _is_tracing():
        raise ArgumentError(f"{name} cannot be called under torch.jit.trace; use torch.export or torch.compile")
    for layer in _functorch.get_interpreter_stack() or ():
        if layer.key().name != "Vmap":
            raise ArgumentError(f"{name} cannot be called under {_TRANSFORMS.get(layer.key().name, 'torch.func')}")
    if any(isinstance(value, torch.Tensor) and _functorch.is_legacy_batchedtensor(value) for value in values):
        raise ArgumentError(f"{name} cannot be called under the vmap of is_grads_batched or vectorize; leave that off")
    modes = [torch._C._get_dispatch_mode(key) for key in (_MODES.PROXY, _MODES.FAKE, _MODES.FUNCTIONAL)]
    modes.append(torch._ops._get_dispatch_mode_pre_dispatch(_MODES.PROXY))
    needed = mapping() or any(mode is not None for mode in modes) or any_fake(values)
    if needed and torch.autograd.forward_ad._current_level >= 0:  # the operator would lose the tangents
        raise ArgumentError(f"{name} cannot be traced in forward mode, as by torch.func.linearize; use reverse mode")
    return needed
