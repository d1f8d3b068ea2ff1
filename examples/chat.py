"""Chats with SmolLM2, streaming its tokens. Several prompts are answered as one batch; with none, it is interactive."""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np

import tc
from examples.smollm import MODEL, Sampling, Session, SmolLm
from examples.weights import tokenizer

SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


def turn(question: str, system: str | None = SYSTEM) -> str:
    """In ChatML, up to where the answer starts. Only a conversation's first has the `system` message."""
    before = f"<|im_start|>system\n{system}" if system is not None else ""
    return f"{before}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def converse(model: SmolLm, words: Any, questions: Iterator[str], count: int, sampling: Sampling) -> None:
    """The cache keeps the conversation, so each turn reads only what is new."""
    from tokenizers.decoders import DecodeStream

    session, unread = Session(model, sampling=sampling), []
    for question in questions:
        tokens = unread + words.encode(turn(question, None if session.length else SYSTEM)).ids
        stream = DecodeStream(skip_special_tokens=True)
        for (token,) in session.generate(np.array([tokens], np.int64), count):
            unread = [] if token == model.settings["eos_token_id"] else [token]
            if not unread:
                break
            print(stream.step(words, token) or "", end="", flush=True)  # a character can span tokens
        print()


def answer_all(model: SmolLm, words: Any, questions: list[str], count: int, sampling: Sampling) -> list[str]:
    end, answers = model.settings["eos_token_id"], [[] for _ in questions]
    for tokens in model.generate([words.encode(turn(question)).ids for question in questions], count, sampling):
        for answer, token in zip(answers, tokens):
            answer += [token] * (answer[-1:] != [end])
        if all(answer[-1] == end for answer in answers):
            break
    return words.decode_batch(answers)


def typed() -> Iterator[str]:
    while True:
        try:
            yield input("> ")
        except EOFError:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*")
    parser.add_argument("--tokens", type=int, default=256, help="the most in an answer")
    parser.add_argument("--model", default=MODEL, help="on the Hugging Face hub, or a folder")
    parser.add_argument("--backend", choices=["cpu", "cuda", "simulator"])
    parser.add_argument("--int8", action="store_true", help="keep the weights in 8 bits")
    parser.add_argument("--temperature", type=float, default=0.2, help="0 takes the likeliest token")
    parser.add_argument("--top-k", type=int, default=50)
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.tokens < 1 or args.temperature < 0:
        parser.error("--tokens is at least 1, and --temperature at least 0")
    sampling = Sampling(args.seed, args.temperature, args.top_k, args.top_p) if args.temperature else Sampling()
    try:
        words, model = tokenizer(args.model), SmolLm(args.model, args.backend, args.int8)
        if len(args.prompts) > 1:
            print(*answer_all(model, words, args.prompts, args.tokens, sampling), sep="\n\n")
        else:
            converse(model, words, iter(args.prompts) if args.prompts else typed(), args.tokens, sampling)
    except (OSError, ValueError, tc.Error) as error:
        parser.exit(1, f"\n{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\n")


if __name__ == "__main__":
    main()
