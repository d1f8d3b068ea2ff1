"""Choices that keep memory busy, or spare it."""

import pytest

import tc
from tests.agreement import assert_agrees, last_def, random


def test_large_rows_are_prefetched():
    large, small = random(2, 301, 1001), random(30, 1001)
    sources = [tc.stdlib.softmax.compile(x, backend="cpu").source for x in (large, small)]
    assert ["prefetch" in source for source in sources] == [True, False]
    assert_agrees(tc.stdlib.softmax, [large], "cpu")


def test_a_map_in_a_chain_may_run_along_the_axis_that_tasks_share_out():
    function = last_def("""def f(float(M,N) A, float(M,K) B, float(N,K) W) -> (P, R) {
        H(m,n) = tanh(A(m,n))  P(n,k) +=! H(m,n) * B(m,k)  Q(m,n) +=! B(m,k) * W(n,k)  R(m,n) = Q(m,n) * H(m,n) }""")
    args = [random(200, 520), random(200, 48), random(520, 48)]
    assert "through map, contraction" in function.compile(*args, backend="cpu").explain()
    assert_agrees(function, args, "cpu")


@pytest.mark.parametrize("stride", [2, 3])
def test_an_interleaving_map_takes_each_residue_by_itself(stride):
    function = last_def(f"""def f(float(N,D) A, float(N,D) B) -> (Y) {{
        Y(n,i) = i % {stride} == 1 ? A(n,i / {stride}) : B(n,i / {stride}) * i where i in 0:{stride} * D }}""")
    args = [random(9, 37), random(37, 9).T.copy()]
    assert f"along i / {stride}" in function.compile(*args, backend="cpu").explain()
    assert_agrees(function, args, "cpu")
