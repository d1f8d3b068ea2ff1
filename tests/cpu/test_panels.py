"""Windows share the rows of a panel. Results agree with the reference exactly, since the data are small integers."""

import os
import random

import numpy as np
import pytest

import tc

COUNT = int(os.environ.get("TC_FUZZ_PROGRAMS", 32))
READ = "(r >= 0 && r < H && s >= 0 && s < W ? X({axes}) : 0)"
WHERE = "where r = {stride} * y + {step} * p - {before}, s = x + q - 1"
PROGRAMS = [  # a convolution, and the gradient of its weights
    "def f(float({X}) X, float(M,C,P,Q) K, int n) -> (O) {{"
    " O(m,y,x) +=! {read} * K(m,c,p,q) {where}, y in 0:H, x in 0:W }}",
    "def f(float({X}) X, float(M,H,W) G, int n) -> (O) {{"
    " O(m,c,p,q) +=! {read} * G(m,y,x) {where}, p in 0:3, q in 0:3 }}",
]


def convolution(rng):
    sizes = {"C": rng.choice([1, 3, 9, 40]), "M": rng.choice([9, 17]), "P": rng.choice([2, 3, 5]), "Q": 3}
    sizes |= {"H": rng.choice([1, 2, 7, 19]), "W": rng.choice([5, 13, 16, 150])}
    names, axes = rng.choice([("C,H,W", "c,r,s"), ("H,W,C", "r,s,c")])
    where = WHERE.format(
        stride=rng.choice([1, 1, 1, 2, -1]), step=rng.choice([1, 1, -1, 2, -3]), before=rng.randint(-3, 2)
    )
    read = READ.format(axes=axes)
    read = rng.choice([read, read, f"(p < n ? {read} : 0)", f"(y >= n ? {read} : 0)", f"{read} * (p + 1)"])
    kind = rng.randrange(2)
    shapes = [[sizes[name] for name in each] for each in (names[::2], ["MCPQ", "MHW"][kind])]
    arrays = [np.random.default_rng(rng.getrandbits(32)).integers(-2, 3, shape).astype("f") for shape in shapes]
    return PROGRAMS[kind].format(X=names, read=read, where=where), [*arrays, rng.randint(0, 3)]


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_windows(seed):
    rng = random.Random(f"{os.environ.get('TC_FUZZ_SEED', 0)} {seed}")
    source, arguments = convolution(rng)
    tile = rng.choice([None, None, (16, 48, 7), (30, 100, 40)])
    options = tc.Options(mapping=rng.choice(["contraction", "transposed"]), tile=tile)
    print(source, [np.shape(a) for a in arguments], options)
    function = tc.define(source).f
    wanted = function(*arguments, backend="reference")
    np.testing.assert_array_equal(function(*arguments, backend="cpu", options=options), wanted)


def test_a_convolution_and_its_gradients_pack_each_row_once():
    function = tc.define(
        "def f(float(N,C,H,H) X, float(C,C,3,3) K, float(C) c) -> (O) { O = conv2d(X, K, c, padding=1) }"
    ).f
    x, k, c = (tc.Spec(shape, "float32") for shape in [(8, 32, 28, 28), (32, 32, 3, 3), (32,)])
    assert function.compile(x, k, c, backend="cpu").explain().count("windows share rows") == 1
    assert function.grad().compile(x, k, c, x, backend="cpu").explain().count("windows share rows") == 2
