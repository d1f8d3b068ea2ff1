"""Contractions through the tiled mapping, in the simulator and on a GPU."""

import random

import numpy as np
import pytest

import tc
from tc.runtime import nvrtc

MATMUL = "def f<T>(T(M,K) A, T(N,K) B) -> (C) { C(m,n) +=! A(m,k) * B(n,k) }"


def random_contraction(seed):
    """Source, the type and shape of each argument, and options."""
    rng = random.Random(seed)
    element = ["float", "half", "bfloat16", "float", "half", "double", "int32"][seed % 7]
    even = rng.random() < 0.5  # sizes that allow vectors, or not
    one, two = ((24, 40, 72, 136), ((3, 8), (5, 16))) if even else ((9, 33, 67, 130), ((3, 5), (7, 6)))
    sizes = {"b": 2} if rng.random() < 0.3 else {}
    groups = [list(sizes)]
    for names in ("mi", "nj", "kl"):
        lengths = rng.choice(two) if rng.random() < 0.3 else [rng.choice(one)]
        sizes |= dict(zip(names, lengths))
        groups.append(list(names[: len(lengths)]))
    batch, rows, columns, depth = groups

    def laid_out(*parts):
        axes = [axis for part in rng.sample(parts, len(parts)) for axis in part]
        return rng.sample(axes, len(axes)) if rng.random() < 0.25 else axes

    a, b, o = batch + laid_out(rows, depth), batch + laid_out(columns, depth), batch + laid_out(rows, columns)
    left, right, out = (f"{name}({','.join(axes)})" for name, axes in zip("ABO", (a, b, o)))
    left = rng.choice([left, left, f"max({left}, 0)", f"(k <= m ? {left} : 0)", f"{left} * 3"])
    epilogue = rng.choice(["", f"{out} = max({out} + c(n), 0)", f"{out} = m == n ? c(n) : {out}"])
    tensors = {"A": a, "B": b, "c": ["n"]}
    parameters = ", ".join(f"{element}({','.join(axes).upper().replace('B', 'S')}) {t}" for t, axes in tensors.items())
    source = f"def f({parameters}) -> (O) {{ {out} +=! {left} * {right}  {epilogue} }}"
    options = rng.choice(
        [{}, {}, {"split": 2}, {"tile": (64, 64, 32)}, {"threads": 64}, {"stages": rng.choice([1, 3])}]
    )
    return source, [(element, *(sizes[axis] for axis in axes)) for axes in tensors.values()], options


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 200))])
def test_random_contractions_agree_with_the_reference(seed, draw, agree):
    source, arguments, options = random_contraction(seed)
    executable = agree(source, *(draw(*argument) for argument in arguments), **options)
    assert "contraction in tiles" in executable.source


@pytest.mark.slow
@pytest.mark.parametrize("seed", [n for n in range(200) if n % 7 in (1, 2, 4)])  # those of 16 bits
def test_random_contractions_agree_under_wgmma(seed, draw, agree):
    source, arguments, options = random_contraction(seed)
    agree(source, *(draw(*argument) for argument in arguments), wgmma=True, **options)


@pytest.mark.parametrize(("left", "right"), [("m,k", "k,n"), ("k,m", "n,k")])
def test_tf32_is_used_only_when_asked_for(left, right, draw, agree):
    source = f"def f(float(P,P) A, float(P,P) B) -> (O) {{ O(m,n) +=! A({left}) * B({right}) }}"
    a, b = draw("float", 72, 72), draw("float", 72, 72)
    assert "mma.sync on tf32" in agree(source, a, b, tf32=True, tolerance=2e-3).source
    assert "mma.sync" not in tc.define(source).f.compile(a, b, backend="cuda", arch="sm_90").source


@pytest.mark.parametrize(("element", "on_matrix_units"), [("half", True), ("bfloat16", False)])
def test_sm_75(element, on_matrix_units, draw, agree):
    executable = agree(MATMUL, draw(element, 40, 72), draw(element, 48, 72), arch="sm_75")
    assert ("mma.sync on" in executable.source) == on_matrix_units
    assert "by cp.async" not in executable.source


