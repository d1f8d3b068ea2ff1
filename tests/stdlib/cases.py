"""A call of each def of the library, with the same computation in PyTorch."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F

from tc.reference import philox


@dataclass(frozen=True)
class Floats:
    """A random tensor. In a trial with large or extreme inputs, only those that are `data` change."""

    shape: tuple[int, ...]
    data: bool = True
    prepare: Callable = lambda x: x  # moves it into the def's domain
    inout: bool = False


@dataclass(frozen=True)
class Integers:
    shape: tuple[int, ...]
    below: int
    least: int = 0
    increasing: bool = False


@dataclass(frozen=True)
class Case:
    """`expected` takes the same arguments, in double. It gives the results, and then each `inout` tensor."""

    name: str
    arguments: tuple
    expected: Callable
    named: dict = field(default_factory=dict)
    extreme: bool = False  # it also takes infinities, NaN and the ends of the type's range
    rounds_inside: bool = False  # a 16-bit intermediate is rounded, so the result is not rounded just once
    slack: float = 1  # by how much the problem itself magnifies a rounding error
    gives: str | None = None  # the float type of a result that does not have the input's, and is exact


def X(*shape, **how):
    return Floats(shape, **how)


def W(*shape, **how):
    return Floats(shape, data=False, **how)


def case(name, *arguments, expected=None, extreme=False, rounds_inside=False, slack=1, gives=None, **named):
    """By default it expects what `torch.nn.functional` gives for the same name and arguments."""
    return Case(name, arguments, expected or getattr(F, name), named, extreme, rounds_inside, slack, gives)


def positive(x):
    return x.abs() + 0.5


def dropout(x, seed, p=0.5):
    draws = philox.uniform(np.int64([seed]), *np.indices(x.shape))
    return torch.where(torch.from_numpy(draws >= p), x / (1 - p), 0)


def ascending(x):
    return x.round().sort().values


def stable_sort(x, descending=False):
    return tuple(x.sort(stable=True, descending=bool(descending)))


def topk(x, k, largest=True):
    """PyTorch's own leaves the order of equal elements open."""
    return x.topk(k, largest=bool(largest)).values, stable_sort(x, largest)[1][..., :k]


def gumbel(seed, shape):
    return -torch.from_numpy(philox.uniform(np.int64([seed]), *np.indices(shape))).double().log().neg().log()


def sample_logits(logits, seed, temperature, top_k=0, top_p=1.0):
    """The filters of `transformers`, which remove the least likely tokens."""
    scores = logits / temperature
    order = stable_sort(scores, descending=True)[1].flip(-1)
    ranked = scores.gather(-1, order)
    ranked[..., :-top_k] = -math.inf
    ranked[..., :-1] = ranked.masked_fill(ranked.softmax(-1).cumsum(-1) <= 1 - top_p, -math.inf)[..., :-1]
    return (scores.scatter(-1, order, ranked) + gumbel(seed, scores.shape)).argmax(-1)


def quantized(dtype):
    """By way of the fake quantiser, since PyTorch's quantised tensors are deprecated."""

    def levels(x, scale, zero_point):
        ends = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        snapped = torch.fake_quantize_per_tensor_affine(x.float(), float(scale), int(zero_point), *ends)
        return ((snapped / scale).round() + zero_point).to(dtype)

    return levels


def to_float8(dtype):
    return lambda x, scale=1: (x / scale).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).float()


def by_segments(reduce):
    return lambda x, offsets: torch.stack([reduce(x[lo:hi], 0) for lo, hi in itertools.pairwise(offsets)])


def grouped_mm(a, b, offs):
    rows = torch.arange(len(a))[:, None]
    return sum(((lo <= rows) & (rows < hi)) * (a @ own) for lo, hi, own in zip([0, *offs], offs, b))


def two_layers(activation):
    return lambda x, w1, b1, w2, b2, _: F.linear(activation(F.linear(x, w1, b1)), w2, b2)


def batch_norm_training(x, mean, variance, weight, bias, **named):
    return F.batch_norm(x, mean, variance, weight, bias, training=True, **named), mean, variance


