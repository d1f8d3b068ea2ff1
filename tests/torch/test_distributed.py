"""Two processes on loopback give what one does."""

import sys

import numpy as np
import pytest
import torch

import tc

MODEL = """
    import torch, tc

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.weights = torch.nn.ParameterList(torch.randn(shape).double() for shape in ((6, 4), 6, (3, 6), 3))

        def forward(self, x, y):
            return tc.stdlib.cross_entropy(tc.stdlib.mlp(x, *self.weights, "tanh"), y)

    def train(net, rows):
        generator = torch.Generator().manual_seed(1)
        for _ in range(3):
            x, y = torch.randn(8, 4, generator=generator).double(), torch.randint(3, (8,), generator=generator)
            net.zero_grad()
            net(x[rows], y[rows]).backward()
            with torch.no_grad():
                for weight in net.parameters():
                    weight -= 0.5 * weight.grad
        return torch.cat([weight.detach().flatten() for weight in net.parameters()])
"""
WORKER = """
    import datetime, os
    rank, folder = int(os.environ["RANK"]), os.environ["FOLDER"]
    limit = datetime.timedelta(seconds=120)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", limit, world_size=2, rank=rank)
    trained = train(torch.nn.parallel.DistributedDataParallel(Net()), slice(4 * rank, 4 * rank + 4))
    torch.save(trained, f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()
"""


def test_distributed_data_parallel(start, tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    workers = [start(MODEL + WORKER, RANK=rank, FOLDER=tmp_path, GLOO_SOCKET_IFNAME=loopback) for rank in range(2)]
    try:
        namespace = {}
        exec(f"if True:\n{MODEL}", namespace)
        expected = namespace["train"](namespace["Net"](), slice(None))
        for worker in workers:
            _, errors = worker.communicate(timeout=180)
            assert worker.returncode == 0, errors
    finally:
        for worker in workers:
            worker.kill()
    assert not torch.allclose(expected, torch.nn.utils.parameters_to_vector(namespace["Net"]().parameters()))
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)


def test_dask_map_blocks(monkeypatch, request):
    array, distributed = pytest.importorskip("dask.array"), pytest.importorskip("distributed")
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    f = tc.define("def f(double(B, N) X) -> (O) { O(b, n) = softmax(X)(b, n) * X(b, n) }").f
    x = np.random.default_rng(0).standard_normal((12, 5))
    blocks = array.from_array(x, chunks=(4, 5))
    # By default the scheduler also serves HTTP, on every interface.
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster, timeout=60) as client,
    ):
        mapped = [blocks.map_blocks(f, dtype=float), array.map_blocks(f.grad(), blocks, blocks, dtype=float)]
        values, gradients = (future.result(timeout=120) for future in client.compute(mapped))
    np.testing.assert_allclose(values, f(x), rtol=1e-12)
    np.testing.assert_allclose(gradients, f.grad()(x, x), rtol=1e-12)
