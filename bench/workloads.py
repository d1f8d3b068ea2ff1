"""The work that speed is measured on: the original paper's benchmarks, and what people run today.

Each is written as a user would, by composing defs. `sizes` is for a GPU, `host` overrides it for a CPU, and
`eager` is the same computation in PyTorch, the baseline for both eager mode and `torch.compile`.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

import tc

DTYPES = {"float": np.float32, "half": np.float16, "bfloat16": ml_dtypes.bfloat16, "int32": np.int32, "int64": np.int64}
DTYPES |= {"int8": np.int8, "uint8": np.uint8, "float8_e4m3fn": ml_dtypes.float8_e4m3fn}

LAYERS = """
def dense<T>(T(B,K) X, T(N,K) W, T(N) c) -> (Y) { Y(b,n) +=! X(b,k) * W(n,k)  Y(b,n) = Y(b,n) + c(n) }
def rect<T>(T(...) X) -> (Y) { Y(...) = fmax(X(...), 0) }
def smooth<T>(T(...) X) -> (Y) { Y(...) = 0.5 * X(...) * (1 + erf(X(...) * 0.7071067811865476)) }
def soft<T>(T(..., N) X) -> (Y) {
    top(...) max=! X(..., n)
    E(..., n) = exp(X(..., n) - top(...))
    total(...) +=! E(..., n)
    Y(..., n) = E(..., n) / total(...)
}
def stats(float(..., K) X) -> (mu, spread) {
    mu(...) +=! X(..., k) / K
    spread(...) +=! (X(..., k) - mu(...)) * (X(..., k) - mu(...)) / K
}
def bag(float(E,D) table, int32(B,L) ids) -> (O) { O(b,d) +=! table(ids(b,l), d) }
def taps(float(C,L) X, float(F,C,2) W, float(F) c, int gap) -> (O) {
    O(f,t) +=! X(k,t) * W(f,k,1) + (t >= gap ? X(k,t - gap) * W(f,k,0) : 0) where t in 0:L
    O(f,t) = O(f,t) + c(f)
}
"""


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str  # "memory", "stencil", "small", "float" or "tensor": what bounds it on a GPU
    launches: int  # the most that it needs
    definition: str  # a def named f; integer tensors hold values below the first size
    sizes: dict[str, int]
    eager: Callable[..., Any]  # (torch, *arguments)
    host: dict[str, int] = field(default_factory=dict)
    multiply_adds: int = 0  # that the mathematics needs
    host_multiply_adds: int = 0
    numpy: Callable[..., Any] | None = None  # another baseline on the CPU
    options: tc.Options | None = None
    compiled: Callable[..., Any] | None = None  # for `torch.compile`, if another spelling suits that better

    @property
    def source(self) -> str:
        return LAYERS + self.definition

    def contenders(self, torch: Any) -> dict[str, Callable[..., Any]]:
        """Functions of PyTorch tensors. `tc` does not wait for bounds checks, which PyTorch does not either."""
        eager = functools.partial(self.eager, torch)
        ours = functools.partial(tc.define(self.source).f, options=self.options, unchecked=True)
        compiled = torch.compile(functools.partial(self.compiled or self.eager, torch), dynamic=False)
        return {"tc": ours, "eager": eager, "compiled": compiled}

    def work(self, device: str) -> int:
        """Multiply-adds at the device's sizes; 0 for a workload that memory or launches bound."""
        return self.multiply_adds if device == "cuda" or not self.host else self.host_multiply_adds

    def specs(self, **overrides: int) -> dict[str, tuple[tuple[int, ...], Any]]:
        """Each parameter's shape and element type."""
        sizes = self.sizes | overrides
        parameters = re.findall(r"(\w+)\(([\w,]+)\) (\w+)", self.definition.split("->")[0])
        return {name: (tuple(int(sizes.get(d, d)) for d in dims.split(",")), DTYPES[t]) for t, dims, name in parameters}

    def arguments(self, **overrides: int) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        limit = next(iter((self.sizes | overrides).values()))
        return [
            rng.integers(0, limit if np.dtype(dtype).itemsize > 1 else 256, shape).astype(dtype)
            if np.dtype(dtype).kind in "iu"
            else rng.standard_normal(shape, np.float32).astype(dtype)
            for shape, dtype in self.specs(**overrides).values()
        ]


def fn(torch: Any) -> Any:
    return torch.nn.functional


def eager_mlp3(torch: Any, x: Any, *weights: Any) -> Any:
    for w, c in zip(weights[::2], weights[1::2]):
        x = fn(torch).linear(x, w, c).relu()
    return x


