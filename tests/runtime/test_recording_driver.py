"""CuPy's real loading, pool and argument marshalling, over a driver that only records.

The scenarios run in one subprocess, which is this file.
"""

import contextlib
import ctypes
import gc
import importlib.util
import itertools
import json
import os
import subprocess
import sys
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import tc
from tc.plan import Buffer, Launch, Plan, Pointer, Repeat, Scalar, TensorMap
from tc.runtime import cuda, devices, modules, nvrtc
from tc.runtime.places import HOST, CupyPlace, TorchPlace
from tests.runtime.recording_driver import Driver

HERE = Path(__file__).parent
SCENARIOS = {}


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


@contextlib.contextmanager
def elsewhere(driver, stream):
    """GPU 1 has this stream, while GPU 0 is current."""
    with driver.cupy.cuda.Device(1), driver.stream(stream), driver.cupy.cuda.Device(0):
        yield


def on_gpu_1(driver, shape, dtype=np.float32):
    with driver.cupy.cuda.Device(1):
        return driver.cupy.zeros(shape, dtype)


class Interfaced:
    """Another library's array, which owns its memory and names its stream."""

    def __init__(self, array, stream):
        self.array, self.__cuda_array_interface__ = array, {**array.__cuda_array_interface__, "stream": stream}


class Exported:
    """Another library's array, known only by DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Other(CupyPlace):
    """A second library, on stream 88."""

    def stream(self):
        return 88


EVENTS = ("record", "wait", "launch", "synchronize")
ADD = "def add(inout float(N) X, float(N) Y) -> () { X(i) += Y(i) }"
AXPY = "def axpy(float a, float(N) X, float(N) Y) -> (Z) { Z(i) = a * X(i) + Y(i) }"
RAMP = "def ramp(float(N) X, int count) -> (Y) { Y(i) = X(0) + i where i in 0:count }"
GATHER = "def gather(float(N) X, int32(M) at) -> (Y) { Y(m) = X(at(m)) }"


@scenario
def compiling_leaves_the_driver_alone(driver):
    """NVRTC looks for it once in a process, so this comes first."""
    starts = driver.get("starts")
    source = f'extern "C" __global__ void k{os.urandom(8).hex()}() {{}}'  # in no cache
    plan = Plan("sm_90", source, (("k", ""),), (), (), (), ())
    assert ".entry" in nvrtc.ptx(plan)
    assert nvrtc.cubins(plan)["k"].usage.registers > 0
    assert driver.get("starts") == starts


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
        driver.set_device(device)
        large([0, 0], [])
        small([0, 0], [])
    assert [(seen.device, seen.sizes[6]) for seen in driver.launches] == [
        (d, n) for d in (0, 1) for n in (200_000, 60_000)
    ]


@scenario
def a_tensor_map_goes_by_value_and_follows_its_pointer(driver):
    description = TensorMap("X", 128, "float16", (32, 64), (64,), (32, 8), 64)
    execute = cuda.CudaExecutor(plan_of([Launch("first", (1, 1, 1), (32, 1, 1), 0, (description,))]), 0)
    driver.layout = "11Q10I"
    for address in (4096, 8192):
        execute([address, 0], [])
        strides, dims, box = [2, 64, 1, 1, 1], [32, 64, 1, 1, 1], [32, 8, 1, 1, 1]
        assert driver.launches[-1].args == [address + 128, *strides, *dims, *box, 2, 64, 6, 0, 0xE0D]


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
    driver.layout = layout_of(compiled)
    with elsewhere(driver, 55):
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
def a_capture_never_waits(driver):
    gather, x, at = tc.define(GATHER).gather, driver.cupy.empty(4, np.float32), driver.cupy.empty(2, np.int32)
    ramp, count = tc.define(RAMP).ramp, driver.cupy.zeros((), np.int32)
    with driver.stream(66), driver.capture(66):
        with pytest.raises(tc.BackendError, match="unchecked=True"):
            gather(x, at)
        with pytest.raises(tc.BackendError, match="pass a Python number"):
            ramp(x, count)
        with pytest.raises(tc.BackendError, match="keep its arrays on the GPU"):
            gather(x, at, backend="reference")
    assert not driver.calls("launch", "copy", "synchronize")


@scenario
def a_capture_reuses_its_memory_and_lets_nobody_else_have_it(driver):
    gather, x, at = tc.define(GATHER).gather, driver.cupy.empty(4, np.float32), driver.cupy.empty(2, np.int32)
    compiled = gather.compile(x, at)
    driver.layout = layout_of(compiled)

    def captured():
        driver.launches.clear()
        with driver.capture(66):
            for _ in range(10):
                gather(x, at, unchecked=True)
        return {pointers(compiled, seen.args)[name] for seen in driver.launches for name in ("Y", "__status")}

    with driver.stream(66):
        first, second = captured(), captured()
        later = [gather(x, at) for _ in range(8)]
    assert len(first) == len(second) == 2
    assert len(first | second | {array.data.ptr for array in later}) == 12
    assert driver.calls("malloc") == [("malloc", 2)] * 4  # with the capture relaxed
    assert driver.get("capture_mode") == 0


@scenario
def a_number_is_read_on_the_stream_of_its_own_device(driver):
    x, count = on_gpu_1(driver, 4), on_gpu_1(driver, (), np.int32)
    with elsewhere(driver, 55):
        assert tc.define(RAMP).ramp(x, count).shape == (0,)
    assert set(driver.calls("copy", "synchronize")) == {("copy", 55), ("synchronize", 55)}


def work_of_two_libraries(driver):
    def work(values, words, unchecked):
        driver.order.append(("launch", 66))

    with driver.stream(66):
        devices.on_device(work, CupyPlace(0), [CupyPlace(0), Other(0)])([], [], False)
    return driver.calls(*EVENTS)


@scenario
def the_streams_of_two_libraries_wait_for_each_other(driver):
    meeting = [("record", 88), ("wait", 66), ("record", 66), ("wait", 88)]
    assert work_of_two_libraries(driver) == [*meeting, ("launch", 66), *meeting]


@scenario
def a_capture_does_not_wait_for_a_stream_outside_it(driver):
    with driver.capture(66):
        assert work_of_two_libraries(driver) == [("launch", 66)]


@scenario
def what_another_library_lends_is_copied_before_it_can_reuse_it(driver):
    theirs = driver.cupy.empty(8, np.float32)
    with driver.stream(66):
        ours = CupyPlace(0).fetch(theirs, Other(0))
    assert ours.data.ptr != theirs.data.ptr
    assert driver.calls("copy", *EVENTS) == [("copy", 66), ("record", 66), ("wait", 88)]


@scenario
def an_interface_is_written_in_place_and_in_order_with_its_stream(driver):
    add, x, y = tc.define(ADD).add, on_gpu_1(driver, 8), on_gpu_1(driver, 8)
    compiled = add.compile(x, y)
    driver.layout, driver.owner = layout_of(compiled), 1
    with elsewhere(driver, 55):
        add(Interfaced(x, 99), y)
        driver.calls()
        add(Interfaced(x, 99), y)
    assert driver.calls(*EVENTS) == [("record", 99), ("wait", 55), ("launch", 55), ("record", 55), ("wait", 99)]
    seen = driver.launches[-1]
    assert (seen.device, pointers(compiled, seen.args)["X"]) == (1, x.data.ptr)


@scenario
def an_interface_on_the_same_stream_or_in_a_capture_needs_no_events(driver):
    add, x, y = tc.define(ADD).add, driver.cupy.empty(8, np.float32), driver.cupy.empty(8, np.float32)
    add(Interfaced(x, 1), y)
    with driver.stream(66), driver.capture(66):
        add(Interfaced(x, 99), Exported(y))
    assert driver.calls(*EVENTS) == [("launch", 0), ("launch", 66)]


@scenario
def an_array_with_no_stream_is_kept_until_the_work_is_done(driver):
    axpy, y = tc.define(AXPY).axpy, driver.cupy.empty(8, np.float32)
    for wrap in (Exported, lambda array: Interfaced(array, None)):
        x, driver.idle = driver.cupy.empty(8, np.float32), False
        alive = weakref.ref(x)
        axpy(1.0, wrap(x), y)
        del x
        axpy(1.0, wrap(y), y)
        assert alive() is not None
        driver.idle = True
        axpy(1.0, wrap(y), y)
        assert alive() is None
    assert not driver.calls("synchronize")


@scenario
def a_result_is_exported_after_the_stream_that_makes_it(driver):
    class Standard(Exported):
        def __array_namespace__(self):
            return SimpleNamespace(from_dlpack=lambda result: result.__dlpack__(stream=99))

    x = on_gpu_1(driver, 8)
    with elsewhere(driver, 55):
        tc.define(AXPY).axpy(1.0, Standard(x), x)
    assert driver.calls(*EVENTS)[-2:] == [("record", 55), ("wait", 99)]


@scenario
def elements_that_are_not_aligned_are_moved_as_bytes_both_ways(driver):
    memory = driver.cupy.empty(128, np.uint8).data
    odd, place = driver.cupy.ndarray(8, np.float32, memory + 1, (9,)), CupyPlace(0)
    place.assign(odd, place.plain_copy(odd))
    assert [seen.name for seen in driver.launches] == ["cupy_copy__uint8_uint8"] * 2


@scenario
def cupy_can_build_its_own_copies_of_narrow_floats(driver):
    for name in ("float16", "bfloat16"):
        CupyPlace(0).plain_copy(driver.cupy.empty(8, tc.Spec((), name).dtype)[::2])
        assert driver.launches[-1].name == f"cupy_copy__{name}_{name}"


@scenario
def a_host_array_of_rank_0_keeps_its_bits(driver):
    for name in ("float32", "bfloat16"):
        zero = np.array(-0.0, tc.Spec((), name).dtype)
        back = HOST.fetch(CupyPlace(0).fetch(zero, HOST), CupyPlace(0))
        assert (back.shape, back.tobytes()) == ((), zero.tobytes())


@scenario
def a_new_thread_has_a_context_before_it_asks_about_a_loaded_kernel(driver):
    plan = plan_of([Launch("first", (1, 1, 1), (32, 1, 1), 0, ())])
    warm = cuda.CudaExecutor(plan, 0)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: cuda.CudaExecutor(plan, 0)([0, 0], [])).result()
    warm([0, 0], [])
    assert len(driver.launches) == 2


@scenario
def pytorch_cannot_switch_back_to_its_own_device_in_the_middle_of_a_call(driver):
    """After working on GPU 1, PyTorch may say that 0 is current without having told the driver."""
    believed = [0]

    @contextlib.contextmanager
    def guard(device):
        believed.append(device)
        driver.set_device(device)
        yield
        believed.pop()
        driver.set_device(believed[-1])

    def work(values, words, unchecked):
        with guard(1):  # as an allocation does
            pass
        return driver.library.tc_getDevice()

    place = TorchPlace(1)
    vars(place)["_torch"] = SimpleNamespace(
        cuda=SimpleNamespace(device=guard, current_device=lambda: believed[-1]),
        _C=SimpleNamespace(_cuda_getCurrentRawStream=lambda device: 0),
    )
    driver.set_device(1)
    assert devices.on_device(work, place, [place])([], [], False) == 1
    assert believed == [0]


def numbered(n):
    kernels = ((f"k{n}", f'extern "C" __global__ void k{n}() {{}}'),)
    return cuda.CudaExecutor(Plan("sm_90", "", kernels, (), (), (), (Launch(f"k{n}", (1, 1, 1), (1, 1, 1), 0, ()),)), 0)


@scenario
def idle_kernels_are_unloaded_once_the_device_has_finished(driver):
    gc.collect()
    with mock.patch.object(modules, "MOST_IDLE", 4):
        alive, counts = numbered(0), []
        for n in range(1, 14):
            numbered(n)([], [])
            counts.append(driver.get("modules"))
    assert max(counts) - min(counts) == 3
    assert max(counts[:5]) == max(counts[5:])
    calls = [call for call, _ in driver.calls("launch", "synchronize device", "unload")]
    assert "unload" in calls
    assert ("launch", "unload") not in itertools.pairwise(calls)
    driver.loads.clear()
    assert numbered(0) is not alive
    assert not driver.loads


@scenario
def a_capture_unloads_nothing_and_its_kernels_stay(driver):
    with mock.patch.object(modules, "MOST_IDLE", 1):
        numbered(1)
        driver.calls()
        with driver.stream(66), driver.capture(66):
            numbered(20)([], [], 66)
        assert not driver.calls("synchronize device", "unload")
        numbered(21)
        assert driver.calls("unload")
        driver.loads.clear()
        numbered(20)
    assert not driver.loads


@scenario
def a_failed_launch_is_a_backend_error(driver):
    x = driver.cupy.empty(8, np.float32)
    driver.set(launch_error=1)
    with pytest.raises(tc.BackendError, match=r"CUDA_ERROR_LAUNCH_FAILED.*CUDA_LAUNCH_BLOCKING"):
        tc.define(AXPY).axpy(1.0, x, x)


@scenario
def an_earlier_fault_is_not_taken_for_a_lack_of_memory(driver):
    axpy, x = tc.define(AXPY).axpy, driver.cupy.empty(8, np.float32)
    errors = {
        "faulted": driver.cupy.cuda.runtime.CUDARuntimeError(700),
        "smaller parts": RuntimeError("CUDA out of memory. Tried to allocate 2.00 MiB."),  # PyTorch's
    }
    for remedy, error in errors.items():
        with driver.cupy.cuda.using_allocator(mock.Mock(side_effect=error)), pytest.raises(tc.BackendError) as caught:
            axpy(1.0, x, x)
        assert remedy in str(caught.value)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    if sys.platform != "linux" or not importlib.util.find_spec("cupy") or not nvrtc.available():
        pytest.skip("needs Linux, CuPy and NVRTC")
    path = os.pathsep.join(filter(None, [str(HERE.parents[1]), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "CUPY_CACHE_DIR": str(tmp_path_factory.mktemp("cupy"))}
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
    print(json.dumps(results))


if __name__ == "__main__":
    main()
