"""Attention, contractions with a reducing epilogue, and chains of small reductions: simulated, and on a GPU."""

import random

import numpy as np
import pytest

import tc

ATTENTION = """def f<T>(T(H,L,D) Q, T(G,U,D) K, T(G,U,E) V {extra}) -> (O) {{
    S(h,t,u) +=! Q(h,t,d) * K(h / (H / G),u,d)
    S(h,t,u) = {score}
    O(h,t,e) +=! softmax(S)(h,t,u) * V(h / (H / G),u,e)
}}"""
SCALED = "S(h,t,u) * rsqrt(D)"


def attention(score, extra=""):
    return ATTENTION.format(score=score, extra=extra)


def operands(draw, element, queries, keys, depth, width, heads=1, groups=1):
    shapes = (heads, queries, depth), (groups, keys, depth), (groups, keys, width)
    return [draw(element, *shape) for shape in shapes]


def is_one_kernel(executable, mapping):
    return len(executable.plan["launches"]) == 1 and executable.scratch_bytes == 0 and mapping in executable.source


@pytest.mark.parametrize(
    ("element", "sizes", "score"),
    [
        ("float", (70, 70, 20, 12), f"u <= t ? {SCALED} : -inf"),
        ("half", (40, 100, 32, 40, 4, 2), f"tanh({SCALED}) - abs(t - u) * 0.01 * h"),
        ("bfloat16", (150, 150, 64, 64), f"{SCALED} + (u > t || t - u >= 40 ? -inf : 0)"),
    ],
)
def test_attention_is_one_kernel(element, sizes, score, draw, agree):
    executable = agree(attention(score), *operands(draw, element, *sizes))
    assert is_one_kernel(executable, "attention streamed")
    assert ("skipping masked tiles" in executable.source) == ("inf" in score)
    assert ("mma.sync on" in executable.source) == (element != "float")


def random_chain(seed):
    """Source, the type and shape of each argument, and options."""
    rng = random.Random(seed)
    element = rng.choice(["float", "half", "bfloat16", "float", "half", "double"])
    sizes = {"h": 2, "t": rng.choice([3, 17, 48, 100]), "u": rng.choice([9, 40, 64, 131])}
    sizes |= {"d": rng.choice([5, 16, 24, 40]), "e": rng.choice([3, 16, 20, 80])}
    q, k, v, o = ("h," + ",".join(rng.sample(pair, 2)) for pair in ("td", "ud", "ue", "te"))
    mask = rng.choice(["true", "u <= t", "u + 20 >= t && u < t + 5", "t / 8 == u / 8 || u < 2", "c(u) > -1", "u < 33"])
    score = rng.choice(["S(h,t,u) / 8", "tanh(S(h,t,u)) + c(u)", "0.1 * S(h,t,u) - 0.01 * t * h"])
    weights = f"W(h,t,u) = {mask} ? {score} : -inf"
    body = rng.choice(
        [
            f"{weights}  O({o}) +=! softmax(W)(h,t,u) * V({v})",
            f"{weights}  O({o}) +=! softmax(W)(h,t,u) * c(u) * V({v})  O({o}) = O({o}) + t",
            f"{weights}  m(h,t) max=! W(h,t,u)  z(h,t) +=! exp(W(h,t,u) - m(h,t))  O(h,t) = m(h,t) + log(z(h,t))",
            f"{weights}  O(h,t) max=! W(h,t,u)",
            f"W(h,t,u) = {mask} ? {score} : 0  O({o}) +=! W(h,t,u) * V({v})",
        ]
    )
    tensors = {"Q": q.split(","), "K": k.split(","), "V": v.split(","), "c": ["u"]}
    parameters = ", ".join(f"{element}({','.join(axes).upper()}) {name}" for name, axes in tensors.items())
    source = f"def f({parameters}) -> (O) {{ S(h,t,u) +=! Q({q}) * K({k})  {body} }}"
    options = rng.choice([{}, {"tile": (32, 16, 16)}, {"tile": (16, 32, 16), "stages": 3}, {"stages": 1}])
    return source, [(element, *(sizes[axis] for axis in axes)) for axes in tensors.values()], options


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(n, marks=pytest.mark.slow) for n in range(5, 120))])
def test_random_chains_agree_with_the_reference(seed, draw, agree):
    source, arguments, options = random_chain(seed)
    agree(source, *(draw(*argument) for argument in arguments), **options)


