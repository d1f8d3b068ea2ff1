"""Builds a plan's C kernels, and runs the whole plan in one foreign call to the thread pool of `kernels/cpu/pool.c`."""

from __future__ import annotations

import array
import ctypes
import functools
import os
import platform
import re
import struct
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence

from tc import resources
from tc.diagnostics import BackendError, TCWarning
from tc.options import Cpu
from tc.plan import Bound, Launch, Plan, Pointer, Repeat, Scalar, launches_of
from tc.runtime import toolchain
from tc.runtime.builders import build_all
from tc.runtime.sizes import nbytes

_UNIT_CHARACTERS = 20_000  # of kernels in one run of the compiler; a large plan is built by several at once
_LARGE_BYTES = 4 << 20
_POOL = "the pool"  # among a plan's images
_INTERRUPTED = 2  # from `tc_run`
_COUNT = re.compile("0*[1-9][0-9]{0,8}")


@functools.cache
def host() -> Cpu:
    features = toolchain.processor().split()
    if platform.machine().lower() in ("arm64", "aarch64"):
        return Cpu(16, 32)
    if "avx512dq" in features:
        return Cpu(64, 32, {"avx512_bf16", "AuthenticAMD"} <= set(features))  # on Intel's, pairs are no faster
    return Cpu(32, 16) if "avx2" in features else Cpu(16, 16)


def thread_count() -> int:
    """`$TC_NUM_THREADS`, or `$OMP_NUM_THREADS`, or the number of processors that this process may use."""
    if text := os.environ.get("TC_NUM_THREADS", "").strip():
        if not _COUNT.fullmatch(text):
            raise BackendError(f"TC_NUM_THREADS is a positive number of threads, not {text!r}")
        return int(text)
    # OpenMP's has a count for each level of nesting. As in OpenMP itself, a value that makes no sense is ignored.
    if _COUNT.fullmatch(outermost := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()):
        return int(outermost)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool(image: bytes | None) -> Callable[[bytes, bytes], int]:
    # Through a `PyDLL`, a call keeps the GIL for the pool to release, and raises what a signal handler has.
    pool, python = toolchain.load_image(image or _pool_image(), ctypes.PyDLL), ctypes.pythonapi
    main_thread = ctypes.c_void_p(threading.main_thread().ident)
    pool.tc_connect(python.PyEval_SaveThread, python.PyEval_RestoreThread, python.PyErr_CheckSignals, main_thread)
    return pool.tc_run  # with no `argtypes`, ctypes passes bytes as pointers by its shortest path


def _pool_image() -> bytes:
    source = (resources.folder("kernels") / "cpu" / "pool.c").read_text(encoding="utf-8")
    return toolchain.build_library(source, "c", ("-std=gnu11", "-O1", "-pthread", "-lm")).read_bytes()


def images(plan: Plan) -> dict[str, bytes]:
    """The library of each kernel, and that of the pool."""

    def build(unit: dict[str, str]) -> dict[str, bytes]:
        library = toolchain.build_library("\n".join([plan.prelude, *unit.values()]), "c", plan.options)
        return dict.fromkeys(unit, library.read_bytes())

    built = build_all(build, _units(plan), thread_count())
    return {_POOL: _pool_image(), **{name: image for found in built for name, image in found.items()}}


def _units(plan: Plan) -> list[dict[str, str]]:
    units: list[dict[str, str]] = []
    for name, text in plan.kernels:
        if not units or sum(map(len, units[-1].values())) > _UNIT_CHARACTERS:
            units.append({})
        units[-1][name] = text
    return units


def _build(source: str, options: Sequence[str]) -> ctypes.CDLL:
    """Optimisers have crashed on vector code. The results do not depend on them, so such a kernel can still run."""
    try:
        return toolchain.load_library(source, "c", options)
    except BackendError as error:
        if not re.search("internal compiler error|frontend command failed", str(error)):
            raise
    library = toolchain.load_library(source, "c", [*options, "-O0"])
    message = "the C compiler crashed while optimising a kernel, which will run slowly. Set CC to another compiler."
    warnings.warn(message, TCWarning, stacklevel=2)
    return library


