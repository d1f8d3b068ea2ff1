"""Other compilers and other processors. Each test is skipped where its tools are missing."""

import shutil
import subprocess

import numpy as np
import pytest

import tc
from tc.options import Cpu
from tc.runtime import cpu

# A transposed and a strided operand, masks, 16-bit floats, a micro-kernel, our own functions, and merges of lanes.
SOURCE = """def f(float(M,K) A, float(N,K) B, half(M) h) -> (Y, top, D) {
    S(m,n) +=! A(m,k) * B(n,k)
    Y(m,n) = erf(S(m,n)) + tanh(S(m,n)) + log(1 + exp(S(m,n))) + (2 * n + 1 < K ? sqrt(fabs(A(m,2 * n + 1))) : h(m))
        where n in 0:N
    top(m) argmax=! A(m,k)
    D(m) +=! exp(double(A(m,k))) * floor(A(m,k))
}"""
SHAPES = [(37, 45), (35, 45), (37, "float16")]


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def drawn():
    rng = np.random.default_rng(0)
    return [*(rng.standard_normal(shape, np.float32) for shape in SHAPES[:2]), np.arange(37, dtype=np.float16)]


@needs("clang")
def test_clang_gives_the_same_bits(monkeypatch):
    wanted = tc.define(SOURCE).f(*drawn())
    monkeypatch.setenv("CC", "clang")
    for pair in zip(tc.define(SOURCE).f(*drawn()), wanted):
        np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize(
    ("target", "command", "instructions"),
    [
        pytest.param(Cpu(16, 32), "clang --target=aarch64-linux-gnu", ["fmla", ".4s"], marks=needs("clang")),
        pytest.param(Cpu(16, 32), "aarch64-linux-gnu-gcc", ["fmla", ".4s"], marks=needs("aarch64-linux-gnu-gcc")),
        pytest.param(
            Cpu(64, 32),
            "clang --target=x86_64-linux-gnu -march=skylake-avx512",
            ["vfmadd231ps", "zmm"],
            marks=needs("clang"),
        ),
        pytest.param(
            Cpu(64, 32),
            "x86_64-linux-gnu-gcc -march=skylake-avx512",
            ["vfmadd231ps", "zmm"],
            marks=needs("x86_64-linux-gnu-gcc"),
        ),
    ],
)
def test_other_processors_get_their_own_vector_instructions(monkeypatch, target, command, instructions):
    monkeypatch.setattr(cpu, "host", lambda: target)
    monkeypatch.setattr(cpu, "CpuExecutor", lambda plan: None)
    source = tc.define(SOURCE).f.compile(*drawn(), backend="cpu").source
    flags = ["-std=gnu11", "-O2", "-w", "-ffp-contract=off", "-S", "-xc", "-", "-o", "-"]
    assembly = subprocess.run(
        [*command.split(), *flags], input=source, capture_output=True, text=True, check=True
    ).stdout
    assert any(all(part in line for part in instructions) for line in assembly.splitlines())
