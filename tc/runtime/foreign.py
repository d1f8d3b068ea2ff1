"""Arrays of other libraries than NumPy, CuPy and PyTorch, which a call views through their protocols."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from tc.diagnostics import ArgumentError
from tc.runtime import driver, libraries
from tc.runtime.places import CupyPlace, capturing_on

_DLPACK_GPU = (2, 13)  # kDLCUDA, kDLCUDAManaged
_HOST_PROTOCOLS = ("__array_interface__", "__array_struct__", "__array__")
_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", *_HOST_PROTOCOLS)

_in_use: list[tuple[Any, Any]] = []  # an event, and a view that the work before it uses
_lock = threading.Lock()


def is_foreign(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic | type) or libraries.reader(type(value)):
        return False
    return any(hasattr(value, protocol) for protocol in _PROTOCOLS)


def is_jax_tracer(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ()))


def adopt(array: Any, what: str, writing: bool = False) -> Any:
    """A NumPy or CuPy array over the same memory. On a GPU, it is ready on CuPy's current stream."""
    if is_jax_tracer(array):
        raise ArgumentError(f"{what} is being traced by JAX, which only a call can be; pass an array or a tc.Spec")
    if isinstance(array, getattr(sys.modules.get("torch.fx"), "Proxy", ())):
        raise ArgumentError(f"{what} is being traced by torch.fx.symbolic_trace; use make_fx or torch.export")
    with _reading(what):
        on_gpu = _on_gpu(array)
    view, writable = _view_on_gpu(array, what) if on_gpu else _view_on_host(array, what)
    # JAX's arrays are immutable, whatever they export.
    if writing and (not writable or type(array).__module__.startswith("jax")):
        raise ArgumentError(f"{what} is written to, and this {type(array).__name__} is read-only; pass a writable copy")
    return view


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{what} cannot be read ({error}); convert it to a NumPy, CuPy or PyTorch array") from None


def _on_gpu(array: Any) -> bool:
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in _DLPACK_GPU
    return hasattr(array, "__cuda_array_interface__")


def _view_on_host(array: Any, what: str) -> tuple[Any, bool]:
    with _reading(what):
        if hasattr(array, "__dlpack__"):
            try:
                return np.from_dlpack(array), True
            except (BufferError, RuntimeError):  # NumPy's DLPack has no bfloat16
                if not any(hasattr(array, protocol) for protocol in _HOST_PROTOCOLS):
                    raise
        # `__array__` may make a copy, where writes would be lost.
        return np.asarray(array), hasattr(array, "__array_interface__") or hasattr(array, "__array_struct__")


def _view_on_gpu(array: Any, what: str) -> tuple[Any, bool]:
    cupy = driver.cupy()
    with driver.attempt(f"find the GPU of {what}"):
        device = cupy.cuda.runtime.getDevice()
    with _reading(what):
        interface = getattr(array, "__cuda_array_interface__", {"data": (0, False)})
        address, read_only = interface["data"]
        if hasattr(array, "__dlpack__"):
            return cupy.from_dlpack(array), not read_only
        place = CupyPlace(cupy.cuda.UnownedMemory(address, 0, None).device_id if address else device)
    # `asarray` would copy an array of any device but the current one, and make the host wait for its stream.
    with place.current(f"view {what}"):
        with _reading(what):
            view = cupy.asarray(SimpleNamespace(__cuda_array_interface__={**interface, "stream": None}, owner=array))
        if interface.get("stream") is not None and not capturing_on(view.data.device_id):
            driver.follow(place.stream(), interface["stream"])
    return view, not read_only


def release(adopted: Iterable[tuple[Any, Any]]) -> None:
    """Of arrays and their views, once a call is queued. Their library may reuse the memory as soon as they are dropped.

    If it names its stream, that waits for the call. Otherwise the view is kept until a later call finds the work done.
    """
    for array, view in adopted:
        if isinstance(view, np.ndarray):
            continue
        place = CupyPlace(view.data.device_id)
        with place.current("hand an array back"):
            if capturing_on(view.data.device_id):  # nothing is queued, and asking about an event would end the capture
                continue
            theirs = getattr(array, "__cuda_array_interface__", {}).get("stream")
            if theirs is not None:
                driver.follow(theirs, place.stream())
                continue
            with _lock:
                _in_use[:] = [*(entry for entry in _in_use if not entry[0].done), (driver.mark(place.stream()), view)]


def give_back(result: Any, like: Any, what: str) -> Any:
    """A NumPy or CuPy result in the library of the foreign array `like`, if that follows the array API standard."""
    if not hasattr(like, "__array_namespace__"):
        return result
    namespace = like.__array_namespace__()
    given, wanted = _converted(result, namespace), getattr(namespace, result.dtype.name, None)
    if given is None or (wanted is not None and given.dtype != wanted):
        library = type(like).__module__.partition(".")[0]
        remedy = "Cast it in the def, or pass NumPy or CuPy arrays"
        if library.startswith("jax"):
            library, remedy = "JAX", f'{remedy}, or turn 64 bits on: jax.config.update("jax_enable_x64", True)'
        fate = "cannot hold" if given is None else f"would narrow to {given.dtype}"
        raise ArgumentError(f"{what} has type {result.dtype.name}, which {library} {fate}. {remedy}")
    return given


def _converted(result: Any, namespace: Any) -> Any:
    """`None` if the library has no such type."""
    if isinstance(result, np.ndarray):
        try:
            return namespace.asarray(result)
        except TypeError:
            return None
    # CuPy orders an export after the stream of the current device, whichever the array is on.
    with CupyPlace(result.data.device_id).current("hand a result over"):
        return namespace.from_dlpack(result)
