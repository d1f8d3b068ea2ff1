"""Contractions under `Options(wgmma=True)`: which path each takes, and that its values are exact."""

import random

import numpy as np
import pytest

import tc
from tc.ir.dtypes import BF16, F16
from tc.runtime import cuda, nvrtc

WGMMA = tc.Options(wgmma=True)
TMA, BOTH, COPIES, FALLBACK = "by TMA in", "by TMA and cp.async in", "by cp.async in", "mma.sync"

LINEAR = "def f<T>(T(M,K) A, T(N,K) B) -> (O) { O(m,n) +=! A(m,k) * B(n,k) }"
CONVOLUTION = """def f<T>(T(N,H,W,C) X, T(M,3,3,C) K) -> (O) {
    S(n,y,x,m) +=! (r >= 0 && r < H && s >= 0 && s < W) ? X(n,r,s,c) * K(m,p,q,c) : 0
        where r = y + p - 1, s = x + q - 1, y in 0:H, x in 0:W
    O = relu(S) }"""


def small_integers(shapes, dtype=F16, seed=0):
    """Their sums of products are exact in any order."""
    rng = np.random.default_rng(seed)
    return [rng.integers(-2, 3, shape).astype(dtype.numpy) if isinstance(shape, tuple) else shape for shape in shapes]


@pytest.fixture
def check(gpu_backend):
    if gpu_backend == "cuda" and cuda.target(None).arch != "sm_90":
        pytest.skip("needs sm_90")

    def run(source, arguments, path, options=WGMMA, tolerance=0):
        f = tc.define(source).f
        executable = f.compile(*arguments, backend=gpu_backend, options=options)
        assert path in executable.explain()
        got, expected = executable(*arguments), f(*arguments, backend="reference")
        np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol=tolerance, atol=tolerance)
        return executable

    return run


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("left", ["m,k", "k,m"])
@pytest.mark.parametrize("right", ["n,k", "k,n"])
def test_either_major_order_with_ragged_tiles(left, right, dtype, check):
    sizes = {"m": 136, "n": 200, "k": 328}
    heads = [f"T({axes.upper()}) {name}" for name, axes in (("A", left), ("B", right))]
    source = f"def f<T>({', '.join(heads)}) -> (O) {{ O(m,n) +=! A({left}) * B({right}) }}"
    shapes = [tuple(sizes[axis] for axis in axes.split(",")) for axes in (left, right)]
    tile = (128, 256, 64) if dtype is F16 else (64, 128, 128)
    check(source, small_integers(shapes, dtype), TMA, tc.Options(wgmma=True, tile=tile, split=1))


@pytest.mark.parametrize("stages, split", [(1, 1), (2, 1), (3, 2), (5, 1), (None, 4)])
def test_stages_and_splits(stages, split, check):
    options = tc.Options(wgmma=True, stages=stages, split=split)
    check(LINEAR, small_integers([(70, 456), (72, 456)]), TMA, options)
    # Two unequal parts of a filter meet inside a tile, where TMA cannot stop.
    check(
        CONVOLUTION, small_integers([(1, 9, 8, 48), (40, 3, 3, 48)]), BOTH if split != 2 else "by cp.async in", options
    )


CASES = {
    "batched": (
        "def f<T>(T(B,M,H,K) Q, T(B,N,G,K) R) -> (O) { O(b,h,m,n) +=! Q(b,m,h,k) * R(b,n,h / 2,k) where h in 0:H }",
        [(2, 70, 4, 64), (2, 48, 2, 64)],
        TMA,
    ),
    "two depth axes": (
        "def f<T>(T(P,M,K) A, T(N,P,K) B) -> (O) { O(m,n) +=! A(p,m,k) * B(n,p,k) }",
        [(3, 72, 64), (80, 3, 64)],
        TMA,
    ),
    "a depth that no box fits": (
        "def f<T>(T(P,M,K) A, T(P,N,K) B) -> (O) { O(m,n) +=! A(p,m,k) * B(p,n,k) }",
        [(5, 72, 40), (5, 80, 40)],
        COPIES,
    ),
    "a window of the operands": (
        "def f<T>(T(M,K) A, T(N,K) B) -> (O) { O(m,n) +=! A(m + 3, k + 8) * B(n,k) where k in 0:72 }",
        [(80, 96), (64, 96)],
        TMA,
    ),
    "gathered rows": (
        "def f<T>(T(M,K) A, int32(R) I, T(N,K) B) -> (O) { O(r,n) +=! A(I(r),k) * B(n,k) }",
        [(30, 128), np.arange(90, dtype=np.int32) * 7 % 30, (64, 128)],
        BOTH,
    ),
    "siblings and an epilogue": (
        """def f<T>(T(M,K) X, T(N,K) U, T(N,K) V, T(N) c) -> (O) {
            G(m,n) +=! X(m,k) * U(n,k)
            H(m,n) +=! X(m,k) * V(n,k)
            O(m,n) = max(G(m,n), 0) * H(m,n) + c(n) }""",
        [(130, 136), (136, 136), (136, 136), (136,)],
        TMA,
    ),
    "a computed operand": (LINEAR.replace("A(m,k)", "T(max(A(m,k), 0))"), [(64, 64), (64, 64)], FALLBACK),
    "rows that are not aligned": (LINEAR, [(64, 67), (64, 67)], FALLBACK),
    "mostly padding": (LINEAR, [(16, 32), (32, 32)], FALLBACK),
}


