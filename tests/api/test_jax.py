"""Calls under JAX's transforms, in a process of their own, since JAX's threads would spoil the tests that fork."""

import importlib.util
import textwrap

import pytest

SCRIPT = """
import jax, jax.numpy as jnp, numpy as np, pytest, tc
from jax.test_util import check_grads
program = tc.define('''
def layer(float(B,K) X, float(N,K) W, def act, float gain = 1) -> (Y, best) {
    P(b,n) +=! X(b,k) * W(n,k)  Y(b,n) = gain * act(P(b,n))  best(b) argmax=! P(b,n) }
def pick(float(N) X, int32(M) at) -> (Y) { Y(m) = X(at(m)) }
def turn(complex64(N) Z) -> (s) { s +=! imag(Z(n) * Z(n) * (1 + 2j)) }
def bump(inout float(N) X) -> () { X(n) += 1 }
def first(float(N) X, int n) -> (Y) { Y = X(0:n) }''')
x, w = (jnp.asarray(np.random.default_rng(0).normal(size=s), jnp.float32) for s in ((3, 4), (5, 4)))

def ours(x, w, gain=2.0):
    return (program.layer(x, w, "tanh", gain)[0] ** 2).sum()

def theirs(x, w, gain=2.0):
    return ((gain * jnp.tanh(x @ w.T)) ** 2).sum()

def same(transform, *args):
    for a, b in zip(*(jax.tree.leaves(transform(f)(*args)) for f in (ours, theirs)), strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-5)
"""
QUICK = """
same(jax.jit, x, w, 3.0)
same(lambda f: jax.jit(jax.vmap(jax.grad(f, (0, 1)), (None, 1))), x, jnp.stack([w, 2 * w], 1))
assert "tc_call" in jax.jit(ours).lower(x, w).as_text()
with pytest.raises(Exception, match="BoundsError.*subscript is 9"):
    jax.jit(program.pick)(x[0], jnp.array([9])).block_until_ready()
with pytest.raises(tc.ArgumentError, match="cannot write to X"):
    jax.jit(program.bump)(x[0])
with pytest.raises(tc.ArgumentError, match="decides a shape"):
    jax.jit(program.first)(x[0], 2)
"""
SLOW = """
same(lambda f: jax.grad(f, 2), x, w, 3.0)
same(lambda f: jax.grad(lambda xs: jax.vmap(f, (0, None))(xs, w).sum()), jnp.stack([x, -x]))
same(jax.hessian, x, w)
same(lambda f: jax.jacrev(jax.jacrev(f)), x, w)
same(lambda f: jax.grad(lambda x: jax.lax.scan(lambda c, _: (c * 0.1 * f(c, w), None), x, None, 2)[0].sum()), x)
check_grads(lambda x: ours(x, w), (x,), 1, eps=1e-2, atol=0.1, rtol=0.1)
z = x[0] + 1j * x[1]
np.testing.assert_allclose(jax.grad(program.turn)(z), jax.grad(lambda z: (z * z * (1 + 2j)).imag.sum())(z), rtol=1e-5)
assert jax.jit(program.pick)(x[0], jnp.zeros(0, jnp.int32)).shape == (0,)
"""


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
@pytest.mark.parametrize(
    "checks", [pytest.param(QUICK, id="quick"), pytest.param(SLOW, id="compositions", marks=pytest.mark.slow)]
)
def test_transforms(python, checks):
    assert python(textwrap.indent(f"{SCRIPT}{checks}print('done')", " "), JAX_PLATFORMS="cpu") == "done\n"