def eager_wavenet(torch: Any, x: Any, wf: Any, cf: Any, wg: Any, cg: Any, wr: Any, ws: Any) -> Any:
    padded = fn(torch).pad(x, (32, 0))
    z = fn(torch).conv1d(padded, wf, cf, dilation=32).tanh() * fn(torch).conv1d(padded, wg, cg, dilation=32).sigmoid()
    return x + wr @ z, ws @ z


def eager_group_conv(torch: Any, x: Any, k: Any, c: Any) -> Any:
    groups = k.shape[0]
    return fn(torch).conv2d(x.flatten(1, 2), k.flatten(0, 1), c.flatten(), groups=groups).unflatten(1, (groups, -1))


def eager_stencil(torch: Any, u: Any) -> Any:
    c, lo, hi = slice(1, -1), slice(None, -2), slice(2, None)
    return u[lo, c, c] + u[hi, c, c] + u[c, lo, c] + u[c, hi, c] + u[c, c, lo] + u[c, c, hi] - 6 * u[c, c, c]


TMM = "def f({0}(M,K) A, {0}(N,K) B) -> (C) {{ C(m,n) +=! A(m,k) * B(n,k) }}"
GROUP_CONV = """def f(float(N,G,C,H,H) X, float(G,C,C,3,3) K, float(G,C) c) -> (O) {
    O(n,g,m,y,x) +=! X(n,g,k,y + p,x + q) * K(g,m,k,p,q)  O(n,g,m,y,x) = O(n,g,m,y,x) + c(g,m) }"""
GROUP_NORM = """def f(float(N,G,D,S) X, float(G,D) w, float(G,D) c) -> (O) {
    mu(n,g) +=! X(n,g,d,s) / (D * S)
    v(n,g) +=! (X(n,g,d,s) - mu(n,g)) * (X(n,g,d,s) - mu(n,g)) / (D * S)
    O(n,g,d,s) = (X(n,g,d,s) - mu(n,g)) * rsqrt(v(n,g) + 1e-5) * w(g,d) + c(g,d) }"""
SOFTMAX = "def f({0}(N,D) X) -> (O) {{ O = soft(X) }}"


def eager_tmm(torch: Any, a: Any, b: Any) -> Any:
    return a @ b.T


def eager_group_norm(torch: Any, x: Any, w: Any, c: Any) -> Any:
    return fn(torch).group_norm(x.flatten(1, 2), w.shape[0], w.flatten(), c.flatten()).view(x.shape)


