"""Notices that PyTorch is tracing, transforming or autocasting a call. Imported once a tensor has been seen.

A kernel reads and writes memory behind a tracer's back, so a traced call must become an operator, or be refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _functorch,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from tc.api.binding import Binding, bind, label
from tc.api.values import Spec, number, number_type
from tc.diagnostics import ArgumentError
from tc.ir.dtypes import DType
from tc.pipeline.front import Unit
from tc.pipeline.plans import Signature
from tc.runtime import foreign, libraries

_MODES = torch._C._TorchDispatchModeKey
_TYPES = {getattr(torch, dtype.value): dtype for dtype in DType if dtype.is_float}

is_legacy_batched = _functorch.is_legacy_batchedtensor


def watching() -> object:
    """Whether a tracer or a transform may be."""
    return (
        _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or _python_dispatch._is_in_torch_dispatch_mode  # which also tells of a mode before dispatch
        or forward_ad._current_level >= 0
    )


def watching_or_casting() -> object:
    """This is all that a warm call asks. It repeats `watching` to spare a Python call."""
    return (
        _is_any_autocast_enabled()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or _python_dispatch._is_in_torch_dispatch_mode
        or forward_ad._current_level >= 0
    )


def autocast_type(values: Sequence[Any]) -> DType | None:
    """The type that `torch.autocast` asks for on the tensors' device."""
    for value in values:
        if isinstance(value, torch.Tensor):
            device = "cuda" if value.is_cuda else "cpu"
            return _TYPES.get(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None
    return None


def any_fake(values: Sequence[Any]) -> bool:
    return any(type(value) is not torch.Tensor and fake_tensor.is_fake(value) for value in values)


def mapping() -> bool:
    return bool(_are_functorch_transforms_active())


def is_transformed(name: str, values: Sequence[Any]) -> bool:
    """Whether `torch.func` or forward mode has a part in the call. Raises for a tracer that nothing serves."""
    if _is_tracing():
        raise ArgumentError(f"{name} cannot be called under torch.jit.trace; use torch.export or torch.compile")
    layers = _functorch.get_interpreter_stack() or ()
    if any(layer.key().name == "Functionalize" for layer in layers):
        raise ArgumentError(
            f"{name} cannot be called under torch.func.functionalize; use torch.compile or torch.export"
        )
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return bool(layers) or any(map(_is_of_a_transform, tensors)) or any_tangent(tensors)


def _is_of_a_transform(tensor: Any) -> bool:
    """These outlive theirs. Forward mode makes tensors of zeros that have no memory."""
    return bool(is_legacy_batched(tensor) or _functorch.is_gradtrackingtensor(tensor) or tensor._is_zerotensor())


def any_tangent(tensors: Sequence[Any]) -> bool:
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def need_operator(values: Sequence[Any]) -> bool:
    """A mode that only counts or logs needs none."""
    modes = [torch._C._get_dispatch_mode(key) for key in (_MODES.PROXY, _MODES.FAKE, _MODES.FUNCTIONAL)]
    modes.append(torch._ops._get_dispatch_mode_pre_dispatch(_MODES.PROXY))
    return any(mode is not None for mode in modes) or any_fake(values)


def require_tensors(unit: Unit, values: Sequence[Any]) -> None:
    for n, value in enumerate(values):
        if not isinstance(value, torch.Tensor) and (libraries.reader(type(value)) or foreign.is_foreign(value)):
            cause = f"PyTorch is tracing or transforming this call, so {label(unit, n)} must be a tensor too"
            raise ArgumentError(f"{unit.name}: {cause}; convert it with torch.as_tensor")


def signature(unit: Unit, values: Sequence[Any]) -> tuple[Binding, Signature]:
    """Of tensors that have no memory to look at."""
    examples = list(map(_example, values))
    binding = bind(unit, examples, specs=True)
    return binding, binding.signature(examples)


def _example(value: Any) -> Any:
    """What the compiler is told. A symbolic length is read in a way that does not fix it."""
    if isinstance(value, torch.Tensor):
        return Spec([n.node.hint or int(n) if isinstance(n, torch.SymInt) else n for n in value.shape], value.dtype)
    if isinstance(value, torch.SymBool | torch.SymInt | torch.SymFloat):
        return value.node.pytype(value.node.hint or 0)
    return number(value) if number_type(type(value)) else value
