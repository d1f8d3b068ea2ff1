"""A call as a custom operator, for PyTorch's tracers. Imported when one first meets a call.

Dynamo steps through `traced` and puts `_call` in its graph whole; other tracers come to `record` from the dispatcher.
That finds the program for the tensors' shapes, and leaves an operator in its place, naming an entry of `_STEPS`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tc.api import notices, runners, torch_autograd, tracers, writes
from tc.api.binding import arrange, bind, label
from tc.api.dispatch import Admit, Dispatcher, as_list
from tc.api.training import Derived, Training, instance_key
from tc.api.values import FUNCTIONS, Compilable, Spec, number, number_type
from tc.diagnostics import ArgumentError, BackendError
from tc.ir import walk
from tc.ir.program import Program, bounds_of, expressions, loops, statements
from tc.options import Options
from tc.pipeline import front
from tc.runtime import cache, foreign, libraries

_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
_TENSOR, _NUMBER, _WRITTEN = object(), object(), object()


@dataclass(frozen=True)
class Settings:
    backend: str | None
    options: Options | None
    unchecked: bool


@dataclass(frozen=True)
class _Step:
    unit: front.Unit
    settings: Settings
    template: Sequence[Any]  # each value itself, or which of the operator's lists it comes from
    program: Program
    dispatcher: Dispatcher
    waits: bool  # for the verdict of a bounds check

    def values(self, tensors: Sequence[Any], numbers: Sequence[Any], written: Sequence[Any] = ()) -> list[Any]:
        """One for each parameter, and then any outputs."""
        sources = {id(_TENSOR): iter(tensors), id(_NUMBER): iter(numbers), id(_WRITTEN): iter(written)}
        values = [next(sources[id(value)]) if id(value) in sources else value for value in self.template]
        return [*values, *sources[id(_WRITTEN)]]

    def __call__(self, *operands: Sequence[Any]) -> list[Any]:
        values, count, s = self.values(*operands), len(self.template), self.settings
        outputs = values[count:] or None
        return as_list(self.dispatcher.call(values[:count], None, outputs, s.backend, s.options, s.unchecked))

    def blank_results(self, device: Any, batch: tuple[int, ...] = ()) -> list[Any]:
        results = (tensor for _, tensor in self.program.results)
        return [torch.empty((*batch, *t.shape), dtype=getattr(torch, t.dtype.value), device=device) for t in results]


class _Steps(dict[str, _Step]):
    def __missing__(self, name: str) -> _Step:
        remedy = "Export or trace the model again in this one"
        raise BackendError(f"this graph calls the tc def {name.partition('.')[0]} of another process. {remedy}.")


# By content, because PyTorch keeps compiled graphs on disk, with these keys in them.
_STEPS = _Steps()
_library = torch.library.Library("tc", "DEF")


def _define(name: str, updates: bool, waits: bool) -> Any:
    """A call that waits for the GPU cannot be captured in a CUDA graph, which PyTorch learns only from a tag."""
    tail = ", Tensor(a!)[] written) -> ()" if updates else ") -> Tensor[]"
    tags = [torch.Tag.cudagraph_unsafe] if waits and hasattr(torch.Tag, "cudagraph_unsafe") else []
    _library.define(f"{name}(str step, Tensor[] tensors, Scalar[] numbers{tail}", tags=tags)
    operator = getattr(torch.ops.tc, name).default

    def run(step: str, *operands: Any) -> list[Any] | None:
        with torch.no_grad():
            results = _STEPS[step](*operands)
        return None if updates else results

    def run_with_gradients(step: str, *operands: Any) -> list[Any] | None:
        """A graph may be run on tensors that require gradients, whatever it was traced with."""
        found, tensors = _STEPS[step], [*operands[0], *(operands[2] if updates else ())]
        if not (tracers.watching() or tracers.any_fake(tensors)):
            results = found(*operands)
        elif _tracked(tensors):
            results = record(found.unit, found.values(*operands), found.settings)
        else:
            with torch._C._AutoDispatchBelowAutograd():
                results = operator(step, *operands)
        return None if updates else results

    def fake(step: str, tensors: list[Any], *rest: Any) -> list[Any] | None:
        return None if updates else _STEPS[step].blank_results(tensors[0].device)

    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, run_with_gradients, "Autograd")
    torch.library.register_fake(operator, fake)
    if not updates:
        torch.library.register_vmap(operator, functools.partial(_each_of_a_batch, operator))
    return operator


def _each_of_a_batch(
    operator: Any, batch: Any, axes: Any, step: str, tensors: list[Any], numbers: list[Any]
) -> tuple[list[Any], list[int]]:
    calls = [
        operator(step, [t if axis is None else t.select(axis, n) for t, axis in zip(tensors, axes[1])], numbers)
        for n in range(batch.batch_size)
    ]
    results = [torch.stack(parts) for parts in zip(*calls)] or _STEPS[step].blank_results(tensors[0].device, (0,))
    return results, [0] * len(results)


_OPERATORS = {
    (updates, waits): _define(("update" if updates else "run") + "_checked" * waits, updates, waits)
    for updates in (False, True)
    for waits in (False, True)
}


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
    count = len(given) - len(names)
    values = arrange(function.unit, given[:count], dict(zip(names, given[count:])))
    return as_list(function(*values, backend=backend, options=options, unchecked=unchecked))


def _tracked(values: Sequence[Any]) -> list[int]:
    tracked = [n for n, value in enumerate(values) if isinstance(value, torch.Tensor) and value.requires_grad]
    return tracked if torch.is_grad_enabled() else []


def record(unit: front.Unit, values: Sequence[Any], settings: Settings, admit: Admit | None = None) -> list[Any]:
    """Makes a call through an operator. `values` has one for each parameter, and then any outputs."""
    count = len(unit.parameters)
    if tracers.mapping() and (len(values) > count or any(p.inout for p in unit.parameters)):
        raise ArgumentError(f"{unit.name} cannot write to an inout parameter or to outputs= under torch.vmap")
    for n, value in enumerate(values):
        if not isinstance(value, torch.Tensor) and (libraries.reader(type(value)) or foreign.is_foreign(value)):
            cause = f"PyTorch is tracing or mapping this call, so {label(unit, n)} must be a tensor too"
            raise ArgumentError(f"{unit.name}: {cause}; convert it with torch.as_tensor")
    values = [number(value) if number_type(type(value)) else value for value in values]
    examples = list(map(_example, values))
    binding = bind(unit, examples, specs=True)
    signature = binding.signature(examples)
    if admit is not None:
        admit(signature)
    checked = notices.check(unit, signature)
    writes.require_outputs(binding, runners.result_types(checked))
    for value, parameter in zip(values, unit.parameters):
        if parameter.name in checked.constants:
            int(value)  # which makes Dynamo guard on it
    if tracked := _tracked(values):

        def run(half: Derived, values: Sequence[Any], unchecked: bool) -> list[Any]:
            return _emit(half, half.key, half.program, values, replace(settings, unchecked=unchecked))

        torch_autograd.require_no_writes(unit, tracked, len(values))
        if not tracers.mapping():  # which comes first, and then has the operator find each member's gradient
            training = Training(unit, signature, [unit.parameters[n].name for n in tracked])
            return torch_autograd.apply(training, run, values, settings.unchecked)
    key = instance_key(unit, signature, checked.constants)
    results = _emit(unit, key, checked.program, values[:count], settings)
    return [output.copy_(result) for output, result in zip(values[count:], results)] or results


def _example(value: Any) -> Any:
    """What the compiler is told. Kernels are made for exact shapes, so asking for a length fixes it."""
    if isinstance(value, torch.Tensor):
        return Spec(tuple(map(int, value.shape)), value.dtype)
    if isinstance(value, torch.SymBool | torch.SymInt | torch.SymFloat):
        return value.node.pytype(value.node.hint or 0)
    return value


def _has_checks(program: Program) -> bool:
    body = front.flatten(program).body
    return walk.has_checks(*expressions(statements(body)), *bounds_of(loop.range for loop in loops(body)))


def _emit(unit: front.Unit, key: str, program: Program, values: Sequence[Any], settings: Settings) -> list[Any]:
    template = [
        _WRITTEN if p.inout else _TENSOR if isinstance(v, torch.Tensor) else _NUMBER if isinstance(v, _NUMBERS) else v
        for p, v in zip(unit.parameters, values)
    ]
    tensors, numbers, written = ([v for v, t in zip(values, template) if t is k] for k in (_TENSOR, _NUMBER, _WRITTEN))
    name = f"{unit.name}.{cache.digest([key, repr(settings)])}"
    if name not in _STEPS:
        waits = not settings.unchecked and _has_checks(program)
        _STEPS[name] = _Step(unit, settings, template, program, Dispatcher(unit, traceable=False), waits)
    step = _STEPS[name]
    operator = _OPERATORS[bool(written), step.waits]
    if not written:
        return list(operator(name, tensors, numbers))
    results = step.blank_results(written[0].device)
    operator(name, tensors, numbers, [*written, *results])
    return results
