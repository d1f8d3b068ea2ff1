"""CuPy's real loading, pool and argument marshalling, over a driver that only records.

This leans on CuPy's internals, so all of it is here. The scenarios run in one subprocess, which is this file.
"""

import ctypes
import importlib.util
import json
import os
import struct
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tc
from tc.plan import Buffer, Launch, Plan, Pointer, Repeat, Scalar, TensorMap
from tc.runtime import cuda, nvrtc, toolchain
from tc.runtime.places import CupyPlace

HERE = Path(__file__).parent
SCENARIOS = {}
RUNTIME = {
    **{name: name for name in ("getDevice", "getDeviceCount", "setDevice", "streamIsCapturing", "malloc")},
    **{name: name for name in ("memset", "memcpy", "eventCreateWithFlags", "eventRecord", "streamWaitEvent")},
    "memsetAsync": "memset",
    "memcpyAsync": "memcpy",
    "hostAlloc": "malloc",
    "pointerGetMemoryType": "pointerGetMemoryType",
    **dict.fromkeys(["_ensure_context", "free", "freeHost", "streamSynchronize", "eventDestroy"], "ignored"),
}


class RawLaunch(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.POINTER(ctypes.c_char_p)),
        ("sizes", ctypes.c_uint * 7),
        ("stream", ctypes.c_ssize_t),
        ("parameters", ctypes.POINTER(ctypes.c_void_p)),
    )


class Driver:
    """`layout` has the struct format of each kernel parameter; `effect` plays the kernel's part."""

    def __init__(self):
        source = (HERE / "recording_driver.c").read_text()
        self.library = toolchain.load_library(source, "c", ["-Wl,-soname,libcuda.so.1"])
        self._callbacks = (
            ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)(self._listen),
            ctypes.PYFUNCTYPE(ctypes.py_object)(lambda: None),
        )
        for name, callback in zip(("listener", "none"), self._callbacks):
            ctypes.c_void_p.in_dll(self.library, name).value = ctypes.cast(callback, ctypes.c_void_p).value
        self.reset()

        # Other modules copy these pointers when they are imported, so this must come before `import cupy`.
        runtime = importlib.import_module("cupy_backends.cuda.api.runtime")
        repoint = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
        for name, stand_in in RUNTIME.items():
            pointer = ctypes.cast(self.library[f"tc_{stand_in}"], ctypes.c_void_p)
            repoint(("PyCapsule_SetPointer", ctypes.pythonapi))(runtime.__pyx_capi__[name], pointer)
        runtime.getDevice = self.library.tc_getDevice
        runtime.deviceGetAttribute = lambda attribute, device: {75: 9 - device, 76: 0, 16: 132}[attribute]
        self.cupy = importlib.import_module("cupy")

    def reset(self):
        self.launches, self.loads, self.order, self.layout, self.effect = [], [], [], "", None
        self.set(device=0, capturing=0, launch_error=0)

    def set(self, **variables):
        for name, value in variables.items():
            ctypes.c_int.in_dll(self.library, name).value = value

    def _listen(self, call, data):
        if call == b"load":
            self.loads.append(Path(os.fsdecode(ctypes.string_at(data))).read_bytes()[:4])
        elif call != b"launch":
            self.order.append((call.decode(), ctypes.c_ssize_t.from_address(data).value))
        else:
            raw = RawLaunch.from_address(data)
            fields = enumerate(self.layout.split())
            args = [
                x for n, f in fields for x in struct.unpack(f, ctypes.string_at(raw.parameters[n], struct.calcsize(f)))
            ]
            name, device = raw.name[0].decode(), self.library.tc_getDevice()
            self.launches.append(
                SimpleNamespace(name=name, sizes=raw.sizes[:], stream=raw.stream, device=device, args=args)
            )
            self.order.append(("launch", raw.stream))
            if self.effect:
                self.effect(*args)

    def stream(self, pointer):
        return self.cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, pointer)))


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def plan_of(launches, scalars=()):
    buffers = (Buffer("X", "input", "float16", (64, 32)), Buffer("Y", "output", "float32", (4,)))
    kernels = tuple((name, f'extern "C" __global__ void {name}() {{}}') for name in ("first", "second"))
    return Plan("sm_90", "", kernels, (), buffers, tuple(scalars), tuple(launches))


def floats(address, count):
    return np.frombuffer((ctypes.c_float * count).from_address(address), np.float32)


def pointers(executable, launch):
    """By buffer, for a plan of one launch."""
    return {arg.get("buffer", arg.get("scalar")): x for arg, x in zip(executable.plan["launches"][0]["args"], launch)}


