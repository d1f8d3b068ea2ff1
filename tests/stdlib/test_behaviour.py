"""What random inputs do not reach: cancellation, long axes, defaults, refusals, Jacobians, and how the defs fuse."""

import re

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tc
from docs import generate_stdlib

lib = tc.stdlib


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def test_the_reference_page_is_current():
    written = generate_stdlib.PAGE.read_text(encoding="utf-8")
    assert written == generate_stdlib.page(), "run: python -m docs.generate_stdlib"
    assert all(f"### {name}\n" in written and lib[name].__doc__ for name in lib)


def test_variance_survives_a_large_offset():
    x = normal(4, 1000) + 10_000
    np.testing.assert_allclose(lib.moments(x)[1], x.astype(np.float64).var(-1), rtol=1e-4)


def test_half_statistics_do_not_overflow():
    x, ones = (normal(3, 500) * 10_000).astype(np.float16), np.ones(500, np.float16)
    wide = torch.from_numpy(x).double()
    np.testing.assert_allclose(lib.layer_norm(x, ones, ones), F.layer_norm(wide, (500,)) + 1, atol=3e-3)
    np.testing.assert_allclose(lib.rms_norm(x, ones), F.rms_norm(wide, (500,)), atol=3e-3)
    np.testing.assert_allclose(lib.mean(np.abs(x)), wide.abs().mean(-1), rtol=1e-3)


def test_a_small_eps_is_not_rounded_to_half():
    x, ones = np.full((2, 8), 3, np.float16), np.ones(8, np.float16)
    np.testing.assert_array_equal(lib.layer_norm(x, ones, ones, 1e-12, backend="reference"), np.ones((2, 8)))
    np.testing.assert_array_equal(lib.cosine_similarity(x, 0 * x, backend="reference"), [0, 0])


@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 3e-4), (torch.float32, 3e-4), (torch.float64, 1e-8)])
def test_the_default_eps_of_rms_norm_follows_the_type(dtype, size):
    x, ones = torch.tensor([size, -2 * size], dtype=dtype), torch.ones(2, dtype=dtype)
    torch.testing.assert_close(lib.rms_norm(x, ones, backend="reference"), F.rms_norm(x, (2,), ones))


@pytest.mark.parametrize("backend", ["reference", "cpu", "simulator"])
def test_masked_logits(backend):
    x = np.array([[-np.inf, 0, 0], [-np.inf] * 3, [1e30, -1e30, 1e30], [np.inf, 0, -np.inf]], np.float32)
    for name in ("softmax", "log_softmax", "logsumexp"):
        expected = getattr(torch.from_numpy(x), name)(-1)
        np.testing.assert_allclose(lib[name](x, backend=backend), expected, rtol=1e-6)


def test_tails_keep_their_relative_accuracy():
    x = np.array([-80, -30, -10], np.float32)
    small = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(lib.sigmoid(x), small / (1 + small), rtol=1e-6)
    np.testing.assert_allclose(lib.softplus(x), np.log1p(small), rtol=1e-6)
    np.testing.assert_allclose(lib.logsigmoid(-x), -np.log1p(small), rtol=1e-6)


def test_near_points_far_from_the_origin():
    x = normal(6, 4) + 10_000
    exact = x.astype(np.float64)
    np.testing.assert_allclose(lib.pairwise_distances(x, x), np.linalg.norm(exact[:, None] - exact, axis=-1), rtol=1e-6)


def test_a_long_running_sum_does_not_drift():
    x = np.full(2_000_003, 0.1, np.float32)
    np.testing.assert_allclose(lib.cumsum(x), x.cumsum(dtype=np.float64), rtol=2e-5)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.int64])
def test_sums_of_integers_do_not_wrap(dtype):
    x = np.full((2, 300), 100, dtype)
    np.testing.assert_array_equal(lib.sum(x, backend="reference"), x.sum(-1))
    np.testing.assert_array_equal(lib.cumsum(x, backend="reference"), x.cumsum(-1))


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float32])
def test_padding_never_wins_a_pool(dtype):
    x = np.full((1, 3, 3), -100, dtype)
    np.testing.assert_array_equal(lib.max_pool2d(x, 3, 1, 1, backend="reference"), x, strict=True)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_empty_inputs(shape):
    x = np.zeros(shape, np.float32)
    for name in ("softmax", "log_softmax", "logsumexp", "sum", "mean", "cumsum"):
        np.testing.assert_array_equal(lib[name](x, backend="reference"), getattr(torch.from_numpy(x), name)(-1).numpy())


