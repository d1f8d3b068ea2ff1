"""What a warm call on tiny arrays costs the host, beside `torch.add`: `python -m bench.call_cost`."""

from __future__ import annotations

import functools
import timeit
from multiprocessing.connection import Connection

import torch

import tc
from bench import workers

ADD = "def add(float(N) A, float(N) B) -> (C) { C(i) = A(i) + B(i) }"


def microseconds() -> dict[str, float]:
    add, calls = tc.define(ADD).add, {}
    for device in ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]:
        x = torch.ones(16, device=device)
        calls[f"torch.add, {device}"] = functools.partial(torch.add, x, x)
        calls[f"tc, PyTorch tensors, {device}"] = functools.partial(add, x, x)
    array = torch.ones(16).numpy()
    calls["tc, NumPy arrays"] = functools.partial(add, array, array)
    return {name: min(timeit.repeat(call, number=500, repeat=100)) / 500 * 1e6 for name, call in calls.items()}


def work(channel: Connection) -> None:
    workers.serve(channel, ["a warm call"], lambda name: {"microseconds": microseconds()})


if __name__ == "__main__":
    print(*(f"{name:28} {cost:6.2f} µs" for name, cost in microseconds().items()), sep="\n")
