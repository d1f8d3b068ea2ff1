"""Programs whose largest tensor need never exist. Their peak memory matters as much as their time."""

from typing import Any

from bench.training import Training
from bench.workloads import Workload, fn


def _kernel_sum(torch: Any, x: Any, y: Any, b: Any) -> Any:
    return torch.cdist(x, y).square().neg().exp() @ b


_ALL = [
    Workload(
        "kernel_sum",
        "streaming",
        2,
        """def f(float(N,D) X, float(N,D) Y, float(N) b) -> (a) {
            R(i,j) +=! (X(i,d) - Y(j,d)) * (X(i,d) - Y(j,d))
            a(i) +=! exp(-R(i,j)) * b(j) }""",
        {"N": 32768, "D": 3},
        _kernel_sum,
        {"N": 4096},
        compiled=lambda _, x, y, b: ((x[:, None] - y).square().sum(2).neg().exp() * b).sum(1),
    ),
    Training(
        "train_attention",
        "streaming",
        5,
        """def f(float(B,H,L,D) Q, float(B,H,L,D) K, float(B,H,L,D) V, float(B,H,L,D) G) -> (O) {
            S(b,h,t,u) +=! Q(b,h,t,d) * K(b,h,u,d)
            S(b,h,t,u) = u <= t ? S(b,h,t,u) * rsqrt(D) : -inf
            O(b,h,t,d) +=! softmax(S)(b,h,t,u) * V(b,h,u,d) }""",
        {"B": 1, "H": 32, "L": 4096, "D": 64},
        lambda torch, q, k, v, _: fn(torch).scaled_dot_product_attention(q, k, v, is_causal=True),
        {"H": 4, "L": 2048},
    ),
    Training(
        "train_linear_loss",
        "streaming",
        8,
        """def f(float(V,D) W, float(N,D) X, int64(N) y, float(N) G) -> (O) {
            S(n,v) +=! X(n,d) * W(v,d) * rsqrt(D)
            O = cross_entropies(S, y) }""",
        {"V": 50257, "N": 8192, "D": 768},
        lambda torch, w, x, y, _: fn(torch).cross_entropy(x / x.shape[1] ** 0.5 @ w.T, y, reduction="none"),
        {"N": 2048, "D": 64},
    ),
]
WORKLOADS = {workload.name: workload for workload in _ALL}
