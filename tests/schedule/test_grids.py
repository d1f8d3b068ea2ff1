"""Grids of more blocks than one launch can have."""

import pytest

import tc
from tc.plan import launches_of
from tc.runtime import nvrtc
from tc.schedule.gpu import grids
from tests.agreement import assert_agrees, for_gpu, last_def, random

N = 1 << 22
CASES = {  # the source, shapes that need 2**31 blocks or more, and small ones
    "map": ("def f(float(N) X) -> (O) { O(i,j) = X(i) * X(j) }", [(N,)], [(75,)]),
    "scatter": ("def f(float(N) X) -> (int64(5000) O) { O(int32(X(i) < X(j))) max=! i }", [(N,)], [(75,)]),
    "transpose": ("def f(float(M,N) X) -> (O) { O(i,j) = X(j,i) }", [(N, N)], [(170, 200)]),
    "rows": ("def f(float(M,N) X) -> (O) { O(i) +=! X(i,j) }", [(1 << 35, 4096)], [(53, 900)]),
    "product": ("def f(float(M,K) X) -> (O) { O(i,j) +=! X(i,k) * X(j,k) }", [(4 * N, 64)], [(150, 24)]),
    "in a loop": (
        "def f(float(M,N) X) -> (U) { U = X  for t in 0:3 { U(i,j) = U(i - 1,j) + U(i,j + 1) } }",
        [(N, N)],
        [(400, 410)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_every_grid_can_be_launched(name):
    source, shapes, _ = CASES[name]
    compiled = for_gpu(last_def(source), [tc.Spec(shape, "float32") for shape in shapes])
    assert "slices" in compiled.source
    assert all(launch.grid[0] < 2**31 for launch in launches_of(compiled._plan().launches))
    if nvrtc.available():
        assert nvrtc.cubins(compiled._plan())


@pytest.mark.parametrize("name", CASES)
def test_slices_do_the_work_of_each_block_once(name, monkeypatch, gpu_backend):
    monkeypatch.setattr(grids, "MOST_BLOCKS", 4)
    source, _, shapes = CASES[name]
    function, args = last_def(source), [random(*shape) for shape in shapes]
    assert "slices" in function.compile(*args, backend=gpu_backend).source
    assert_agrees(function, args, gpu_backend)