def _load(plan: Plan, threads: int, owner: object) -> dict[str, int]:
    """The address of each kernel, valid while `owner` lives."""

    def load(unit: dict[str, str]) -> dict[str, int]:
        image = plan.images.get(next(iter(unit)))
        library = (
            toolchain.load_image(image) if image else _build("\n".join([plan.prelude, *unit.values()]), plan.options)
        )
        toolchain.unload_with(owner, library)
        return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in unit}

    exported = [
        {name: "" for name, _ in plan.kernels if plan.images[name] == image} for image in set(plan.images.values())
    ]
    units = list(filter(None, exported)) or _units(plan)
    return {name: address for found in build_all(load, units, threads) for name, address in found.items()}


class _Table:
    """Writes a plan in the form that `pool.c` describes. Exported files carry their pool, and so fix that form."""

    def __init__(self, plan: Plan, kernels: Mapping[str, int]) -> None:
        self.kernels = kernels
        self.buffers = {buffer.name: n for n, buffer in enumerate(plan.buffers)}
        self.scalars = {scalar.scalar: len(plan.buffers) + n for n, scalar in enumerate(plan.scalars)}
        self.slots = len(plan.buffers) + len(plan.scalars)

    def steps(self, entries: Sequence[Launch | Repeat]) -> list[int]:
        words = [word for e in entries for word in (self._launch(e) if isinstance(e, Launch) else self._repeat(e))]
        return [len(words), *words]

    def _launch(self, launch: Launch) -> list[int]:
        words = [self.kernels[launch.kernel], launch.grid[0], len(launch.args)]
        for argument in launch.args:
            if isinstance(argument, Pointer):
                words += [self.buffers[argument.buffer], argument.offset]
            else:
                assert isinstance(argument, Scalar)
                words += [self.scalars[argument.scalar], 0]
        return words

    def _repeat(self, repeat: Repeat) -> list[int]:
        flag = (self.buffers[repeat.flag.buffer], repeat.flag.offset) if repeat.flag else (-1, 0)
        head = [0, self.slots, repeat.period, *flag, *self._bound(repeat.start), *self._bound(repeat.stop)]
        self.scalars[repeat.variable] = self.slots
        self.slots += 1
        return head + self.steps(repeat.launches)

    def _bound(self, bound: Bound) -> list[int]:
        terms = dict(bound) if isinstance(bound, dict) else {"1": bound}
        constant = terms.pop("1", 0)
        return [constant, len(terms), *(word for name, f in terms.items() for word in (self.scalars[name], f))]


def _large_buffers(plan: Plan) -> list[int]:
    new = [(slot, buffer) for slot, buffer in enumerate(plan.buffers) if buffer.role in ("output", "scratch")]
    large = [(slot, nbytes(buffer)) for slot, buffer in new if nbytes(buffer) >= _LARGE_BYTES]
    return [len(large), *(word for pair in large for word in pair)]


def _format(scalar: Scalar) -> str:
    return "d" if "float" in scalar.dtype else "Q" if scalar.dtype == "uint64" else "q"


class CpuExecutor:
    """An `Executor`. The number of threads is fixed when it is made."""

    def __init__(self, plan: Plan) -> None:
        threads = thread_count()
        table = _Table(plan, _load(plan, threads, self))
        given = table.slots
        steps = table.steps(plan.launches)
        self._task_bytes = max((launch.shared_bytes for launch in launches_of(plan.launches)), default=0)
        head = [threads, self._task_bytes, given, table.slots, *_large_buffers(plan)]
        self._table = array.array("q", head + steps).tobytes()
        self._pack = struct.Struct(f"={len(plan.buffers)}Q{''.join(map(_format, plan.scalars))}").pack
        self._run = _pool(plan.images.get(_POOL))

    def __call__(self, addresses: Sequence[int], scalars: Sequence[int | float], stream: int = 0) -> None:
        if failure := self._run(self._table, self._pack(*addresses, *scalars)):
            if failure == _INTERRUPTED:  # and yet nothing was raised
                raise BackendError("a signal handler forked during this call, which goes on only in the parent")
            raise BackendError(f"there is no memory left for the {self._task_bytes} bytes that a task works in")
