import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(params=["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture
def start():
    """Starts Python on a script, with some environment variables changed."""

    def popen(script, **variables):
        environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", f"if True:\n{script}"], cwd=ROOT, env=environment, **pipes)

    return popen


@pytest.fixture
def python(start):
    """Runs a script to its end, and gives what it printed."""

    def run(script, **variables):
        process = start(script, **variables)
        out, err = process.communicate(timeout=300)
        assert process.returncode == 0, err
        return out

    return run
