"""How the time from TC source to CUDA source grows with a program's length: `python -m bench.compile_time`."""

from __future__ import annotations

import itertools
import os
import sys
import tempfile
import time

import tc

MOST_GROWTH = 12  # for ten times the layers


def seconds(layers: int, first_width: int) -> float:
    """For a perceptron whose layers all differ in size, so that none is checked or printed just once for all."""
    widths = [first_width + 8 * (n * 37 % 211) for n in range(layers + 1)]
    parameters = "".join(f", float(N{n + 1}, N{n}) W{n}, float(N{n + 1}) b{n}" for n in range(layers))
    body = "".join(f"    H = relu(linear(H, W{n}, b{n}))\n" for n in range(layers))
    specs = [tc.Spec((256, widths[0]), "float32")]
    for inputs, outputs in itertools.pairwise(widths):
        specs += [tc.Spec((outputs, inputs), "float32"), tc.Spec((outputs,), "float32")]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TC_CACHE_DIR"] = cache
        start = time.process_time()
        chain = tc.define(f"def chain(float(B, N0) X{parameters}) -> (H) {{\n    H = X\n{body}}}").chain
        assert chain.compile(*specs, backend="cuda", arch="sm_90").source
        return time.process_time() - start


def main() -> int:
    seconds(2, 256)  # imports and the grammar are paid for once, whatever the length
    short, long = (min(seconds(layers, width) for width in (512, 520, 528)) for layers in (20, 200))
    print(f"20 layers: {short:.2f} s; 200 layers: {long:.2f} s; {long / short:.1f} times (at most {MOST_GROWTH})")
    return int(long > MOST_GROWTH * short)


if __name__ == "__main__":
    sys.exit(main())
