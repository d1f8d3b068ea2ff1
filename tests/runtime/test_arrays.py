import numpy as np
from numpy.lib.stride_tricks import as_strided

from tc.ir.program import Layout
from tc.runtime.arrays import overlap_test
from tc.runtime.libraries import describe, reader


def test_the_quick_address_is_numpys_own():
    base = np.zeros((4, 6), np.float32)
    for view in (base, base[1:, ::-2], np.broadcast_to(base[2, 3:4], (5,)), np.array(1.0), base.view(np.recarray)):
        assert reader(np.ndarray)(view)[1] == view.ctypes.data


def test_layouts():
    base = np.zeros((4, 8), np.float32)
    layouts = [describe(view, "X").layout for view in (base, base[::4], base[:0, 1:], base.T, base[::-1, 1:])]
    assert layouts == [None, None, None, Layout((1, 8)), Layout((-8, 1), 4)]


def test_overlap_agrees_with_listing_the_elements():
    random, base = np.random.default_rng(0), np.arange(200, dtype=np.int32)

    def view():
        rank = random.integers(0, 4)
        return as_strided(
            base[random.integers(90, 110) :], random.integers(0, 4, rank), 4 * random.integers(-6, 7, rank)
        )

    verdicts = set()
    for _ in range(500):
        a, b = view(), view()
        shared, repeated = bool(set(a.flat) & set(b.flat)), len(set(a.flat)) < a.size
        assert overlap_test(describe(a, "a"), describe(b, "b"))(a.ctypes.data, b.ctypes.data) == shared
        assert describe(a, "a").overlaps_itself() == repeated
        verdicts.add((shared, repeated))
    assert len(verdicts) == 4
