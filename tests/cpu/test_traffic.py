"""Choices that keep memory busy, or spare it."""

import tc
from tests.agreement import assert_agrees, last_def, random


def test_large_rows_are_prefetched():
    large, small = random(2, 301, 1001), random(30, 1001)
    sources = [tc.stdlib.softmax.compile(x, backend="cpu").source for x in (large, small)]
    assert ["prefetch" in source for source in sources] == [True, False]
    assert_agrees(tc.stdlib.softmax, [large], "cpu")


def test_a_map_in_a_chain_may_run_along_the_axis_that_tasks_share_out():
    function = last_def("""def f(float(M,N) A, float(M,K) B) -> (P, Q) {
        H(m,n) = tanh(A(m,n))  P(n,k) +=! H(m,n) * B(m,k)  Q(n,k) +=! H(m,n) * H(m,n) * P(n,k) }""")
    args = [random(200, 520), random(200, 48)]
    assert "through map, contraction" in function.compile(*args, backend="cpu").explain()
    assert_agrees(function, args, "cpu")
