"""What only a device can show: streams, graphs, pools and the arrays that live there."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tc
from tc.api import dispatch
from tc.runtime import modules

pytestmark = pytest.mark.gpu

SOURCE = """
def axpy<T>(float a, T(N) X, T(N) Y) -> (Z) { Z(i) = T(a * X(i) + Y(i)) }
def chain(float(N, N) A) -> (O) { H = matmul(A, A)  O = matmul(H, H) }
def gather(float(N) X, int32(M) at) -> (Y) { Y(m) = X(at(m)) }
def relax(float(N) X, int steps) -> (U) { U = X  for s in 0:steps { U(i) = (U(i - 1) + U(i + 1)) / 2 } }
def add(inout float(N) X, float(N) Y) -> () { X(i) += Y(i) }
"""


@pytest.fixture(scope="module")
def program():
    return tc.define(SOURCE)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def delay(cupy):
    """Fills an array with ones, slowly."""
    kernel = cupy.ElementwiseKernel(
        "", "float32 x", "for (auto t = clock64(); clock64() - t < 200000000;); x = 1", "wait"
    )
    kernel(cupy.empty(32, np.float32))
    return kernel


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch.cuda


def test_cupy_arrays_of_any_layout(program, cupy):
    x = cupy.arange(2001, dtype=np.float32)
    z = program.axpy(1.5, x[1:1001], x[:0:-2])
    assert isinstance(z, cupy.ndarray)
    assert_array_equal(z.get(), (1.5 * x[1:1001] + x[:0:-2]).get())
    assert_array_equal(program.axpy(1.5, x[1:1001], x[:0:-2], backend="reference").get(), z.get())
    assert program.axpy(1.5, x[:0], x[:0]).shape == (0,)
    program.axpy(1.0, x[::-1], x, outputs=x)
    assert_array_equal(x.get(), np.full(2001, 2000))
    with pytest.raises(tc.ArgumentError, match="one device"):
        program.axpy(1.0, x, x.get())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_torch_tensors(program, cuda, dtype):
    x = torch.randn(1001, device="cuda", dtype=dtype)
    torch.testing.assert_close(program.axpy(2.0, x[1:], x[:-1]), 2 * x[1:] + x[:-1])


def test_bounds_and_repeats(program, cupy):
    x = cupy.arange(5000, dtype=np.float32) ** 2
    with pytest.raises(tc.BoundsError, match="subscript is 5000"):
        program.gather(x, cupy.asarray(np.int32([1, 5000])))
    assert_allclose(program.relax(x, 5).get(), program.relax(x.get(), 5, backend="reference"), rtol=1e-6)


def test_torch_side_stream(program, cuda):
    with cuda.stream(cuda.Stream()):
        x = torch.empty(1 << 20, device="cuda")
        program.axpy(2.0, x.fill_(5), x)  # loading a kernel or growing a stream's pool may wait for the device
        cuda.synchronize()
        cuda._sleep(200_000_000)  # a launch on any other stream would overtake the fill
        z = program.axpy(2.0, x.fill_(1), x)
        assert not cuda.current_stream().query(), "the call synchronised"
        assert z.min().item() == 3


def test_cupy_side_stream(program, cupy, delay):
    x = cupy.zeros(32, np.float32)
    program.axpy(2.0, x, x)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        delay(x)
        assert_array_equal(program.axpy(2.0, x, x).get(), np.full(32, 3))


def test_two_libraries_on_different_streams(program, cuda, cupy):
    total, x = cupy.zeros(1000, np.float32), torch.full((1000,), -1.0, device="cuda")
    program.add(total, x)
    cuda.synchronize()
    with cuda.stream(cuda.Stream()):
        cuda._sleep(200_000_000)
        program.add(total, x.fill_(2))
    assert total.get().sum() == 1000


def test_torch_graph(program, cuda):
    a, graph = torch.eye(64, device="cuda"), cuda.CUDAGraph()
    program.chain(a)
    with cuda.graph(graph):
        out = program.chain(a)
    a *= 2
    graph.replay()
    torch.testing.assert_close(out, a**4)


def test_torch_graph_with_a_cupy_argument(program, cuda, cupy):
    x, y, graph = torch.ones(64, device="cuda"), cupy.ones(64, np.float32), cuda.CUDAGraph()
    program.axpy(2.0, x, y)
    with cuda.graph(graph):
        out = program.axpy(2.0, x, y)
    y += 1
    graph.replay()
    assert out.tolist() == [4] * 64


def test_torch_graph_of_an_unchecked_gradient(program, cuda):
    at, graph, side = torch.tensor([1, 1, 3], dtype=torch.int32, device="cuda"), cuda.CUDAGraph(), cuda.Stream()

    def step():
        x = torch.ones(4, device="cuda", requires_grad=True)
        return torch.autograd.grad(program.gather(x, at, unchecked=True).sum(), x)[0]

    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        step()
    with cuda.graph(graph):
        gradient = step()
    graph.replay()
    assert gradient.tolist() == [0, 2, 0, 1]


@pytest.mark.parametrize("mode", ["Relaxed", "ThreadLocal", "Global"])
def test_cupy_graph_keeps_its_scratch_and_dropped_results(program, cupy, mode):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a = cupy.eye(64, dtype=np.float32)
        program.chain(a)
        stream.begin_capture(getattr(cupy.cuda.runtime, f"streamCaptureMode{mode}"))
        out = program.chain(program.chain(a))
        graph = stream.end_capture()
        bystanders = [cupy.zeros_like(a) for _ in range(8)]
        a *= 2
        graph.launch(stream)
        assert_array_equal(out.get(), a.get() ** 16)
        assert not any(array.get().any() for array in bystanders)


def test_unloading_spares_queued_launches_and_graphs(cupy, delay, monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_RUNNERS", 1)
    monkeypatch.setattr(modules, "MOST_IDLE", 1)
    axpy = tc.define(SOURCE.replace("axpy", "unloaded")).unloaded
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros(32, np.float32)
        axpy(2.0, x, x)
        stream.begin_capture()
        replayed = axpy(2.0, x, x)
        graph = stream.end_capture()
        queued = [axpy(2.0, delay(x)[:n], x[:n]) for n in range(1, 6)]
        graph.launch(stream)
        assert [z.get().tolist() for z in (*queued, replayed)] == [[3] * n for n in (1, 2, 3, 4, 5, 32)]


def test_a_new_thread(program, cupy):
    x = cupy.ones(100, np.float32)
    program.axpy(2.0, x, x)
    with ThreadPoolExecutor(1) as thread:
        z = thread.submit(tc.define(SOURCE).axpy, 2.0, x, x).result()
    assert z.get().sum() == 300


def test_elements_that_are_not_aligned(program, cupy):
    raw = cupy.zeros(128, np.uint8)
    odd = cupy.ndarray(8, np.float32, raw.data + 1, (9,))
    program.add(odd, cupy.arange(8, dtype=np.float32))
    assert_array_equal(np.ndarray(8, np.float32, raw.get(), 1, (9,)), np.arange(8))


def test_a_device_that_is_not_current(program, cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        x = cupy.ones(100, np.float32)
    z = program.axpy(2.0, x, x)
    assert (z.device.id, cupy.cuda.runtime.getDevice(), z.get().sum()) == (1, 0, 300)


def test_arrays_known_only_by_their_interface(program, cupy, delay):
    x, y = cupy.zeros(32, np.float32), cupy.ones(32, np.float32)
    program.add(x, y)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        x.fill(0)
        foreign = type("Foreign", (), {"__cuda_array_interface__": delay(x).__cuda_array_interface__})()
    program.add(foreign, y)
    assert not theirs.done, "the call synchronised"
    assert_array_equal(x.get(stream=theirs), np.full(32, 2))
