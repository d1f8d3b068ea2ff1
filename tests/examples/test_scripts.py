"""The examples that need no download."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import tc
from examples import poisson, wave_speed

ROOT = Path(__file__).parents[2]


def run(*arguments, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_demo_without_a_gpu():
    output = run("examples/demo.py", CUDA_VISIBLE_DEVICES="")
    assert output.count("Ran in the simulator") == output.count("CUDA launches") == 2
    assert "def mlp3(" in output
    assert "Both agree with NumPy" in output


def test_demo_without_a_compiler(tmp_path):
    output = run("examples/demo.py", CUDA_VISIBLE_DEVICES="", PATH=str(tmp_path), CXX="", TC_CACHE_DIR=str(tmp_path))
    assert "no C++ compiler was found" in output
    assert output.count("Ran in NumPy") == 2


def test_poisson_reaches_its_exact_solution(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["poisson", "--side", "12"])
    poisson.main()
    assert float(capsys.readouterr().out.split()[-1]) < 1e-12


@pytest.mark.parametrize("backend", ["cpu", "simulator"])
def test_conjugate_gradients(backend):
    start, column, entry = poisson.laplacian(12)
    b = np.random.default_rng(0).standard_normal(144)
    x, residual, steps = poisson.PROGRAM.conjugate_gradients(start, column, entry, b, 144, 1e-12, backend=backend)
    np.testing.assert_allclose(x, scipy.sparse.linalg.spsolve(scipy.sparse.csr_array((entry, column, start)), b))
    assert residual <= 1e-12 * np.linalg.norm(b) and steps < 70

    _, earlier, _ = poisson.PROGRAM.conjugate_gradients(start, column, entry, b, int(steps) - 1, backend=backend)
    assert earlier > 1e-12 * np.linalg.norm(b)

    x, residual, steps = poisson.PROGRAM.conjugate_gradients(start, column, entry, 0 * b, 3, backend=backend)
    assert not x.any() and steps == 0

    column[5] = 144
    with pytest.raises(tc.BoundsError):
        poisson.PROGRAM.conjugate_gradients(start, column, entry, b, 3, backend=backend)


def test_the_wave_speed_is_recovered(monkeypatch, capsys, tmp_path):
    picture = tmp_path / "speed.png"
    monkeypatch.setattr(sys, "argv", ["wave_speed", "--side", "64", "--steps", "250", "--picture", str(picture)])
    wave_speed.main()
    assert float(capsys.readouterr().out.split()[-1]) < 0.3
    assert picture.read_bytes().startswith(b"\x89PNG")
