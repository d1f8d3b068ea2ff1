"""`database[name]["lang"]`: the old layers, with their parameters, results and constants; and the standard library."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from tc import sema

# `<name>` marks a constant, which becomes `{name}` once the def's own braces have been doubled for `str.format`.
_LAYERS = """
def abs(float(R, C) X) -> (Y) { Y(r, c) = fabs(X(r, c)) }
def avgpool(float(B, C, H, W) X) -> (Y) {
    Y(b, c, y, x) +=! X(b, c, <sH> * y + p, <sW> * x + q) where p in 0:<kH>, q in 0:<kW>
    Y(b, c, y, x) = Y(b, c, y, x) / (<kH> * <kW>)
}
def batchnorm(float(B, C, H, W) X, float(C) old_mean, float(C) old_variance)
    -> (Y, new_mean, factor, average, centred, squares, spread, normalised) {
    average(c) +=! X(b, c, y, x) / (B * H * W)
    new_mean(c) = <momentum> * average(c) + (1 - <momentum>) * old_mean(c)
    centred(b, c, y, x) = X(b, c, y, x) - new_mean(c)
    squares = mul(centred, centred)
    spread(c) +=! squares(b, c, y, x) / (B * H * W)
    spread(c) = spread(c) + <eps>
    factor(c) = rsqrt(<momentum> * spread(c) + (1 - <momentum>) * old_variance(c))
    Y(b, c, y, x) = factor(c) * centred(b, c, y, x)
    normalised = Y
}
def cast(float(R, C) X) -> (Y) { Y(r, c) = int32(X(r, c) + <constant>) }
def concat(float(R, C) A, float(R, C) B) -> (Y) { Y(c, side, r) = side > 0 ? B(r, c) : A(r, c) where side in 0:2 }
def convolution(float(B, C, H, W) X, float(M, C, P, Q) weight, float(M) bias) -> (Y) { Y = conv2d(X, weight, bias) }
def convolution_strided(float(B, C, H, W) X, float(M, C, P, Q) weight, float(M) bias) -> (Y) {
    S(b, m, y, x) +=! weight(m, c, p, q) * X(b, c, <sh> * y + p, <sw> * x + q)
    Y(b, m, y, x) = S(b, m, y, x) + bias(m)
}
def copy(float(<dimParams>) source) -> (copied) { copied(<dimIndices>) = source(<dimIndices>) }
def copy2D(float(R, C) X) -> (Y) { Y = X }
def cosine(float(N) X) -> (Y) { Y(n) = cos(X(n)) }
def cosine_similarity(float(R, C) A, float(R, C) B) -> (Y, AA, BB) {
    AA = dot(A, A)
    BB = dot(B, B)
    Y(r) = dot(A, B)(r) / fmax(sqrt(AA(r)) * sqrt(BB(r)), <eps>)
}
def fcrelu(float(B, K) X, float(N, K) weight, float(N) bias) -> (Y) { Y = relu(linear(X, weight, bias)) }
def fully_connected(float(B, K) X, float(N, K) weight, float(N) bias) -> (Y) { Y = linear(X, weight, bias) }
def group_convolution(float(B, G, C, H, W) X, float(G, M, C, P, Q) weight, float(G, M) bias) -> (Y) {
    Y(*, g, *, *, *) = conv2d(X(*, g, *, *, *), weight(g, *, *, *, *), bias(g, *))
}
def group_convolution_strided(float(B, G, C, H, W) X, float(G, M, C, P, Q) weight, float(G, M) bias) -> (Y) {
    S(b, g, m, y, x) +=! weight(g, m, c, p, q) * X(b, g, c, <sh> * y + p, <sw> * x + q)
    Y(b, g, m, y, x) = S(b, g, m, y, x) + bias(g, m)
}
def indexing(float(R, C) table, int32(N) rows) -> (Y) { Y(n, c) = table(rows(n), c) where n in 0:<L> }
def layernorm(float(T, B, C) X) -> (Y, average, centred, variance) {
    average, variance = moments(X)
    centred(t, b, c) = X(t, b, c) - average(t, b)
    variance(t, b) = variance(t, b) + <eps>
    Y(t, b, c) = centred(t, b, c) * rsqrt(variance(t, b))
}
def lookup_table(float(B, D) table, int32(B, N) rows) -> (Y) { Y = sum(embedding(rows, table)) }
def maxpool(float(B, C, H, W) X) -> (Y) {
    Y(b, c, y, x) max=! X(b, c, <sH> * y + p, <sW> * x + q) where p in 0:<kH>, q in 0:<kW>
}
def scale(float(R, C) X) -> (Y) { Y(r, c) = <s> * X(r, c) }
def small_mobilenet(float(C, H, W) X, float(C, P, Q) taps, float(C) shift, float(M, C) mix, float(M) bias) -> (D, Y) {
    S(c, y, x) +=! taps(c, p, q) * X(c, y + p, x + q)
    D(c, y, x) = relu(S(c, y, x) + shift(c))
    Y(m, y, x) = relu(dot(mix(m, *), D(*, y, x)) + bias(m))
}
def softmax(float(R, C) X) -> (Y, total, top) {
    top(r) max=! X(r, c)
    E(r, c) = exp(X(r, c) - top(r))
    total = sum(E)
    Y(r, c) = E(r, c) / total(r)
}
def Tanh(float(N) X) -> (Y) { Y(n) = tanh(X(n)) }
def tensordot(float(B, M, K, H, W) X, float(B, K, N, H, W) Y) -> (Z) {
    Z(b, *, *, y, x) = matmul(X(b, *, *, y, x), Y(b, *, *, y, x))
}
def transpose(float(B, C, H, W) X) -> (Y) { Y(c, b, x, y) = X(b, c, y, x) }
"""


def _template(text: str) -> str:
    doubled = text.replace("{", "{{").replace("}", "}}")
    template, count = re.subn(r"<(\w+)>", r"{\1}", doubled)
    return template if count else text


class Database(Mapping[str, dict[str, str]]):
    def __init__(self) -> None:
        texts = re.split(r"^(?=def )", _LAYERS, flags=re.MULTILINE)[1:]
        self._layers = {text.removeprefix("def ").partition("(")[0]: _template(text) for text in texts}

    def __getitem__(self, name: str) -> dict[str, str]:
        return {"name": name, "lang": self._layers.get(name) or sema.standard_library().definitions[name].text}

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._layers, *sema.standard_library().definitions]))

    def __len__(self) -> int:
        return sum(1 for _ in self)


database = Database()
