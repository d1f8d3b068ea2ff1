"""The example networks, small and with random weights, against PyTorch. `make models` runs the published weights."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.numpy import save_file

import tc
from examples import compare, gpt2, resnet, torch_resnet
from examples.weights import Checkpoint
from tc.pipeline import plans
from tc.runtime import nvrtc

LAYERS, HEADS, WIDTH, WORDS, POSITIONS = 2, 2, 32, 50, 16
PROMPT = [3, 41, 7, 7, 20]


def gpt2_shapes(layers, width, words, positions):
    shapes = {"wte.weight": (words, width), "wpe.weight": (positions, width)}
    shapes |= {"ln_f.weight": (width,), "ln_f.bias": (width,)}
    matrices = [(), (width, 3 * width), (width, width), (), (width, 4 * width), (4 * width, width)]
    for n in range(layers):
        for part, shape in zip(gpt2.LAYER_PARTS, matrices, strict=True):
            shapes[f"h.{n}.{part}.weight"], shapes[f"h.{n}.{part}.bias"] = shape or (width,), shape[1:] or (width,)
    return shapes


@pytest.fixture(scope="module")
def gpt2_weights():
    rng, shapes = np.random.default_rng(0), gpt2_shapes(LAYERS, WIDTH, WORDS, POSITIONS)
    return {name: rng.standard_normal(shape, np.float32) * 0.4 for name, shape in shapes.items()}


def torch_gpt2(tokens, weights):
    """The logits after each token, with no cache."""
    w = {name: torch.from_numpy(array).double() for name, array in weights.items()}

    def norm(x, name):
        return F.layer_norm(x, (WIDTH,), w[f"{name}.weight"], w[f"{name}.bias"])

    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for h in (f"h.{n}" for n in range(LAYERS)):
        q, k, v = dense(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").unflatten(1, (3, HEADS, -1)).permute(1, 2, 0, 3)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + dense(heads.transpose(0, 1).flatten(1), f"{h}.attn.c_proj")
        hidden = F.gelu(dense(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc"), approximate="tanh")
        x = x + dense(hidden, f"{h}.mlp.c_proj")
    return (norm(x, "ln_f") @ w["wte.weight"].T).numpy()


@pytest.mark.parametrize("backend", ["cpu", "simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gpt2_generates_from_its_cache(backend, gpt2_weights, tmp_path, monkeypatch):
    save_file({f"transformer.{name}": array for name, array in gpt2_weights.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"n_layer": LAYERS, "n_head": HEADS}))
    steps = gpt2.Gpt2.load(str(tmp_path), backend).generate(PROMPT, 8)
    first_two = [next(steps), next(steps)]
    monkeypatch.setattr(plans, "plan", lambda *_: pytest.fail("compiled after the second token"))
    tokens, logits = zip(*first_two, *steps)

    expected = torch_gpt2([*PROMPT, *tokens[:-1]], gpt2_weights)[len(PROMPT) - 1 :]
    np.testing.assert_allclose([row.tolist() for row in logits], expected, atol=1e-4)
    assert list(tokens) == expected.argmax(-1).tolist()


def test_gpt2_refuses_what_it_cannot_hold(gpt2_weights):
    model = gpt2.Gpt2(gpt2_weights, LAYERS, HEADS, "reference")
    with pytest.raises(ValueError, match="holds 16 tokens"):
        next(model.generate(PROMPT, 12))
    with pytest.raises(tc.BoundsError):
        next(model.generate([WORDS], 1))


@pytest.mark.parametrize("length", [1, 200])
def test_a_full_size_gpt2_block_is_few_launches_and_copies_no_weights(length):
    shapes = gpt2_shapes(1, 768, 50257, 1024)
    weights = {"wte": shapes.pop("wte.weight"), "wpe": shapes.pop("wpe.weight")}
    for name, shape in shapes.items():
        weights[name.removeprefix("h.0.").replace(".", "_")] = (6, *shape) if name.startswith("h.") else shape
    specs = {name: tc.Spec(shape, np.float32) for name, shape in weights.items()}
    cache = tc.Spec((6, 12, 1024, 64), np.float32)
    compiled = gpt2.PROGRAM.gpt2.compile(tc.Spec((length,), np.int64), 0, cache, cache, **specs, arch="sm_90")
    assert 0 < compare.block_launches(compiled) <= 8
    if length == 1:
        assert compiled.scratch_bytes < 768 * 768 * 4  # less than one layer's smallest matrix, or its keys


@pytest.fixture(scope="module")
def resnet_weights():
    rng = np.random.default_rng(0)
    weights = {"fc.weight": rng.standard_normal((10, 16)), "fc.bias": rng.standard_normal(10)}

    def conv_norm(conv, norm, outputs, inputs, size):
        weights[f"{conv}.weight"] = rng.standard_normal((outputs, inputs, size, size)) / (size * inputs**0.5)
        for part in resnet.NORM_PARTS:
            weights[f"{norm}.{part}"] = rng.random(outputs) + (0.5 if part in ("running_var", "weight") else -0.5)

    conv_norm("conv1", "bn1", 4, 3, 7)
    for n, (inputs, outputs) in enumerate([(4, 4), (4, 8), (8, 12), (12, 16)], 1):
        for block, k in ((0, 1), (0, 2), (1, 1), (1, 2)):
            name = f"layer{n}.{block}"
            conv_norm(f"{name}.conv{k}", f"{name}.bn{k}", outputs, inputs if (block, k) == (0, 1) else outputs, 3)
        conv_norm(f"layer{n}.0.downsample.0", f"layer{n}.0.downsample.1", outputs, inputs, 1)
    return {name: array.astype(np.float32) for name, array in weights.items()}


def tensors(weights):
    return {name: torch.from_numpy(array) for name, array in weights.items()}


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_resnet(backend, resnet_weights, tmp_path):
    save_file(resnet_weights, tmp_path / "model.safetensors")
    images = np.random.default_rng(1).standard_normal((2, 3, 50, 64), np.float32)
    logits = resnet.ResNet18(Checkpoint(str(tmp_path)), backend)(images)
    expected = torch_resnet.resnet18(torch.from_numpy(images), tensors(resnet_weights))
    np.testing.assert_allclose(logits.tolist(), expected, rtol=1e-4, atol=1e-4)


def test_a_resnet_block_in_the_simulator(resnet_weights):
    x = np.random.default_rng(1).standard_normal((2, 4, 9, 11), np.float32)
    expected = torch_resnet.block(torch.from_numpy(x), tensors(resnet_weights), "layer1.0")
    np.testing.assert_allclose(resnet.ResNet18(resnet_weights, "simulator").first_block(x), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not nvrtc.available(), reason="no NVRTC")
def test_every_kernel_assembles(gpt2_weights, resnet_weights):
    model = gpt2.Gpt2(gpt2_weights, LAYERS, HEADS)
    for compiled in (
        gpt2.PROGRAM.gpt2.compile(np.array(PROMPT), 0, *model.empty_cache(16), **model.weights, arch="sm_90"),
        resnet.PROGRAM.resnet18.compile(
            tc.Spec((1, 3, 64, 64), "float32"), **resnet.arrange(resnet_weights), arch="sm_90"
        ),
    ):
        assert "bytes spilled" in compiled.explain()  # which only the assembler can tell
