"""Matches Python arguments to parameters, and describes them for the compiler."""

from __future__ import annotations

import difflib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tc.api.values import OMITTED, Compilable, Spec, number, number_type
from tc.diagnostics import ArgumentError
from tc.ir.arguments import ArrayArgument, NumberArgument
from tc.ir.dtypes import DType
from tc.pipeline.front import Argument, Def, Slot, Unit
from tc.pipeline.plans import Number, Signature
from tc.runtime import foreign, libraries
from tc.runtime.arrays import Array
from tc.runtime.places import HOST, Place


def arrange(unit: Unit, args: Sequence[Any], named: Mapping[str, Any], outputs: Any = None) -> list[Any]:
    """A value for each parameter, and then any outputs."""
    names = [parameter.name for parameter in unit.parameters]
    if len(args) > len(names):
        takes = "1 argument" if len(names) == 1 else f"{len(names)} arguments"
        raise ArgumentError(f"{unit.name}({', '.join(names)}) takes {takes}, but got {len(args)}")
    given = dict(zip(_positional(unit, len(args), named), args))
    values = [given.get(name, OMITTED) for name in names]
    for name, value in named.items():
        if name not in names:
            close = difflib.get_close_matches(name, [*names, "backend", "outputs", "options", "unchecked"], 1)
            hint = f"did you mean {close[0]}?" if close else f"it has {', '.join(names) or 'none'}"
            raise ArgumentError(f"{unit.name} has no parameter named {name}; {hint}")
        if values[names.index(name)] is not OMITTED:
            raise ArgumentError(f"{unit.name} got {name} both by position and by name")
        values[names.index(name)] = value
    if outputs is None:
        return values
    arrays = outputs if isinstance(outputs, list | tuple) else [outputs]
    if len(arrays) != len(unit.results):
        wanted = f"one array for each of its results ({', '.join(unit.results)})"
        raise ArgumentError(f"{unit.name}: outputs needs {wanted}, but has {len(arrays)}")
    return [*values, *arrays]


def _positional(unit: Unit, count: int, named: Container[str]) -> list[str]:
    """Which parameters the arguments by position are for. Cotangents come last, even after defaults left out."""
    names = [parameter.name for parameter in unit.parameters]
    if not any(isinstance(parameter, Slot) for parameter in unit.parameters):
        return names
    names = [name for name in names if name not in named]
    for parameter in reversed(unit.parameters):
        if len(names) > count and parameter.has_default and not isinstance(parameter, Slot) and parameter.name in names:
            names.remove(parameter.name)
    return names if len(names) >= count else [parameter.name for parameter in unit.parameters]


def label(unit: Unit, position: int) -> str:
    """How messages name one of the values."""
    count = len(unit.parameters)
    return unit.parameters[position].name if position < count else f"the output for {unit.results[position - count]}"


def is_written(unit: Unit, position: int) -> bool:
    return position >= len(unit.parameters) or unit.parameters[position].inout


def adopted(unit: Unit, values: Sequence[Any]) -> list[Any]:
    """The values, with arrays of other libraries replaced by views."""
    return [
        foreign.adopt(value, f"{unit.name}: {label(unit, n)}", is_written(unit, n))
        if foreign.is_foreign(value)
        else value
        for n, value in enumerate(values)
    ]


@dataclass(frozen=True)
class Binding:
    """The description of one call's values. It holds none of them, so that it can outlive the call."""

    unit: Unit
    arguments: Mapping[str, Argument]
    arrays: Mapping[int, Array]  # by position
    home: Place  # where the results go

    @property
    def positions(self) -> dict[str, int]:
        return {parameter.name: n for n, parameter in enumerate(self.unit.parameters)}

    def signature(self, values: Sequence[Any], copied: Container[int] = ()) -> Signature:
        """The arrays at the positions `copied` will be dense by the time a kernel sees them."""

        def value_of(name: str) -> Number:
            value = values[self.positions[name]]
            if isinstance(value, Spec):
                raise ArgumentError(f"{self.unit.name}: {name} decides a shape or a loop, so pass its value")
            return number(value)

        in_place = {name: n for name, n in self.positions.items() if n in self.arrays and n not in copied}
        layouts = {name: self.arrays[n].layout for name, n in in_place.items()}
        return Signature(self.arguments, {name: layout for name, layout in layouts.items() if layout}, value_of)


def bind(unit: Unit, values: Sequence[Any], specs: bool = False) -> Binding:
    """The binding of values that are arranged and adopted. With `specs`, a `Spec` may stand for an array."""
    missing = [p.name for p, value in zip(unit.parameters, values) if value is OMITTED and not p.has_default]
    if missing:
        raise ArgumentError(f"{unit.name} is missing its argument{'s' * (len(missing) > 1)} {', '.join(missing)}")
    arrays = {
        n: libraries.describe(value, f"{unit.name}: {label(unit, n)}")
        for n, value in enumerate(values)
        if libraries.reader(type(value))
    }
    _require_one_device(unit, arrays)
    home = next((array.place for array in arrays.values()), HOST)
    arguments: dict[str, Argument] = {}
    for n, value in enumerate(values):
        if specs and isinstance(value, Spec):
            arrays[n] = Array.dense(DType(value.dtype.name), value.shape, home)
        if n not in arrays and value is not OMITTED and is_written(unit, n):
            raise ArgumentError(f"{unit.name}: {label(unit, n)} is written to, so it must be an array, not {_a(value)}")
        if n < len(unit.parameters) and value is not OMITTED:
            arguments[unit.parameters[n].name] = _argument(unit, n, value, arrays.get(n))
    return Binding(unit, arguments, dict(sorted(arrays.items())), home)


def _require_one_device(unit: Unit, arrays: Mapping[int, Array]) -> None:
    devices = {array.place.device: n for n, array in reversed(list(arrays.items()))}
    if len(devices) > 1:
        found = " and ".join(f"{label(unit, n)} is on {arrays[n].place}" for n in sorted(devices.values()))
        raise ArgumentError(f"{unit.name}: {found}; move them to one device")


def _argument(unit: Unit, position: int, value: Any, array: Array | None) -> Argument:
    parameter = unit.parameters[position]
    what = f"{unit.name}: {parameter.name}"
    if parameter.is_def:
        if isinstance(value, Compilable) and isinstance(value.unit, Def):
            return value.unit
        if isinstance(value, str):
            return str(value)
        raise ArgumentError(f"{what} must be a def of a program, or a built-in's name such as 'tanh', not {_a(value)}")
    if array is not None:
        return ArrayArgument(array.dtype, array.shape)
    if number_type(type(value)):
        return NumberArgument(number(value))
    wanted = "a number" if parameter.is_scalar else "an array"
    remedy = {
        "Spec": "only compile and inlined take one",
        "MaskedArray": "its mask would be ignored, so pass its .filled()",
    }.get(type(value).__name__, "pass an int or a float" if parameter.is_scalar else "convert it with numpy.asarray")
    raise ArgumentError(f"{what} must be {wanted}, not {_a(value)}; {remedy}")


def _a(value: object) -> str:
    name = "array.array" if type(value).__module__ == "array" else type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'aeio' else 'a'} {name}"