def test_a_float_operand_is_not_rounded_to_meet_a_half(draw, agree):
    source = "def f(float(M,K) A, half(N,K) B) -> (C) { C(m,n) +=! A(m,k) * B(n,k) }"
    agree(source, draw("float", 24, 40) * 1e6, draw("half", 16, 40))


@pytest.mark.parametrize("split", [None, 3])
def test_a_ragged_depth_contributes_the_identity(split, draw, agree):
    source = "def f(float(M,K) A, float(K,N) B) -> (O) { O(m,n) min=! A(m,k) + B(k,n) }"
    a, b = np.abs(draw("float", 19, 75)) + 1, np.abs(draw("float", 75, 21)) + 1
    assert "contraction in tiles" in agree(source, a, b, split=split).source


@pytest.mark.parametrize(("element", "image"), [("half", "n,r,s,c"), ("float", "n,c,r,s")])
def test_a_padded_strided_convolution_stores_no_patches(element, image, draw, agree):
    sizes = {"n": 2, "r": 9, "s": 9, "c": 8}
    weights = image.replace("n", "m").replace("r", "p").replace("s", "q")
    source = f"""def f({element}(D0,D1,D2,D3) X, {element}(E0,E1,E2,E3) W) -> (O) {{
        O(n,y,x,m) +=! (r >= 0 && r < 9 && s >= 0 && s < 9) ? X({image}) * W({weights}) : 0
            where r = 2 * y + p - 1, s = 2 * x + q - 1, y in 0:5, x in 0:5
    }}"""
    sizes |= {"m": 24, "p": 3, "q": 3}
    executable = agree(source, *(draw(element, *(sizes[a] for a in axes.split(","))) for axes in (image, weights)))
    assert "contraction in tiles" in executable.source
    assert executable.scratch_bytes == 0


def test_a_guard_on_one_operand_still_protects_the_other(draw, agree):
    source = """def f(float(M,M) A, float(M,N) B) -> (O) {
        O(m,n) +=! k < m ? A(m,k) * B(k + 1,n) : 0 where k in 0:M, m in 0:M, n in 0:N
    }"""
    assert "contraction in tiles" in agree(source, draw("float", 16, 16), draw("float", 16, 12)).source


def test_gathered_rows_are_checked_and_padding_is_not(draw, agree):
    source = "def f(half(E,K) X, int32(M) ids, half(N,K) W) -> (O) { O(m,n) +=! X(ids(m) - 1,k) * W(n,k) }"
    x, ids, w = draw("half", 7, 40), np.arange(21, dtype=np.int32) % 7 + 1, draw("half", 24, 40)
    executable = agree(source, x, ids, w)
    assert "by cp.async" in executable.source
    ids[20] = 8
    with pytest.raises(tc.BoundsError, match="subscript is 7"):
        executable(x, ids, w)


def test_siblings_share_a_kernel(draw, agree):
    source = """def f(half(M,K) X, half(N,K) U, half(N,K) V) -> (O) {
        G(m,n) +=! X(m,k) * U(n,k)
        H(m,n) +=! X(m,k) * V(n,k) / K
        O(m,n) = tanh(G(m,n)) * H(m,n)
    }"""
    executable = agree(source, draw("half", 40, 48), draw("half", 56, 48), draw("half", 56, 48))
    assert len(executable.plan["launches"]) == 1


def test_a_sum_of_several_products_updates_in_place(draw, gpu_backend):
    f = tc.define("""def f(inout float(F,L) O, float(C,L) X, float(F,C,2) W) -> () {
        O(f,t) += X(k,t) * W(f,k,1) - (t >= 3 ? X(k,t - 3) * W(f,k,0) : 0) where t in 0:L
    }""").f
    got, x, w = draw("float", 12, 50), draw("float", 10, 50), draw("float", 12, 10, 2)
    want = got.copy()
    f(got, x, w, backend=gpu_backend)
    f(want, x, w, backend="reference")
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