@pytest.mark.parametrize("name", ["lower_bound", "interval", "ordered", "simplex"])
def test_a_transform_agrees_with_its_inverse_and_its_jacobian(name):
    bounds = {"lower_bound": (2.0,), "interval": (-1.0, 3.0)}.get(name, ())
    x, nudges = normal(5, dtype=np.float64), 1e-6 * np.eye(5)

    def call(suffix, value):
        return lib[name + suffix](value, *bounds, backend="reference")

    np.testing.assert_allclose(call("_inverse", call("", x)), x, atol=1e-12)
    jacobian = (call("", x + nudges) - call("", x - nudges))[:, :5] / 2e-6
    np.testing.assert_allclose(call("_log_jacobian", x).sum(), np.linalg.slogdet(jacobian)[1], atol=1e-7)


def test_simplex_is_stick_breaking():
    x, transform = torch.from_numpy(normal(3, 5, dtype=np.float64)), torch.distributions.StickBreakingTransform()
    torch.testing.assert_close(lib.simplex(x, backend="reference"), transform(x))


@pytest.mark.parametrize("target", [2, np.array(2)])
def test_cross_entropy_of_one_row(target):
    x = normal(5)
    expected = F.cross_entropy(torch.from_numpy(x), torch.tensor(2))
    np.testing.assert_allclose(lib.cross_entropy(x, target, backend="reference"), expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["softmax", "cumsum", "ordered", "rope"])
def test_takes_a_labelled_argument(name):
    program = tc.define(f"def f(float(M, N) A) -> (O) {{ O(j, i) = {name}(A(i, j)) }}")
    x = normal(3, 4)
    np.testing.assert_array_equal(program.f(x, backend="reference"), lib[name](x, backend="reference").T)


def test_mlp_takes_a_built_in():
    x, w1, b1, w2, b2 = normal(3, 4), normal(5, 4), normal(5), normal(2, 5), normal(2)
    result = lib.mlp(x, w1, b1, w2, b2, "tanh", backend="reference")
    np.testing.assert_allclose(result, np.tanh(x @ w1.T + b1) @ w2.T + b2, atol=1e-5)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("bad", [-1, 4])
def test_an_index_out_of_range_is_an_error(bad, backend):
    table, ids = normal(4, 4), np.array([0, 1, bad, 2])
    for name, *arguments in [
        ("embedding", ids, table),
        ("embedding_bag", ids, table),
        ("one_hot", ids, 4),
        ("cross_entropy", table, ids),
        ("select0", table, bad),
        ("narrow0", table, bad, 1),
    ]:
        with pytest.raises(tc.BoundsError):
            lib[name](*arguments, backend=backend)


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("conv2d", (normal(3, 4, 4), normal(2, 3, 5, 5), normal(2)), "spare_rows >= 0"),
        ("conv1d", (normal(3, 9), normal(2, 3, 3), normal(2), 0), "stride > 0"),
        ("group_conv2d", (normal(6, 4, 4), normal(4, 2, 1, 1), normal(4)), "G \\* F == M"),
        ("group_norm", (normal(2, 6), 4, normal(6), normal(6)), "C % num_groups == 0"),
        ("split_heads", (normal(2, 6), 4), "D % num_heads == 0"),
        ("rope", (normal(2, 5),), "D % 2 == 0"),
        ("max_pool2d", (normal(2, 5), 3), "span <="),
        ("mean", (np.arange(4),), "cast"),
        ("mse_loss", (np.arange(4), np.arange(4)), "cast"),
    ],
)
def test_refusals(name, arguments, words):
    with pytest.raises(tc.CompileError, match=words):
        lib[name](*arguments, backend="reference")


def spec(*shape, dtype=np.float32):
    return tc.Spec(shape, dtype)


