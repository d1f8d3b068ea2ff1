"""A program that `torch.export` saves carries its TC source."""

import subprocess
import sys

import pytest
import torch

import tc

BASE = tc.define("def twice(float x) -> (y) { y = 2 * x }")
PROGRAM = tc.define(
    """def f(float(B,K) X, float(N,K) W, def act, int step, float gain, float shift = 1) -> (Y) {
    P(b,n) +=! X(b,k) * W(n * step,k)  Y(b,n) = twice(act(P(b,n))) * gain + shift }""",
    [BASE],
)
LOADING = """
import sys, torch, tc.torch
module, (x, wanted, gradient) = torch.export.load(sys.argv[1]).module(), torch.load(sys.argv[2])
torch.testing.assert_close(module(x), wanted)
torch.testing.assert_close(torch.autograd.grad(module(x)[:, 0].sum(), list(module.parameters())), gradient)
"""


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-1, 1, 24).reshape(6, 4))

    def forward(self, x):
        return tc.stdlib.softmax(PROGRAM.f(x, self.weight, tc.stdlib.silu, 2, 0.5, options=tc.Options(unroll=2)))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_another_process_loads_and_runs_it(strict, tmp_path):
    model, x = Model(), torch.linspace(0, 2, 28).reshape(7, 4)
    exported = torch.export.export(model, (x[:3],), dynamic_shapes=({0: torch.export.Dim("B")},), strict=strict)
    torch.export.save(exported, tmp_path / "model.pt2")
    torch.save((x, model(x).detach(), torch.autograd.grad(model(x)[:, 0].sum(), model.weight)), tmp_path / "data.pt")
    done = subprocess.run(
        [sys.executable, "-c", LOADING, tmp_path / "model.pt2", tmp_path / "data.pt"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
