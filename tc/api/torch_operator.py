"""A call inside `torch.compile`, as a custom operator. Imported when Dynamo first traces one.

Dynamo steps through `traced` and puts `_call` in its graph whole. That runs on fake tensors, finds the program for
their shapes, and leaves `tc::run` or `tc::update` in its place, naming an entry of `_STEPS`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from tc.api import notices, torch_autograd
from tc.api.binding import arrange, bind
from tc.api.dispatch import Dispatcher, as_list
from tc.api.training import Derived, Training, instance_key
from tc.api.values import FUNCTIONS, Compilable, Spec
from tc.ir.program import Program
from tc.options import Options
from tc.pipeline.front import Unit
from tc.runtime import cache

_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
_TENSOR, _NUMBER, _WRITTEN = object(), object(), object()


@dataclass(frozen=True)
class _Step:
    run: Callable[[Sequence[Any], Any], Any]  # on values and outputs
    template: Sequence[Any]  # each value itself, or which of the operator's lists it comes from
    program: Program

    def __call__(self, tensors: Sequence[Any], numbers: Sequence[Any], written: Sequence[Any] = ()) -> list[Any]:
        sources = {id(_TENSOR): iter(tensors), id(_NUMBER): iter(numbers), id(_WRITTEN): iter(written)}
        values = [next(sources[id(value)]) if id(value) in sources else value for value in self.template]
        with torch.no_grad():
            return as_list(self.run(values, list(sources[id(_WRITTEN)]) or None))

    def blank_results(self, device: Any) -> list[Any]:
        results = (tensor for _, tensor in self.program.results)
        return [torch.empty(t.shape, dtype=getattr(torch, t.dtype.value), device=device) for t in results]


# By content, because PyTorch keeps compiled graphs on disk, with these keys in them.
_STEPS: dict[str, _Step] = {}


def _run(step: str, tensors: list[Any], numbers: list[Any]) -> list[Any]:
    return _STEPS[step](tensors, numbers)


def _update(step: str, tensors: list[Any], numbers: list[Any], written: list[Any]) -> None:
    _STEPS[step](tensors, numbers, written)


_library = torch.library.Library("tc", "DEF")
_library.define("run(str step, Tensor[] tensors, Scalar[] numbers) -> Tensor[]")
_library.define("update(str step, Tensor[] tensors, Scalar[] numbers, Tensor(a!)[] written) -> ()")
_library.impl("run", _run, "CompositeExplicitAutograd")
_library.impl("update", _update, "CompositeExplicitAutograd")
torch.library.register_fake("tc::run", lambda step, tensors, numbers: _STEPS[step].blank_results(tensors[0].device))
torch.library.register_fake("tc::update", lambda step, tensors, numbers, written: None)


def traced(
    handle: str,
    args: Sequence[Any],
    named: Mapping[str, Any],
    outputs: Any,
    backend: Any,
    options: Any,
    unchecked: bool,
) -> Any:
    """Reduces a call to what a graph can hold."""
    values = [(value.handle,) if isinstance(value, Compilable) else value for value in (*args, *named.values())]
    settings = None if options is None else tuple(vars(options).items())
    results = _call(handle, values, tuple(named), backend, settings, unchecked)
    if outputs is not None:
        arrays = outputs if isinstance(outputs, (list, tuple)) else [outputs]
        results = [array.copy_(result) for array, result in zip(arrays, results, strict=True)]
    return results[0] if len(results) == 1 else tuple(results) or None


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(
    handle: str, given: list[Any], names: Sequence[str], backend: Any, settings: Any, unchecked: bool
) -> list[Any]:
    function, options = FUNCTIONS[handle], None if settings is None else Options(**dict(settings))
    given = [FUNCTIONS[value[0]] if isinstance(value, tuple) else value for value in given]
    unit, count = function.unit, len(given) - len(names)
    values = arrange(unit, given[:count], dict(zip(names, given[count:])))
    if not any(map(is_fake, values)):  # the graph is being run as it is
        return as_list(function(*values, backend=backend, options=options, unchecked=unchecked))

    examples = list(map(_example, values))
    signature = bind(unit, examples, specs=True).signature(examples)
    checked = notices.check(unit, signature)
    for value, parameter in zip(values, unit.parameters):
        if parameter.name in checked.constants:
            int(value)  # which makes Dynamo guard on it
    operator = functools.partial(_operator, backend, options)
    tracked = [n for n, value in enumerate(values) if isinstance(value, torch.Tensor) and value.requires_grad]
    if not (tracked and torch.is_grad_enabled()):
        return operator(unit, instance_key(unit, signature, checked.constants), checked.program, values, unchecked)

    def run(half: Derived, values: Sequence[Any], unchecked: bool) -> list[Any]:
        return operator(half, half.key, half.program, values, unchecked)

    torch_autograd.require_no_writes(unit, tracked, len(values))
    training = Training(unit, signature, [unit.parameters[n].name for n in tracked])
    return torch_autograd.apply(training, run, values, unchecked)


def _example(value: Any) -> Any:
    """What the compiler is told. Kernels are made for exact shapes, so asking for a length fixes it."""
    if isinstance(value, torch.Tensor):
        return Spec(tuple(map(int, value.shape)), value.dtype)
    if isinstance(value, torch.SymBool | torch.SymInt | torch.SymFloat):
        return value.node.pytype(value.node.hint or 0)
    return value


def _operator(
    backend: Any,
    options: Options | None,
    unit: Unit,
    key: str,
    program: Program,
    values: Sequence[Any],
    unchecked: bool,
) -> list[Any]:
    template = [
        _WRITTEN if p.inout else _TENSOR if isinstance(v, torch.Tensor) else _NUMBER if isinstance(v, _NUMBERS) else v
        for p, v in zip(unit.parameters, values)
    ]
    tensors, numbers, written = ([v for v, t in zip(values, template) if t is k] for k in (_TENSOR, _NUMBER, _WRITTEN))
    name = f"{unit.name}.{cache.digest([key, repr((backend, options, unchecked))])}"
    if name not in _STEPS:
        call = Dispatcher(unit).call
        _STEPS[name] = _Step(lambda given, out: call(given, None, out, backend, options, unchecked), template, program)
    if not written:
        return list(torch.ops.tc.run(name, tensors, numbers))
    results = _STEPS[name].blank_results(written[0].device)
    torch.ops.tc.update(name, tensors, numbers, [*written, *results])
    return results