def test_masked_tiles_are_never_read(draw, gpu_backend):
    q, k, v = operands(draw, "half", 32, 200, 16, 16)
    f = tc.define(attention(f"u < length ? {SCALED} : -inf", ", int length")).f
    want = f(q, k, v, 50, backend="reference")
    v[:, 64:] = np.nan
    got = f(q, k, v, 50, backend=gpu_backend, options=tc.Options(tile=(32, 32, 16)))
    np.testing.assert_allclose(got, want, atol=4e-3, equal_nan=False)


def test_rows_that_start_with_or_are_all_minus_infinity(draw, agree):
    bias = np.zeros((24, 90), np.float32)
    bias[::2, :70] = -np.inf
    bias[5] = -np.inf
    source = attention("S(h,t,u) + bias(t,u)", ", float(L,U) bias")
    executable = agree(source, *operands(draw, "float", 24, 90, 8, 8), bias, tile=(32, 32, 8))
    assert is_one_kernel(executable, "attention streamed")


def test_attention_that_divides_last_and_returns_its_statistics(draw, agree):
    source = """def f(float(L,D) Q, float(U,D) K, float(U,D) V) -> (O, lse) {
        S(t,u) +=! Q(t,d) * K(u,d)
        top(t) max=! S(t,u)
        total(t) +=! exp(S(t,u) - top(t))
        O(t,d) +=! exp(S(t,u) - top(t)) * V(u,d)
        O(t,d) = O(t,d) / total(t)
        lse(t) = top(t) + log(total(t))
    }"""
    assert is_one_kernel(agree(source, *(draw("float", n, 8) for n in (35, 50, 50))), "attention streamed")


@pytest.mark.parametrize(("depth", "options"), [(13, {}), (300, {"tile": (32, 16, 16)})])
def test_nearest_neighbours_store_no_distances(depth, options, draw, agree):
    source = """def f(float(N,D) X, float(C,D) Y) -> (best, which) {
        S(n,c) +=! fabs(X(n,d) - Y(c,d))
        best(n) min=! S(n,c)
        which(n) argmin=! S(n,c)
    }"""
    y = draw("float", 45, depth)
    y[40] = y[3]  # a tie goes to the first
    assert is_one_kernel(agree(source, draw("float", 70, depth), y, **options), "reduced contraction")


def test_two_layers_in_sixteen_bits_pass_through_registers(draw, agree):
    source = """def f(half(B,K) X, half(N,K) U, half(N) c, half(M,N) V) -> (O) {
        H(b,n) +=! X(b,k) * U(n,k)
        H(b,n) = fmax(H(b,n) + c(n), 0)
        O(b,m) +=! H(b,n) * V(m,n)
    }"""
    args = draw("half", 50, 32), draw("half", 72, 32), draw("half", 72), draw("half", 24, 72)
    assert is_one_kernel(agree(source, *args), "two products streamed")


@pytest.mark.parametrize("rows", [5, 531])
def test_a_block_owns_its_rows_of_a_small_perceptron(rows, draw, agree):
    source = """def f(float(B,N) X, float(P,N) U, float(P,Q) V, float(R,Q) W) -> (H, O) {
        H(b,p) +=! X(b,n) * U(p,n)
        H(b,p) = fmax(H(b,p), 0)
        G(b,q) +=! H(b,p) * V(p,q)
        O(b,r) +=! tanh(G(b,q)) * W(r,q)
    }"""
    args = draw("float", rows, 36), draw("float", 21, 36), draw("float", 21, 12) / 8, draw("float", 3, 12)
    assert is_one_kernel(agree(source, *args), "a block owns")


def test_a_decoding_step_reads_its_cache_only_up_to_the_position(draw, gpu_backend):
    f = tc.define("""def f(float(H,D) q, float(H,L,D) K, float(H,L,D) V, int position) -> (O) {
        S(h,u) +=! q(h,d) * K(h,u,d)
        top(h) max=! S(h,u) where u in 0:position + 1
        total(h) +=! exp(S(h,u) - top(h)) where u in 0:position + 1
        O(h,d) +=! exp(S(h,u) - top(h)) / total(h) * V(h,u,d) where u in 0:position + 1
    }""").f
    q, k, v = draw("float", 3, 16), draw("float", 3, 300, 16), draw("float", 3, 300, 16)
    executable = f.compile(q, k, v, 0, backend=gpu_backend)
    assert len(executable.plan["launches"]) == 1
    for position in (299, 70, 0, -1):
        k[:, position + 1 :] = v[:, position + 1 :] = np.nan
        want = f(q, k, v, position, backend="reference")
        np.testing.assert_allclose(executable(q, k, v, position), want, atol=1e-5, equal_nan=False)
    with pytest.raises(tc.BoundsError):
        executable(q, k, v, 300)


