"""Builds the simulator's run time and a plan's kernels, and declares the structures of its `machine.h`."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterable, Iterator

from tc import resources
from tc.diagnostics import BackendError
from tc.runtime import toolchain

READABLE, WRITABLE = 1, 2
ARGUMENT_BYTES = 128

_COMMON_FLAGS = ("-std=c++17", "-fvisibility=hidden", "-fno-exceptions", "-fno-strict-aliasing", "-ffp-contract=off")
_RUNTIME_FLAGS = (*_COMMON_FLAGS, "-O3", "-lm", "-ldl")
_KERNEL_FLAGS = (
    *_COMMON_FLAGS,
    *("-DTC_SIMULATOR", "-O1", "-pipe", "-fwrapv", "-fno-math-errno", "-fno-stack-protector"),
    "-Werror=frame-larger-than=200000",  # a fiber's stack has 256 KiB
    # Only the instrumentation is wanted: the run time answers its calls, so the sanitizers' libraries are left out.
    *("-fsanitize=thread,bounds,integer-divide-by-zero", "-nodefaultlibs", "-lm", "-lc"),
    *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ("-fno-plt",)),
)
_GCC_FLAGS = ("-lgcc",)  # it counts bits there
_CLANG_FLAGS = ("-mllvm", "-tsan-instrument-read-before-write")  # or the read in `x += 1` goes unseen


class Region(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_uint64),
        ("states", ctypes.c_void_p),
        ("visits", ctypes.c_void_p),
        ("origin", ctypes.c_int64),
        ("name", ctypes.c_char_p),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("enter", ctypes.c_void_p),
        ("arguments", ctypes.c_void_p),
        ("regions", ctypes.POINTER(Region)),
        ("region_count", ctypes.c_int),
        ("shared_bytes", ctypes.c_int),
        ("reverse", ctypes.c_int),
        ("first_serial", ctypes.c_uint32),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
    )


class Fault(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_char_p),
        ("block", ctypes.c_int64),
        ("thread", ctypes.c_int64),
        ("message", ctypes.c_char * 512),
    )


class Runtime:
    """The loaded run time, and its idle machines. A machine serves one Python thread at a time."""

    def __init__(self) -> None:
        kernels = resources.folder("kernels")
        units = sorted((kernels / "simulator").glob("*.cpp"))
        source = "".join(f'#include "simulator/{unit.name}"\n' for unit in units)
        path = toolchain.load_library(source, "c++", _RUNTIME_FLAGS, [kernels])._name
        self._library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)  # kernels find it by its symbols
        self._library.tc_sim_create.restype = ctypes.c_void_p
        self._idle: list[ctypes.c_void_p] = []

    def run(self, launch: Launch) -> Fault | None:
        fault = Fault()
        with self._machine() as machine:
            self._library.tc_sim_run(machine, ctypes.byref(launch), ctypes.byref(fault))
        return fault if fault.kind else None

    @contextlib.contextmanager
    def _machine(self) -> Iterator[ctypes.c_void_p]:
        try:
            machine = self._idle.pop()
        except IndexError:
            machine = ctypes.c_void_p(self._library.tc_sim_create())
        if not machine:
            raise BackendError("the simulator cannot reserve 300 MB of address space. Raise `ulimit -v`.")
        try:
            yield machine
        finally:
            self._idle.append(machine)


@functools.cache
def runtime() -> Runtime:
    """Threads that race here each make one, which is harmless. A lock could be left held by a fork."""
    return Runtime()


class Kernels:
    """CUDA source, built for the host. Compiler messages and faults count lines as that source does."""

    def __init__(self, source: str, names: Iterable[str]) -> None:
        runtime()
        exports = "".join(f"TC_SIM_EXPORT({name})\n" for name in names)
        unit = f'#include "simulator/cuda.h"\n#line 1 "kernels.cu"\n{source}\n{exports}'
        clang = sys.platform == "darwin" or "clang" in toolchain.find("c++").identity
        flags = (*_KERNEL_FLAGS, *(_CLANG_FLAGS if clang else _GCC_FLAGS))
        self._library = toolchain.load_library(unit, "c++", flags, [resources.folder("kernels")])
        toolchain.unload_with(self, self._library)

    def entry(self, name: str) -> ctypes.c_void_p:
        return ctypes.cast(self._library[f"tc_enter_{name}"], ctypes.c_void_p)

    def signature(self, name: str) -> str:
        """A letter for each parameter: Pointer, Tensor map, float, double, or the bytes of any other scalar."""
        function = self._library[f"tc_signature_{name}"]
        function.restype = ctypes.c_char_p
        return str(function().decode())