@pytest.mark.parametrize("name", CASES)
def test_each_operand_takes_the_best_path_that_it_can(name, check):
    source, shapes, path = CASES[name]
    check(source, small_integers(shapes), path)


def test_views(check):
    a, b = small_integers([(140, 144), (80, 136)])
    check(LINEAR, [a[::2, 8:], b], TMA)
    check(LINEAR, [a[::-1, 8:], b], BOTH)
    check(LINEAR, [a[:, 1:-7], b], FALLBACK)


def random_product(seed):
    """Every axis is a multiple of 8, so that operands move in chunks however they are laid out."""
    rng = random.Random(seed)
    groups = [{"b": 2} if rng.random() < 0.4 else {}]
    for names in ("mi", "nj", "kl"):
        lengths = rng.choice([(48,), (72,), (136,), (264,), (3, 64), (2, 128), (5, 24)])
        groups.append(dict(zip(names, lengths)))
    sizes = {axis: length for group in groups for axis, length in group.items()}

    def laid_out(*sides):
        *outer, last = [list(groups[side]) for side in rng.sample(sides, 2)]
        others = [*groups[0], *outer[0], *last[:-1]]
        return [*(rng.sample(others, len(others)) if rng.random() < 0.3 else others), last[-1]]

    a, b, o = laid_out(1, 3), laid_out(2, 3), laid_out(1, 2)
    heads = [f"T({','.join(f'D{axis}' for axis in axes)}) {name}" for name, axes in (("A", a), ("B", b))]
    left, right, out = (f"{name}({','.join(axes)})" for name, axes in zip("ABO", (a, b, o)))
    epilogue = rng.choice(["", f"{out} = max({out}, n - m)"])
    source = f"def f<T>({', '.join(heads)}) -> (O) {{ {out} +=! {left} * {right}  {epilogue} }}"
    tile = rng.choice([None, None, (64, 256, 64), (128, 64, 128), (128, 128, 64), (128, 256, 64)])
    options = tc.Options(wgmma=True, tile=tile, split=rng.choice([None, 1, 2]), stages=rng.choice([None, 1, 2, 3]))
    shapes = [tuple(sizes[axis] for axis in axes) for axes in (a, b)]
    return source, small_integers(shapes, rng.choice([F16, BF16]), seed), options


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 100))])
def test_random_layouts(seed, check):
    source, arguments, options = random_product(seed)
    check(source, arguments, "by wgmma", options)


ATTENTION = """def f<T>(T(H,L,D) Q, T(H,U,D) K, T(H,{values}) V) -> (O) {{
    S(h,t,u) +=! Q(h,t,d) * K(h,u,d)
    S(h,t,u) = u <= t ? S(h,t,u) * rsqrt(D) : -inf
    O(h,t,e) +=! softmax(S)(h,t,u) * V(h,{at}) }}"""


@pytest.mark.parametrize(
    "dtype, queries, keys, depth, width, at, settings",
    [
        (BF16, 200, 200, 64, 64, "u,e", {}),
        (F16, 260, 150, 128, 128, "u,e", {"tile": (128, 128, 64)}),
        (F16, 70, 136, 40, 96, "e,u", {"stages": 3}),
        (F16, 130, 70, 67, 35, "u,e", {"stages": 1}),
    ],
)
def test_attention(dtype, queries, keys, depth, width, at, settings, check):
    shapes = (2, queries, depth), (2, keys, depth), (2, keys, width) if at == "u,e" else (2, width, keys)
    arguments = [np.random.default_rng(n).normal(size=shape).astype(dtype.numpy) for n, shape in enumerate(shapes)]
    options, source = tc.Options(wgmma=True, **settings), ATTENTION.format(values=at.upper(), at=at)
    executable = check(source, arguments, "by wgmma", options, tolerance=4e-3 if dtype is F16 else 3e-2)
    assert len(executable.plan["launches"]) == 1