def grouped(x, weight, *rest, **named):
    return F.conv2d(x, weight, *rest, groups=x.shape[-3] // weight.shape[1], **named)


def windows(x, fill, size, stride, padding, dilation):
    span = dilation * (size - 1) + 1
    spans = F.pad(x, (padding,) * 4, value=fill).unfold(-2, span, stride).unfold(-2, span, stride)
    return spans[..., ::dilation, ::dilation]


def attention_from(query, key, value, position):
    seen = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril(position)
    return F.scaled_dot_product_attention(query, key, value, seen)


def rope(x, position=0, base=10000.0):
    length, half = x.shape[-2], x.shape[-1] // 2
    angles = torch.outer(position + torch.arange(length), base ** -(torch.arange(half).double() / half))
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], -1)


def linear_scan(decay, x):
    states = [torch.zeros_like(x[..., 0, :])]
    for a, u in zip(decay.unbind(-2), x.unbind(-2)):
        states.append(a * states[-1] + u)
    return torch.stack(states[1:], -2)


def lstm(x, h, c, *weights):
    y, h, c = torch.lstm(x, (h[None], c[None]), weights, True, 1, 0.0, False, False, False)
    return y, h[0], c[0]


def optimised(kind, param, grad, state, **settings):
    param.grad = grad
    optimiser = kind([param], **settings)
    optimiser.state[param].update(state)
    optimiser.step()
    return param


def sgd_step(param, grad, **settings):
    return optimised(torch.optim.SGD, param, grad, {}, **settings)


def adam_step(param, grad, first, second, step, beta1=0.9, beta2=0.999, **settings):
    state = {"step": torch.tensor(step - 1.0), "exp_avg": first, "exp_avg_sq": second}
    return optimised(torch.optim.Adam, param, grad, state, betas=(beta1, beta2), **settings), first, second


def ordered(x):
    return torch.cat([x[..., :1], x[..., 1:].exp()], -1).cumsum(-1)


def simplex(x):
    """`StickBreakingTransform` clips its shares, so it is wrong for large inputs."""
    odds = x - torch.arange(x.shape[-1], 0, -1).double().log()
    return F.pad(odds.sigmoid(), (0, 1), value=1) * F.pad((-odds).sigmoid().cumprod(-1), (1, 0), value=1)


def simplex_log_jacobian(x):
    odds = x - torch.arange(x.shape[-1], 0, -1).double().log()
    return (F.logsigmoid(odds) + F.logsigmoid(-odds).cumsum(-1)).sum(-1)


def simplex_inverse(y):
    later = torch.stack([y[..., n + 1 :].mean(-1) for n in range(y.shape[-1] - 1)], -1)
    return (y[..., :-1] / later).log()


SDPA = F.scaled_dot_product_attention
ADAM_STATE = (W(5, 7, inout=True), X(5, 7), W(5, 7, inout=True), W(5, 7, inout=True, prepare=positive))