ROWS, ROW, IMAGES = spec(4096, 512), spec(512), spec(32, 64, 28, 28)
HEADS = spec(32, 512, 64, dtype=ml_dtypes.bfloat16)
ONE_KERNEL = {
    "gelu_tanh": (ROWS,),
    "softplus": (ROWS,),
    "softmax": (ROWS,),
    "log_softmax": (ROWS,),
    "logsumexp": (ROWS,),
    "moments": (ROWS,),
    "layer_norm": (ROWS, ROW, ROW),
    "rms_norm": (ROWS, ROW),
    "group_norm": (IMAGES, 8, spec(64), spec(64)),
    "batch_norm": (IMAGES, *[spec(64)] * 4),
    "linear": (ROWS, spec(512, 512), ROW),
    "kronecker": (spec(32, 32), spec(32, 32)),
    "conv2d": (IMAGES, spec(64, 64, 3, 3), spec(64), 1, 1),
    "group_conv2d": (IMAGES, spec(64, 16, 3, 3), spec(64), 1, 1),
    "depthwise_conv2d": (IMAGES, spec(64, 1, 3, 3), spec(64), 1, 1),
    "max_pool2d": (IMAGES, 3, 2, 1),
    "avg_pool2d": (IMAGES, 2),
    "pad2d": (IMAGES, 1, 1, 2, 2),
    "embedding_bag": (spec(4096, 20, dtype=np.int64), ROWS),
    "one_hot": (spec(4096, dtype=np.int64), 100),
    "cross_entropies": (ROWS, spec(4096, dtype=np.int64)),
    "cosine_similarity": (ROWS, ROWS),
    "attention": (HEADS, HEADS, HEADS),
    "causal_attention": (HEADS, HEADS, HEADS),
    "adam_step": (ROWS, ROWS, ROWS, ROWS, 3, 0.01),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_is_one_launch_with_no_scratch(name):
    compiled = lib[name].compile(*ONE_KERNEL[name], backend="cuda", arch="sm_90")
    assert (len(compiled.plan["launches"]), compiled.scratch_bytes) == (1, 0), compiled.explain()


@pytest.mark.parametrize("element", ["half", "bfloat16"])
@pytest.mark.parametrize(
    ("call", "setting"),
    [
        ("rope(X, 3, s)", 100_000.0),
        ("layer_norm(X, W, W, s)", 1e-9),
        ("rms_norm(X, W, eps=s)", 1e-9),
        ("cosine_similarity(X, X, s)", 1e-9),
        ("leaky_relu(X, s)", 70_000.0),
        ("softplus(X, s)", 70_000.0),
        ("interval_inverse(X, -s, s)", 70_000.0),
        ("X  sgd_step(Y, X, s)", 70_000.0),
        ("X  A = X  B = mul(X, X)  adam_step(Y, X, A, B, 1, lr=1.0, eps=s)", 1e-9),
    ],
)
def test_a_float_setting_is_not_narrowed_to_the_tensors_type(call, setting, element):
    dtype = np.float16 if element == "half" else ml_dtypes.bfloat16
    x, w = (normal(4, 8) * 1e-3).astype(dtype), np.ones(8, dtype)
    head = f"def f({element}(L, D) X, {element}(D) W, float s) -> (Y)"
    passed = tc.define(f"{head} {{ Y = {call} }}").f(x, w, setting, backend="reference")
    written = re.sub(r"\bs\b", repr(setting), call)
    assert passed.dtype == dtype
    assert passed.tobytes() == tc.define(f"{head} {{ Y = {written} }}").f(x, w, 0.0, backend="reference").tobytes()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_setting_may_be_a_float_array_beside_half_tensors(backend):
    x = normal(4, 8, dtype=np.float16)
    wanted = lib.rope(x.astype(np.float64), 3, 100_000.0, backend="reference")
    np.testing.assert_allclose(lib.rope(x, 3, np.array(100_000, np.float32), backend=backend), wanted, atol=2e-3)
    assert lib.rope(x, 3, np.array(1000, np.float16), backend=backend).dtype == np.float16


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        ("rope(X, 0, double(theta))", r"cast it with `float\(\.\.\.\)`"),
        ("scale(X, theta)", r"declare the parameter `float`.*65504"),
    ],
)
def test_no_error_advises_a_cast_that_would_overflow(call, advice):
    scale = "def scale<T>(T(L, D) X, T by) -> (Y) { Y(l, d) = X(l, d) * by }"
    with pytest.raises(tc.CompileError, match=advice):
        tc.define(f"{scale} def f(half(L, D) X, float theta) -> (Y) {{ Y = {call} }}")