PAPER = [
    Workload("tmm_small", "small", 1, TMM.format("float"), {"M": 128, "K": 32, "N": 256}, eager_tmm),
    Workload(
        "tmm_medium",
        "float",
        2,
        TMM.format("float"),
        {"M": 128, "K": 1024, "N": 1024},
        eager_tmm,
        multiply_adds=128 * 1024**2,
    ),
    Workload(
        "tmm_large",
        "float",
        2,
        TMM.format("float"),
        {"M": 128, "K": 4096, "N": 16384},
        eager_tmm,
        {"N": 2048},
        multiply_adds=128 * 4096 * 16384,
        host_multiply_adds=128 * 4096 * 2048,
    ),
    Workload(
        "tbmm",
        "small",
        1,
        "def f(float(B,N,M) X, float(B,K,M) Y) -> (Z) { Z(b,n,k) +=! X(b,n,m) * Y(b,k,m) }",
        {"B": 500, "N": 26, "M": 72, "K": 26},
        lambda torch, x, y: x @ y.mT,
    ),
    Workload(
        "group_conv_4",
        "float",
        1,
        GROUP_CONV,
        {"N": 32, "G": 32, "C": 4, "H": 56},
        eager_group_conv,
        {"N": 8},
        multiply_adds=32 * 32 * 4 * 4 * 9 * 54**2,
        host_multiply_adds=8 * 32 * 4 * 4 * 9 * 54**2,
    ),
    Workload(
        "group_conv_32",
        "float",
        1,
        GROUP_CONV,
        {"N": 32, "G": 32, "C": 32, "H": 7},
        eager_group_conv,
        multiply_adds=32**4 * 9 * 5**2,
    ),
    Workload(
        "two_lookups",
        "small",
        1,
        "def f(float(E,D) S, int32(B,L) i, float(E,D) U, int32(B,L) j) -> (P, Q) { P = bag(S, i)  Q = bag(U, j) }",
        {"E": 100_000, "D": 64, "B": 128, "L": 50},
        lambda torch, s, i, u, j: (
            fn(torch).embedding_bag(i, s, mode="sum"),
            fn(torch).embedding_bag(j, u, mode="sum"),
        ),
    ),
    Workload(
        "mlp1",
        "small",
        2,
        "def f(float(B,K) X, float(N,K) W, float(N) c) -> (O) { O = rect(dense(X, W, c)) }",
        {"B": 128, "K": 2000, "N": 128},
        eager_mlp3,
    ),
    Workload(
        "mlp3",
        "small",
        1,
        """def f(float(B,N) X, float(P,N) W1, float(P) c1, float(Q,P) W2, float(Q) c2, float(R,Q) W3, float(R) c3) -> (O) {
                 O = rect(dense(rect(dense(rect(dense(X, W1, c1)), W2, c2)), W3, c3)) }""",
        {"B": 128, "N": 128, "P": 64, "Q": 32, "R": 2},
        eager_mlp3,
    ),
    Workload(
        "kronecker",
        "float",
        3,
        """def f(float(M,N,N,N) X, float(D,N) A, float(D,N) B, float(D,N) C) -> (Y) {
                 S(m,a,b,z) +=! X(m,a,b,c) * C(z,c)  U(m,a,y,z) +=! S(m,a,b,z) * B(y,b)  Y(m,x,y,z) +=! U(m,a,y,z) * A(x,a) }""",
        {"M": 256, "N": 32, "D": 16},
        lambda torch, x, a, b, c: (a @ (b @ (x @ c.T)).flatten(2)).unflatten(2, (len(b), -1)),
        multiply_adds=256 * 32 * 16 * (32**2 + 32 * 16 + 16**2),
    ),
    Workload(
        "wavenet",
        "small",
        2,
        """def f(float(C,L) X, float(C,C,2) Wf, float(C) cf, float(C,C,2) Wg, float(C) cg, float(C,C) Wr, float(S,C) Ws) -> (R, K) {
                 Z(c,t) = tanh(taps(X, Wf, cf, 32)(c,t)) / (1 + exp(-taps(X, Wg, cg, 32)(c,t)))
                 R = X  R(c,t) += Wr(c,k) * Z(k,t)  K(s,t) +=! Ws(s,k) * Z(k,t) }""",
        {"C": 32, "L": 4000, "S": 256},
        eager_wavenet,
    ),
    Workload(
        "moments",
        "memory",
        1,
        "def f(float(N,K) X) -> (m, v) { m, v = stats(X) }",
        {"N": 1024, "K": 36864},
        lambda torch, x: torch.var_mean(x, 1, correction=0)[::-1],
        {"N": 256},
    ),
    Workload("group_norm_small", "small", 1, GROUP_NORM, {"N": 4, "G": 32, "D": 16, "S": 144}, eager_group_norm),
    Workload(
        "group_norm_large", "memory", 1, GROUP_NORM, {"N": 32, "G": 32, "D": 16, "S": 2304}, eager_group_norm, {"N": 8}
    ),
]

