"""Quantised, grouped, masked and scattered work, each beside the kernel that PyTorch has for just that."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bench.workloads import Workload, fn

_GROUP = 128  # 4-bit weights to a scale
_TABLE_ROWS, _BINS = 50257, 256


@dataclass(frozen=True)
class Special(Workload):
    shaped: dict[str, Callable[[np.ndarray], np.ndarray]] = field(default_factory=dict)  # from a random argument

    def arguments(self, **overrides: int) -> list[np.ndarray]:
        named = zip(self.specs(**overrides), super().arguments(**overrides))
        return [self.shaped.get(name, np.asarray)(array).astype(array.dtype) for name, array in named]


def _nibbles(torch: Any, packed: Any) -> Any:
    return torch.stack([packed >> 4, packed & 15], -1).flatten(1)


_repacked: dict[int, tuple[Any, ...]] = {}


def _int4_kernel(torch: Any, x: Any, packed: Any, scale: Any) -> Any:
    """It has a layout of its own, which is made once for each copy of the weights."""
    if id(packed) not in _repacked:
        on_host = functools.partial(torch._convert_weight_to_int4pack_for_cpu, _nibbles(torch, packed).int(), 8)
        weight = torch._convert_weight_to_int4pack(packed, 8) if x.is_cuda else on_host()
        _repacked[id(packed)] = packed, weight, torch.stack([scale.T, torch.zeros_like(scale.T)], -1).contiguous()
    _, weight, scales = _repacked[id(packed)]
    return (torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu)(x, weight, _GROUP, scales)


def _int4_plain(torch: Any, x: Any, packed: Any, scale: Any) -> Any:
    weight = (_nibbles(torch, packed).float() - 8) * scale.repeat_interleave(_GROUP, 1)
    return (x[:, None].float() * weight).sum(-1).to(x.dtype)


def _float8(torch: Any, a: Any, b: Any) -> Any:
    one = torch.ones((), device=a.device)
    return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)


def _masked(torch: Any, q: Any, k: Any, v: Any, document: Any) -> Any:
    return fn(torch).scaled_dot_product_attention(q, k, v, (document[:, None] == document).tril())


def _flex(torch: Any, q: Any, k: Any, v: Any, document: Any) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def sees(b: Any, h: Any, t: Any, u: Any) -> Any:
        return (u <= t) & (document[t] == document[u])

    return flex_attention(q, k, v, block_mask=create_block_mask(sees, None, None, *document.shape * 2, q.device))


_ALL = [
    Special(
        "int8_product",
        "special",
        1,
        "def f(int8(M,K) A, int8(N,K) B) -> (C) { C(m,n) +=! int32(A(m,k)) * int32(B(n,k)) }",
        {"M": 4096, "N": 4096, "K": 4096},
        lambda torch, a, b: torch._int_mm(a, b.T),
        {"M": 256, "N": 1024, "K": 1024},
    ),
    Special(
        "float8_product",
        "special",
        1,
        """def f(float8_e4m3fn(M,K) A, float8_e4m3fn(N,K) B) -> (bfloat16(M,N) C) {
            C(m,n) +=! float(A(m,k)) * float(B(n,k)) }""",
        {"M": 4096, "N": 4096, "K": 4096},
        _float8,
        {"M": 256, "N": 1024, "K": 1024},
    ),
    Special(
        "int4_weights",
        "special",
        2,
        f"""def f(bfloat16(M,K) X, uint8(N,H) W, bfloat16(N,G) scale) -> (bfloat16(M,N) Y) {{
            Y(m,n) +=! X(m,k) * (float(W(n,k / 2) >> (4 - k % 2 * 4) & 15) - 8) * scale(n,k / {_GROUP}) }}""",
        {"M": 1, "N": 14336, "K": 4096, "H": 2048, "G": 4096 // _GROUP},
        _int4_kernel,
        {"N": 4096},
        compiled=_int4_plain,
    ),
    Special(
        "experts",
        "special",
        3,
        "def f(bfloat16(M,K) A, bfloat16(G,K,N) B, int32(G) ends) -> (C) { C = grouped_mm(A, B, ends) }",
        {"M": 16384, "G": 32, "K": 2048, "N": 1024},
        lambda torch, a, b, ends: torch._grouped_mm(a, b, ends),
        {"K": 128, "N": 128},
        shaped={"ends": lambda ends: np.append(np.sort(ends)[1:], 16384)},
    ),
    Special(
        "document_attention",
        "special",
        2,
        """def f(bfloat16(B,H,L,D) Q, bfloat16(B,H,L,D) K, bfloat16(B,H,L,D) V, int32(L) document) -> (O) {
            S(b,h,t,u) +=! float(Q(b,h,t,d)) * K(b,h,u,d)
            S(b,h,t,u) = u <= t && document(t) == document(u) ? S(b,h,t,u) * rsqrt(D) : -inf
            P(b,h,t,d) +=! softmax(S)(b,h,t,u) * V(b,h,u,d)
            O(b,h,t,d) = bfloat16(P(b,h,t,d)) }""",
        {"H": 16, "B": 1, "L": 16384, "D": 64},
        _masked,
        {"H": 8, "L": 2048},
        shaped={"document": np.sort},
        compiled=_flex,
    ),
    Special(
        "histogram",
        "special",
        2,
        f"def f(int32(N) X) -> (int64({_BINS}) count) {{ count(X(n)) += 1 }}",
        {"N": 1 << 26},
        lambda torch, x: torch.histc(x if x.is_cuda else x.float(), _BINS, 0, _BINS).long(),
        {"N": 1 << 22},
        shaped={"X": lambda x: x % _BINS},
    ),
    Special(
        "embedding_gradient",
        "special",
        5,
        f"def f(bfloat16(N,D) G, int64(N) ids) -> (bfloat16({_TABLE_ROWS},D) table) {{ table(ids(n),d) += G(n,d) }}",
        {"V": _TABLE_ROWS, "N": 16384, "D": 1024},
        lambda torch, g, ids: torch.ops.aten.embedding_dense_backward(g, ids, _TABLE_ROWS, -1, False),
        {"N": 2048, "D": 128},
    ),
    Special(
        "conv_channels_first",
        "special",
        3,
        "def f(bfloat16(N,C,H,H) X, bfloat16(C,C,3,3) K, bfloat16(C) c) -> (O) { O = conv2d(X, K, c, padding=1) }",
        {"N": 64, "C": 128, "H": 56},
        lambda torch, x, k, c: fn(torch).conv2d(x, k, c, padding=1),
        {"N": 2, "C": 64},
    ),
    Special(
        "depthwise_conv",
        "special",
        1,
        "def f(float(N,C,H,H) X, float(C,1,7,7) K, float(C) c) -> (O) { O = depthwise_conv2d(X, K, c, padding=3) }",
        {"N": 64, "C": 96, "H": 56},
        lambda torch, x, k, c: fn(torch).conv2d(x, k, c, padding=3, groups=len(c)),
        {"N": 4},
    ),
]
WORKLOADS = {workload.name: workload for workload in _ALL}
