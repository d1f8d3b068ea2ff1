"""Random programs, each of which can be written in several ways that mean the same."""

import math
import random
from dataclasses import dataclass, fields

import numpy as np

import tc
from tests.agreement import DTYPES

LIBRARY = """
def times(float a, float b) -> (c) { c = a * b }
def finish(float x) -> (y) { y = fmax(x, -1) + 1 }
def weight(float x) -> (y) { y = POWER }
"""
FAMILIES = ("product", "chain", "triangle", "depth", "softmax", "attention")


@dataclass(frozen=True)
class Spelling:
    as_range: bool = False  # or a guard
    apart: bool = False  # in more statements
    reordered: bool = False
    called: bool = False
    exp2: bool = False


CHANGES = tuple(field.name for field in fields(Spelling))


class Spelled:
    """One program of a family. The def to call is `f`."""

    def __init__(self, family, seed):
        rng = random.Random(f"{family} {seed}")
        self.family, self.seed = family, seed
        self.element = rng.choice(["float", "half", "bfloat16"] if family != "chain" else ["float"])
        self.left, self.right = rng.choice(["A(m,k)", "A(k,m)"]), rng.choice(["B(k,n)", "B(n,k)"])
        self.scale = rng.choice(["0.5", "s", "rsqrt(N)"])
        # A guard on `k`, and the range that says the same.
        lower, window = ("k <= m", "0:m + 1"), ("k <= m && k > m - 100", "max(m - 99, 0):m + 1")
        launched, upper = ("k < used", "0:min(used, N)"), ("k >= m", "m:N")
        masks = {"triangle": [lower, upper], "depth": [launched], "softmax": [lower, launched, None]}
        self.mask = rng.choice(masks.get(family, [lower, window, launched, None] if family == "attention" else [None]))

    def arguments(self, length, width, abstract=False):
        rng, dtype = np.random.default_rng(self.seed), DTYPES[self.element]
        shape = (4, length, width) if self.family == "attention" else (length, length)
        arrays = [tc.Spec(shape, dtype) if abstract else rng.standard_normal(shape).astype(dtype) for _ in range(3)]
        return [*arrays, 0.25, length // 3]

    def source(self, spelling):
        shape = "H,N,D" if self.family == "attention" else "N,N"
        a = f"{self.element}({shape})"
        body = getattr(self, f"_{self.family}", self._product)(spelling)
        library = LIBRARY.replace("POWER", self._exp(Spelling(exp2=spelling.exp2), "x"))
        return f"{library}def f({a} A, {a} B, {a} C, float s, int used) -> ({a} O) {{\n    {body}\n}}"

    def _times(self, spelling, *factors):
        first, *rest = reversed(factors) if spelling.reordered else factors
        for factor in rest:
            first = f"times({first}, {factor})" if spelling.called else f"wide({first}) * {factor}"
        return first

    def _exp(self, spelling, x):
        if spelling.called:
            return f"weight({x})"
        return f"exp2(({x}) * {math.log2(math.e)})" if spelling.exp2 else f"exp({x})"

    def _masked(self, spelling, term, otherwise="0"):
        if not self.mask:
            return term
        guard, bounds = self.mask
        return f"{term} where k in {bounds}" if spelling.as_range else f"{guard} ? {term} : {otherwise} where k in 0:N"

    def _product(self, spelling):
        """Also for a triangle, and for a depth that is passed at launch."""
        factors, before = [self.left, self.scale, self.right], ""
        if spelling.apart:
            factors, before = ["a(m,k)", self.right], f"a(m,k) = {self._times(spelling, *factors[:2])}\n    "
        last = "finish(P(m,n))" if spelling.called else "fmax(P(m,n), -1) + 1"
        return f"{before}P(m,n) +=! {self._masked(spelling, self._times(spelling, *factors))}\n    O(m,n) = {last}"

    def _chain(self, spelling):
        """The vector goes first, whether or not the author says so."""
        if spelling.apart:
            inner = f"t(k) +=! {self._times(spelling, self.right, 'C(0,n)')}"
            return f"{inner}\n    y(m) +=! {self._times(spelling, self.left, 't(k)')}\n    O(m,n) = y(m)"
        return f"y(m) +=! {self._times(spelling, self.left, self.right, 'C(0,n)')}\n    O(m,n) = y(m)"

    def _weights(self, spelling, score, row):
        """The statements of a softmax over `k`, and its weight before the division."""
        lines = [f"top({row}) max=! {self._masked(spelling, score, '-inf')}"]
        weight = self._exp(spelling, f"{score} - top({row})")
        if spelling.apart:
            lines, weight = [*lines, f"E({row},k) = {weight}"], f"E({row},k)"
        return [*lines, f"total({row}) +=! {self._masked(spelling, weight)}"], weight

    def _softmax(self, spelling):
        lines, weight = self._weights(spelling, self._times(spelling, "A(m,k)", self.scale), "m")
        last = self._masked(Spelling(), f"{weight} / total(m)")  # a range on the left cannot vary
        return "\n    ".join([*lines, f"O(m,k) = {last}"])

    def _attention(self, spelling):
        scores = f"S(h,m,k) +=! {self._times(spelling, 'A(h,m,d)', 'B(h,k,d)')}"
        lines, weight = self._weights(spelling, self._times(spelling, "S(h,m,k)", self.scale), "h,m")
        values = f"P(h,m,d) +=! {self._masked(spelling, self._times(spelling, weight, 'C(h,k,d)'))}"
        return "\n    ".join([scores, *lines, values, "O(h,m,d) = P(h,m,d) / total(h,m)"])