def layout_of(executable):
    formats = {"float32": "f", "int32": "i", "int64": "q"}
    return " ".join(formats.get(arg.get("dtype"), "P") for arg in executable.plan["launches"][0]["args"])


AXPY = "def axpy(float a, float(N) X, float(N) Y) -> (Z) { Z(i) = a * X(i) + Y(i) }"
GATHER = "def gather(float(N) X, int32(M) at) -> (Y) { Y(m) = X(at(m)) }"


@scenario
def every_scalar_type_arrives_at_its_own_width(driver):
    sent = {"bool": True, "int8": -3, "uint16": 65535, "int32": -7, "uint64": 2**64 - 1, "int64": -(2**40)}
    sent |= {"float16": 1.5, "bfloat16": 1.5, "float32": 1e300, "float64": 0.1}
    scalars = [Scalar(dtype, dtype) for dtype in sent]
    launch = Launch("first", (3, 2, 1), (128, 1, 1), 0, (Pointer("Y", 16), *scalars, Pointer("X")))
    driver.layout = "P ? b H i Q q e H f d P"
    cuda.CudaExecutor(plan_of([launch], scalars), 0)([1 << 46, 4096], list(sent.values()), 77)
    (seen,) = driver.launches
    assert seen.args == [4112, True, -3, 65535, -7, 2**64 - 1, -(2**40), 1.5, 0x3FC0, np.inf, 0.1, 1 << 46]
    assert (seen.name, seen.sizes, seen.stream) == ("first", [3, 2, 1, 128, 1, 1, 0], 77)
    assert driver.loads == [b"\x7fELF"] * 2


@scenario
def repeats_nest_and_pass_their_variables(driver):
    def launch(kernel, variable):
        return Launch(kernel, (1, 1, 1), (32, 1, 1), 0, (Scalar(variable, "int32"),))

    inner = Repeat("u", 0, {"t": 1}, (launch("second", "u"),))
    outer = Repeat("t", 1, {"steps": 2, "1": -1}, (launch("first", "t"), inner))
    driver.layout = "i"
    cuda.CudaExecutor(plan_of([outer], [Scalar("steps", "int32")]), 0)([0, 0], [2])
    seen = [(launch.name, *launch.args) for launch in driver.launches]
    assert seen == [("first", 1), ("second", 0), ("first", 2), ("second", 0), ("second", 1)]


@scenario
def large_shared_memory_is_allowed_on_each_device_and_never_taken_back(driver):
    def executor(size, device):
        return cuda.CudaExecutor(plan_of([Launch("first", (1, 1, 1), (32, 1, 1), size, (Pointer("X"),))]), device)

    for device in (0, 1):
        large, small = executor(200_000, device), executor(60_000, device)
        driver.set(device=device)
        large([0, 0], [])
        small([0, 0], [])
    assert [(seen.device, seen.sizes[6]) for seen in driver.launches] == [
        (d, n) for d in (0, 1) for n in (200_000, 60_000)
    ]


@scenario
def a_tensor_map_goes_by_value_and_follows_its_pointer(driver):
    description = TensorMap("X", 128, "float16", (32, 64), (64,), (32, 8), 64)
    execute = cuda.CudaExecutor(plan_of([Launch("first", (1, 1, 1), (32, 1, 1), 0, (description,))]), 0)
    driver.layout = "16Q"
    for address in (4096, 8192):
        execute([address, 0], [])
        assert driver.launches[-1].args == [6, 2, address + 128, 32, 64, 64, 32, 8, 1, 1, 0, 2, 0, 0, 0, 0xE0D]


@scenario
def a_grid_that_cupy_would_not_check_is_refused(driver):
    for grid in [(0, 1, 1), (1, 65536, 1)]:
        with pytest.raises(tc.InternalError, match="grid"):
            cuda.CudaExecutor(plan_of([Launch("first", grid, (32, 1, 1), 0, ())]), 0)


@scenario
def a_call_uses_the_arrays_device_and_current_stream(driver):
    axpy = tc.define(AXPY).axpy
    with driver.cupy.cuda.Device(1):
        x = driver.cupy.empty(9, np.float32)
        compiled = axpy.compile(1.5, x[1:], x[:8])
        driver.stream(55).use()
    driver.layout = layout_of(compiled)
    z = axpy(1.5, x[1:], x[:8])
    (seen,) = driver.launches
    assert (seen.device, seen.stream, z.device.id, driver.library.tc_getDevice()) == (1, 55, 1, 0)
    assert pointers(compiled, seen.args) == {"a": 1.5, "X": x.data.ptr + 4, "Y": x.data.ptr, "Z": z.data.ptr}
    assert (compiled.plan["arch"], compiled.plan["buffers"][0]["misalignment"]) == ("sm_80", 4)
    with pytest.raises(tc.ArgumentError, match="X is on GPU 1 and Y is on GPU 0"):
        axpy(1.5, x, driver.cupy.empty(9, np.float32))


