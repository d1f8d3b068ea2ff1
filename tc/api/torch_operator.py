"""A call as a custom operator, for PyTorch's tracers. Imported when one first meets a call.

Dynamo steps through `traced` and puts `_call` in its graph whole; other tracers come to `record` from the dispatcher.
That finds the program for the tensors' shapes, and leaves an operator in its place, naming an entry of `_STEPS`.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tc import forks
from tc.api import notices, recipes, runners, torch_autograd, torch_shapes, torch_transforms, tracers, writes
from tc.api.binding import arrange
from tc.api.training import Derived, Training, instance_key
from tc.api.values import FUNCTIONS, OMITTED, Compilable, as_list, number, number_type
from tc.api.variants import Mapped
from tc.diagnostics import ArgumentError, BackendError
from tc.ir import walk
from tc.ir.program import Program, bounds_of, expressions, loops, statements
from tc.options import Options
from tc.pipeline import front, plans
from tc.runtime import cache

_NUMBERS = (bool, int, float, complex, torch.SymBool, torch.SymInt)
_TENSOR, _NUMBER, _FLOAT, _WRITTEN = object(), object(), object(), object()
_MARKERS = {"tensor": _TENSOR, "number": _NUMBER, "float": _FLOAT, "written": _WRITTEN, "omitted": OMITTED}
_FORMAT = 1  # of a step in a saved graph


@dataclass(frozen=True)
class Settings:
    backend: str | None
    options: Options | None
    unchecked: bool
    untraced: Callable[[front.Unit], Callable[..., Any]] = field(repr=False)  # gives what runs a unit's kernels


@dataclass(frozen=True)
class _Step:
    unit: front.Unit
    settings: Settings
    template: Sequence[Any]  # each value itself, or which of the operator's lists it comes from
    types: Sequence[str]  # of the results
    shapes: torch_shapes.Shapes
    call: Callable[..., Any]
    waits: bool  # for the verdict of a bounds check
    is_symbolic: bool

    def values(self, tensors: Sequence[Any], numbers: Sequence[Any], written: Sequence[Any] = ()) -> list[Any]:
        """One for each parameter, and then any outputs. The last tensors hold floats."""
        count = sum(value is _TENSOR for value in self.template)
        sources = {id(_TENSOR): iter(tensors), id(_NUMBER): iter(numbers), id(_WRITTEN): iter(written)}
        sources[id(_FLOAT)] = (tensor.item() for tensor in tensors[count:])
        values = [next(sources[id(value)]) if id(value) in sources else value for value in self.template]
        return [*values, *sources[id(_WRITTEN)]]

    def __call__(self, *operands: Sequence[Any]) -> list[Any]:
        values, count, s = self.values(*operands), len(self.template), self.settings
        outputs = values[count:] or None
        results = as_list(self.call(values[:count], None, outputs, s.backend, s.options, s.unchecked))
        if self.is_symbolic and (shapes := [tuple(r.shape) for r in results]) != self.result_shapes(values):
            cause = f"has results of shapes {shapes} at these sizes, where the traced graph expects others"
            raise ArgumentError(f"{self.unit.name} {cause}; trace it with static shapes")
        return results

    def result_shapes(self, values: Sequence[Any]) -> list[tuple[Any, ...]]:
        return [tuple(length.at(values) for length in shape) for shape in self.shapes]

    def blank_results(self, values: Sequence[Any], device: Any) -> list[Any]:
        types = (getattr(torch, name) for name in self.types)
        return [
            torch.empty(shape, dtype=dtype, device=device) for shape, dtype in zip(self.result_shapes(values), types)
        ]


def _portable(step: _Step) -> str:
    """A name that holds all of it, its source too, for a graph that will be saved."""

    def entry(value: Any) -> Any:
        marker = next((name for name, own in _MARKERS.items() if own is value), None)
        return marker or ({"def": recipes.recipe_of(value.unit)} if isinstance(value, Compilable) else [value])

    s = step.settings
    settings = s.backend, s.options and vars(s.options), s.unchecked
    fields = recipes.recipe_of(step.unit), settings, list(map(entry, step.template)), step.types, step.shapes
    return json.dumps({"format": _FORMAT, "step": [*fields, step.waits, step.is_symbolic]})


def _restored(name: str) -> _Step:
    def value(entry: Any) -> Any:
        if isinstance(entry, dict):
            return Function(recipes.unit_of(entry["def"]))
        return entry[0] if isinstance(entry, list) else _MARKERS[entry]

    Function, untraced = forks.imported("tc.api.function").Function, forks.imported("tc.api.dispatch").untraced
    saved = json.loads(name)
    if saved["format"] != _FORMAT:
        raise BackendError(f"this graph was exported in format {saved['format']}, by a later tc; upgrade tc")
    recipe, (backend, options, unchecked), template, types, shapes, *flags = saved["step"]
    unit, settings = recipes.unit_of(recipe), Settings(backend, options and Options(**options), unchecked, untraced)
    lengths = tuple(tuple(torch_shapes.Length(*length) for length in shape) for shape in shapes)
    return _Step(unit, settings, list(map(value, template)), types, lengths, untraced(unit), *flags)


class _Steps(dict[str, _Step]):
    def __missing__(self, name: str) -> _Step:
        if name.startswith("{"):
            return self.setdefault(name, _restored(name))
        remedy = "Trace the model again in this one, or save it with torch.export"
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
        elif tracers.mapping() or tracers.any_tangent(tensors):  # a batch has been taken apart before now
            cause = "cannot be differentiated by torch.func or in forward mode; transform the function, and trace that"
            raise ArgumentError(f"a traced graph that calls {found.unit.name} {cause}")
        elif _tracked(tensors) and not torch.compiler.is_exporting():
            results = record(found.unit, found.values(*operands), found.settings)
        else:
            with torch._C._AutoDispatchBelowAutograd():
                results = operator(step, *operands)
        return None if updates else results

    def fake(step: str, tensors: list[Any], *rest: Any) -> list[Any] | None:
        if updates:
            return None
        given = iter(tensors)
        values = [next(given) if value is _TENSOR else None for value in _STEPS[step].template]
        return _STEPS[step].blank_results(values, tensors[0].device)

    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, run_with_gradients, "Autograd")
    torch.library.register_fake(operator, fake)
    if not updates:
        torch.library.register_vmap(operator, _over_a_batch)
    return operator


def _over_a_batch(batch: Any, axes: Any, name: str, tensors: list[Any], numbers: list[Any]) -> tuple[list[Any], int]:
    step = _STEPS[name]
    names = [parameter.name for parameter, value in zip(step.unit.parameters, step.template) if value is _TENSOR]
    unit = Mapped(step.unit, tuple(name for name, axis in zip(names, axes[1]) if axis is not None))
    moved = [tensor.movedim(axis, 0) if axis else tensor for tensor, axis in zip(tensors, axes[1])]
    return record(unit, step.values(moved, numbers), step.settings), 0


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


def record(
    unit: front.Unit, values: Sequence[Any], settings: Settings, admit: Callable[[plans.Signature], None] | None = None
) -> list[Any]:
    """Makes a call through an operator. `values` has one for each parameter, and then any outputs."""
    count = len(unit.parameters)
    tracers.require_tensors(unit, values)
    values = [number(value) if number_type(type(value)) else value for value in values]
    binding, signature = tracers.signature(unit, values)
    if admit is not None:
        admit(signature)
    checked = notices.check(unit, signature)
    writes.require_outputs(binding, runners.result_types(checked))
    for value, parameter in zip(values, unit.parameters):
        if parameter.name in checked.constants:
            int(value)  # which makes Dynamo guard on it
    for output in values[count:]:
        tuple(map(int, output.shape))  # and on these, which would otherwise broadcast
    # An exported graph names the def itself, and its operator finds the gradients.
    if (tracked := _tracked(values)) and not torch.compiler.is_exporting():

        def run(half: Derived, values: Sequence[Any], unchecked: bool) -> list[Any]:
            shapes = tuple(tuple(torch_shapes.Length((), n) for n in t.shape) for _, t in half.program.results)
            return _emit(half, half.key, half.program, shapes, values, replace(settings, unchecked=unchecked))

        def run_whole(derived: front.Unit, values: Sequence[Any], unchecked: bool) -> list[Any]:
            return record(derived, values, replace(settings, unchecked=unchecked))

        torch_autograd.require_no_writes(unit, tracked, len(values))
        if not tracers.mapping():  # an outer vmap comes first, and then has the operator find the gradient
            if torch_shapes.is_symbolic(values):  # what a forward half keeps for the backward one depends on the sizes
                return torch_transforms.apply(unit, run_whole, values, settings.unchecked)
            training = Training(unit, signature, [unit.parameters[n].name for n in tracked])
            return torch_autograd.apply(training, run, values, settings.unchecked)
    key = instance_key(unit, signature, checked.constants)
    shapes = torch_shapes.of(unit, key, signature, checked.program, values[:count])
    results = _emit(unit, key, checked.program, shapes, values[:count], settings)
    return [output.copy_(result) for output, result in zip(values[count:], results)] or results


def _has_checks(program: Program) -> bool:
    body = front.flatten(program).body
    return walk.has_checks(*expressions(statements(body)), *bounds_of(loop.range for loop in loops(body)))


def _source(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _TENSOR
    return _FLOAT if isinstance(value, torch.SymFloat) else _NUMBER if isinstance(value, _NUMBERS) else value


def _emit(
    unit: front.Unit, key: str, program: Program, shapes: torch_shapes.Shapes, values: Sequence[Any], settings: Settings
) -> list[Any]:
    is_saved = (
        torch.compiler.is_exporting()
    )  # a saved list of numbers must have one type, so only symbols are left in it
    template = [
        _WRITTEN if p.inout else value if is_saved and type(value) in (bool, int, float) else _source(value)
        for p, value in zip(unit.parameters, values)
    ]
    tensors, numbers, floats, written = (
        [v for v, t in zip(values, template) if t is k] for k in (_TENSOR, _NUMBER, _FLOAT, _WRITTEN)
    )
    # PyTorch compiles again for each value of a float, unless it only meets a tensor in arithmetic.
    tensors += [torch.ones((), dtype=torch.float64, device="cpu") * value for value in floats]
    is_symbolic = torch_shapes.is_symbolic(values)
    described = repr(
        (settings, [t is _FLOAT for t in template], is_saved and list(map(repr, template)), shapes, is_symbolic)
    )
    name = f"{unit.name}.{cache.digest([key, described])}"
    if name not in _STEPS:
        waits = not settings.unchecked and _has_checks(program)
        _STEPS[name] = _Step(
            unit,
            settings,
            template,
            [t.dtype.value for _, t in program.results],
            shapes,
            settings.untraced(unit),
            waits,
            is_symbolic,
        )
    step = _STEPS[name]
    if is_saved:
        name, numbers = _portable(step), numbers or [0]
        _STEPS.setdefault(name, step)
    operator = _OPERATORS[bool(written), step.waits]
    if not written:
        return list(operator(name, tensors, numbers))
    results = step.blank_results(values, written[0].device)
    operator(name, tensors, numbers, [*written, *results])
    return results
