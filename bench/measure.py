"""Measures workloads, one row each. It runs as a child process, so that a crash or a hang costs only one row."""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench import devices, workers
from bench.catalogue import WORKLOADS, workloads_for
from bench.devices import Call, Host, Inputs
from bench.turns import Turns
from bench.workers import Row
from bench.workloads import Workload

_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}  # of the largest magnitude
_MOST_COPIES = 512
_TURNS = 3  # the contenders take turns, so that a slow spell of the machine does not fall on one alone


def _tensor(array: np.ndarray, device: Host) -> torch.Tensor:
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))  # PyTorch does not read the types of ml_dtypes
    return bits.view(getattr(torch, array.dtype.name)).to(device.kind, copy=True)


def _results(returned: Any) -> list[torch.Tensor]:
    return [torch.as_tensor(r) for r in (returned if isinstance(returned, tuple | list) else [returned])]


def check(got: Any, wanted: Any) -> None:
    for a, b in zip(_results(got), _results(wanted), strict=True):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            raise ValueError(f"wrong result: {a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}")
        error, scale = (a.float() - b.float()).abs().max().item(), b.float().abs().max().item()
        if not error <= _TOLERANCES.get(b.dtype, 0) * scale:
            raise ValueError(f"wrong result: off by {error:.3g} where the largest value is {scale:.3g}")


def _time(device: Host, call: Call, inputs: Inputs, seconds: float) -> float:
    return device.kernel_time(call, inputs, seconds) or device.wall_time(call, inputs, seconds)


def _rotated(device: Host, arguments: Sequence[torch.Tensor], results: Sequence[torch.Tensor] = ()) -> Inputs:
    """A graph keeps the results of every copy, so on a GPU they count too."""
    held = [*arguments, *results] if device.kind == "cuda" else arguments
    copies = min(_MOST_COPIES, math.ceil(2 * device.cache_bytes / max(1, sum(t.nbytes for t in held))))
    return [
        arguments,
        *([a.detach().clone().requires_grad_(a.requires_grad) for a in arguments] for _ in range(copies - 1)),
    ]


def _copy_time(device: Host, moved: int, seconds: float) -> float:
    """Of a plain copy that reads and writes as many bytes."""
    pair = [torch.ones(max(1, moved // 8), device=device.kind) for _ in range(2)]
    return _time(device, torch.Tensor.copy_, _rotated(device, pair), seconds)


@functools.cache
def _bandwidth(device: Host, seconds: float) -> float:
    return device.large_copy_bytes / _copy_time(device, device.large_copy_bytes, seconds)


@functools.cache
def _multiply_add_rate(device: Host, dtype: torch.dtype, seconds: float) -> float:
    """Of PyTorch's large matrix product. A CPU multiplies 16-bit values as floats."""
    n = device.large_product
    operand = torch.randn(n, n, device=device.kind, dtype=dtype if device.kind == "cuda" else torch.float32)
    return n**3 / _time(device, torch.matmul, [[operand, operand]], seconds)


def measure(workload: Workload, device: Host, seconds: float, baselines: Sequence[str]) -> Row:
    return _prepared(workload, device, baselines)(seconds)


def _prepared(workload: Workload, device: Host, baselines: Sequence[str]) -> Callable[[float], Row]:
    """Compiles and checks the contenders, and gives what times them."""
    arguments = [_tensor(a, device) for a in workload.arguments(**(workload.host if device.kind == "cpu" else {}))]
    contenders = {
        name: call for name, call in workload.contenders(torch).items() if name in ("tc", "eager", *baselines)
    }
    if workload.numpy and device.kind == "cpu":
        contenders["numpy"] = lambda *tensors: workload.numpy(*(t.numpy() for t in tensors))
    wanted = contenders["eager"](*arguments)
    row: Row = {"kind": workload.kind, "dtype": str(arguments[0].dtype), "first_call": {}, "failed": {}}
    for name, call in list(contenders.items()):
        try:
            start = time.perf_counter()
            got = call(*arguments)
            device.synchronise()
            row["first_call"][name] = time.perf_counter() - start
            check(got, wanted)
        except Exception as error:
            if name == "tc":
                raise
            row["failed"][name] = str(error)[:300]
            del contenders[name]
    return lambda seconds: row | _timings(workload, device, contenders, arguments, _results(wanted), seconds)


def _timings(
    workload: Workload,
    device: Host,
    contenders: Mapping[str, Call],
    arguments: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
    seconds: float,
) -> Row:
    row: Row = {}
    row["memory"] = {name: device.peak_memory(call, arguments) for name, call in contenders.items()}
    inputs = _rotated(device, arguments, results)
    turns = [
        {name: device.wall_time(call, inputs, seconds / _TURNS) for name, call in contenders.items()}
        for _ in range(_TURNS)
    ]
    row["wall"] = {name: min(turn[name] for turn in turns) for name in contenders}
    row["kernel"] = {
        name: device.kernel_time(call, inputs, seconds) or row["wall"][name] for name, call in contenders.items()
    }
    row["bytes"] = sum(t.nbytes for t in (*arguments, *results))
    row["copy"] = _copy_time(device, row["bytes"], seconds)
    row["roofline"] = row["bytes"] / _bandwidth(device, seconds)
    if work := workload.work(device.kind):
        row["roofline"] = max(row["roofline"], work / _multiply_add_rate(device, arguments[0].dtype, seconds))
    return row


def work(channel: Connection, kind: str, seconds: float, baselines: Sequence[str], cache: str) -> None:
    """For a `Worker`. Empty caches make every first call a cold one. Workers that share `cache` take turns."""
    for variable in ("TC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = os.path.join(cache, str(os.getpid()), variable)
    device, turns = devices.device(kind), Turns(Path(cache))

    def answer(name: str) -> Row:
        torch.compiler.reset()
        with turns.together():
            timed = _prepared(WORKLOADS[name], device, baselines)
            torch.cuda.empty_cache()  # the others need the memory
        with turns.alone():
            row = timed(seconds)
            del timed
            torch.cuda.empty_cache()
        return {**row, "device": device.name, "torch": torch.__version__}

    names = [workload.name for workload in workloads_for(kind)]
    workers.serve(channel, workers.in_turn(names, lambda name: WORKLOADS[name].kind), answer)