def test_views_that_are_reversed_or_misaligned(draw, agree):
    agree(MATMUL, draw("half", 40, 65)[:, 1:], draw("half", 24, 64)[::-1, ::-1])


def test_every_tile_of_a_ragged_band_is_computed(draw, agree):
    agree(MATMUL, draw("float", 85, 4), draw("float", 77, 4), tile=(8, 8, 4))


def plan_of(element, m, k, n, **options):
    specs = tc.Spec((m, k), element), tc.Spec((n, k), element)
    return tc.define(MATMUL).f.compile(*specs, backend="cuda", arch="sm_90", options=tc.Options(**options)).plan


@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (128, 1024, 1024), (32, 8192, 512), (64, 1 << 17, 64)])
@pytest.mark.parametrize("element", ["float32", "float16"])
def test_the_device_is_filled(element, shape):
    assert plan_of(element, *shape)["launches"][0]["grid"][0] >= 120


def test_options_are_honoured():
    first, _ = plan_of("float32", 256, 512, 192, tile=(64, 96, 8), threads=128, stages=3, split=4)["launches"]
    assert (first["grid"][0], first["block"][0]) == (4 * 2 * 4, 128)
    assert first["shared_bytes"] >= 3 * 8 * (64 + 96) * 4


@pytest.mark.parametrize(
    ("element", "options", "reason"),
    [
        ("float16", {"tile": (24, 64, 32)}, "cannot be cut evenly"),
        ("float16", {"tile": (64, 64, 24)}, "multiple of 16"),
        ("float16", {"tile": (128, 128, 256), "stages": 4}, "bytes of shared memory"),
        ("float32", {"tile": (256, 256, 8), "threads": 128}, "registers"),
    ],
)
def test_impossible_options_say_why(element, options, reason):
    with pytest.raises(tc.ArgumentError, match=reason):
        plan_of(element, 1024, 1024, 1024, **options)


def test_a_difference_is_taken_before_it_is_summed(draw, agree):
    source = "def f(float(M,K) A, float(N,K) B) -> (O) { O(m,n) +=! A(m,k) - B(n,k) }"
    agree(source, draw("float", 16, 40) + 1e6, draw("float", 16, 40) + 1e6)


@pytest.mark.parametrize("element", ["float", "half"])
def test_a_few_rows_share_one_read_of_a_large_matrix(element, draw, agree):
    source = "def f<T>(T(M,K) A, T(N,K) B) -> (O) { O(m,n) +=! A(m,k) * B(n,k) }"
    assert "contraction in tiles" in agree(source, draw(element, 3, 520), draw(element, 515, 520)).source


def test_many_parts_are_added_in_one_launch():
    assert len(plan_of("float32", 64, 1 << 18, 64)["launches"]) == 2


@pytest.mark.parametrize(
    ("element", "rows", "depth", "columns"),
    [("bfloat16", 1024, 2048, 2048), ("bfloat16", 2048, 2048, 2048), ("float32", 2000, 777, 3000)],
)
def test_tiles_near_the_register_limit_do_not_spill(element, rows, depth, columns):
    if not nvrtc.available():
        pytest.skip("NVRTC is not installed")
    source = """def f<T>(T(M,K) X, T(N,K) W, T(N) c) -> (O) {
        S(m,n) +=! X(m,k) * W(n,k)  O(m,n) = gelu(S(m,n) + c(n)) }"""
    specs = [tc.Spec(shape, element) for shape in ((rows, depth), (columns, depth), (columns,))]
    executable = tc.define(source).f.compile(*specs, backend="cuda", arch="sm_90")
    assert [cubin.usage.spill_bytes for cubin in nvrtc.cubins(executable._plan()).values()] == [0]
