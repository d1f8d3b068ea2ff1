"""A call as a primitive of JAX. Imported when one of JAX's tracers first meets a call.

Its derivatives and its batches are the same primitive over other units. Compiled, it is a call of JAX's foreign
function interface, whose kernels read and write XLA's own buffers.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tc import resources
from tc.api import notices, runners
from tc.api.binding import bind, label
from tc.api.gradients import Gradient, Tangent
from tc.api.values import OMITTED, Spec, number, number_type
from tc.api.variants import Mapped
from tc.diagnostics import ArgumentError
from tc.options import Options
from tc.pipeline import front, plans
from tc.runtime import cache, driver, foreign, libraries, toolchain

_ARRAY = object()
_TARGET = "tc_call"


@dataclass(frozen=True)
class Call:
    unit: front.Unit
    template: tuple[Any, ...]  # for each parameter, its value or `_ARRAY`
    backend: str | None
    options: Options | None
    unchecked: bool
    dispatch: Callable[[front.Unit], Callable[..., Any]] = field(compare=False, repr=False)
    types: tuple[type, ...] = ()  # of the template, in which 1 and 1.0 are equal

    @property
    def names(self) -> list[str]:
        """Of the arrays."""
        return [parameter.name for parameter, value in zip(self.unit.parameters, self.template) if value is _ARRAY]

    def values(self, arrays: Sequence[Any]) -> list[Any]:
        given = iter(arrays)
        return [next(given) if value is _ARRAY else value for value in self.template]

    def seeded(self, unit: front.Unit, seeds: Sequence[Any]) -> Call:
        """Of a derivative, which takes these after the arguments."""
        spare = len(unit.parameters) - len(self.template) - len(seeds)
        return replace(self, unit=unit, template=(*self.template, *[_ARRAY] * len(seeds), *[OMITTED] * spare))


def apply(call: Call, admit: Callable[[plans.Signature], None] | None) -> list[Any]:
    """`call.template` has all the values, the arrays too."""
    unit, values = call.unit, call.template
    if written := [label(unit, n) for n in range(len(values)) if n >= len(unit.parameters) or unit.parameters[n].inout]:
        raise ArgumentError(
            f"{unit.name}: JAX is tracing this call, so it cannot write to {written[0]}; return a result"
        )
    is_array = [bool(libraries.reader(type(value))) or foreign.is_foreign(value) for value in values]
    template = tuple(_ARRAY if own else number(v) if number_type(type(v)) else v for v, own in zip(values, is_array))
    examples = [Spec(v.shape, v.dtype) if own else v for v, own in zip(values, is_array)]
    signature = bind(unit, examples, specs=True).signature(examples)
    if admit is not None:
        admit(signature)
    arrays = [jax.numpy.asarray(value) for value, own in zip(values, is_array) if own]
    return list(_primitive.bind(*arrays, call=replace(call, template=template, types=tuple(map(type, template)))))


def _results(*arrays: Any, call: Call) -> list[Any]:
    values = call.values([Spec(array.shape, array.dtype) for array in arrays])
    types = runners.result_types(notices.check(call.unit, bind(call.unit, values, specs=True).signature(values)))
    for name, dtype in zip(call.unit.results, (result.dtype.numpy for result in types)):
        if (narrow := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
            remedy = 'Cast it in the def, or turn 64 bits on: jax.config.update("jax_enable_x64", True)'
            raise ArgumentError(
                f"{call.unit.name}: the result {name} is {dtype}, which JAX would narrow to {narrow}. {remedy}"
            )
    return [jax.core.ShapedArray(result.shape, result.dtype.numpy) for result in types]


def _is_float(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, np.inexact))


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[list[Any], list[Any]]:
    results = _primitive.bind(*arrays, call=call)
    moving = {name: t for name, a, t in zip(call.names, arrays, tangents) if type(t) is not ad.Zero and _is_float(a)}
    found = iter(())
    if moving and any(map(_is_float, results)):
        seeds = list(moving.values())
        found = iter(_primitive.bind(*arrays, *seeds, call=call.seeded(Tangent.of(call.unit, list(moving)), seeds)))
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    return results, [next(found, zero) if _is_float(result) else zero for result, zero in zip(results, zeros)]


def _transpose(cotangents: Sequence[Any], *arrays: Any, call: Call) -> list[Any]:
    """The call is linear in the arrays that are undefined, so its gradient does not depend on their values.

    JAX's cotangents are the conjugates of tc's.
    """
    linear = [name for name, array in zip(call.names, arrays) if ad.is_undefined_primal(array)]
    seeds = [ad.instantiate_zeros(seed).conj() for seed in cotangents]
    unit, own = call.unit, call
    if isinstance(unit, Tangent) and linear == call.names[-len(unit.variables) :]:
        own, wrt = (
            replace(call, unit=unit.primal, template=call.template[: len(unit.primal.parameters)]),
            unit.variables,
        )
        given = list(arrays[: len(own.names)])
    else:
        wrt = tuple(linear)
        given = [jax.numpy.zeros(a.aval.shape, a.aval.dtype) if ad.is_undefined_primal(a) else a for a in arrays]
    gradients = iter(_primitive.bind(*given, *seeds, call=own.seeded(Gradient.of(own.unit, wrt), seeds)))
    return [next(gradients).conj() if name in linear else None for name in call.names]


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[list[Any], list[int]]:
    unit = Mapped(call.unit, tuple(name for name, axis in zip(call.names, axes) if axis is not None))
    moved = [jax.numpy.moveaxis(array, axis, 0) if axis else array for array, axis in zip(arrays, axes)]
    results = _primitive.bind(*moved, call=replace(call, unit=unit))
    return results, [0] * len(results)


# By content, because JAX may keep compiled programs on disk with these keys in them.
_STEPS: dict[bytes, tuple[Call, Callable[..., Any], list[Spec]]] = {}


def _foreign_call(*arrays: Any, call: Call) -> Any:
    _connect()
    results = _results(*arrays, call=call)
    specs = [Spec(array.shape, array.dtype) for array in (*arrays, *results)]
    constants = [
        value.unit.key if hasattr(value, "unit") else value is _ARRAY or value is OMITTED or repr(value)
        for value in call.template
    ]
    step = cache.digest(
        [call.unit.key, repr((call.names, constants, call.backend, call.options, call.unchecked, specs))]
    )
    _STEPS.setdefault(step.encode(), (call, call.dispatch(call.unit), specs))
    return jax.ffi.ffi_call(_TARGET, [jax.ShapeDtypeStruct(r.shape, r.dtype) for r in results])(*arrays, step=step)


def _view(address: int | None, spec: Spec, on_gpu: bool) -> Any:
    size = math.prod(spec.shape) * spec.dtype.itemsize
    if not on_gpu:
        return np.ndarray(
            spec.shape, spec.dtype, memoryview((ctypes.c_char * size).from_address(address)) if address else None
        )
    cuda = driver.cupy().cuda
    return driver.cupy().ndarray(
        spec.shape, spec.dtype, cuda.MemoryPointer(cuda.UnownedMemory(address or 0, size, None), 0)
    )


def _run(step: bytes, addresses: Any, stream: int | None, message: int, room: int) -> int:
    try:
        call, run, specs = _STEPS[step]
        count = len(call.names)
        with driver.stream(stream) if stream else contextlib.nullcontext():
            views = [_view(addresses[n], spec, bool(stream)) for n, spec in enumerate(specs)]
            run(call.values(views[:count]), None, views[count:], call.backend, call.options, call.unchecked)
    except BaseException as error:  # ctypes would print it, and return as if the results had been written
        text = f"{type(error).__name__}: {error}".encode(errors="replace")[: room - 4].decode(errors="ignore").encode()
        ctypes.memmove(message, text + b"\0", len(text) + 1)
        return 1
    return 0


_POINTER = ctypes.c_void_p
_callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(_POINTER), _POINTER, _POINTER, ctypes.c_int)(
    _run
)


@functools.cache
def _connect() -> ctypes.CDLL:
    source = (resources.folder("kernels") / "xla_handler.cpp").read_text(encoding="utf-8")
    library = toolchain.load_library(source, "c++", ("-std=c++17", "-O1", "-w"), [Path(jax.ffi.include_dir())])
    library.tc_connect(_callback)
    for platform, handler in (("cpu", library.tc_on_cpu), ("CUDA", library.tc_on_cuda)):
        jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler), platform=platform)
    return library


_primitive = Primitive("tc")
_primitive.multiple_results = True
_primitive.def_abstract_eval(_results)
_primitive.def_impl(_foreign_call)
mlir.register_lowering(_primitive, mlir.lower_fun(_foreign_call, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