# fmt: off
TOPICS = {
    "activations": [
        case("relu", X(3, 50), extreme=True),
        case("leaky_relu", X(3, 50), extreme=True),
        case("leaky_relu", X(150), negative_slope=0.3),
        case("sigmoid", X(3, 50), extreme=True),
        case("logsigmoid", X(3, 50), extreme=True),
        case("silu", X(3, 50), extreme=True),
        case("gelu", X(3, 50), expected=lambda x: x * torch.special.ndtr(x), extreme=True),
        case("gelu_tanh", X(3, 50), expected=lambda x: F.gelu(x, approximate="tanh"), extreme=True),
        case("softplus", X(3, 50), extreme=True),
        case("softplus", X(150), 2.5, 3.0),
        case("softmax", X(4, 9, 11), expected=lambda x: x.softmax(-1), extreme=True),
        case("log_softmax", X(36, 11), expected=lambda x: x.log_softmax(-1), extreme=True),
    ],
    "algebra": [
        case("add", X(3, 50), X(3, 50), expected=torch.add, extreme=True),
        case("mul", X(3, 50), X(3, 50), expected=torch.mul, extreme=True),
        case("dot", X(9, 21), W(9, 21), expected=torch.linalg.vecdot),
        case("outer", X(7), X(9), expected=torch.outer, extreme=True),
        case("matmul", X(2, 5, 12), W(12, 7), expected=torch.matmul),
        case("matmul", X(12), W(12, 7), expected=torch.matmul),
        case("batch_matmul", X(3, 5, 12), W(3, 12, 7), expected=torch.bmm),
        case("linear", X(2, 5, 12), W(7, 12), W(7)),
        case("transpose", X(2, 5, 7), expected=lambda x: x.mT, extreme=True),
        case("kronecker", X(2, 3), X(4, 5), expected=torch.kron, extreme=True),
        case("mlp", X(5, 6), W(9, 6), W(9), W(4, 9), W(4), "gelu", expected=two_layers(F.gelu), rounds_inside=True),
    ],
    "reductions": [
        case("sum", X(3, 4, 37), expected=lambda x: x.sum(-1)),
        case("mean", X(12, 37), expected=lambda x: x.mean(-1)),
        case("moments", X(12, 37), expected=lambda x: (x.mean(-1), x.var(-1, correction=0))),
        case("logsumexp", X(60, 3), expected=lambda x: x.logsumexp(-1), extreme=True),
        case("argmax", X(60, 5), expected=lambda x: x.argmax(-1), extreme=True),
        case("cumsum", X(2, 3, 11), expected=lambda x: x.cumsum(-1)),
        case("cumsum", X(600), expected=lambda x: x.cumsum(-1)),
        case("cumprod", X(2, 3, 11), expected=lambda x: x.cumprod(-1), slack=4),
        case("cumprod", W(600, prepare=lambda x: 1 + x / 50), expected=lambda x: x.cumprod(-1), slack=10),
        case("logcumsumexp", X(60, 3), expected=lambda x: x.logcumsumexp(-1)),
        case("logcumsumexp", X(600), expected=lambda x: x.logcumsumexp(-1)),
        case("widen", X(3, 50), expected=lambda x: x, extreme=True),
        case("type_as", Integers((3, 5), 100), X(3, 5), expected=torch.Tensor.type_as),
        case("numel", X(3, 5, 2), expected=lambda x: torch.tensor(x.numel())),
    ],
    "segments": [
        case("segment_sum", X(30, 3), Integers((7,), 31), expected=by_segments(torch.sum)),
        case("segment_mean", X(30), Integers((7,), 31, increasing=True), expected=by_segments(torch.mean)),
        case("grouped_mm", X(40, 9), W(3, 9, 10), Integers((3,), 41), expected=grouped_mm),
    ],
    "normalisation": [
        case("layer_norm", X(2, 3, 20), W(20), W(20), expected=lambda x, w, b: F.layer_norm(x, (20,), w, b)),
        case("layer_norm", X(20), W(20), W(20), 0.3, expected=lambda x, *rest: F.layer_norm(x, (20,), *rest)),
        case("rms_norm", X(6, 20), W(20), 1e-6, expected=lambda x, *rest: F.rms_norm(x, (20,), *rest)),
        case("group_norm", X(2, 6, 3, 5), 2, W(6), W(6)),
        case("group_norm", X(3, 12), 3, W(12), W(12), eps=0.1),
        case("batch_norm", X(2, 6, 3, 5), W(6), W(6, prepare=positive), W(6), W(6)),
        case("batch_norm_training", X(4, 6, 5), W(6), W(6, prepare=positive), W(6), W(6), expected=batch_norm_training),
    ],
    "convolution": [
        case("conv1d", X(2, 3, 17), W(4, 3, 3), W(4), stride=2, padding=3, dilation=2),
        case("conv2d", X(3, 6, 7), W(4, 3, 2, 3), W(4)),
        case("conv2d", X(2, 3, 9, 8), W(4, 3, 3, 2), W(4), 2, 1, 3),
        case("group_conv2d", X(2, 6, 7, 6), W(9, 2, 3, 3), W(9), stride=2, padding=1, expected=grouped),
        case("depthwise_conv2d", X(2, 3, 7, 6), W(6, 1, 3, 2), W(6), padding=1, dilation=2, expected=grouped),
        case("windows2d", X(2, 7, 6), 5.0, 2, 3, 1, 2, expected=windows),
        case("max_pool2d", X(2, 3, 7, 9), 2, extreme=True),
        case("max_pool2d", X(3, 9, 8), 3, 2, 1, 2, extreme=True),
        case("avg_pool2d", X(2, 3, 7, 9), 2),
        case("avg_pool2d", X(3, 9, 8), kernel_size=3, stride=2, padding=1),
    ],
    "indexing": [
        case("select0", X(4, 3, 5), 2, expected=lambda x, index: x[index], extreme=True),
        case("narrow0", X(6, 5), 2, 3, expected=lambda x, *rest: x.narrow(0, *rest), extreme=True),
        case("flip", X(3, 5), expected=lambda x: x.flip(-1)),
        case("pad", X(3, 5), 2, 1, expected=lambda x, *counts: F.pad(x, counts), extreme=True),
        case("pad", X(5), -1, 3, 0.1, expected=lambda x, left, right, value: F.pad(x, (left, right), value=value)),
        case("pad2d", X(2, 3, 5), 1, 2, 3, 0, expected=lambda x, *counts: F.pad(x, counts)),
        case("concat", X(3, 5), X(3, 2), expected=lambda *parts: torch.cat(parts, -1), extreme=True),
        case("concat0", X(3, 5), X(4, 5), expected=lambda *parts: torch.cat(parts)),
        case("embedding", Integers((3, 4), 9), X(9, 8), extreme=True),
        case("embedding_bag", Integers((3, 5), 9), X(9, 8)),
        case("embedding_bag_sum", Integers((3, 5), 9), X(9, 8), expected=lambda *a: F.embedding_bag(*a, mode="sum")),
        case("one_hot", Integers((3, 4), 6), num_classes=6),
    ],
    "sequences": [
        case("attention", X(2, 5, 8), W(2, 7, 8), X(2, 7, 6), expected=SDPA, rounds_inside=True, slack=10),
        case("causal_attention", X(2, 7, 8), W(2, 7, 8), X(2, 7, 8), expected=lambda *a: SDPA(*a, is_causal=True),
             rounds_inside=True, slack=10),
        case("causal_attention", X(2, 8), W(9, 8), X(9, 8), 4, expected=attention_from, rounds_inside=True, slack=10),
        case("grouped_query_attention", X(2, 6, 5, 8), W(2, 2, 7, 8), X(2, 2, 7, 4), rounds_inside=True, slack=10,
             expected=lambda *a: SDPA(*a, enable_gqa=True)),
        case("causal_grouped_query_attention", X(4, 7, 8), W(2, 7, 8), X(2, 7, 8), rounds_inside=True, slack=10,
             expected=lambda *a: SDPA(*a, is_causal=True, enable_gqa=True)),
        case("repeat_heads", X(2, 3, 4), 6, expected=lambda x, _: x.repeat_interleave(3, -3), extreme=True),
        case("rope", X(2, 5, 8), expected=rope),
        case("rope", X(5, 6), position=7, base=123.0, expected=rope),
        case("split_heads", X(2, 5, 12), 3, expected=lambda x, n: x.unflatten(-1, (n, -1)).transpose(-2, -3)),
        case("merge_heads", X(2, 3, 5, 4), expected=lambda x: x.transpose(-2, -3).flatten(-2)),
        case("linear_scan", W(2, 9, 5, prepare=torch.sigmoid), X(2, 9, 5), expected=linear_scan),
        case("lstm", X(4, 3, 6), W(3, 5), W(3, 5), W(20, 6), W(20, 5), W(20), W(20), expected=lstm, slack=30),
    ],
    "quantisation": [
        case("quantization_levels", X(40), 0.25, 3, expected=lambda x, *_: (x.float() * 4).round() + 3,
             gives="float32"),
        case("quantize_per_tensor", X(3, 50), 0.0625, -3, expected=quantized(torch.int8)),
        case("quantize_per_tensor_uint8", X(3, 50), 0.3, 128, expected=quantized(torch.uint8)),
        case("quantize_per_channel", X(4, 3, 9), W(4, prepare=positive), Integers((4,), 9),
             expected=lambda *a: torch.stack(list(map(quantized(torch.int8), *a)))),
        case("quantize_float8_e4m3fn", X(3, 50), 0.25, expected=to_float8(torch.float8_e4m3fn), gives="float8_e4m3fn",
             extreme=True),
        case("quantize_float8_e5m2", X(3, 50), expected=to_float8(torch.float8_e5m2), gives="float8_e5m2",
             extreme=True),
        case("dequantize", Integers((3, 9), 128, -128), 0.3, 5, gives="float32",
             expected=lambda q, scale, zero: (q - zero).float() * scale),
        case("dequantize_per_channel", Integers((4, 9), 128, -128), W(4, prepare=positive), Integers((4,), 9),
             expected=lambda q, scales, zeros: (q - zeros[:, None]) * scales[:, None].float(), gives="float32"),
        case("fake_quantize_per_tensor_affine", X(3, 50), 0.125, 2, -8, 7,
             expected=lambda x, *rest: torch.fake_quantize_per_tensor_affine(x.float(), *rest).double()),
    ],
    "random": [
        case("dropout", X(3, 50), 7, expected=dropout, extreme=True),
        case("dropout", X(2, 3, 8), 7, p=0.25, expected=dropout),
        case("dropout", X(9), 7, p=1.0, expected=lambda x, _, p: F.dropout(x, p)),
        case("dropout", X(9), 7, training=0, expected=lambda x, _, training: F.dropout(x, training=False)),
    ],
    "sorting": [
        case("descending_keys", X(3, 20), expected=torch.neg),
        case("argsort", X(3, 20), expected=lambda x: x.argsort(stable=True), extreme=True),
        case("sort", X(2, 3, 40), descending=1, expected=stable_sort, extreme=True),
        case("sort", X(3, 20), expected=stable_sort, extreme=True),
        case("topk", X(40), 5, largest=0, expected=topk, extreme=True),
        case("topk", X(3, 50), 4, expected=topk, extreme=True),
        case("bucketize", X(3, 20), W(9, prepare=ascending), expected=torch.bucketize, extreme=True),
        case("searchsorted", W(3, 8, prepare=ascending), X(3, 20, prepare=torch.round), right=1, extreme=True,
             expected=lambda *a, right: torch.searchsorted(*a, right=True)),
    ],
    "sampling": [
        case("categorical", X(20, 9), 7, 0.5, expected=sample_logits),
        case("sample_logits", X(20, 9), 7, 2.0, 5, 0.75, expected=sample_logits),
        case("multinomial", X(20, 9, prepare=positive), 3, 7,
             expected=lambda w, n, seed: (w.log() + gumbel(seed, w.shape)).topk(n).indices),
    ],
    "losses": [
        case("mse_loss", X(3, 4, 5), X(3, 4, 5)),
        case("cross_entropies", X(12, 7), Integers((12,), 7), expected=lambda *a: F.cross_entropy(*a, reduction="none"),
             extreme=True),
        case("cross_entropy", X(12, 7), Integers((12,), 7)),
        case("masked_cross_entropy", X(12, 3), Integers((12,), 3, -1), ignore_index=-1, expected=F.cross_entropy),
        case("cosine_similarity", X(9, 13), X(9, 13)),
        case("pairwise_distances", X(2, 5, 13), X(2, 6, 13), expected=torch.cdist),
        case("sgd_step", W(5, 7, inout=True), X(5, 7), expected=sgd_step),
        case("sgd_step", W(35, inout=True), X(35), lr=0.1, weight_decay=0.01, expected=sgd_step),
        case("adam_step", *ADAM_STATE, 1, expected=adam_step),
        case("adam_step", *ADAM_STATE, 7, lr=0.1, beta1=0.8, beta2=0.9, eps=0.01, weight_decay=0.1, expected=adam_step),
    ],
    "constraints": [
        case("lower_bound", X(3, 20), 1.5, expected=lambda x, lower: lower + x.exp(), extreme=True),
        case("lower_bound_log_jacobian", X(3, 20), 1.5, expected=lambda x, lower: x, extreme=True),
        case("lower_bound_inverse", X(3, 20, prepare=positive), -1.5, expected=lambda y, lower: (y - lower).log()),
        case("interval", X(3, 20), -1.0, 3.0, expected=lambda x, a, b: a + (b - a) * x.sigmoid(), extreme=True),
        case("interval_log_jacobian", X(3, 20), -1.0, 3.0, extreme=True,
             expected=lambda x, a, b: math.log(b - a) - x.abs() - 2 * (-x.abs()).exp().log1p()),
        case("interval_inverse", X(3, 20, prepare=torch.sigmoid), expected=torch.logit),
        case("ordered", X(4, 6, prepare=lambda x: x.clamp(max=80)), expected=ordered),
        case("ordered_log_jacobian", X(9, 6), expected=lambda x: x[..., 1:].sum(-1)),
        case("ordered_inverse", X(4, 6, prepare=lambda x: x.sort().values),
             expected=lambda y: torch.cat([y[..., :1], y.diff().log()], -1)),
        case("simplex", X(4, 6), expected=simplex, slack=10),
        case("simplex_log_jacobian", X(9, 6), expected=simplex_log_jacobian),
        case("simplex_inverse", X(4, 6, prepare=lambda x: F.normalize(positive(x), 1, -1)), expected=simplex_inverse),
    ],
}
# fmt: on
CASES = [one for topic in TOPICS.values() for one in topic]
