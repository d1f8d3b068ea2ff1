"""Every run starts from an empty cache and verifies the IR after each pass. Tests marked `gpu` need a device."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tc.runtime import nvrtc


def pytest_configure(config):
    os.environ["TC_VERIFY"] = "1"
    os.environ["TC_EXACT_SIZES"] = "1"  # or which kernels a test got would depend on the tests before it
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with it ignored
    if not hasattr(config, "workerinput"):  # parallel workers share their parent's cache
        folder = tempfile.mkdtemp(prefix="tc-tests-")
        os.environ["TC_CACHE_DIR"] = folder
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(params=["simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu_backend(request):
    """Each back end that runs the emitted CUDA."""
    return request.param


@pytest.fixture
def simulated_gpu():
    """The environment of a process that finds a GPU, which the simulator plays."""
    if sys.platform != "linux" or not importlib.util.find_spec("cupy") or not nvrtc.available():
        pytest.skip("needs Linux, CuPy and NVRTC")
    path = [str(Path(__file__).with_name("simulated_gpu")), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path))}


def has_gpu():
    # Asked in another process, because CUDA, once initialised, does not survive the tests that fork.
    probe = "import ctypes; ctypes.CDLL('libcuda.so.1'); import cupy; cupy.zeros(1)"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def pytest_collection_modifyitems(items):
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing and not has_gpu():
        for item in needing:
            item.add_marker(pytest.mark.skip(reason="no NVIDIA GPU with CuPy"))
