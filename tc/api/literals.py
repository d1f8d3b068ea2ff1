"""Arguments and options as they are spelled on the command line."""

from __future__ import annotations

import ast
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tc.api import notices
from tc.api.binding import arrange
from tc.api.function import Function
from tc.api.program import Program, standard_library
from tc.api.values import OMITTED, Spec
from tc.diagnostics import ArgumentError
from tc.ir.dtypes import BF16, F32, DType
from tc.options import Options
from tc.pipeline.plans import Number
from tc.runtime.launch import converter
from tc.runtime.places import HOST
from tc.runtime.sizes import require_room
from tc.sema import Parameter

_SHAPE = re.compile(r"(\d{1,30}(?:[x,]\d{1,30})*)(?::(\w+))?")


def arguments(function: Function, words: Sequence[str], scope: Sequence[Program]) -> list[Any]:
    """A value for each parameter, with a `Spec` for each shape. A def's name is looked up in `scope`."""
    pairs = [re.fullmatch(r"([^\W\d]\w*)=(.*)", word) for word in words]
    named = {pair[1]: pair[2] for pair in pairs if pair}
    texts = arrange(function.unit, [word for word, pair in zip(words, pairs) if not pair], named)
    parameters = (parameter for parameter in function.unit.parameters if isinstance(parameter, Parameter))
    return [text if text is OMITTED else _argument(p, text, scope) for p, text in zip(parameters, texts)]


def _argument(parameter: Parameter, text: str, scope: Sequence[Program]) -> Any:
    if parameter.type is None:
        return next((program[text] for program in (*scope, standard_library()) if text in program), text)
    declared = (parameter.type.dtype or F32).numpy  # a type variable is float
    if text.lower().endswith(".npy"):
        return _load(text, declared)
    shape = _SHAPE.fullmatch(text.lower())
    if shape and not parameter.is_scalar:
        return Spec([int(length) for length in re.split("[x,]", shape[1])], shape[2] or declared)
    if (value := number(text)) is not None:
        if math.isinf(value if isinstance(value, float) else 0) and "inf" not in text.lower():
            raise ArgumentError(f"{parameter.name} is too large for any type; pass inf if that is meant")
        return _cell(parameter.name, value, declared) if parameter.inout else value
    wanted = "a number" if parameter.is_scalar else "a shape such as 128x1024 or 128x1024:half"
    raise ArgumentError(f"{parameter.name} is given as {text!r}, but needs {wanted}, or a .npy file")


def _cell(name: str, value: Number, declared: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """An array of rank 0, refused wherever a scalar of its type would be."""
    dtype = DType(declared.name)
    if isinstance(value, complex) and not dtype.is_complex:
        raise ArgumentError(f"{name} is {value}, but its type, {dtype}, is not complex")
    if isinstance(value, float) and not dtype.is_float:
        raise ArgumentError(f"{name} is {value}, but its type, {dtype}, holds only whole numbers; write an integer")
    with np.errstate(over="ignore"):
        cell = np.array(converter(name, dtype)(value), declared)
    if np.isinf(cell) and not np.isinf(complex(value)):
        raise ArgumentError(f"{name} is too large for its type, {dtype}; pass inf if that is meant")
    return cell


def number(text: str) -> Number | None:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for parse in (int, lambda digits: int(digits, 0), float, complex):
        try:
            return parse(text)
        except ValueError:
            continue
    return None


def _load(path: str, declared: np.dtype[Any]) -> np.ndarray[Any, Any]:
    with open(path, "rb") as stream:
        try:
            array: np.ndarray[Any, Any] = np.lib.format.read_array(stream, allow_pickle=False)
        except MemoryError as error:
            raise ArgumentError(f"{path} is too large, or its header is damaged: {error}") from None
        except Exception:  # the header is a Python literal, which can be wrong in as many ways as Python can
            raise ArgumentError(f"{path} is not one whole array of numbers, as numpy.save writes") from None
        if stream.read(1):
            notices.warn(f"{path} holds more than the array of shape {array.shape} that its header describes")
    # numpy.save records only the size of a type that is not NumPy's own.
    if array.dtype == np.dtype("V1") and DType(declared.name).is_float8:
        return array.view(declared)
    return array.view(BF16.numpy) if array.dtype == np.dtype("V2") else array


def drawn(values: Sequence[Any], seed: int) -> list[Any]:
    """Random data for each `Spec`: standard normal, or integers small enough to subscript any axis of any argument."""
    random = np.random.default_rng(seed)
    lengths = [length for value in values for length in getattr(value, "shape", ())]

    def draw(spec: Spec) -> np.ndarray[Any, Any]:
        dtype = DType(spec.dtype.name)
        require_room(f"random data of shape {spec.shape}", 8 * math.prod(spec.shape), HOST)
        if dtype.is_complex:
            return np.asarray(random.standard_normal((*spec.shape, 2)) @ [1, 1j]).astype(spec.dtype)
        if dtype.is_float:
            return np.asarray(random.standard_normal(spec.shape)).astype(spec.dtype)
        most = min(dtype.limits[1], max(min(lengths, default=1) - 1, 0))
        return np.asarray(random.integers(0, most, spec.shape, endpoint=True)).astype(spec.dtype)

    return [draw(value) if isinstance(value, Spec) else value for value in values]


def options(settings: Sequence[str]) -> Options | None:
    """The options, from words such as `tf32` and `tile=64,64,8`."""
    known = [field.name for field in dataclasses.fields(Options)]
    chosen: dict[str, Any] = {}
    for name, _, text in (setting.partition("=") for setting in settings):
        if name not in known:
            raise ArgumentError(f"there is no option {name}; they are {', '.join(known)}")
        try:
            chosen[name] = ast.literal_eval(text if name == "kernels" else text.capitalize() or "True")
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            chosen[name] = text  # Options says what it should be
    return Options(**chosen) if chosen else None