TODAY = [
    Workload(
        "bias_gelu",
        "memory",
        1,
        "def f(float(N,D) X, float(D) c) -> (O) { O(n,d) = smooth(X(n,d) + c(d)) }",
        {"N": 16384, "D": 4096},
        lambda torch, x, c: fn(torch).gelu(x + c),
        {"N": 1024},
    ),
    Workload(
        "softmax",
        "memory",
        1,
        SOFTMAX.format("float"),
        {"N": 65536, "D": 1024},
        lambda torch, x: x.softmax(1),
        {"N": 4096},
    ),
    Workload(
        "softmax_wide",
        "memory",
        1,
        SOFTMAX.format("bfloat16"),
        {"N": 8192, "D": 16384},
        lambda torch, x: x.softmax(1),
        {"N": 256},
    ),
    Workload(
        "residual_layer_norm",
        "memory",
        1,
        """def f(float(N,D) X, float(N,D) R, float(D) w, float(D) c) -> (O) {
                 S(n,d) = X(n,d) + R(n,d)  m, v = stats(S)  O(n,d) = (S(n,d) - m(n)) * rsqrt(v(n) + 1e-5) * w(d) + c(d) }""",
        {"N": 16384, "D": 4096},
        lambda torch, x, r, w, c: fn(torch).layer_norm(x + r, w.shape, w, c),
        {"N": 1024},
    ),
    Workload(
        "cross_entropy",
        "memory",
        1,
        """def f(float(N,V) X, int64(N) y) -> (loss) {
                 m(n) max=! X(n,v)  s(n) +=! exp(X(n,v) - m(n))  loss(n) = log(s(n)) + m(n) - X(n, y(n)) }""",
        {"V": 50257, "N": 4096},
        lambda torch, x, y: fn(torch).cross_entropy(x, y, reduction="none"),
        {"N": 128},
    ),
    Workload(
        "transpose",
        "memory",
        1,
        "def f(float(M,N) X) -> (O) { O(n,m) = X(m,n) }",
        {"M": 8192, "N": 8192},
        lambda torch, x: x.T.contiguous(),
        {"M": 2048, "N": 2048},
    ),
    Workload(
        "column_sum",
        "memory",
        2,
        "def f(float(N,D) X) -> (s) { s(d) +=! X(n,d) }",
        {"N": 65536, "D": 1024},
        lambda torch, x: x.sum(0),
        {"N": 8192},
    ),
    Workload(
        "dot",
        "memory",
        2,
        "def f(float(N) u, float(N) v) -> (s) { s +=! u(i) * v(i) }",
        {"N": 2**26},
        lambda torch, u, v: u @ v,
        {"N": 2**22},
    ),
    Workload(
        "stencil",
        "stencil",
        1,
        """def f(float(N,N,N) U) -> (O) {
                 O(z,y,x) = U(z - 1,y,x) + U(z + 1,y,x) + U(z,y - 1,x) + U(z,y + 1,x) + U(z,y,x - 1) + U(z,y,x + 1) - 6 * U(z,y,x) }""",
        {"N": 386},
        eager_stencil,
        {"N": 130},
    ),
    Workload(
        "sgemm",
        "float",
        1,
        TMM.format("float"),
        {"M": 4096, "K": 4096, "N": 4096},
        eager_tmm,
        {"M": 1024, "K": 1024, "N": 1024},
        multiply_adds=4096**3,
        host_multiply_adds=1024**3,
        numpy=lambda a, b: a @ b.T,
    ),
    Workload(
        "nearest",
        "float",
        2,
        """def f(float(N,D) X, float(C,D) Y) -> (best) {
                 S(n,c) +=! fabs(X(n,d) - Y(c,d))  best(n) min=! S(n,c) }""",
        {"N": 65536, "C": 1024, "D": 64},
        lambda torch, x, y: torch.cdist(x, y, p=1).amin(1),
        {"N": 2048},
        multiply_adds=65536 * 1024 * 64,
        host_multiply_adds=2048 * 1024 * 64,
        compiled=lambda _, x, y: (x[:, None] - y).abs().sum(2).amin(1),
    ),
    Workload(
        "coupled_cluster",
        "float",
        1,
        "def f(float(N,N,N,N) A, float(N,N,N,N) B) -> (O) { O(a,b,c,d,e,g) +=! A(k,d,e,a) * B(c,b,g,k) }",
        {"N": 16},
        lambda torch, a, b: torch.einsum("kdea,cbgk->abcdeg", a, b).contiguous(),
        {"N": 12},
        multiply_adds=16**7,
        host_multiply_adds=12**7,
    ),
    Workload(
        "linear_gelu",
        "tensor",
        1,
        "def f(bfloat16(B,K) X, bfloat16(N,K) W, bfloat16(N) c) -> (O) { O = smooth(dense(X, W, c)) }",
        {"B": 4096, "K": 4096, "N": 4096},
        lambda torch, x, w, c: fn(torch).gelu(fn(torch).linear(x, w, c)),
        {"B": 256, "K": 512, "N": 512},
        multiply_adds=4096**3,
        host_multiply_adds=256 * 512**2,
    ),
    Workload(
        "conv_relu",
        "tensor",
        1,
        """def f(half(N,H,H,C) X, half(C,3,3,C) K) -> (O) {
                 S(n,y,x,m) +=! (r >= 0 && r < H && s >= 0 && s < H) ? X(n,r,s,c) * K(m,p,q,c) : 0
                     where r = y + p - 1, s = x + q - 1, y in 0:H, x in 0:H
                 O = rect(S) }""",
        {"N": 64, "H": 28, "C": 128},
        lambda torch, x, k: (
            fn(torch).conv2d(x.permute(0, 3, 1, 2), k.permute(0, 3, 1, 2), padding=1).relu().permute(0, 2, 3, 1)
        ),
        {"N": 1, "C": 32},
        multiply_adds=64 * 28**2 * 9 * 128**2,
        host_multiply_adds=28**2 * 9 * 32**2,
    ),
    Workload(
        "causal_attention",
        "tensor",
        1,
        """def f(bfloat16(H,L,D) Q, bfloat16(H,L,D) K, bfloat16(H,L,D) V) -> (O) {
                 S(h,t,u) +=! Q(h,t,d) * K(h,u,d)
                 S(h,t,u) = u <= t ? S(h,t,u) * rsqrt(D) : -inf
                 O(h,t,d) +=! soft(S)(h,t,u) * V(h,u,d) }""",
        {"H": 64, "L": 2048, "D": 64},
        lambda torch, q, k, v: fn(torch).scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0],
        {"H": 4, "L": 512},
        multiply_adds=64 * 2048**2 * 64,
        host_multiply_adds=4 * 512**2 * 64,
    ),
]

WORKLOADS = {w.name: w for w in PAPER + TODAY}
