"""What can be passed to a function, and the quick look that a warm call takes at each."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tc.diagnostics import MAX_RANK, ArgumentError
from tc.ir.dtypes import DType
from tc.ir.words import ELEMENTS
from tc.pipeline.front import Unit
from tc.pipeline.plans import Number, number_class
from tc.runtime import libraries


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """Stands for a dense array. `dtype` is a type of NumPy or PyTorch, or a name; `"float"` is 32 bits, as in TC."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: Any, dtype: Any = "float32") -> None:
        try:
            lengths = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
        except TypeError:
            lengths = (-1,)
        if len(lengths) > MAX_RANK or any(length < 0 for length in lengths):
            raise ArgumentError(f"Spec: a shape is up to {MAX_RANK} integers, none negative, not {shape!r}")
        object.__setattr__(self, "shape", lengths)
        object.__setattr__(self, "dtype", _element_type(dtype).numpy)

    def __repr__(self) -> str:
        return f"tc.Spec({self.shape}, {self.dtype.name!r})"


def _element_type(dtype: Any) -> DType:
    name = str(dtype)
    if name in ELEMENTS:  # NumPy reads "float", "int" and "byte" otherwise
        return ELEMENTS[name]
    if dtype is not None:
        with contextlib.suppress(TypeError, ValueError, SyntaxError):  # PyTorch's types go by name
            name = np.dtype(dtype).name
    return libraries.element_type(name, "Spec")


class Compilable:
    """The base of `Function`, by which it is known as an argument."""

    unit: Unit
    handle: str  # its key in `FUNCTIONS`


# A graph that `torch.compile` traces can hold a string, but not a function.
FUNCTIONS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class Omitted:
    """Holds the place of an argument that was left out."""


OMITTED = Omitted()


def number_type(kind: type) -> type[Number] | None:
    """The Python type that a scalar of this one counts as."""
    if issubclass(kind, bool | np.bool_):
        return bool
    if issubclass(kind, int | np.integer) and not issubclass(kind, np.timedelta64):
        return int
    if issubclass(kind, complex | np.complexfloating):
        return complex
    is_narrow = issubclass(kind, np.generic) and kind.__name__ in (t.value for t in DType if not t.in_numpy)
    return float if is_narrow or issubclass(kind, float | np.floating) else None


def number(value: Any) -> Number:
    """The value of a scalar, or of an array of rank 0."""
    if type(value) is int:
        return value
    convert = number_type(type(value))
    return convert(value) if convert else libraries.item(value)


def as_list(returned: Any) -> list[Any]:
    """The results of a call, however many there are."""
    return list(returned) if type(returned) is tuple else [] if returned is None else [returned]


def _read_number(convert: type[Number], value: Any) -> tuple[Hashable, Number]:
    plain = convert(value)
    return number_class(plain), plain


def _read_other(value: Any) -> tuple[Hashable, None]:
    return (object, type(value).__qualname__), None


class _Readers(dict[type, libraries.Reader]):
    """A reader for each type. It gives a key for what compiled code depends on, and a word: an address or a number."""

    def __missing__(self, kind: type) -> libraries.Reader:
        if convert := number_type(kind):
            return self.setdefault(kind, functools.partial(_read_number, convert))
        if issubclass(kind, Compilable):
            return self.setdefault(kind, lambda function: (function.unit, None))
        if issubclass(kind, str):
            return self.setdefault(kind, lambda name: ((str, name), None))
        reader = libraries.reader(kind)
        return self.setdefault(kind, reader) if reader else _read_other


READERS = _Readers({float: lambda value: ("float", value), int: lambda value: (number_class(value), value)})
