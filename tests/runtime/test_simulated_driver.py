"""The tests marked `gpu` and the main example, through the real CuPy, with the simulator playing the kernels."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = sorted(
    {path.parent.name for path in ROOT.glob("tests/*/*.py") if re.search(r"mark\.gpu|gpu_backend", path.read_text())}
    - {"runtime"}
)

pytestmark = pytest.mark.slow


def python(*arguments, env=None):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_gpu_tests_pass(folder, simulated_gpu):
    output = python("-m", "pytest", "-q", "-m", "gpu and not slow", f"tests/{folder}", env=simulated_gpu)
    assert re.search(r"\d+ passed", output)  # and not only skipped


def test_a_missing_wait_and_a_fault_both_show(simulated_gpu):
    script = """if True:
    import cupy, numpy as np, pytest, tc
    from tc.runtime import cuda

    twice = tc.define("def f(float(N) X) -> (Y) { Y(i) = 2 * X(i) }").f
    x = cupy.asarray(np.ones(1000, np.float32), blocking=True)
    with cupy.cuda.Stream(non_blocking=True) as side:
        y = twice(x)
    assert np.isnan(y.get()).all() and (y.get(stream=side) == 2).all()

    cuda.CudaExecutor(twice.compile(x)._plan(), 0)([x.data.ptr, y.data.ptr + 2048], [])
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
        y.get()
    """
    python("-c", script, env=simulated_gpu)


def test_distilgpt2_gives_the_tokens_that_it_gives_on_the_cpu(simulated_gpu):
    pytest.importorskip("tokenizers")
    pytest.importorskip("huggingface_hub")
    from examples import gpt2, weights

    try:
        weights.fetch(gpt2.MODEL, "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download the weights: {error}")
    command = ["-m", "examples.gpt2", "--tokens", "4", "--backend"]
    text = python(*command, "cuda", env=simulated_gpu)
    assert text == python(*command, "cpu")
    assert text.startswith(gpt2.PROMPT) and len(text.split()) > len(gpt2.PROMPT.split())