@scenario
def host_arrays_go_there_and_back(driver):
    axpy, x = tc.define(AXPY).axpy, np.arange(8, dtype=np.float32)
    compiled = axpy.compile(2.0, x, x, backend="cuda")

    def kernel(*args):
        at = pointers(compiled, args)
        floats(at["Z"], 8)[:] = at["a"] * floats(at["X"], 8) + floats(at["Y"], 8)

    driver.layout, driver.effect = layout_of(compiled), kernel
    z = axpy(2.0, x[::-1], x, backend="cuda")
    assert isinstance(z, np.ndarray)
    np.testing.assert_array_equal(z, 2 * x[::-1] + x)


@scenario
def results_of_bfloat16_of_rank_0_and_of_no_elements(driver):
    f = tc.define("def f(bfloat16(N) X) -> (Y, s) { Y(i) = X(i)  s +=! float(X(i)) }").f
    for length in (0, 4):
        y, s = f(driver.cupy.empty(length, tc.Spec((), "bfloat16").dtype))
        assert (type(y), y.dtype.name, y.shape, s.shape) == (driver.cupy.ndarray, "bfloat16", (length,), ())


@scenario
def the_status_starts_at_zero_and_is_read_unless_unchecked(driver):
    gather, x, at = tc.define(GATHER).gather, driver.cupy.empty(4, np.float32), driver.cupy.empty(2, np.int32)
    compiled = gather.compile(x, at)
    driver.layout = layout_of(compiled)
    assert gather(x, at).shape == (2,)

    def fail(*args):
        ctypes.c_uint64.from_address(pointers(compiled, args)["__status"]).value = 1 << 32 | 9

    driver.effect = fail
    with pytest.raises(tc.BoundsError, match="subscript is 9"):
        gather(x, at)
    assert gather(x, at, unchecked=True).shape == (2,)


@scenario
def a_capture_never_waits_and_keeps_its_temporaries(driver):
    gather, x, at = tc.define(GATHER).gather, driver.cupy.empty(4, np.float32), driver.cupy.empty(2, np.int32)
    compiled = gather.compile(x, at)
    driver.layout = layout_of(compiled)
    with driver.stream(66):
        driver.set(capturing=1)
        with pytest.raises(tc.BackendError, match="unchecked=True"):
            gather(x, at)
        assert not driver.launches
        kept = gather(x, at, unchecked=True)
        later = [driver.cupy.empty(1, np.int64) for _ in range(4)]
    used = pointers(compiled, driver.launches[0].args)
    assert used["Y"] == kept.data.ptr
    assert used["__status"] not in [array.data.ptr for array in later]


@scenario
def the_streams_of_two_libraries_wait_for_each_other(driver):
    class Other(CupyPlace):
        def stream(self):
            return 88

    def work(values, words, unchecked):
        driver.order.append(("work", 66))

    with driver.stream(66):
        cuda.on_device(work, CupyPlace(0), [CupyPlace(0), Other(0)])([], [], False)
    meeting = [("record", 88), ("wait", 66), ("record", 66), ("wait", 88)]
    assert driver.order == [*meeting, ("work", 66), *meeting]


@scenario
def a_failed_launch_is_a_backend_error(driver):
    x = driver.cupy.empty(8, np.float32)
    driver.set(launch_error=1)
    with pytest.raises(tc.BackendError, match="CUDA_ERROR_LAUNCH_FAILED"):
        tc.define(AXPY).axpy(1.0, x, x)


@pytest.fixture(scope="module")
def outcomes():
    if sys.platform != "linux" or not importlib.util.find_spec("cupy") or not nvrtc.available():
        pytest.skip("needs Linux, CuPy and NVRTC")
    path = os.pathsep.join(filter(None, [str(HERE.parents[1]), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, outcomes):
    assert outcomes[name] == "passed", outcomes[name]


def main():
    driver, results = Driver(), {}
    for name, run in SCENARIOS.items():
        driver.reset()
        try:
            run(driver)
            results[name] = "passed"
        except (Exception, pytest.fail.Exception):
            results[name] = f"{traceback.format_exc()}\nlaunches: {driver.launches}\norder: {driver.order}"
    print(json.dumps(results), flush=True)
    os._exit(0)  # CuPy frees its pools at exit, after the callbacks that the driver needs are gone


if __name__ == "__main__":
    main()
