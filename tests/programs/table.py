"""Small programs with NumPy answers. Each covers several features, since it costs a compilation on each back end."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

RANDOM = np.random.default_rng(7)
windows = np.lib.stride_tricks.sliding_window_view


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def integers(high, *shape):
    return RANDOM.integers(0, high, shape, np.int32)


@dataclass(frozen=True)
class Case:
    """`answer` gives the results of `f`. It gets copies of the arguments, and updates the `inout` ones."""

    source: str
    arguments: list
    answer: Callable
    types: list = field(default_factory=list)  # of the results, if they are not all float32


DOT = "def inner(float(N) u, float(N) v) -> (s) { s +=! u(i) * v(i) }\n"
PRODUCT = "def times(float(M, K) A, float(K, N) B) -> (C) { C(m, n) +=! A(m, k) * B(k, n) }\n"
PUT = "def put(inout float(L, D) cache, float(D) row, int at) -> () { cache(at, *) = row }\n"


def scattered(ids, x):
    total, top, turned = np.zeros(5), np.full(5, -np.inf), np.zeros((7, 7))
    np.add.at(total, ids, x)
    np.maximum.at(top, ids, x)
    turned[np.arange(7), np.arange(7)[::-1]] = x
    return total, top, np.bincount(ids, minlength=5), turned


def recurrence(a, u, steps):
    h, rows, p, q = np.zeros(3), [], 0.0, 1.0
    for t in range(len(a)):
        rows.append(h := a[t] * h + u[t])
    for _ in range(steps):
        p, q = q, p + q
    return np.array(rows), p


def solved(a, b):
    return np.linalg.solve(np.tril(a), b), sum(a[r, c] * (r - c) for r in range(4) for c in range(r))


def cached(cache, rows, at):
    cache[:, at] = rows
    cache[1] *= 2
    return (cache[0, : at + 1].sum(0),)


def prefixes(x, lengths):
    sums = np.where(np.arange(5) < lengths[:, None], x.cumsum(1), 0)
    return sums, np.array([row[:n].sum() for row, n in zip(x, lengths)]), np.tril(x)


def halved_and_added(x, t):
    results = 2 * x + 5.25 * t, 0.375 * t
    t[0] = 1
    return results


def exchanged(a, b):
    a[...], b[...] = b.T + 1, a.T.copy()
    return ()


CASES = {
    "stencils_keep_their_coordinates": Case(
        """def f(float(N) X, float(K) W, int stride) -> (S, C, P) {
            S(i) = X(i + 1) - X(i - 1)
            S(i) = S(i) * X(i)
            C(o) +=! X(stride * o + k) * W(k)
            P(i) +=! (i + k >= 1 && i + k <= N ? X(i + k - 1) : 0) * W(k) where i in 0:N
        }""",
        [floats(11), floats(3), 2],
        lambda x, w, s: ((x[2:] - x[:-2]) * x[1:-1], windows(x, 3)[::s] @ w, windows(np.pad(x, 1), 3) @ w),
    ),
    "statements_read_before_they_write": Case(
        """def f(float(N, N) X) -> (T, R) {
            T = X
            T(i, j) = T(j, i)
            R = T
            R(i, j) = R(i - 1, j) where i in 1:N
            R(2 * i, 0) += 10
        }""",
        [floats(5, 5)],
        lambda x: (x.T, x.T[[0, 0, 1, 2, 3]] + 10 * np.outer([1, 0, 1, 0, 1], [1, 0, 0, 0, 0])),
    ),
    "every_reduction": Case(
        """def f(float(R, C) X) -> (s, p, lo, hi, first, last, any) {
            s(r) +=! X(r, c)
            p(c) *=! X(r, c)
            lo min=! X(r, c)
            hi(r) = 0.5 where r in 0:R
            hi(r) max= X(r, c)
            first(r) argmin=! floor(X(r, c))
            last(r) argmax=! X(r, c) where c in 2:C
            any(c) max=! X(r, c) > 1
        }""",
        [floats(3, 7)],
        lambda x: (
            *(x.sum(1), x.prod(0), x.min(), x.max(1, initial=0.5)),
            *(np.floor(x).argmin(1), x[:, 2:].argmax(1) + 2, (x > 1).any(0)),
        ),
        ["float32"] * 4 + ["int32", "int32", "bool"],
    ),
    "nothing_to_reduce": Case(
        """def f(float(R, C) X) -> (s, hi, at, T) {
            s(r) +=! X(r, c)
            hi(r) max=! X(r, c)
            at(r) argmax=! X(r, c)
            T(c, r) = X(r, c)
        }""",
        [floats(2, 0)],
        lambda x: (np.zeros(2), np.full(2, -np.inf), np.full(2, -1), x.T),
        ["float32", "float32", "int32", "float32"],
    ),
    "ranges_that_vary": Case(
        """def f(float(N) X, int32(R) start, int n) -> (run, rows, best, head) {
            run(i) +=! X(j) where i in 0:N, j in 0:i + 1
            rows(r) +=! X(p) where r in 0:R - 1, p in start(r):start(r + 1)
            best(r) argmax=! X(p) where r in 0:R - 1, p in start(r):start(r + 1)
            head +=! X(i) where i in 0:n
        }""",
        [floats(7), np.int32([0, 3, 3, 7]), 4],
        lambda x, _, n: (
            x.cumsum(),
            [x[:3].sum(), 0, x[3:].sum()],
            [x[:3].argmax(), -1, 3 + x[3:].argmax()],
            x[:n].sum(),
        ),
        ["float32", "float32", "int32", "float32"],
    ),
    "scatters": Case(
        """def f(int32(N) ids, float(N) X) -> (float(5) total, float(5) top, int32(5) count, float(N, N) turned) {
            total(ids(i)) += X(i)
            top(ids(i)) max=! X(i)
            count(ids(i)) +=! 1
            turned(i, N - 1 - i) = X(i)
        }""",
        [integers(4, 7), floats(7)],
        scattered,
        ["float32", "float32", "int32", "float32"],
    ),
    "sizes_and_named_expressions": Case(
        """def f(float(L, D) X, int H, float scale = 0.5) -> (O) {
            require D % H == 0
            E = D / H
            O(h, t, e) = x * x * scale + 1.0 / E where h in 0:H, e in 0:E, x = X(t, h * E + e)
        }""",
        [floats(3, 8), 2],
        lambda x, h: (x.reshape(3, h, 4).transpose(1, 0, 2) ** 2 / 2 + 0.25,),
    ),
    "whole_subscripted_and_labelled_calls": Case(
        PRODUCT
        + """def f(float(M, K) A, float(K, M) B) -> (P, Q, R) {
            P = times(times(A, B), A)
            Q(i) = times(A, B)(i, i) + 1
            R(j, i) = fabs(times(B(i, k), A(k, j)))
        }""",
        [floats(3, 5), floats(5, 3)],
        lambda a, b: (a @ b @ a, np.diag(a @ b) + 1, abs(b @ a).T),
    ),
    "mapped_calls": Case(
        DOT
        + """def ends(float(N) x) -> (lo, hi) { lo min=! x(i)  hi max=! x(i) }
        def f(float(R, C) X, float(K) w, int32(B) ids) -> (gram, slide, picked, step, lo, hi) {
            gram(i, j) = inner(X(i, *), X(j, *))
            slide(r, c) = inner(X(r, c:c + K), w)
            picked(b) = inner(X(ids(b), *), X(0, *))
            step(r) = r + 1 < R ? inner(X(r + 1, *), X(r, *)) : -1 where r in 0:R
            (lo(c), hi(c)) = ends(X(*, c))
        }""",
        [floats(4, 5), floats(2), integers(4, 3)],
        lambda x, w, ids: (
            *(x @ x.T, windows(x, 2, 1) @ w, x[ids] @ x[0]),
            *(np.r_[(x[1:] * x[:-1]).sum(1), -1], x.min(0), x.max(0)),
        ),
    ),
    "a_guard_silences_the_callee": Case(
        """def pick(float(N) x, int at) -> (y) { y = x(at) }
        def f(float(N) X, int32(B) ids) -> (O) { O(b) = ids(b) >= 0 ? pick(X, ids(b)) : 7 }""",
        [floats(3), np.int32([2, -5, 0, -1])],
        lambda x, _: ([x[2], 7, x[0], 7],),
    ),
    "generics_and_defs_as_arguments": Case(
        """def centre<T>(T(..., N) X) -> (Y) { mid(...) +=! X(..., n) / N  Y(..., n) = X(..., n) - mid(...) }
        def scaled<T>(T(...) X, T by = 2) -> (Y) { Y(...) = X(...) * by }
        def each(float(N) X, def g) -> (Y) { Y(i) = g(X(i)) }
        def f(float(A, B, C) X, double(N) v, def g) -> (P, q, r) {
            P = centre(X)
            q = scaled(centre(v), by=3)
            r = each(each(X(0, 1, *), scaled), g)
        }""",
        [floats(2, 3, 4), floats(5).astype(np.float64), "tanh"],
        lambda x, v, _: (x - x.mean(2, keepdims=True), 3 * (v - v.mean()), np.tanh(2 * x[0, 1])),
        ["float32", "float64", "float32"],
    ),
    "carried_values": Case(
        """def f(float(L, D) a, float(L, D) u, int steps) -> (float(L, D) H, p) {
            h(d) = 0.0 where d in 0:D
            for t in 0:L {
                h(d) = a(t, d) * h(d) + u(t, d)
                H(t, *) = h
            }
            p = 0.0
            q = 1.0
            for s in 0:steps { sum = p + q  p = q  q = sum }
        }""",
        [floats(6, 3), floats(6, 3), 9],
        recurrence,
    ),
    "loops_that_reduce_and_nest": Case(
        """def f(float(N, N) A, float(N) b) -> (float(N) x, moment) {
            for r in 0:N {
                known +=! A(r, k) * x(k) where k in 0:r
                x(r) = (b(r) - known) / A(r, r)
            }
            moment = 0.0
            for row in 0:N { for c in 0:row { moment += A(row, c) * (row - c) } }
        }""",
        [floats(4, 4) + 4 * np.eye(4, dtype=np.float32), floats(4)],
        solved,
    ),
    "mapped_loops_of_unequal_lengths": Case(
        """def prefix(float(L) x, int n) -> (float(L) sums, s) { s = 0.0  for t in 0:n { s += x(t)  sums(t) = s } }
        def head(float(L) x, int n) -> (float(L) y) { y(i) = x(i) where i in 0:n }
        def f(float(B, L) X, int32(B) lengths) -> (S, last, lower) {
            (S(b, *), last(b)) = prefix(X(b, *), lengths(b))
            lower(b, *) = head(X(b, *), b + 1)
        }""",
        [floats(3, 5), np.int32([2, 0, 5])],
        prefixes,
    ),
    "inout_views": Case(
        PUT
        + """def double_it(inout float(L, D) X) -> () { X(t, d) = 2 * X(t, d) }
        def f(inout float(A, L, D) cache, float(A, D) rows, int at) -> (O) {
            for a in 0:A { put(cache(a, *, *), rows(a, *), at) }
            double_it(cache(1, *, *))
            O(d) +=! cache(0, t, d) where t in 0:at + 1
        }""",
        [floats(3, 4, 2), floats(3, 2), 2],
        cached,
    ),
    "inouts_change_places": Case(
        """def f(inout float(N, N) A, inout float(N, N) B) -> () {
            old = A
            A(i, j) = B(j, i) + 1
            B(i, j) = old(j, i)
        }""",
        [floats(3, 3), floats(3, 3)],
        exchanged,
    ),
    "update_after_a_loop_that_took_in_its_readers": Case(
        """def f(float(N) X, inout float(N) T) -> (A, B) {
            A(i) = 2 * X(i)
            B(i) = 3 * T(i)
            for t in 0:3 { A(i) = A(i) + B(i)  B(i) = B(i) / 2 }
            T(0) = 1
        }""",
        [floats(5), floats(5)],
        halved_and_added,
    ),
    "names_that_hide_built_ins": Case(
        """def clip(float x) -> (y) { y = max(min(x, 1), -1) + y1(2.0) * 0 }
        def f(float(N) min, float max, float inf) -> (y1, i) { y1(n) = clip(min(n)) * max  i max=! min(n) + inf }""",
        [floats(6) * 2, 3.0, 0.5],
        lambda x, scale, shift: (x.clip(-1, 1) * scale, x.max() + shift),
    ),
}

# Each raises BoundsError, with these words.
OUT_OF_BOUNDS = {
    "read_in_a_callee": (
        """def pick(float(N) x, int at) -> (y) { y = x(at) }
        def f(float(N) X, int32(B) ids) -> (O) { O(b) = pick(X, ids(b)) }""",
        [floats(3), np.int32([0, -1])],
        "subscript is -1, but axis 0 of [xX] covers 0:3",
    ),
    "write_through_a_view": (
        PUT + "def f(inout float(A, L, D) cache, float(D) row, int at) -> () { put(cache(1, *, *), row, at) }",
        [floats(2, 4, 3), floats(3), 4],
        "subscript is 4, but axis [01] of cache covers 0:4",
    ),
    "mapped_loop_runs_past_the_end": (
        """def total(float(L) x, int n) -> (s) { s = 0.0  for t in 0:n { s += x(t) } }
        def f(float(B, L) X, int32(B) lengths) -> (O) { O(b) = total(X(b, *), lengths(b)) }""",
        [floats(2, 3), np.int32([1, 2_000_000_000])],
        "subscript is 3, but axis [01] of [xX] covers 0:3",
    ),
}