@pytest.mark.parametrize("element", ["float", "half"])
def test_a_masked_decoding_step_stops_at_the_position_too(element, draw, gpu_backend):
    f = tc.define(attention(f"u <= position + t ? {SCALED} : -inf", ", int position")).f
    q, k, v = operands(draw, element, 2, 256, 64, 24, 4, 2)
    executable = f.compile(q, k, v, 0, backend=gpu_backend)
    assert is_one_kernel(executable, "a block owns")
    wanted = {position: f(q, k, v, position, backend="reference") for position in (999, 130, 0, -1)}
    for position, want in wanted.items():
        v[:, position + 2 :] = np.nan
        np.testing.assert_allclose(executable(q, k, v, position), want, atol=4e-3 if element == "half" else 1e-5)


@pytest.mark.parametrize("size", [1, 30000])
def test_sixteen_bit_attention_takes_very_large_scores(size, draw, gpu_backend):
    q, k, v = operands(draw, "bfloat16", 16, 80, 16, 16)
    q, k = (x * np.asarray(size, x.dtype) for x in (q, k))
    bias = np.where(np.arange(80) < 48, np.finfo(np.float32).min, 0).astype(np.float32)
    f = tc.define(attention("S(h,t,u) / sqrt(D) + bias(u)", ", float(U) bias")).f
    got = f(q, k, v, bias, backend=gpu_backend, options=tc.Options(tile=(16, 16, 16)))
    want = f(*(x.astype(np.float32) for x in (q, k, v)), bias, backend="reference")
    np.testing.assert_allclose(got.astype(np.float32), want, atol=3e-2, equal_nan=False)


def test_large_layers_are_left_apart():
    source = "def f(float(B,K) X, float(K,K) U, float(K,K) V) -> (O) { O = matmul(relu(matmul(X, U)), V) }"
    for rows in (1, 2048):
        specs = [tc.Spec((n, 2048), "float32") for n in (rows, 2048, 2048)]
        executable = tc.define(source).f.compile(*specs, backend="cuda", arch="sm_90")
        assert "a block owns" not in executable.source
        assert len(executable.plan["launches"]) >= 2


SPELLED = """def f<T>(T(L,D) Q, T(U,D) K, T(U,D) V) -> (O, m) {{
    S(t,u) +=! Q(t,d) * K(u,d)
    m(t) max=! {top}
    z(t) +=! {weight}
    O(t,e) +=! {term}
}}"""


def guarded_twice(live, is_factor=True):
    weight = "exp(S(t,u) * 0.25 - m(t))"
    term = f"({live} ? {weight} : 0) / z(t) * V(u,e)" if is_factor else f"{live} ? {weight} / z(t) * V(u,e) : 0"
    return SPELLED.format(top=f"{live} ? S(t,u) * 0.25 : -inf", weight=f"{live} ? {weight} : 0", term=term)


def sharpened(weight):
    return SPELLED.format(top="S(t,u)", weight=weight, term=f"{weight} / z(t) * V(u,e)")


@pytest.mark.parametrize(
    ("element", "source"),
    [
        ("half", guarded_twice("u <= t")),
        ("float", guarded_twice("u <= t && t - u < 9", is_factor=False)),
        ("half", sharpened("exp((S(t,u) - m(t)) / sqrt(D))")),
        ("float", sharpened("exp2(0.3 * (S(t,u) - m(t)))")),
        ("float", guarded_twice("u < t", is_factor=False)),
    ],
    ids=["guarded factor", "guarded term", "scaled late", "base 2", "an empty row"],
)
def test_other_spellings_of_a_softmax_are_streamed(element, source, draw, agree):
    executable = agree(source, draw(element, 40, 16), draw(element, 150, 16), draw(element, 150, 16))
    assert is_one_kernel(executable, "attention streamed")


def test_what_only_looks_like_a_softmax_is_not_streamed(draw, agree):
    source = sharpened("exp(-0.1 * (S(t,u) - m(t)))")
    executable = agree(source, draw("float", 16, 8), draw("float", 40, 8), draw("float", 40, 8))
    assert "attention streamed" not in executable.source


def test_computed_weights_are_rounded_for_a_second_product(draw, agree):
    source = """def f(half(L,D) Q, half(L,D) K, half(L,D) V) -> (O) {
        S(t,u) +=! Q(t,d) * K(u,d)
        O(t,e) +=! (u <= t ? fmax(S(t,u), 0) / L : 0) * V(u,e)
    }"""
    executable = agree(source, *(draw("half", 70, 16) for _ in range(3)))
    assert is_one_kernel(executable, "two products streamed") and "mma.sync" in executable.source
