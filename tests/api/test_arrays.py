import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tc

SOURCE = """
def double_<T>(T(M, N) X) -> (Y) { Y(m, n) = X(m, n) + X(m, n) }
def flip(float(N) X) -> (A, B) { A(i) = X(N - 1 - i)  B(i) = X(i) + 1 }
def add(inout float(M, N) X, float(M, N) Y) -> () { X(m, n) += Y(m, n) }
def count(int32(N) X) -> (int32(4) H) { H(X(i)) += 1 }
"""


@pytest.fixture(scope="module")
def program():
    return tc.define(SOURCE)


def grid():
    return np.arange(48, dtype=np.float32).reshape(6, 8)


def unaligned(x):
    copy = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def in_records(x):
    records = np.zeros(x.shape, [("value", x.dtype), ("tag", np.uint8)])
    records["value"] = x
    return records["value"]


WRITABLE = {
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-2],
    "misaligned": lambda x: x.ravel()[1:41].reshape(5, 8),
    "unaligned": unaligned,
    "in_records": in_records,
    "swapped": lambda x: x.astype(">f4"),
    "empty": lambda x: x[:0],
}
READ_ONLY = {
    "read_only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "broadcast": lambda x: np.broadcast_to(x[1], (3, 8)),
}


@pytest.mark.parametrize("form", WRITABLE | READ_ONLY)
def test_any_layout_is_read(program, backend, form):
    x = (WRITABLE | READ_ONLY)[form](grid())
    y = program.double_(x, backend=backend)
    assert_array_equal(y, 2 * x)
    assert y.dtype == np.float32
    assert y.flags.c_contiguous
    assert y.flags.writeable


@pytest.mark.parametrize("form", WRITABLE)
def test_any_layout_is_written(program, backend, form):
    x = WRITABLE[form](grid())
    before = np.array(x, np.float32, order="C")
    program.add(x, np.ones_like(before), backend=backend)
    assert_array_equal(x, before + 1)
    assert program.double_(before, outputs=x, backend=backend) is x
    assert_array_equal(x, 2 * before)


def test_strides_are_read_in_place_and_in_the_simulator(program):
    x = grid()[::-1, 1::2]
    (buffer, _) = program.double_.compile(x, backend="cuda", arch="sm_80").plan["buffers"]
    assert (buffer["strides"], buffer["misalignment"]) == ([-8, 2], 4)
    assert_array_equal(program.double_(x, backend="simulator"), 2 * x)


def test_an_output_may_be_an_input_or_interleave_with_another(program, backend):
    x = np.arange(40, dtype=np.float32)
    for a, b in [(np.empty_like(x), np.empty_like(x)), (x, np.empty_like(x)), tuple(np.empty((40, 2), "f4").T)]:
        before = x.copy()
        results = program.flip(x, outputs=[a, b], backend=backend)
        assert results[0] is a
        assert results[1] is b
        assert_array_equal(results, [before[::-1], before + 1])


def test_what_an_output_held_never_matters(program, backend):
    out = np.full(4, 99, np.int32)
    assert_array_equal(program.count(np.int32([0, 2, 2]), outputs=out, backend=backend), [1, 0, 2, 0])


def test_outputs_that_cannot_be_used_are_refused_untouched(program, backend):
    x, room = np.ones(40, np.float32), np.zeros(80, np.float32)
    good = room[:40]
    program.flip(x, outputs=[x.copy(), x.copy()], backend=backend)
    for other, words in [
        (room[36:76], "may not overlap the output for B"),
        (np.frombuffer(bytes(160), np.float32), "read-only"),
        (np.lib.stride_tricks.as_strided(room[50:], (40,), (0,)), "share memory"),
        (np.zeros(41, np.float32), r"must have type float32 and shape \(40,\)"),
        (np.zeros(40), "not float64"),
        ([0.0] * 40, "must be an array"),
    ]:
        with pytest.raises(tc.ArgumentError, match=words):
            program.flip(x, outputs=(good, other), backend=backend)
    with pytest.raises(tc.ArgumentError, match=r"one array for each of its results \(A, B\)"):
        program.flip(x, outputs=good, backend=backend)
    with pytest.raises(tc.ArgumentError, match="takes 1 argument, but got 3"):
        program.flip(x, x.copy(), x.copy(), backend=backend)
    assert not room.any()


