import pytest
import torch

from tests.api.conftest import python, start

__all__ = ["python", "start"]


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """On tensors this small, PyTorch's threads only spin while they wait for a core that another test has."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield
    torch.set_num_threads(threads)
