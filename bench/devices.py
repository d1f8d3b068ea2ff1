"""How time and memory are measured on a GPU and on the CPU, in seconds and bytes."""

from __future__ import annotations

import ctypes
import platform
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

Call = Callable[..., Any]
Inputs = Sequence[Sequence[torch.Tensor]]  # copies of the arguments, used in turn so that they come from memory


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class Host:
    kind = "cpu"
    cache_bytes = 1 << 20
    large_copy_bytes = 1 << 27
    large_product = 1024

    @property
    def name(self) -> str:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"

    def synchronise(self) -> None:
        """Calls on the CPU are over when they return."""

    def wall_time(self, call: Call, inputs: Inputs, seconds: float) -> float:
        """For each call from Python: the best of as many batches as fit in `seconds`."""
        time.sleep(0.02)  # lets the previous contender's threads stop spinning
        best, batch, deadline, rounds = float("inf"), len(inputs), time.perf_counter() + seconds, 0
        while rounds < 3 or time.perf_counter() < deadline:
            self.synchronise()
            start = time.perf_counter()
            for n in range(batch):
                call(*inputs[n % len(inputs)])
            self.synchronise()
            elapsed = time.perf_counter() - start
            best, rounds = min(best, elapsed / batch), rounds + 1
            batch *= 2 if elapsed < 2e-3 else 1
        return best

    def kernel_time(self, call: Call, inputs: Inputs, seconds: float) -> float | None:
        """Without the host's share, which on the CPU cannot be told apart."""
        return None

    def peak_memory(self, call: Call, arguments: Sequence[torch.Tensor]) -> int | None:
        """The most that a warm call adds to resident memory, results included. It needs Linux and glibc."""
        if platform.libc_ver()[0] != "glibc":
            return None
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _resident("VmRSS")
        call(*arguments)
        return max(0, _resident("VmHWM") - before)


class Cuda(Host):
    kind = "cuda"
    large_copy_bytes = 1 << 30
    large_product = 8192

    def __init__(self) -> None:
        self.cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        # tc keeps float's precision by default, so the baselines must too.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name()

    def synchronise(self) -> None:
        torch.cuda.synchronize()

    def kernel_time(self, call: Call, inputs: Inputs, seconds: float) -> float | None:
        """Replays a graph of one call for each copy of the arguments."""
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # libraries allocate workspace for each stream, which a capture forbids
            call(*inputs[0])
        side.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):
            results = [call(*arguments) for arguments in inputs]  # kept, so that results rotate as well
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        times, deadline = [], time.perf_counter() + seconds
        while len(times) < 5 or time.perf_counter() < deadline:
            graph.replay()  # keeps the device busy while the timed replay is queued
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3 / len(results))
        return sorted(times)[len(times) // 2]

    def peak_memory(self, call: Call, arguments: Sequence[torch.Tensor]) -> int | None:
        """For PyTorch's tensors, tc takes its scratch from PyTorch's allocator too."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call(*arguments)
        return torch.cuda.max_memory_allocated() - before


def device(kind: str) -> Host:
    return Cuda() if kind == "cuda" else Host()