def test_an_inout_may_not_overlap_or_be_read_only(program, backend):
    x = grid()
    program.add(x, grid(), backend=backend)
    with pytest.raises(tc.ArgumentError, match="X is written to, so it may not overlap Y"):
        program.add(x, x, backend=backend)
    with pytest.raises(tc.ArgumentError, match="read-only"):
        program.add(READ_ONLY["read_only"](x), x, backend=backend)
    assert_array_equal(x, 2 * grid())
    program.add(x[:, ::2], x[:, 1::2], backend=backend)
    assert_array_equal(x[:, ::2], 2 * (grid()[:, ::2] + grid()[:, 1::2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_in_torch_out(program, backend, dtype):
    x = torch.from_numpy(grid()).to(dtype).t()
    torch.testing.assert_close(program.double_(x, backend=backend), 2 * x)


def test_results_follow_the_first_array_and_outputs_may_be_of_either_library(program, backend):
    x = torch.from_numpy(grid())
    program.add(x, grid(), backend=backend)
    out = np.empty((6, 8), np.float32)
    assert_array_equal(program.double_(x, outputs=out, backend=backend), 4 * grid())
    program.double_(grid(), outputs=x, backend=backend)
    assert_array_equal(x.numpy(), 2 * grid())
    halves = grid().astype(ml_dtypes.bfloat16)
    assert program.double_(halves, outputs=x.bfloat16(), backend=backend)[5, 7] == 94


def test_a_lazily_negated_tensor_keeps_its_sign(program, backend):
    z = torch.complex(torch.zeros(6, 8), torch.ones(6, 8))
    assert [program.double_(x, backend=backend)[0, 0] for x in (z.imag, z.conj().imag)] == [2, -2]


def test_autograd_notices_a_write(program, backend):
    weight, x = torch.ones(6, 8, requires_grad=True), torch.ones(6, 8)
    loss = (weight * x).sum()
    program.add(x, torch.ones(6, 8), backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.no_grad():
        program.add(weight, x, backend=backend)
    assert weight[0, 0] == 3


@pytest.mark.parametrize("make", [lambda x: x.to_sparse(), lambda x: x.to("meta")])
def test_tensors_without_dense_memory_are_refused(program, make):
    with pytest.raises(tc.ArgumentError, match="X must be a dense tensor"):
        program.double_(make(torch.ones(6, 8)))


class ByDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class ByInterface:
    def __init__(self, array):
        self.owner, self.__array_interface__ = array, array.__array_interface__


class ByCopy:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array.copy()


class Standard(ByInterface):
    def __array_namespace__(self):
        return type("Namespace", (), {"asarray": Standard})


@pytest.mark.parametrize("wrap", [ByDlpack, ByInterface])
def test_other_libraries_are_used_in_place(program, backend, wrap):
    x = grid()
    program.add(wrap(x), wrap(grid()), backend=backend)
    assert_array_equal(program.double_(wrap(x.T), backend=backend), 4 * grid().T)
    out = wrap(x)
    assert program.double_(grid() + 1, outputs=out, backend=backend) is out
    assert_array_equal(x, 2 * grid() + 2)


def test_an_array_api_library_gets_its_own_arrays_back(program):
    assert_array_equal(program.double_(Standard(grid())).owner, 2 * grid())


def test_what_may_be_a_copy_is_read_but_not_written(program):
    assert_array_equal(program.double_(ByCopy(grid())), 2 * grid())
    with pytest.raises(tc.ArgumentError, match="read-only"):
        program.add(ByCopy(grid()), grid())
