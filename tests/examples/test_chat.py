"""A small Llama with random weights, served and fine-tuned beside `transformers`. Nothing is downloaded."""

import itertools
import json
import sys

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import chat, finetune, smollm

transformers = pytest.importorskip("transformers")
PROMPTS = [[5, 9, 2, 30, 7, 11, 4], [8, 3]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=40, num_hidden_layers=2, tie_word_embeddings=True, initializer_range=0.3, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(40)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))
    return str(folder)


def greedy(folder, count):
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    settings = {"max_new_tokens": count, "eos_token_id": [], "pad_token_id": 0}
    return [model.generate(torch.tensor([prompt]), **settings)[0, -count:].tolist() for prompt in PROMPTS]


def test_a_batch_of_unequal_prompts_gets_the_tokens_of_each_alone(folder):
    assert np.transpose(list(smollm.SmolLm(folder).generate(PROMPTS, 6))).tolist() == greedy(folder, 6)


@pytest.mark.slow
def test_a_prompt_in_chunks_and_a_cache_that_grows(folder, monkeypatch):
    monkeypatch.setattr(smollm, "CHUNK", 3)
    monkeypatch.setattr(smollm, "SMALLEST_CACHE", 8)
    assert np.transpose(list(smollm.SmolLm(folder).generate(PROMPTS, 5))).tolist() == greedy(folder, 5)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "eight_bits"), [("cpu", True), ("simulator", False)])
def test_logits(folder, backend, eight_bits):
    tokens = np.array(PROMPTS[:1])
    got, wanted = (smollm.Session(smollm.SmolLm(folder, *how)).read(tokens)[0] for how in ((backend, eight_bits), ()))
    assert np.linalg.norm(got - wanted) < (0.1 if eight_bits else 1e-4) * np.linalg.norm(wanted)


@pytest.mark.gpu
def test_a_replayed_graph_gives_what_calls_do(folder, monkeypatch):
    model = smollm.SmolLm(folder, "cuda")
    replayed = list(model.generate(PROMPTS, 6))
    monkeypatch.setattr(smollm.Session, "_captured", lambda self, example: None)
    assert replayed == list(model.generate(PROMPTS, 6))


@pytest.mark.slow
def test_the_chat_command_samples_by_its_seed(folder, monkeypatch, capsys):
    def said(seed):
        flags = ["--model", folder, "--tokens", "8", "--temperature", "3", "--seed", seed]
        monkeypatch.setattr(sys, "argv", ["chat", *flags])
        monkeypatch.setattr(chat, "typed", lambda: iter(["w4 w5", "w6"]))
        chat.main()
        return capsys.readouterr().out

    assert said("1") == said("1") != said("2")


def test_fine_tuning_follows_pytorch(folder, tmp_path):
    (tmp_path / "data").write_text(json.dumps({"prompt": "a w3 w4 b", "answer": "w7 w8 w9 w7 ."}), encoding="utf-8-sig")
    losses = []
    for build in (finetune.in_tc, finetune.in_pytorch):
        adapters, data = (
            finetune.new_adapters(folder, "cpu"),
            finetune.batches(folder, finetune.conversations(tmp_path / "data")),
        )
        losses.append(list(itertools.islice(finetune.train(build(folder, adapters, 0.0), adapters, data), 6)))
    np.testing.assert_allclose(*losses, rtol=0.03)
    assert losses[0][-1] < 0.9 * losses[0][0]
