"""Each old layer, with its old parameters and constants, against PyTorch."""

import pytest
import torch
import torch.nn.functional as F

import tc
import tensor_comprehensions as old

CONSTANTS = {"sH": 2, "sW": 1, "kH": 2, "kW": 3, "sh": 2, "sw": 1, "s": -1.5, "eps": 1e-5, "momentum": 0.25}
CONSTANTS |= {"L": 2, "constant": 0.3, "dimParams": "P, Q", "dimIndices": "p, q"}
MATRIX, IMAGE, DENSE = (3, 4), (2, 3, 6, 5), [(3, 4), (5, 4), (5,)]
CONVOLUTION, GROUPS = [IMAGE, (4, 3, 2, 3), (4,)], [(2, 2, 3, 6, 5), (2, 4, 3, 2, 3), (2, 4)]
ROWS = torch.tensor([[2, 0], [1, 1], [0, 2]], dtype=torch.int32)


def grouped(x, w, b, stride=1):
    return F.conv2d(x.flatten(1, 2), w.flatten(0, 1), b.flatten(), stride, groups=2).unflatten(1, (2, 4))


def batchnorm(x, mean, variance):
    centred = x - torch.lerp(mean, x.mean((0, 2, 3)), 0.25)[:, None, None]
    spread = centred.square().mean((0, 2, 3)) + 1e-5
    return centred * torch.lerp(variance, spread, 0.25).rsqrt()[:, None, None]


LAYERS = {
    "abs": ([MATRIX], torch.abs),
    "add": ([(4,), (4,)], torch.add),
    "avgpool": ([IMAGE], lambda x: F.avg_pool2d(x, (2, 3), (2, 1))),
    "batch_matmul": ([(2, 3, 4), (2, 4, 5)], torch.bmm),
    "batchnorm": ([IMAGE, (3,), torch.ones(3)], batchnorm),
    "cast": ([MATRIX], lambda x: (x + 0.3).int()),
    "concat": ([MATRIX, MATRIX], lambda a, b: torch.stack([a.T, b.T], 1)),
    "convolution": (CONVOLUTION, F.conv2d),
    "convolution_strided": (CONVOLUTION, lambda *args: F.conv2d(*args, (2, 1))),
    "copy": ([MATRIX], torch.clone),
    "copy2D": ([MATRIX], torch.clone),
    "cosine": ([(4,)], torch.cos),
    "cosine_similarity": ([MATRIX, MATRIX], F.cosine_similarity),
    "fcrelu": (DENSE, lambda *args: F.linear(*args).relu()),
    "fully_connected": (DENSE, F.linear),
    "group_convolution": (GROUPS, grouped),
    "group_convolution_strided": (GROUPS, lambda *args: grouped(*args, (2, 1))),
    "indexing": ([MATRIX, ROWS[0]], lambda x, rows: x[rows]),
    "layernorm": ([(2, 3, 4)], lambda x: F.layer_norm(x, (4,))),
    "lookup_table": ([MATRIX, ROWS], lambda x, rows: x[rows].sum(-1)),
    "matmul": ([MATRIX, (4, 5)], torch.mm),
    "maxpool": ([IMAGE], lambda x: F.max_pool2d(x, (2, 3), (2, 1))),
    "relu": ([MATRIX], torch.relu),
    "scale": ([MATRIX], lambda x: -1.5 * x),
    "sigmoid": ([IMAGE], torch.sigmoid),
    "small_mobilenet": (
        [(3, 6, 5), (3, 2, 2), (3,), (4, 3), (4,)],
        lambda x, w, b, v, c: F.conv2d(F.conv2d(x, w[:, None], b, groups=3).relu(), v[..., None, None], c).relu(),
    ),
    "softmax": ([MATRIX], lambda x: x.softmax(1)),
    "Tanh": ([(4,)], torch.tanh),
    "tensordot": ([(2, 3, 4, 2, 2), (2, 4, 5, 2, 2)], lambda a, b: torch.einsum("bmkyx,bknyx->bmnyx", a, b)),
    "transpose": ([IMAGE], lambda x: x.permute(1, 0, 3, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    shapes, expected = LAYERS[name]
    generator = torch.Generator().manual_seed(0)
    args = [torch.randn(shape, generator=generator) if isinstance(shape, tuple) else shape for shape in shapes]
    lang = old.database[name]["lang"]
    layer = old.define(lang, name=name, constants=CONSTANTS if "{{" in lang else None)
    results = tc.define(layer.lang)[name](*args, backend="reference")
    result = results[name == "small_mobilenet"] if isinstance(results, tuple) else results
    torch.testing.assert_close(result, expected(*args))


def test_the_standard_library_is_there_too():
    assert set(old.database) == {*LAYERS, *tc.stdlib}
    assert "no_such_layer" not in old.database
    x = torch.linspace(-2, 2, 9)
    torch.testing.assert_close(old.define(old.database["gelu"]["lang"], name="gelu")(x), F.gelu(x))