def test_only_sm_90_takes_it_and_only_when_asked():
    f, specs = tc.define(LINEAR).f, [tc.Spec((4096, 4096), "float16")] * 2
    for arch, options, built in [("sm_90", WGMMA, "sm_90a"), ("sm_90", None, "sm_90"), ("sm_80", WGMMA, "sm_80")]:
        executable = f.compile(*specs, backend="simulator", arch=arch, options=options)
        assert executable.plan["arch"] == built
        assert ("wgmma" in executable.source) == (built == "sm_90a")


@pytest.mark.skipif(not nvrtc.available(), reason="no NVRTC")
@pytest.mark.parametrize(
    "source, shapes", [(LINEAR, [(4096, 4096)] * 2), (CONVOLUTION, [(8, 28, 28, 64), (256, 3, 3, 64)])]
)
def test_a_block_starts_with_the_registers_that_its_warpgroups_trade(source, shapes):
    """With fewer, a consumer's claim would wait for ever."""
    options, specs = tc.Options(wgmma=True, tile=(128, 256, 64), split=1), [tc.Spec(s, "float16") for s in shapes]
    executable = tc.define(source).f.compile(*specs, backend="cuda", arch="sm_90", options=options)
    (cubin,) = nvrtc.cubins(executable._plan()).values()
    assert "tc_grow_registers<2" in executable.source
    assert (cubin.usage.registers, cubin.usage.spill_bytes) == (168, 0)


TRIANGLE = "def f<T>(T(M,K) A, T(N,K) B) -> (O) { O(m,n) +=! n <= m ? A(m,k) * B(n,k) : 0 }"


@pytest.mark.parametrize(
    ("source", "shapes", "path", "stages"),
    [
        (LINEAR, [(1100, 136), (1000, 136)], TMA, None),
        pytest.param(LINEAR, [(1100, 64), (1000, 64)], TMA, 1, marks=pytest.mark.slow),
        pytest.param(TRIANGLE, [(1100, 200), (1100, 200)], TMA, 3, marks=pytest.mark.slow),
        pytest.param(CONVOLUTION, [(5, 44, 44, 8), (72, 3, 3, 8)], "cp.async in", None, marks=pytest.mark.slow),
    ],
)
def test_a_block_takes_tile_after_tile(source, shapes, path, stages, check):
    executable = check(source, small_integers(shapes), path, tc.Options(wgmma=True, tile=(64, 64, 64), stages=stages))
    assert "for (int job" in executable.source


@pytest.mark.parametrize(
    "body", ["attention(Q, K, V)", pytest.param("causal_attention(Q, K, V)", marks=pytest.mark.slow)]
)
def test_a_softmax_runs_beside_the_previous_product(body, check):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, 384, 64)).astype(np.float16) for _ in range(3))
    v[0, 0, 0] = np.inf  # which a product with the zeros before the first tile must not meet
    source = f"def f<T>(T(H,L,D) Q, T(H,L,D) K, T(H,L,D) V) -> (O) {{ O = {body} }}"
    check(source, [q, k, v], "with each softmax beside a product", tolerance=4e-3)


@pytest.mark.parametrize(
    "result, columns, stages, is_turned",
    [
        ("half", 136, 4, True),
        ("half", 132, 4, True),
        ("float", 136, 4, True),
        ("int8", 144, 4, True),
        ("half", 130, 4, False),
        ("half", 136, 7, False),
    ],
)
def test_results_leave_through_shared_memory(result, columns, stages, is_turned, check):
    """A row whose masked part is infinite is repaired by the lanes that hold it after the turn."""
    source = f"""def f(half(M,K) A, half(N,K) B, half(N) c) -> (O) {{
        S(m,n) +=! k <= m + 300 ? float(A(m,k)) * B(n,k) : 0  O(m,n) = {result}(min(max(S(m,n) + c(n), -99), 99)) }}"""
    a, b, c = small_integers([(75, 512), (columns, 512), (columns,)])
    b[5, 340] = np.inf
    a[:, 340] = 1
    options = tc.Options(wgmma=True, tile=(128, 128, 64), stages=stages, split=1)
    assert ("patches" in check(source, [a, b, c], "wgmma", options).source) == is_turned
