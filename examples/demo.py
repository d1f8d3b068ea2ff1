"""Defs that call other defs become fused CUDA kernels, run, and agree with NumPy."""

import sys
import textwrap
from collections.abc import Sequence

import numpy as np

import tc

SOURCE = """
# The three-layer perceptron of the Tensor Comprehensions paper, from the library's linear and relu.
def mlp3(float(B, N) X, float(P, N) W1, float(P) b1, float(Q, P) W2, float(Q) b2, float(R, Q) W3, float(R) b3) -> (O) {
    H1 = relu(linear(X, W1, b1))
    H2 = relu(linear(H1, W2, b2))
    O = relu(linear(H2, W3, b3))
}
"""
TOLERANCE = 1e-4

# In order of preference.
PLACES = {
    "cuda": "on the GPU",
    "simulator": "in the simulator, which runs the same CUDA source on the host",
    "reference": "in NumPy, with no kernels",
}


def choose_backend() -> str:
    """The first that can run a small kernel. It says why each one before it cannot."""
    for backend in ("cuda", "simulator"):
        try:
            tc.stdlib.relu(np.ones(4, np.float32), backend=backend)
        except tc.BackendError as error:
            print(f"Not using {backend}: {error}\n")
        else:
            return backend
    return "reference"


def show(function: tc.Function, arguments: Sequence[np.ndarray], expected: np.ndarray, backend: str) -> bool:
    """Prints each stage, and returns whether the result is right."""
    print(f"== {function.name}, with its calls inlined\n")
    print(textwrap.indent(function.inlined(*arguments).strip(), "    "), end="\n\n")

    # Naming an architecture gives the CUDA launches even where nothing can run them.
    compiled = function.compile(*arguments, backend="cuda", arch=None if backend == "cuda" else "sm_90")
    launches = compiled.plan["launches"]
    print(f"CUDA launches: {len(launches)}, with {compiled.scratch_bytes} bytes of scratch")
    for launch in launches:
        print(f"    {launch['kernel']}: grid {tuple(launch['grid'])}, block {tuple(launch['block'])}")

    error = np.abs(function(*arguments, backend=backend) - expected).max()
    print(f"Ran {PLACES[backend]}.")
    print(f"Greatest error against NumPy: {error:.1e}\n")
    return bool(error < TOLERANCE)


def main() -> int:
    backend = choose_backend()
    rng = np.random.default_rng(0)

    x = rng.standard_normal((128, 128), np.float32)
    arguments, expected = [x], x.astype(np.float64)
    for inputs, outputs in ((128, 64), (64, 32), (32, 2)):
        weight = rng.standard_normal((outputs, inputs), np.float32) * (2 / inputs) ** 0.5
        bias = rng.standard_normal(outputs, np.float32)
        arguments += [weight, bias]
        expected = np.maximum(expected @ weight.T + bias, 0)
    right = show(tc.define(SOURCE).mlp3, arguments, expected, backend)

    logits = rng.standard_normal((128, 1000), np.float32) * 5
    powers = np.exp(logits.astype(np.float64))
    right &= show(tc.stdlib.softmax, [logits], powers / powers.sum(-1, keepdims=True), backend)

    print("Both agree with NumPy." if right else f"WRONG: an error is above {TOLERANCE}.")
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
