"""A loop whose points meet only in totals runs as independent tiles."""

import numpy as np
import pytest

import tc
from tc.rewrite import tile_totals
from tests.programs.running import assert_agree

SCAN = """def f(float(B,L,D) u, float(B,L,D) dt, float(D,N) A, float(B,L,N) P) -> (float(B,L,D) Y) {
    h(b,d,n) = 0.0 where b in 0:B, d in 0:D, n in 0:N
    for t in 0:L { h(b,d,n) = exp(-dt(b,t,d) * A(d,n)) * h(b,d,n) + u(b,t,d) * P(b,t,n)  Y(b,t,d) +=! h(b,d,n) } }"""
ENERGY = """def f(float(N) X, float(L) start) -> (energy, U) {{ energy = start  U = X
    for t in 0:L {{ U(i) = cos(U(i))  e +=! U(i) * U(i)  energy(t) += e  {} }} }}"""
RNG = np.random.default_rng(0)


def repeats(function, arguments, backend):
    compiled = function.compile(*arguments, backend=backend)
    for got, wanted in zip(compiled(*arguments), function(*arguments, backend="reference"), strict=True):
        assert_agree(got, wanted, 2e-5, "")
    return "repeated" in compiled.explain()


@pytest.mark.parametrize("largest", [0, 1 << 20])
@pytest.mark.slow
def test_the_gradient_of_a_scan_with_shared_weights(gpu_backend, largest, monkeypatch):
    monkeypatch.setattr(tile_totals, "_LARGEST_COPIED", largest)
    arguments = [RNG.random(s, np.float32) for s in [(2, 40, 256)] * 2 + [(256, 16), (2, 40, 16), (2, 40, 256)]]
    assert not repeats(tc.define(SCAN).f.grad(), arguments, gpu_backend)


@pytest.mark.parametrize(
    ("more", "is_cut"), [("", True), ("U(i) = U(i) / sqrt(e)", False), ("U(i) += energy(0) / N", False)]
)
def test_only_a_total_that_nothing_reads_is_copied(more, is_cut, gpu_backend, monkeypatch):
    f, arguments = tc.define(ENERGY.format(more)).f, [RNG.random(n, np.float32) for n in (1 << 14, 33)]
    assert not repeats(f, arguments, gpu_backend)
    source = f.compile(*arguments, backend="cuda", arch="sm_90").source
    monkeypatch.setenv("TC_DISABLE", "tile_totals")
    assert (source != f.compile(*arguments, backend="cuda", arch="sm_90").source) == is_cut
